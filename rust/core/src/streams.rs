//! The compression and the encoding of files, undone for reading and applied for writing.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;

pub type Stream<'a> = Box<dyn Read + 'a>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Compression {
    Gzip,
    Xz,
    Zstd,
}

impl Compression {
    const SUFFIXES: [(Self, &'static str); 3] =
        [(Self::Gzip, ".gz"), (Self::Xz, ".xz"), (Self::Zstd, ".zst")];

    pub fn of_suffix(suffix: &str) -> Option<Self> {
        Self::SUFFIXES
            .iter()
            .find(|known| known.1 == suffix)
            .map(|known| known.0)
    }

    pub fn suffix(self) -> &'static str {
        Self::SUFFIXES[self as usize].1
    }

    pub fn of_content(start: &[u8]) -> Option<Self> {
        match start {
            [0x1f, 0x8b, ..] => Some(Self::Gzip),
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Some(Self::Xz),
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Some(Self::Zstd),
            _ => None,
        }
    }
}

/// Returns the first bytes of a stream, and the stream with those put back.
fn peek(mut stream: Stream<'_>) -> io::Result<(Vec<u8>, Stream<'_>)> {
    let mut start = Vec::new();
    stream.by_ref().take(6).read_to_end(&mut start)?;
    Ok((
        start.clone(),
        Box::new(io::Cursor::new(start).chain(stream)),
    ))
}

/// A file's text as UTF-8.
pub struct Decoded<'a> {
    pub stream: Stream<'a>,
    pub is_compressed: bool,
    pub is_utf16: bool,
}

pub fn decode(raw: Stream<'_>) -> io::Result<Decoded<'_>> {
    let (start, raw) = peek(raw)?;
    let compression = Compression::of_content(&start);
    let (start, mut stream) = peek(match compression {
        Some(Compression::Gzip) => Box::new(flate2::read::MultiGzDecoder::new(raw)),
        Some(Compression::Xz) => Box::new(liblzma::read::XzDecoder::new_multi_decoder(raw)),
        Some(Compression::Zstd) => Box::new(zstd::Decoder::new(raw)?),
        None => raw,
    })?;
    let encoding = match start[..] {
        [0xff, 0xfe, ..] | [1..=127, 0, 1..=127, 0, ..] => Some(encoding_rs::UTF_16LE),
        [0xfe, 0xff, ..] | [0, 1..=127, 0, 1..=127, ..] => Some(encoding_rs::UTF_16BE),
        _ => None,
    };
    if encoding.is_some() {
        let mut builder = encoding_rs_io::DecodeReaderBytesBuilder::new();
        stream = Box::new(builder.encoding(encoding).build(stream));
    }
    Ok(Decoded {
        stream,
        is_compressed: compression.is_some(),
        is_utf16: encoding.is_some(),
    })
}

/// Unpacks and decodes a file's content. The flag is false if compressed data broke off early.
pub fn plain_text(content: &[u8]) -> (Vec<u8>, bool) {
    let mut text = Vec::new();
    let read = decode(Box::new(content)).and_then(|mut file| file.stream.read_to_end(&mut text));
    (text, read.is_ok())
}

/// A file being written, which is complete only after [`Self::finish`].
pub enum Sink {
    Plain(File),
    Gzip(flate2::write::GzEncoder<File>),
    Xz(liblzma::write::XzEncoder<File>),
    Zstd(zstd::Encoder<'static, File>),
}

impl Sink {
    pub fn create(path: &Path, compression: Option<Compression>) -> io::Result<Self> {
        let file = File::create(path)?;
        Ok(match compression {
            None => Self::Plain(file),
            Some(Compression::Gzip) => {
                Self::Gzip(flate2::write::GzEncoder::new(file, Default::default()))
            }
            Some(Compression::Xz) => Self::Xz(liblzma::write::XzEncoder::new(file, 3)),
            Some(Compression::Zstd) => Self::Zstd(zstd::Encoder::new(file, 0)?),
        })
    }

    pub fn file(&self) -> &File {
        match self {
            Self::Plain(file) => file,
            Self::Gzip(encoder) => encoder.get_ref(),
            Self::Xz(encoder) => encoder.get_ref(),
            Self::Zstd(encoder) => encoder.get_ref(),
        }
    }

    pub fn writer(&mut self) -> &mut dyn Write {
        match self {
            Self::Plain(file) => file,
            Self::Gzip(encoder) => encoder,
            Self::Xz(encoder) => encoder,
            Self::Zstd(encoder) => encoder,
        }
    }

    pub fn finish(self) -> io::Result<()> {
        match self {
            Self::Plain(_) => Ok(()),
            Self::Gzip(encoder) => encoder.finish().map(drop),
            Self::Xz(encoder) => encoder.finish().map(drop),
            Self::Zstd(encoder) => encoder.finish().map(drop),
        }
    }
}
