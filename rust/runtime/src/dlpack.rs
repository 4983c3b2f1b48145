//! DLPack's structures, in which TVM takes and gives tensors.

use std::ptr::null_mut;

use crate::ffi::{self, api, checked, kind, Handle, Owned};
use crate::Result;

pub const CPU: i32 = 1;

/// DLPack's type code in the high byte, and the number of bits in the low one.
pub type DataType = u16;

/// DLPack's `DLDataType`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ElementType {
    pub code: u8,
    pub bits: u8,
    pub lanes: u16,
}

impl ElementType {
    pub const BYTE: ElementType = ElementType::of(1 << 8 | 8);

    pub const fn of(dtype: DataType) -> ElementType {
        let [code, bits] = dtype.to_be_bytes();
        ElementType {
            code,
            bits,
            lanes: 1,
        }
    }

    /// Returns `None` if a size is negative, or the product overflows.
    pub fn bytes_of(self, shape: &[i64]) -> Option<usize> {
        let each = usize::from(self.bits) * usize::from(self.lanes);
        let times = |bits: usize, &size: &i64| bits.checked_mul(size.try_into().ok()?);
        Some(shape.iter().try_fold(each, times)?.div_ceil(8))
    }
}

/// DLPack's `DLTensor`.
#[repr(C)]
pub struct Tensor {
    data: *mut u8,
    pub device: [i32; 2],
    rank: i32,
    pub dtype: ElementType,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

impl Tensor {
    pub fn start(&self) -> *mut u8 {
        self.data.wrapping_add(self.byte_offset as usize)
    }

    pub fn shape(&self) -> &[i64] {
        // SAFETY: a live tensor owns its sizes.
        unsafe { ffi::slice(self.shape, self.rank as usize) }
    }

    pub fn bytes(&self) -> usize {
        self.dtype.bytes_of(self.shape()).unwrap_or(0)
    }
}

/// DLPack's `DLManagedTensor`, followed by what it points to.
#[repr(C)]
struct Managed<T> {
    tensor: Tensor,
    context: Handle,
    deleter: unsafe extern "C" fn(*mut Managed<T>),
    shape: Vec<i64>,
    owner: T,
}

/// Returns a tensor of TVM's on this memory. It holds `owner` for as long as it lives.
pub fn on<T>(data: *mut u8, shape: Vec<i64>, dtype: ElementType, owner: T) -> Result<Owned> {
    unsafe extern "C" fn delete<T>(managed: *mut Managed<T>) {
        drop(Box::from_raw(managed));
    }
    let tensor = Tensor {
        data,
        device: [CPU, 0],
        rank: shape.len() as i32,
        dtype,
        shape: shape.as_ptr(),
        strides: std::ptr::null(),
        byte_offset: 0,
    };
    let managed = Box::into_raw(Box::new(Managed {
        tensor,
        context: null_mut(),
        deleter: delete,
        shape,
        owner,
    }));
    let mut handle = null_mut();
    // SAFETY: TVM owns the box from here on, and calls its deleter.
    unsafe {
        checked((api().from_dlpack)(managed.cast(), 0, 0, &mut handle))?;
        Ok(Owned::adopt(kind::TENSOR, handle))
    }
}
