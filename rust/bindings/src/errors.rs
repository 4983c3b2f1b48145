//! Runs a job of the core without the GIL, and turns its errors into Python's.

use std::cell::RefCell;

use pyo3::exceptions::{PyKeyboardInterrupt, PyOSError};
use pyo3::prelude::*;
use tunebook_core::error::{Error, Watch};

pyo3::import_exception!(tunebook._errors, TunebookError);
pyo3::import_exception!(tunebook._errors, RecordError);
pyo3::import_exception!(tunebook._errors, NotALogError);

pub fn convert(error: Error) -> PyErr {
    match error {
        Error::Io(path, error) => {
            let text = error.to_string();
            let message = text
                .split(" (os error")
                .next()
                .unwrap_or_default()
                .to_owned();
            PyOSError::new_err((error.raw_os_error(), message, path.into_os_string()))
        }
        Error::Line(bad) => RecordError::new_err((bad.file.into_os_string(), bad.line, bad.reason)),
        Error::NotALog {
            file,
            appearance,
            is_read_whole,
        } => NotALogError::new_err((file.into_os_string(), appearance, is_read_whole)),
        Error::Changed(path) => TunebookError::new_err(format!(
            "{} has changed since it was read. Read it again.",
            path.display()
        )),
        Error::Stopped => PyKeyboardInterrupt::new_err(()),
    }
}

/// The job's watcher handles signals and calls `progress`. What either raises is raised from here.
pub fn watched<T: Send>(
    py: Python<'_>,
    progress: Option<Py<PyAny>>,
    job: impl FnOnce(Watch<'_>) -> Result<T, Error> + Send,
) -> PyResult<T> {
    py.detach(|| {
        let raised = RefCell::new(None);
        let watch = |bytes: u64| {
            let result = Python::attach(|py| {
                py.check_signals()?;
                progress
                    .iter()
                    .try_for_each(|progress| progress.call1(py, (bytes,)).map(drop))
            });
            result.map_err(|error| raised.replace(Some(error))).is_ok()
        };
        job(&watch).map_err(|error| raised.take().unwrap_or_else(|| convert(error)))
    })
}
