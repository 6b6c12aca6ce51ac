//! Words whose atomics a NIC applies. The network checks that only one NIC ever does.

use std::time::Duration;

use ferrywire::{
    Access, Atomic, AtomicOp, Block, Engine, ErrorKind, RawMemory, Region, RemoteRegion, Result,
    Then, Transfer,
};
use ferrywire_sim::{Condition, Layout, PathId, World};

const SECOND: Duration = Duration::from_secs(1);
const ONE: Atomic = Atomic::u64(AtomicOp::Add(1));
/// The rail to the NIC that applies atomics.
const ITS_RAIL: PathId = PathId::Ports(0, 0);

fn register(engine: &Engine, access: Access) -> Result<Region> {
    let mut words = vec![0u64; 2];
    let memory = RawMemory::new(words.as_mut_ptr().cast(), 16).owner(Box::new(words));
    // SAFETY: the region owns the memory.
    unsafe { engine.register_raw("words", memory.nic_atomics(), access) }
}

/// Host 0 adds to host 1's words, and has two rails.
struct Bench {
    world: World,
    words: Region,
    remote: RemoteRegion,
}

impl Bench {
    fn new(transports: &'static str) -> Self {
        let mut layout = Layout::rails(transports, 2);
        layout.limits.queue_depth = 8;
        let mut world = World::new(0, layout).unwrap();
        let words = register(&world.engines[1], Access::ReadWrite).unwrap();
        let remote = world.region(0, "words").unwrap();
        world.run_for(5 * SECOND);
        Self { world, words, remote }
    }

    fn add(&self) -> Transfer {
        self.world.peers[0].atomic(&self.remote, 8, ONE).unwrap()
    }

    fn sum(&self) -> u64 {
        self.words.load(8).unwrap()
    }

    fn lose_its_rail(&mut self) {
        self.world.set(ITS_RAIL, Condition::Down);
        self.world.run_for(SECOND);
    }
}

#[test]
fn additions_yield_every_old_value_once_and_need_no_cpu_of_the_owner() {
    let mut bench = Bench::new("rc");
    bench.world.frozen[1] = true;
    let started = bench.world.now();
    let all: Vec<_> = (0..100).map(|_| bench.add()).collect();
    let olds: Vec<_> = all.iter().map(|it| bench.world.wait(it).unwrap()).collect();
    assert_eq!(olds, (0..100).collect::<Vec<_>>());
    assert!(bench.world.now() - started < Duration::from_millis(1), "they waited for a timer");
    let load = bench.world.peers[0].atomic(&bench.remote, 8, Atomic::u64(AtomicOp::Load)).unwrap();
    assert_eq!((bench.world.wait(&load).unwrap(), bench.sum()), (100, 100));
}

#[test]
fn a_signal_follows_its_data_over_every_rail() {
    for len in [0, 8, 4 << 20] {
        let mut bench = Bench::new("rc");
        let [source, target] = [(0, 7), (1, 0)].map(|(host, byte)| {
            bench.world.engines[host].register("data", vec![byte; len], Access::ReadWrite).unwrap()
        });
        let remote = bench.world.region(0, "data").unwrap();
        let (then, blocks) = (Then::signal(&bench.remote, 8, ONE), [Block::new(0, 0, len as u64)]);
        let write = bench.world.peers[0].write_then(&source, &remote, &blocks, then).unwrap();
        assert!(bench.world.run_until(SECOND, |_| bench.words.load(8).unwrap() == 1));
        let mut landed = vec![0; len];
        target.read_at(0, &mut landed).unwrap();
        assert!(landed == vec![7; len]);
        assert_eq!(bench.world.wait(&write).unwrap(), len as u64);

        let put = bench.world.peers[0].put_then(&landed[..len.min(8)], &remote, 0, then).unwrap();
        bench.world.wait(&put).unwrap();
        assert_eq!(bench.sum(), 2);
    }
}

