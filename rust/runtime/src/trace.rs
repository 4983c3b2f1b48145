//! Times each call that a virtual machine makes.

use std::cell::RefCell;
use std::ffi::c_int;
use std::ptr::null_mut;
use std::time::Instant;

use crate::dlpack::Tensor;
use crate::ffi::{kind, new_function, slice, Any, Handle, Owned};
use crate::Result;

/// Each function that was called, in order: its name, its seconds, and the sizes of its arguments.
pub type Trace = Vec<(String, f64, Vec<i64>)>;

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

/// The machine passes the function, its name, whether the call is still to come, its result, and
/// then its arguments.
unsafe extern "C" fn observe(_: Handle, arguments: *const Any, count: i32, _: *mut Any) -> c_int {
    let (name, is_before) = (*arguments.add(1), (*arguments.add(2)).bits != 0);
    RECORDING.with_borrow_mut(|Recording { open, trace }| {
        if is_before {
            open.push((Instant::now(), trace.len()));
        } else if let Some((start, length)) = open.pop() {
            // A call that made others, such as a loop's body, is counted through them.
            if length == trace.len() {
                let seconds = start.elapsed().as_secs_f64();
                let mut sizes = Vec::new();
                for argument in &slice(arguments, count as usize)[4..] {
                    match argument.kind {
                        kind::TENSOR => sizes.extend(argument.fields::<Tensor>().shape()),
                        kind::TENSOR_POINTER => {
                            sizes.extend((*(argument.bits as *const Tensor)).shape())
                        }
                        kind::INT => sizes.push(argument.bits),
                        _ => {}
                    }
                }
                trace.push((name.to_text(), seconds, sizes));
            }
        }
    });
    0
}
