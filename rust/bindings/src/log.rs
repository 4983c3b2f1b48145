//! A table of records. `_core.pyi` says what each method gives.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::path::PathBuf;
use std::sync::OnceLock;

use pyo3::exceptions::PyIndexError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::{PyBytes, PyCapsule, PyString};
use tunebook_core::catalog::Format;
use tunebook_core::error::Error;
use tunebook_core::key::Key;
use tunebook_core::log::{self, Source};
use tunebook_core::module::Module;
use tunebook_core::select::{rank_for_compiling, Query, Selector};
use tunebook_core::store::Keep;
use tunebook_core::streams::Compression;
use tunebook_core::vet::{vet, Verdict};
use tunebook_core::write;

use crate::drain::Drain;
use crate::errors::{convert, watched, TunebookError};
use crate::rows::{self, Named};
use crate::text::Target;

#[pyclass(module = "tunebook._core")]
pub struct Log {
    inner: log::Log,
    /// Built by the first query, and dropped by any change.
    selector: OnceLock<Selector>,
    /// What relative paths start from; if empty, the working directory.
    folder: PathBuf,
    drain: Option<Drain>,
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

#[pymethods]
impl Log {
    #[new]
    #[pyo3(signature = (*, top=None, hold=false, strict=false, excerpt_from=None, drain=None))]
    fn new(
        top: Option<usize>,
        hold: bool,
        strict: bool,
        excerpt_from: Option<PathBuf>,
        drain: Option<Py<PyAny>>,
    ) -> Self {
        let keep = match top {
            Some(top) if excerpt_from.is_some() => Keep::Excerpt(top),
            Some(top) => Keep::Best(top),
            None if hold || drain.is_some() => Keep::AllHeld,
            None => Keep::All,
        };
        Self {
            inner: log::Log::new(keep, strict),
            selector: OnceLock::new(),
            folder: excerpt_from.unwrap_or_default(),
            drain: drain.map(Drain::new),
        }
    }

    #[pyo3(signature = (path, *, content=None, lines_before=0, in_database=false, progress=None))]
    fn read<'py>(
        &mut self,
        py: Python<'py>,
        path: PathBuf,
        content: Option<&[u8]>,
        lines_before: u64,
        in_database: bool,
        progress: Option<Py<PyAny>>,
    ) -> Named<'py> {
        let absolute = &std::path::absolute(self.folder.join(&path))?;
        let source = Source {
            path: &path,
            absolute,
            content,
            lines_before,
            in_database,
        };
        self.selector.take();
        let (log, drain) = (&mut self.inner, &mut self.drain);
        let mut raised = None;
        let after_block = |log: &mut log::Log| {
            raised = drain.as_mut().and_then(|drain| drain.take_rows(log).err());
            raised.is_none().then_some(()).ok_or(Error::Stopped)
        };
        let summary = watched(py, progress, |watch| {
            log.read_in_steps(&source, watch, after_block)
        });
        let summary = raised.map_or(summary, Err)?;
        rows::LINE_COUNTS.make(py, (summary.lines, summary.fillers, summary.bad_lines))
    }

    fn vet<'py>(
        &mut self,
        py: Python<'py>,
        line: &[u8],
        in_database: bool,
    ) -> (Bound<'py, PyString>, String) {
        let (kind, reason) = match vet(self.changed(), line, in_database) {
            Verdict::Filler => (intern!(py, "filler"), String::new()),
            Verdict::Record => (intern!(py, "record"), String::new()),
            Verdict::Workload => (intern!(py, "workload"), String::new()),
            Verdict::Damaged(reason) => (intern!(py, "damaged"), reason),
            Verdict::DamagedWorkload(reason) => (intern!(py, "damaged workload"), reason),
            Verdict::Unusable(reason) => (intern!(py, "unusable"), reason),
        };
        (kind.clone(), reason)
    }

    fn note_hole(&mut self, line: &[u8]) {
        self.inner.note_hole(line);
    }

    fn skip_number(&mut self) {
        self.inner.numbering.push(None);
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

    fn workloads<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let workloads = self.inner.catalog.workloads.iter();
        workloads
            .map(|w| rows::WORKLOAD.make(py, (Format::NAMES[w.format as usize], &w.text)))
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

    fn module<'py>(&self, py: Python<'py>, module: usize) -> Named<'py> {
        rows::module(py, &at(&self.inner.catalog.modules, module)?.module)
    }

    fn module_line(&self, module: usize) -> PyResult<&[u8]> {
        Ok(&at(&self.inner.catalog.modules, module)?.line)
    }

    fn bad_lines<'py>(&self, py: Python<'py>) -> Named<'py> {
        let listed = self.inner.bad_lines.iter();
        let listed = listed
            .map(|bad| rows::BAD_LINE.make(py, (bad.file.as_os_str(), bad.line, &bad.reason)));
        rows::DAMAGE.make(
            py,
            (
                self.inner.bad_line_count,
                listed.collect::<PyResult<Vec<_>>>()?,
            ),
        )
    }

    fn damaged_lines(&self, path: PathBuf) -> Vec<u64> {
        self.inner
            .damaged_lines
            .get(&path)
            .cloned()
            .unwrap_or_default()
    }

    fn has_format(&self, format: &str) -> bool {
        let mut workloads = self.inner.catalog.workloads.iter();
        workloads.any(|workload| Format::NAMES[workload.format as usize] == format)
    }

    fn statuses(&self) -> Vec<u64> {
        self.inner.store.statuses.to_vec()
    }

    fn tallies<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let tasks = self
            .inner
            .catalog
            .tasks
            .iter()
            .zip(&self.inner.store.tallies);
        tasks
            .map(|(task, t)| {
                rows::TALLY.make(
                    py,
                    (task.workload, task.target, t.records, t.failed, t.best_s),
                )
            })
            .collect()
    }

    fn column(&self, py: Python<'_>, name: &str) -> PyResult<(&'static str, Vec<u8>)> {
        py.detach(|| crate::columns::column(&self.inner, name))
    }

    fn row<'py>(&self, py: Python<'py>, row: usize) -> Named<'py> {
        let (catalog, row) = (&self.inner.catalog, at(&self.inner.store.rows, row)?);
        let target = &catalog.targets[catalog.tasks[row.task as usize].target as usize];
        rows::row(py, &self.inner, row, &target.text())
    }

    fn text<'py>(&self, py: Python<'py>, row: usize) -> PyResult<Bound<'py, PyBytes>> {
        let row = at(&self.inner.store.rows, row)?;
        Ok(PyBytes::new(
            py,
            self.inner.texts().get(row).map_err(convert)?,
        ))
    }

    fn best<'py>(
        &self,
        py: Python<'py>,
        workload: Option<&str>,
        target: Option<&Target>,
        format: Option<&str>,
        widen: (bool, bool),
        top: usize,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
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
            .map(|hit| rows::HIT.make(py, (hit.row, hit.factor, hit.distance)))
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
