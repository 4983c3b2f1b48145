//! Tells what one line of a log is, checks all of it, and reads its result.
//!
//! The workload and the target repeat from line to line, so here they are only located.
//! [`crate::catalog`] decodes each spelling once.

use std::ops::Range;

use crate::json::{Cursor, Fault};
use crate::module::Module;
use crate::outcome::{Outcome, Status};

/// Where a record keeps its workload and target.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Layout {
    /// The head is the task.
    Ansor,
    /// The head is the list under `input`.
    AutoTvm,
    /// The head is the list under `i`, cut off before the config.
    OldAutoTvm,
    /// The head is the target, and this is the number of the workload.
    MetaSchedule(u32),
}

#[derive(Debug)]
pub struct Record {
    pub layout: Layout,
    pub head: Range<usize>,
    pub outcome: Outcome,
}

#[derive(Debug)]
pub enum Line {
    /// Blank, or a comment.
    Filler,
    Record(Record),
    Workload(Box<Module>),
    Bad(String),
}

/// Parses lines that all borrow from one block.
#[derive(Default)]
pub struct Parser<'a> {
    times: Vec<f64>,
    /// A complete list or object that was checked before, and so need only be compared.
    last_head: &'a [u8],
}

impl<'a> Parser<'a> {
    pub fn parse(&mut self, line: &'a [u8]) -> Line {
        if let Some(record) = self.usual_autotvm(&mut Cursor::new(line)) {
            return Line::Record(record);
        }
        let mut cursor = Cursor::new(line);
        let record = match cursor.peek() {
            b'{' => self.object(&mut cursor),
            b'[' => {
                cursor.at += 1;
                if cursor.peek() == b'"' {
                    return Module::from_line(line)
                        .map_or_else(Line::Bad, |m| Line::Workload(m.into()));
                }
                self.meta_schedule(&mut cursor)
            }
            // Records may follow a hole, so a comment with one is damage.
            b'#' if !line.contains(&0) => return Line::Filler,
            _ if cursor.at == line.len() => return Line::Filler,
            _ if is_pickled(line) => {
                return Line::Bad(
                    "a pickled AutoTVM record, refused because unpickling runs code".into(),
                )
            }
            _ => cursor.fault("a record"),
        };
        match record.and_then(|record| cursor.end().map(|()| record)) {
            Ok(record) => Line::Record(record),
            Err(fault) => Line::Bad(fault.describe(line)),
        }
    }

