//! Calls compiled models through the C interface of TVM's runtime. Nothing here knows of Python.
//!
//! `model` is the entry. It hands arrays to TVM with `tensor` and `ffi`, inside a `gate` that makes
//! forking safe. A kernel's parallel loops come back through `launch`, and run on `pool`. Its
//! tensors come from `memory`, and the whole call runs on a `stack` of its own.

#[cfg(target_os = "linux")]
mod affinity;
pub mod checksum;
mod dlpack;
pub mod features;
mod ffi;
mod float_mode;
mod gate;
mod launch;
mod memory;
pub mod model;
mod pool;
pub mod rates;
mod stack;
pub mod tensor;
mod trace;

pub use pool::allow_own_cores;

/// A failure, in TVM's words.
pub type Result<T> = std::result::Result<T, String>;
