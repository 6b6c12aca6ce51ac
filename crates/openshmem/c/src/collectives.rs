//! Collectives, over a team or a deprecated active set.

use std::borrow::Cow;

use ferrywire::Result;
use ferrywire_shmem::Reduction;
use ferrywire_shmem::raw::{Combine, Group, Members, Pe, Scan, Share, Strides, invalid};

use crate::ending::OrEnd;
use crate::numbers::Operand;
use crate::teams::TeamHandle;
use crate::{Call, contexts, life};

/// The first rank, the logarithm of the stride, the size, and `pSync`.
#[derive(Clone, Copy)]
pub struct ActiveSet(pub i32, pub i32, pub i32, pub *mut i64);

pub trait Ranks: Copy {
    const IS_TEAM: bool;

    unsafe fn resolve<'a>(self, call: Call) -> Result<Cow<'a, Group>>;

    /// Returns 0, as every collective that returns at all does.
    #[inline(always)]
    unsafe fn run(self, call: Call, collective: impl FnOnce(&Pe, &Group) -> Result<()>) -> i32 {
        // SAFETY: as the caller vouches.
        let group = unsafe { self.resolve(call) }.or_end(call);
        collective(life::pe(call), &group).or_end(call);
        0
    }
}

impl Ranks for TeamHandle {
    const IS_TEAM: bool = true;

    #[inline]
    unsafe fn resolve<'a>(self, call: Call) -> Result<Cow<'a, Group>> {
        // SAFETY: as the caller vouches.
        let group = unsafe { self.group(call) };
        group.map(Cow::Borrowed).ok_or_else(|| invalid("the team is SHMEM_TEAM_INVALID"))
    }
}

impl Ranks for ActiveSet {
    const IS_TEAM: bool = false;

    unsafe fn resolve<'a>(self, call: Call) -> Result<Cow<'a, Group>> {
        let pe = life::pe(call);
        let Self(start, log_stride, size, words) = self;
        if !(0..32).contains(&log_stride) {
            return Err(invalid(format!("logPE_stride cannot be {log_stride}")));
        }
        let members =
            Members::all(pe.size()).subset(start as usize, 1 << log_stride, size as usize)?;
        pe.active_set(members, words.cast()).map(Cow::Owned)
    }
}

pub unsafe fn sync(call: Call, ranks: impl Ranks) -> i32 {
    // SAFETY: as the caller vouches.
    unsafe { ranks.run(call, |pe, group| pe.sync(group)) }
}

pub unsafe fn barrier(call: Call, ranks: impl Ranks) -> i32 {
    // The specification asks only for the default context, but programs rely on all of them.
    let barrier = |pe: &Pe, group: &Group| contexts::complete_all(pe).and_then(|()| pe.sync(group));
    // SAFETY: as the caller vouches.
    unsafe { ranks.run(call, barrier) }
}

#[inline(never)]
pub unsafe fn broadcast<R: Ranks>(
    call: Call,
    ranks: R,
    dest: *mut u8,
    source: *const u8,
    size: usize,
    count: usize,
    root: i32,
) -> i32 {
    let broadcast = if R::IS_TEAM { Pe::broadcast } else { Pe::broadcast_to_others };
    let len = count.saturating_mul(size);
    // SAFETY: as the caller vouches.
    unsafe { ranks.run(call, |pe, group| broadcast(pe, group, dest, source, len, root as usize)) }
}

#[inline(never)]
pub unsafe fn collect(
    call: Call,
    ranks: impl Ranks,
    dest: *mut u8,
    source: *const u8,
    size: usize,
    count: usize,
) -> i32 {
    let len = count.saturating_mul(size);
    // SAFETY: as the caller vouches.
    unsafe {
        ranks.run(call, |pe, group| pe.collect(group, dest, usize::MAX, source, len).map(drop))
    }
}

#[inline(never)]
pub unsafe fn fcollect(
    call: Call,
    ranks: impl Ranks,
    dest: *mut u8,
    source: *const u8,
    size: usize,
    count: usize,
) -> i32 {
    let len = count.saturating_mul(size);
    // SAFETY: as the caller vouches.
    unsafe { ranks.run(call, |pe, group| pe.fcollect(group, dest, source, len)) }
}

#[inline(never)]
pub unsafe fn alltoall(
    call: Call,
    ranks: impl Ranks,
    dest: *mut u8,
    source: *const u8,
    size: usize,
    count: usize,
) -> i32 {
    let len = count.saturating_mul(size);
    // SAFETY: as the caller vouches.
    unsafe { ranks.run(call, |pe, group| pe.alltoall(group, dest, source, len)) }
}

#[inline(never)]
pub unsafe fn alltoalls(
    call: Call,
    ranks: impl Ranks,
    dest: *mut u8,
    source: *const u8,
    size: usize,
    [dest_stride, source_stride]: [isize; 2],
    count: usize,
) -> i32 {
    let strides = Strides { dest: dest_stride, source: source_stride, count, block: 1, size };
    // SAFETY: as the caller vouches.
    unsafe { ranks.run(call, |pe, group| pe.alltoall_strided(group, dest, source, strides)) }
}

/// Each side is a buffer, with a count and a displacement for each member.
#[inline(never)]
pub unsafe fn alltoallv(
    call: Call,
    team: TeamHandle,
    dest: (*mut u8, *const usize, *const usize),
    source: (*const u8, *const usize, *const usize),
    size: usize,
) -> i32 {
    // SAFETY: as the caller vouches; each of the four arrays has an entry for each member.
    unsafe {
        let share = |member| {
            let bytes = |array: *const usize| array.add(member).read().saturating_mul(size);
            Share {
                dest: dest.0.wrapping_add(bytes(dest.2)),
                dest_len: bytes(dest.1),
                source: source.0.wrapping_add(bytes(source.2)),
                source_len: bytes(source.1),
            }
        };
        team.run(call, |pe, team| {
            if [dest.1, dest.2, source.1, source.2].iter().any(|array| array.is_null()) {
                return Err(invalid("an array of counts or displacements is NULL"));
            }
            pe.alltoallv(team, &share)
        })
    }
}

#[inline(never)]
pub unsafe fn reduce<T: Operand>(
    call: Call,
    ranks: impl Ranks,
    dest: *mut T,
    source: *const T,
    count: usize,
    reduction: Reduction,
) -> i32 {
    let combine = combiner::<T>(call, reduction);
    let dest = dest.cast();
    let source = source.cast();
    let size = size_of::<T>();
    // SAFETY: as the caller vouches.
    unsafe { ranks.run(call, |pe, group| pe.reduce(group, dest, source, count, size, combine)) }
}

#[inline(never)]
pub unsafe fn scan<T: Operand>(
    call: Call,
    team: TeamHandle,
    dest: *mut T,
    source: *const T,
    count: usize,
    is_inclusive: bool,
) -> i32 {
    let add = combiner::<T>(call, Reduction::Sum);
    let scan = Scan { count, size: size_of::<T>(), add, is_inclusive };
    // SAFETY: as the caller vouches.
    unsafe { team.run(call, |pe, team| pe.scan(team, dest.cast(), source.cast(), scan)) }
}

fn combiner<T: Operand>(call: Call, reduction: Reduction) -> Combine {
    T::combiner(reduction).ok_or_else(|| invalid("no such reduction")).or_end(call)
}
