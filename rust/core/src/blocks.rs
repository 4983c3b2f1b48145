//! Turns a file, whatever its compression and encoding, into blocks of whole UTF-8 lines.
//!
//! Files are read, not mapped: a log that is cut short while mapped would kill the process.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::time::{Duration, Instant};

use crate::error::Watch;

/// Small enough to stay in a core's cache between being read and being parsed.
const BLOCK_BYTES: usize = 256 << 10;
/// Enough to reach the end of most lines.
const PROBE_BYTES: usize = 4 << 10;
const MAX_RECORD_BYTES: usize = 64 << 20;
/// A workload may embed its weights.
const MAX_WORKLOAD_BYTES: usize = 1 << 30;
const WATCH_INTERVAL: Duration = Duration::from_millis(50);

type Stream<'a> = Box<dyn Read + 'a>;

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

/// Calls a watcher now and then, and remembers whether it asked to stop.
pub struct Progress<'a> {
    watch: Watch<'a>,
    unreported: Cell<u64>,
    last_call: Cell<Instant>,
    stopped: Cell<bool>,
}

impl<'a> Progress<'a> {
    pub fn new(watch: Watch<'a>) -> Self {
        Self {
            watch,
            unreported: 0.into(),
            last_call: Instant::now().into(),
            stopped: false.into(),
        }
    }

    /// Returns whether to go on.
    pub fn advance(&self, bytes: usize) -> bool {
        self.unreported.set(self.unreported.get() + bytes as u64);
        if self.last_call.get().elapsed() >= WATCH_INTERVAL {
            self.report();
        }
        !self.stopped.get()
    }

    pub fn report(&self) {
        self.stopped
            .set(self.stopped.get() || !(self.watch)(self.unreported.take()));
        self.last_call.set(Instant::now());
    }
}

struct Watched<'a> {
    inner: Stream<'a>,
    progress: &'a Progress<'a>,
    /// A read from a pipe may block, so a pending Ctrl-C must be seen before it.
    may_block: bool,
}

impl Read for Watched<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            if self.may_block {
                self.progress.report();
            }
            if !self.progress.advance(0) {
                return Err(io::Error::other("stopped"));
            }
            match self.inner.read(buffer) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                result => return result.inspect(|&count| _ = self.progress.advance(count)),
            }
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

/// Why a stream gave no more blocks.
pub enum End {
    Complete,
    /// Everything before the failure has been delivered.
    Failed(io::Error),
    LineTooLong(usize),
}

/// Whole lines in `buffer[..length]`. The rest of the buffer is scratch, kept to spare zeroing it.
#[derive(Default)]
pub struct Block {
    buffer: Vec<u8>,
    length: usize,
}

impl Block {
    pub fn bytes(&self) -> &[u8] {
        &self.buffer[..self.length]
    }

    /// Reads a range that [`Blocks::next_range`] gave, or as much of it as still exists.
    pub fn read_range(&mut self, file: &File, range: Range<u64>) -> io::Result<()> {
        let wanted = (range.end - range.start) as usize;
        if self.buffer.len() < wanted {
            self.buffer = vec![0; wanted + PROBE_BYTES];
        }
        self.length = read_at(file, &mut self.buffer[..wanted], range.start)?;
        Ok(())
    }
}

