//! A stream of verified transfers that runs while a test changes the network.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use ferrywire::{Atomic, AtomicOp, Block, Then};
use ferrywire_conformance::{Pair, finish, next_notification, remote};
use ferrywire_test_support::process::eventually;
use ferrywire_verify::Pattern;

use crate::network::sent_on;

/// Transfers in flight, each in a place of its own, and their shape.
const PLACES: u64 = 6;
const BLOCKS: u64 = 6;
const BLOCK: u64 = 16 << 10;
const LEN: u64 = BLOCKS * BLOCK;

#[derive(Default)]
pub struct Traffic {
    rounds: AtomicU64,
    stopping: AtomicBool,
    stopped: AtomicBool,
}

/// Sets a flag however its scope ends.
struct Raise<'a>(&'a AtomicBool);

impl Drop for Raise<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

impl Traffic {
    /// Runs `disturb` beside the stream. A failed transfer, a wrong byte, or a notification or an
    /// atomic that is early, lost or repeated fails the test.
    pub fn during(pair: &Pair, disturb: impl FnOnce(&Self)) {
        let traffic = Self::default();
        std::thread::scope(|scope| {
            scope.spawn(|| traffic.flow(pair));
            let _stop = Raise(&traffic.stopping);
            disturb(&traffic);
        });
    }

    #[track_caller]
    pub fn until(&self, what: &str, mut ready: impl FnMut() -> bool) {
        eventually(what, || self.stopped.load(Relaxed) || ready());
        assert!(!self.stopped.load(Relaxed), "the stream failed before {what}");
    }

    /// Waits for transfers that start after this call to complete.
    #[track_caller]
    pub fn goes_on(&self) {
        let goal = self.rounds.load(Relaxed) + 2 * PLACES;
        self.until("more transfers complete", || self.rounds.load(Relaxed) >= goal);
    }

    /// Waits until the kernel has counted far more than probes and heartbeats on each of the rails.
    #[track_caller]
    pub fn crosses(&self, rails: &[usize]) {
        let goals: Vec<_> = rails.iter().map(|&rail| (rail, sent_on(rail) + 3 * LEN)).collect();
        self.until("the rails carry data", || {
            goals.iter().all(|&(rail, goal)| sent_on(rail) >= goal)
        });
    }

    fn flow(&self, Pair { a, b, ab, .. }: &Pair) {
        let _stopped = Raise(&self.stopped);
        let source = a.blank(PLACES * LEN);
        let copy = a.blank(LEN);
        let target = b.blank(PLACES * LEN);
        let counter = b.words(1);
        let (there, count) = (remote(ab, &target), remote(ab, &counter));
        let bytes = |round| Pattern::new(4).in_round(round).bytes(0, LEN);
        let place = |round| round % PLACES * LEN;
        let holds = |region: &ferrywire::Region, at, round| {
            let mut found = vec![0; LEN as usize];
            region.read_at(at, &mut found).unwrap();
            assert!(found == bytes(round), "wrong bytes in round {round}");
        };
        let mut running = VecDeque::new();
        let mut notified = Vec::new();
        let mut next = 0;
        loop {
            while running.len() < PLACES as usize && !self.stopping.load(Relaxed) {
                source.write_at(place(next), &bytes(next)).unwrap();
                let at = |block| place(next) + block * 5 % BLOCKS * BLOCK;
                let blocks: Vec<_> =
                    (0..BLOCKS).map(|block| Block::new(at(block), at(block), BLOCK)).collect();
                let write =
                    ab.write_then(&source, &there, &blocks, Then::notify(&next.to_le_bytes()));
                running.push_back((
                    next,
                    write,
                    ab.atomic(&count, 0, Atomic::u64(AtomicOp::Add(1))),
                ));
                next += 1;
            }
            let Some((round, write, add)) = running.pop_front() else { break };
            finish(write);
            finish(add);
            while !notified.contains(&round) {
                let arrived = u64::from_le_bytes(next_notification(b).data().try_into().unwrap());
                assert!(arrived >= round && !notified.contains(&arrived), "{arrived} came twice");
                holds(&target, place(arrived), arrived);
                notified.push(arrived);
            }
            notified.retain(|&other| other != round);
            if round % 5 == 0 {
                finish(ab.read(&copy, &there, &[Block::new(0, place(round), LEN)]));
                holds(&copy, 0, round);
            }
            self.rounds.fetch_add(1, Relaxed);
        }
        finish(ab.notify(b"end"));
        assert_eq!(next_notification(b).data(), b"end");
        assert_eq!(counter.load(0).unwrap(), next);
    }
}
