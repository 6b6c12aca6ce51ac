//! Puts and gets.

use ferrywire::{Atomic, AtomicOp, Block, Region, Result, Then};
use ferrywire_sys::copy;
use ferrywire_transport::Move;

use super::route::{Remote, Target};
use super::{Context, Pe, invalid};

/// Up to this length a put that blocks is copied, which is quicker than waiting for the peer.
const COPY_BLOCKING: usize = 32 << 10;
/// One that does not block is copied only if that lets it go inline.
const COPY_NONBLOCKING: usize = 256;
/// From this length a copy bypasses the cache, which it would only flush.
const STREAM_FROM: usize = 8 << 20;
/// glibc leaves the processor's string copy for a slower loop at the size of the L2 cache, so a
/// longer copy is made in pieces of this length.
const PIECE: usize = 128 << 10;
const BLOCKS_PER_TRANSFER: usize = 1 << 14;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Return {
    /// Once the local buffer is the caller's again.
    WhenReusable,
    AtOnce,
}

#[derive(Clone, Copy)]
pub struct Signal {
    pub word: *mut u8,
    pub op: AtomicOp,
}

/// `count` elements of `size` bytes, with the distances between them in elements.
#[derive(Clone, Copy)]
pub struct Strides {
    pub dest: isize,
    pub source: isize,
    pub count: usize,
    pub size: usize,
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
    /// The quick case of `put`. False, with nothing done, if it does not apply.
    #[inline(always)]
    pub unsafe fn try_put(&self, to: *mut u8, from: *const u8, len: usize, rank: usize) -> bool {
        // SAFETY: `mapped` checks its range, and the caller vouches for the other.
        self.mapped(to, len, rank).map(|to| unsafe { copy_bytes(from, to, len) }).is_some()
    }

    /// The quick case of `get`.
    #[inline(always)]
    pub unsafe fn try_get(&self, to: *mut u8, from: *const u8, len: usize, rank: usize) -> bool {
        // SAFETY: as in `try_put`.
        let done = self.mapped(from, len, rank).map(|from| unsafe { copy_bytes(from, to, len) });
        std::sync::atomic::fence(std::sync::atomic::Ordering::Acquire);
        done.is_some()
    }

    pub unsafe fn put(
        &self,
        context: &Context,
        to: *mut u8,
        from: *const u8,
        len: usize,
        rank: usize,
        when: Return,
    ) -> Result<()> {
        if len == 0 {
            return self.check_rank(rank);
        }
        // SAFETY: `target` checks its range, and the caller vouches for the other.
        unsafe {
            match self.target(to, len, rank)? {
                Target::Mapped(to) => copy_bytes(from, to, len),
                Target::Remote(to) => {
                    self.send(context, &to, from, len, Then::nothing(), rank, when)?;
                }
            }
        }
        Ok(())
    }

    #[allow(clippy::too_many_arguments)]
    pub unsafe fn put_signal(
        &self,
        context: &Context,
        to: *mut u8,
        from: *const u8,
        len: usize,
        signal: Signal,
        rank: usize,
        when: Return,
    ) -> Result<()> {
        let op = Atomic::u64(signal.op);
        // SAFETY: as in `put`.
        unsafe {
            match (len > 0).then(|| self.target(to, len, rank)).transpose()? {
                None => {}
                Some(Target::Mapped(to)) => copy_bytes(from, to, len),
                Some(Target::Remote(to)) => {
                    let word = self.remote(self.location(signal.word, 8)?, rank)?;
                    let then = Then::signal(word.region, word.offset, op);
                    return self.send(context, &to, from, len, then, rank, when);
                }
            }
            self.atomic(context, signal.word, op, rank)
        }
    }

    #[allow(clippy::too_many_arguments)]
    unsafe fn send(
        &self,
        context: &Context,
        to: &Remote<'_>,
        from: *const u8,
        len: usize,
        then: Then<'_>,
        rank: usize,
        when: Return,
    ) -> Result<()> {
        let blocking = when == Return::WhenReusable;
        if len <= if blocking { COPY_BLOCKING } else { COPY_NONBLOCKING } {
            // SAFETY: the caller vouches for the range, which is copied at once.
            let bytes = unsafe { std::slice::from_raw_parts(from, len) };
            let submitted = to.peer.put_then(bytes, to.region, to.offset, then);
            return context.track(self, rank, submitted, None);
        }
        // SAFETY: the caller vouches for the range until the transfer has ended.
        let (local, offset) = unsafe { self.local(from, len) };
        let blocks = [Block::new(offset, to.offset, len as u64)];
        let submitted = to.peer.write_then(&local, to.region, &blocks, then);
        if blocking {
            return self.finish(rank, submitted).map(drop);
        }
        context.track(self, rank, submitted, None)
    }

