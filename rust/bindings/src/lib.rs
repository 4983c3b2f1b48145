//! The extension module `tunebook._core`: converts, releases the GIL and calls the core.

use pyo3::prelude::*;

mod droplet;

#[pymodule]
fn _core(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<droplet::Walk>()?;
    Ok(())
}
