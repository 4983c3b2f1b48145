//! JSON as tuners write it, which includes `NaN` and `Infinity`.
//!
//! [`Cursor`] checks a line and steps over what is not needed. The few parts that are needed
//! whole, such as keys and targets, become trees through [`parse`].

#[cfg(target_arch = "x86_64")]
mod avx2;
mod cursor;
mod tokens;

use std::fmt::Write;

pub use cursor::{Cursor, Fault};
pub use jiter::JsonValue as Value;
pub use tokens::MAX_DEPTH;

pub fn parse(text: &[u8]) -> Result<Value<'_>, String> {
    Value::parse(text, true).map_err(|error| error.error_type.to_string())
}

pub fn as_list<'a, 's>(value: &'a Value<'s>) -> Option<&'a [Value<'s>]> {
    match value {
        Value::Array(items) => Some(items),
        _ => None,
    }
}

pub fn as_str<'a>(value: &'a Value<'_>) -> Option<&'a str> {
    match value {
        Value::Str(text) => Some(text),
        _ => None,
    }
}

pub fn field<'a, 's>(value: &'a Value<'s>, name: &str) -> Option<&'a Value<'s>> {
    match value {
        Value::Object(fields) => fields.iter().rfind(|(key, _)| key == name).map(|f| &f.1),
        _ => None,
    }
}

/// Returns `value` on one line, spaced as Python spaces it, with the keys of objects sorted.
pub fn dump(value: &Value<'_>) -> String {
    let mut text = String::new();
    write_value(&mut text, value);
    text
}

/// What [`dump`] would make of a simple list, without building its tree. `None` for one that
/// has an object, an escape, text beyond ASCII or a number that is not whole. `booleans` spells false and true.
pub fn respace(list: &[u8], booleans: [&str; 2]) -> Option<String> {
    let mut cursor = Cursor::new(list);
    cursor.list("a list").and_then(|()| cursor.end()).ok()?;
    let mut out = Vec::with_capacity(list.len() + 16);
    let mut rest = list;
    while let [byte, after @ ..] = rest {
        rest = after;
        match byte {
            b'0'..=b'9' | b'[' | b']' => out.push(*byte),
            b',' => out.extend_from_slice(b", "),
            b' ' => {}
            b'-' if matches!(after, [b'1'..=b'9', ..]) => out.push(b'-'),
            b'"' => {
                let end = tokens::plain_length(after);
                if after.get(end) != Some(&b'"') {
                    return None;
                }
                out.push(b'"');
                out.extend_from_slice(&after[..=end]);
                rest = &after[end + 1..];
            }
            b'n' | b't' | b'f' => {
                let word = if *byte == b'n' {
                    "null"
                } else {
                    booleans[usize::from(*byte == b't')]
                };
                out.extend_from_slice(word.as_bytes());
                rest = &after[3 + usize::from(*byte == b'f')..];
            }
            _ => return None,
        }
    }
    String::from_utf8(out).ok()
}

/// Whether a list that has been checked is surely what [`respace`] would make of it, and has no
/// booleans. It looks only at pairs of bytes, without a branch, so that the compiler can use vectors.
pub fn is_respaced(list: &[u8]) -> bool {
    let pairs = list.iter().zip(list.get(1..).unwrap_or_default());
    !pairs.fold(false, |found, (&a, &b)| {
        let odd_space = (a == b',') != (b == b' ');
        let odd_byte = (a.wrapping_sub(b' ') > 0x5f) | (a == b'{') | (a == b'\\');
        let not_whole = a.is_ascii_digit() & ((b == b'.') | (b | 0x20 == b'e'));
        let odd_sign = (a == b'-') & ((b == b'0') | (b == b'I'));
        let odd_word =
            ((a == b' ') | (a == b'[')) & ((b == b't') | (b == b'f') | (b == b'N') | (b == b'I'));
        found | odd_space | odd_byte | not_whole | odd_sign | odd_word
    })
}

fn write_value(out: &mut String, value: &Value<'_>) {
    // Writing to a string cannot fail.
    match value {
        Value::Null => out.push_str("null"),
        Value::Bool(flag) => _ = write!(out, "{flag}"),
        Value::Int(number) => _ = write!(out, "{number}"),
        Value::BigInt(number) => _ = write!(out, "{number}"),
        Value::Float(number) if number.is_infinite() => {
            out.push_str(if *number > 0.0 {
                "Infinity"
            } else {
                "-Infinity"
            });
        }
        Value::Float(number) => _ = write!(out, "{number:?}"),
        Value::Str(text) => write_string(out, text),
        Value::Array(items) => {
            out.push('[');
            for (position, item) in items.iter().enumerate() {
                out.push_str(if position > 0 { ", " } else { "" });
                write_value(out, item);
            }
            out.push(']');
        }
        Value::Object(fields) => {
            let mut sorted: Vec<_> = fields.iter().collect();
            sorted.sort_by_key(|(key, _)| key);
            out.push('{');
            for (position, (key, item)) in sorted.into_iter().enumerate() {
                out.push_str(if position > 0 { ", " } else { "" });
                write_string(out, key);
                out.push_str(": ");
                write_value(out, item);
            }
            out.push('}');
        }
    }
}

fn write_string(out: &mut String, text: &str) {
    out.push('"');
    for character in text.chars() {
        match character {
            '"' | '\\' => out.extend(['\\', character]),
            '\0'..='\x1f' => _ = write!(out, "\\u{:04x}", character as u32),
            _ => out.push(character),
        }
    }
    out.push('"');
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_that_is_said_to_be_respaced_is() {
        let items = [
            "1",
            "-20",
            "-0",
            "1.0",
            "1e3",
            "1E3",
            "null",
            "true",
            "false",
            "NaN",
            "-Infinity",
            "[]",
            "[ ]",
            "{}",
            r#""a.b""#,
            r#""a,b""#,
            r#""\/""#,
            r#""é""#,
        ];
        let mut accepted = 0;
        for (a, b) in items.iter().flat_map(|a| items.map(|b| (a, b))) {
            for comma in [",", ", ", " , ", ",  ", ",\t"] {
                let list = format!("[{a}{comma}{b}]");
                if is_respaced(list.as_bytes()) {
                    assert_eq!(respace(list.as_bytes(), ["0", "1"]), Some(list));
                    accepted += 1;
                }
            }
        }
        assert_eq!(accepted, 5 * 5);
    }

    #[test]
    fn respacing_is_dumping_or_declines() {
        let simple = r#"[ "a, b" ,[1,-20 ,[]],null,true,false]"#.as_bytes();
        assert_eq!(
            respace(simple, ["false", "true"]),
            Some(dump(&parse(simple).unwrap()))
        );
        for other in [
            "[1.0]",
            "[-0]",
            "[1e3]",
            r#"["\n"]"#,
            "[{}]",
            "[1 2]",
            "[NaN]",
            "[t",
        ] {
            assert_eq!(respace(other.as_bytes(), ["0", "1"]), None, "{other}");
        }
    }
}
