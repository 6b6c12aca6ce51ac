//! What is kept about one running operation.

use std::sync::Arc;
use std::task::Waker;

use ferrywire_transport::{Direction, Position};

use crate::atomic::Atomic;
use crate::completion::Completion;
use crate::error::Error;
use crate::memory::{Batch, RegionCore, RemoteCore};
use crate::session::ids::OperationIndex;
use crate::session::ordered::Class;
use crate::session::stopwatch::Start;
use crate::wire::control::{Bypass, OperationId};

/// What is sent once an operation's data has all landed.
#[derive(Clone)]
pub enum FollowUp {
    Notify(Vec<u8>),
    Signal { remote: Arc<RemoteCore>, offset: u64, atomic: Atomic },
}

impl FollowUp {
    /// The memory that it takes beside itself.
    #[inline]
    pub fn footprint(&self) -> usize {
        if let Self::Notify(data) = self { data.len() } else { 0 }
    }
}

/// What has become of sending a follow-up right behind its write.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Rider {
    #[default]
    Untried,
    Sent,
    /// So the write has landed, whatever becomes of its rail.
    Applied,
    Refused,
}

/// A lease that a transfer has claimed, and has yet to settle.
#[derive(Clone, Copy)]
pub struct Claim {
    pub number: u64,
    pub bypass: Bypass,
    /// The owner has answered the claim.
    pub is_known: bool,
    /// Its parts wait for that, as the steps of a local file do not know of the claim.
    pub holds_parts: bool,
}

/// What an operation is, beyond its data.
#[derive(Default)]
pub enum Role {
    #[default]
    Transfer,
    /// Its value is the word's old one.
    Atomic,
    /// A question to the peer's engine.
    Query,
    /// Waits for every earlier operation.
    Flush,
    /// Waits for the queue to be short.
    Ready,
    /// A transfer over several pairs of regions, which waits for these parts.
    Whole(Vec<OperationId>),
    /// One of those parts, or a step of a packed transfer or a file's.
    Part,
    /// A request to the peer's disk, for a step of this transfer. It has no deadline.
    Disk { of: OperationId },
    /// A large message that the peer is to read, from the region with this id.
    Announced { region: u64 },
    /// A receive that no message has matched. `key` finds it among the others.
    Posted { tag: u64, key: u64, offset: u64, len: u64 },
    /// A receive into which a small message is being copied.
    Delivering { offset: u64, len: u64 },
    /// A receive that is reading an announced message.
    Fetching { send: OperationId, capacity: u64 },
}

impl Role {
    /// Whether it is this side's work, which a flush waits for.
    #[inline]
    pub fn is_flushable(&self) -> bool {
        matches!(self, Self::Transfer | Self::Atomic | Self::Whole(_) | Self::Announced { .. })
    }

    /// Whether the counters see it.
    #[inline]
    pub fn is_counted(&self) -> bool {
        !matches!(self, Self::Query | Self::Flush | Self::Ready | Self::Part | Self::Disk { .. })
    }
}

/// An operation's blocks, and which of them have yet to go on a rail.
pub struct Data {
    pub direction: Direction,
    pub remote: Arc<RemoteCore>,
    /// How frames name that region: by its id, or by an alias under a lease.
    pub addressed: u64,
    /// The source of a small write that has no local region.
    pub bytes: Vec<u8>,
    pub blocks: Batch,
    pub total: u64,
    pub next: Position,
    /// Bytes from `next` on.
    pub left: u64,
    /// Stretches that were on a rail when it failed.
    pub replays: Vec<(Position, u64)>,
}

impl Data {
    #[inline]
    pub fn has_more(&self) -> bool {
        self.left > 0 || !self.replays.is_empty()
    }

    /// Where the next chunk starts, and the most that it can hold.
    #[inline]
    pub fn front(&self) -> (Position, u64) {
        self.replays.last().copied().unwrap_or((self.next, self.left))
    }

    /// Takes `bytes` off the front, which then starts at `next`.
    #[inline]
    pub fn advance(&mut self, bytes: u64, next: Position) {
        match self.replays.pop() {
            Some((_, left)) if left > bytes => self.replays.push((next, left - bytes)),
            Some(_) => {}
            None => {
                self.next = next;
                self.left -= bytes;
            }
        }
    }
}

/// The serial of a record that holds no operation.
pub const VACANT: u64 = 0;

#[derive(Default)]
pub struct Operation {
    pub serial: u64,
    pub role: Role,
    pub completion: Arc<Completion>,
    pub wakers: Vec<Waker>,
    pub local: Option<Arc<RegionCore>>,
    pub data: Option<Data>,
    pub follow_up: Option<FollowUp>,
    pub rider: Rider,
    pub claim: Option<Claim>,
    /// How many things its parts wait for before they start: a GPU stream, a lease's grant.
    pub holds: u8,
    /// How many things it waits for: chunks, ordered frames, answers, copies, other operations.
    pub outstanding: usize,
    /// How many of those are copies, which outlast the connection.
    pub copies: usize,
    /// Where one of those, an ordered frame, waits to be sent.
    pub unsent: Option<(Class, u64)>,
    pub is_scheduled: bool,
    /// The copier's last route for it, which is not tried again.
    pub copied_by: Option<crate::session::route::Route>,
    /// Why it starts nothing more. It still succeeds if everything had started.
    pub stopped: Option<Error>,
    pub failure: Option<Error>,
    pub value: u64,
    /// How its value is counted if it succeeds.
    pub counts_as: Option<Direction>,
    pub parent: Option<OperationIndex>,
    /// Its share of the engine's limit on queued work.
    pub charge: usize,
    /// Kept only for the roles that are flushable.
    pub start: Start,
    /// Whether the time of its end is kept.
    pub is_timed: bool,
}

impl Operation {
    /// Whether it has blocks to put on a rail, and may do so.
    #[inline]
    pub fn may_send(&self) -> bool {
        self.stopped.is_none()
            && self.failure.is_none()
            && self.data.as_ref().is_some_and(Data::has_more)
    }

    #[inline]
    pub fn has_file(&self) -> bool {
        self.local.as_ref().is_some_and(|local| local.file.is_some())
            || self.data.as_ref().is_some_and(|data| data.remote.description.file.is_some())
    }

    #[inline]
    pub fn direction(&self) -> Option<Direction> {
        self.data.as_ref().map(|data| data.direction)
    }
}
