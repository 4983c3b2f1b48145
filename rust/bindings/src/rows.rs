//! Makes the named tuples of `tunebook._rows`, in which results reach Python.

use pyo3::call::PyCallArgs;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyType;
use tunebook_core::catalog::Format;
use tunebook_core::log::Log;
use tunebook_core::module::Module;
use tunebook_core::store::Row;

pub type Named<'py> = PyResult<Bound<'py, PyAny>>;

/// One class of `tunebook._rows`, imported when it is first needed.
pub struct Class(&'static str, PyOnceLock<Py<PyType>>);

impl Class {
    const fn named(name: &'static str) -> Self {
        Self(name, PyOnceLock::new())
    }

    /// `fields` are in the order of the class's definition.
    pub fn make<'py>(&self, py: Python<'py>, fields: impl PyCallArgs<'py>) -> Named<'py> {
        self.1.import(py, "tunebook._rows", self.0)?.call1(fields)
    }
}

pub static BAD_LINE: Class = Class::named("BadLine");
pub static DAMAGE: Class = Class::named("Damage");
pub static FAILED_RECORD: Class = Class::named("FailedRecord");
pub static HIT: Class = Class::named("Hit");
pub static LINE_COUNTS: Class = Class::named("LineCounts");
pub static TALLY: Class = Class::named("Tally");
pub static WORKLOAD: Class = Class::named("Workload");
static MODULE: Class = Class::named("Module");
static ROW: Class = Class::named("Row");

pub fn module<'py>(py: Python<'py>, module: &Module) -> Named<'py> {
    MODULE.make(py, (&module.key, &module.identity, &module.tvm_version))
}

/// `target` is the text of the row's target, which a caller with many rows spells only once.
pub fn row<'py>(py: Python<'py>, log: &Log, row: &Row, target: &str) -> Named<'py> {
    let task = log.catalog.tasks[row.task as usize];
    let workload = &log.catalog.workloads[task.workload as usize];
    let fields = (
        log.files[row.file as usize].as_os_str(),
        row.line,
        Format::NAMES[workload.format as usize],
        &workload.text,
        target,
        row.outcome.mean_s,
        row.outcome.status.0,
        row.outcome.timestamp,
        task.module,
    );
    ROW.make(py, fields)
}
