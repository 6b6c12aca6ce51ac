//! The end of a session, by this side's choice or by loss.

use std::sync::Arc;
use std::task::Waker;

use ferrywire_transport::Direction;

use super::action::{Action, Disposal};
use super::failover::Failover;
use super::ids::RailIndex;
use super::pause::Pause;
use super::rails::Chunk;
use super::scheduler::Scheduler;
use super::state::{Phase, Session};
use crate::completion::Completion;
use crate::error::{Cause, Error, ErrorKind};
use crate::wire::control::{self, CLOSED_BY_CHOICE, Goodbye};
use crate::wire::frame::Violation;

impl Session {
    /// Ends it by this side's choice. Gives how many transfers that cuts short with no handle left
    /// to tell of it.
    pub fn close(&mut self, why: Error) -> u64 {
        let unobserved =
            self.operations.count_unobserved(&self.operations.table.matching(|_| true));
        self.say_goodbye(CLOSED_BY_CHOICE);
        self.end(why);
        unobserved
    }

    /// As [`Self::close`], for a caller who closes this one connection.
    pub fn close_by_choice(&mut self) -> u64 {
        self.handle_late_acks();
        self.close(Error::closed(format!("the connection to peer {} is closed", self.peer)))
    }

    #[cold]
    pub fn handle_violation(&mut self, violation: Violation) {
        self.lose(Cause::Protocol, &format!("it broke the protocol by sending {violation}"));
    }

    /// Ends it after a panic, trusting nothing of its state. The driver has dropped every rail,
    /// and is to fail those of the operations that have not ended.
    pub fn handle_panic(&mut self, why: &Error) -> Vec<(Arc<Completion>, Vec<Waker>)> {
        let records = self.operations.abandon(why);
        self.rails.indices(|_| true).into_iter().for_each(|index| drop(self.rails.remove(index)));
        self.actions.clear();
        self.phase = Phase::Connecting;
        self.end(why.clone());
        records.into_iter().map(|record| (record.completion, record.wakers)).collect()
    }

    #[cold]
    pub(super) fn lose(&mut self, cause: Cause, why: &str) {
        if self.error().is_some() {
            return;
        }
        let error = self.lost_error(cause, why);
        if self.operations.counters.in_flight > 0 {
            tracing::warn!("{error}");
        } else {
            tracing::info!("{error}");
        }
        self.say_goodbye(&format!("it gave this engine up ({why})"));
        self.end(error);
    }

    pub(super) fn lost_error(&self, cause: Cause, why: &str) -> Error {
        let over = self.transports.selected().map(|choice| format!(" over {}", choice.name));
        let first = self.failover.first_fault.as_ref().map(|fault| format!(" ({fault})"));
        let (over, first) = (over.unwrap_or_default(), first.unwrap_or_default());
        let message = format!("lost peer {}{over}: {why}{first}", self.peer);
        Error::new(ErrorKind::PeerLost, message).because(cause)
    }

    pub(super) fn say_goodbye(&mut self, reason: &str) {
        let goodbye = control::encode(&Goodbye {
            reason: reason.to_owned(),
            expected: self.ordered.expected,
            verdicts: self.ordered.verdicts.iter().copied().collect(),
            received: self.ordered.received_messages(),
        });
        // A rail that has failed could otherwise land data after the goodbye.
        self.rails
            .indices(|rail| rail.fault.is_some())
            .into_iter()
            .for_each(|index| self.drop_at_end(index));
        // The first socket goes last: the peer then finds every other rail's last frames there.
        let mut streams = self.rails.indices(|rail| rail.is_up && rail.info.can.stream);
        streams.sort_by_key(|&index| std::cmp::Reverse(self.rails[index].info.id));
        self.actions
            .extend(streams.into_iter().map(|index| Action::SendGoodbye(index, goodbye.clone())));
    }

    /// A write that is about to fail must not go on leaving a socket, and nothing that is stuck in
    /// one may land once a cut is over.
    fn drop_at_end(&mut self, index: RailIndex) {
        self.rails[index].fault = None;
        let Some(rail) = self.rails.remove(index) else { return };
        let is_write =
            |chunk: Chunk| self.operations[chunk.operation].direction() == Some(Direction::Write);
        let discards = self.health.is_stuck(&rail) || rail.chunks().any(is_write);
        let disposal = if discards { Disposal::Discard } else { Disposal::Close };
        self.actions.push_back(Action::DropRail(index, disposal));
    }

    /// Has every link dropped, and then ends every operation.
    pub(super) fn end(&mut self, why: Error) {
        if self.error().is_some() {
            return;
        }
        let why = why.about(&self.peer);
        self.phase = Phase::Ended(why.clone());
        self.actions.push_back(Action::Ended(why.clone()));
        let active = self.rails.active;
        self.rails.indices(|_| true).into_iter().for_each(|index| self.drop_at_end(index));
        self.rails.active = active;
        self.ordered.close();
        self.regions.close(&mut self.actions);
        self.end_grants(&why);
        self.messages.close(&mut self.ordered);
        self.scheduler = Scheduler::default();
        self.additions = Default::default();
        self.flows = Default::default();
        self.failover = Failover::default();
        self.queries = Default::default();
        self.transports = Default::default();
        self.pause = Pause::None;
        self.dialler = None;
        self.operations.close(&why);
    }
}
