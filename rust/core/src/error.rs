//! What can go wrong with a log.

use std::io;
use std::path::PathBuf;

/// A line that is neither a record, a workload, a comment nor blank.
#[derive(Clone, Debug, PartialEq)]
pub struct BadLine {
    pub file: PathBuf,
    pub line: u64,
    pub reason: String,
}

#[derive(Debug)]
pub enum Error {
    Io(PathBuf, io::Error),
    /// A damaged line in a strict read, or one beyond a limit.
    Line(BadLine),
    /// A file with no record of any format, and what it looks like.
    NotALog {
        file: PathBuf,
        appearance: String,
        /// False if reading gave up early, so that records may yet follow.
        is_read_whole: bool,
    },
    /// A file no longer holds a record that was read from it.
    Changed(PathBuf),
    /// The caller's watcher asked to stop.
    Stopped,
}

/// Told the number of bytes read since its last call, several times a second. False stops the job.
pub type Watch<'a> = &'a dyn Fn(u64) -> bool;
