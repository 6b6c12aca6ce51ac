//! Leased transfers at the end that makes them: claim, move, settle.
//!
//! Frames follow the claim at once, as the owner checks each. A write that bypasses the owner
//! waits for its grant. A read of that kind need not: it succeeds only if the lease is still open
//! when it settles. A short transfer that has been checked or granted does not wait for that answer.

use std::collections::BTreeMap;
use std::time::Duration;

use ferrywire_transport::Direction;

use super::ids::{OperationIndex, RailIndex};
use super::operations::{Claim, Ticket};
use super::ordered::{Class, Entry, OnAnswer};
use super::state::Session;
use super::submit::{Part, Whole};
use crate::error::{Error, ErrorKind, Result};
use crate::wire::control::{Bypass, Control, FIRST_ALIAS, LeaseName, OperationId};
use crate::wire::frame::Verdict;
use crate::wire::hello::Features;

/// Their ids have to fit one frame.
const MOST_REGIONS: usize = 64 << 10;
/// A longer transfer hardly feels a round trip, and so always learns whether its lease stayed open.
const SHORT: Duration = Duration::from_millis(2);

#[derive(Default)]
pub struct Claims {
    pub(super) running: BTreeMap<u64, OperationId>,
    aliases_used: u64,
    /// The newest claim whose bytes prove that its lease was open, and when it was made.
    checked: Option<(u64, Duration)>,
    /// A transfer is about to succeed, and its settlement has yet to leave.
    is_owing: bool,
}

impl Claims {
    #[inline]
    pub(super) fn needs_time(&self) -> bool {
        self.checked.is_some()
    }
}

impl Claims {
    /// Gives the number of a new claim, which is the first of its aliases.
    pub(super) fn reserve(&mut self, aliases: usize) -> u64 {
        let claim = FIRST_ALIAS + self.aliases_used;
        self.aliases_used += aliases as u64 + 1;
        claim
    }
}

impl Whole {
    /// How it may write without the owner's engine seeing it.
    pub(super) fn bypass(&self) -> Bypass {
        let writes_where =
            |is: fn(&Part) -> bool| self.direction == Direction::Write && self.parts.iter().any(is);
        Bypass {
            by_nic: writes_where(|part| part.remote.description.key.is_some()),
            by_mapping: writes_where(|part| part.remote.is_mapped()),
        }
    }
}

impl Session {
    pub fn leased_transfer(
        &mut self,
        now: Duration,
        lease: LeaseName,
        mut whole: Whole,
    ) -> Result<Ticket> {
        if !self.features.has(Features::LEASES) {
            let message = format!("peer {} is of a release that has no leases", self.peer);
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        if whole.parts.len() > MOST_REGIONS {
            let count = whole.parts.len();
            return Err(Error::invalid(format!(
                "a leased transfer spans at most {MOST_REGIONS} pairs of regions, not {count}"
            )));
        }
        let bypass = whole.bypass();
        let regions: Vec<_> = whole.parts.iter().map(|part| part.remote.description.id).collect();
        let claim = self.claims.reserve(regions.len());
        let is_file = |part: &Part| part.local.as_ref().is_some_and(|it| it.file.is_some());
        let holds_parts = whole.parts.iter().any(is_file);
        whole.holds += u8::from(bypass.is_any()) + u8::from(holds_parts);

        let state = Claim { number: claim, bypass, is_known: false, holds_parts };
        let is_checked = is_checked(&whole);
        let ticket = self.start_whole(whole, Some(state))?;
        self.claims.checked = is_checked.then_some((claim, now));
        self.claims.running.insert(claim, ticket.0);
        self.ordered
            .tell_then(&Control::Claim { claim, lease, regions, bypass }, OnAnswer::Claimed(claim));
        Ok(ticket)
    }

    pub(super) fn claimant(&self, claim: u64) -> Option<OperationIndex> {
        self.operations.find(*self.claims.running.get(&claim)?)
    }

    /// The owner has seen the claim, so its frames may take any rail.
    pub(super) fn claim_answered(&mut self, claim: u64) {
        let Some(index) = self.claimant(claim) else { return };
        let Some(claim) = &mut self.operations[index].claim else { return };
        claim.is_known = true;
        if claim.holds_parts {
            self.release(self.operations.id(index), Ok(()));
        }
    }

    pub(super) fn grant_arrived(&mut self, claim: u64) {
        if let Some(&id) = self.claims.running.get(&claim) {
            self.release(id, Ok(()));
        }
    }

    pub(super) fn recall_arrived(&mut self, claim: u64) {
        if let Some(index) = self.claimant(claim) {
            self.operations.stop(self.operations.id(index), &self.lease_closed(index));
        }
    }

    /// None of the transfer's data is on its way any more.
    pub(super) fn settle_claim(&mut self, id: OperationId, claim: Claim) {
        self.claims.running.remove(&claim.number);
        let checked = self.claims.checked.take_if(|(number, _)| *number == claim.number);
        // Beside other traffic, the wait costs no throughput and the settlement might queue.
        let is_short_and_alone = checked.is_some_and(|(_, since)| self.now < since + SHORT)
            && self.scheduler.is_idle()
            && self.ordered.would_send_at_once()
            && self.rails.iter().all(|rail| rail.backlog == 0);
        let Some(index) = self.operations.find(id) else { return };
        let operation = &self.operations[index];
        let failure = operation.failure.clone().or_else(|| operation.stopped.clone());
        let moved = failure.is_none().then_some(operation.value);
        let message = Control::Settle { claim: claim.number, moved };
        // A NIC's write has paid its round trip for the grant, and cannot have landed late. One of
        // tensors still waits, as its turn must be over before the next transfer asks for one.
        let is_final = claim.bypass.by_nic && operation.completion.version().is_none();
        if failure.is_some() || is_final || is_short_and_alone {
            self.claims.is_owing = true;
            self.ordered.tell(&message);
            self.operations.resolve(index, failure);
        } else if let Some(why) = self.error().cloned() {
            self.operations.resolve(index, Some(why));
        } else {
            self.ordered
                .enqueue(Class::Control, Entry::control(&message, 0, OnAnswer::Settled(index)));
        }
    }

    /// The rail to flush before outcomes are shown, so that a lease's owner hears of them first.
    pub fn take_settling_rail(&mut self) -> Option<RailIndex> {
        self.ordered.rail.filter(|_| std::mem::take(&mut self.claims.is_owing))
    }

    pub(super) fn settlement_answered(&mut self, index: OperationIndex, verdict: Verdict) {
        self.operations.resolve(index, verdict.err().map(|_| self.lease_closed(index)));
    }

    fn lease_closed(&self, index: OperationIndex) -> Error {
        if self.operations[index].completion.version().is_some() {
            return Error::closed(format!(
                "peer {} took its tensors back during the transfer: it stopped waiting for it, or \
                 closed its lease",
                self.peer
            ));
        }
        Error::closed(format!(
            "the lease is not open at peer {}: it has been closed or used, or is another engine's",
            self.peer
        ))
    }
}

/// Whether its bytes move only while its lease is open: the owner grants or serves them all.
fn is_checked(whole: &Whole) -> bool {
    let bypasses = |part: &Part| part.remote.description.key.is_some() || part.remote.is_mapped();
    whole.parts.iter().any(|part| part.total > 0)
        && (whole.direction == Direction::Write || !whole.parts.iter().any(bypasses))
}
