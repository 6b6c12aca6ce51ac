//! Queues have limits, and ending one transfer costs the same however many others wait.
//!
//! Nothing here is timed. The counts are such that a quadratic cost would not finish.

use std::time::Duration;

use ferrywire::{Access, ErrorKind, MAX_NOTIFICATION, Peer, RemoteRegion, Result, Then, Transfer};
use ferrywire_conformance::{
    Actor, Pair, Side, Stage, finish, kind_of, next_notification, remote, stage, whole,
};
use ferrywire_test_support::process::{PATIENCE, eventually};
use ferrywire_test_support::role;

use crate::{PATHS, bed, side};

const MANY: usize = 300_000;

/// A connection to a frozen owner, on which nothing ends by itself.
fn stuck(stage: Stage) -> (Actor, Side, Peer, RemoteRegion) {
    let bed = bed(stage, PATHS[2]);
    let patient = [("timeout", "600")];
    let mut owner = bed.actor(&patient);
    owner.blank("kv", 8);
    let side = bed.first(&patient);
    let peer = bed.connect(&side, &owner.address);
    let target = peer.region("kv").unwrap();
    owner.process.stop();
    (owner, side, peer, target)
}

/// Submits until that is refused, and gives what was taken.
fn fill(most: usize, submit: impl Fn() -> Result<Transfer>, words: &str) -> Vec<Transfer> {
    let mut taken = Vec::new();
    loop {
        match submit() {
            Ok(transfer) => taken.push(transfer),
            Err(error) => {
                assert_eq!(error.kind(), ErrorKind::QueueFull, "{error}");
                assert!(error.to_string().contains(words), "{error}");
                return taken;
            }
        }
        assert!(taken.len() <= most, "nothing is refused");
    }
}

#[test]
fn a_million_small_transfers_queue_and_a_full_queue_spares_other_peers() {
    let stage = stage!(a_million_small_transfers_queue_and_a_full_queue_spares_other_peers);
    let (_owner, side, peer, target) = stuck(stage);
    let source = side.blank(8);
    for _ in 0..1_000_000 {
        peer.write_then(&source, &target, &whole(8), Then::notify(b"request 7")).unwrap();
    }
    let large = vec![7; MAX_NOTIFICATION];
    let taken = fill(1024, || peer.notify(&large), "1024 MiB");
    assert_eq!(kind_of(peer.send_bytes(1, &large)), ErrorKind::QueueFull);

    let other = side.engine.connect(side.engine.address()).unwrap();
    finish(other.notify(b"still served"));
    taken.iter().rev().take(2).for_each(Transfer::cancel);
    peer.notify(&large).unwrap();
}

// In a child, since the cap is on the whole process.
role!(CAPPED, |_| {
    let (sender, reader) = (side(&[]), side(&[]));
    let large = vec![7; MAX_NOTIFICATION];
    let peer = sender.engine.connect(reader.engine.address()).unwrap();
    (0..15).for_each(|_| assert_eq!(finish(peer.notify(&large)), 0));
    let source = sender.blank(64 << 20);
    let target = remote(&peer, &reader.blank(64 << 20));
    let blocks: Vec<_> = (0..8 << 20).map(|at| ferrywire::Block::new(0, at, 1)).collect();

    let statm = std::fs::read_to_string("/proc/self/statm").unwrap();
    let pages: u64 = statm.split(' ').next().unwrap().parse().unwrap();
    let cap = pages * 4096 + (150 << 20);
    // SAFETY: the call reads one valid `rlimit`.
    unsafe { libc::setrlimit(libc::RLIMIT_AS, &libc::rlimit { rlim_cur: cap, rlim_max: cap }) };

    let refusal = peer.write(&source, &target, &blocks).unwrap_err();
    assert_eq!(refusal.raw_os_error(), Some(libc::ENOMEM), "{refusal}");
    let taken = fill(150, || peer.notify(&large), "too little memory");
    taken.iter().for_each(Transfer::cancel);
    let _blocks_the_lane = peer.notify(&large).unwrap();
    fill(1 << 20, || peer.notify(b"small"), "too little memory");
});

#[test]
fn under_a_memory_cap_submitting_fails_and_the_process_lives() {
    CAPPED.spawn().finish();
}

#[test]
fn unread_notifications_of_departed_peers_have_one_limit() {
    let (sender, reader) = (side(&[]), side(&[]));
    let large = vec![7; MAX_NOTIFICATION];
    let mut delivered = 0;
    let (peer, refusal) = loop {
        let peer = sender.engine.connect(reader.engine.address()).unwrap();
        let send = |_| peer.notify(&large)?.wait_timeout(PATIENCE).map(|_| delivered += 1);
        if let Err(refusal) = (0..15).try_for_each(send) {
            break (peer, refusal);
        }
        peer.close().unwrap();
        assert!(delivered < 256, "nothing is refused");
    };
    assert_eq!((delivered, refusal.kind()), (255, ErrorKind::QueueFull), "{refusal}");
    assert!(refusal.to_string().contains("256 MiB unread"), "{refusal}");

    (0..delivered).for_each(|_| assert_eq!(next_notification(&reader).data().len(), large.len()));
    assert!(reader.engine.try_notification().unwrap().is_none());
    finish(peer.notify(&large));
}

