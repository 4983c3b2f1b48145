//! Any bytes: our scanner agrees with a library parser, and nothing that reads a log panics.

#![no_main]

use std::path::Path;

use jiter::JsonValue;
use libfuzzer_sys::fuzz_target;
use tunebook_core::json::{Cursor, MAX_DEPTH};
use tunebook_core::key::Key;
use tunebook_core::line::{salvage, Line, Parser};
use tunebook_core::log::{Log, Source};
use tunebook_core::select::{Query, Selector};
use tunebook_core::store::Keep;

/// Whether the library takes `line` as JSON; `None` where it has a rule that we do not share.
fn library_accepts(line: &[u8]) -> Option<bool> {
    use jiter::JsonErrorType::*;
    if line.iter().filter(|b| matches!(b, b'[' | b'{')).count() > MAX_DEPTH {
        return None;
    }
    match JsonValue::parse(line, true).map_err(|error| error.error_type) {
        Ok(_) => Some(true),
        // Python, which writes these logs, allows half a surrogate pair and any number of digits.
        Err(LoneLeadingSurrogateInHexEscape | UnexpectedEndOfHexEscape | NumberOutOfRange) => None,
        Err(_) => Some(false),
    }
}

fn check_line<'a>(line: &'a [u8], parser: &mut Parser<'a>) {
    let mut cursor = Cursor::new(line);
    let scanned = cursor.value().and_then(|()| cursor.end()).is_ok();
    let parsed = parser.parse(line);
    if let Some(is_json) = library_accepts(line) {
        assert_eq!(scanned, is_json, "the scanner and the library disagree");
        let is_taken = matches!(parsed, Line::Record(_) | Line::Workload(_));
        assert!(is_json || !is_taken, "a damaged line was accepted");
    }
    // The parser remembers the last head to save time, which must never change an answer.
    match (&parsed, &Parser::default().parse(line)) {
        (Line::Record(a), Line::Record(b)) => assert_eq!(format!("{a:?}"), format!("{b:?}")),
        (a, b) => assert_eq!(std::mem::discriminant(a), std::mem::discriminant(b)),
    }
    for piece in salvage(line) {
        assert_ne!(
            library_accepts(piece),
            Some(false),
            "salvaged a damaged record"
        );
    }
}

fn check_log(content: &[u8]) {
    let path = Path::new("log");
    let source = Source {
        path,
        absolute: path,
        content: Some(content),
        lines_before: 0,
        in_database: false,
    };
    let mut log = Log::new(Keep::AllHeld, false);
    if log.read(&source, &|_| true).is_err() {
        return;
    }
    log.store.settle();
    let selector = Selector::new(&log);
    for workload in &log.catalog.workloads {
        let query = Query {
            workload: Some(&workload.text),
            compatible: true,
            top: 2,
            ..Query::default()
        };
        for hit in selector.best(&log, &query) {
            let cost_s = log.store.rows[hit.row as usize].outcome.mean_s;
            assert!(cost_s > 0.0 && cost_s.is_finite() && hit.factor > 0.0);
        }
        let key = Key::decode(&workload.text);
        assert!([1.0, f64::INFINITY].contains(&key.factor(&key)));
    }
}

fuzz_target!(|content: &[u8]| {
    let mut parser = Parser::default();
    let mut has_record = false;
    for line in content.split(|&byte| byte == b'\n') {
        check_line(line, &mut parser);
        has_record |= matches!(parser.parse(line), Line::Record(_));
    }
    // Reading a whole log sets up large buffers, which is too slow to do for every input.
    if has_record {
        check_log(content);
    }
});
