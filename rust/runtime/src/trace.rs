//! Times each call that a virtual machine makes.

use std::cell::RefCell;
use std::ffi::c_int;
use std::ptr::null_mut;
use std::time::Instant;

use crate::ffi::{new_function, Any, Handle, Owned};
use crate::Result;

/// The name of each function that was called, in order, and the seconds that it took.
pub type Trace = Vec<(String, f64)>;

#[derive(Default)]
struct Recording {
    /// For each call that has not returned: when it began, and the length of the trace then.
    open: Vec<(Instant, usize)>,
    trace: Trace,
}

thread_local! {
    static RECORDING: RefCell<Recording> = RefCell::default();
}

/// Returns the function to give to a machine's `set_instrument`.
pub fn instrument() -> Result<Owned> {
    new_function(null_mut(), observe)
}

/// Returns what was recorded on this thread, and starts afresh.
pub fn take() -> Trace {
    RECORDING.take().trace
}

/// The machine passes the function, its name, and whether the call is still to come.
unsafe extern "C" fn observe(_: Handle, arguments: *const Any, _: i32, _: *mut Any) -> c_int {
    let (name, is_before) = (*arguments.add(1), (*arguments.add(2)).bits != 0);
    RECORDING.with_borrow_mut(|Recording { open, trace }| {
        if is_before {
            open.push((Instant::now(), trace.len()));
        } else if let Some((start, length)) = open.pop() {
            // A call that made others, such as a loop's body, is counted through them.
            if length == trace.len() {
                let seconds = start.elapsed().as_secs_f64();
                trace.push((name.to_text(), seconds));
            }
        }
    });
    0
}
