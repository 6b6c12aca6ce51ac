//! Collectives, built from signals between members that are a power of two apart.
//!
//! For each such distance a member has one word of each [`Word`] kind, and each word has one
//! sender. A signal adds to the word and its receiver takes that away again, so there is no
//! sequence number to wrap, and a `pSync` array ends as it began.

mod alltoall;
mod gather;
mod reduce;
mod scan;

use std::sync::atomic::AtomicU64;

pub(super) use alltoall::NOTE_STRIDE;
pub use alltoall::Share;
use ferrywire::{Atomic, AtomicOp, Result};
pub use reduce::Combine;
pub use scan::Scan;

use super::route::Target;
use super::{Context, Group, Pe, Return, SYNC_WORDS, Signal, invalid};

/// For a word to which only one signal can be on its way.
const TAKE_ALL: AtomicOp = AtomicOp::Swap(0);

#[derive(Clone, Copy)]
enum Word {
    /// From the member behind: "I have reached this round of the barrier."
    Sync,
    /// From the member ahead: "send me my data."
    Ready,
    /// From the member behind, and only after `Ready`: "your data has landed."
    Data,
}

impl Word {
    #[inline]
    fn of(self, group: &Group, distance: usize) -> *mut u8 {
        (group.words + (self as usize * SYNC_WORDS / 3 + distance.ilog2() as usize) * 8) as *mut u8
    }
}

impl Pe {
    /// A dissemination barrier. It completes no puts.
    pub fn sync(&self, group: &Group) -> Result<()> {
        for distance in group.distances() {
            let word = Word::Sync.of(group, distance);
            self.signal(group, group.ahead(distance), word, 1)?;
            self.take(group, group.behind(distance), word, AtomicOp::Add(1_u64.wrapping_neg()))?;
        }
        Ok(())
    }

    /// Along a binomial tree. The root's `dest` is left alone.
    pub unsafe fn broadcast_to_others(
        &self,
        group: &Group,
        dest: *mut u8,
        source: *const u8,
        len: usize,
        root: usize,
    ) -> Result<()> {
        let size = group.size();
        if root >= size {
            return Err(invalid(format!("there is no root {} among {size} ranks", root as isize)));
        }
        self.check_symmetric(dest, len)?;
        let position = group.behind(root);
        let (parent, children) = binomial_tree(group, position);
        if let Some(distance) = parent {
            self.ask_for_data(group, distance)?;
            self.await_data(group, distance)?;
        }
        let from = if parent.is_some() { dest } else { source };
        children.rev().try_for_each(|distance| {
            self.await_ready(group, distance)?;
            // SAFETY: as the caller vouches.
            unsafe { self.send_data(group, distance, dest, from, len) }
        })
    }

    pub unsafe fn broadcast(
        &self,
        group: &Group,
        dest: *mut u8,
        source: *const u8,
        len: usize,
        root: usize,
    ) -> Result<()> {
        // SAFETY: `dest` is checked by the first call, and the caller vouches for `source`.
        unsafe {
            self.broadcast_to_others(group, dest, source, len, root)?;
            if group.me() == root { self.copy(source, dest, len) } else { Ok(()) }
        }
    }

    fn ask_for_data(&self, group: &Group, distance: usize) -> Result<()> {
        self.signal(group, group.behind(distance), Word::Ready.of(group, distance), 1)
    }

    fn await_ready(&self, group: &Group, distance: usize) -> Result<()> {
        self.take(group, group.ahead(distance), Word::Ready.of(group, distance), TAKE_ALL).map(drop)
    }

    fn await_data(&self, group: &Group, distance: usize) -> Result<u64> {
        self.take(group, group.behind(distance), Word::Data.of(group, distance), TAKE_ALL)
    }

    /// Returns once `from` may change.
    unsafe fn send_data(
        &self,
        group: &Group,
        distance: usize,
        to: *mut u8,
        from: *const u8,
        len: usize,
    ) -> Result<()> {
        let signal = Signal { word: Word::Data.of(group, distance), op: AtomicOp::Add(1) };
        // SAFETY: as the caller vouches.
        unsafe { self.put_and_forget(group, group.ahead(distance), to, from, len, signal) }
    }

    /// The receiver waits for the signal, and a lost connection fails every wait, so the sender
    /// has nothing to keep.
    unsafe fn put_and_forget(
        &self,
        group: &Group,
        member: usize,
        to: *mut u8,
        from: *const u8,
        len: usize,
        signal: Signal,
    ) -> Result<()> {
        let context = Context::new();
        let rank = group.members().rank(member);
        // SAFETY: as the caller vouches.
        unsafe { self.put_signal(&context, to, from, len, signal, rank, Return::WhenReusable)? };
        context.let_run();
        Ok(())
    }

    #[inline]
    fn signal(&self, group: &Group, member: usize, word: *mut u8, amount: u64) -> Result<()> {
        let rank = group.members().rank(member);
        let op = Atomic::u64(AtomicOp::Add(amount));
        match self.target(word, 8, rank)? {
            // SAFETY: the word is mapped, and a group's words are aligned.
            Target::Mapped(word) => _ = unsafe { self.apply(word, op)? },
            Target::Remote(at) => {
                at.peer.atomic(at.region, at.offset, op).map_err(|e| self.failed(rank, e))?;
            }
        }
        Ok(())
    }

    /// Waits for a signal, takes it away with `removal`, and returns what the word held.
    #[inline(always)]
    fn take(&self, group: &Group, sender: usize, word: *mut u8, removal: AtomicOp) -> Result<u64> {
        let sender = group.members().rank(sender);
        self.await_bits(Some(sender), word, Atomic::u64(AtomicOp::Load), u64::MAX)?;
        // SAFETY: a group's words are aligned and symmetric.
        unsafe { self.apply(word, Atomic::u64(removal)) }
    }

    /// A word of a team's slot. Unlike a `pSync` array, that is always in host memory.
    #[inline]
    pub(super) fn own(&self, word: *mut u8) -> &AtomicU64 {
        // SAFETY: a slot's words are aligned and symmetric, so they live as long as `self`.
        unsafe { AtomicU64::from_ptr(word.cast()) }
    }
}

/// The distances back to the parent and on to the children, nearest first, of the member
/// `position` places after the root.
fn binomial_tree(
    group: &Group,
    position: usize,
) -> (Option<usize>, impl DoubleEndedIterator<Item = usize> + use<>) {
    let parent = (position > 0).then(|| 1 << position.trailing_zeros());
    let limit = parent.unwrap_or(usize::MAX).min(group.size() - position);
    (parent, group.distances().filter(move |&distance| distance < limit))
}

fn product(count: usize, len: usize) -> Result<usize> {
    count.checked_mul(len).ok_or_else(|| invalid(format!("{count} times {len} bytes overflow")))
}
