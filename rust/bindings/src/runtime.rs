//! Compiled models, called on NumPy's arrays.

use std::cell::{OnceCell, RefCell};
use std::ffi::{c_int, CString};
use std::fs::File;
use std::mem::ManuallyDrop;
use std::os::fd::{FromRawFd, RawFd};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use tunebook_runtime::model::{self, Model, Settings, Watch};
use tunebook_runtime::tensor::{DataType, Input, Output};

pyo3::import_exception!(tunebook._errors, TunebookError);

/// The memory of one output, for NumPy to build an array on.
#[pyclass(frozen, module = "tunebook._core")]
struct Memory(Output);

#[pymethods]
impl Memory {
    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let Output { address, bytes, .. } = this.get().0;
        match ffi::PyBuffer_FillInfo(view, this.as_ptr(), address as _, bytes as _, 0, flags) {
            0 => Ok(()),
            _ => Err(PyErr::fetch(this.py())),
        }
    }
}

/// An array's memory, borrowed. PyO3's own buffer asks for a format, and bfloat16 has none.
struct Borrowed(Box<ffi::Py_buffer>);

impl Borrowed {
    fn of(array: &Bound<'_, PyAny>) -> PyResult<Borrowed> {
        let mut view = Box::new(ffi::Py_buffer::new());
        // SAFETY: the box keeps the view in one place until it is released.
        match unsafe {
            ffi::PyObject_GetBuffer(array.as_ptr(), &mut *view, ffi::PyBUF_C_CONTIGUOUS)
        } {
            0 => Ok(Borrowed(view)),
            _ => Err(PyErr::fetch(array.py())),
        }
    }

    fn input(&self, dtype: DataType) -> Input<'_> {
        let view = &*self.0;
        // SAFETY: a contiguous view has `ndim` sizes and `len` bytes.
        unsafe {
            let shape = (0..view.ndim as usize)
                .map(|axis| *view.shape.add(axis) as i64)
                .collect();
            let bytes = match view.len {
                0 => &[],
                length => std::slice::from_raw_parts(view.buf.cast(), length as usize),
            };
            Input {
                bytes,
                shape,
                dtype,
            }
        }
    }
}

impl Drop for Borrowed {
    fn drop(&mut self) {
        // SAFETY: it never leaves `with_inputs`, which holds the GIL when it returns.
        unsafe { ffi::PyBuffer_Release(&mut *self.0) }
    }
}

type Arrays<'py> = Vec<Bound<'py, PyAny>>;
type Returned<'py> = Vec<(Bound<'py, PyTuple>, DataType, Memory)>;

fn with_inputs<T: Send>(
    py: Python<'_>,
    arrays: Arrays<'_>,
    dtypes: Vec<DataType>,
    run: impl FnOnce(Vec<Input>, Watch) -> tunebook_runtime::Result<T> + Send,
) -> PyResult<T> {
    let views: Vec<Borrowed> = arrays.iter().map(Borrowed::of).collect::<PyResult<_>>()?;
    let inputs = views
        .iter()
        .zip(dtypes)
        .map(|(view, dtype)| view.input(dtype))
        .collect();
    py.detach(|| {
        let (is_main, raised) = (OnceCell::new(), RefCell::new(None));
        let handle_signals = |py: Python<'_>| {
            py.check_signals()?;
            if is_main.get().is_none() {
                is_main.set(is_main_thread(py)?).ok();
            }
            Ok(())
        };
        // Only the main thread handles signals, so another need not wait for the GIL again.
        let watch = || {
            if is_main.get() == Some(&false) {
                return true;
            }
            // There is no attaching for a daemon thread once Python has begun to shut down.
            let handled: PyResult<()> = Python::try_attach(handle_signals).unwrap_or(Ok(()));
            handled.map_err(|error| raised.replace(Some(error))).is_ok()
        };
        run(inputs, &watch).map_err(|cause| {
            raised
                .take()
                .unwrap_or_else(|| TunebookError::new_err(cause))
        })
    })
}

fn is_main_thread(py: Python<'_>) -> PyResult<bool> {
    let threading = py.import("threading")?;
    let main = threading.call_method0("main_thread")?.getattr("ident")?;
    main.eq(threading.call_method0("get_ident")?)
}

