//! Collectives over a set of ranks.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::raw::{Group, Share, invalid};
use crate::{Element, Reduction, Result, Symmetric, World};

/// Some of the job's ranks, numbered from 0. Every method that can fail is collective, and one
/// thread at a time makes a team's collective calls: one that overlaps another fails with
/// [`ErrorKind::Invalid`](crate::ErrorKind::Invalid). The collective calls of [`World`] and
/// [`Symmetric`] count as those of the team of all ranks.
pub struct Team<'w> {
    world: &'w World,
    group: Group,
    in_use: InUse,
}

/// Whether a thread is in a collective call. Every handle of one team shares it.
#[derive(Clone, Default)]
pub(crate) struct InUse(Arc<AtomicBool>);

pub(crate) struct Call<'a>(&'a AtomicBool);

impl InUse {
    pub fn claim(&self) -> Result<Call<'_>> {
        if self.0.swap(true, Ordering::Acquire) {
            return Err(invalid("another thread is in a collective call on this team"));
        }
        Ok(Call(&self.0))
    }
}

impl Drop for Call<'_> {
    fn drop(&mut self) {
        self.0.store(false, Ordering::Release);
    }
}

impl<'w> Team<'w> {
    pub(crate) fn new(world: &'w World, group: Group, in_use: InUse) -> Self {
        Self { world, group, in_use }
    }

    /// This process's number in the team.
    pub fn rank(&self) -> usize {
        self.group.me()
    }

    /// The number of members.
    pub fn size(&self) -> usize {
        self.group.size()
    }

    /// The world's number for a member, which puts and gets take.
    pub fn world_rank(&self, member: usize) -> Option<usize> {
        self.group.members().rank_of(member)
    }

    /// The team of members `start`, `start + stride`, ..., `size` in all; `None` on the others.
    pub fn split(&self, start: usize, stride: usize, size: usize) -> Result<Option<Self>> {
        let _call = self.in_use.claim()?;
        let stride = isize::try_from(stride).unwrap_or(isize::MAX);
        let members = self.group.members().subset(start, stride, size)?;
        let group = self.world.pe.split(&self.group, members)?;
        Ok(group.map(|group| Self::new(self.world, group, InUse::default())))
    }

    /// Returns once every member has called it and their earlier puts have landed.
    pub fn barrier(&self) -> Result<()> {
        let _call = self.in_use.claim()?;
        self.world.barrier(&self.group)
    }

    /// Copies member `root`'s `array` over the others'.
    pub fn broadcast<T: Element>(&self, array: &Symmetric<'w, T>, root: usize) -> Result<()> {
        let _call = self.in_use.claim()?;
        let data = array.span(0, 0)?;
        let len = array.len() * size_of::<T>();
        // SAFETY: the array holds `len` bytes.
        unsafe { self.world.pe.broadcast(&self.group, data, data, len, root) }
    }

    /// Puts the members' `values` into `dest` one after another, and returns their total number.
    /// The members' lengths may differ.
    pub fn all_gather<T: Element>(&self, dest: &Symmetric<'w, T>, values: &[T]) -> Result<usize> {
        let _call = self.in_use.claim()?;
        let to = dest.span(0, 0)?;
        let room = dest.len() * size_of::<T>();
        let from = values.as_ptr().cast();
        let len = size_of_val(values);
        // SAFETY: the slice holds `len` bytes, and nothing beyond `room` is written.
        let total = unsafe { self.world.pe.collect(&self.group, to, room, from, len)? };
        Ok(total / size_of::<T>())
    }

    /// Cuts `source` into one equal part for each member. Part `j` of member `i` becomes part `i`
    /// of `dest` on member `j`.
    pub fn all_to_all<T: Element>(
        &self,
        dest: &Symmetric<'w, T>,
        source: &Symmetric<'w, T>,
    ) -> Result<()> {
        let _call = self.in_use.claim()?;
        let (len, size) = (source.len(), self.size());
        if !len.is_multiple_of(size) {
            return Err(invalid(format!("{len} elements do not divide among {size} members")));
        }
        let (to, from) = (dest.span(0, len)?, source.span(0, 0)?);
        if to == from {
            return Err(invalid("all_to_all needs two different arrays"));
        }
        // SAFETY: both arrays hold a part for each member.
        unsafe { self.world.pe.alltoall(&self.group, to, from, len / size * size_of::<T>()) }
    }

    /// Sends the elements `sends[j]` of `source` to member `j`, and receives those from member `i`
    /// into the elements `receives[i]` of `dest`. Each member passes its own ranges; the two ends
    /// of a pair must agree on the length. Only ranges that are sent may overlap.
    pub fn all_to_all_v<T: Element>(
        &self,
        dest: &Symmetric<'w, T>,
        receives: &[Range<usize>],
        source: &Symmetric<'w, T>,
        sends: &[Range<usize>],
    ) -> Result<()> {
        let _call = self.in_use.claim()?;
        let size = self.size();
        if receives.len() != size || sends.len() != size {
            return Err(invalid(format!("each list needs one range for each of {size} members")));
        }
        let share = |(receive, send): (&Range<usize>, &Range<usize>)| {
            Ok(Share {
                dest: dest.span(receive.start, receive.len())?,
                source: source.span(send.start, send.len())?,
                dest_len: receive.len() * size_of::<T>(),
                source_len: send.len() * size_of::<T>(),
            })
        };
        let shares = receives.iter().zip(sends).map(share).collect::<Result<Vec<_>>>()?;
        if any_overwrites(&shares) {
            return Err(invalid("a range that all_to_all_v receives into overlaps another range"));
        }
        // SAFETY: every share lies in its arrays.
        unsafe { self.world.pe.alltoallv(&self.group, &|member| shares[member]) }
    }

    /// Combines the members' `source` element by element into `dest`, which may be the same array.
    /// Every member gets the same bits.
    pub fn reduce<T: Element>(
        &self,
        dest: &Symmetric<'w, T>,
        source: &Symmetric<'w, T>,
        reduction: Reduction,
    ) -> Result<()> {
        let _call = self.in_use.claim()?;
        let combine = T::combiner(reduction)
            .ok_or_else(|| invalid(format!("{reduction:?} is for integers only")))?;
        let count = source.len();
        let (to, from) = (dest.span(0, count)?, source.span(0, 0)?);
        // SAFETY: both arrays hold `count` elements of the type that `combine` takes.
        unsafe { self.world.pe.reduce(&self.group, to, from, count, size_of::<T>(), combine) }
    }
}

/// Whether a destination overlaps a source or another destination.
fn any_overwrites(shares: &[Share]) -> bool {
    let both = |share: &Share| {
        [(share.dest.addr(), share.dest_len, true), (share.source.addr(), share.source_len, false)]
    };
    let mut ranges: Vec<_> = shares.iter().flat_map(both).filter(|range| range.1 > 0).collect();
    ranges.sort_unstable();
    let (mut end_of_any, mut end_of_written) = (0, 0);
    ranges.into_iter().any(|(start, len, is_written)| {
        let overlaps = start < if is_written { end_of_any } else { end_of_written };
        end_of_any = end_of_any.max(start + len);
        end_of_written = end_of_written.max(if is_written { start + len } else { 0 });
        overlaps
    })
}

impl Drop for Team<'_> {
    fn drop(&mut self) {
        self.world.pe.disband(&self.group);
    }
}

impl fmt::Debug for Team<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Team").field("rank", &self.rank()).field("size", &self.size()).finish()
    }
}
