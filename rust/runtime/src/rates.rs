//! Measures the rates of arithmetic and of reading memory, which limit every kernel.
//!
//! The probes run as a kernel's parallel loop does: on our pool with `threads`, or on TVM's with 0.

use std::ffi::c_int;
use std::hint::black_box;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use crate::ffi::{Group, Handle};
use crate::launch::{launch, with_threads};

/// This many independent sums keep every multiplier busy, and fit sixteen registers.
const SUMS: usize = 12;
const STEPS: usize = 100_000;
const TRIES: usize = 4;
/// Memory is fastest when it is read in several places at once.
const STREAMS: usize = 3;
/// A short array is read again and again, up to about this much.
const LEAST_READ_BYTES: usize = 16 << 20;

type Probe<'a> = &'a (dyn Fn(usize, usize) -> usize + Sync);

/// Returns the operations on 32-bit floats in a second. It takes a millisecond, and evicts nothing.
pub fn flops(threads: usize) -> f64 {
    best_rate(threads, &|_, _| widest(None))
}

/// Returns the bytes that are read in a second from a working set of this size.
pub fn bytes(threads: usize, working_set: usize) -> f64 {
    let data = vec![1.0f32; working_set / 4 + 1];
    let passes = LEAST_READ_BYTES.div_ceil(4 * data.len());
    best_rate(threads, &|task, tasks| {
        let own = &data[task * data.len() / tasks..(task + 1) * data.len() / tasks];
        (0..passes).map(|_| widest(Some(black_box(own)))).sum()
    })
}

/// Each task of a probe returns how much it did.
fn best_rate(threads: usize, probe: Probe) -> f64 {
    unsafe extern "C" fn body(task: c_int, group: *mut Group, closure: Handle) -> c_int {
        let (probe, done) = &*closure.cast::<(Probe, AtomicUsize)>();
        done.fetch_add(probe(task as usize, (*group).tasks as usize), Relaxed);
        0
    }
    let rate = |_| {
        let (closure, start) = ((probe, AtomicUsize::new(0)), Instant::now());
        // SAFETY: the closure has the type that `body` expects, and outlives the loop.
        with_threads(threads, || unsafe {
            launch(body, std::ptr::from_ref(&closure) as Handle, 0)
        });
        closure.1.into_inner() as f64 / start.elapsed().as_secs_f64()
    };
    (0..TRIES).map(rate).fold(0.0, f64::max)
}

/// Reads `data`, or without it multiplies, in the widest vectors that the processor has.
fn widest(data: Option<&[f32]>) -> usize {
    #[cfg(target_arch = "x86_64")]
    {
        #[target_feature(enable = "avx512f")]
        unsafe fn avx512(data: Option<&[f32]>) -> usize {
            in_vectors::<{ SUMS * 16 }>(data, f32::mul_add)
        }
        #[target_feature(enable = "fma")]
        unsafe fn avx(data: Option<&[f32]>) -> usize {
            in_vectors::<{ SUMS * 8 }>(data, f32::mul_add)
        }
        // SAFETY: each runs only where its instructions were found.
        if is_x86_feature_detected!("avx512f") {
            unsafe { avx512(data) }
        } else if is_x86_feature_detected!("fma") {
            unsafe { avx(data) }
        } else {
            in_vectors::<{ SUMS * 4 }>(data, |a, b, c| a * b + c)
        }
    }
    #[cfg(not(target_arch = "x86_64"))]
    in_vectors::<{ 2 * SUMS * 4 }>(data, f32::mul_add)
}

#[inline(always)]
fn in_vectors<const N: usize>(
    data: Option<&[f32]>,
    mul_add: impl Fn(f32, f32, f32) -> f32,
) -> usize {
    let mut sums = black_box([1.0f32; N]);
    let half = black_box(0.5);
    if let Some(data) = data {
        let (length, width) = (data.len() / N, N / STREAMS);
        for row in 0..length {
            for stream in 0..STREAMS {
                let run = &data[(stream * length + row) * width..][..width];
                (0..width).for_each(|lane| sums[stream * width + lane] += run[lane]);
            }
        }
    } else {
        for _ in 0..STEPS {
            (0..N).for_each(|lane| sums[lane] = mul_add(sums[lane], half, half));
        }
    }
    black_box(sums);
    data.map_or(2 * N * STEPS, |data| 4 * (data.len() / N * N))
}
