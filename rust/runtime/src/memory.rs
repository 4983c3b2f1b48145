//! The memory of a model's intermediate results and outputs.
//!
//! TVM's allocator reuses a block only for a request of the same size, and never returns one. It
//! grows without bound when sizes vary. So we replace the two functions through which a virtual
//! machine allocates. Outside `with_arena` they pass the request on to TVM's own.
//!
//! A library plans each *storage* for the top of its ranges, and lays several tensors in it, one
//! after another. Where sizes vary, a large storage gets no memory, and each of its tensors takes
//! what it needs.

use std::alloc::{self, Layout};
use std::cell::RefCell;
use std::collections::VecDeque;
use std::ffi::c_int;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use crate::dlpack::{self, ElementType};
use crate::ffi::{self, api, kind, Any, Handle, Owned, Span};
use crate::{launch, stack, Result};

/// Kernels are compiled for data that starts at a multiple of this.
pub const ALIGNMENT: usize = 64;
const MOST_SPARE_BLOCKS: usize = 256;
/// Up to this size a storage is allocated as planned, which keeps its tensors in the same pages.
const MOST_PLANNED_BYTES: usize = 16 << 20;

pub struct Block(NonNull<u8>, Layout);

// SAFETY: it owns its memory.
unsafe impl Send for Block {}
unsafe impl Sync for Block {}

impl Block {
    pub fn new(bytes: usize) -> Result<Block> {
        let failure = || format!("out of memory for a tensor of {bytes} bytes");
        let layout = Layout::from_size_align(bytes.max(1), ALIGNMENT).map_err(|_| failure())?;
        // SAFETY: the size is not zero.
        let data = NonNull::new(unsafe { alloc::alloc(layout) });
        Ok(Block(data.ok_or_else(failure)?, layout))
    }

    pub fn start(&self) -> *mut u8 {
        self.0.as_ptr()
    }

    fn bytes(&self) -> usize {
        self.1.size()
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: it was allocated with this layout.
        unsafe { alloc::dealloc(self.start(), self.1) }
    }
}

/// The blocks that one virtual machine reuses from call to call.
pub struct Arena {
    blocks: Mutex<Blocks>,
    sizes_vary: bool,
}

#[derive(Default)]
struct Blocks {
    /// The longest unused comes first. Each has the number of the last call that took it.
    spare: VecDeque<(Block, u64)>,
    spare_bytes: usize,
    /// The number of the latest call.
    call: u64,
    /// The start and size of each block that the latest call took.
    taken: Vec<(usize, usize)>,
    /// Of every block in use, the outputs of earlier calls included.
    lent_bytes: usize,
    /// Of the blocks that the latest call has in use.
    call_bytes: usize,
    /// The most that one call has held at once. Twice this is kept spare, at most.
    peak_bytes: usize,
    /// The caller's arrays for the latest call's outputs, and whether a storage has taken each.
    destinations: Vec<(Destination, bool)>,
}

/// The address and the length in bytes of an array that the caller wants an output in.
pub type Destination = (usize, usize);

impl Arena {
    pub fn new(sizes_vary: bool) -> Arc<Arena> {
        Arc::new(Arena {
            blocks: Mutex::default(),
            sizes_vary,
        })
    }

