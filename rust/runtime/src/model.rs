//! A loaded model that any number of threads may call.

use std::ffi::CStr;
use std::sync::{Arc, Mutex, OnceLock};

use crate::ffi::{self, kind, Any, Owned};
pub use crate::memory::Destination;
use crate::memory::{self, Arena};
use crate::stack::Stack;
pub use crate::stack::Watch;
use crate::tensor::{self, Input, Output, CPU};
use crate::trace::{self, Trace};
use crate::{gate, launch, Result};

const POOLED_ALLOCATOR: i64 = 2;

/// Gives our threads and our memory to the libraries that are loaded afterwards.
pub fn install() -> Result<()> {
    static INSTALLED: OnceLock<Result<()>> = OnceLock::new();
    let install = || {
        gate::watch_forks();
        launch::install();
        memory::install()
    };
    INSTALLED.get_or_init(install).clone()
}

/// One of TVM's virtual machines, which serves one call at a time.
struct Machine {
    module: Owned,
    main: Owned,
    arena: Arc<Arena>,
    stack: Stack,
}

/// The code and weights of a model, and a virtual machine for each call that has run at once.
///
/// `install` must come first.
pub struct Model {
    executable: Owned,
    idle: Mutex<Vec<Machine>>,
    /// Kept between traces, or each would time the first touch of its memory.
    traced: OnceLock<Arc<Arena>>,
}

/// How a model is to be called.
pub struct Settings {
    pub threads: usize,
    /// DLPack's number for the kind of device that runs the kernels.
    pub device: i32,
    /// Whether the model has a range of sizes, for the top of which its memory was planned.
    pub sizes_vary: bool,
}

impl Default for Settings {
    fn default() -> Settings {
        Settings {
            threads: 1,
            device: CPU,
            sizes_vary: false,
        }
    }
}

impl Model {
    pub fn open(path: &CStr) -> Result<Model> {
        let _call = gate::enter();
        // TVM's general loader goes by the file's suffix.
        let load = ffi::global(c"ffi.Module.load_from_file.so")?;
        let executable = load.call(&[Any::text(path), Any::text(c"so")])?;
        Ok(Model::of(executable))
    }

    fn of(executable: Owned) -> Model {
        Model {
            executable,
            idle: Mutex::default(),
            traced: OnceLock::new(),
        }
    }

    /// # Safety
    /// `address` must be that of a live module of TVM's.
    pub unsafe fn of_module(address: usize) -> Model {
        Model::of(Owned::share(Any::new(kind::MODULE, address as i64)))
    }

    /// Returns what a function with no arguments gives, or `None` if there is no such function.
    pub fn constant(&self, name: &CStr) -> Result<Option<Vec<Output>>> {
        let _call = gate::enter();
        let machine = self.machine(&Settings::default())?;
        let function = machine.module.find(name)?;
        function
            .map(|function| machine.outputs(&function.call(&[])?))
            .transpose()
    }

    /// Runs the model. An output may be computed in its destination, and then lies there.
    ///
    /// # Safety
    /// Each destination must be writable, overlap no other and no input, and outlive the outputs.
    pub unsafe fn call(
        &self,
        inputs: Vec<Input>,
        destinations: &[Destination],
        settings: &Settings,
        watch: Watch,
    ) -> Result<Vec<Output>> {
        let _call = gate::enter();
        let idle = || self.idle.lock().expect("nothing panics under this lock");
        let spare = idle().pop();
        let mut machine = spare.map_or_else(|| self.machine(settings), Ok)?;
        machine.arena.write_into(destinations);
        let outputs = machine.run(inputs, settings, watch);
        idle().push(machine);
        outputs
    }

    /// Counts the memory for results, outputs included, of the machines that are not in a call.
    pub fn held_bytes(&self) -> usize {
        let _call = gate::enter();
        let idle = self.idle.lock().expect("nothing panics under this lock");
        idle.iter().map(|machine| machine.arena.held_bytes()).sum()
    }

    /// Runs the model once, and returns the time of each function that it called.
    pub fn trace(&self, inputs: Vec<Input>, settings: &Settings, watch: Watch) -> Result<Trace> {
        let _call = gate::enter();
        let mut machine = self.machine(settings)?;
        machine.arena = self.traced.get_or_init(|| machine.arena).clone();
        let instrument = trace::instrument()?;
        let attach = machine.module.function(c"set_instrument")?;
        attach.call(&[*instrument.view()])?;
        let outputs = machine.run(inputs, settings, watch);
        let trace = trace::take();
        outputs.map(|_| trace)
    }

    fn machine(&self, settings: &Settings) -> Result<Machine> {
        let device = settings.device;
        let module = self.executable.function(c"vm_load_executable")?.call(&[])?;
        // A machine takes a type, a number and an allocator for each device, with the host last.
        let devices = if device == CPU {
            &[CPU][..]
        } else {
            &[device, CPU]
        };
        let setup = devices
            .iter()
            .flat_map(|&device| [device.into(), 0, POOLED_ALLOCATOR]);
        let setup: Vec<Any> = setup.map(Any::int).collect();
        module.function(c"vm_initialization")?.call(&setup)?;
        let main = module.function(c"main")?;
        Ok(Machine {
            module,
            main,
            arena: Arena::new(settings.sizes_vary),
            stack: Stack::new()?,
        })
    }
}

impl Machine {
    fn run(
        &mut self,
        inputs: Vec<Input>,
        settings: &Settings,
        watch: Watch,
    ) -> Result<Vec<Output>> {
        let tensors: Vec<Owned> = inputs.into_iter().map(Input::lend).collect::<Result<_>>()?;
        let arguments: Vec<Any> = tensors.iter().map(|tensor| *tensor.view()).collect();
        let call = || {
            if settings.device == CPU {
                return memory::with_arena(&self.arena, || self.main.call(&arguments));
            }
            // Binding arguments to a function copies them to the device.
            let binding = [
                Any::text(c"main"),
                Any::text(c"bound"),
                Any::new(kind::BOOL, 1),
            ];
            self.module
                .function(c"save_function")?
                .call(&[&binding, &arguments[..]].concat())?;
            self.module.function(c"bound")?.call(&[])
        };
        let result = self
            .stack
            .run(watch, || launch::with_threads(settings.threads, call))?;
        self.outputs(&result)
    }

    /// To be called while the inputs are alive, since a model may return one of them.
    fn outputs(&self, result: &Owned) -> Result<Vec<Output>> {
        let mut outputs = Vec::new();
        // SAFETY: `result` is owned, and the inputs are alive.
        unsafe { tensor::collect(result.view(), &self.arena, &mut outputs)? };
        Ok(outputs)
    }
}
