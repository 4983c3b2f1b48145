//! A table of records. `_core.pyi` says what each method gives.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::path::PathBuf;
use std::sync::OnceLock;

use pyo3::exceptions::PyIndexError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::{PyBytes, PyCapsule};
use tunebook_core::catalog::Format;
use tunebook_core::key::Key;
use tunebook_core::log::{self, Source};
use tunebook_core::module::Module;
use tunebook_core::select::{rank_for_compiling, Query, Selector};
use tunebook_core::store::Keep;
use tunebook_core::write::{self, Compression};

use crate::errors::{convert, watched, TunebookError};
use crate::text::Target;

#[pyclass(module = "tunebook._core")]
pub struct Log {
    inner: log::Log,
    /// Built by the first query, and dropped by any change.
    selector: OnceLock<Selector>,
    /// What relative paths start from; if empty, the working directory.
    folder: PathBuf,
}

fn at<T>(items: &[T], position: usize) -> PyResult<&T> {
    items
        .get(position)
        .ok_or_else(|| PyIndexError::new_err("index out of range"))
}

impl Log {
    fn selector(&self) -> &Selector {
        self.selector.get_or_init(|| Selector::new(&self.inner))
    }

    fn changed(&mut self) -> &mut log::Log {
        self.selector.take();
        &mut self.inner
    }
}

type RowFields<'a> = (
    &'a OsStr,
    u64,
    &'static str,
    &'a str,
    String,
    f64,
    u8,
    f64,
    Option<u32>,
);

#[pymethods]
impl Log {
    #[new]
    #[pyo3(signature = (*, top=None, hold=false, strict=false, excerpt_from=None))]
    fn new(top: Option<usize>, hold: bool, strict: bool, excerpt_from: Option<PathBuf>) -> Self {
        let keep = match top {
            Some(top) if excerpt_from.is_some() => Keep::Excerpt(top),
            Some(top) => Keep::Best(top),
            None if hold => Keep::AllHeld,
            None => Keep::All,
        };
        Self {
            inner: log::Log::new(keep, strict),
            selector: OnceLock::new(),
            folder: excerpt_from.unwrap_or_default(),
        }
    }

    #[pyo3(signature = (path, *, content=None, lines_before=0, in_database=false, progress=None))]
    fn read(
        &mut self,
        py: Python<'_>,
        path: PathBuf,
        content: Option<&[u8]>,
        lines_before: u64,
        in_database: bool,
        progress: Option<Py<PyAny>>,
    ) -> PyResult<(u64, u64, u64)> {
        let absolute = &std::path::absolute(self.folder.join(&path))?;
        let source = Source {
            path: &path,
            absolute,
            content,
            lines_before,
            in_database,
        };
        let log = self.changed();
        let summary = watched(py, progress, |watch| log.read(&source, watch))?;
        Ok((summary.lines, summary.fillers, summary.bad_lines))
    }

    fn restart_numbering(&mut self) {
        self.inner.restart_numbering();
    }

    fn settle(&mut self) {
        self.changed().store.settle();
    }

    fn clear(&mut self) {
        self.changed().clear();
    }

    fn add_module(&mut self, line: &[u8]) -> PyResult<u32> {
        let module = Module::from_line(line).map_err(TunebookError::new_err)?;
        Ok(self.changed().catalog.module(module, line))
    }

    fn __len__(&self) -> usize {
        self.inner.store.rows.len()
    }

    fn files(&self) -> Vec<&OsStr> {
        self.inner
            .files
            .iter()
            .map(|file| file.as_os_str())
            .collect()
    }

    fn workloads(&self) -> Vec<(&str, &str)> {
        let workloads = self.inner.catalog.workloads.iter();
        workloads
            .map(|w| (Format::NAMES[w.format as usize], w.text.as_str()))
            .collect()
    }

    fn targets(&self) -> Vec<Target> {
        self.inner
            .catalog
            .targets
            .iter()
            .cloned()
            .map(Target)
            .collect()
    }

    fn numbering(&self) -> Vec<Option<u32>> {
        self.inner.numbering.clone()
    }

    fn module_count(&self) -> usize {
        self.inner.catalog.modules.len()
    }

    fn module(&self, module: usize) -> PyResult<(&str, &str, &str)> {
        let module = &at(&self.inner.catalog.modules, module)?.module;
        Ok((&module.key, &module.identity, &module.tvm_version))
    }

    fn module_line(&self, module: usize) -> PyResult<&[u8]> {
        Ok(&at(&self.inner.catalog.modules, module)?.line)
    }

