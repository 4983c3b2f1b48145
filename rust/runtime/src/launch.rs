//! Runs the parallel loops of kernels on our pool.
//!
//! A kernel starts a parallel loop through a pointer that TVM fills in when it loads the library.
//! We have TVM fill in ours. Outside `with_threads` it passes the loop on to TVM's own pool, so
//! other users of TVM in the process see no change.

use std::cell::Cell;
use std::ffi::c_int;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use crate::ffi::{api, checked, raise, Body, Group, Handle};
use crate::{gate, pool, stack, Result};

/// A kernel whose output is this large may run for seconds, so its loops are cut into slices, between
/// which the call can be stopped. For smaller kernels the slices' overhead would show.
const LARGE_OUTPUT_BYTES: usize = 16 << 20;
/// A kernel with more loops than this, such as a recurrent layer, can be stopped between them.
const SLICED_LOOPS: usize = 4;
const SLICES_PER_THREAD: usize = 64;
/// The threads wait for each other after about this much work on slices.
const ROUND: Duration = Duration::from_millis(100);
/// The value of `THREADS` inside a task, where a further loop is not split.
const IN_TASK: usize = usize::MAX;

thread_local! {
    /// The threads that a loop started here may use, or zero outside our calls.
    static THREADS: Cell<usize> = const { Cell::new(0) };
    static LOOPS_TO_SLICE: Cell<usize> = const { Cell::new(0) };
    static MET_BARRIER: Cell<bool> = const { Cell::new(false) };
}

/// Takes effect for the libraries that are loaded afterwards.
pub fn install() {
    let register = api().register_symbol;
    // SAFETY: both have the types of the functions that they replace.
    unsafe {
        register(c"__TVMBackendParallelLaunch".as_ptr(), launch as Handle);
        register(c"__TVMBackendParallelBarrier".as_ptr(), barrier as Handle);
    }
}

pub fn with_threads<T>(threads: usize, run: impl FnOnce() -> T) -> T {
    let before = THREADS.replace(threads);
    let result = run();
    THREADS.set(before);
    result
}

/// Takes note of the size of the tensor that the next kernel writes.
pub fn expect_output(bytes: usize) {
    LOOPS_TO_SLICE.set(if bytes < LARGE_OUTPUT_BYTES {
        0
    } else {
        SLICED_LOOPS
    });
}

pub unsafe extern "C" fn launch(body: Body, closure: Handle, tasks: c_int) -> c_int {
    let address = closure as usize;
    let part = |task: usize, tasks: usize| {
        let mut group = Group {
            sync_handle: std::ptr::null_mut(),
            tasks: tasks as i32,
        };
        body(task as c_int, &mut group, address as Handle)
    };
    let threads = match THREADS.get() {
        0 => return (api().stock_launch)(body, closure, tasks),
        IN_TASK => return part(0, 1),
        threads => threads,
    };
    let failure = OnceLock::new();
    let work = |task: usize, tasks: usize| {
        if let Err(message) = checked(with_threads(IN_TASK, || part(task, tasks))) {
            failure.get_or_init(|| message);
        }
        if MET_BARRIER.take() {
            failure.get_or_init(|| "a kernel with a parallel barrier needs threads=1".into());
        }
    };
    let ended = match LOOPS_TO_SLICE.replace(LOOPS_TO_SLICE.get().saturating_sub(1)) {
        0 => stack::checkpoint().map(|()| pool::run(threads, gate::calls(), &work)),
        _ => run_in_slices(threads, &work),
    };
    ended.err().or(failure.into_inner()).map_or(0, raise)
}

/// Runs a loop in rounds, each with as many slices as the last one's pace allows.
fn run_in_slices(threads: usize, work: pool::Work) -> Result<()> {
    let slices = threads * SLICES_PER_THREAD;
    let (mut done, mut each) = (0, 1);
    while done < slices {
        stack::checkpoint()?;
        let (start, end) = (Instant::now(), slices.min(done + each * threads));
        // The threads take slices in turn, because those of a short loop are empty towards the end.
        pool::run(threads, gate::calls(), &|task, tasks| {
            (done + task..end)
                .step_by(tasks)
                .for_each(|slice| work(slice, slices));
        });
        let fitting = each as f64 * ROUND.div_duration_f64(start.elapsed());
        (done, each) = (end, (fitting as usize).clamp(1, SLICES_PER_THREAD));
    }
    Ok(())
}

/// Our tasks may run one after another, so they cannot wait for each other. No schedule of ours
/// or of MetaSchedule asks them to.
unsafe extern "C" fn barrier(task: c_int, group: *mut Group) -> c_int {
    if !(*group).sync_handle.is_null() {
        return (api().stock_barrier)(task, group);
    }
    MET_BARRIER.set((*group).tasks > 1);
    0
}
