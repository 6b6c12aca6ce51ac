//! Puts and gets of evenly spaced blocks.

use ferrywire::{Block, Result};
use ferrywire_sys::copy::copy;
use ferrywire_transport::Move;

use super::route::Target;
use super::{Pe, invalid};

const BLOCKS_PER_TRANSFER: usize = 1 << 14;

/// `count` blocks of `block` elements of `size` bytes, with the distances between their starts in
/// elements.
#[derive(Clone, Copy)]
pub struct Strides {
    pub dest: isize,
    pub source: isize,
    pub count: usize,
    pub block: usize,
    pub size: usize,
}

impl Pe {
    /// Complete on return.
    pub unsafe fn put_strided(
        &self,
        to: *mut u8,
        from: *const u8,
        strides: Strides,
        rank: usize,
    ) -> Result<()> {
        // SAFETY: as the caller vouches.
        unsafe { self.strided(to, from, strides, rank, true) }
    }

    pub unsafe fn get_strided(
        &self,
        to: *mut u8,
        from: *const u8,
        strides: Strides,
        rank: usize,
    ) -> Result<()> {
        // SAFETY: as the caller vouches.
        unsafe { self.strided(to, from, strides, rank, false) }
    }

    unsafe fn strided(
        &self,
        to: *mut u8,
        from: *const u8,
        strides: Strides,
        rank: usize,
        is_put: bool,
    ) -> Result<()> {
        let Strides { count, block, size, .. } = strides;
        if count == 0 || block == 0 {
            return self.check_rank(rank);
        }
        let to = Run::new(to, strides.dest, strides)?;
        let from = Run::new(from, strides.source, strides)?;
        let len = block * size;
        let (here, there) = if is_put { (from, to) } else { (to, from) };
        let remote = match self.target(there.lowest, there.len, rank)? {
            Target::Remote(remote) => remote,
            Target::Mapped(lowest) => {
                let there = Run { lowest, ..there };
                let (from, to) = if is_put { (here, there) } else { (there, here) };
                // SAFETY: `target` checks one run, and the caller vouches for the other.
                return unsafe { self.copy_runs(from, to, count, len) };
            }
        };
        // SAFETY: the caller vouches for the blocks, and every transfer ends before the return.
        let (local, offset) = unsafe { self.local(here.lowest, here.len)? };
        let block = |index| {
            let (here, there) = (here.offset(index) as u64, there.offset(index) as u64);
            Block::new(offset + here, remote.offset + there, len as u64)
        };
        in_batches(count, block).try_for_each(|blocks| {
            let submit = if is_put { ferrywire::Peer::write } else { ferrywire::Peer::read };
            self.finish(rank, submit(remote.peer, &local, remote.region, &blocks)).map(drop)
        })
    }

    unsafe fn copy_runs(&self, from: Run, to: Run, count: usize, len: usize) -> Result<()> {
        let sides = (self.is_on_gpu(from.lowest, from.len)?, self.is_on_gpu(to.lowest, to.len)?);
        let Some(gpu) = self.gpu.as_ref().filter(|_| sides != (false, false)) else {
            for at in 0..count {
                // SAFETY: as the caller vouches.
                unsafe { copy(from.block(at), to.block(at), len) };
            }
            return Ok(());
        };
        let one = |at| Move { from: from.block(at) as usize, to: to.block(at) as usize, len };
        // SAFETY: as the caller vouches.
        in_batches(count, one).try_for_each(|moves| unsafe { gpu.copy(&moves, sides.0, sides.1) })
    }
}

fn in_batches<T>(count: usize, item: impl Fn(usize) -> T) -> impl Iterator<Item = Vec<T>> {
    let batch = move |first| (first..count).take(BLOCKS_PER_TRANSFER).map(&item).collect();
    (0..count).step_by(BLOCKS_PER_TRANSFER).map(batch)
}

/// Evenly spaced blocks, which may run downwards.
#[derive(Clone, Copy)]
struct Run {
    lowest: *mut u8,
    /// From the lowest byte to the highest.
    len: usize,
    first: usize,
    step: isize,
}

impl Run {
    fn new(first: *const u8, stride: isize, strides: Strides) -> Result<Self> {
        let Strides { count, block, size, .. } = strides;
        let run = || {
            let step = stride.checked_mul(size as isize)?;
            let reach = step.unsigned_abs().checked_mul(count - 1)?;
            let below = if step < 0 { reach } else { 0 };
            let lowest = first.wrapping_sub(below).cast_mut();
            Some(Self {
                lowest,
                len: reach.checked_add(block.checked_mul(size)?)?,
                first: below,
                step,
            })
        };
        run().ok_or_else(|| {
            invalid(format!("{count} times {block} elements at a stride of {stride} overflow"))
        })
    }

    #[inline]
    fn offset(self, index: usize) -> usize {
        self.first.wrapping_add_signed(self.step.wrapping_mul(index as isize))
    }

    #[inline]
    fn block(self, index: usize) -> *mut u8 {
        self.lowest.wrapping_add(self.offset(index))
    }
}
