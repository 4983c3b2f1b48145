//! Guesses what a file is, for the message that says it is no log.

use crate::json::Cursor;

const SAMPLE_BYTES: usize = 64 << 10;

fn is_json(line: &[u8]) -> bool {
    let mut cursor = Cursor::new(line);
    cursor.value().and_then(|()| cursor.end()).is_ok()
}

/// Says what a file that holds no record seems to be, from its first damaged line on.
pub fn looks_like(text: &[u8]) -> &'static str {
    let start = &text[..text.len().min(SAMPLE_BYTES)];
    let first_line = text.split(|&byte| byte == b'\n').next().unwrap_or_default();
    match start.trim_ascii_start() {
        _ if crate::line::is_pickled(first_line) => {
            "pickled AutoTVM records, which are refused because unpickling runs code"
        }
        [b'P', b'K', 3, 4, ..] => "a zip archive; unpack it first",
        [b'B', b'Z', b'h', ..] => "bzip2 data; unpack it first",
        _ if start.get(257..262) == Some(b"ustar") => "a tar archive; unpack it first",
        [0x7f, b'E', b'L', b'F', ..] => "a compiled library or program",
        [0x80, 2..=5, ..] => "a Python pickle",
        text if text.starts_with(b"version https://git-lfs") => {
            "a Git LFS pointer; run `git lfs pull`"
        }
        [b'<', ..] => "HTML or XML; a download may have saved a web page",
        _ if start.contains(&0) => "binary data",
        _ if first_line.trim_ascii().contains(&b'\r') => {
            "text whose lines end in CR, not in LF or CRLF"
        }
        _ if matches!(first_line.trim_ascii(), b"{" | b"[") => {
            "JSON spread over several lines, where a log has one record on each"
        }
        _ if is_json(first_line) => "JSON of another kind",
        [b'{', ..] | [b'[', b'"' | b'{' | b'[', ..] | [b'[', b'0'..=b'9', b',', ..] => {
            "damaged JSON"
        }
        _ => "plain text",
    }
}
