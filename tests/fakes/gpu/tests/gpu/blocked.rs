//! A copy that waits for its GPU holds up nothing else.

use std::thread;
use std::time::{Duration, Instant};

use ferrywire::{Access, Block, Engine, Peer, RawMemory, Region, Settings};
use ferrywire_test_gpu::{Driver, Hold};
use ferrywire_test_support::process::{PATIENCE, eventually};
use ferrywire_transport::Direction;
use ferrywire_verify::Pattern;

use crate::first_gpu;

const BLOCKED_FOR: Duration = Duration::from_secs(5);
/// Without heartbeats a peer is lost long before the copy ends.
const TIMEOUT: Duration = Duration::from_millis(2500);
/// More than a link's window, so that some of the transfer waits behind the copy.
const LEN: u64 = 10 << 20;

on_stand_ins!(
    other_peers_and_heartbeats_go_on_while_a_copy_is_blocked,
    answers_keep_their_order_behind_a_blocked_copy,
    writes_that_wait_for_the_gpu_are_dropped_with_their_peer
);

#[derive(Clone, Copy, Debug)]
struct Case {
    transport: &'static str,
    direction: Direction,
    /// Whether the engine whose GPU blocks starts the transfer.
    initiates: bool,
    /// Whether that engine maps the other end's memory.
    maps: bool,
}

fn other_peers_and_heartbeats_go_on_while_a_copy_is_blocked(driver: Driver) {
    let ends = [
        ("tcp", false, false),
        ("tcp", true, false),
        ("shm", false, false),
        ("shm", true, false),
        ("shm", true, true),
    ];
    thread::scope(|scope| {
        for (transport, initiates, maps) in ends {
            for direction in [Direction::Write, Direction::Read] {
                let case = Case { transport, direction, initiates, maps };
                let thread = thread::Builder::new().name(format!("{case:?}"));
                thread.spawn_scoped(scope, move || block(driver, case)).unwrap();
            }
        }
    });
}

fn block(driver: Driver, case: Case) {
    // With one worker, a worker that waited for the GPU would stop everything.
    let settings = Settings::new().transports(case.transport).timeout(TIMEOUT).set("workers", "1");
    let [busy, partner, bystander] = [(); 3].map(|()| Engine::new(settings.clone()).unwrap());
    let on_gpu = gpu_region(&busy, "large", LEN);
    let on_host = match case.maps {
        true => partner.allocate("large", LEN, Access::ReadWrite).unwrap(),
        false => host_region(&partner, "large", LEN),
    };
    let words = [
        host_region(&busy, "host word", 8),
        gpu_region(&busy, "gpu word", 8),
        host_region(&bystander, "word", 8),
    ];
    let (local, far) = if case.initiates { (&on_gpu, &on_host) } else { (&on_host, &on_gpu) };
    let (source, sink) =
        if case.direction == Direction::Write { (local, far) } else { (far, local) };
    let bytes = Pattern::new(1).bytes(0, LEN);
    source.write_at(0, &bytes).unwrap();

    let slow = connect(&partner, &busy);
    let quick = connect(&bystander, &busy);
    let idle = connect(&bystander, &busy);
    let writers = [&quick[0], &quick[0], &quick[1]];
    let targets = [0, 1, 2].map(|index| writers[index].region(words[index].name()).unwrap());
    let initiator = &slow[usize::from(case.initiates)];
    let remote = initiator.region("large").unwrap();
    assert!(!case.initiates || remote.is_mapped() == case.maps);

    let hold = Hold::new(driver, on_gpu.as_ptr());
    let blocks = [Block::new(0, 0, LEN)];
    let transfer = match case.direction {
        Direction::Write => initiator.write(local, &remote, &blocks).unwrap(),
        Direction::Read => initiator.read(local, &remote, &blocks).unwrap(),
    };
    eventually("the copy is blocked", || hold.has_blocked());
    let since = Instant::now();
    for round in 1u64.. {
        let is_last = since.elapsed() >= BLOCKED_FOR;
        for ((writer, target), word) in writers.iter().zip(&targets).zip(&words) {
            writer.put(&round.to_ne_bytes(), target, 0).unwrap().wait_timeout(PATIENCE).unwrap();
            assert_eq!(word.load(0).unwrap(), round);
        }
        assert!(transfer.outcome().is_none(), "{transfer:?}");
        if is_last {
            break;
        }
        // This only leaves the cores to other tests.
        thread::sleep(Duration::from_millis(20));
    }

    drop(hold);
    assert_eq!(transfer.wait_timeout(PATIENCE).unwrap(), LEN);
    let mut landed = vec![0; LEN as usize];
    sink.read_at(0, &mut landed).unwrap();
    assert!(landed == bytes, "the bytes differ");
    for peer in [slow, quick, idle].as_flattened() {
        assert!(!peer.is_closed(), "{:?}", peer.error());
        assert_eq!(peer.stats().transport, case.transport);
    }
}

