//! Reads one file into a [`Log`], and decides whether it is a log at all.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use foldhash::HashMap;

use super::{Log, Source, Summary};
use crate::appearance::looks_like;
use crate::blocks::{too_long, Blocks, End};
use crate::catalog::{fingerprint, Task};
use crate::error::{BadLine, Error, Watch};
use crate::line::{is_damaged_workload, salvage, Layout, Line, Record};
use crate::pipeline::{self, Batch};
use crate::progress::Progress;

/// Damaged lines beyond this many are counted but not listed.
const LISTED_BAD_LINES: usize = 1000;

/// The state of reading one file.
struct Pass<'a> {
    source: &'a Source<'a>,
    file: u32,
    summary: Summary,
    /// Where the current block starts, if the file can be read again.
    offset: Option<u64>,
    /// What the file seems to be if it turns out to hold no record.
    appearance: Option<&'static str>,
    is_log: bool,
    bad_lines: Vec<BadLine>,
    damaged_lines: Vec<u64>,
    unknown_workloads: HashMap<u32, u32>,
}

impl Pass<'_> {
    fn bad_line(&self, reason: String) -> BadLine {
        let line = self.source.lines_before + self.summary.lines;
        BadLine {
            file: self.source.path.into(),
            line,
            reason,
        }
    }

    fn skip(&mut self, reason: String) {
        self.summary.bad_lines += 1;
        self.damaged_lines
            .push(self.source.lines_before + self.summary.lines);
        if self.bad_lines.len() < LISTED_BAD_LINES {
            self.bad_lines.push(self.bad_line(reason));
        }
    }

    fn not_a_log(&self, is_read_whole: bool) -> Error {
        let mut appearance = self.appearance.unwrap_or("damaged data").to_owned();
        if let Some(bad) = self
            .bad_lines
            .first()
            .filter(|_| appearance.starts_with("damaged") || appearance.ends_with("another kind"))
        {
            appearance += &format!(" (line {}: {})", bad.line, bad.reason);
        }
        Error::NotALog {
            file: self.source.path.into(),
            appearance,
            is_read_whole,
        }
    }
}

impl Log {
    pub fn read(&mut self, source: &Source<'_>, watch: Watch<'_>) -> Result<Summary, Error> {
        self.read_in_steps(source, watch, |_| Ok(()))
    }

    /// Calls `after_block` after each block of lines. It may take the rows away.
    pub fn read_in_steps(
        &mut self,
        source: &Source<'_>,
        watch: Watch<'_>,
        mut after_block: impl FnMut(&mut Self) -> Result<(), Error>,
    ) -> Result<Summary, Error> {
        let failed = |error| Error::Io(source.path.into(), error);
        let opened = match source.content {
            None if source.path != Path::new("-") => {
                Some(File::open(source.absolute).map_err(failed)?)
            }
            _ => None,
        };
        let stream: Box<dyn Read> = match (source.content, &opened) {
            (Some(content), _) => Box::new(content),
            (None, Some(opened)) => Box::new(opened),
            (None, None) => Box::new(io::stdin()),
        };
        let regular = opened
            .as_ref()
            .filter(|file| file.metadata().is_ok_and(|m| m.is_file()));
        let file = *self.file_ids.entry(source.path.into()).or_insert_with(|| {
            self.files.push(source.path.into());
            self.absolute_files.push(source.absolute.into());
            self.files.len() as u32 - 1
        });
        let mut pass = Pass {
            source,
            file,
            summary: Summary::default(),
            offset: None,
            appearance: None,
            is_log: source.in_database,
            bad_lines: Vec::new(),
            damaged_lines: Vec::new(),
            unknown_workloads: HashMap::default(),
        };

        let progress = Progress::new(watch);
        let end = match Blocks::open(
            stream,
            regular.is_none() && source.content.is_none(),
            &progress,
        ) {
            Ok(mut blocks) => {
                let verbatim = regular.filter(|_| blocks.is_verbatim);
                pass.offset = verbatim.map(|_| 0);
                pipeline::run(&mut blocks, verbatim, |batch| {
                    self.take(batch, &mut pass)?;
                    after_block(self)?;
                    progress.advance(0).then_some(()).ok_or(Error::Stopped)
                })?;
                blocks.end.unwrap_or(End::Complete)
            }
            Err(error) => End::Failed(error),
        };
        progress.report();
        if !progress.advance(0) {
            return Err(Error::Stopped);
        }
        self.finish(pass, end)
    }

