//! Which submissions wake a worker, and what a caller can do without one.

use std::sync::Arc;

use super::PATIENCE;
use crate::poll::poll_until;
use crate::runtime::Connection;
use crate::{Access, Block, Engine, Peer, Region, RemoteRegion, Settings, Transfer};

/// More than a ring or a socket holds.
const LARGE: u64 = 32 << 20;

struct Pair {
    peer: Peer,
    source: Region,
    target: Region,
    remote: RemoteRegion,
    near: Arc<Connection>,
    far: Arc<Connection>,
    engines: [Engine; 2],
}

impl Pair {
    fn new(transport: &str) -> Self {
        let open = || Engine::new(Settings::new().transports(transport).timeout(PATIENCE)).unwrap();
        let engines = [open(), open()];
        let bytes = (0..LARGE).map(|at| (at % 251) as u8 + 1).collect::<Vec<_>>();
        let source = engines[0].register("source", bytes, Access::ReadWrite).unwrap();
        let zeroes = vec![0; LARGE as usize];
        let target = engines[1].register("target", zeroes, Access::ReadWrite).unwrap();
        let peer = engines[0].connect(engines[1].address()).unwrap();
        let remote = peer.region("target").unwrap();
        let [near, far] = [0, 1].map(|end| engines[end].node.peers()[0].clone());
        Self { peer, source, target, remote, near, far, engines }
    }

    fn write(&self, len: u64) -> Transfer {
        self.peer.write(&self.source, &self.remote, &[Block::new(0, 0, len)]).unwrap()
    }

    fn check(&self, write: &Transfer, len: u64) {
        assert_eq!(write.outcome().unwrap().unwrap(), len);
        let [sent, landed] = [&self.source, &self.target].map(|region| {
            let mut bytes = vec![0; len as usize];
            region.read_at(0, &mut bytes).unwrap();
            bytes
        });
        assert!(sent == landed);
    }

    /// Writes from a cold connection while the owner cannot answer, and then leaves the write to
    /// the workers. In between, the connection must come to need a worker, or to need none.
    fn write_from_cold(&self, len: u64, needs_worker: bool) {
        take_from_the_workers(&self.far);
        assert!(poll_until(PATIENCE, || !self.near.is_hot()));
        let write = self.write(len);
        assert!(poll_until(PATIENCE, || self.near.may_stay_cold() != needs_worker));
        self.far.move_to(0);
        assert!(poll_until(PATIENCE, || write.outcome().is_some()));
        self.check(&write, len);
    }
}

/// Makes it hot, and tells no worker.
fn take_from_the_workers(connection: &Connection) {
    assert!(poll_until(PATIENCE, || connection.handover.heat()));
}

#[test]
fn a_small_write_through_a_ring_needs_no_worker_before_its_answer() {
    Pair::new("shm").write_from_cold(4096, false);
}

#[test]
fn a_ring_that_owes_an_acknowledgement_needs_a_worker() {
    let pair = Pair::new("shm");
    pair.write_from_cold(8, false);
    take_from_the_workers(&pair.far);
    let mut slots = pair.far.slots.indices().map(|index| pair.far.slots.get(index).lock());
    let mut ring =
        slots.find(|rail| rail.as_ref().is_some_and(|it| it.link.has_doorbell())).unwrap();
    let ring = ring.as_mut().unwrap();
    assert!(ring.keeps_its_wake_up(true));
    ring.outbox.acknowledge();
    assert!(!ring.keeps_its_wake_up(true));
}

#[test]
fn a_socket_or_a_full_ring_needs_a_worker() {
    Pair::new("tcp").write_from_cold(8, true);
    Pair::new("shm").write_from_cold(2 << 20, true);
}

#[test]
fn callers_move_bulk_only_for_workers_that_have_no_core() {
    for transport in ["shm", "tcp"] {
        let pair = Pair::new(transport);
        [&pair.near, &pair.far].into_iter().for_each(|end| take_from_the_workers(end));
        let write = pair.write(LARGE);
        let (owner, served) = (&pair.engines[1], || pair.far.counters().bytes_served);
        assert!(poll_until(PATIENCE, || !owner.node.crowding.wants_help(owner.node.clock.now())));
        owner.help();
        assert_eq!(served(), 0);

        for engine in &pair.engines {
            engine.node.crowding.report(engine.node.clock.now() + PATIENCE);
        }
        assert!(poll_until(PATIENCE, || {
            pair.engines.iter().for_each(Engine::help);
            write.outcome().is_some()
        }));
        pair.check(&write, LARGE);
        [&pair.near, &pair.far].into_iter().for_each(|end| end.move_to(0));
    }
}
