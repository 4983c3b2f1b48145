//! Hashes a part of a file about as fast as memory is read, and can copy it in the same pass.
//!
//! The file is read and not mapped, since a mapped file that is cut short kills the process.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use xxhash_rust::xxh3::xxh3_64;

/// Libraries hold checksums that depend on this, so it must not change.
const BLOCK_BYTES: u64 = 1 << 18;
/// A thread is not worth starting for fewer blocks.
const BLOCKS_PER_THREAD: u64 = 16;

/// Returns the XXH3 hash of the blocks' hashes. `copy` gets the same bytes at the same offsets.
pub fn of(file: &File, part: Range<u64>, copy: Option<&File>, threads: u64) -> io::Result<u64> {
    let blocks = part.end.saturating_sub(part.start).div_ceil(BLOCK_BYTES);
    let each = blocks.div_ceil(threads.max(1)).max(BLOCKS_PER_THREAD);
    let hash_from = |first: u64| -> io::Result<Vec<u8>> {
        let (mut buffer, mut hashes) = (vec![0; BLOCK_BYTES as usize], Vec::new());
        for number in first..blocks.min(first + each) {
            let start = part.start + number * BLOCK_BYTES;
            let block = &mut buffer[..BLOCK_BYTES.min(part.end - start) as usize];
            file.read_exact_at(block, start)?;
            hashes.extend(xxh3_64(block).to_le_bytes());
            copy.map_or(Ok(()), |copy| copy.write_all_at(block, start))?;
        }
        Ok(hashes)
    };
    std::thread::scope(|scope| {
        let spawn =
            |first| std::thread::Builder::new().spawn_scoped(scope, move || hash_from(first));
        let others: Vec<_> = (each..blocks).step_by(each as usize).map(spawn).collect();
        let mut hashes = hash_from(0)?;
        for other in others {
            hashes.extend(other?.join().expect("hashing does not panic")?);
        }
        Ok(xxh3_64(&hashes))
    })
}