    fn finish(&mut self, mut pass: Pass<'_>, end: End) -> Result<Summary, Error> {
        pass.summary.lines += u64::from(!matches!(end, End::Complete));
        match end {
            End::Complete => {}
            End::Failed(error) if error.raw_os_error().is_some() => {
                return Err(Error::Io(pass.source.path.into(), error));
            }
            End::Failed(error) => {
                pass.skip(format!("the compressed data breaks off here: {error}"))
            }
            End::LineTooLong(_) if !pass.is_log => {
                pass.appearance =
                    Some("one line beyond the limit of 64 MiB (1 GiB for a workload)");
                return Err(pass.not_a_log(false));
            }
            End::LineTooLong(limit) => {
                let reason = too_long(limit) + ". `tunebook repair` sets it aside.";
                return Err(Error::Line(pass.bad_line(reason)));
            }
        }
        if !pass.is_log && pass.summary.bad_lines > 0 {
            return Err(pass.not_a_log(true));
        }
        self.check_strict(&pass)?;
        self.bad_line_count += pass.summary.bad_lines;
        self.damaged_lines
            .entry(pass.source.path.into())
            .or_default()
            .append(&mut pass.damaged_lines);
        self.bad_lines.append(&mut pass.bad_lines);
        self.bad_lines.truncate(LISTED_BAD_LINES);
        Ok(pass.summary)
    }

    fn check_strict(&self, pass: &Pass<'_>) -> Result<(), Error> {
        match pass.bad_lines.first() {
            Some(bad) if self.strict && pass.is_log => Err(Error::Line(bad.clone())),
            _ => Ok(()),
        }
    }

    fn take(&mut self, batch: &mut Batch, pass: &mut Pass<'_>) -> Result<(), Error> {
        let bytes = batch.block.bytes();
        let mut last_task = None;
        for item in batch.items.drain(..) {
            pass.summary.lines += 1;
            let text = &bytes[item.span.clone()];
            match item.line {
                Line::Filler => pass.summary.fillers += 1,
                Line::Record(record) => {
                    let known = last_task.take().filter(|_| item.head.is_none());
                    match known.map_or_else(|| self.task(&record, item.head, text, pass), Ok) {
                        Ok(task) => {
                            let place = (pass.file, pass.source.lines_before + pass.summary.lines);
                            let offset = pass.offset.map(|block| block + item.span.start as u64);
                            self.store.add(place, task, record.outcome, text, offset);
                            (last_task, pass.is_log) = (Some(task), true);
                        }
                        Err(reason) => pass.skip(reason),
                    }
                }
                Line::Workload(module) => {
                    self.numbering
                        .push(Some(self.catalog.module(*module, text)));
                    pass.is_log = true;
                }
                Line::Bad(reason) => {
                    if pass.appearance.is_none() {
                        pass.appearance = Some(looks_like(&bytes[item.span.start..]));
                    }
                    if !self.numbering.is_empty() && !pass.source.in_database
                        || self.is_workload_file(pass)
                    {
                        self.note_hole(text);
                    }
                    // A damaged workload keeps its number, or later records would be misfiled.
                    if is_damaged_workload(text) || self.is_workload_file(pass) {
                        let joined = salvage(text).len().max(1);
                        self.numbering.extend(std::iter::repeat_n(None, joined));
                    }
                    pass.skip(reason);
                }
            }
        }
        pass.offset = pass.offset.map(|offset| offset + bytes.len() as u64);
        // A folder may hold gigabytes of weights beside its logs.
        if !pass.is_log && pass.summary.bad_lines >= 100 && bytes.contains(&0) {
            return Err(pass.not_a_log(false));
        }
        self.check_strict(pass)
    }

    fn is_workload_file(&self, pass: &Pass<'_>) -> bool {
        let name = pass
            .source
            .path
            .file_name()
            .unwrap_or_default()
            .to_string_lossy();
        pass.source.in_database && name.contains("workload") && !name.contains("record")
    }

    fn task(
        &mut self,
        record: &Record,
        print: Option<u128>,
        text: &[u8],
        pass: &mut Pass<'_>,
    ) -> Result<u32, String> {
        let head = &text[record.head.clone()];
        let print = print.unwrap_or_else(|| fingerprint(head));
        let Layout::MetaSchedule(number) = record.layout else {
            return self.catalog.task_of_head(record.layout, head, print);
        };
        let target = self.catalog.target(head, print)?;
        let (workload, module) = match self.module_numbered(number, pass.source.in_database)? {
            Some(module) => (self.catalog.modules[module as usize].workload, Some(module)),
            None => {
                let workload = pass.unknown_workloads.entry(number).or_insert_with(|| {
                    let name = format!("workload {number} of {}", pass.source.path.display());
                    self.catalog.unknown_workload(name, text)
                });
                (*workload, None)
            }
        };
        Ok(self.catalog.task(Task {
            workload,
            module,
            target,
        }))
    }
}
