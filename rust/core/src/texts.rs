//! Gives the original bytes of rows, reading again those that are not held in memory.

use std::fs::File;
use std::path::PathBuf;

use crate::blocks::read_at;
use crate::error::Error;
use crate::store::{hash, Row, Text};

/// How much is read at once while rows follow one another closely.
const READ_AHEAD_BYTES: usize = 32 << 10;
/// A gap between rows that is cheaper to copy than to step over with another system call.
const SMALL_GAP_BYTES: u64 = 256;

/// Fastest when rows come in reading order.
pub struct Texts<'a> {
    files: &'a [PathBuf],
    open: Option<(u32, File)>,
    /// A part of the open file, and where in it that starts.
    window: Vec<u8>,
    window_start: u64,
    /// Where the last row ended, and how many rows before it had only small gaps between them.
    last_end: u64,
    close_rows: usize,
}

impl<'a> Texts<'a> {
    pub(crate) fn new(files: &'a [PathBuf]) -> Self {
        Self {
            files,
            open: None,
            window: Vec::new(),
            window_start: 0,
            last_end: 0,
            close_rows: 0,
        }
    }

    pub fn get<'s>(&'s mut self, row: &'s Row) -> Result<&'s [u8], Error> {
        let (offset, length) = match &row.text {
            Text::Held(text) => return Ok(text),
            Text::InFile { offset, length, .. } => (*offset, *length as usize),
        };
        let path = &self.files[row.file as usize];
        let failed = |error| Error::Io(path.clone(), error);
        let file = match self.open.take() {
            Some((number, file)) if number == row.file => file,
            _ => {
                self.window.clear();
                File::open(path).map_err(failed)?
            }
        };
        let file = &self.open.insert((row.file, file)).1;

        let end = offset + length as u64;
        let is_close = (self.last_end..=self.last_end + SMALL_GAP_BYTES).contains(&offset);
        self.close_rows = if is_close { self.close_rows + 1 } else { 0 };
        self.last_end = end;
        if offset < self.window_start || end > self.window_start + self.window.len() as u64 {
            let ahead = (self.close_rows * length).min(READ_AHEAD_BYTES);
            self.window.resize(length + ahead, 0);
            let count = read_at(file, &mut self.window, offset).map_err(failed)?;
            self.window.truncate(count);
            self.window_start = offset;
        }
        let start = (offset - self.window_start) as usize;
        let text = self.window.get(start..start + length);
        text.filter(|text| hash(text) == row.hash())
            .ok_or_else(|| Error::Changed(path.clone()))
    }
}
