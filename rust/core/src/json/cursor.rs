//! A cursor over one line of JSON. Whatever it steps over, it has checked.

use super::tokens::{atom_length, digit_count, plain_length, MAX_DEPTH};

/// Where a line stops making sense, and what should have been there.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Fault {
    pub at: usize,
    pub expected: &'static str,
}

impl Fault {
    pub fn describe(&self, line: &[u8]) -> String {
        let Some(rest) = line.get(self.at..).filter(|rest| !rest.is_empty()) else {
            return format!("the line is cut short: expected {}", self.expected);
        };
        let found = rest[..rest.len().min(16)].escape_ascii().to_string();
        let (column, found) = (self.at + 1, found.replace("\\\"", "\""));
        format!(
            "column {column}: expected {}, found `{found}`",
            self.expected
        )
    }
}

type Step<T = ()> = Result<T, Fault>;

/// A position in a line. Each method steps over one thing, or says what it expected there.
pub struct Cursor<'a> {
    pub text: &'a [u8],
    pub at: usize,
}

impl<'a> Cursor<'a> {
    pub fn new(text: &'a [u8]) -> Self {
        Self { text, at: 0 }
    }

    #[cold]
    pub fn fault<T>(&self, expected: &'static str) -> Step<T> {
        Err(Fault {
            at: self.at,
            expected,
        })
    }

    /// Moves to the next token and returns its first byte, or 0 at the end.
    #[inline]
    pub fn peek(&mut self) -> u8 {
        loop {
            match self.text.get(self.at) {
                Some(b' ' | b'\t' | b'\r') => self.at += 1,
                Some(&byte) => return byte,
                None => return 0,
            }
        }
    }

    #[inline]
    pub fn eat(&mut self, byte: u8) -> bool {
        let found = self.peek() == byte;
        self.at += usize::from(found);
        found
    }

    #[inline]
    pub fn expect(&mut self, byte: u8, expected: &'static str) -> Step {
        if self.eat(byte) {
            Ok(())
        } else {
            self.fault(expected)
        }
    }

    #[inline]
    pub fn eat_text(&mut self, text: &[u8]) -> bool {
        self.peek();
        let found = self.text[self.at..].starts_with(text);
        self.at += if found { text.len() } else { 0 };
        found
    }

    /// Steps over exactly these bytes, with no space before them.
    #[inline(always)]
    pub fn literal<const N: usize>(&mut self, text: &[u8; N]) -> Option<()> {
        (self.text[self.at..].first_chunk() == Some(text)).then(|| self.at += N)
    }

    pub fn end(&mut self) -> Step {
        self.peek();
        if self.at == self.text.len() {
            Ok(())
        } else {
            self.fault("the end of the line")
        }
    }

