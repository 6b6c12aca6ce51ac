//! Leases at their owner, from the peer's claim until its transfer has settled.
//!
//! A leased transfer names its regions by aliases, so withdrawing those refuses its frames and no
//! others. What bypasses this engine is asked to stop, and is fenced if the peer does not answer.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Release;

use super::action::{Action, ClaimRequest};
use super::rails::Fault;
use super::state::Session;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{LeaseCore, RegionCore};
use crate::wire::control::{Bypass, Control, FIRST_ALIAS, LeaseName};
use crate::wire::frame::{Refusal, Verdict, Violation};

/// With this many leases or aliases in use on a connection, the engine makes no lease for a turn.
const MOST_GRANTS: usize = 4096;
const MOST_ALIASES: usize = 1 << 20;

#[derive(Default)]
pub struct Grants {
    by_claim: BTreeMap<u64, Grant>,
    /// The aliases below this have been used.
    next_alias: u64,
}

struct Grant {
    lease: Arc<LeaseCore>,
    bypass: Bypass,
    /// The ids of its regions, in the order of their aliases. Empty once it has been recalled.
    regions: Vec<u64>,
}

impl Grants {
    /// A write of tensors asks in a few bytes for an alias of every region of the set.
    pub(super) fn has_room_for(&self, aliases: usize) -> bool {
        let in_use = || self.by_claim.values().map(|grant| grant.regions.len()).sum::<usize>();
        self.by_claim.len() < MOST_GRANTS && (aliases == 0 || in_use() + aliases <= MOST_ALIASES)
    }

    pub(super) fn use_aliases(
        &mut self,
        claim: u64,
        count: u64,
    ) -> std::result::Result<(), Violation> {
        let is_fresh = claim >= self.next_alias.max(FIRST_ALIAS);
        let end = claim.checked_add(count + 1).filter(|_| is_fresh);
        self.next_alias = end.ok_or("a claim out of turn")?;
        Ok(())
    }
}

impl Session {
    pub(super) fn claim_arrived(
        &mut self,
        claim: u64,
        lease: LeaseName,
        regions: &[u64],
        bypass: Bypass,
    ) -> std::result::Result<(), Violation> {
        self.grants.use_aliases(claim, regions.len() as u64)?;
        let whole =
            |&id: &u64| self.regions.served(id).filter(|it| it.is_published && id < FIRST_ALIAS);
        let regions = regions.iter().map(|id| whole(id).cloned()).collect();
        self.actions.push_back(Action::Claim(ClaimRequest { claim, lease, regions, bypass }));
        Ok(())
    }

    /// `lease` is `None` if no open one has that name, and `views` if a region has been closed.
    pub fn handle_claimed(
        &mut self,
        claim: u64,
        bypass: Bypass,
        lease: Option<Arc<LeaseCore>>,
        views: Option<Vec<Arc<RegionCore>>>,
    ) {
        let Some(lease) = lease else { return self.ordered.tell(&Control::Recall { claim }) };
        let (Some(views), None) = (views, self.error()) else {
            lease.is_settled.store(true, Release);
            self.end_lease(
                &lease,
                Err(Error::closed("a region of the lease's transfer is closed")),
            );
            return self.ordered.tell(&Control::Recall { claim });
        };
        let regions = views.iter().map(|view| view.whole().id).collect();
        self.regions.serve_aliases(claim, views);
        self.grants.by_claim.insert(claim, Grant { lease, bypass, regions });
        if bypass.is_any() {
            self.ordered.tell(&Control::Grant { claim });
        }
    }

    pub(super) fn settlement_arrived(&mut self, claim: u64, moved: Option<u64>) -> Verdict {
        let Grant { lease, regions, .. } =
            self.grants.by_claim.remove(&claim).ok_or(Refusal::Closed)?;
        self.regions.withdraw_aliases(claim, regions.len());
        lease.is_settled.store(true, Release);
        let outcome = moved.ok_or_else(|| {
            let message =
                format!("the lease's transfer failed or was cancelled at peer {}", self.peer);
            Error::new(ErrorKind::Cancelled, message).about(&self.peer)
        });
        if self.end_lease(&lease, outcome) && moved.is_some() {
            Ok(0)
        } else {
            Err(Refusal::Closed)
        }
    }

    /// After this, and its actions, no stream moves another byte of that claim's transfer.
    pub fn recall(&mut self, claim: u64) {
        let Some(grant) = self.grants.by_claim.get_mut(&claim) else { return };
        self.regions.withdraw_aliases(claim, std::mem::take(&mut grant.regions).len());
        self.actions.push_back(Action::Withdraw(grant.lease.serial));
        self.ordered.tell(&Control::Recall { claim });
        if !grant.bypass.is_any() {
            self.grants.by_claim.remove(&claim);
        }
    }

    /// Whether [`Self::fence_claim`] would cost the peer any queue pair.
    pub fn would_fence(&self, claim: u64) -> bool {
        self.grants.by_claim.get(&claim).is_some_and(|grant| grant.bypass.by_nic)
            && self.rails.iter().any(|rail| rail.info.can.rma)
    }

    /// Stops waiting for a recalled claim to settle. If the peer's NIC may be writing, its queue
    /// pairs go. No new one can be made before the peer has heard of the recall.
    pub fn fence_claim(&mut self, claim: u64) {
        if self.grants.by_claim.remove(&claim).is_some_and(|grant| grant.bypass.by_nic) {
            for index in self.rails.indices(|rail| rail.info.can.rma) {
                self.rails.fail(index, Fault::blameless("a lease was closed under its writes"));
            }
        }
    }

    /// Ends the leases whose transfers use a region that is closing.
    pub(super) fn recall_users_of(&mut self, region: &RegionCore) {
        let grants = self.grants.by_claim.iter();
        let users = grants.filter(|(_, grant)| grant.regions.contains(&region.id));
        for (claim, lease) in Vec::from_iter(users.map(|(&claim, it)| (claim, it.lease.clone()))) {
            self.end_lease(&lease, Err(region.closed_error()));
            self.recall(claim);
        }
    }

    pub(super) fn end_grants(&mut self, why: &Error) {
        for grant in std::mem::take(&mut self.grants).by_claim.into_values() {
            self.end_lease(&grant.lease, Err(why.clone()));
        }
    }

    fn end_lease(&mut self, lease: &Arc<LeaseCore>, outcome: Result<u64>) -> bool {
        self.actions.push_back(Action::LeaseEnded(lease.clone()));
        lease.end(outcome)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_few_writes_of_a_large_set_leave_room_only_for_reads() {
        let mut grants = Grants::default();
        for claim in 0..4 {
            assert!(grants.has_room_for(MOST_ALIASES / 4));
            let bypass = Bypass { by_nic: false, by_mapping: false };
            let regions = vec![0; MOST_ALIASES / 4];
            grants.by_claim.insert(claim, Grant { lease: LeaseCore::new(claim), bypass, regions });
        }
        assert!(!grants.has_room_for(1) && grants.has_room_for(0));
    }
}
