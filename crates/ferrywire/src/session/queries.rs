//! The deadlines of questions about regions. Heartbeats alone would not end one: a peer that has
//! misread a question goes on sending them.

use std::collections::VecDeque;
use std::time::Duration;

use super::operations::Operations;
use crate::completion::Answer;
use crate::error::{Cause, Error, ErrorKind};
use crate::wire::control::OperationId;

use super::operations::Role;

#[derive(Default)]
pub struct Queries {
    /// A clock that stands still while questions or answers may be on their way.
    now: Duration,
    /// When each was asked, oldest first. Some have been answered.
    asked: VecDeque<(Duration, OperationId)>,
    /// The oldest ordered frame that had no answer at the last tick.
    oldest_unanswered: Option<u32>,
}

impl Queries {
    pub fn asked(&mut self, query: OperationId) {
        self.asked.push_back((self.now, query));
    }

    pub fn answered(
        &mut self,
        operations: &mut Operations,
        query: OperationId,
        answer: Option<Answer>,
    ) {
        let Some(index) = operations.find(query) else { return };
        let operation = &operations[index];
        if matches!(operation.role, Role::Query) && operation.unsent.is_none() {
            if let Some(answer) = answer {
                let _ = operation.completion.answer.set(Box::new(answer));
            }
            operations.resolve(index, None);
        }
        while self.asked.pop_front_if(|(_, query)| operations.find(*query).is_none()).is_some() {}
    }

    /// Call once a tick. Time does not count while a slow link or a cut holds frames up.
    pub fn advance(&mut self, elapsed: Duration, oldest_unanswered: Option<u32>, is_cut: bool) {
        let before = std::mem::replace(&mut self.oldest_unanswered, oldest_unanswered);
        if !is_cut && (before.is_none() || before != oldest_unanswered) {
            self.now += elapsed;
        }
    }

    /// Fails the questions that have waited for `timeout`.
    pub fn expire(&mut self, operations: &mut Operations, timeout: Duration, peer: &str) {
        while let Some((_, query)) = self.asked.pop_front_if(|(at, _)| *at + timeout < self.now) {
            let message = format!("peer {peer} has not answered a look-up for {timeout:?}");
            operations
                .stop(query, &Error::new(ErrorKind::PeerLost, message).because(Cause::Silent));
        }
    }
}
