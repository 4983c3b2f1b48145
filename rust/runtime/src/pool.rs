//! One pool of threads for the parallel loops of every model and caller in the process.
//!
//! A caller reserves idle workers, splits its loop among them and itself, and offers each a task.
//! When its own task is done, it takes back every offer that is still open. So a worker that is
//! asleep, or has lost its core to another process, delays nobody.

use std::ptr::null_mut;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicPtr, AtomicU8, AtomicUsize};
use std::sync::{Condvar, Mutex, OnceLock};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

#[cfg(target_os = "linux")]
use {crate::affinity, std::os::unix::thread::JoinHandleExt};

/// The size of every stack that runs kernels. Only the pages that they touch take memory.
pub const STACK_BYTES: usize = 8 << 20;

/// How long a waiting thread spins, and when it goes to sleep. In between it offers its core.
struct Patience {
    spin: Duration,
    awake: Duration,
}

/// Waking a sleeper takes tens of microseconds, so a worker stays awake across the usual gap
/// between two kernels.
const FOR_WORK: Patience = Patience {
    spin: Duration::from_micros(20),
    awake: Duration::from_millis(1),
};

/// A caller never offers its core, since a busy process would keep it for a whole time slice.
const FOR_RESULT: Patience = Patience {
    spin: Duration::from_micros(300),
    awake: Duration::from_micros(300),
};

// A worker goes through these states in order. It sets RUNNING and DONE, and its caller the others.
const IDLE: u8 = 0;
const RESERVED: u8 = 1;
const OFFERED: u8 = 2;
const RUNNING: u8 = 3;
const DONE: u8 = 4;

/// Runs task `.0` of `.1`.
pub type Work<'a> = &'a (dyn Fn(usize, usize) + Sync);

struct Job<'a> {
    work: Work<'a>,
    tasks: usize,
}

/// Aligned so that no two workers share a cache line.
#[derive(Default)]
#[repr(align(128))]
struct Worker {
    state: AtomicU8,
    /// On the caller's stack, and valid from OFFERED until DONE.
    job: AtomicPtr<Job<'static>>,
    task: AtomicUsize,
    /// The next of the workers that the same caller has reserved.
    next: AtomicPtr<Worker>,
    sleepers: AtomicUsize,
    lock: Mutex<()>,
    changed: Condvar,
    thread: OnceLock<JoinHandle<()>>,
}

impl Worker {
    fn change(&self, from: u8, to: u8) -> bool {
        self.state
            .compare_exchange(from, to, SeqCst, Relaxed)
            .is_ok()
    }

    fn announce(&self, state: u8) {
        self.state.store(state, SeqCst);
        if self.sleepers.load(SeqCst) > 0 {
            drop(self.lock.lock()); // a sleeper has either not looked yet, or is waiting
            self.changed.notify_all();
        }
    }

    /// Returns once the worker is in this state, or after a sleep, which any announcement ends.
    fn watch_for(&self, state: u8, patience: Patience) {
        let start = Instant::now();
        loop {
            for _ in 0..16 {
                if self.state.load(Acquire) == state {
                    return;
                }
                std::hint::spin_loop();
            }
            match start.elapsed() {
                waited if waited > patience.awake => break,
                waited if waited > patience.spin => std::thread::yield_now(),
                _ => {}
            }
        }
        let guard = self.lock.lock().expect("nothing panics under this lock");
        self.sleepers.fetch_add(1, SeqCst);
        if self.state.load(SeqCst) != state {
            drop(self.changed.wait(guard));
        }
        self.sleepers.fetch_sub(1, SeqCst);
    }

    fn serve(&self) {
        loop {
            self.watch_for(OFFERED, FOR_WORK);
            if self.change(OFFERED, RUNNING) {
                // SAFETY: the caller cannot take the offer back now, and waits for DONE.
                let job = unsafe { &*self.job.load(Relaxed) };
                (job.work)(self.task.load(Relaxed), job.tasks);
                self.announce(DONE);
            }
        }
    }

    fn use_allowed_cores(&self) {
        #[cfg(target_os = "linux")]
        if let Some(thread) = self.thread.get() {
            affinity::apply(thread.as_pthread_t());
        }
    }

