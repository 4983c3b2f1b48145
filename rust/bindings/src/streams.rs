//! Files read and written piece by piece, whatever their compression.

use std::fs::File;
use std::io::{self, Read};
use std::path::PathBuf;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use tunebook_core::error::Error;
use tunebook_core::streams::{self, Compression, Sink, Stream};

use crate::errors::convert;

#[pyclass(unsendable, module = "tunebook._core")]
pub struct Reader {
    path: PathBuf,
    stream: Stream<'static>,
    #[pyo3(get)]
    is_utf16: bool,
    #[pyo3(get)]
    is_cut_short: bool,
}

impl Reader {
    /// An error of the system is raised. Any other means that compressed data ends too early.
    fn fail(&mut self, error: io::Error) -> PyResult<()> {
        if error.raw_os_error().is_some() {
            return Err(convert(Error::Io(self.path.clone(), error)));
        }
        (self.stream, self.is_cut_short) = (Box::new(io::empty()), true);
        Ok(())
    }
}

#[pymethods]
impl Reader {
    #[new]
    fn new(path: PathBuf) -> PyResult<Self> {
        let opened = File::open(&path).and_then(|file| streams::decode(Box::new(file)));
        let mut reader = Self {
            path,
            stream: Box::new(io::empty()),
            is_utf16: false,
            is_cut_short: false,
        };
        match opened {
            Ok(decoded) => (reader.stream, reader.is_utf16) = (decoded.stream, decoded.is_utf16),
            Err(error) => reader.fail(error)?,
        }
        Ok(reader)
    }

    fn read(&mut self, size: usize) -> PyResult<Vec<u8>> {
        let mut text = Vec::with_capacity(size);
        if let Err(error) = self
            .stream
            .by_ref()
            .take(size as u64)
            .read_to_end(&mut text)
        {
            self.fail(error)?;
        }
        Ok(text)
    }
}

#[pyclass(unsendable, module = "tunebook._core")]
pub struct Writer {
    path: PathBuf,
    sink: Option<Sink>,
}

fn finished() -> PyErr {
    PyValueError::new_err("the file is finished")
}

#[pymethods]
impl Writer {
    #[new]
    fn new(path: PathBuf, suffix: &str) -> PyResult<Self> {
        match Sink::create(&path, Compression::of_suffix(suffix)) {
            Ok(sink) => Ok(Self {
                path,
                sink: Some(sink),
            }),
            Err(error) => Err(convert(Error::Io(path, error))),
        }
    }

    fn write(&mut self, content: &[u8]) -> PyResult<()> {
        let written = self
            .sink
            .as_mut()
            .ok_or_else(finished)?
            .writer()
            .write_all(content);
        written.map_err(|error| convert(Error::Io(self.path.clone(), error)))
    }

    fn finish(&mut self) -> PyResult<()> {
        let written = self.sink.take().ok_or_else(finished)?.finish();
        written.map_err(|error| convert(Error::Io(self.path.clone(), error)))
    }
}

#[pyfunction]
pub fn plain_text(py: Python<'_>, content: &[u8]) -> (Vec<u8>, bool) {
    py.detach(|| streams::plain_text(content))
}

#[pyfunction]
pub fn compression_suffix(start: &[u8]) -> &'static str {
    Compression::of_content(start).map_or("", Compression::suffix)
}
