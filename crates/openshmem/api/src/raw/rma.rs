//! Puts and gets.

use ferrywire::{Atomic, AtomicOp, Block, Result, Then};

use super::local::copy_bytes;
use super::route::{Remote, Target};
use super::{Context, Pe};

/// Up to this length a put that blocks is copied, which is quicker than waiting for the peer.
const COPY_BLOCKING: usize = 32 << 10;
/// One that does not block is copied only if that lets it go inline.
const COPY_NONBLOCKING: usize = 256;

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
                Target::Mapped(to) => self.copy(from, to, len),
                Target::Remote(to) => {
                    self.send(context, &to, from, len, Then::nothing(), rank, when)
                }
            }
        }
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
                Some(Target::Mapped(to)) => self.copy(from, to, len)?,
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
        let is_short = len <= if blocking { COPY_BLOCKING } else { COPY_NONBLOCKING };
        if is_short && !self.is_on_gpu(from, len)? {
            // SAFETY: the caller vouches for the range, which is copied at once.
            let bytes = unsafe { std::slice::from_raw_parts(from, len) };
            let submitted = to.peer.put_then(bytes, to.region, to.offset, then);
            return context.track(self, rank, submitted, None);
        }
        // SAFETY: the caller vouches for the range until the transfer has ended.
        let (local, offset) = unsafe { self.local(from, len)? };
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
                unsafe { self.copy(from, to, len)? };
                std::sync::atomic::fence(std::sync::atomic::Ordering::Acquire);
                return Ok(());
            }
        };
        // SAFETY: the caller vouches for the range until the transfer has ended.
        let (local, offset) = unsafe { self.local(to, len)? };
        let blocks = [Block::new(offset, from.offset, len as u64)];
        let submitted = from.peer.read(&local, from.region, &blocks);
        match when {
            Return::WhenReusable => self.finish(rank, submitted).map(drop),
            Return::AtOnce => context.track(self, rank, submitted, None),
        }
    }
}