fn returned(py: Python<'_>, outputs: Vec<Output>) -> PyResult<Returned<'_>> {
    let convert = |output: Output| {
        Ok((
            PyTuple::new(py, &output.shape)?,
            output.dtype,
            Memory(output),
        ))
    };
    outputs.into_iter().map(convert).collect()
}

#[pyclass(weakref, module = "tunebook._core")]
pub struct Executable {
    model: Model,
    settings: Settings,
}

impl Executable {
    fn of(model: Model) -> Executable {
        Executable {
            model,
            settings: Settings::default(),
        }
    }
}

#[pymethods]
impl Executable {
    #[staticmethod]
    fn open(py: Python<'_>, path: PathBuf) -> PyResult<Executable> {
        let path = CString::new(path.into_os_string().into_vec())?;
        py.detach(|| Model::open(&path))
            .map(Executable::of)
            .map_err(TunebookError::new_err)
    }

    #[staticmethod]
    fn of_module(address: usize) -> Executable {
        // SAFETY: the one caller takes the address from a module that it holds.
        Executable::of(unsafe { Model::of_module(address) })
    }

    fn configure(&mut self, threads: usize, device: i32, sizes_vary: bool) {
        self.settings = Settings {
            threads: threads.max(1),
            device,
            sizes_vary,
        };
    }

    fn constant<'py>(&self, py: Python<'py>, name: &str) -> PyResult<Option<Returned<'py>>> {
        let name = CString::new(name)?;
        let outputs = py
            .detach(|| self.model.constant(&name))
            .map_err(TunebookError::new_err)?;
        outputs.map(|outputs| returned(py, outputs)).transpose()
    }

    #[pyo3(signature = (arrays, dtypes, destinations = Vec::new()))]
    fn call<'py>(
        &self,
        py: Python<'py>,
        arrays: Arrays<'py>,
        dtypes: Vec<DataType>,
        destinations: Vec<model::Destination>,
    ) -> PyResult<Returned<'py>> {
        // SAFETY: `_runtime/destinations.py` checks the arrays, and holds them until it is done.
        let run = |inputs: Vec<Input>, watch: Watch| unsafe {
            self.model
                .call(inputs, &destinations, &self.settings, watch)
        };
        returned(py, with_inputs(py, arrays, dtypes, run)?)
    }

    fn held_bytes(&self, py: Python<'_>) -> usize {
        py.detach(|| self.model.held_bytes())
    }

    fn trace(
        &self,
        py: Python<'_>,
        arrays: Arrays<'_>,
        dtypes: Vec<DataType>,
    ) -> PyResult<Vec<(String, f64, Vec<i64>)>> {
        with_inputs(py, arrays, dtypes, |inputs, watch| {
            self.model.trace(inputs, &self.settings, watch)
        })
    }
}

#[pyfunction]
pub fn install_runtime() -> PyResult<()> {
    model::install().map_err(TunebookError::new_err)
}

#[pyfunction]
pub fn allow_own_cores() {
    tunebook_runtime::allow_own_cores();
}

#[pyfunction]
pub fn checksum(
    py: Python<'_>,
    file: RawFd,
    start: u64,
    end: u64,
    copy: Option<RawFd>,
    threads: u64,
) -> PyResult<u64> {
    // SAFETY: the caller keeps the descriptors open, and they are not closed here.
    let borrow = |descriptor| ManuallyDrop::new(unsafe { File::from_raw_fd(descriptor) });
    let (file, copy) = (borrow(file), copy.map(borrow));
    Ok(py.detach(|| tunebook_runtime::checksum::of(&file, start..end, copy.as_deref(), threads))?)
}

#[pyfunction]
pub fn flop_rate(py: Python<'_>, threads: usize) -> f64 {
    py.detach(|| tunebook_runtime::rates::flops(threads))
}

#[pyfunction]
pub fn read_rate(py: Python<'_>, threads: usize, working_set: usize) -> f64 {
    py.detach(|| tunebook_runtime::rates::bytes(threads, working_set))
}

#[pyfunction]
pub fn missing_features() -> Vec<&'static str> {
    tunebook_runtime::features::missing()
}
