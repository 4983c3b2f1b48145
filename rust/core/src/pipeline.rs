//! Parses blocks on several threads and delivers their lines in file order.
//!
//! The calling thread reads and delivers, so signals reach it and the receiver needs no lock.
//! The threads are scoped, because a global pool would hang after a fork.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::mpsc::channel;
use std::thread;

use crate::blocks::{Block, Blocks};
use crate::error::Error;
use crate::line::{Line, Parser};

/// More threads than this only wait for the one that reads.
const MAX_THREADS: usize = 6;
const BLOCKS_PER_THREAD: usize = 4;

pub struct Item {
    /// The line within its block, without its ending or a byte order mark.
    pub span: Range<usize>,
    pub line: Line,
    /// Whether this record has the very head that the record on the line before has.
    pub repeats_head: bool,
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
            self.items.push(Item {
                span,
                line,
                repeats_head: head.is_some() && head == previous,
            });
            previous = head;
        }
    }
}

pub fn run(
    blocks: &mut Blocks<'_>,
    mut deliver: impl FnMut(&mut Batch) -> Result<(), Error>,
) -> Result<(), Error> {
    // A small file is not worth a thread.
    let mut spare = Batch::default();
    blocks.fill(&mut spare.block);
    spare.parse();
    deliver(&mut spare)?;
    if blocks.end.is_some() {
        return Ok(());
    }
    let threads = thread::available_parallelism()
        .map_or(1, usize::from)
        .min(MAX_THREADS);
    thread::scope(|scope| {
        let start_worker = |_| {
            let (to_worker, inbox) = channel::<Batch>();
            let (outbox, from_worker) = channel();
            scope.spawn(move || {
                for mut batch in inbox {
                    batch.parse();
                    if outbox.send(batch).is_err() {
                        break;
                    }
                }
            });
            (to_worker, from_worker)
        };
        let workers: Vec<_> = (0..threads).map(start_worker).collect();
        let mut turns = workers.iter().cycle();
        let mut waiting = VecDeque::new();
        loop {
            while blocks.end.is_none() && waiting.len() < threads * BLOCKS_PER_THREAD {
                let (to_worker, from_worker) = turns.next().expect("there is a worker");
                blocks.fill(&mut spare.block);
                to_worker
                    .send(std::mem::take(&mut spare))
                    .expect("the worker is running");
                waiting.push_back(from_worker);
            }
            let Some(from_worker) = waiting.pop_front() else {
                return Ok(());
            };
            spare = from_worker.recv().expect("the worker is running");
            deliver(&mut spare)?;
        }
    })
}