    /// Steps over a string and returns what stands between its quotes, escapes and all.
    #[inline(always)]
    pub fn string(&mut self) -> Step<&'a [u8]> {
        self.expect(b'"', "a string")?;
        let start = self.at;
        let mut all_bits = 0;
        loop {
            self.at += plain_length(&self.text[self.at..]);
            match self.text.get(self.at) {
                Some(b'"') => break,
                Some(b'\\') => self.escape()?,
                Some(&byte @ 0x20..) => {
                    all_bits |= byte;
                    self.at += 1;
                }
                _ => return self.fault("a closing quote"),
            }
        }
        let inside = &self.text[start..self.at];
        if !all_bits.is_ascii() {
            if let Err(error) = std::str::from_utf8(inside) {
                self.at = start + error.valid_up_to();
                return self.fault("UTF-8 text");
            }
        }
        self.at += 1;
        Ok(inside)
    }

    fn escape(&mut self) -> Step {
        self.at += match &self.text[self.at + 1..] {
            [b'"' | b'\\' | b'/' | b'b' | b'f' | b'n' | b'r' | b't', ..] => 2,
            [b'u', rest @ ..] if rest.len() >= 4 && rest[..4].iter().all(u8::is_ascii_hexdigit) => {
                6
            }
            _ => return self.fault("an escape sequence"),
        };
        Ok(())
    }

    /// Steps over a number, `true`, `false` or `null`.
    #[inline(always)]
    pub fn atom(&mut self, expected: &'static str) -> Step<&'a [u8]> {
        self.peek();
        let rest = &self.text[self.at..];
        let Some(length) = atom_length(rest) else {
            return self.fault(expected);
        };
        self.at += length;
        Ok(&rest[..length])
    }

    #[inline]
    pub fn number<T: std::str::FromStr>(&mut self, expected: &'static str) -> Step<T> {
        let atom = self.atom(expected)?;
        // SAFETY: `atom_length` accepts ASCII only.
        let text = unsafe { std::str::from_utf8_unchecked(atom) };
        text.parse().or_else(|_| {
            self.at -= atom.len();
            self.fault(expected)
        })
    }

    /// Reads a number. Short decimals, which most times are, take one exact division.
    #[inline(always)]
    pub fn float(&mut self, expected: &'static str) -> Step<f64> {
        const POWERS: [f64; 16] = [
            1e0, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6, 1e7, 1e8, 1e9, 1e10, 1e11, 1e12, 1e13, 1e14, 1e15,
        ];
        self.peek();
        let (mut digits, mut point) = (0u64, 0);
        let rest = &self.text[self.at..];
        // AutoTVM writes 17 digits, which are too many for the division to be exact.
        if rest.len() > POWERS.len() && digit_count(&rest[2..10]) == 8 && rest[15].is_ascii_digit()
        {
            return self.number(expected);
        }
        for (length, &byte) in rest.iter().enumerate().take(POWERS.len()) {
            match byte {
                b'0'..=b'9' => digits = digits * 10 + u64::from(byte - b'0'),
                b'.' if point == 0 && length > 0 => point = length + 1,
                b',' | b']' if length > point && !matches!(rest, [b'0', b'0'..=b'9', ..]) => {
                    self.at += length;
                    return Ok(digits as f64 / POWERS[if point == 0 { 0 } else { length - point }]);
                }
                _ => break,
            }
        }
        self.number(expected)
    }

    /// Steps over a list.
    #[inline]
    pub fn list(&mut self, expected: &'static str) -> Step {
        if self.peek() != b'[' {
            return self.fault(expected);
        }
        self.value()
    }

    /// Steps over any value.
    #[inline(always)]
    pub fn value(&mut self) -> Step {
        match self.peek() {
            b'"' => return self.string().map(drop),
            b'[' =>
            {
                #[cfg(target_arch = "x86_64")]
                if let Some(end) = super::avx2::end_of_list(self.text, self.at) {
                    self.at = end;
                    return Ok(());
                }
            }
            b'{' => {}
            _ => return self.atom("a value").map(drop),
        }
        self.value_bytewise(MAX_DEPTH)
    }

    /// Steps over a value, taking a list's items one by one. That is faster than [`Self::value`]
    /// for a list that ends in an object, which would send all of it down the slow path.
    pub fn value_by_items(&mut self) -> Step {
        if !self.eat(b'[') {
            return self.value();
        }
        if self.eat(b']') {
            return Ok(());
        }
        loop {
            self.value()?;
            if !self.eat(b',') {
                return self.expect(b']', "`,` or `]`");
            }
        }
    }

    pub(super) fn value_bytewise(&mut self, depth_left: usize) -> Step {
        let (close, expected) = match self.peek() {
            b'"' => return self.string().map(drop),
            b'[' => (b']', "`,` or `]`"),
            b'{' => (b'}', "`,` or `}`"),
            _ => return self.atom("a value").map(drop),
        };
        if depth_left == 0 {
            return self.fault("nesting of at most 128 levels");
        }
        self.at += 1;
        if self.eat(close) {
            return Ok(());
        }
        loop {
            if close == b'}' {
                self.string()?;
                self.expect(b':', "`:`")?;
            }
            self.value_bytewise(depth_left - 1)?;
            if !self.eat(b',') {
                return self.expect(close, expected);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn accepts(text: &[u8]) -> bool {
        let mut cursor = Cursor::new(text);
        cursor.value().and_then(|()| cursor.end()).is_ok()
    }

    #[test]
    fn agrees_with_the_library_parser_on_every_one_byte_change() {
        let samples = [
            r#"[[], [["SP", 2, 0, 512, [32, -1, 10], 1], ["PR", 2, "a\"b\\", "]["], [true, null], [0.25,1e-05,NaN,-Infinity],[[[0]]], ["AN", 20, 7, 2]]]"#,
            "[[[],[],[],[],[],[],[],[],[],[],[],[],[],[[[[[[[[[[]]]]]]]]]]],[[1]]]",
            r#"[{"a": [1, "é"], "b": {}}, 3]"#,
        ];
        for sample in samples {
            // The padding moves every token across the edge of a 64-byte chunk.
            for padding in 0..64 {
                let clean = format!("[\"{}\",{sample}]", "x".repeat(padding)).into_bytes();
                assert!(accepts(&clean));
                for at in padding..clean.len() {
                    let mut changed = vec![clean[..at].to_vec(), clean.clone()];
                    changed[1].remove(at);
                    for byte in b"[]{},:\"\\ 01-.ex\0\xff" {
                        changed.push([&clean[..at], &[*byte], &clean[at + 1..]].concat());
                    }
                    for text in changed {
                        let expected = crate::json::parse(&text).is_ok();
                        assert_eq!(accepts(&text), expected, "{}", text.escape_ascii());
                    }
                }
            }
        }
    }

    #[test]
    fn floats_are_read_as_the_library_reads_them() {
        let good = [
            "0",
            "0.1",
            "0.000123457",
            "999999999999999",
            "0.1234567890123456789",
            "-2e-5",
        ];
        for text in good {
            let read = Cursor::new(format!("{text},").as_bytes()).float("");
            assert_eq!(read, Ok(text.parse().unwrap()));
        }
        for text in ["1.,", ".5,", ",", "01,", "1.2.3,", "true,"] {
            let mut cursor = Cursor::new(text.as_bytes());
            assert!(cursor.float("").is_err() || !cursor.eat(b','), "{text}");
        }
    }

    #[test]
    fn nesting_is_limited() {
        let nested = |depth| ["[".repeat(depth), "]".repeat(depth)].concat();
        assert!(accepts(nested(MAX_DEPTH).as_bytes()));
        assert!(!accepts(nested(MAX_DEPTH + 1).as_bytes()));
        assert!(!accepts(nested(1_000_000).as_bytes()));
    }
}
