//! Calls compiled models through the C interface of TVM's runtime. Nothing here knows of Python.
//!
//! `model` is the entry. It hands arrays to TVM with `tensor` and `ffi`, inside a `gate` that makes
//! forking safe. A kernel's parallel loops come back through `launch`, and run on `pool`. Its
//! tensors come from `memory`.

pub mod features;
mod ffi;
mod gate;
mod launch;
mod memory;
pub mod model;
mod pool;
pub mod tensor;
mod trace;

/// A failure, in TVM's words.
pub type Result<T> = std::result::Result<T, String>;