    fn blocks(&self) -> MutexGuard<'_, Blocks> {
        self.blocks.lock().expect("nothing panics under this lock")
    }

    fn take(self: &Arc<Self>, bytes: usize) -> Result<Loan> {
        let bytes = rounded_up(bytes);
        let mut blocks = self.blocks();
        // Among blocks of one size, the one that was used last is the likeliest to be in the cache.
        let sizes = blocks
            .spare
            .iter()
            .map(|spare| spare.0.bytes())
            .enumerate()
            .rev();
        let fitting = sizes.filter(|&(_, size)| size >= bytes && size / 2 <= bytes);
        let best = fitting.min_by_key(|&(_, size)| size);
        let (block, is_listed) = match best.and_then(|(at, _)| blocks.spare.remove(at)) {
            Some((block, call)) => {
                blocks.spare_bytes -= block.bytes();
                (block, call == blocks.call)
            }
            None => (Block::new(bytes)?, false),
        };
        // Listing a block each time would fill the memory in a long loop.
        if !is_listed {
            blocks.taken.push((block.start() as usize, block.bytes()));
        }
        blocks.lent_bytes += block.bytes();
        blocks.call_bytes += block.bytes();
        blocks.peak_bytes = blocks.peak_bytes.max(blocks.call_bytes);
        Ok(Loan {
            block: Some(block),
            call: blocks.call,
            arena: Arc::downgrade(self),
        })
    }

    fn tensor(self: &Arc<Self>, shape: &[i64], dtype: ElementType, bytes: usize) -> Result<Owned> {
        let loan = self.take(bytes)?;
        dlpack::on(loan.start(), shape.to_vec(), dtype, loan)
    }

    /// Offers the caller's arrays, in the order of the outputs, to the next call.
    pub fn write_into(&self, destinations: &[Destination]) {
        self.blocks().destinations = destinations.iter().map(|&own| (own, false)).collect();
    }

    /// Tells whether an output lies exactly where the caller wants it.
    pub fn is_destination(&self, output: usize, place: Destination) -> bool {
        self.blocks().destinations.get(output) == Some(&(place, true))
    }

    /// A storage of an output's size is usually that output's. If not, the output is copied later.
    fn storage(self: &Arc<Self>, bytes: usize) -> Result<Owned> {
        let shape = [bytes as i64];
        for ((address, size), is_taken) in &mut self.blocks().destinations {
            if !*is_taken && *size == bytes && bytes > 0 && address.is_multiple_of(ALIGNMENT) {
                *is_taken = true;
                return dlpack::on(*address as *mut u8, shape.to_vec(), ElementType::BYTE, ());
            }
        }
        self.tensor(&shape, ElementType::BYTE, bytes)
    }

    fn give_back(&self, block: Block, call: u64) {
        let mut blocks = self.blocks();
        blocks.lent_bytes -= block.bytes();
        blocks.call_bytes = blocks.call_bytes.saturating_sub(block.bytes());
        blocks.spare_bytes += block.bytes();
        blocks.spare.push_back((block, call));
        while blocks.spare_bytes > 2 * blocks.peak_bytes || blocks.spare.len() > MOST_SPARE_BLOCKS {
            blocks.spare_bytes -= blocks.spare.pop_front().map_or(0, |spare| spare.0.bytes());
        }
    }

    /// Counts every block that has been taken and not freed, whether it is in use or spare.
    pub fn held_bytes(&self) -> usize {
        let blocks = self.blocks();
        blocks.lent_bytes + blocks.spare_bytes
    }

    /// Returns the size of the block that holds this address, if the latest call took that block.
    pub fn block_around(&self, address: usize) -> Option<usize> {
        let holds = |&&(start, bytes): &&(usize, usize)| (start..start + bytes).contains(&address);
        self.blocks().taken.iter().rfind(holds).map(|block| block.1)
    }
}

/// Rounding up to an eighth lets a tensor that grows a little in each call keep its block.
fn rounded_up(bytes: usize) -> usize {
    let step = 1_usize << (bytes / 8).max(ALIGNMENT).ilog2();
    bytes.max(1).div_ceil(step).saturating_mul(step)
}

/// A block in use. An output may outlive its model, and so its arena.
struct Loan {
    block: Option<Block>,
    call: u64,
    arena: Weak<Arena>,
}

impl Loan {
    fn start(&self) -> *mut u8 {
        self.block.as_ref().expect("only dropping takes it").start()
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        if let (Some(block), Some(arena)) = (self.block.take(), self.arena.upgrade()) {
            arena.give_back(block, self.call);
        }
    }
}

thread_local! {
    static ARENA: RefCell<Option<Arc<Arena>>> = const { RefCell::new(None) };
}

/// Runs one call of a model, which takes its memory from `arena`.
pub fn with_arena<T>(arena: &Arc<Arena>, call: impl FnOnce() -> T) -> T {
    let mut blocks = arena.blocks();
    blocks.call += 1;
    blocks.taken.clear();
    blocks.call_bytes = 0;
    drop(blocks);
    let before = ARENA.replace(Some(arena.clone()));
    let result = call();
    ARENA.set(before);
    result
}

/// Takes effect for the virtual machines that are made afterwards. To be called once.
pub fn install() -> Result<()> {
    ffi::replace_global(c"vm.builtin.alloc_storage", alloc_storage)?;
    ffi::replace_global(c"vm.builtin.alloc_tensor", alloc_tensor)
}

