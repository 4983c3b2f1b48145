//! Counts the calls in progress, and holds a fork back until there are none.
//!
//! A call takes locks inside TVM's allocator. A child forked at that moment would inherit a lock
//! with no thread to release it.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

static CALLS: AtomicUsize = AtomicUsize::new(0);
static FORKS: AtomicUsize = AtomicUsize::new(0);

/// A call in progress. It must not wait for anything that a forking thread may hold.
pub struct Call(());

pub fn enter() -> Call {
    loop {
        CALLS.fetch_add(1, SeqCst);
        let call = Call(());
        if FORKS.load(SeqCst) == 0 {
            return call;
        }
        drop(call);
        wait_for_none(&FORKS);
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        CALLS.fetch_sub(1, SeqCst);
    }
}

/// Steps out of the call in progress, to run what may wait for a forking thread, or itself fork.
pub fn outside<T>(run: impl FnOnce() -> T) -> T {
    drop(Call(()));
    let result = run();
    std::mem::forget(enter());
    result
}

pub fn calls() -> usize {
    CALLS.load(SeqCst)
}

/// To be called once.
pub fn watch_forks() {
    extern "C" fn before() {
        FORKS.fetch_add(1, SeqCst);
        wait_for_none(&CALLS);
    }
    extern "C" fn in_parent() {
        FORKS.fetch_sub(1, SeqCst);
    }
    extern "C" fn in_child() {
        FORKS.store(0, SeqCst);
        CALLS.store(0, SeqCst);
        crate::pool::forget_workers();
    }
    // SAFETY: the handlers only sleep and use atomics.
    unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
}

fn wait_for_none(count: &AtomicUsize) {
    while count.load(SeqCst) > 0 {
        std::thread::sleep(Duration::from_micros(100));
    }
}
