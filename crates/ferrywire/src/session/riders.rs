//! Notifications and signals that ride behind their write on one rail, and so save a round trip.
//!
//! The link delivers such a frame only if the write has landed. If the rail fails before the frame
//! is answered, the write may have to be replayed, but not once the peer has been notified and may
//! be using the memory. So a blank goes in the frame's place. A peer that has applied the frame
//! repeats its verdict, and any other refuses the blank. Either answer comes before the fence's.

use super::ids::{OperationIndex, RailIndex};
use super::operations::{Event, FollowUp, Rider};
use super::ordered::Class;
use super::route::{AtomicRoute, atomic_route};
use super::state::Session;
use super::submit::follow_up_frame;
use crate::wire::control::OperationId;
use crate::wire::frame::{Refusal, Verdict, charge};

impl Session {
    /// A chunk of the operation has been posted on this rail.
    #[inline]
    pub(super) fn note_posted(&mut self, index: OperationIndex, rail: RailIndex) {
        if self.rails[rail].info.stream_follows_writes
            && !self.operations[index].may_send()
            && self.operations.may_be_followed(index)
        {
            let id = self.operations.id(index);
            self.operations.events.push_back(Event::Posted(id, rail));
        }
    }

    /// Sends the follow-up now, if all that its write waits for is on this rail.
    pub(super) fn send_rider(&mut self, id: OperationId, rail: RailIndex) {
        let Some(index) = self.operations.find(id).filter(|&it| self.is_all_on(it, rail)) else {
            return;
        };
        let whole = self.operations[index].parent.unwrap_or(index);
        let operation = &mut self.operations[whole];
        let follow_up = match &operation.follow_up {
            Some(FollowUp::Signal { remote, atomic, .. })
                if atomic_route(remote, *atomic) != AtomicRoute::Framed =>
            {
                return;
            }
            Some(follow_up) => follow_up.clone(),
            None => return,
        };
        let (class, entry) = follow_up_frame(whole, follow_up, Vec::new());
        if self.ordered.send_behind(rail, class, entry) {
            operation.rider = Rider::Sent;
            operation.outstanding += 1;
        }
    }

    fn is_all_on(&self, index: OperationIndex, rail: RailIndex) -> bool {
        let Some(rail) = self.rails.get(rail).filter(|rail| rail.works()) else { return false };
        let operation = &self.operations[index];
        let posted = rail.posted_chunks().filter(|chunk| chunk.operation == index).count();
        self.operations.may_be_followed(index)
            && operation.data.as_ref().is_some_and(|data| !data.has_more())
            && posted == operation.outstanding
    }

    /// False if the peer has not applied the frame. It is then sent again once the write is done.
    pub(super) fn rider_answered(&mut self, index: OperationIndex, verdict: Verdict) -> bool {
        let operation = &mut self.operations[index];
        if verdict != Err(Refusal::Closed) {
            operation.rider = Rider::Applied;
            operation.follow_up = None;
            return true;
        }
        operation.rider = Rider::Refused;
        if let Some(FollowUp::Notify(data)) = &operation.follow_up {
            self.ordered.add_credit(Class::Notifications, charge(data.len()));
        }
        false
    }
}
