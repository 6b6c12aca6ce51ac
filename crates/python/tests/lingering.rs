//! The one part of the extension that needs no interpreter.

#[path = "../src/compat/lingering.rs"]
mod lingering;

use std::time::{Duration, Instant};

use lingering::{LINGER, Lingering};

const STEP: Duration = Duration::from_micros(200);

/// A server that pauses before each post, and a peer that answers in time or does not.
struct Server {
    lingering: Lingering,
    now: Instant,
}

impl Server {
    fn new() -> Self {
        Self { lingering: Lingering::default(), now: Instant::now() }
    }

    /// Gives how many of the posts stayed.
    fn post(&mut self, count: usize, pause: Duration, bytes: u64, is_prompt: bool) -> usize {
        let mut stays = 0;
        for _ in 0..count {
            self.now += pause;
            if self.lingering.should_stay(self.now, bytes) {
                self.now += if is_prompt { LINGER / 2 } else { LINGER };
                self.lingering.stayed(self.now, is_prompt);
                stays += 1;
            }
        }
        stays
    }
}

#[test]
fn every_lone_small_request_stays_for_a_prompt_peer() {
    assert_eq!(Server::new().post(100, STEP, 4096, true), 100);
}

#[test]
fn a_large_request_never_stays() {
    assert_eq!(Server::new().post(100, STEP, 1 << 20, true), 0);
}

#[test]
fn only_the_first_of_a_burst_stays_though_its_stay_was_long() {
    assert_eq!(Server::new().post(100, LINGER / 10, 4096, false), 1);
}

#[test]
fn a_far_peer_is_seldom_waited_for_until_it_answers_in_time_again() {
    let mut server = Server::new();
    assert_eq!(server.post(319, STEP, 4096, false), 4 + 9);
    assert_eq!(server.post(100, STEP, 4096, true), 100);
}
