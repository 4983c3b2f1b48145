//! Arrays on their way into a model and out of it.

use crate::dlpack::{on, ElementType, Tensor};
pub use crate::dlpack::{DataType, CPU};
use crate::ffi::{self, kind, Any, Owned, Span};
use crate::memory::{Arena, Block, ALIGNMENT};
use crate::Result;

const INT64: DataType = 64;
const FLOAT64: DataType = 2 << 8 | 64;
const BOOL: DataType = 6 << 8 | 8;

fn aligned_copy(bytes: &[u8]) -> Result<Block> {
    let copy = Block::new(bytes.len())?;
    // SAFETY: the new memory is as long.
    unsafe { std::ptr::copy_nonoverlapping(bytes.as_ptr(), copy.start(), bytes.len()) };
    Ok(copy)
}

/// An array in row-major order, whose `bytes` hold exactly its elements.
pub struct Input<'a> {
    pub bytes: &'a [u8],
    pub shape: Vec<i64>,
    pub dtype: DataType,
}

impl Input<'_> {
    /// Returns a tensor on the same memory, or on a copy if that is misaligned.
    pub(crate) fn lend(self) -> Result<Owned> {
        let (start, dtype) = (self.bytes.as_ptr().cast_mut(), ElementType::of(self.dtype));
        if (start as usize).is_multiple_of(ALIGNMENT) {
            return on(start, self.shape, dtype, ());
        }
        let copy = aligned_copy(self.bytes)?;
        on(copy.start(), self.shape, dtype, copy)
    }
}

enum Owner {
    Copy { _memory: Block },
    Tvm { _tensor: Owned },
}

/// An array whose memory nothing else reads or writes.
pub struct Output {
    pub address: usize,
    pub bytes: usize,
    pub shape: Vec<i64>,
    pub dtype: DataType,
    _owner: Owner,
}

impl Output {
    fn on(memory: Block, bytes: usize, shape: &[i64], dtype: DataType) -> Output {
        Output {
            address: memory.start() as usize,
            bytes,
            shape: shape.to_vec(),
            dtype,
            _owner: Owner::Copy { _memory: memory },
        }
    }

    fn copy_of(bytes: &[u8], shape: &[i64], dtype: DataType) -> Result<Output> {
        Ok(Output::on(aligned_copy(bytes)?, bytes.len(), shape, dtype))
    }
}

/// Appends the arrays in what a model returned, with tuples flattened.
///
/// # Safety
/// `value` and the inputs of the call that returned it must be alive.
pub(crate) unsafe fn collect(value: &Any, arena: &Arena, outputs: &mut Vec<Output>) -> Result<()> {
    let output = match value.kind {
        kind::ARRAY => {
            let mut items = value.fields::<Span<Any>>().items().iter();
            return items.try_for_each(|item| collect(item, arena, outputs));
        }
        kind::TENSOR => from_tensor(value, arena, outputs),
        kind::SHAPE => {
            let sizes = value.fields::<Span<i64>>().items();
            let bytes = ffi::slice(sizes.as_ptr().cast(), size_of_val(sizes));
            Output::copy_of(bytes, &[sizes.len() as i64], INT64)
        }
        kind::INT => Output::copy_of(&value.bits.to_ne_bytes(), &[], INT64),
        kind::FLOAT => Output::copy_of(&value.bits.to_ne_bytes(), &[], FLOAT64),
        kind::BOOL => Output::copy_of(&[u8::from(value.bits != 0)], &[], BOOL),
        _ => Err(format!(
            "output {} is not an array or a number",
            outputs.len()
        )),
    };
    outputs.push(output?);
    Ok(())
}

unsafe fn from_tensor(value: &Any, arena: &Arena, earlier: &[Output]) -> Result<Output> {
    let tensor = value.fields::<Tensor>();
    let ElementType { code, bits, lanes } = tensor.dtype;
    if lanes != 1 || !bits.is_multiple_of(8) {
        let number = earlier.len();
        return Err(format!("output {number} has a data type that NumPy lacks"));
    }
    let dtype = DataType::from_be_bytes([code, bits]);
    let (address, bytes, shape) = (tensor.start() as usize, tensor.bytes(), tensor.shape());
    if tensor.device[0] != CPU {
        let memory = Block::new(bytes)?;
        let destination = Any::new(kind::POINTER, memory.start() as i64);
        let download = ffi::global(c"runtime.TVMTensorCopyToBytes")?;
        download.call(&[*value, destination, Any::int(bytes as i64)])?;
        return Ok(Output::on(memory, bytes, shape, dtype));
    }
    // Memory that this call did not take may be an input or a weight. And a small output must not
    // hold a large block, since users keep outputs by the million.
    let is_own = arena.block_around(address).is_some_and(|n| n / 4 <= bytes);
    let overlaps =
        |other: &Output| other.address < address + bytes && address < other.address + other.bytes;
    let is_in_place = arena.is_destination(earlier.len(), (address, bytes));
    if !is_in_place && (!is_own || earlier.iter().any(overlaps)) {
        return Output::copy_of(ffi::slice(tensor.start(), bytes), shape, dtype);
    }
    let _tensor = Owned::share(*value);
    Ok(Output {
        address,
        bytes,
        shape: shape.to_vec(),
        dtype,
        _owner: Owner::Tvm { _tensor },
    })
}
