//! Exchanges in which every member has something different for every other.

use std::sync::atomic::Ordering;

use ferrywire::{AtomicOp, Result};

use super::super::segments::SymmetricOffset;
use super::super::teams::{ARRIVALS, NOTES};
use super::super::{Alltoallv, Context, Group, Pe, Return, Signal, Strides, invalid};
use super::product;

pub(in super::super) const NOTE_STRIDE: usize = 32;
/// From this length the receiver gets a share, which saves the sender from staging it.
const GET_FROM: usize = 16 << 10;
const NOWHERE: u64 = u64::MAX;

/// What this member exchanges with one other, in bytes.
#[derive(Clone, Copy)]
pub struct Share {
    pub dest: *mut u8,
    pub dest_len: usize,
    pub source: *const u8,
    pub source_len: usize,
}

/// What each end of a pair tells the other. At 24 bytes it fits in an mlx5 work request.
#[derive(Clone, Copy)]
#[repr(C)]
struct Note {
    /// Where to get the writer's share from, or `NOWHERE` if the writer will put it.
    source: u64,
    dest: u64,
    dest_len: u64,
}

impl Pe {
    /// `len` bytes for each member.
    pub unsafe fn alltoall(
        &self,
        group: &Group,
        dest: *mut u8,
        source: *const u8,
        len: usize,
    ) -> Result<()> {
        self.check_symmetric(dest, product(group.size(), len)?)?;
        let to = dest.wrapping_add(group.me() * len);
        self.exchange(group, |context, member, rank| {
            // SAFETY: as the caller vouches; `exchange` waits for the put.
            unsafe {
                self.put(context, to, source.wrapping_add(member * len), len, rank, Return::AtOnce)
            }
        })
    }

    /// `strides.count` elements for each member.
    pub unsafe fn alltoall_strided(
        &self,
        group: &Group,
        dest: *mut u8,
        source: *const u8,
        strides: Strides,
    ) -> Result<()> {
        if strides.dest < 1 || strides.source < 1 {
            return Err(invalid("strides must be at least 1"));
        }
        let len = product(strides.count, strides.size)?;
        let part = |member, stride| product(member, product(stride as usize, len)?);
        let to = dest.wrapping_add(part(group.me(), strides.dest)?);
        self.exchange(group, |_, member, rank| {
            let from = source.wrapping_add(part(member, strides.source)?);
            // SAFETY: as the caller vouches.
            unsafe { self.put_strided(to, from, strides, rank) }
        })
    }

    /// Calls `send` for each member, starting with the next so that no member is everyone's
    /// target at once. The first barrier keeps a `dest` that is still being read safe.
    fn exchange(
        &self,
        group: &Group,
        send: impl Fn(&Context, usize, usize) -> Result<()>,
    ) -> Result<()> {
        let context = Context::new();
        self.sync(group)?;
        for member in (1..=group.size()).map(|distance| group.ahead(distance)) {
            send(&context, member, group.members().rank(member))?;
        }
        context.quiet(self)?;
        self.sync(group)
    }

    /// The sender of each share chooses whether it is put or got, so members need not agree on
    /// an algorithm, and one call may use both. `team` is no active set.
    pub unsafe fn alltoallv(&self, team: &Group, share_of: &dyn Fn(usize) -> Share) -> Result<()> {
        let mailbox = |member: usize| (team.words + NOTES + member * NOTE_STRIDE) as *mut u8;
        let arrivals = (team.words + ARRIVALS) as *mut u8;
        let members = || (1..=team.size()).map(|distance| team.ahead(distance));

        members()
            .map(share_of)
            .try_for_each(|share| self.check_symmetric(share.dest, share.dest_len))?;
        for member in members() {
            let note = self.note(share_of(member));
            let from = (&raw const note).cast();
            let len = size_of::<Note>();
            let signal = Signal { word: arrivals, op: AtomicOp::Add(1) };
            // SAFETY: the note is copied before the call returns.
            unsafe { self.put_and_forget(team, member, mailbox(team.me()), from, len, signal)? };
        }
        // The closing barrier keeps the next call's notes away.
        let arrivals = self.own(arrivals);
        let previous = team.members().rank(team.behind(1));
        self.wait_on(Some(previous), || {
            (arrivals.load(Ordering::Acquire) >= team.size() as u64).then_some(())
        })?;
        arrivals.store(0, Ordering::Relaxed);

        let context = Context::new();
        let mut verdict = Ok(());
        for member in members() {
            let share = share_of(member);
            let rank = team.members().rank(member);
            // SAFETY: the mailbox lies in the team's slot, and is aligned.
            let theirs = unsafe { mailbox(member).cast::<Note>().read() };
            let address = |location| self.segments.address(SymmetricOffset::unpack(location));
            let Share { dest, dest_len, source, source_len } = share;
            if theirs.dest_len != source_len as u64 {
                verdict = Err(invalid(format!(
                    "this rank sends {source_len} bytes to rank {rank}, which expects {}",
                    theirs.dest_len
                )));
            } else if self.offer(share).is_none() {
                // SAFETY: the caller vouches for the share; the remote address is checked.
                unsafe {
                    self.put(
                        &context,
                        address(theirs.dest),
                        source,
                        source_len,
                        rank,
                        Return::AtOnce,
                    )?
                };
            }
            if theirs.source != NOWHERE {
                // SAFETY: as above.
                unsafe {
                    self.get(
                        &context,
                        dest,
                        address(theirs.source),
                        dest_len,
                        rank,
                        Return::AtOnce,
                    )?
                };
            }
        }
        context.quiet(self)?;
        self.sync(team).and(verdict)
    }

    fn note(&self, share: Share) -> Note {
        Note {
            source: self.offer(share).map_or(NOWHERE, SymmetricOffset::pack),
            dest: self
                .segments
                .locate(share.dest, share.dest_len)
                .map_or(NOWHERE, SymmetricOffset::pack),
            dest_len: share.dest_len as u64,
        }
    }

    /// Where the receiver is to get a share from. One that is not symmetric can only be put.
    fn offer(&self, share: Share) -> Option<SymmetricOffset> {
        let get = match self.alltoallv {
            Alltoallv::BySize => share.source_len >= GET_FROM,
            algorithm => algorithm == Alltoallv::Get,
        };
        self.segments.locate(share.source, share.source_len).filter(|_| get)
    }
}
