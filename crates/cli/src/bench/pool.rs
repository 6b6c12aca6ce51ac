//! The memory that blocks move between: filling it, checking it and wiping it.

use std::ptr::null_mut;

use ferrywire::{Access, Block, Engine, RawMemory, Region};
use ferrywire_sys::headroom;
use ferrywire_verify::{FILL, GUARD, Landing, Mismatch, Pattern, Readable};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use super::case::MemoryKind;
use crate::Failure;

const HUGE_PAGE: usize = 2 << 20;

/// Refuses a pool for which the kernel would kill the process.
pub fn check_room(len: u64) -> Result<(), Failure> {
    match headroom::free_bytes() {
        Some(free) if free < len => Err(Failure::failed(format!(
            "a pool needs {len} bytes and {free} are free; lower --size, --batch or --pool"
        ))),
        _ => Ok(()),
    }
}

/// A region that starts as all [`FILL`], and closes when dropped.
pub struct Pool(Region);

impl Pool {
    pub fn new(engine: &Engine, name: &str, kind: MemoryKind, len: u64) -> Result<Self, Failure> {
        check_room(len)?;
        let pool = Self(match kind {
            MemoryKind::Allocated => engine.allocate(name, len, Access::ReadWrite)?,
            MemoryKind::Gpu => {
                let gpus = ferrywire_gpu::list().map_err(Failure::failed)?;
                let gpu = gpus.first().ok_or_else(|| Failure::failed("this host has no GPU"))?;
                let buffer = gpu.allocate(len).map_err(Failure::failed)?;
                let memory = RawMemory::new(buffer.address(), len).owner(Box::new(buffer));
                // SAFETY: the region owns the memory.
                unsafe { engine.register_raw(name, memory, Access::ReadWrite) }?
            }
            MemoryKind::Registered => {
                let heap = Heap::new(len as usize)?;
                let memory = RawMemory::new(heap.start(), len).owner(Box::new(heap));
                // SAFETY: the region owns the memory.
                unsafe { engine.register_raw(name, memory, Access::ReadWrite) }?
            }
        });
        pool.wipe(0, len);
        Ok(pool)
    }

    #[inline]
    pub fn region(&self) -> &Region {
        &self.0
    }

    /// The address of `len` bytes at `offset`, in host memory.
    #[inline]
    pub fn at(&self, offset: u64, len: u64) -> *mut u8 {
        assert!(offset + len <= self.0.len());
        self.0.as_ptr().wrapping_add(offset as usize)
    }

    pub fn wipe(&self, offset: u64, len: u64) {
        if self.0.is_on_device() {
            return self.upload(offset, &vec![FILL; len as usize]);
        }
        // SAFETY: the range is in the region.
        unsafe { self.at(offset, len).write_bytes(FILL, len as usize) };
    }

    /// Makes this the source of `blocks`.
    pub fn fill(&self, pattern: Pattern, blocks: &[Block]) {
        for block in blocks {
            if self.0.is_on_device() {
                let mut bytes = vec![0; block.len as usize];
                pattern.fill(block.local, &mut bytes);
                self.upload(block.local, &bytes);
                continue;
            }
            let start = self.at(block.local, block.len);
            // SAFETY: the range is in the region, and the peer writes only to targets.
            let bytes = unsafe { std::slice::from_raw_parts_mut(start, block.len as usize) };
            pattern.fill(block.local, bytes);
        }
    }

    /// A GPU that fails a copy ends the run, as no later check could be trusted.
    fn upload(&self, offset: u64, bytes: &[u8]) {
        self.0.write_at(offset, bytes).unwrap_or_else(|error| give_up(&error));
    }

    /// Checks that `blocks` landed here and nothing beside them changed, then wipes them.
    pub fn verify(&self, pattern: Pattern, blocks: &[Block]) -> Result<(), Mismatch> {
        let mut outcome = Ok(());
        for block in blocks {
            if outcome.is_ok() {
                let landing = Landing::new(pattern, block.local, block.remote, block.len);
                outcome = landing.guarded(GUARD).check(self);
            }
            self.wipe(block.remote, block.len);
        }
        outcome
    }
}

impl Readable for Pool {
    fn copy_out(&self, offset: u64, into: &mut [u8]) {
        if self.0.is_on_device() {
            return self.0.read_at(offset, into).unwrap_or_else(|error| give_up(&error));
        }
        // SAFETY: the range is in the region, and `into` is as long.
        unsafe { into.as_mut_ptr().copy_from(self.at(offset, into.len() as u64), into.len()) };
    }
}

fn give_up(error: &ferrywire::Error) -> ! {
    crate::output::note(format_args!("ferrywire: copying GPU memory: {error}"));
    std::process::exit(1)
}

impl Drop for Pool {
    fn drop(&mut self) {
        // A failure shows when the next case finds the name in use.
        let _ = self.0.close();
    }
}

/// Private memory on huge pages where the kernel has them, as NumPy's large arrays are.
struct Heap {
    address: usize,
    len: usize,
}

impl Heap {
    fn new(len: usize) -> Result<Self, Failure> {
        let len = len + HUGE_PAGE;
        let rights = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, and the advice changes no contents.
        unsafe {
            let address = mm::mmap_anonymous(null_mut(), len, rights, MapFlags::PRIVATE)
                .map_err(|cause| Failure::failed(format!("allocating {len} bytes: {cause}")))?;
            let _ = mm::madvise(address, len, Advice::LinuxHugepage);
            Ok(Self { address: address as usize, len })
        }
    }

    fn start(&self) -> *mut u8 {
        self.address.next_multiple_of(HUGE_PAGE) as *mut u8
    }
}

impl Drop for Heap {
    fn drop(&mut self) {
        // SAFETY: this is the range that `new` mapped, and the engine is done with it.
        let _ = unsafe { mm::munmap(self.address as *mut _, self.len) };
    }
}

#[cfg(test)]
mod tests {
    use ferrywire::Settings;
    use ferrywire_verify::Damage;

    use super::*;

    #[test]
    fn a_block_passes_once_for_each_time_that_it_lands() {
        let engine = Engine::new(Settings::new().transports("tcp")).unwrap();
        let pool = Pool::new(&engine, "pool", MemoryKind::Registered, 4096).unwrap();
        let pattern = Pattern::new(1);
        let blocks = [Block::new(100, 100, 50)];
        pool.fill(pattern, &blocks);
        pool.verify(pattern, &blocks).unwrap();
        assert_eq!(pool.verify(pattern, &blocks).unwrap_err().damage, Damage::NeverLanded);
        pool.fill(pattern, &[Block::new(100, 100, 51)]);
        assert_eq!(pool.verify(pattern, &blocks).unwrap_err().damage, Damage::Overrun);
    }
}
