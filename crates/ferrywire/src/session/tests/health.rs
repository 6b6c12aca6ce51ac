//! When a rail, or the peer, is given up.

use std::time::Duration;

use super::fixtures::*;
use crate::error::Cause;
use crate::session::action::{Action, Actions};
use crate::session::health::{Demand, Health};
use crate::session::ids::RailIndex;
use crate::session::rails::{Rails, Request};
use crate::wire::frame::HEADER;

struct Bed {
    health: Health,
    rails: Rails,
    actions: Actions,
    demand: Demand,
}

impl Bed {
    fn new(sockets: u32) -> Self {
        let rails = rails_up("tcp", (0..sockets).map(socket));
        Self {
            health: Health::new(TIMING),
            rails,
            actions: Actions::new(),
            demand: Demand::Nothing,
        }
    }

    /// One tick, in which the peer answers on these rails.
    fn tick(&mut self, answering: &[usize]) -> Option<(Cause, String)> {
        for action in self.actions.drain(..) {
            if let Action::Probe(index) = action {
                self.rails[index].requests.push_back(Request::Probe);
            }
        }
        for &index in answering {
            let rail = &mut self.rails[RailIndex(index)];
            let answers = std::mem::take(&mut rail.requests).len();
            rail.liveness.report.received = answers * HEADER;
            rail.liveness.has_replied = answers > 0;
        }
        let verdict = self.health.judge_peer(TICK, &mut self.rails, self.demand);
        self.health.judge_rails(TICK, &mut self.rails, &mut self.actions);
        self.rails.iter_mut().for_each(|rail| rail.liveness.report = Default::default());
        verdict
    }

    /// When and why the peer is lost, if it is within `limit`.
    fn run(&mut self, limit: Duration, answering: &[usize]) -> Option<(Duration, Cause, String)> {
        let mut times = (1..).map(|ticks| TICK * ticks).take_while(|&time| time <= limit);
        times.find_map(|time| self.tick(answering).map(|(cause, why)| (time, cause, why)))
    }

    fn failed(&self) -> Vec<RailIndex> {
        self.rails.indices(|rail| rail.fault.is_some())
    }
}

/// The timeout, and an eighth of it for redialling.
const LIMIT: Duration = Duration::from_millis(11_250);

#[test]
fn an_idle_peer_that_answers_heartbeats_is_kept() {
    let mut bed = Bed::new(2);
    assert_eq!(bed.run(10 * TIMEOUT, &[0, 1]), None);
    assert_eq!(bed.failed(), []);
}

#[test]
fn a_peer_that_owes_an_answer_is_lost_after_the_timeout_and_an_eighth() {
    let mut bed = Bed::new(1);
    bed.rails[RailIndex(0)].requests.push_back(Request::Ordered);
    let (time, cause, why) = bed.run(LIMIT + 2 * TICK, &[]).unwrap();
    assert!(time >= LIMIT, "{time:?}");
    assert_eq!(cause, Cause::Silent);
    assert!(why.contains("socket 0"), "{why}");
}

#[test]
fn an_idle_silent_peer_is_lost_one_heartbeat_later_and_no_rail_is_blamed() {
    let mut bed = Bed::new(2);
    let (time, cause, _) = bed.run(LIMIT + TIMING.heartbeat() + 3 * TICK, &[]).unwrap();
    assert!(time >= LIMIT, "{time:?}");
    assert_eq!((cause, bed.failed()), (Cause::Silent, vec![]));
}

#[test]
fn cuts_shorter_than_the_timeout_lose_nothing() {
    let mut bed = Bed::new(2);
    for _ in 0..3 {
        assert_eq!(bed.run(TIMEOUT - TICK, &[]), None);
        assert_eq!(bed.run(TICK, &[0, 1]), None);
    }
    assert_eq!(bed.failed(), []);
}

#[test]
fn any_byte_that_arrives_is_progress() {
    let mut bed = Bed::new(1);
    for _ in 0..5 {
        bed.rails[RailIndex(0)].liveness.report.received = 1;
        assert_eq!(bed.run(TIMEOUT, &[]), None);
    }
    assert_eq!(bed.failed(), []);
}

#[test]
fn a_silent_rail_fails_alone_and_early_while_the_peer_answers_on_another() {
    let mut bed = Bed::new(2);
    assert_eq!(bed.run(TIMING.patience(), &[0]), None);
    assert_eq!(bed.failed(), []);
    assert_eq!(bed.run(TIMING.patience(), &[0]), None);
    assert_eq!(bed.failed(), [RailIndex(1)]);
}

#[test]
fn completed_posts_do_not_vouch_for_a_frozen_engine() {
    let mut bed = Bed::new(1);
    let lost = (0..200).find_map(|_| {
        bed.rails[RailIndex(0)].liveness.has_completed = true;
        bed.tick(&[])
    });
    assert_eq!(lost.unwrap().0, Cause::Silent);
}

#[test]
fn after_a_hang_up_the_peer_is_lost_within_a_second_unless_another_rail_answers() {
    for (answering, expected) in [(&[][..], Some(Cause::HungUp)), (&[0], None)] {
        let mut bed = Bed::new(1);
        bed.health.suspect_exit(&mut bed.rails, &mut bed.actions);
        assert_eq!(bed.run(Duration::from_secs(1), answering).map(|lost| lost.1), expected);
    }
}

#[test]
fn a_live_peer_is_lost_only_if_something_waits_for_a_rail_that_never_comes() {
    for (demand, expected) in [
        (Demand::Nothing, None),
        (Demand::Transport, Some((TIMEOUT, Cause::NoPath))),
        (Demand::DataRail, Some((LIMIT + TICK / 2, Cause::NoPath))),
    ] {
        let mut bed = Bed { demand, ..Bed::new(1) };
        bed.rails.select("rc", None);
        assert_eq!(bed.run(3 * TIMEOUT, &[0]).map(|(time, cause, _)| (time, cause)), expected);
    }
}

#[test]
fn a_rail_that_is_never_proven_is_dropped() {
    let mut bed = Bed::new(1);
    let unproven = bed.rails.add(socket(1), 0);
    assert_eq!((bed.run(2 * TIMEOUT, &[0]), bed.failed()), (None, vec![]));
    assert_eq!((bed.run(TIMEOUT, &[0]), bed.failed()), (None, vec![unproven]));
}

#[test]
fn time_for_which_this_process_was_stopped_is_not_held_against_the_peer() {
    let mut health = Health::new(TIMING);
    let elapsed = [TIMEOUT, TIMEOUT + TICK, 9 * TIMEOUT].map(|now| health.elapsed(now));
    assert_eq!(elapsed, [Duration::ZERO, TICK, Duration::from_millis(500)]);
}
