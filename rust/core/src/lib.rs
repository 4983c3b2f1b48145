//! The parts of tunebook that must be fast. Nothing here knows of Python or of TVM's runtime.

pub mod droplet;
