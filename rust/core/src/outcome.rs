//! What a record measured: its mean time, or the way it failed.

/// Tuners store a failure as a time of 1e9 or 1e10 seconds.
const FAILURE_S: f64 = 1e9;

/// How a measurement ended: an index into [`Status::NAMES`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Status(pub u8);

impl Status {
    /// The first nine are the error numbers of AutoTVM and Ansor.
    pub const NAMES: [&'static str; 13] = [
        "ok",
        "invalid",
        "build",
        "device build",
        "run",
        "wrong output",
        "build timeout",
        "run timeout",
        "unknown",
        "no time",
        "impossible time",
        "empty trace",
        "unstated",
    ];
    pub const OK: Self = Self(0);
    const UNKNOWN: Self = Self(8);
    const NO_TIME: Self = Self(9);
    const IMPOSSIBLE_TIME: Self = Self(10);
    pub(crate) const EMPTY_TRACE: Self = Self(11);
    const UNSTATED: Self = Self(12);
}

#[derive(Clone, Copy, Debug)]
pub struct Outcome {
    /// The mean of the stored times, even of a failure's. NaN if there are none.
    pub mean_s: f64,
    /// Unix time, or NaN.
    pub timestamp: f64,
    pub error_no: i32,
    pub status: Status,
}

impl Outcome {
    pub(crate) const MISSING: Self = Self {
        mean_s: f64::NAN,
        timestamp: f64::NAN,
        error_no: 0,
        status: Status::NO_TIME,
    };

    pub(crate) fn new(times: &[f64], error_no: i32, timestamp: f64) -> Self {
        let mean_s = pairwise_sum(times) / times.len() as f64;
        let status = match error_no {
            1..=8 => Status(error_no as u8),
            ..0 | 9.. => Status::UNKNOWN,
            0 if times.is_empty() => Status::NO_TIME,
            0 if !mean_s.is_finite() || mean_s <= 0.0 => Status::IMPOSSIBLE_TIME,
            0 if times.iter().any(|&time| time < 0.0) => Status::IMPOSSIBLE_TIME,
            0 if times.iter().any(|&time| time >= FAILURE_S) => Status::UNSTATED,
            0 => Status::OK,
        };
        Self {
            mean_s,
            timestamp,
            error_no,
            status,
        }
    }

    pub fn is_ok(&self) -> bool {
        self.status == Status::OK
    }
}

/// Adds in NumPy's order, so that means tie exactly where they tie for TVM.
fn pairwise_sum(values: &[f64]) -> f64 {
    if values.len() > 128 {
        let (left, right) = values.split_at(values.len() / 16 * 8);
        return pairwise_sum(left) + pairwise_sum(right);
    }
    let mut lanes = [0.0; 8];
    let rows = values.chunks_exact(8);
    let rest = rows.remainder();
    for row in rows {
        lanes
            .iter_mut()
            .zip(row)
            .for_each(|(lane, value)| *lane += value);
    }
    let [a, b, c, d, e, f, g, h] = lanes;
    rest.iter()
        .fold(((a + b) + (c + d)) + ((e + f) + (g + h)), |sum, value| {
            sum + value
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_real_time_is_a_success() {
        for times in [
            &[][..],
            &[0.0],
            &[-1.0, 3.0],
            &[f64::NAN],
            &[f64::INFINITY],
            &[1e10, 1.0],
        ] {
            assert!(!Outcome::new(times, 0, 0.0).is_ok(), "{times:?}");
        }
    }
}
