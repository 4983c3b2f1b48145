//! The cores that the pool may use: those of the threads that loaded models, when they did so.
//!
//! A new thread would inherit the mask of whichever caller made the pool grow, and a service may
//! have pinned that caller to one core.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use libc::{cpu_set_t, pthread_t, CPU_ISSET, CPU_SET};

/// No lock guards these, as a forked child could inherit it.
static IS_ALLOWED: [AtomicBool; libc::CPU_SETSIZE as usize] =
    [const { AtomicBool::new(false) }; libc::CPU_SETSIZE as usize];

/// Allows the cores of the thread with this id, or of this thread for 0.
pub fn allow_cores_of(thread: libc::pid_t) {
    // SAFETY: a set is plain bits, and every core's number is within it.
    unsafe {
        let mut cores: cpu_set_t = std::mem::zeroed();
        libc::sched_getaffinity(thread, size_of::<cpu_set_t>(), &mut cores);
        for (core, is_allowed) in IS_ALLOWED.iter().enumerate() {
            is_allowed.fetch_or(CPU_ISSET(core, &cores), Relaxed);
        }
    }
}

/// For a forked child, which servers often pin to cores of its own. Its main thread then decides.
pub fn forget() {
    IS_ALLOWED
        .iter()
        .for_each(|core| core.store(false, Relaxed));
}

/// Gives the allowed cores to a thread that never ends. If the system refuses, it keeps its own.
pub fn apply(thread: pthread_t) {
    if !IS_ALLOWED.iter().any(|core| core.load(Relaxed)) {
        allow_cores_of(std::process::id() as libc::pid_t);
    }
    // SAFETY: as above, and the thread is alive.
    unsafe {
        let mut cores: cpu_set_t = std::mem::zeroed();
        for core in (0..IS_ALLOWED.len()).filter(|&core| IS_ALLOWED[core].load(Relaxed)) {
            CPU_SET(core, &mut cores);
        }
        libc::pthread_setaffinity_np(thread, size_of::<cpu_set_t>(), &cores);
    }
}
