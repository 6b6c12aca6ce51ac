//! Questions about regions, and their answers.

use std::collections::VecDeque;
use std::time::Duration;

use super::control::Control;
use super::operation::Role;
use super::ordered::OnAnswer;
use super::{Connection, OperationId, Ticket};
use crate::transfer::Answer;
use crate::{Error, ErrorKind, MAX_NAME, RemoteRegion, Result};

const NAMES_PER_ANSWER: usize = 2048;

#[derive(Default)]
pub struct Queries {
    /// A clock that stands still while this process is stopped.
    now: Duration,
    /// Oldest first. Some have been answered.
    deadlines: VecDeque<(Duration, OperationId)>,
}

impl Connection {
    /// Asks for a region by name. The operation's answer is absent if there is none.
    pub fn lookup(&mut self, name: &str) -> Result<Ticket> {
        self.want_rails();
        self.ask(|query| Control::Lookup { query, name: name.to_owned() })
    }

    /// Asks for the next few names after `after`.
    pub fn list(&mut self, after: &str) -> Result<Ticket> {
        self.ask(|query| Control::List { query, after: after.to_owned() })
    }

    fn ask(&mut self, question: impl FnOnce(OperationId) -> Control) -> Result<Ticket> {
        let (index, ticket) = self.begin(Role::Query, 2 * MAX_NAME)?;
        let deadline = self.queries.now + self.node.config.timeout;
        self.queries.deadlines.push_back((deadline, ticket.0));
        self.tell_then(&question(ticket.0), OnAnswer::Await(index));
        self.transmit_submitted();
        Ok(ticket)
    }

    fn query_answered(&mut self, query: OperationId, answer: Option<Answer>) {
        let Some(index) = self.operations.find(query) else { return };
        let operation = &self.operations[index];
        if matches!(operation.role, Role::Query) && operation.unsent.is_none() {
            if let Some(answer) = answer {
                let _ = operation.completion.answer.set(Box::new(answer));
            }
            self.resolve(index, None);
            self.expire_queries(Duration::ZERO);
        }
    }

    pub(super) fn lookup_answered(&mut self, query: OperationId, region: Option<u64>) {
        let remote = region.and_then(|id| self.regions.remote(id));
        self.query_answered(query, remote.map(|core| Answer::Region(RemoteRegion { core })));
    }

    pub(super) fn list_answered(&mut self, query: OperationId, names: Vec<String>) {
        self.query_answered(query, Some(Answer::Names(names)));
    }

    pub(super) fn serve_lookup(&mut self, query: OperationId, name: &str) {
        self.want_rails();
        let region = self.node.find_region(name);
        region.iter().for_each(|region| self.describe_region(region));
        self.tell(&Control::Found { query, region: region.map(|region| region.id) });
    }

    pub(super) fn serve_list(&mut self, query: OperationId, after: &str) {
        let names = self.node.region_names(after, NAMES_PER_ANSWER);
        self.tell(&Control::Names { query, names });
    }

    /// Fails the questions that have waited for `timeout`. Heartbeats alone would not: a peer
    /// that has misread a question goes on sending them.
    pub(super) fn expire_queries(&mut self, elapsed: Duration) {
        self.queries.now += elapsed;
        while let Some(&(deadline, query)) = self.queries.deadlines.front() {
            if self.operations.find(query).is_some() {
                if deadline >= self.queries.now {
                    return;
                }
                let (peer, timeout) = (self.peer(), self.node.config.timeout);
                let message = format!("peer {peer} has not answered a look-up for {timeout:?}");
                self.stop(query, &Error::new(ErrorKind::PeerLost, message));
            }
            self.queries.deadlines.pop_front();
        }
    }
}