/// Fills `buffer` as far as the file goes.
fn read_at(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
    let mut filled = 0;
    while filled < buffer.len() {
        let (rest, at) = (&mut buffer[filled..], offset + filled as u64);
        #[cfg(unix)]
        let result = std::os::unix::fs::FileExt::read_at(file, rest, at);
        #[cfg(windows)]
        let result = std::os::windows::fs::FileExt::seek_read(file, rest, at);
        match result {
            Ok(0) => break,
            Ok(count) => filled += count,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(filled)
}

/// The longest that a line with these first bytes may be.
fn line_limit(start: &[u8]) -> usize {
    let start = &start[..start.len().min(16)];
    if start.windows(2).any(|pair| pair == b"[\"") && !start.contains(&b'{') {
        MAX_WORKLOAD_BYTES
    } else {
        MAX_RECORD_BYTES
    }
}

pub struct Blocks<'a> {
    progress: &'a Progress<'a>,
    /// How many bytes have been given out as blocks or ranges.
    position: u64,
    stream: Stream<'a>,
    /// The unfinished line after the last block.
    tail: Vec<u8>,
    /// Whether positions in the blocks are positions in the file.
    pub is_verbatim: bool,
    pub end: Option<End>,
}

impl<'a> Blocks<'a> {
    pub fn open(
        inner: Stream<'a>,
        may_block: bool,
        progress: &'a Progress<'a>,
    ) -> io::Result<Self> {
        let (start, raw) = peek(Box::new(Watched {
            inner,
            progress,
            may_block,
        }))?;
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
        let is_verbatim = compression.is_none() && encoding.is_none();
        Ok(Self {
            progress,
            position: 0,
            stream,
            tail: Vec::new(),
            is_verbatim,
            end: None,
        })
    }

    /// Fills `block` with the next lines, which may be none if that sets [`Self::end`].
    pub fn fill(&mut self, block: &mut Block) {
        let buffer = &mut block.buffer;
        let mut filled = self.tail.len();
        if buffer.len() < filled + BLOCK_BYTES / 2 {
            *buffer = vec![0; filled + BLOCK_BYTES];
        }
        buffer[..filled].copy_from_slice(&self.tail);
        block.length = 0;
        while self.end.is_none() && (block.length == 0 || filled < BLOCK_BYTES / 2) {
            if filled == buffer.len() {
                buffer.resize(filled + BLOCK_BYTES, 0);
            }
            match self.stream.read(&mut buffer[filled..]) {
                Ok(0) => (block.length, self.end) = (filled, Some(End::Complete)),
                Ok(count) => {
                    if let Some(newline) = memchr::memrchr(b'\n', &buffer[filled..filled + count]) {
                        block.length = filled + newline + 1;
                    }
                    filled += count;
                }
                Err(error) => self.end = Some(End::Failed(error)),
            }
            if block.length == 0 && filled > MAX_RECORD_BYTES && filled > line_limit(buffer) {
                self.end = Some(End::LineTooLong(line_limit(buffer)));
            }
        }
        self.position += block.length as u64;
        self.tail.clear();
        if self.end.is_none() {
            self.tail.extend(&buffer[block.length..filled]);
        }
    }

    /// Like [`Self::fill`] for a verbatim `file`, but only finds the lines, so that any thread can
    /// read them. Once this has been called, `fill` must not be.
    pub fn next_range(&mut self, file: &File) -> Range<u64> {
        let start = self.position;
        if let Err(end) = self.pass_lines(file) {
            self.end = Some(end);
        }
        let counted = std::mem::take(&mut self.tail).len();
        self.progress
            .advance(((self.position - start) as usize).saturating_sub(counted));
        start..self.position
    }

    fn pass_lines(&mut self, file: &File) -> Result<(), End> {
        let mut probe = [0; PROBE_BYTES];
        let mut read = |offset| {
            let count = read_at(file, &mut probe, offset).map_err(End::Failed)?;
            Ok((count, memchr::memchr(b'\n', &probe[..count])))
        };
        let mut at = self.position + BLOCK_BYTES as u64;
        let mut limit = MAX_RECORD_BYTES;
        loop {
            match read(at)? {
                (_, Some(newline)) => {
                    self.position = at + newline as u64 + 1;
                    return Ok(());
                }
                (0, None) => {
                    let size = file.metadata().map_err(End::Failed)?.len();
                    self.position = size.clamp(self.position, at);
                    return Err(End::Complete);
                }
                (count, None) => at += count as u64,
            }
            if at - self.position > (limit + BLOCK_BYTES) as u64 {
                // The long line starts within the first block's worth of bytes.
                let mut first = vec![0; BLOCK_BYTES + 16];
                read_at(file, &mut first, self.position).map_err(End::Failed)?;
                let line = memchr::memrchr(b'\n', &first).map_or(0, |newline| newline + 1);
                if line_limit(&first[line..]) <= limit {
                    self.position += line as u64;
                    return Err(End::LineTooLong(limit));
                }
                limit = MAX_WORKLOAD_BYTES;
            }
        }
    }
}

/// Says what a file that holds no record seems to be, from its first bytes.
pub fn looks_like(start: &[u8]) -> &'static str {
    let first_line = start
        .split(|&byte| byte == b'\n')
        .next()
        .unwrap_or_default();
    match start.trim_ascii_start() {
        _ if crate::line::is_pickled(first_line) => {
            "pickled AutoTVM records, which are refused because unpickling runs code"
        }
        [b'P', b'K', 3, 4, ..] => "a zip archive; unpack it first",
        [b'B', b'Z', b'h', ..] => "bzip2 data; unpack it first",
        _ if start.get(257..262) == Some(b"ustar") => "a tar archive; unpack it first",
        [0x7f, b'E', b'L', b'F', ..] => "a compiled library or program",
        [0x80, 2..=5, ..] => "a Python pickle",
        text if text.starts_with(b"version https://git-lfs") => {
            "a Git LFS pointer; run `git lfs pull`"
        }
        [b'<', ..] => "HTML or XML; a download may have saved a web page",
        _ if start.contains(&0) => "binary data",
        _ if first_line.trim_ascii().contains(&b'\r') => {
            "text whose lines end in CR, not in LF or CRLF"
        }
        _ if matches!(first_line.trim_ascii(), b"{" | b"[") => {
            "JSON spread over several lines, where a log has one record on each"
        }
        _ if crate::json::parse(first_line).is_ok() => "JSON of another kind",
        [b'{', ..] | [b'[', b'"' | b'{' | b'[', ..] | [b'[', b'0'..=b'9', b',', ..] => {
            "damaged JSON"
        }
        _ => "plain text",
    }
}
