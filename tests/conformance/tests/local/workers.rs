//! The engine's own threads: when they start, and that callers do not keep them from their work.

use std::collections::BTreeSet;
use std::sync::Barrier;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Instant;

use ferrywire::{Atomic, AtomicOp, ErrorKind, Peer, RemoteRegion, Transfer};
use ferrywire_conformance::{Memory, Pair, Side, finish, remote, stage, whole};
use ferrywire_test_support::process::{Child, PATIENCE, eventually};
use ferrywire_test_support::role;
use ferrywire_verify::{Landing, Pattern};

use crate::{PATHS, bed, side};

const LEN: u64 = 1 << 20;

/// The numbers of this process's workers, apart from each engine's main one.
fn further_workers() -> BTreeSet<u32> {
    let tasks = std::fs::read_dir("/proc/self/task").unwrap().flatten();
    let names = tasks.filter_map(|task| std::fs::read_to_string(task.path().join("comm")).ok());
    names.filter_map(|name| name.trim().strip_prefix("ferrywire-")?.parse().ok()).collect()
}

// In a child, where no other test has threads.
role!(SPREADING, |_| {
    let engine = side(&[("transports", "shm")]);
    let settings = [("timeout", "50"), ("workers", "1")];
    let owner = Side::open(&settings, Memory::Allocated).unwrap();
    let source = engine.painted(Pattern::new(1), LEN);
    let connect = || {
        let peer = engine.engine.connect(owner.engine.address()).unwrap();
        let region = owner.blank(LEN);
        ((remote(&peer, &region), peer), region)
    };
    // Mapped copies that no caller helps with, so they are all the workers' work.
    let write = |(target, peer): &(RemoteRegion, Peer)| {
        peer.write(&source, target, &[whole(LEN)[0]; 64]).unwrap()
    };
    let leave_to_workers = |writes: Vec<Transfer>| {
        eventually("the writes have ended", || writes.iter().all(|it| it.outcome().is_some()));
        writes.iter().for_each(|it| assert_eq!(it.outcome().unwrap().unwrap(), 64 * LEN));
    };

    let mut peers = vec![connect()];
    leave_to_workers((0..4).map(|_| write(&peers[0].0)).collect());
    assert_eq!(further_workers(), [].into(), "one peer needs one worker");

    peers.extend((0..7).map(|_| connect()));
    let round = || leave_to_workers(peers.iter().map(|(end, _)| write(end)).collect());
    eventually("the peers are spread", || {
        round();
        further_workers().len() >= 2
    });
    round();
    assert_eq!(further_workers(), [1, 2].into());
    for ((_, peer), region) in &peers {
        Landing::new(Pattern::new(1), 0, 0, LEN).check(region).unwrap();
        // Whichever worker had it last, it is still served.
        finish(owner.other_end(peer).notify(b"awake?"));
    }
    engine.engine.close().unwrap();
    eventually("the workers have ended", || further_workers().is_empty());
});

#[test]
fn busy_peers_are_spread_over_workers_that_start_on_demand() {
    let mut command = SPREADING.command();
    command.env("FERRYWIRE_WORKERS", "3");
    Child::spawn(command).finish();
}

#[test]
fn transfers_end_while_many_threads_do_nothing_but_submit() {
    const THREADS: usize = 8;
    let stage = stage!(transfers_end_while_many_threads_do_nothing_but_submit);
    for path in [PATHS[0], PATHS[2]] {
        let Pair { a: _a, b, ab, .. } = &bed(stage, path).pair();
        let counter = b.words(1);
        let target = remote(ab, &counter);
        let add = || ab.atomic(&target, 0, Atomic::u64(AtomicOp::Add(1)));
        let (line, satisfied) = (Barrier::new(THREADS), AtomicUsize::new(0));
        // Each goes on until all have seen one end that was submitted in the thick of it.
        let submit = || {
            line.wait();
            let start = Instant::now();
            let mut watched: Option<Transfer> = None;
            let mut submitted = 0;
            while satisfied.load(Ordering::Relaxed) < THREADS {
                assert!(start.elapsed() < PATIENCE, "{:?}", ab.stats().counters);
                if watched.take_if(|it| it.outcome().is_some()).is_some() {
                    satisfied.fetch_add(1, Ordering::Relaxed);
                }
                match add() {
                    Ok(transfer) => {
                        submitted += 1;
                        if submitted == 1000 {
                            watched = Some(transfer);
                        }
                    }
                    Err(error) => assert_eq!(error.kind(), ErrorKind::QueueFull, "{error}"),
                }
            }
            submitted
        };
        let total: u64 = thread::scope(|scope| {
            let threads = [(); THREADS].map(|()| scope.spawn(submit));
            threads.into_iter().map(|thread| thread.join().unwrap()).sum()
        });
        finish(ab.flush());
        assert_eq!(counter.load(0).unwrap(), total);
    }
}