#[test]
fn unmatched_messages_have_one_limit_and_none_is_skipped() {
    let (sender, receiver) = (side(&[]), side(&[]));
    let message = [7; 16 << 10];
    let mut peers = Vec::new();
    let loss = loop {
        let peer = sender.engine.connect(receiver.engine.address()).unwrap();
        let send = |_| peer.send_bytes(1, &message)?.wait_timeout(PATIENCE).map(drop);
        if let Err(loss) = (0..448).try_for_each(send) {
            break loss;
        }
        peers.push(peer);
        assert!(peers.len() * 448 * message.len() < 256 << 20, "nothing is refused");
    };
    assert_eq!(loss.kind(), ErrorKind::PeerLost);
    assert!(loss.to_string().contains("unmatched"), "{loss}");
    peers.iter().for_each(|peer| peer.close().unwrap());
    eventually("the peers have gone", || receiver.engine.peers().is_empty());
    finish(sender.engine.connect(receiver.engine.address()).unwrap().send_bytes(1, &message));
}

#[test]
fn waiting_operations_are_cancelled_newest_first() {
    let stage = stage!(waiting_operations_are_cancelled_newest_first);
    let (_owner, side, peer, _) = stuck(stage);
    let region = side.blank(8);
    // These fill the window, so that nothing later is sent.
    (0..256).for_each(|_| drop(peer.notify(b"").unwrap()));
    let kinds: [&dyn Fn() -> Result<Transfer>; 3] =
        [&|| peer.notify(b"x"), &|| peer.receive(1, &region, 0, 8), &|| peer.flush()];
    for submit in kinds {
        let transfers: Vec<_> = (0..MANY).map(|_| submit().unwrap()).collect();
        for transfer in transfers.iter().rev() {
            transfer.cancel();
            assert_eq!(transfer.outcome().unwrap().unwrap_err().kind(), ErrorKind::Cancelled);
        }
    }
}

#[test]
fn a_flush_behind_each_of_many_transfers_ends_with_them() {
    let stage = stage!(a_flush_behind_each_of_many_transfers_ends_with_them);
    let (mut owner, _side, peer, target) = stuck(stage);
    let flush = |_| peer.put(&[7], &target, 0).and_then(|_| peer.flush());
    let flushes: Vec<_> = (0..MANY).map(flush).collect();
    owner.process.resume();
    flushes.into_iter().for_each(|flush| assert_eq!(finish(flush), 0));
}

#[test]
fn a_closing_region_ends_its_own_transfers_among_many_others() {
    let stage = stage!(a_closing_region_ends_its_own_transfers_among_many_others);
    let (_owner, side, peer, target) = stuck(stage);
    let busy = side.blank(8);
    (0..MANY).for_each(|_| drop(peer.write(&busy, &target, &whole(8)).unwrap()));
    for _ in 0..MANY / 2 {
        let region = side.blank(8);
        let own = [peer.write(&region, &target, &whole(8)), peer.receive(1, &region, 0, 8)];
        region.close().unwrap();
        assert_eq!(own.map(kind_of), [ErrorKind::Closed; 2]);
    }
    assert_eq!(peer.stats().counters.in_flight, MANY as u64);
}

#[test]
fn draining_delivers_what_runs_and_gives_up_on_a_program_that_never_reads() {
    let stage = stage!(draining_delivers_what_runs_and_gives_up_on_a_program_that_never_reads);
    for path in PATHS {
        let Pair { a, b, ab, .. } = &bed(stage, path).pair();
        let source = a.blank(32 << 20);
        let target = b.named("kv", 32 << 20, Access::ReadWrite);
        let drains: [&dyn Fn() -> Result<()>; 3] =
            [&|| a.engine.drain(None), &|| ab.drain(None), &|| source.drain(None)];
        for drain in drains {
            let then = Then::notify(b"done");
            let write = ab.write_then(&source, &remote(ab, &target), &whole(32 << 20), then);
            drain().unwrap();
            assert_eq!(write.unwrap().outcome().unwrap().unwrap(), 32 << 20);
        }
    }

    let Pair { a, b: _b, ab, .. } = &bed(stage, PATHS[0]).pair_with(&[("timeout", "3")]);
    let unwanted = ab.send_bytes(1, &[7; 1 << 20]).unwrap();
    assert_eq!(a.engine.drain(Some(Duration::ZERO)).unwrap_err().kind(), ErrorKind::Timeout);
    a.engine.drain(Some(PATIENCE)).unwrap();
    assert!(!unwanted.is_done());
}

ferrywire_test_support::role!(RACING_ALLOCATOR, |parent| {
    let engine = ferrywire::Engine::new(ferrywire::Settings::new().transports("shm")).unwrap();
    std::fs::write(parent.hear().unwrap(), "0").unwrap();
    let start = std::sync::Barrier::new(4);
    let outcomes = std::thread::scope(|scope| {
        let (engine, start) = (&engine, &start);
        let racers = ["a", "b", "c", "d"].map(|name| {
            scope.spawn(move || {
                start.wait();
                engine.allocate(name, 40 << 20, ferrywire::Access::ReadWrite)
            })
        });
        racers.map(|racer| racer.join().unwrap())
    });
    parent.say(outcomes.iter().filter(|outcome| outcome.is_ok()).count());
});

#[test]
#[ignore = "needs the RDMA virtual machine"]
fn of_allocations_that_race_for_a_containers_last_memory_one_wins_in_vm() {
    let script = "mount -t cgroup2 none /sys/fs/cgroup && cd /sys/fs/cgroup && \
                  echo +memory >cgroup.subtree_control && mkdir cap && echo 70M >cap/memory.max";
    assert!(std::process::Command::new("sh").args(["-c", script]).status().unwrap().success());
    let mut child = RACING_ALLOCATOR.spawn();
    assert_eq!(child.ask("/sys/fs/cgroup/cap/cgroup.procs"), "1");
    child.finish();
}
