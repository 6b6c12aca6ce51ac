//! Who takes part in a collective, and the symmetric words through which they signal.

use std::sync::Arc;

use ferrywire::Result;

use super::{Pe, invalid};

/// The words that any collective but `alltoallv` needs: the length of a `pSync` array.
pub const SYNC_WORDS: usize = 96;

/// World ranks, in a team's order.
#[derive(Clone)]
pub enum Members {
    Strided { start: usize, stride: isize, size: usize },
    Listed(Arc<[usize]>),
}

impl Members {
    pub fn all(size: usize) -> Self {
        Self::Strided { start: 0, stride: 1, size }
    }

    pub fn listed(ranks: Vec<usize>) -> Self {
        Self::Listed(ranks.into())
    }

    #[inline]
    pub fn size(&self) -> usize {
        match self {
            Self::Strided { size, .. } => *size,
            Self::Listed(ranks) => ranks.len(),
        }
    }

    #[inline]
    pub fn rank_of(&self, member: usize) -> Option<usize> {
        (member < self.size()).then(|| self.rank(member))
    }

    #[inline]
    pub(super) fn rank(&self, member: usize) -> usize {
        match self {
            Self::Strided { start, stride, .. } => {
                start.wrapping_add_signed(stride * member as isize)
            }
            Self::Listed(ranks) => ranks[member],
        }
    }

    pub fn member_of(&self, rank: usize) -> Option<usize> {
        match self {
            Self::Strided { start, stride, .. } => {
                let member = usize::try_from((rank as isize - *start as isize) / stride).ok()?;
                (self.rank_of(member) == Some(rank)).then_some(member)
            }
            Self::Listed(ranks) => ranks.iter().position(|&other| other == rank),
        }
    }

    /// The members `start`, `start + stride`, ...
    pub fn subset(&self, start: usize, stride: isize, size: usize) -> Result<Self> {
        let step = if size == 1 { 1 } else { stride };
        let last = (size.checked_sub(1).and_then(|steps| isize::try_from(steps).ok()))
            .and_then(|steps| start.checked_add_signed(step.checked_mul(steps)?));
        if step == 0 || last.is_none_or(|last| last.max(start) >= self.size()) {
            return Err(invalid(format!(
                "{} ranks from {} at a stride of {stride} do not lie within {}",
                size as isize,
                start as isize,
                self.size()
            )));
        }
        let picked = Self::Strided { start, stride: step, size };
        Ok(match self {
            Self::Strided { stride, .. } => {
                Self::Strided { start: self.rank(start), stride: stride * step, size }
            }
            Self::Listed(ranks) => {
                Self::listed((0..size).map(|at| ranks[picked.rank(at)]).collect())
            }
        })
    }
}

/// Members of which this rank is one.
#[derive(Clone)]
pub struct Group {
    members: Members,
    me: usize,
    /// The address of [`SYNC_WORDS`] words. Each is 0 again once its signal has been taken.
    pub(super) words: usize,
    /// A team's share of the heap, where more follows the words. An active set has none.
    pub(super) slot: Option<usize>,
}

impl Group {
    pub(super) fn new(
        members: Members,
        rank: usize,
        words: usize,
        slot: Option<usize>,
    ) -> Result<Self> {
        let me =
            members.member_of(rank).ok_or_else(|| invalid("this rank is not in the active set"))?;
        Ok(Self { members, me, words, slot })
    }

    #[inline]
    pub fn members(&self) -> &Members {
        &self.members
    }

    #[inline]
    pub fn me(&self) -> usize {
        self.me
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.members.size()
    }

    /// Below [`TEAM_SLOTS`](super::TEAM_SLOTS), and the same on every member. The world's is 0.
    pub fn slot(&self) -> Option<usize> {
        self.slot
    }

    /// The member `distance` (at most the size) places on, wrapping around.
    #[inline]
    pub(super) fn ahead(&self, distance: usize) -> usize {
        let member = self.me + distance;
        member.checked_sub(self.size()).unwrap_or(member)
    }

    #[inline]
    pub(super) fn behind(&self, distance: usize) -> usize {
        self.ahead(self.size() - distance)
    }

    /// 1, 2, 4, ... below the size.
    #[inline]
    pub(super) fn distances(&self) -> impl DoubleEndedIterator<Item = usize> + use<> {
        (0..self.size().next_power_of_two().ilog2()).map(|round| 1 << round)
    }
}

impl Pe {
    /// The group of a deprecated collective, which signals through the program's `pSync` array.
    pub fn active_set(&self, members: Members, words: *mut u8) -> Result<Group> {
        self.location(words, SYNC_WORDS * 8)?;
        if !words.cast::<u64>().is_aligned() {
            return Err(invalid(format!("pSync ({words:p}) is not aligned")));
        }
        Group::new(members, self.rank(), words as usize, None)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    proptest::proptest! {
        #[test]
        fn nested_subsets_agree_with_picking_from_a_list(
            picks in proptest::collection::vec((0_usize..12, -3_isize..4, 0_usize..7), 1..4),
        ) {
            let mut model: Vec<usize> = (0..24).collect();
            let mut forms = [Members::all(24), Members::listed(model.clone())];
            for (start, stride, size) in picks {
                let pick = |at| model.get(start.checked_add_signed(stride * at as isize)?).copied();
                let picked: Option<Vec<_>> = (0..size).map(pick).collect();
                let Some(picked) = picked.filter(|_| size == 1 || size > 1 && stride != 0) else {
                    assert!(forms.iter().all(|form| form.subset(start, stride, size).is_err()));
                    continue;
                };
                model = picked;
                forms = forms.map(|form| form.subset(start, stride, size).unwrap());
                for (form, at) in forms.iter().flat_map(|form| (0..25).map(move |at| (form, at))) {
                    assert_eq!(form.rank_of(at), model.get(at).copied());
                    assert_eq!(form.member_of(at), model.iter().position(|&rank| rank == at));
                }
            }
        }
    }
}
