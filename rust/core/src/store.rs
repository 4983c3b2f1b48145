//! Keeps the records of a log: all of them, or only the best of each task.

use std::hash::BuildHasher;

use foldhash::quality::FixedState;
use smallvec::SmallVec;

use crate::line::body;
use crate::outcome::{Outcome, Status};

/// Beyond this much text, records of plain files are read again when needed instead of held.
const HELD_BYTES: usize = 32 << 20;

#[derive(Clone, Copy, Debug)]
pub enum Keep {
    /// Every record.
    All,
    /// Every record, with its text in memory however much that is.
    AllHeld,
    /// This many distinct successes of each task, so that memory does not grow with the records.
    Best(usize),
    /// The same, and the first record of each task. Reading just these gives the same best records
    /// in the same order as reading all.
    Excerpt(usize),
}

pub(crate) enum Text {
    Held(Box<[u8]>),
    InFile { offset: u64, length: u32, hash: u64 },
}

pub struct Row {
    pub file: u32,
    pub line: u64,
    pub task: u32,
    pub outcome: Outcome,
    pub(crate) text: Text,
}

impl Row {
    /// Equal for records that differ at most in their MetaSchedule workload number.
    pub(crate) fn hash(&self) -> u64 {
        match &self.text {
            Text::Held(text) => hash(text),
            Text::InFile { hash, .. } => *hash,
        }
    }
}

pub(crate) fn hash(record: &[u8]) -> u64 {
    FixedState::default().hash_one(body(record))
}

/// Counts for one task, of every record read, kept or not.
#[derive(Clone, Default)]
pub struct Tally {
    pub records: u64,
    pub failed: u64,
    pub best_s: Option<f64>,
}

/// The rows of a log, and the counts of all that was read.
pub struct Store {
    /// In reading order. Under [`Keep::Best`], complete only after [`Self::settle`].
    pub rows: Vec<Row>,
    pub tallies: Vec<Tally>,
    pub statuses: [u64; Status::NAMES.len()],
    pub(crate) keep: Keep,
    /// For each task, fastest first. Empty unless only the best are kept.
    leaders: Vec<SmallVec<[Row; 1]>>,
    held_bytes: usize,
}

impl Store {
    pub fn new(keep: Keep) -> Self {
        Self {
            rows: vec![],
            tallies: vec![],
            statuses: Default::default(),
            keep,
            leaders: vec![],
            held_bytes: 0,
        }
    }

    /// Takes a record. `offset` is where in its file it can be read again, if it can.
    #[inline]
    pub(crate) fn add(
        &mut self,
        (file, line): (u32, u64),
        task: u32,
        outcome: Outcome,
        text: &[u8],
        offset: Option<u64>,
    ) {
        let slot = task as usize;
        if slot >= self.tallies.len() {
            self.tallies.resize(slot + 1, Tally::default());
        }
        let tally = &mut self.tallies[slot];
        tally.records += 1;
        self.statuses[usize::from(outcome.status.0)] += 1;
        if !outcome.is_ok() {
            tally.failed += 1;
        } else if tally.best_s.is_none_or(|best_s| outcome.mean_s < best_s) {
            tally.best_s = Some(outcome.mean_s);
        }

        let mut row = || {
            let text = match offset {
                Some(offset)
                    if self.held_bytes > HELD_BYTES && !matches!(self.keep, Keep::AllHeld) =>
                {
                    Text::InFile {
                        offset,
                        length: text.len() as u32,
                        hash: hash(text),
                    }
                }
                _ => {
                    self.held_bytes += text.len();
                    Text::Held(text.into())
                }
            };
            Row {
                file,
                line,
                task,
                outcome,
                text,
            }
        };
        let (Keep::Best(count) | Keep::Excerpt(count)) = self.keep else {
            return self.rows.push(row());
        };
        if matches!(self.keep, Keep::Excerpt(_)) && tally.records == 1 {
            return self.rows.push(row());
        }
        if count == 0 || !outcome.is_ok() {
            return;
        }
        if slot >= self.leaders.len() {
            self.leaders.resize_with(slot + 1, SmallVec::new);
        }
        let leaders = &mut self.leaders[slot];
        // After its equals, because ties go to the earlier record.
        let place = leaders.partition_point(|leader| leader.outcome.mean_s <= outcome.mean_s);
        if place >= count {
            return;
        }
        let mut equals = leaders[..place]
            .iter()
            .rev()
            .take_while(|l| l.outcome.mean_s == outcome.mean_s);
        if !equals.any(|leader| leader.hash() == hash(text)) {
            leaders.truncate(count - 1);
            leaders.insert(place, row());
        }
    }

    /// Turns the leaders into rows, once the last file has been read.
    pub fn settle(&mut self) {
        if matches!(self.keep, Keep::Best(_) | Keep::Excerpt(_)) {
            let leaders = std::mem::take(&mut self.leaders);
            self.rows.reserve(leaders.iter().map(SmallVec::len).sum());
            self.rows.extend(leaders.into_iter().flatten());
            self.rows.sort_by_cached_key(|row| (row.file, row.line));
        }
    }
}