fn writes_that_wait_for_the_gpu_are_dropped_with_their_peer(driver: Driver) {
    const PAGE: u64 = 64 << 10;
    let [owner, writer] = [(); 2].map(|()| Engine::new(Settings::new().transports("tcp")).unwrap());
    let target = gpu_region(&owner, "target", 2 * PAGE);
    let source = writer.register("source", vec![7; PAGE as usize], Access::Local).unwrap();
    let [peer, back] = connect(&writer, &owner);
    let remote = peer.region("target").unwrap();

    let hold = Hold::new(driver, target.as_ptr());
    peer.write(&source, &remote, &[Block::new(0, 0, PAGE)]).unwrap();
    eventually("the first copy is blocked", || hold.has_blocked());
    peer.write(&source, &remote, &[Block::new(0, PAGE, PAGE)]).unwrap();
    eventually("the second is taken in", || back.stats().counters.bytes_served == 2 * PAGE);
    back.disconnect();
    drop(hold);
    back.close().unwrap();
    let mut second = vec![1; PAGE as usize];
    target.read_at(PAGE, &mut second).unwrap();
    assert!(second.iter().all(|&byte| byte == 0), "it landed after the connection had ended");
}

fn answers_keep_their_order_behind_a_blocked_copy(driver: Driver) {
    const PAGE: [Block; 1] = [Block::new(0, 0, 8192)];
    let [owner, writer] = [(); 2].map(|()| Engine::new(Settings::new().transports("tcp")).unwrap());
    let on_gpu = gpu_region(&owner, "gpu", 8192);
    let _on_host = host_region(&owner, "host", 8192);
    let source = writer.register("source", vec![7; 8192], Access::Local).unwrap();
    let sinks = ["first", "second"].map(|name| host_region(&writer, name, 8192));
    let [peer, back] = connect(&writer, &owner);
    let [gpu, host] = ["gpu", "host"].map(|name| peer.region(name).unwrap());

    let hold = Hold::new(driver, on_gpu.as_ptr());
    let transfers = [
        peer.write(&source, &gpu, &PAGE),
        peer.write(&source, &host, &PAGE),
        peer.read(&sinks[0], &gpu, &PAGE),
        peer.read(&sinks[1], &host, &PAGE),
    ]
    .map(Result::unwrap);
    eventually("the wire has run ahead of the copy", || {
        back.stats().counters.bytes_served == 3 * 8192
    });
    // An answer to the second would be taken for the first's.
    assert!(transfers[0].wait_timeout(Duration::from_millis(100)).is_err());
    drop(hold);
    assert_eq!(transfers.map(|transfer| transfer.wait_timeout(PATIENCE).unwrap()), [8192; 4]);
    assert_eq!(sinks.map(|sink| sink.load(8184).unwrap()), [u64::from_ne_bytes([7; 8]); 2]);
}

/// The dialler's end, and the listener's.
fn connect(dialler: &Engine, listener: &Engine) -> [Peer; 2] {
    let dialled = dialler.connect(listener.address()).unwrap();
    let accepted = || listener.peers().into_iter().find(|peer| peer.id() == dialled.id());
    eventually("the listener has the peer", || accepted().is_some());
    [dialled.clone(), accepted().unwrap()]
}

fn host_region(engine: &Engine, name: &str, len: u64) -> Region {
    engine.register(name, vec![0; len as usize], Access::ReadWrite).unwrap()
}

fn gpu_region(engine: &Engine, name: &str, len: u64) -> Region {
    let buffer = first_gpu().allocate(len).unwrap();
    // The stand-in hands out freed memory as it was left.
    buffer.write(0, &vec![0; len as usize]).unwrap();
    let memory = RawMemory::new(buffer.address(), len).owner(Box::new(buffer));
    // SAFETY: the region owns the buffer.
    unsafe { engine.register_raw(name, memory, Access::ReadWrite) }.unwrap()
}
