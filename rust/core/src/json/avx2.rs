//! Checks a list 64 bytes at a time, where most of a log's bytes are: in schedules.
//!
//! Each class of byte becomes a 64-bit mask, and the grammar of lists becomes rules on which
//! class may follow which. This only ever says yes. For damage, and for what tuners do not write
//! inside lists (objects, odd spacing, `\u` escapes, text beyond ASCII), the cursor decides.
//!
//! Finding the list's end without a loop, by `pext` and a table, was tried and was no faster.

use std::arch::x86_64::*;

use super::tokens::{atom_length, MAX_DEPTH};

/// Returns the position after the valid list that opens at `text[start]`, if it can tell.
#[inline]
pub fn end_of_list(text: &[u8], start: usize) -> Option<usize> {
    let supported = is_x86_feature_detected!("avx2")
        && is_x86_feature_detected!("bmi1")
        && is_x86_feature_detected!("popcnt")
        && is_x86_feature_detected!("pclmulqdq");
    // SAFETY: the processor has every feature that `scan` is compiled for.
    supported.then(|| unsafe { scan(text, start) })?
}

struct Chunk(__m256i, __m256i);

impl Chunk {
    #[inline]
    #[target_feature(enable = "avx2")]
    fn load(rest: &[u8]) -> Self {
        let mut padded;
        let bytes = match rest.first_chunk::<64>() {
            Some(bytes) => bytes,
            None => {
                padded = [0; 64];
                padded[..rest.len()].copy_from_slice(rest);
                &padded
            }
        };
        let halves = bytes.as_ptr().cast::<__m256i>();
        // SAFETY: `bytes` is 64 bytes long, and these loads need no alignment.
        unsafe {
            Self(
                _mm256_loadu_si256(halves),
                _mm256_loadu_si256(halves.add(1)),
            )
        }
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    fn bits(low: __m256i, high: __m256i) -> u64 {
        u64::from(_mm256_movemask_epi8(low) as u32) | (_mm256_movemask_epi8(high) as u64) << 32
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    fn equal(&self, byte: u8) -> u64 {
        let all = _mm256_set1_epi8(byte as i8);
        Self::bits(
            _mm256_cmpeq_epi8(self.0, all),
            _mm256_cmpeq_epi8(self.1, all),
        )
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    fn outside(&self, first: u8, last: u8) -> u64 {
        // Moves `first` to the lowest signed value, so that one comparison tests both ends.
        let shift = _mm256_set1_epi8(0x80u8.wrapping_sub(first) as i8);
        let top = _mm256_set1_epi8(0x80u8.wrapping_add(last - first) as i8);
        let test = |half| _mm256_cmpgt_epi8(_mm256_add_epi8(half, shift), top);
        Self::bits(test(self.0), test(self.1))
    }
}

/// Marks the bytes that come right after those in `mask`, carrying over from chunk to chunk.
#[inline]
fn after(mask: u64, carry: &mut u64) -> u64 {
    mask << 1 | std::mem::replace(carry, mask >> 63)
}

/// Marks each string from its opening quote up to, but without, its closing quote.
#[inline]
#[target_feature(enable = "pclmulqdq")]
fn between(quotes: u64) -> u64 {
    let product = _mm_clmulepi64_si128::<0>(_mm_set_epi64x(0, quotes as i64), _mm_set1_epi8(-1));
    _mm_cvtsi128_si64(product) as u64
}

#[target_feature(enable = "avx2,bmi1,popcnt,pclmulqdq")]
fn scan(text: &[u8], start: usize) -> Option<usize> {
    let [mut in_string, mut escape_carry, mut value_carry, mut open_carry] = [0; 4];
    let [mut comma_carry, mut atom_carry, mut zero_carry] = [0; 3];
    let mut separator_carry = 1;
    let mut depth = 0;
    let mut checked_to = start;
    let mut base = start;
    while base < text.len() {
        let chunk = Chunk::load(&text[base..]);

        let mut escaped = std::mem::take(&mut escape_carry);
        let mut backslashes = chunk.equal(b'\\') & !escaped;
        let mut wrong = 0;
        while backslashes != 0 {
            let bit = backslashes & backslashes.wrapping_neg();
            let next = text.get(base + bit.trailing_zeros() as usize + 1);
            if !matches!(
                next,
                Some(b'"' | b'\\' | b'/' | b'b' | b'f' | b'n' | b'r' | b't')
            ) {
                wrong |= bit;
            }
            escaped |= bit << 1;
            escape_carry = bit >> 63;
            backslashes &= !(bit | bit << 1);
        }

        let quote = chunk.equal(b'"') & !escaped;
        let string = between(quote) ^ in_string;
        in_string = ((string as i64) >> 63) as u64;
        let outside = !(string | quote);
        let open = chunk.equal(b'[') & outside;
        let close = chunk.equal(b']') & outside;
        let comma = chunk.equal(b',') & outside;
        let space = chunk.equal(b' ') & outside;
        let atom = outside & !(open | close | comma | space);

        let atom_start = atom & !after(atom, &mut atom_carry);
        let after_value = after(close | atom | quote & !string, &mut value_carry);
        let after_open = after(open, &mut open_carry);
        let after_separator = after(comma | space, &mut separator_carry);
        wrong |= (open | atom_start | quote & string) & !(after_open | after_separator)
            | comma & !after_value
            | close & !(after_value | after_open)
            | space & !after(comma, &mut comma_carry)
            | chunk.outside(0x20, 0x7f);

        let mut end = None;
        let (mut closes, mut closed) = (close, 0);
        while closes != 0 {
            closed += 1;
            let up_to_here = closes ^ (closes - 1);
            if depth + (open & up_to_here).count_ones() == closed {
                end = Some(up_to_here);
                break;
            }
            closes &= closes - 1;
        }
        let inside = end.unwrap_or(u64::MAX);
        depth += (open & inside).count_ones();
        if wrong & inside != 0 || depth as usize > MAX_DEPTH {
            return None;
        }
        depth -= closed;

        // Whole numbers with no leading zero need no second look. Any other atom is read bytewise.
        let zero = chunk.equal(b'0');
        let after_zero = after(atom_start & zero, &mut zero_carry);
        let no_digit = chunk.outside(b'0', b'9');
        let sign = atom_start & chunk.equal(b'-') & (!(no_digit | zero) >> 1);
        let mut unusual = atom & (no_digit & !sign | after_zero) & inside;
        while unusual != 0 {
            let mut at = base + unusual.trailing_zeros() as usize;
            if at >= checked_to {
                while text[at - 1].is_ascii_digit() {
                    at -= 1;
                }
                checked_to = at + atom_length(&text[at..])?;
                if !matches!(text.get(checked_to), Some(b',' | b']')) {
                    return None;
                }
            }
            unusual &= u64::MAX
                .checked_shl((checked_to - base) as u32)
                .unwrap_or(0);
        }
        if end.is_some() {
            return Some(base + inside.count_ones() as usize);
        }
        base += 64;
    }
    None
}
