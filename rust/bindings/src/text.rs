//! Keys, targets and single lines.

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use tunebook_core::json::{self, Value};
use tunebook_core::key::Key;
use tunebook_core::line::{self, Line, Parser};
use tunebook_core::module::Module;
use tunebook_core::{target, vet};

use crate::errors::TunebookError;
use crate::rows;

#[pyclass(frozen, module = "tunebook._core")]
pub struct Target(pub target::Target);

#[pymethods]
impl Target {
    #[new]
    fn new(text: &str) -> PyResult<Self> {
        let refuse =
            |why| TunebookError::new_err(format!("Cannot read the target {text:?}: {why}."));
        target::Target::parse(text).map(Self).map_err(refuse)
    }

    #[getter]
    fn text(&self) -> String {
        self.0.text()
    }

    #[getter]
    fn kind(&self) -> &str {
        &self.0.kind
    }

    #[getter]
    fn model(&self) -> &str {
        self.0.model()
    }

    #[getter]
    fn keys(&self) -> Vec<String> {
        self.0.keys.clone()
    }

    fn rank(&self, wanted: &Self) -> Option<u8> {
        self.0.rank(&wanted.0)
    }
}

#[pyfunction]
pub fn decode_workload_key(key: &str) -> (String, Option<String>) {
    let Key { name, args } = Key::decode(key);
    (
        json::dump(&name),
        args.map(|args| json::dump(&Value::Array(args.into()))),
    )
}

#[pyfunction]
pub fn distance_factor(wanted: &str, tuned: &str) -> f64 {
    Key::decode(wanted).factor(&Key::decode(tuned))
}

#[pyfunction]
pub fn describe_workload<'py>(py: Python<'py>, line: &[u8]) -> rows::Named<'py> {
    let module = py
        .detach(|| Module::from_line(line))
        .map_err(TunebookError::new_err)?;
    rows::module(py, &module)
}

#[pyfunction]
pub fn check_line(line: &[u8]) -> Option<String> {
    match Parser::default().parse(line) {
        Line::Bad(reason) => Some(reason),
        _ => None,
    }
}

#[pyfunction]
pub fn line_limit(start: &[u8]) -> usize {
    vet::line_limit(start)
}

#[pyfunction]
pub fn salvage<'py>(py: Python<'py>, line: &[u8]) -> Vec<Bound<'py, PyBytes>> {
    py.detach(|| line::salvage(line))
        .into_iter()
        .map(|record| PyBytes::new(py, record))
        .collect()
}
