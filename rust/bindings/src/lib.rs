//! The extension module `tunebook._core`: converts, releases the GIL and calls the core.

use pyo3::prelude::*;
use tunebook_core::catalog::Format;
use tunebook_core::outcome::Status;

mod arrow;
mod columns;
mod drain;
mod droplet;
mod errors;
mod log;
mod rows;
mod runtime;
mod streams;
mod text;

#[pymodule]
fn _core(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add("FORMATS", Format::NAMES)?;
    module.add("STATUSES", Status::NAMES)?;
    module.add_class::<droplet::Walk>()?;
    module.add_class::<log::Log>()?;
    module.add_class::<streams::Reader>()?;
    module.add_class::<streams::Writer>()?;
    module.add_class::<text::Target>()?;
    module.add_function(wrap_pyfunction!(text::decode_workload_key, module)?)?;
    module.add_function(wrap_pyfunction!(text::distance_factor, module)?)?;
    module.add_function(wrap_pyfunction!(text::describe_workload, module)?)?;
    module.add_function(wrap_pyfunction!(text::check_line, module)?)?;
    module.add_function(wrap_pyfunction!(text::line_limit, module)?)?;
    module.add_function(wrap_pyfunction!(text::salvage, module)?)?;
    module.add_class::<runtime::Executable>()?;
    module.add_function(wrap_pyfunction!(runtime::install_runtime, module)?)?;
    module.add_function(wrap_pyfunction!(runtime::allow_own_cores, module)?)?;
    module.add_function(wrap_pyfunction!(runtime::checksum, module)?)?;
    module.add_function(wrap_pyfunction!(runtime::flop_rate, module)?)?;
    module.add_function(wrap_pyfunction!(runtime::read_rate, module)?)?;
    module.add_function(wrap_pyfunction!(runtime::missing_features, module)?)?;
    module.add_function(wrap_pyfunction!(streams::plain_text, module)?)?;
    module.add_function(wrap_pyfunction!(streams::compression_suffix, module)?)?;
    Ok(())
}
