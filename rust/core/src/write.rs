//! Copies records into a file, byte for byte but for a MetaSchedule record's workload number.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use foldhash::HashMap;

pub use crate::blocks::Compression;
use crate::blocks::{Block, Blocks, End, Progress};
use crate::error::{Error, Watch};
use crate::json::Cursor;
use crate::log::Log;

/// A file being written, which is complete only after [`Self::finish`].
enum Sink {
    Plain(File),
    Gzip(flate2::write::GzEncoder<File>),
    Xz(liblzma::write::XzEncoder<File>),
    Zstd(zstd::Encoder<'static, File>),
}

impl Sink {
    fn create(path: &Path, compression: Option<Compression>) -> io::Result<Self> {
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

    fn writer(&mut self) -> &mut dyn Write {
        match self {
            Self::Plain(file) => file,
            Self::Gzip(encoder) => encoder,
            Self::Xz(encoder) => encoder,
            Self::Zstd(encoder) => encoder,
        }
    }

    fn finish(self) -> io::Result<()> {
        match self {
            Self::Plain(_) => Ok(()),
            Self::Gzip(encoder) => encoder.finish().map(drop),
            Self::Xz(encoder) => encoder.finish().map(drop),
            Self::Zstd(encoder) => encoder.finish().map(drop),
        }
    }
}

/// Writes `lines`, then `rows`. `numbers` gives each module's line in the new workload file.
pub fn write(
    log: &Log,
    (path, compression): (&Path, Option<Compression>),
    lines: &[&[u8]],
    rows: &[u32],
    numbers: &std::collections::HashMap<u32, u32>,
    watch: Watch<'_>,
) -> Result<(), Error> {
    let failed = |error| Error::Io(path.into(), error);
    let mut sink = Sink::create(path, compression).map_err(failed)?;
    let mut out = BufWriter::with_capacity(1 << 20, sink.writer());
    let mut put = |parts: &[&[u8]]| {
        parts
            .iter()
            .try_for_each(|part| out.write_all(part))
            .map_err(failed)
    };
    for line in lines {
        put(&[line, b"\n"])?;
    }
    let (mut texts, progress) = (log.texts(), Progress::new(watch));
    for &row in rows {
        let row = &log.store.rows[row as usize];
        let text = texts.get(row)?;
        match log.catalog.tasks[row.task as usize]
            .module
            .and_then(|module| numbers.get(&module))
        {
            Some(number) => {
                let mut cursor = Cursor::new(text);
                cursor.eat(b'[');
                let old_length = cursor.atom("a number").map_or(0, <[u8]>::len);
                let (before, after) = (&text[..cursor.at - old_length], &text[cursor.at..]);
                put(&[before, number.to_string().as_bytes(), after, b"\n"])?;
            }
            None => put(&[text, b"\n"])?,
        }
        if !progress.advance(0) {
            return Err(Error::Stopped);
        }
    }
    out.into_inner()
        .map_err(|error| failed(error.into_error()))?;
    sink.finish().map_err(failed)
}

/// The rows that do not repeat an earlier row.
pub fn distinct_rows(log: &Log, watch: Watch<'_>) -> Result<Vec<u32>, Error> {
    let rows = &log.store.rows;
    let (mut earlier_texts, mut texts, progress) = (log.texts(), log.texts(), Progress::new(watch));
    let mut seen = HashMap::default();
    let mut distinct = Vec::new();
    for (position, row) in (0u32..).zip(rows) {
        let earlier = *seen.entry((row.task, row.hash())).or_insert(position);
        let body = crate::line::body;
        if earlier == position
            || body(earlier_texts.get(&rows[earlier as usize])?) != body(texts.get(row)?)
        {
            distinct.push(position);
        }
        if position % 1024 == 0 && !progress.advance(0) {
            return Err(Error::Stopped);
        }
    }
    Ok(distinct)
}

/// Unpacks and decodes a file's content. The flag is false if compressed data broke off early.
pub fn plain_text(content: &[u8]) -> (Vec<u8>, bool) {
    let progress = Progress::new(&|_| true);
    let Ok(mut blocks) = Blocks::open(Box::new(content), false, &progress) else {
        return (Vec::new(), false);
    };
    let (mut text, mut block) = (Vec::new(), Block::default());
    while blocks.end.is_none() {
        blocks.fill(&mut block);
        text.extend(block.bytes());
    }
    (text, matches!(blocks.end, Some(End::Complete)))
}
