//! Measures JSON's tokens, for the cursor and the AVX2 scan alike.
//!
//! Bytes are tested eight at a time, in a 64-bit word. Each test sets the high bit of the bytes that
//! it finds. A carry can only mark a byte after one that was rightly marked, so the first mark is true.

/// How deep the lists and objects inside one part of a line may nest.
pub const MAX_DEPTH: usize = 128;

const fn each(byte: u8) -> u64 {
    u64::from_le_bytes([byte; 8])
}

/// Marks the bytes below `limit`, and those beyond ASCII.
#[inline(always)]
fn below(word: u64, limit: u8) -> u64 {
    (word.wrapping_sub(each(limit)) | word) & each(0x80)
}

/// Counts the bytes before the first that `ends` marks.
#[inline(always)]
fn run_length(text: &[u8], ends: impl Fn(u64) -> u64) -> usize {
    let mut at = 0;
    while let Some(&bytes) = text[at..].first_chunk() {
        let marks = ends(u64::from_le_bytes(bytes));
        if marks != 0 {
            return at + marks.trailing_zeros() as usize / 8;
        }
        at += 8;
    }
    at + text[at..]
        .iter()
        .take_while(|&&byte| ends(each(byte)) == 0)
        .count()
}

/// How many bytes at the start are ASCII, and neither a quote, a backslash nor a control code.
#[inline(always)]
pub fn plain_length(text: &[u8]) -> usize {
    run_length(text, |word| {
        below(word, b' ') | below(word ^ each(b'"'), 1) | below(word ^ each(b'\\'), 1)
    })
}

/// How many bytes at the start are digits.
#[inline(always)]
pub fn digit_count(text: &[u8]) -> usize {
    run_length(text, |word| {
        below(word, b'0') | word.wrapping_add(each(0x7f - b'9')) & each(0x80)
    })
}

/// The length of the number or bare word that `text` starts with.
#[inline(always)]
pub fn atom_length(text: &[u8]) -> Option<usize> {
    let digits = |from: usize| {
        let count = digit_count(&text[from..]);
        (count > 0).then_some(from + count)
    };
    let sign = usize::from(text.first() == Some(&b'-'));
    let mut end = match text.get(sign)? {
        b'0' => sign + 1,
        b'1'..=b'9' => digits(sign)?,
        b'n' if text.starts_with(b"null") => return Some(4),
        _ => {
            let words = ["true", "false", "NaN", "Infinity", "-Infinity"];
            return words
                .iter()
                .find(|word| text.starts_with(word.as_bytes()))
                .map(|w| w.len());
        }
    };
    if text.get(end) == Some(&b'.') {
        end = digits(end + 1)?;
    }
    if matches!(text.get(end), Some(b'e' | b'E')) {
        end = digits(end + 1 + usize::from(matches!(text.get(end + 1), Some(b'+' | b'-'))))?;
    }
    Some(end)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_byte_in_every_place_counts_as_it_does_alone() {
        for (byte, place) in (0..=255).flat_map(|byte| (0..19).map(move |place| (byte, place))) {
            let mut text = [b'5'; 19];
            text[place] = byte;
            let is_plain = matches!(byte, 0x20..=0x7f) && !matches!(byte, b'"' | b'\\');
            assert_eq!(plain_length(&text), if is_plain { 19 } else { place });
            assert_eq!(
                digit_count(&text),
                if byte.is_ascii_digit() { 19 } else { place }
            );
        }
    }
}
