//! Additions to words whose owner has left their atomics to one of its NICs.
//!
//! Each waits here for a rail to that NIC, and is then posted once. A NIC keeps no record of what
//! it has applied, so one whose rail fails cannot be replayed, and fails too.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;
use std::time::Duration;

use ferrywire_transport::{Direction, Position};

use super::ids::{OperationIndex, RailIndex};
use super::operations::{Data, Operations};
use super::rails::{Chunk, RailState, Rails, Request};
use crate::error::{Error, ErrorKind};
use crate::memory::{Batch, RemoteCore};
use crate::wire::control::OperationId;

/// Its operation counts it as outstanding.
pub struct Addition {
    operation: OperationId,
    pub remote: Arc<RemoteCore>,
    pub offset: u64,
    pub value: u64,
    /// For how long no rail has led to its NIC.
    stranded_for: Duration,
}

impl Addition {
    pub fn new(operation: OperationId, remote: Arc<RemoteCore>, offset: u64, value: u64) -> Self {
        Self { operation, remote, offset, value, stranded_for: Duration::ZERO }
    }

    fn may_take(&self, rail: &RailState) -> bool {
        let ports = self.remote.description.atomic_ports.as_deref().unwrap_or_default();
        rail.works_for_data()
            && rail.info.can.atomics
            && rail.info.route.as_ref().is_some_and(|route| ports.contains(&route.remote_port))
    }

    /// Why it is not to be posted.
    fn obstacle(&self, peer: &str, timeout: Duration) -> Option<Error> {
        if self.remote.closed.load(Acquire) {
            return Some(self.remote.closed_error(peer));
        }
        (self.stranded_for >= timeout).then(|| {
            let name = &self.remote.description.name;
            let message = format!(
                "for {timeout:?} no rail with atomics has reached the NIC of peer {peer} that \
                 applies those of the region {name:?}; nothing was added"
            );
            Error::new(ErrorKind::System, message)
        })
    }
}

#[derive(Default)]
pub struct Additions {
    waiting: VecDeque<Addition>,
    /// Those with no rail. They are tried again at each tick, and hold up no others.
    stranded: Vec<Addition>,
    /// Whether [`Self::next`] may give anything.
    pub is_due: bool,
}

impl Additions {
    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.stranded.is_empty()
    }

    pub fn push(&mut self, addition: Addition) {
        self.waiting.push_back(addition);
        self.is_due = true;
    }

    /// Call when a rail may have room again.
    #[inline]
    pub fn wake(&mut self) {
        self.is_due = !self.waiting.is_empty();
    }

    pub fn tick(&mut self, elapsed: Duration) {
        for mut addition in std::mem::take(&mut self.stranded) {
            addition.stranded_for += elapsed;
            self.waiting.push_back(addition);
        }
        self.wake();
    }

    /// The next to post, and its rail. Report what became of it with [`Self::offered`].
    pub fn next(
        &mut self,
        operations: &mut Operations,
        rails: &Rails,
        peer: &str,
        timeout: Duration,
    ) -> Option<(RailIndex, Addition)> {
        while let Some(addition) = self.waiting.pop_front() {
            let Some(index) = operations.find(addition.operation) else { continue };
            let stopped = operations[index].stopped.clone();
            if let Some(why) = stopped.or_else(|| addition.obstacle(peer, timeout)) {
                operations.resolve(index, Some(why));
                continue;
            }
            let candidates = rails.entries().filter(|(_, rail)| addition.may_take(rail));
            match candidates.min_by_key(|(_, rail)| (rail.is_full, rail.backlog)) {
                None => self.stranded.push(addition),
                Some((index, rail)) if !rail.is_full => return Some((index, addition)),
                Some(_) => {
                    self.waiting.push_front(addition);
                    break;
                }
            }
        }
        self.is_due = false;
        None
    }

    /// The rail has taken the addition, or has no room.
    pub fn offered(
        &mut self,
        operations: &mut Operations,
        rail: &mut RailState,
        addition: Addition,
        is_posted: bool,
    ) {
        let Some(operation) = operations.find(addition.operation).filter(|_| is_posted) else {
            rail.is_full = true;
            return self.waiting.push_front(addition);
        };
        // Any data of its own has landed. From now on the word's region is the one whose key the
        // operation holds, and that a refusal names.
        let at = Position::default();
        operations[operation].data = Some(Data {
            direction: Direction::Write,
            addressed: addition.remote.description.id,
            remote: addition.remote,
            bytes: Vec::new(),
            blocks: Batch::Many(Vec::new()),
            total: 0,
            next: at,
            left: 0,
            replays: Vec::new(),
        });
        let chunk = Chunk { operation, at, bytes: 0, cost: 0, frame_end: 0, started: None };
        rail.posts.push_back(Request::Addition(chunk));
    }
}

/// Marks the additions of a failed rail, so that they end with its fence and are not replayed.
pub fn condemn(operations: &mut Operations, rail: &RailState, peer: &str) {
    let cause = rail.fault.as_ref().map(|fault| fault.cause.to_string()).unwrap_or_default();
    let addition = |post: &Request| -> Option<OperationIndex> {
        if let Request::Addition(chunk) = post { Some(chunk.operation) } else { None }
    };
    for index in rail.posts.iter().filter_map(addition) {
        operations[index].failure.get_or_insert_with(|| {
            let message = format!(
                "the rail {} to peer {peer} failed under a NIC's atomic, which may or may not have \
                 been applied and is never sent again: {cause}",
                rail.info.name
            );
            Error::new(ErrorKind::System, message)
        });
    }
}
