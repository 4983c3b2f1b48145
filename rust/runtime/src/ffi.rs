//! TVM's stable C interface, as `tvm/ffi/c_api.h` lays it out.
//!
//! The functions are looked up at first use, so TVM's libraries must be in the process by then.

use std::ffi::{c_char, c_int, c_void, CStr, CString};
use std::ptr::null_mut;
use std::sync::OnceLock;

use crate::Result;

pub type Handle = *mut c_void;
pub type SafeCall = unsafe extern "C" fn(Handle, *const Any, i32, *mut Any) -> c_int;

/// The type indices that we pass or receive.
pub mod kind {
    pub const NONE: i32 = 0;
    pub const INT: i32 = 1;
    pub const BOOL: i32 = 2;
    pub const FLOAT: i32 = 3;
    pub const POINTER: i32 = 4;
    pub const DATA_TYPE: i32 = 5;
    pub const TENSOR_POINTER: i32 = 7;
    pub const RAW_STR: i32 = 8;
    pub const SMALL_STR: i32 = 11;
    pub const FIRST_OBJECT: i32 = 64;
    pub const STR: i32 = 65;
    pub const ERROR: i32 = 67;
    pub const FUNCTION: i32 = 68;
    pub const SHAPE: i32 = 69;
    pub const TENSOR: i32 = 70;
    pub const ARRAY: i32 = 71;
    pub const MODULE: i32 = 73;
}

/// An object's fields follow its reference count, type and deleter.
const OBJECT_HEADER_BYTES: usize = 24;

/// A borrowed value of any type.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Any {
    pub kind: i32,
    small_length: u32,
    pub bits: i64,
}

/// The first fields of a string, a shape and an array.
#[repr(C)]
pub struct Span<T> {
    data: *const T,
    length: usize,
}

impl<T> Span<T> {
    pub fn items(&self) -> &[T] {
        // SAFETY: spans are only found inside live objects, which own the items.
        unsafe { slice(self.data, self.length) }
    }
}

/// Like `from_raw_parts`, but allows the null pointer that C gives for nothing.
pub unsafe fn slice<'a, T>(data: *const T, length: usize) -> &'a [T] {
    if length == 0 {
        return &[];
    }
    std::slice::from_raw_parts(data, length)
}

impl Any {
    pub const fn new(kind: i32, bits: i64) -> Any {
        Any {
            kind,
            small_length: 0,
            bits,
        }
    }

    pub fn int(value: i64) -> Any {
        Any::new(kind::INT, value)
    }

    pub fn text(text: &CStr) -> Any {
        Any::new(kind::RAW_STR, text.as_ptr() as i64)
    }

    /// # Safety
    /// The value must be a live object whose fields begin as `T`.
    pub unsafe fn fields<T>(&self) -> &T {
        &*(self.bits as *const u8).add(OBJECT_HEADER_BYTES).cast()
    }

    /// # Safety
    /// What the value borrows must be alive.
    pub unsafe fn to_text(self) -> String {
        let small = self.bits.to_ne_bytes();
        let bytes = match self.kind {
            kind::RAW_STR => CStr::from_ptr(self.bits as *const c_char).to_bytes(),
            kind::SMALL_STR => &small[..self.small_length as usize],
            kind::STR => self.fields::<Span<u8>>().items(),
            _ => &[],
        };
        String::from_utf8_lossy(bytes).into_owned()
    }

    /// Returns the bytes of a `DLDataType`. A machine that is being traced passes its name instead.
    ///
    /// # Safety
    /// What the value borrows must be alive.
    pub unsafe fn to_data_type(self) -> Result<u32> {
        if self.kind == kind::DATA_TYPE {
            return Ok(std::mem::transmute_copy(&self.bits));
        }
        let (name, mut dtype) = (CString::new(self.to_text()).unwrap_or_default(), 0);
        checked((api().parse_data_type)(&span_of(&name), &mut dtype))?;
        Ok(dtype)
    }
}

/// A value that holds a reference to its object, if it is one.
pub struct Owned(Any);

impl Owned {
    /// # Safety
    /// The caller gives up one reference to an object of this kind.
    pub unsafe fn adopt(kind: i32, object: Handle) -> Owned {
        Owned(Any::new(kind, object as i64))
    }

    /// # Safety
    /// What the value borrows must be alive.
    pub unsafe fn share(value: Any) -> Owned {
        if value.kind >= kind::FIRST_OBJECT {
            (api().increment)(value.bits as Handle);
        }
        Owned(value)
    }

    pub fn view(&self) -> &Any {
        &self.0
    }

    pub fn call(&self, arguments: &[Any]) -> Result<Owned> {
        assert_eq!(self.0.kind, kind::FUNCTION);
        let mut result = Owned(Any::new(kind::NONE, 0));
        let (function, count) = (self.0.bits as Handle, arguments.len() as i32);
        // SAFETY: this is a function, and it checks the types of its arguments.
        checked(unsafe { (api().call)(function, arguments.as_ptr(), count, &mut result.0) })?;
        Ok(result)
    }

    /// Returns a module's function of this name, if it has one.
    pub fn find(&self, name: &CStr) -> Result<Option<Owned>> {
        let arguments = [self.0, Any::text(name), Any::new(kind::BOOL, 0)];
        let found = global(c"ffi.ModuleGetFunction")?.call(&arguments)?;
        Ok((found.0.kind == kind::FUNCTION).then_some(found))
    }

    pub fn function(&self, name: &CStr) -> Result<Owned> {
        self.find(name)?
            .ok_or_else(|| format!("it has no function {name:?}"))
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        if self.0.kind >= kind::FIRST_OBJECT {
            // SAFETY: we hold one reference, and TVM counts them atomically.
            unsafe { (api().decrement)(self.0.bits as Handle) };
        }
    }
}

