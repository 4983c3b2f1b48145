//! Judges single lines as the reader would, for a repair that goes through a file line by line.

pub use crate::blocks::line_limit;
use crate::blocks::too_long;
use crate::catalog::fingerprint;
use crate::line::{is_damaged_workload, Layout, Line, Parser};
use crate::log::Log;

/// What a line is.
pub enum Verdict {
    /// Blank, or a comment.
    Filler,
    Record,
    Workload,
    /// It cannot be parsed, though it may have whole records inside.
    Damaged(String),
    /// The same, but it begins as a workload does.
    DamagedWorkload(String),
    /// A record whose workload or target cannot be told.
    Unusable(String),
}

/// Keeps no record. A workload takes the next number, so that later records can refer to it.
pub fn vet(log: &mut Log, text: &[u8], in_database: bool) -> Verdict {
    let damaged = |reason| match is_damaged_workload(text) {
        true => Verdict::DamagedWorkload(reason),
        false => Verdict::Damaged(reason),
    };
    if text.len() > line_limit(text) {
        return damaged(too_long(line_limit(text)));
    }
    match Parser::default().parse(text) {
        Line::Filler => Verdict::Filler,
        Line::Bad(reason) => damaged(reason),
        Line::Workload(module) => {
            log.numbering.push(Some(log.catalog.module(*module, text)));
            Verdict::Workload
        }
        Line::Record(record) => {
            let head = &text[record.head];
            let known = match record.layout {
                Layout::MetaSchedule(number) => log
                    .catalog
                    .target(head, fingerprint(head))
                    .and_then(|_| log.module_numbered(number, in_database))
                    .map(drop),
                layout => log
                    .catalog
                    .task_of_head(layout, head, fingerprint(head))
                    .map(drop),
            };
            known.map_or_else(Verdict::Unusable, |()| Verdict::Record)
        }
    }
}
