//! Plain values for the tests to start from.

use std::sync::Arc;
use std::time::Duration;

use ferrywire_transport::{
    Address, Block, Capabilities, Direction, Memory, Port, PortPair, Position, Setup,
};

use crate::budget::Budget;
use crate::error::{Error, ErrorKind};
use crate::memory::{Batch, Owner, RegionCore, RemoteCore, host_memory};
use crate::session::ids::{OperationIndex, RailIndex};
use crate::session::operations::{Data, Ended, Operations, Ticket};
use crate::session::ordered::Ordered;
use crate::session::rails::{Chunk, RailInfo, Rails};
use crate::session::timing::Timing;
use crate::session::transports::Choice;
use crate::wire::control::{self, Control, Description, RailId};

pub const PEER: &str = "peer:7";
pub const TICK: Duration = Duration::from_millis(100);
pub const TIMEOUT: Duration = Duration::from_secs(10);
pub const TIMING: Timing = Timing { timeout: TIMEOUT, peer_timeout: TIMEOUT };
pub const CHUNK: u64 = 256 << 10;
pub const WINDOW: u64 = 4 * CHUNK;
pub const REGION_LEN: u64 = 1 << 30;

pub fn socket(id: RailId) -> RailInfo {
    let can = Capabilities {
        stream: true,
        rma: false,
        atomics: false,
        inline: 0,
        chunk: CHUNK,
        window: WINDOW,
        copy_below: 0,
    };
    RailInfo {
        id,
        name: format!("socket {id}"),
        transport: "tcp",
        route: None,
        can,
        closes_slowly: false,
        is_encrypted: false,
        crosses_network: false,
        stream_follows_writes: false,
    }
}

/// An `rc` rail between the ports of this number at both ends.
pub fn queue_pair(id: RailId, port: usize) -> RailInfo {
    let route = PortPair {
        local_port: port,
        local: address(1),
        remote_port: port,
        remote: address(2),
        lane: 0,
    };
    let can = Capabilities { rma: true, ..socket(id).can };
    RailInfo {
        id,
        name: format!("queue pair {id}"),
        transport: "rc",
        route: Some(route),
        can,
        ..socket(id)
    }
}

pub fn address(host: u8) -> Address {
    Address { bytes: [host; 16], prefix: 0, class: "ib".into() }
}

pub fn tcp() -> Choice {
    Choice { name: "tcp", setup: Setup::Dialled, ..rc() }
}

/// With one port at each end.
pub fn rc() -> Choice {
    let ports = |host| vec![Port { name: "nic".into(), speed: 0, addresses: vec![address(host)] }];
    Choice {
        name: "rc",
        provider: 0,
        setup: Setup::Offered,
        lanes: 1,
        has_devices: true,
        shares_memory: false,
        confirms_device_reads: true,
        local_ports: ports(1),
        read_at: Duration::ZERO,
        remote_ports: ports(2),
    }
}

/// Rails that are up, at the indices and on the paths 0, 1 and so on.
pub fn rails_up(selected: &'static str, infos: impl IntoIterator<Item = RailInfo>) -> Rails {
    let mut rails = Rails::default();
    for info in infos {
        let index = rails.add(info, 0);
        rails.bring_up(index, index.0 as u16, PEER);
    }
    rails.select(selected, Some("tcp"));
    rails
}

/// It has no memory behind it, as a session never touches any.
pub fn local(id: u64, writable: bool) -> Arc<RegionCore> {
    let memory = Memory { writable, ..host_memory(std::ptr::null_mut(), REGION_LEN) };
    Arc::new(RegionCore::new(id, "here", memory, Owner::Caller))
}

pub fn description(id: u64) -> Description {
    Description {
        id,
        name: "there".into(),
        len: REGION_LEN,
        writable: true,
        misalignment: 0,
        key: None,
        distances: Vec::new(),
        ticket: None,
        gpu: None,
        ..Description::default()
    }
}

pub fn remote(description: Description) -> Arc<RemoteCore> {
    RemoteCore::new(0, description, None)
}

/// A write of one block, none of which has started.
pub fn data(remote: Arc<RemoteCore>, total: u64) -> Data {
    Data {
        direction: Direction::Write,
        addressed: remote.description.id,
        remote,
        bytes: Vec::new(),
        blocks: Batch::one(Block::new(0, 0, total)),
        total,
        next: Position::default(),
        left: total,
        replays: Vec::new(),
    }
}

pub fn chunk(operation: usize) -> Chunk {
    let operation = OperationIndex(operation);
    Chunk { operation, at: Position::default(), bytes: 8, cost: 8, frame_end: 0, started: None }
}

pub fn operations() -> Operations {
    Operations::new(&Budget::new(1 << 20), PEER)
}

pub fn error(kind: ErrorKind) -> Error {
    Error::new(kind, "as the test asked")
}

pub fn publish(ended: Ended<'_>) {
    ended.completion.end(ended.outcome, Duration::ZERO);
}

/// What the caller sees: `None` until an outcome is published.
pub fn outcome((_, completion): &Ticket) -> Option<Result<u64, ErrorKind>> {
    completion.outcome().map(|outcome| outcome.map_err(|error| error.kind()))
}

/// Takes the control messages that wait to be sent.
pub fn told(ordered: &mut Ordered) -> Vec<Control> {
    ordered.move_to(Some(RailIndex(0)));
    std::iter::from_fn(|| Some(control::decode(ordered.poll_send()?.body).unwrap())).collect()
}
