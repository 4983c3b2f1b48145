//! Runs the parallel loops of kernels on our pool.
//!
//! A kernel starts a parallel loop through a pointer that TVM fills in when it loads the library.
//! We have TVM fill in ours. Outside `with_threads` it passes the loop on to TVM's own pool, so
//! other users of TVM in the process see no change.

use std::cell::Cell;
use std::ffi::c_int;
use std::sync::OnceLock;

use crate::ffi::{api, checked, raise, Handle};
use crate::{gate, pool};

/// TVM's `TVMParallelGroupEnv`.
#[repr(C)]
pub struct Group {
    /// Null in the groups that we make.
    sync_handle: Handle,
    tasks: i32,
}

type Body = unsafe extern "C" fn(c_int, *mut Group, Handle) -> c_int;
pub type Launch = unsafe extern "C" fn(Body, Handle, c_int) -> c_int;
pub type Barrier = unsafe extern "C" fn(c_int, *mut Group) -> c_int;

thread_local! {
    /// The threads that a loop started here may use, or zero outside our calls.
    static THREADS: Cell<usize> = const { Cell::new(0) };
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

unsafe extern "C" fn launch(body: Body, closure: Handle, tasks: c_int) -> c_int {
    let threads = THREADS.get();
    if threads == 0 {
        return (api().stock_launch)(body, closure, tasks);
    }
    let (closure, failure) = (closure as usize, OnceLock::new());
    pool::run(threads, gate::calls(), &|task, tasks| {
        let mut group = Group {
            sync_handle: std::ptr::null_mut(),
            tasks: tasks as i32,
        };
        let status = with_threads(1, || body(task as c_int, &mut group, closure as Handle));
        if let Err(message) = checked(status) {
            failure.get_or_init(|| message);
        }
        if MET_BARRIER.take() {
            failure.get_or_init(|| "a kernel with a parallel barrier needs threads=1".into());
        }
    });
    failure.into_inner().map_or(0, raise)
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
