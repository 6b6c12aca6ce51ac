//! Making teams. Each takes a slot of the heap that is free on all its members.

use std::sync::Mutex;

use ferrywire::{Error, ErrorKind, Result};

use super::collectives::NOTE_STRIDE;
use super::{Group, Members, Pe, SYNC_WORDS, lock};

/// A rank is in no more teams than this, the predefined ones included.
pub const TEAM_SLOTS: usize = 256;
const PREDEFINED: usize = 2;

// A slot holds the signalling words, then these, then a note from each member.
const VOTES: usize = SYNC_WORDS * 8;
pub(super) const ARRIVALS: usize = VOTES + TEAM_SLOTS;
/// In the world's slot: this rank's packed `Presence`.
pub(super) const PRESENCE: usize = ARRIVALS + 8;
/// Beside it: not 0 once this rank may show itself as stalled only if its GPU is idle.
pub(super) const GPU_QUESTION: usize = PRESENCE + 8;
pub(super) const NOTES: usize = ARRIVALS + 64;

pub(super) struct Slots {
    base: usize,
    stride: usize,
    free: Mutex<[bool; TEAM_SLOTS]>,
}

impl Slots {
    pub fn bytes(ranks: usize) -> usize {
        TEAM_SLOTS * (NOTES + ranks * NOTE_STRIDE).next_multiple_of(64)
    }

    pub fn new(base: usize, ranks: usize) -> Self {
        let free = Mutex::new(std::array::from_fn(|slot| slot >= PREDEFINED));
        Self { base, stride: Self::bytes(ranks) / TEAM_SLOTS, free }
    }

    pub fn group(&self, slot: usize, members: Members, rank: usize) -> Result<Group> {
        Group::new(members, rank, self.base + slot * self.stride, Some(slot))
    }
}

impl Pe {
    /// Collective over `parent`. Ranks may pass different `members`, if those do not overlap.
    /// `None` on a rank that is not among its own.
    pub fn split(&self, parent: &Group, members: Members) -> Result<Option<Group>> {
        let joins = members.member_of(self.rank()).is_some();
        // Another thread, splitting another team, may take the chosen slot first on some rank.
        for attempt in 0.. {
            let free = if joins { *lock(&self.slots.free) } else { [true; TEAM_SLOTS] };
            let agreed = self.unanimous(parent, free)?;
            let candidates: Vec<_> = (0..TEAM_SLOTS).filter(|&slot| agreed[slot]).collect();
            if candidates.is_empty() {
                break;
            }
            let slot =
                candidates[attempt * parent.slot.map_or(1, |own| own + 1) % candidates.len()];
            let taken = joins && std::mem::take(&mut lock(&self.slots.free)[slot]);
            if self.unanimous(parent, [taken || !joins])? == [true] {
                return joins.then(|| self.slots.group(slot, members, self.rank())).transpose();
            }
            lock(&self.slots.free)[slot] |= taken;
        }
        let most = TEAM_SLOTS - PREDEFINED;
        Err(Error::new(ErrorKind::System, format!("a rank can be in at most {most} teams at once")))
    }

    /// Local: every signal of a collective has been taken by the time it returns.
    pub fn disband(&self, team: &Group) {
        if let Some(slot @ PREDEFINED..) = team.slot {
            lock(&self.slots.free)[slot] = true;
        }
    }

    /// Which of the votes every member of the team has cast.
    fn unanimous<const N: usize>(&self, team: &Group, votes: [bool; N]) -> Result<[bool; N]> {
        let tally = (team.words + VOTES) as *mut u8;
        let votes = votes.map(u8::from);
        // SAFETY: the team's tally has a byte for each slot, and no more votes are cast.
        unsafe {
            self.reduce(team, tally, votes.as_ptr(), N, 1, crate::combine!(u8, |a, b| a & b))?;
            Ok(tally.cast::<[u8; N]>().read().map(|vote| vote != 0))
        }
    }
}
