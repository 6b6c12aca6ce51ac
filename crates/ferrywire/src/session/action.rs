//! What a session asks of whoever drives it.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use ferrywire_transport::{Block, Direction, PortPair};

use super::additions::Addition;
use super::ids::RailIndex;
use crate::atomic::Atomic;
use crate::error::Error;
use crate::memory::{Batch, LeaseCore, RegionCore, RemoteCore};
use crate::wire::control::{Bypass, Description, LeaseName, OperationId, RailId, TurnClaim};

pub type Actions = VecDeque<Action>;

/// Where one has an answer, its line names the method that takes it.
pub enum Action {
    /// Ask the other end for a sign of life: `handle_probe_sent`.
    Probe(RailIndex),
    /// Send an acknowledgement of nothing.
    SendReceipt(RailIndex),
    SendGoodbye(RailIndex, Vec<u8>),
    /// Report what the link has completed, and then `handle_fence`.
    Fence {
        rail: RailIndex,
        blameless: bool,
    },
    DropRail(RailIndex, Disposal),
    /// Close a socket that was kept open.
    CloseParked(RailId),
    /// Let no stream read or write this local region again.
    Withdraw(u64),
    /// Drop the key of this remote region.
    ForgetKey(u64),
    /// Throw away the rest of any write that is landing.
    RefuseWrites,

    /// Look a name up: `handle_found`.
    Find {
        query: OperationId,
        name: String,
    },
    /// List the names after this one: `handle_listed`.
    List {
        query: OperationId,
        after: String,
    },
    /// Make a region reachable: `handle_described`.
    Describe(Arc<RegionCore>),
    /// Register a local region on these ports too: `handle_extended`.
    Extend(Arc<RegionCore>, Vec<usize>),
    /// Register it on every port, and give its new key: `handle_widened`.
    Widen(Arc<RegionCore>),
    /// Map the peer's region if it has a ticket: `handle_mapped`.
    Map(Description),
    /// Let go of a mapping: `handle_unmapped`.
    Unmap(Arc<RemoteCore>),
    /// Make and describe a buffer for a GPU's region or a file: `handle_buffer_made`.
    MakeBuffer {
        query: OperationId,
        beside: Arc<RegionCore>,
        len: u64,
    },
    /// End the peer's mapping of such a buffer.
    TakeBufferBack(u64),
    /// Write or read a file for the peer: `handle_file_served`.
    ServeFile(FileRequest),

    /// Find an open lease, and make its views: `handle_claimed`.
    Claim(ClaimRequest),
    /// The same, and then wait for a turn on the tensors: `handle_turn`.
    ClaimTurn(TurnClaim),
    /// Wake whoever waits for it.
    LeaseEnded(Arc<LeaseCore>),

    /// Copy through the peer's mapping or its buffers: `handle_mapped_copy_ended`.
    StartCopy(MappedTransfer),
    StopCopy(OperationId, Error),
    /// Apply a signal through the peer's mapping: `handle_signalled`.
    Signal {
        operation: OperationId,
        remote: Arc<RemoteCore>,
        offset: u64,
        atomic: Atomic,
    },
    /// Post a NIC's atomic: `handle_addition_offered`.
    FetchAdd(RailIndex, Addition),
    /// Take from the link what the word of its oldest addition held: `handle_fetched`.
    TakeFetched(RailIndex, OperationId),
    /// Copy a message to its receive's `destination`: `handle_landed`.
    Deliver(OperationId, Vec<u8>),

    /// Make another socket: `handle_rail_added` or `handle_rail_declined`. If it is urgent, the
    /// other host has only so long to take it.
    Dial {
        rail: RailId,
        to: SocketAddr,
        reach_within: Option<Duration>,
    },
    /// Make half a link: `handle_offered`.
    Offer(Linking),
    /// Answer the peer's offer: `handle_answered`.
    Answer(Linking, Vec<u8>),
    /// Complete the half link with the peer's answer: `handle_rail_added` or `handle_rail_declined`.
    Complete(Linking, Vec<u8>),
    /// Give a link what the peer's end says of itself, now that it is complete.
    Confirm(RailIndex, Vec<u8>),
    /// Read a transport's ports: `handle_ports`.
    ReadPorts(usize),

    Established(&'static str),
    Ended(Error),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Disposal {
    /// What the link has taken may still arrive.
    Close,
    Discard,
    /// As `Discard`, but only on `CloseParked`. The peer might take an earlier close for an exit.
    Park,
}

/// The blocks lie within the buffer and the file, which the peer may use so.
pub struct FileRequest {
    pub query: OperationId,
    pub direction: Direction,
    pub buffer: Arc<RegionCore>,
    pub file: Arc<RegionCore>,
    pub blocks: Vec<Block>,
}

pub struct ClaimRequest {
    pub claim: u64,
    pub lease: LeaseName,
    /// `None` if one of them has been closed.
    pub regions: Option<Vec<Arc<RegionCore>>>,
    pub bypass: Bypass,
}

/// A rail in the making, between two ports.
#[derive(Clone)]
pub struct Linking {
    pub rail: RailId,
    /// Which of the common transports.
    pub transport: usize,
    pub route: PortPair,
    /// A caller is waiting for the connection's first rail.
    pub is_first: bool,
}

/// Its blocks lie within both regions, and the destination is writable.
pub struct MappedTransfer {
    pub operation: OperationId,
    /// `Mapped`, `Packed` or `File`.
    pub route: super::route::Route,
    pub direction: Direction,
    pub local: Arc<RegionCore>,
    pub remote: Arc<RemoteCore>,
    /// How requests to the owner name that region.
    pub addressed: u64,
    pub blocks: Batch,
    pub total: u64,
}
