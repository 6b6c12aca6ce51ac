//! The hand-over of a connection between its callers and a worker: nothing goes unseen, and a hot
//! connection has exactly one holder.

#[expect(dead_code, reason = "two flags stand for all")]
#[path = "../../../crates/ferrywire/src/runtime/connection/handover.rs"]
mod handover;

use std::sync::Arc;
use std::sync::atomic::{AtomicU32 as Tally, Ordering::Relaxed};

use ferrywire_test_loom::{atomic, model};
use loom::sync::Mutex;
use loom::thread;

use handover::{Handover, pending};

const PENDING: u32 = pending::INPUTS | pending::SWEEP;

struct Connection {
    handover: Handover,
    /// Whether the rail has something to send.
    rail: Mutex<bool>,
    /// Ordered by nothing but the hand-over.
    left: atomic::AtomicU32,
    /// The worker, and each copy in its mailbox. loom does not see tallies, so they order nothing.
    holders: Tally,
    seen: Tally,
}

impl Connection {
    fn send_if(&self, is_made_hot: bool) {
        if is_made_hot {
            self.holders.fetch_add(1, Relaxed);
        }
    }

    fn leave_input(&self) {
        self.left.fetch_or(1, Relaxed);
        self.send_if(self.handover.request(pending::INPUTS));
    }

    fn change_rail(&self) {
        *self.rail.lock().unwrap() = true;
        self.send_if(self.handover.heat());
    }

    fn do_pending(&self) {
        if self.handover.take(PENDING) & pending::INPUTS != 0 {
            self.seen.fetch_or(self.left.load(Relaxed), Relaxed);
        }
    }

    /// One turn of the worker, which then tries to be rid of the connection.
    fn serve(&self) {
        self.do_pending();
        *self.rail.lock().unwrap() = false;
        if self.handover.cool(|| self.rail.try_lock().is_ok_and(|has_work| !*has_work)) {
            self.holders.fetch_sub(1, Relaxed);
        }
    }

    fn is_held(&self) -> bool {
        self.holders.load(Relaxed) > 0
    }
}

/// Runs the callers beside the worker's turns, from a hot connection and from a cold one.
fn check(callers: &'static [fn(&Connection)], turns: usize) {
    for starts_hot in [true, false] {
        model(2, move || {
            let connection = Arc::new(Connection {
                handover: Handover::cold(),
                rail: Mutex::new(false),
                left: atomic::AtomicU32::new(0),
                holders: Tally::new(0),
                seen: Tally::new(0),
            });
            connection.send_if(starts_hot && connection.handover.heat());
            let spawn = |&caller: &fn(&Connection)| {
                let connection = connection.clone();
                thread::spawn(move || caller(&connection))
            };
            let callers: Vec<_> = callers.iter().map(spawn).collect();
            for _ in 0..turns {
                if connection.is_held() {
                    connection.serve();
                }
            }
            for caller in callers {
                caller.join().unwrap();
            }

            let holders = connection.holders.load(Relaxed);
            assert_eq!(holders, connection.handover.is_hot().into(), "the count of holders");
            if connection.is_held() {
                connection.serve();
            }
            assert!(!connection.is_held() && !connection.handover.is_hot(), "it never cools");
            assert!(!connection.handover.has(PENDING), "work is left");
            assert!(!*connection.rail.lock().unwrap(), "a change to the rail went unseen");
            let left = connection.left.load(Relaxed);
            assert_eq!(connection.seen.load(Relaxed), left, "an input went unseen");
        });
    }
}

#[test]
fn a_request_is_seen() {
    check(&[Connection::leave_input], 2);
}

#[test]
fn a_change_to_a_rail_is_seen() {
    check(&[Connection::change_rail], 2);
}

#[test]
fn two_callers_leave_one_holder() {
    check(&[Connection::leave_input, Connection::change_rail], 1);
}

#[test]
fn a_caller_may_take_the_chores_itself() {
    check(&[Connection::leave_input, Connection::do_pending], 1);
}
