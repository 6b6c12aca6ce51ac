//! Memory in this process's address space, which may be a GPU's if the heap is.

use ferrywire::{Access, Atomic, RawMemory, Region, Result};
use ferrywire_sys::copy;
use ferrywire_transport::Move;

use super::Pe;

/// From this length a copy bypasses the cache, which it would only flush.
const STREAM_FROM: usize = 8 << 20;
/// glibc leaves the processor's string copy for a slower loop at the size of the L2 cache, so a
/// longer copy is made in pieces of this length.
const PIECE: usize = 128 << 10;
/// A GPU's block is zeroed from a host buffer of this length.
const ZEROES: usize = 4 << 20;

/// Host memory that is aligned for any C type.
#[derive(Default)]
pub(super) struct Scratch(Vec<u128>);

impl Scratch {
    /// At least `len` bytes, which move only if it has to grow.
    pub fn room(&mut self, len: usize) -> *mut u8 {
        self.0.resize(len.div_ceil(16).max(self.0.len()), 0);
        self.0.as_mut_ptr().cast()
    }
}

#[inline(always)]
pub(super) unsafe fn copy_bytes(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller vouches for both ranges.
    unsafe { if len <= PIECE { copy::copy(from, to, len) } else { copy_long(from, to, len) } }
}

#[inline(never)]
unsafe fn copy_long(from: *const u8, to: *mut u8, len: usize) {
    let (from, to) = (from as usize, to as usize);
    // SAFETY: the caller vouches for both ranges; only the plain copy may overlap them.
    unsafe {
        if from.abs_diff(to) < len {
            copy::copy(from as *const u8, to as *mut u8, len);
        } else if len < STREAM_FROM {
            for at in (0..len).step_by(PIECE) {
                copy::copy((from + at) as *const u8, (to + at) as *mut u8, PIECE.min(len - at));
            }
        } else {
            copy::stream(std::iter::once(Move { from, to, len }));
        }
    }
}

impl Pe {
    #[inline(always)]
    pub fn is_on_gpu(&self, address: *const u8, len: usize) -> Result<bool> {
        match &self.gpu {
            Some(gpu) if len > 0 => gpu.is_beside(address, len),
            _ => Ok(false),
        }
    }

    /// Complete on return.
    #[inline(always)]
    pub unsafe fn copy(&self, from: *const u8, to: *mut u8, len: usize) -> Result<()> {
        // SAFETY: the caller vouches for both ranges.
        unsafe {
            match &self.gpu {
                _ if from == to || len == 0 => {}
                Some(gpu) => gpu.copy_range(from, to, len)?,
                None => copy_bytes(from, to, len),
            }
        }
        Ok(())
    }

    pub unsafe fn zero(&self, block: *mut u8, len: usize) -> Result<()> {
        if !self.is_on_gpu(block, len)? {
            // SAFETY: the caller vouches for the range.
            unsafe { block.write_bytes(0, len) };
            return Ok(());
        }
        let zeroes = vec![0; len.min(ZEROES)];
        // SAFETY: as above, and no piece is longer than `zeroes`.
        let zero = |at| unsafe { self.copy(zeroes.as_ptr(), block.add(at), ZEROES.min(len - at)) };
        (0..len).step_by(ZEROES).try_for_each(zero)
    }

    /// Lets the CPU `change` a range, or a copy of it that is then written back to the GPU.
    #[inline]
    pub(super) unsafe fn edit(
        &self,
        address: *mut u8,
        len: usize,
        change: impl FnOnce(*mut u8),
    ) -> Result<()> {
        if !self.is_on_gpu(address, len)? {
            change(address);
            return Ok(());
        }
        let mut scratch = Scratch::default();
        let on_host = scratch.room(len);
        // SAFETY: the caller vouches for the range, and the scratch is as long.
        unsafe {
            self.copy(address, on_host, len)?;
            change(on_host);
            self.copy(on_host, address, len)
        }
    }

    /// An atomic on an aligned, symmetric word that is this rank's or is mapped.
    #[inline(always)]
    pub(super) unsafe fn apply(&self, word: *mut u8, op: Atomic) -> Result<u64> {
        match &self.gpu {
            Some(gpu) if gpu.contains(word) => gpu.apply(word, op),
            // SAFETY: as the caller vouches.
            _ => Ok(unsafe { op.apply(word) }),
        }
    }

    /// The local side of a transfer. Host memory that is not symmetric is not registered, so the
    /// engine stages it where a NIC would need that.
    pub(super) unsafe fn local(&self, address: *const u8, len: usize) -> Result<(Region, u64)> {
        if let Some(location) = self.segments.locate(address, len) {
            return Ok((self.segments.0[location.segment].region.clone(), location.offset as u64));
        }
        let (engine, address) = (self.job().engine(), address.cast_mut());
        // SAFETY: the caller vouches for the range until the transfer has ended.
        let region = unsafe {
            if self.is_on_gpu(address, len)? {
                let memory = RawMemory::new(address, len as u64);
                engine.register_raw("shmem buffer", memory, Access::Local)?
            } else {
                engine.borrow(address, len as u64)
            }
        };
        Ok((region, 0))
    }
}