    pub unsafe fn get(
        &self,
        context: &Context,
        to: *mut u8,
        from: *const u8,
        len: usize,
        rank: usize,
        when: Return,
    ) -> Result<()> {
        if len == 0 {
            return self.check_rank(rank);
        }
        let from = match self.target(from, len, rank)? {
            Target::Remote(from) => from,
            Target::Mapped(from) => {
                // SAFETY: as in `put`.
                unsafe { copy_bytes(from, to, len) };
                std::sync::atomic::fence(std::sync::atomic::Ordering::Acquire);
                return Ok(());
            }
        };
        // SAFETY: the caller vouches for the range until the transfer has ended.
        let (local, offset) = unsafe { self.local(to, len) };
        let blocks = [Block::new(offset, from.offset, len as u64)];
        let submitted = from.peer.read(&local, from.region, &blocks);
        match when {
            Return::WhenReusable => self.finish(rank, submitted).map(drop),
            Return::AtOnce => context.track(self, rank, submitted, None),
        }
    }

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
        let Strides { count, size, .. } = strides;
        if count == 0 {
            return self.check_rank(rank);
        }
        let to = Run::new(to, strides.dest, strides)?;
        let from = Run::new(from, strides.source, strides)?;
        let (here, there) = if is_put { (from, to) } else { (to, from) };
        let remote = match self.target(there.lowest, there.len, rank)? {
            Target::Remote(remote) => remote,
            Target::Mapped(lowest) => {
                let there = Run { lowest, ..there };
                let (from, to) = if is_put { (here, there) } else { (there, here) };
                for index in 0..count {
                    // SAFETY: `target` checks one run, and the caller vouches for the other.
                    unsafe { copy::copy(from.element(index), to.element(index), size) };
                }
                return Ok(());
            }
        };
        // SAFETY: the caller vouches for the elements, and every transfer ends before the return.
        let (local, offset) = unsafe { self.local(here.lowest, here.len) };
        let block = |index| {
            let (here, there) = (here.offset(index) as u64, there.offset(index) as u64);
            Block::new(offset + here, remote.offset + there, size as u64)
        };
        (0..count).step_by(BLOCKS_PER_TRANSFER).try_for_each(|first| {
            let blocks: Vec<_> = (first..count).take(BLOCKS_PER_TRANSFER).map(block).collect();
            let submit = if is_put { ferrywire::Peer::write } else { ferrywire::Peer::read };
            self.finish(rank, submit(remote.peer, &local, remote.region, &blocks)).map(drop)
        })
    }

    /// The local side of a transfer. Memory that is not symmetric is not registered, so the
    /// engine stages it where a NIC would need that.
    unsafe fn local(&self, address: *const u8, len: usize) -> (Region, u64) {
        match self.segments.locate(address, len) {
            Some(location) => {
                (self.segments.0[location.segment].region.clone(), location.offset as u64)
            }
            // SAFETY: as the caller vouches.
            None => (unsafe { self.job().engine().borrow(address.cast_mut(), len as u64) }, 0),
        }
    }
}

/// Evenly spaced elements, which may run downwards.
#[derive(Clone, Copy)]
struct Run {
    lowest: *mut u8,
    /// From the lowest byte to the highest.
    len: usize,
    first: usize,
    step: isize,
}

impl Run {
    fn new(first: *const u8, stride: isize, Strides { count, size, .. }: Strides) -> Result<Self> {
        let run = || {
            let step = stride.checked_mul(size as isize)?;
            let reach = step.unsigned_abs().checked_mul(count - 1)?;
            let below = if step < 0 { reach } else { 0 };
            let lowest = first.wrapping_sub(below).cast_mut();
            Some(Self { lowest, len: reach.checked_add(size)?, first: below, step })
        };
        run().ok_or_else(|| invalid(format!("{count} elements at a stride of {stride} overflow")))
    }

    fn offset(self, index: usize) -> usize {
        self.first.wrapping_add_signed(self.step.wrapping_mul(index as isize))
    }

    fn element(self, index: usize) -> *mut u8 {
        self.lowest.wrapping_add(self.offset(index))
    }
}
