//! Mapped and staged copies, one step at a time.

use std::time::Duration;

use ferrywire::{Access, Block, ErrorKind, Region, RemoteRegion, Then, Transfer, simulation};
use ferrywire_sim::{Backing, Condition, Layout, PathId, World};
use ferrywire_verify::Pattern;

use crate::rails::rail_bytes;

const SECOND: Duration = Duration::from_secs(1);
const STEP: u64 = 256 << 10;
const LEN: u64 = 4 * STEP;
const NOTE: &[u8] = b"done";

/// Host 0 writes to host 1. Neither runs a task until it is told to.
struct Stalled {
    world: World,
    source: Region,
    target: Region,
    remote: RemoteRegion,
}

impl Stalled {
    fn new(transports: &'static str, source: Backing, target: Backing) -> Self {
        let rails = usize::from(transports != "tcp");
        let mut world = World::new(0, Layout::rails(transports, rails)).unwrap();
        let [here, there] = &world.engines;
        let bytes = Pattern::new(1).bytes(0, LEN);
        let source = source.region(here, "source", bytes, Access::ReadOnly).unwrap();
        let target = target.region(there, "target", vec![0; LEN as usize], Access::ReadWrite);
        let remote = world.region(0, "target").unwrap();
        world.run_for(SECOND);
        world.stalled = [true; 2];
        Self { world, source, target: target.unwrap(), remote }
    }

    fn write(&self, len: u64) -> Transfer {
        let blocks = [Block::new(0, 0, len)];
        let then = Then::notify(NOTE);
        self.world.peers[0].write_then(&self.source, &self.remote, &blocks, then).unwrap()
    }

    /// How many bytes have landed, in whole words from the start. The rest must be untouched.
    fn landed(&self) -> u64 {
        let mut bytes = vec![0; LEN as usize];
        self.target.read_at(0, &mut bytes).unwrap();
        let len = bytes.iter().rposition(|&byte| byte != 0).map_or(0, |last| last / 8 * 8 + 8);
        assert!(Pattern::new(1).matches(0, &bytes[..len]));
        len as u64
    }

    fn finish(&mut self, transfer: &Transfer) -> Result<u64, ErrorKind> {
        self.world.stalled = [false; 2];
        let outcome = self.world.wait(transfer).map_err(|error| error.kind());
        self.world.run_for(SECOND);
        let was_notified = self.world.engines[1].try_notification().unwrap().is_some();
        assert_eq!(was_notified, outcome.is_ok());
        outcome
    }
}

#[test]
fn the_caller_makes_a_short_mapped_copy_and_a_long_one_goes_in_steps() {
    let mut it = Stalled::new("shm", Backing::Heap, Backing::Allocated);
    let short = it.write(STEP);
    assert_eq!(it.landed(), STEP);
    assert_eq!(it.finish(&short), Ok(STEP));

    let long = it.write(LEN);
    for steps in 1..=4 {
        assert!(simulation::copy_step(&it.world.peers[0]));
        assert_eq!(it.landed(), steps * STEP);
    }
    assert_eq!(it.finish(&long), Ok(LEN));
    assert_eq!(rail_bytes(&it.world, "shm"), [2 * NOTE.len() as u64]);
}

#[test]
fn nothing_more_of_a_mapped_copy_lands_once_it_is_stopped() {
    type Stop = fn(&Stalled, &Transfer);
    let stops: [(Stop, ErrorKind); 5] = [
        (|_, transfer| transfer.cancel(), ErrorKind::Cancelled),
        (|it, _| it.source.close().unwrap(), ErrorKind::Closed),
        (|it, _| it.target.close().unwrap(), ErrorKind::Closed),
        (|it, _| it.world.peers[0].close().unwrap(), ErrorKind::Closed),
        (|it, _| it.world.peers[1].close().unwrap(), ErrorKind::PeerLost),
    ];
    for (stop, why) in stops {
        // A file's copy is one task of the copier, so none of it comes first.
        for (source, steps) in [(Backing::Heap, 0), (Backing::Heap, 3), (Backing::File, 0)] {
            let mut it = Stalled::new("shm", source, Backing::Allocated);
            let transfer = it.write(LEN);
            (0..steps).for_each(|_| assert!(simulation::copy_step(&it.world.peers[0])));
            stop(&it, &transfer);
            assert_eq!(it.finish(&transfer), Err(why), "{source:?}");
            assert_eq!(it.landed(), steps * STEP, "{why:?}, {source:?}");
        }
    }
}

#[test]
fn the_rails_finish_a_copy_whose_mapping_went_with_its_link() {
    let mut it = Stalled::new("shm,tcp", Backing::Heap, Backing::Allocated);
    let transfer = it.write(LEN);
    assert!(simulation::copy_step(&it.world.peers[0]));
    it.world.set(PathId::Ports(0, 0), Condition::Down);
    it.world.run_for(SECOND);
    assert!(!it.remote.is_mapped());
    assert_eq!(it.finish(&transfer), Ok(LEN));
    assert_eq!(it.landed(), LEN);
    assert_eq!(rail_bytes(&it.world, "tcp"), [LEN + NOTE.len() as u64]);
}

#[test]
fn a_file_waits_for_the_copier_for_longer_than_the_timeout_and_loses_nothing() {
    for (transports, source, target) in [
        ("tcp", Backing::File, Backing::Heap),
        ("tcp", Backing::Heap, Backing::File),
        ("uc", Backing::File, Backing::Heap),
        ("uc", Backing::Heap, Backing::File),
        ("shm", Backing::Heap, Backing::File),
        ("shm", Backing::File, Backing::Allocated),
    ] {
        let case = format!("{transports}, {source:?} to {target:?}");
        let mut it = Stalled::new(transports, source, target);
        let transfer = it.write(LEN);
        it.world.run_for(60 * SECOND);
        assert!(transfer.outcome().is_none(), "{case}: {transfer:?}");
        assert_eq!(it.landed(), 0, "{case}");
        assert_eq!(it.finish(&transfer), Ok(LEN), "{case}");
        assert_eq!(it.landed(), LEN, "{case}");
        assert_eq!(it.world.peers[0].stats().counters.failovers, 0, "{case}");
    }
}

#[test]
fn submitting_alone_takes_in_the_answers() {
    let mut it = Stalled::new("tcp", Backing::Heap, Backing::Heap);
    // No worker and no waiter gets a turn.
    it.world.frozen[0] = true;
    let mut transfers = Vec::new();
    for _ in 0..2100 {
        transfers.push(it.world.peers[0].put(b"x", &it.remote, 0).unwrap());
        it.world.run_for(Duration::from_micros(20));
    }
    assert!(transfers[..500].iter().all(|transfer| matches!(transfer.outcome(), Some(Ok(1)))));
}
