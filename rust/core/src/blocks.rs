//! Turns a file, whatever its compression and encoding, into blocks of whole UTF-8 lines.
//!
//! Files are read, not mapped: a log that is cut short while mapped would kill the process.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;

use crate::progress::{Progress, Watched};
use crate::streams::{decode, Decoded, Stream};

/// Small enough to stay in a core's cache between being read and being parsed.
const BLOCK_BYTES: usize = 256 << 10;
/// Enough to reach the end of most lines.
const PROBE_BYTES: usize = 4 << 10;
const MAX_RECORD_BYTES: usize = 64 << 20;
/// A workload may embed its weights.
const MAX_WORKLOAD_BYTES: usize = 1 << 30;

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
pub fn read_at(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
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
pub fn line_limit(start: &[u8]) -> usize {
    let start = &start[..start.len().min(16)];
    if start.windows(2).any(|pair| pair == b"[\"") && !start.contains(&b'{') {
        MAX_WORKLOAD_BYTES
    } else {
        MAX_RECORD_BYTES
    }
}

/// Says that a line is longer than `limit`.
pub fn too_long(limit: usize) -> String {
    format!("the line is longer than the limit of {} MiB", limit >> 20)
}

/// Cuts a stream into blocks, carrying each unfinished line over to the next.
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
        let Decoded {
            stream,
            is_compressed,
            is_utf16,
        } = decode(Box::new(Watched {
            inner,
            progress,
            may_block,
        }))?;
        let is_verbatim = !is_compressed && !is_utf16;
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
