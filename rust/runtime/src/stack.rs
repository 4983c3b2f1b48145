//! Runs a call on a stack of its own, from which it can be paused and stopped.
//!
//! Kernels keep buffers on the stack, and a caller's thread may have as little as 128 KB of it.
//! Switching stacks takes nanoseconds, where handing the call to another thread takes microseconds.

use std::cell::Cell;
use std::time::Duration;

use corosensei::stack::DefaultStack;
use corosensei::{CoroutineResult, ScopedCoroutine, Yielder};

use crate::pool::STACK_BYTES;
use crate::{float_mode, gate, Result};

/// Python's watch needs the GIL, which a busy thread takes 5 ms to give up.
const BETWEEN_WATCHES: Duration = Duration::from_millis(200);

/// Asked from time to time during a long call, on the caller's own stack: should the call go on?
pub type Watch<'a> = &'a dyn Fn() -> bool;

#[derive(Clone, Copy)]
struct Running {
    yielder: *const Yielder<bool, ()>,
    next_watch: Duration,
}

thread_local! {
    /// Set only while this thread is on a call's stack.
    static RUNNING: Cell<Option<Running>> = const { Cell::new(None) };
}

pub struct Stack(DefaultStack);

impl Stack {
    pub fn new() -> Result<Stack> {
        let stack = DefaultStack::new(STACK_BYTES);
        stack
            .map(Stack)
            .map_err(|error| format!("there is no memory for a stack: {error}"))
    }

    /// Runs `call`, and asks `watch` at those of its `checkpoint`s that are far enough apart.
    pub fn run<T>(&mut self, watch: Watch, call: impl FnOnce() -> T) -> T {
        let body = |yielder: &Yielder<bool, ()>, _| {
            let outer = RUNNING.replace(Some(Running::from_now(yielder)));
            let result = call();
            RUNNING.set(outer);
            result
        };
        ScopedCoroutine::with_stack(&mut self.0, body).scope(|mut body| {
            let mut goes_on = true;
            loop {
                match float_mode::standard(|| body.resume(goes_on)) {
                    CoroutineResult::Return(result) => return result,
                    CoroutineResult::Yield(()) => goes_on = gate::outside(watch),
                }
            }
        })
    }
}

impl Running {
    fn from_now(yielder: *const Yielder<bool, ()>) -> Running {
        Running {
            yielder,
            next_watch: now() + BETWEEN_WATCHES,
        }
    }
}

/// The clock is read before every kernel, and Linux's coarse one is several times quicker.
fn now() -> Duration {
    #[cfg(target_os = "linux")]
    let clock = libc::CLOCK_MONOTONIC_COARSE;
    #[cfg(not(target_os = "linux"))]
    let clock = libc::CLOCK_MONOTONIC;
    // SAFETY: a time is plain numbers, and the call writes only those.
    let mut time = unsafe { std::mem::zeroed() };
    unsafe { libc::clock_gettime(clock, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// Fails if the call is to stop. It must hold no lock here, and have no parallel loop under way.
pub fn checkpoint() -> Result<()> {
    let Some(running) = RUNNING.get().filter(|running| running.next_watch <= now()) else {
        return Ok(());
    };
    RUNNING.set(None);
    // SAFETY: we are on the call's stack, at the base of which the yielder lives.
    let goes_on = unsafe { &*running.yielder }.suspend(());
    RUNNING.set(Some(Running::from_now(running.yielder)));
    goes_on
        .then_some(())
        .ok_or_else(|| "the call was stopped".into())
}