#[test]
fn an_addition_whose_answer_is_lost_fails_and_is_not_replayed() {
    let mut bench = Bench::new("rc");
    bench.world.set(ITS_RAIL, Condition::Mute(1));
    let addition = bench.add();
    assert!(bench.world.run_until(SECOND, |_| bench.words.load(8).unwrap() == 1));
    bench.world.set(ITS_RAIL, Condition::Down);
    bench.world.set(ITS_RAIL, Condition::Up);
    let error = bench.world.wait(&addition).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::System);
    assert!(error.to_string().contains("may or may not"), "{error}");
    bench.world.run_for(5 * SECOND);
    assert_eq!(bench.world.wait(&bench.add()).unwrap(), 1);
}

#[test]
fn an_addition_waits_for_its_nic_until_the_timeout_and_holds_nothing_up() {
    let mut bench = Bench::new("rc");
    bench.lose_its_rail();
    let (started, addition, cancelled) = (bench.world.now(), bench.add(), bench.add());
    cancelled.cancel();
    assert_eq!(bench.world.wait(&cancelled).unwrap_err().kind(), ErrorKind::Cancelled);
    let put = bench.world.peers[0].put(&[1], &bench.remote, 0).unwrap();
    bench.world.wait(&put).unwrap();
    assert!(bench.world.now() - started < SECOND);
    let error = bench.world.wait(&addition).unwrap_err();
    assert!(error.to_string().contains("nothing was added"), "{error}");
    assert!((9 * SECOND..11 * SECOND).contains(&(bench.world.now() - started)));

    let addition = bench.add();
    bench.world.set(ITS_RAIL, Condition::Up);
    assert_eq!((bench.world.wait(&addition).unwrap(), bench.sum()), (0, 1));
}

#[test]
fn closing_the_connection_ends_posted_and_waiting_additions() {
    let mut bench = Bench::new("rc");
    let all: Vec<_> = (0..20).map(|_| bench.add()).collect();
    bench.world.peers[0].disconnect();
    for addition in all {
        assert_eq!(bench.world.wait(&addition).unwrap_err().kind(), ErrorKind::Closed);
    }
}

#[test]
fn no_cpu_changes_such_a_word() {
    let bench = Bench::new("rc");
    let peer = &bench.world.peers[0];
    for atomic in [Atomic::u32(AtomicOp::Add(1)), Atomic::u64(AtomicOp::Swap(1))] {
        let error = peer.atomic(&bench.remote, 8, atomic).unwrap_err();
        assert!(error.to_string().contains("only 64-bit additions"), "{error}");
        let signal = peer.put_then(&[], &bench.remote, 0, Then::signal(&bench.remote, 8, atomic));
        assert_eq!(signal.unwrap_err().kind(), ErrorKind::Unsupported);
    }
    assert_eq!(bench.words.atomic(8, ONE).unwrap_err().kind(), ErrorKind::Unsupported);

    let over_tcp = Bench::new("tcp,rc");
    let error = over_tcp.world.peers[0].atomic(&over_tcp.remote, 8, ONE).unwrap_err();
    assert!(error.to_string().contains("transport does not use that NIC"), "{error}");
}

#[test]
fn registering_needs_a_nic_with_atomics_and_memory_that_peers_write_but_do_not_map() {
    let world = World::new(0, Layout::rails("uc", 1)).unwrap();
    let error = register(&world.engines[0], Access::ReadWrite).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);

    let world = World::new(0, Layout::rails("rc", 1)).unwrap();
    let engine = &world.engines[0];
    assert_eq!(register(engine, Access::ReadOnly).unwrap_err().kind(), ErrorKind::Invalid);
    let mapped = engine.allocate("mapped", 4096, Access::ReadWrite).unwrap();
    let inside = RawMemory::new(mapped.as_ptr(), 8).nic_atomics();
    // SAFETY: the allocation outlives the call, which fails.
    let error = unsafe { engine.register_raw("inside", inside, Access::ReadWrite) }.unwrap_err();
    assert!(error.to_string().contains("which they map"), "{error}");
}