    fn bad_lines(&self) -> (u64, Vec<(OsString, u64, String)>) {
        let listed = self.inner.bad_lines.iter().cloned();
        (
            self.inner.bad_line_count,
            listed
                .map(|bad| (bad.file.into(), bad.line, bad.reason))
                .collect(),
        )
    }

    fn statuses(&self) -> Vec<u64> {
        self.inner.store.statuses.to_vec()
    }

    fn tallies(&self) -> Vec<(u32, u32, u64, u64, Option<f64>)> {
        let tasks = self
            .inner
            .catalog
            .tasks
            .iter()
            .zip(&self.inner.store.tallies);
        tasks
            .map(|(task, t)| (task.workload, task.target, t.records, t.failed, t.best_s))
            .collect()
    }

    fn column(&self, py: Python<'_>, name: &str) -> PyResult<(&'static str, Vec<u8>)> {
        py.detach(|| crate::columns::column(&self.inner, name))
    }

    fn row(&self, row: usize) -> PyResult<RowFields<'_>> {
        let (catalog, row) = (&self.inner.catalog, at(&self.inner.store.rows, row)?);
        let (task, outcome) = (catalog.tasks[row.task as usize], row.outcome);
        let workload = &catalog.workloads[task.workload as usize];
        Ok((
            self.inner.files[row.file as usize].as_os_str(),
            row.line,
            Format::NAMES[workload.format as usize],
            &workload.text,
            catalog.targets[task.target as usize].text(),
            outcome.mean_s,
            outcome.status.0,
            outcome.timestamp,
            task.module,
        ))
    }

    fn text<'py>(&self, py: Python<'py>, row: usize) -> PyResult<Bound<'py, PyBytes>> {
        let row = at(&self.inner.store.rows, row)?;
        Ok(PyBytes::new(
            py,
            self.inner.texts().get(row).map_err(convert)?,
        ))
    }

    fn best(
        &self,
        py: Python<'_>,
        workload: Option<&str>,
        target: Option<&Target>,
        format: Option<&str>,
        widen: (bool, bool),
        top: usize,
    ) -> Vec<(u32, f64, u8)> {
        let (compatible, any_kind) = widen;
        let formats = [Format::AutoTvm, Format::Ansor, Format::MetaSchedule];
        let format = formats
            .into_iter()
            .find(|&f| Some(Format::NAMES[f as usize]) == format);
        let query = Query {
            workload,
            target: target.map(|t| &t.0),
            format,
            compatible,
            any_kind,
            top,
        };
        let hits = py.detach(|| self.selector().best(&self.inner, &query));
        hits.into_iter()
            .map(|hit| (hit.row, hit.factor, hit.distance))
            .collect()
    }

    fn exact(&self, key: &str) -> Vec<u32> {
        self.inner.catalog.exact(key)
    }

    fn compatible(&self, py: Python<'_>, key: &str) -> Vec<(u32, f64)> {
        py.detach(|| {
            self.selector()
                .index
                .compatible(&self.inner.catalog.workloads, &Key::decode(key))
        })
    }

    fn ranked(&self, py: Python<'_>, modules: Vec<u32>, target: Option<&Target>) -> Vec<u8> {
        let rows = py.detach(|| rank_for_compiling(&self.inner, &modules, target.map(|t| &t.0)));
        rows.into_iter().flat_map(u32::to_ne_bytes).collect()
    }

    fn distinct_rows(&self, py: Python<'_>) -> PyResult<Vec<u32>> {
        watched(py, None, |watch| write::distinct_rows(&self.inner, watch))
    }

    fn write(
        &self,
        py: Python<'_>,
        path: PathBuf,
        suffix: &str,
        lines: Vec<PyBackedBytes>,
        rows: Vec<u32>,
        numbers: HashMap<u32, u32>,
    ) -> PyResult<()> {
        rows.iter()
            .try_for_each(|&row| at(&self.inner.store.rows, row as usize).map(drop))?;
        let lines: Vec<&[u8]> = lines.iter().map(AsRef::as_ref).collect();
        let file = (path.as_path(), Compression::of_suffix(suffix));
        watched(py, None, |watch| {
            write::write(&self.inner, file, &lines, &rows, &numbers, watch)
        })
    }

    fn arrow_stream<'py>(
        &self,
        py: Python<'py>,
        failures: HashMap<usize, String>,
    ) -> PyResult<Bound<'py, PyCapsule>> {
        let stream = py.detach(|| crate::arrow::stream(&self.inner, &failures));
        let stream = stream.map_err(|error| TunebookError::new_err(error.to_string()))?;
        PyCapsule::new_with_value(py, stream, c"arrow_array_stream")
    }
}