/// Takes the machine, a shape, a device, a data type and a scope. Our storage is a tensor of bytes.
unsafe extern "C" fn alloc_storage(
    stock: Handle,
    arguments: *const Any,
    count: i32,
    result: *mut Any,
) -> c_int {
    let given = ffi::slice(arguments, count as usize);
    let (Some(arena), [_, shape, _, dtype, ..]) = (ARENA.with_borrow(Clone::clone), given) else {
        return (api().call)(stock, arguments, count, result);
    };
    let planned = layout(shape, dtype).map(|(_, _, bytes)| bytes);
    // A plan for the top of a range may even have overflowed.
    let is_modest = matches!(planned, Ok(1..=MOST_PLANNED_BYTES));
    let storage = if arena.sizes_vary && !is_modest {
        dlpack::on(std::ptr::null_mut(), vec![0], ElementType::BYTE, ())
    } else {
        planned.and_then(|bytes| arena.storage(bytes))
    };
    ffi::answer(storage, result)
}

/// Takes a storage, an offset in bytes, a shape and a data type.
unsafe extern "C" fn alloc_tensor(
    stock: Handle,
    arguments: *const Any,
    count: i32,
    result: *mut Any,
) -> c_int {
    if let Err(message) = stack::checkpoint() {
        return ffi::raise(message);
    }
    let (storage, offset, shape, dtype) = match ffi::slice(arguments, count as usize) {
        [storage, offset, shape, dtype, ..] if storage.kind == kind::TENSOR => {
            (storage, offset.bits as usize, shape, dtype)
        }
        _ => return (api().call)(stock, arguments, count, result),
    };
    let view = layout(shape, dtype).and_then(|(shape, dtype, bytes)| {
        launch::expect_output(bytes);
        let whole = storage.fields::<dlpack::Tensor>();
        if whole.start().is_null() {
            let arena = ARENA
                .with_borrow(Clone::clone)
                .ok_or("a storage has outlived its call")?;
            return arena.tensor(shape, dtype, bytes);
        }
        if offset.saturating_add(bytes) > whole.bytes() {
            return Err(format!(
                "a tensor of shape {shape:?} is larger than was planned"
            ));
        }
        let start = whole.start().add(offset);
        dlpack::on(start, shape.to_vec(), dtype, Owned::share(*storage))
    });
    ffi::answer(view, result)
}

/// Returns a tensor's sizes, its type and its length in bytes.
unsafe fn layout<'a>(shape: &'a Any, dtype: &Any) -> Result<(&'a [i64], ElementType, usize)> {
    if shape.kind != kind::SHAPE {
        return Err("the library allocates in a way that this tunebook does not know".into());
    }
    let sizes = shape.fields::<Span<i64>>().items();
    let dtype: ElementType = std::mem::transmute(dtype.to_data_type()?);
    let bytes = dtype.bytes_of(sizes);
    let bytes = bytes.ok_or_else(|| format!("a tensor cannot have the shape {sizes:?}"))?;
    Ok((sizes, dtype, bytes))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_calls_reuse_their_blocks_and_growing_ones_keep_few() {
        let arena = Arena::new(true);
        let call = |bytes: usize| {
            let loans = with_arena(&arena, || {
                [bytes, 3 * bytes].map(|n| arena.take(n).unwrap())
            });
            loans.map(|loan| loan.start())
        };
        assert_eq!(call(5000), call(5000));
        for bytes in (0..1 << 20).step_by(97) {
            call(bytes);
        }
        assert!(arena.held_bytes() <= 10 << 20);
    }

    #[test]
    fn every_size_is_rounded_up_by_an_eighth_at_most() {
        for bytes in (10..60).flat_map(|power| [1_usize << power, (3 << power) + 1]) {
            assert!((bytes..=bytes + bytes / 8).contains(&rounded_up(bytes)));
        }
    }

    #[test]
    fn a_loop_lists_its_block_once() {
        let arena = Arena::new(false);
        for _ in 0..2 {
            with_arena(&arena, || (0..100).for_each(|_| drop(arena.take(8))));
            assert_eq!(arena.blocks().taken.len(), 1);
        }
    }
}
