//! Transfers of tensors, which need a turn on the set at each end.
//!
//! One is held until this end's turn has come, and then claims the peer's. From there on it is a
//! leased transfer: an owner that stops waiting closes the lease, and so the transfer fails.

use ferrywire_transport::Direction;

use super::action::Action;
use super::operations::{Claim, Role, Ticket};
use super::ordered::OnAnswer;
use super::state::Session;
use super::submit::{Part, Whole};
use crate::completion::Answer;
use crate::error::{Error, ErrorKind, Result};
use crate::wire::control::{Bypass, Control, Delivery, LeaseName, NoTurn, OperationId, TurnClaim};
use crate::wire::frame::Violation;
use crate::wire::hello::Features;

/// What a held transfer has to tell the owner.
pub struct TurnRequest {
    pub lease: Option<LeaseName>,
    /// The id of the region that describes the peer's set.
    pub set: u64,
    pub direction: Direction,
    pub is_whole: bool,
    /// How many regions that set has, and which of them each part uses.
    pub regions: u32,
    pub places: Vec<u32>,
}

impl Session {
    /// Starts a transfer that is held until [`Self::claim_turn`] has been answered. `wait` is an
    /// empty part between the two descriptions, so that closing either set ends the wait.
    pub fn hold_for_turn(&mut self, mut whole: Whole, wait: Part) -> Result<(Ticket, Bypass)> {
        if !self.features.has(Features::TENSORS) {
            let message = format!("peer {} is of a release that has no tensors", self.peer);
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let bypass = whole.bypass();
        whole.holds += 1 + u8::from(bypass.is_any());
        whole.parts.push(wait);
        let ticket = self.start_whole(whole, None)?;
        // A part with no bytes left succeeds when it is stopped, and a question fails.
        let wait = self.parts_of(ticket.0).last().and_then(|&it| self.operations.find(it));
        wait.into_iter().for_each(|wait| self.operations[wait].role = Role::Query);
        Ok((ticket, bypass))
    }

    fn parts_of(&self, id: OperationId) -> &[OperationId] {
        match self.operations.find(id).map(|index| &self.operations[index].role) {
            Some(Role::Whole(parts)) => parts,
            _ => &[],
        }
    }

    /// This end's turn has come, and its set holds `version`.
    pub fn claim_turn(
        &mut self,
        id: OperationId,
        request: &TurnRequest,
        bypass: Bypass,
        version: u64,
    ) {
        let Some(index) = self.operations.find(id).filter(|_| self.error().is_none()) else {
            return;
        };
        let &TurnRequest { lease, set, direction, is_whole, regions, .. } = request;
        let write = (direction == Direction::Write).then_some(Delivery { version, is_whole });
        // A read needs no aliases, as its lease is checked when it settles.
        let aliases = if write.is_some() { regions } else { 0 };
        let claim = self.claims.reserve(aliases as usize);
        let aliased = self.parts_of(id).iter().zip(&*request.places).filter(|_| write.is_some());
        for (part, place) in Vec::from_iter(aliased.map(|(&part, &place)| (part, place))) {
            let Some(part) = self.operations.find(part) else { continue };
            let data = self.operations[part].data.iter_mut();
            data.for_each(|data| data.addressed = claim + u64::from(place));
        }
        self.operations[index].claim =
            Some(Claim { number: claim, bypass, is_known: false, holds_parts: false });
        self.claims.running.insert(claim, id);
        let message = Control::ClaimTurn(TurnClaim { claim, lease, set, aliases, bypass, write });
        self.ordered.tell_then(&message, OnAnswer::Claimed(claim));
    }

    pub(super) fn turn_arrived(&mut self, claim: u64, version: std::result::Result<u64, NoTurn>) {
        let Some(index) = self.claimant(claim) else { return };
        let id = self.operations.id(index);
        match version {
            Ok(version) => {
                let answer = Box::new(Answer::Version(version));
                if self.operations[index].completion.answer.set(answer).is_ok() {
                    self.release(id, Ok(()));
                }
            }
            Err(why) => {
                let why = no_turn(why, &format!("the tensors of peer {}", self.peer));
                self.operations.stop(id, &why);
            }
        }
    }

    /// Ends a transfer's turn at this end. It fails, unless all its bytes have landed by now.
    pub fn end_turn(&mut self, id: OperationId, why: &Error) {
        let Some(index) = self.operations.find(id) else { return };
        let operation = &mut self.operations[index];
        if operation.claim.is_some() {
            operation.failure.get_or_insert_with(|| why.clone());
        }
        self.operations.stop(id, why);
    }

    pub(super) fn turn_claim_arrived(
        &mut self,
        request: TurnClaim,
    ) -> std::result::Result<(), Violation> {
        self.grants.use_aliases(request.claim, request.aliases.into())?;
        if request.lease.is_none() && !self.grants.has_room_for(request.aliases as usize) {
            self.handle_turn(request.claim, Err(NoTurn::Crowded));
        } else {
            self.actions.push_back(Action::ClaimTurn(request));
        }
        Ok(())
    }

    pub fn handle_turn(&mut self, claim: u64, version: std::result::Result<u64, NoTurn>) {
        if self.error().is_none() {
            self.ordered.tell(&Control::Turn { claim, version });
        }
    }
}

pub fn no_turn(why: NoTurn, tensors: &str) -> Error {
    Error::closed(match why {
        NoTurn::Mixed => format!(
            "{tensors} hold no whole version: an update or a transfer into them failed, or \
             brought only part of a version; their next update gives them one"
        ),
        NoTurn::Crowded => {
            let message = format!("{tensors} take no more transfers now; wait for some");
            return Error::new(ErrorKind::QueueFull, message);
        }
        NoTurn::Busy => format!("{tensors} are still being written after their engine's timeout"),
    })
}
