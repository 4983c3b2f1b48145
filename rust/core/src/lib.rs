//! The parts of tunebook that must be fast. Nothing here knows of Python or of TVM's runtime.

mod appearance;
mod blocks;
pub mod catalog;
pub mod droplet;
pub mod error;
pub mod index;
pub mod json;
pub mod key;
pub mod line;
pub mod log;
pub mod module;
pub mod outcome;
mod pipeline;
mod progress;
pub mod select;
pub mod store;
pub mod streams;
pub mod target;
mod texts;
pub mod vet;
pub mod write;
