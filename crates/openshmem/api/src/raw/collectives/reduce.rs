//! Reductions. One member computes each element, so all end with the same bits.

use ferrywire::Result;

use super::super::local::Scratch;
use super::super::{Context, Group, Pe, Return};
use super::{binomial_tree, product};

/// Folds `count` elements of `part` into `total`.
pub type Combine = unsafe extern "C" fn(total: *mut u8, part: *const u8, count: usize);

/// From this many bytes for each member, bandwidth matters more than the number of messages.
const SCATTER_FROM: usize = 4 << 10;
/// The private buffer of a large reduction, which should stay in the cache.
pub(super) const WORKSPACE: usize = 512 << 10;

#[derive(Clone, Copy)]
struct Operands {
    dest: *mut u8,
    count: usize,
    size: usize,
    combine: Combine,
}

impl Pe {
    /// `count` elements of `size` bytes. `source` may be `dest`, or anywhere else.
    pub unsafe fn reduce(
        &self,
        group: &Group,
        dest: *mut u8,
        source: *const u8,
        count: usize,
        size: usize,
        combine: Combine,
    ) -> Result<()> {
        let len = product(count, size)?;
        self.check_symmetric(dest, len)?;
        let operands = Operands { dest, count, size, combine };
        // SAFETY: `dest` is checked, and the caller vouches for `source`.
        unsafe {
            self.copy(source, dest, len)?;
            if len / group.size() < SCATTER_FROM {
                self.reduce_by_tree(group, operands)
            } else {
                self.reduce_by_scatter(group, operands)
            }
        }
    }

    /// Up a binomial tree and down again: 2 log N steps.
    unsafe fn reduce_by_tree(&self, group: &Group, operands: Operands) -> Result<()> {
        let Operands { dest, count, size, combine } = operands;
        let len = count * size;
        let (parent, children) = binomial_tree(group, group.me());
        let mut buffer = Scratch::default();
        for distance in children {
            self.await_ready(group, distance)?;
            let rank = group.members().rank(group.ahead(distance));
            let part = match self.mapped(dest, len, rank) {
                Some(part) => part,
                None => {
                    let part = buffer.room(len);
                    // SAFETY: the buffer holds `len` bytes.
                    unsafe {
                        self.get(&Context::new(), part, dest, len, rank, Return::WhenReusable)?
                    };
                    part
                }
            };
            // SAFETY: both hold `count` elements, and the child leaves its own alone for now.
            unsafe { self.edit(dest, len, |total| combine(total, part, count))? };
        }
        if let Some(distance) = parent {
            self.ask_for_data(group, distance)?;
            self.await_data(group, distance)?;
        }
        let (_, children) = binomial_tree(group, group.me());
        // SAFETY: `dest` holds `len` bytes.
        children
            .rev()
            .try_for_each(|distance| unsafe { self.send_data(group, distance, dest, dest, len) })
    }

    /// Each member reduces one slice and gives it to the others, so each sends and receives less
    /// than twice the array, however many there are. Nobody else touches that slice anywhere.
    unsafe fn reduce_by_scatter(&self, group: &Group, operands: Operands) -> Result<()> {
        let Operands { dest, count, size, combine } = operands;
        let members = group.size();
        let edge = |member: usize| (count as u128 * member as u128 / members as u128) as usize;
        let first = edge(group.me());
        let end = edge(group.me() + 1);
        let step = ((WORKSPACE / members).max(SCATTER_FROM) / size).min(end - first).max(1);
        let others = || (1..members).map(|distance| group.members().rank(group.ahead(distance)));
        let mut buffer = Scratch::default();
        let mut parts = Vec::with_capacity(members);
        // Declared after the buffer, so that a failure ends the gets before it is freed.
        let (gets, puts) = (Context::new(), Context::new());

        self.sync(group)?;
        for start in (first..end).step_by(step) {
            let piece = dest.wrapping_add(start * size);
            let count = step.min(end - start);
            let len = count * size;
            let room = (step * size).next_multiple_of(16);
            for (index, rank) in others().enumerate() {
                if let Some(part) = self.mapped(piece, len, rank) {
                    parts.push(part);
                    continue;
                }
                let part = buffer.room(room * (members - 1)).wrapping_add(index * room);
                // SAFETY: this member's room in the buffer holds `len` bytes.
                unsafe { self.get(&gets, part, piece, len, rank, Return::AtOnce)? };
                parts.push(part);
            }
            gets.quiet(self)?;
            // SAFETY: the piece and every part hold `count` elements.
            unsafe {
                let fold = |total| parts.drain(..).for_each(|part| combine(total, part, count));
                self.edit(piece, len, fold)?;
                others().try_for_each(|rank| {
                    self.put(&puts, piece, piece, len, rank, Return::AtOnce)
                })?;
            }
        }
        puts.quiet(self)?;
        self.sync(group)
    }
}
