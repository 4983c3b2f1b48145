//! Parses blocks on several threads and delivers their lines in file order.
//!
//! The calling thread hands out the work and delivers, so signals reach it and the receiver needs
//! no lock. In between it parses like any other. Each thread reads its own blocks of a plain file.
//! The threads are scoped, because a global pool would hang after a fork.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::mpsc::channel;
use std::sync::Mutex;
use std::thread;

use crate::blocks::{Block, Blocks, End};
use crate::catalog::fingerprint;
use crate::error::Error;
use crate::line::{Line, Parser};
use crate::module::STACK_BYTES;

/// More threads than this only wait for the one that delivers.
const MAX_THREADS: usize = 8;
const BLOCKS_PER_THREAD: usize = 16;

pub struct Item {
    /// The line within its block, without its ending or a byte order mark.
    pub span: Range<usize>,
    pub line: Line,
    /// The fingerprint of a record's head, or `None` if the line before has the very same.
    pub head: Option<u128>,
}

#[derive(Default)]
pub struct Batch {
    pub block: Block,
    pub items: Vec<Item>,
}

impl Batch {
    fn parse(&mut self) {
        let bytes = self.block.bytes();
        let mut parser = Parser::default();
        let mut previous = None;
        let mut next = 0;
        self.items.clear();
        while next < bytes.len() {
            let length = memchr::memchr(b'\n', &bytes[next..]).unwrap_or(bytes.len() - next);
            let mut span = next..next + length;
            next += length + 1;
            // Not only on the first line: files get concatenated.
            if bytes[span.clone()].starts_with(b"\xef\xbb\xbf") {
                span.start += 3;
            }
            while bytes[span.clone()].ends_with(b"\r") {
                span.end -= 1;
            }
            let text = &bytes[span.clone()];
            let line = parser.parse(text);
            let head = match &line {
                Line::Record(record) => Some((record.layout, &text[record.head.clone()])),
                _ => None,
            };
            let changed = head
                .filter(|_| head != previous)
                .map(|(_, bytes)| fingerprint(bytes));
            self.items.push(Item {
                span,
                line,
                head: changed,
            });
            previous = head;
        }
    }
}

enum Job<'a> {
    Parse(Batch),
    ReadAndParse(&'a File, Range<u64>),
}

/// Batches to use again. The last one back is the likeliest to be still in a cache.
#[derive(Default)]
struct Spares(Mutex<Vec<Batch>>);

impl Spares {
    fn take(&self) -> Batch {
        self.0
            .lock()
            .ok()
            .and_then(|mut spares| spares.pop())
            .unwrap_or_default()
    }

    fn give(&self, batch: Batch) {
        if let Ok(mut spares) = self.0.lock() {
            spares.push(batch);
        }
    }
}

impl Job<'_> {
    fn run(self, spares: &Spares) -> io::Result<Batch> {
        let mut batch = match self {
            Job::Parse(batch) => batch,
            Job::ReadAndParse(file, range) => {
                let mut batch = spares.take();
                batch.block.read_range(file, range)?;
                batch
            }
        };
        batch.parse();
        Ok(batch)
    }
}

/// `file` is what `blocks` reads, if that is a verbatim regular file.
pub fn run(
    blocks: &mut Blocks<'_>,
    file: Option<&File>,
    mut deliver: impl FnMut(&mut Batch) -> Result<(), Error>,
) -> Result<(), Error> {
    // A small file is not worth a thread.
    let mut first = Batch::default();
    blocks.fill(&mut first.block);
    first.parse();
    deliver(&mut first)?;
    if blocks.end.is_some() {
        return Ok(());
    }
    let threads = thread::available_parallelism()
        .map_or(1, usize::from)
        .min(MAX_THREADS);
    let spares = &Spares(Mutex::new(vec![first]));
    let (to_do, jobs) = channel::<(usize, Job<'_>)>();
    let jobs = &Mutex::new(jobs);
    thread::scope(move |scope| {
        let (done, results) = channel();
        for done in std::iter::repeat_n(done, threads - 1) {
            // If no thread can be started, the calling one does all the work.
            let helper = thread::Builder::new().stack_size(STACK_BYTES);
            let _ = helper.spawn_scoped(scope, move || {
                let next = || jobs.lock().ok()?.recv().ok();
                while let Some((turn, job)) = next() {
                    // A panic is passed on, or the caller would wait for this block for ever.
                    let run = std::panic::AssertUnwindSafe(|| job.run(spares));
                    if done.send((turn, std::panic::catch_unwind(run))).is_err() {
                        break;
                    }
                }
            });
        }
        let (mut issued, mut delivered) = (0, 0);
        let mut ready = BTreeMap::new();
        loop {
            ready.extend(results.try_iter());
            if let Some(result) = ready.remove(&delivered) {
                match result.unwrap_or_else(|panic| std::panic::resume_unwind(panic)) {
                    Ok(mut batch) => {
                        deliver(&mut batch)?;
                        spares.give(batch);
                        delivered += 1;
                    }
                    Err(error) => {
                        blocks.end = Some(End::Failed(error));
                        return Ok(());
                    }
                }
            } else if blocks.end.is_some() && delivered == issued {
                return Ok(());
            } else if blocks.end.is_some() || issued - delivered >= threads * BLOCKS_PER_THREAD {
                let waiting = jobs.try_lock().ok().and_then(|jobs| jobs.try_recv().ok());
                match waiting {
                    Some((turn, job)) => _ = ready.insert(turn, Ok(job.run(spares))),
                    None => ready.extend(results.recv()),
                }
            }
            if blocks.end.is_none() && issued - delivered < threads * BLOCKS_PER_THREAD {
                let job = file.map(|file| Job::ReadAndParse(file, blocks.next_range(file)));
                let job = job.unwrap_or_else(|| {
                    let mut batch = spares.take();
                    blocks.fill(&mut batch.block);
                    Job::Parse(batch)
                });
                to_do
                    .send((issued, job))
                    .expect("the queue outlives this loop");
                issued += 1;
            }
        }
    })
}
