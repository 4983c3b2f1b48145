//! The rows of a log as columns of native numbers, for NumPy.

use pyo3::exceptions::PyKeyError;
use pyo3::prelude::*;
use tunebook_core::log::Log;
use tunebook_core::store::Row;

/// Returns the `struct` code of the column's items, and their bytes.
pub fn column(log: &Log, name: &str) -> PyResult<(&'static str, Vec<u8>)> {
    let rows = &log.store.rows;
    let integers = |get: &dyn Fn(&Row) -> i64| {
        (
            "q",
            rows.iter().flat_map(|row| get(row).to_ne_bytes()).collect(),
        )
    };
    let floats = |get: &dyn Fn(&Row) -> f64| {
        (
            "d",
            rows.iter().flat_map(|row| get(row).to_ne_bytes()).collect(),
        )
    };
    let task = |row: &Row| log.catalog.tasks[row.task as usize];
    Ok(match name {
        "file" => integers(&|row| row.file.into()),
        "line" => integers(&|row| row.line as i64),
        "workload" => integers(&|row| task(row).workload.into()),
        "target" => integers(&|row| task(row).target.into()),
        "module" => integers(&|row| task(row).module.map_or(-1, i64::from)),
        "format" => {
            integers(&|row| log.catalog.workloads[task(row).workload as usize].format as i64)
        }
        "status" => integers(&|row| row.outcome.status.0.into()),
        "error_no" => integers(&|row| row.outcome.error_no.into()),
        "mean_s" => floats(&|row| row.outcome.mean_s),
        "timestamp" => floats(&|row| row.outcome.timestamp),
        _ => return Err(PyKeyError::new_err(name.to_owned())),
    })
}