    fn next(&self) -> Option<&'static Worker> {
        // SAFETY: workers are never freed.
        unsafe { self.next.load(Relaxed).as_ref() }
    }
}

/// Replaced when the pool grows. Old lists are never freed, as a caller may be reading one.
static WORKERS: AtomicPtr<Vec<&'static Worker>> = AtomicPtr::new(null_mut());

/// For a forked child, which has none of its parent's threads.
pub fn forget_workers() {
    WORKERS.store(null_mut(), Release);
    #[cfg(target_os = "linux")]
    affinity::forget();
}

/// Lets the pool run on the cores that this thread may use now.
pub fn allow_own_cores() {
    #[cfg(target_os = "linux")]
    affinity::allow_cores_of(0);
    workers(0)
        .iter()
        .for_each(|worker| worker.use_allowed_cores());
}

/// Returns the pool, grown to `count` workers as far as the system gives threads.
fn workers(count: usize) -> &'static [&'static Worker] {
    static GROWING: Mutex<()> = Mutex::new(());
    // SAFETY: a list is never changed or freed once it is published.
    let current = || unsafe { WORKERS.load(Acquire).as_ref() }.map_or(&[][..], Vec::as_slice);
    if current().len() < count {
        let _guard = GROWING.lock();
        let mut all = current().to_vec();
        while all.len() < count {
            let worker: &'static Worker = Box::leak(Box::default());
            let builder = std::thread::Builder::new().name("tunebook".into());
            match builder.stack_size(STACK_BYTES).spawn(|| worker.serve()) {
                Ok(thread) => drop(worker.thread.set(thread)),
                Err(_) => worker.state.store(RESERVED, Relaxed), // so that nobody offers it work
            }
            worker.use_allowed_cores();
            all.push(worker);
        }
        WORKERS.store(Box::into_raw(Box::new(all)), Release);
    }
    current()
}

/// Splits `work` among at most `threads` threads, this one included, and waits for all of it.
///
/// Each of the `callers` that are running now is left an equal share of the pool.
pub fn run(threads: usize, callers: usize, work: Work) {
    let pool = workers(threads - 1);
    let share = threads.min((pool.len() + 1) / callers.max(1));
    let (mut first, mut tasks) = (None::<&Worker>, 1);
    for &worker in pool {
        if tasks >= share {
            break;
        }
        if worker.change(IDLE, RESERVED) {
            let next = first.map_or(null_mut(), |w| std::ptr::from_ref(w).cast_mut());
            worker.next.store(next, Relaxed);
            worker.task.store(tasks, Relaxed);
            (first, tasks) = (Some(worker), tasks + 1);
        }
    }
    let reserved = || std::iter::successors(first, |worker| worker.next());
    let job = Job { work, tasks };
    for worker in reserved() {
        worker
            .job
            .store(std::ptr::from_ref(&job).cast_mut().cast(), Relaxed);
        worker.announce(OFFERED);
    }
    work(0, tasks);
    for worker in reserved() {
        if worker.change(OFFERED, RUNNING) {
            work(worker.task.load(Relaxed), tasks);
            worker.state.store(DONE, Relaxed);
        }
    }
    let mut remaining = first;
    while let Some(worker) = remaining {
        while worker.state.load(Acquire) != DONE {
            worker.watch_for(DONE, FOR_RESULT);
        }
        remaining = worker.next(); // before another caller can reserve the worker and relink it
        worker.state.store(IDLE, Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once_whoever_else_is_calling() {
        let call = |threads: usize| {
            for round in 0..2000 {
                let (done, count) = (AtomicUsize::new(0), AtomicUsize::new(0));
                run(threads, 1, &|task, tasks| {
                    done.fetch_add(1 << (8 * task), Relaxed);
                    count.store(tasks, Relaxed);
                });
                let tasks = count.into_inner();
                assert!((1..=threads).contains(&tasks));
                assert_eq!(done.into_inner(), (0..tasks).map(|t| 1 << (8 * t)).sum());
                if round % 500 == 0 {
                    std::thread::sleep(2 * FOR_WORK.awake);
                }
            }
        };
        std::thread::scope(|scope| {
            for threads in 1..=4 {
                scope.spawn(move || call(threads));
            }
        });
        assert_eq!(workers(0).len(), 3);
    }
}
