//! Reports how far a long job is, and lets its caller stop it.

use std::cell::Cell;
use std::io::{self, Read};
use std::time::{Duration, Instant};

use crate::error::Watch;
use crate::streams::Stream;

const WATCH_INTERVAL: Duration = Duration::from_millis(50);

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

/// A stream that reports what is read from it.
pub struct Watched<'a> {
    pub inner: Stream<'a>,
    pub progress: &'a Progress<'a>,
    /// A read from a pipe may block, so a pending Ctrl-C must be seen before it.
    pub may_block: bool,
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
