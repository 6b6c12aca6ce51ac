//! The end of a connection, by either side's choice or by loss.

use super::Connection;
use super::control::{self, Goodbye};
use super::operation::Role;
use super::ordered::remembered;
use super::wire::{Header, Kind};
use crate::loans::Scope;
use crate::{Error, ErrorKind};

impl Connection {
    /// Ends the connection by this side's choice. It waits for nothing.
    pub fn close(&mut self, why: Error) {
        self.take_all_late_acks();
        self.warn_of_unobserved(&self.operations.matching(|_| true), "a connection");
        self.say_goodbye("it closed the connection");
        self.end(why);
    }

    /// Whether one of this process's threads is still inside a step of a mapped copy.
    pub fn is_copying(&self) -> bool {
        !self.operations.matching(|operation| operation.copy.is_some()).is_empty()
    }

    #[cold]
    pub(super) fn lose(&mut self, cause: &str) {
        if self.ended.is_some() {
            return;
        }
        let error = self.lost_error(cause);
        if self.counters.in_flight > 0 {
            tracing::warn!("{error}");
        } else {
            tracing::info!("{error}");
        }
        self.say_goodbye(&format!("it gave this engine up ({cause})"));
        self.end(error);
    }

    fn lost_error(&self, cause: &str) -> Error {
        let over = self.selected.map(|name| format!(" over {name}")).unwrap_or_default();
        let first = self.failover.first_fault.as_ref().map(|fault| format!(" ({fault})"));
        let message =
            format!("lost peer {}{over}: {cause}{}", self.peer(), first.unwrap_or_default());
        Error::new(ErrorKind::PeerLost, message)
    }

    pub(super) fn say_goodbye(&mut self, reason: &str) {
        let goodbye = control::encode(&Goodbye {
            reason: reason.to_owned(),
            expected: self.ordered.expected,
            verdicts: self.ordered.verdicts.iter().copied().collect(),
            received: self.ordered.received_messages(),
        });
        self.discard_stalled_bytes();
        // A rail that is fenced but not yet dropped could land data after the fence's answer.
        self.rails.retain(|rail| rail.fault.is_none());
        // The spare socket goes last: the peer then finds every other rail's last frames there.
        for rail in self.rails.iter_mut().rev().filter(|rail| rail.is_up && rail.can.stream) {
            rail.outbox.push(Header::new(Kind::Goodbye), &goodbye);
            let _ = rail.outbox.flush(&mut *rail.link);
        }
    }

    /// Frames on other rails may be ahead of the goodbye, so it is acted on after they are read.
    pub(super) fn goodbye_arrived(&mut self, goodbye: Goodbye) {
        self.goodbye.get_or_insert(goodbye);
        self.has_faults = true;
    }

    pub(super) fn take_leave(&mut self, goodbye: Goodbye) {
        while let Some(oldest) = self.ordered.oldest_unanswered()
            && goodbye.expected.wrapping_sub(oldest) as i32 > 0
        {
            self.ordered_answered(remembered(&goodbye.verdicts, oldest));
        }
        goodbye.received.into_iter().for_each(|send| self.message_finished(send, true));
        self.failover.first_fault = None;
        let error = self.lost_error(&goodbye.reason);
        tracing::debug!("{error}");
        self.end(error);
    }

    /// Drops every link, and then ends every operation.
    pub(super) fn end(&mut self, why: Error) {
        if self.ended.is_some() {
            return;
        }
        self.ended = Some(why.clone());
        self.node.loans.revoke(Scope::Connection(self.identity.id));
        for rail in std::mem::take(&mut self.rails).into_iter().filter(|rail| rail.is_up) {
            self.record_down(&rail, 0);
        }
        self.failover.records.values_mut().for_each(|record| record.up = false);
        self.forget_unfenced();
        let windows = self.regions.end();
        self.effects().closed_windows.extend(windows);
        self.messages.end();
        (self.ordered, self.schedule) = Default::default();
        (self.provider, self.dialler, self.has_faults) = (None, None, false);
        self.goodbye = None;
        self.common.clear();

        // Flushes and joins end with what they wait for, unless that is a frame behind the parts.
        let leaves = self.operations.matching(|operation| match &operation.role {
            Role::Flush => false,
            Role::Join(parts) => parts.iter().all(|&part| self.operations.find(part).is_none()),
            _ => true,
        });
        for id in leaves {
            let Some(index) = self.operations.find(id) else { continue };
            let operation = &self.operations[index];
            // A thread that is inside a copy ends the operation when it leaves.
            if operation.copy.as_ref().is_none_or(|copy| copy.stop(&why)) {
                self.finish(index, Err(why.clone()));
            }
        }
        self.operations.free_if_idle();
        self.queued.trim();
        self.queries = Default::default();
        self.effects().ended = Some(why);
    }
}