fn span_of(name: &CStr) -> Span<u8> {
    Span {
        data: name.as_ptr().cast(),
        length: name.count_bytes(),
    }
}

/// Returns a function of TVM's that calls `body`, with `state` as the first argument.
pub fn new_function(state: Handle, body: SafeCall) -> Result<Owned> {
    let mut function = null_mut();
    // SAFETY: with no deleter, TVM only passes the state on.
    unsafe {
        checked((api().new_function)(state, body, null_mut(), &mut function))?;
        Ok(Owned::adopt(kind::FUNCTION, function))
    }
}

/// Replaces a global function with `body`, whose first argument is then the replaced one.
pub fn replace_global(name: &CStr, body: SafeCall) -> Result<()> {
    let stock = std::mem::ManuallyDrop::new(global(name)?);
    let ours = new_function(stock.0.bits as Handle, body)?;
    // SAFETY: TVM copies the name, and takes a reference to the function.
    checked(unsafe { (api().set_global)(&span_of(name), ours.0.bits as Handle, 1) })
}

/// Raises an error on this thread, and returns the status that tells TVM so.
pub fn raise(message: String) -> c_int {
    let message = CString::new(message).unwrap_or_default();
    // SAFETY: TVM copies both strings.
    unsafe { (api().raise)(c"RuntimeError".as_ptr(), message.as_ptr()) };
    -1
}

/// Ends a call that TVM made to us, and returns its status.
///
/// # Safety
/// `result` must be the place that TVM gave for the result.
pub unsafe fn answer(value: Result<Owned>, result: *mut Any) -> c_int {
    value.map_or_else(raise, |value| {
        *result = std::mem::ManuallyDrop::new(value).0;
        0
    })
}

pub fn global(name: &CStr) -> Result<Owned> {
    let mut function = null_mut();
    // SAFETY: the name outlives the call, which gives us a reference or null.
    unsafe {
        checked((api().get_global)(&span_of(name), &mut function))?;
        if function.is_null() {
            return Err(format!("TVM's runtime has no function {name:?}"));
        }
        Ok(Owned::adopt(kind::FUNCTION, function))
    }
}

/// Turns a status into the message of the error that TVM raised on this thread.
pub fn checked(status: c_int) -> Result<()> {
    if status == 0 {
        return Ok(());
    }
    let mut error = null_mut();
    // SAFETY: an error's first two fields are its kind and its message.
    unsafe {
        (api().take_error)(&mut error);
        if error.is_null() {
            return Err(format!("a kernel failed with status {status}"));
        }
        let error = Owned::adopt(kind::ERROR, error);
        let [_, message] = error.0.fields::<[Span<u8>; 2]>();
        Err(String::from_utf8_lossy(message.items()).into_owned())
    }
}

/// TVM's `TVMParallelGroupEnv`.
#[repr(C)]
pub struct Group {
    /// Null in the groups that we make.
    pub sync_handle: Handle,
    pub tasks: i32,
}

pub type Body = unsafe extern "C" fn(c_int, *mut Group, Handle) -> c_int;
pub type Launch = unsafe extern "C" fn(Body, Handle, c_int) -> c_int;
pub type Barrier = unsafe extern "C" fn(c_int, *mut Group) -> c_int;

pub struct Api {
    increment: unsafe extern "C" fn(Handle) -> c_int,
    decrement: unsafe extern "C" fn(Handle) -> c_int,
    pub call: SafeCall,
    set_global: unsafe extern "C" fn(*const Span<u8>, Handle, c_int) -> c_int,
    get_global: unsafe extern "C" fn(*const Span<u8>, *mut Handle) -> c_int,
    parse_data_type: unsafe extern "C" fn(*const Span<u8>, *mut u32) -> c_int,
    take_error: unsafe extern "C" fn(*mut Handle),
    raise: unsafe extern "C" fn(*const c_char, *const c_char),
    new_function: unsafe extern "C" fn(Handle, SafeCall, Handle, *mut Handle) -> c_int,
    pub from_dlpack: unsafe extern "C" fn(Handle, i32, i32, *mut Handle) -> c_int,
    pub register_symbol: unsafe extern "C" fn(*const c_char, Handle) -> c_int,
    pub stock_launch: Launch,
    pub stock_barrier: Barrier,
}

pub fn api() -> &'static Api {
    static API: OnceLock<Api> = OnceLock::new();
    // SAFETY: each field has the type that TVM's headers declare.
    API.get_or_init(|| unsafe {
        Api {
            increment: symbol(c"TVMFFIObjectIncRef"),
            decrement: symbol(c"TVMFFIObjectDecRef"),
            call: symbol(c"TVMFFIFunctionCall"),
            get_global: symbol(c"TVMFFIFunctionGetGlobal"),
            set_global: symbol(c"TVMFFIFunctionSetGlobal"),
            parse_data_type: symbol(c"TVMFFIDataTypeFromString"),
            take_error: symbol(c"TVMFFIErrorMoveFromRaised"),
            raise: symbol(c"TVMFFIErrorSetRaisedFromCStr"),
            new_function: symbol(c"TVMFFIFunctionCreate"),
            from_dlpack: symbol(c"TVMFFITensorFromDLPack"),
            register_symbol: symbol(c"TVMFFIEnvModRegisterContextSymbol"),
            stock_launch: symbol(c"TVMBackendParallelLaunch"),
            stock_barrier: symbol(c"TVMBackendParallelBarrier"),
        }
    })
}

unsafe fn symbol<F: Copy>(name: &CStr) -> F {
    let address = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
    assert!(
        !address.is_null(),
        "TVM's runtime is not loaded: no {name:?}"
    );
    std::mem::transmute_copy(&address)
}