    /// Locates a record's head, passing it with `step` unless it repeats the last one.
    fn head(
        &mut self,
        cursor: &mut Cursor<'a>,
        step: impl FnOnce(&mut Cursor<'a>) -> Result<(), Fault>,
    ) -> Result<Range<usize>, Fault> {
        let is_container = matches!(cursor.peek(), b'[' | b'{');
        let start = cursor.at;
        if self.last_head.is_empty() || !cursor.eat_text(self.last_head) {
            step(cursor)?;
            if is_container {
                self.last_head = &cursor.text[start..cursor.at];
            }
        }
        Ok(start..cursor.at)
    }

    /// A short cut for a line with the keys, order and spacing that AutoTVM gives it. It only ever
    /// says yes: any other line, and any damage, is left to [`Self::object`].
    #[inline(always)]
    fn usual_autotvm(&mut self, cursor: &mut Cursor<'a>) -> Option<Record> {
        cursor.literal(br#"{"input": "#)?;
        let head = self.head(cursor, Cursor::value_by_items).ok()?;
        cursor.literal(br#", "config": {"index": "#)?;
        cursor.atom("an index").ok()?;
        cursor.literal(br#", "code_hash": null, "entity": "#)?;
        cursor.list("a list of knobs").ok()?;
        cursor.literal(br#"}, "result": "#)?;
        let outcome = self.result(cursor).ok()?;
        cursor.literal(br#", "version": 0.2, "tvm_version": "#)?;
        cursor.string().ok()?;
        cursor.literal(b"}")?;
        cursor.end().ok()?;
        Some(Record {
            layout: Layout::AutoTvm,
            head,
            outcome,
        })
    }

    fn object(&mut self, cursor: &mut Cursor<'a>) -> Result<Record, Fault> {
        let (mut input, mut outcome, mut has_config, mut stray_key) = (None, None, false, None);
        cursor.at += 1;
        loop {
            cursor.peek();
            let key_at = cursor.at;
            let key = cursor.string()?;
            cursor.expect(b':', "`:`")?;
            match key {
                b"i" => input = Some(self.short_input(cursor)?),
                b"input" => {
                    input = Some((Layout::AutoTvm, self.head(cursor, Cursor::value_by_items)?))
                }
                b"r" | b"result" => outcome = Some(self.result(cursor)?),
                b"config" => {
                    config(cursor, b"entity")?;
                    has_config = true;
                }
                b"v" | b"version" | b"tvm_version" if cursor.peek() == b'"' => {
                    _ = cursor.string()?
                }
                b"v" | b"version" | b"tvm_version" => cursor.value()?,
                _ => {
                    stray_key = Some(key_at);
                    cursor.value()?;
                }
            }
            if !cursor.eat(b',') {
                break;
            }
        }
        cursor.expect(b'}', "`,` or `}`")?;
        let missing = |at, expected| Err(Fault { at, expected });
        match (input, outcome, stray_key) {
            (None, ..) => missing(0, "a record with the key \"i\" or \"input\""),
            (Some((Layout::AutoTvm, _)), ..) if !has_config => {
                missing(0, "a record with a \"config\"")
            }
            // Ansor allows a record with no result, but here its key may be what is damaged.
            (_, None, Some(at)) => missing(at, "the key of the result"),
            (Some((layout, head)), ..) => Ok(Record {
                layout,
                head,
                outcome: outcome.unwrap_or(Outcome::MISSING),
            }),
        }
    }

    /// Reads the value under `i`, a key that Ansor and AutoTVM 0.1 share.
    fn short_input(&mut self, cursor: &mut Cursor<'a>) -> Result<(Layout, Range<usize>), Fault> {
        cursor.expect(b'[', "a list")?;
        let start = cursor.at - 1;
        let found = if cursor.peek() == b'"' {
            for _ in 0..5 {
                cursor.value()?;
                cursor.expect(b',', "`,`")?;
            }
            let head = start..cursor.at - 1;
            config(cursor, b"e")?;
            (Layout::OldAutoTvm, head)
        } else {
            let head = self.head(cursor, Cursor::value)?;
            cursor.expect(b',', "`,`")?;
            cursor.list("a list of steps")?;
            (Layout::Ansor, head)
        };
        cursor.expect(b']', "`]`")?;
        Ok(found)
    }

    fn times(&mut self, cursor: &mut Cursor<'a>) -> Result<(), Fault> {
        self.times.clear();
        if cursor.peek() == b'n' && cursor.eat_text(b"null") {
            return Ok(());
        }
        cursor.expect(b'[', "a list of run times")?;
        if cursor.eat(b']') {
            return Ok(());
        }
        loop {
            self.times.push(cursor.float("a run time")?);
            if !cursor.eat(b',') {
                return cursor.expect(b']', "`,` or `]`");
            }
        }
    }

    fn result(&mut self, cursor: &mut Cursor<'a>) -> Result<Outcome, Fault> {
        cursor.expect(b'[', "a result")?;
        self.times(cursor)?;
        cursor.expect(b',', "`,`")?;
        let mut error_no = 0;
        if !cursor.eat_text(b"0,") {
            error_no = cursor.number("an error number")?;
            cursor.expect(b',', "`,`")?;
        }
        cursor.atom("the trial's duration")?;
        cursor.expect(b',', "`,`")?;
        let timestamp = cursor.float("a timestamp")?;
        cursor.expect(b']', "`]`")?;
        Ok(Outcome::new(&self.times, error_no, timestamp))
    }

    fn meta_schedule(&mut self, cursor: &mut Cursor<'a>) -> Result<Record, Fault> {
        let workload = cursor.number("the number of a workload")?;
        cursor.expect(b',', "`,`")?;
        cursor.expect(b'[', "a tuning record")?;
        cursor.expect(b'[', "a trace")?;
        let instructions = cursor.at;
        cursor.list("a list of instructions")?;
        let is_empty = schedules_nothing(&cursor.text[instructions..]);
        cursor.expect(b',', "`,`")?;
        cursor.list("a list of decisions")?;
        cursor.expect(b']', "`]`")?;
        cursor.expect(b',', "`,`")?;
        self.times(cursor)?;
        cursor.expect(b',', "`,`")?;
        let head = self.head(cursor, Cursor::value)?;
        cursor.expect(b',', "`,`")?;
        if !cursor.eat_text(b"null") {
            cursor.list("a list of arguments")?;
        }
        cursor.expect(b']', "`]`")?;
        cursor.expect(b']', "`]`")?;
        let mut outcome = Outcome::new(&self.times, 0, f64::NAN);
        if is_empty && outcome.is_ok() {
            outcome.status = Status::EMPTY_TRACE;
        }
        Ok(Record {
            layout: Layout::MetaSchedule(workload),
            head,
            outcome,
        })
    }
}

/// Steps over an AutoTVM config, which must have its knobs under the key `knobs`.
fn config(cursor: &mut Cursor<'_>, knobs: &[u8]) -> Result<(), Fault> {
    cursor.expect(b'{', "a config")?;
    let (at, mut has_knobs) = (cursor.at - 1, false);
    loop {
        let is_knobs = cursor.string()? == knobs;
        cursor.expect(b':', "`:`")?;
        has_knobs |= is_knobs && cursor.peek() == b'[';
        cursor.value()?;
        if !cursor.eat(b',') {
            break;
        }
    }
    cursor.expect(b'}', "`,` or `}`")?;
    has_knobs.then_some(()).ok_or(Fault {
        at,
        expected: "a config with a list of knobs",
    })
}

/// TVM never picks a trace that has no instruction before its postprocessing.
fn schedules_nothing(instructions: &[u8]) -> bool {
    let mut cursor = Cursor::new(instructions);
    cursor.eat(b'[');
    cursor.eat(b']') || cursor.eat(b'[') && cursor.eat_text(b"\"EnterPostproc\"")
}

/// Whether this is a target followed by tab-separated base64 pickles.
pub(crate) fn is_pickled(line: &[u8]) -> bool {
    let fields = line.split(|&byte| byte == b'\t').skip(1).take(3);
    // These are the first bytes of the binary and the text protocols, in base64.
    fields
        .filter(|field| matches!(field, [b'g', b'A', ..] | [b'K', b'G' | b'E', ..]))
        .count()
        >= 2
}

/// Whether a damaged line was a workload, which is two strings, the first of them a hash.
///
/// A record that damage made begin like one still has its lists, and the end of a torn record
/// begins with a word, as in `["Split", ...`.
pub(crate) fn is_damaged_workload(text: &[u8]) -> bool {
    let Some(head) = text[..text.len().min(32)].strip_prefix(b"[\"") else {
        return false;
    };
    let first = head.split(|&byte| byte == b'"').next().unwrap_or_default();
    let digits = first.iter().filter(|byte| byte.is_ascii_digit()).count();
    let is_hash = first.first().is_none_or(u8::is_ascii_digit) || digits >= 8;
    is_hash && !head.windows(2).any(|pair| pair == b"[[")
}

/// Returns a MetaSchedule record from the comma after its workload number on, or any other whole.
pub fn body(record: &[u8]) -> &[u8] {
    match Cursor::new(record).peek() {
        b'[' => &record[memchr::memchr(b',', record).unwrap_or(0)..],
        _ => record,
    }
}

/// Finds the whole records in a damaged line: those that a later append joined to another.
pub fn salvage(line: &[u8]) -> Vec<&[u8]> {
    let mut found = Vec::new();
    let mut resume = 0;
    for start in memchr::memchr2_iter(b'{', b'[', line) {
        let mut cursor = Cursor {
            text: line,
            at: start,
        };
        if start >= resume && cursor.value().is_ok() {
            let candidate = &line[start..cursor.at];
            if matches!(
                Parser::default().parse(candidate),
                Line::Record(_) | Line::Workload(_)
            ) {
                found.push(candidate);
                resume = cursor.at;
            }
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    const ANSOR: &str =
        r#"{"i": [["[\"f\", 8]", "llvm"], [[], []]], "r": [[1, 3], 0, 1, 7], "v": "v0.2"}"#;

    #[test]
    fn a_record_gives_its_head_and_mean() {
        let Line::Record(record) = Parser::default().parse(ANSOR.as_bytes()) else {
            panic!()
        };
        assert_eq!(&ANSOR[record.head], r#"["[\"f\", 8]", "llvm"]"#);
        assert_eq!(
            (record.outcome.mean_s, record.outcome.timestamp),
            (2.0, 7.0)
        );
    }

    #[test]
    fn no_part_of_a_record_is_a_record() {
        for end in 1..ANSOR.len() {
            assert!(matches!(
                Parser::default().parse(&ANSOR.as_bytes()[..end]),
                Line::Bad(_)
            ));
        }
    }

    #[test]
    fn the_short_cut_agrees_with_the_parser_on_every_one_byte_change() {
        let clean = br#"{"input": ["llvm", "f", [8], {}], "config": {"index": 3, "code_hash": null, "entity": [["a", "sp", [-1, 4]]]}, "result": [[0.5], 0, 1, 7], "version": 0.2, "tvm_version": "0.8"}"#;
        assert!(Parser::default()
            .usual_autotvm(&mut Cursor::new(clean))
            .is_some());
        for (at, byte) in (0..clean.len()).flat_map(|at| b"[]{},:\" 01-.x".map(|byte| (at, byte))) {
            let mut line = *clean;
            line[at] = byte;
            if let Some(quick) = Parser::default().usual_autotvm(&mut Cursor::new(&line)) {
                let whole = Parser::default().object(&mut Cursor::new(&line));
                assert_eq!(format!("{:?}", Ok::<_, Fault>(quick)), format!("{whole:?}"));
            }
        }
    }

    #[test]
    fn joined_records_are_found_again() {
        let joined = format!("{ANSOR}{}{ANSOR}", &ANSOR[..40]);
        assert_eq!(salvage(joined.as_bytes()), [ANSOR.as_bytes(); 2]);
    }
}
