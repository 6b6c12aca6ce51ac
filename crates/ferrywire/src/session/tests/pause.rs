//! After a pause, nothing is read until the sockets show whether the peer is still there.

use std::time::Duration;

use ferrywire_transport::Standing::{self, Acknowledged, HungUp, Open};

use super::fixtures::*;
use crate::session::pause::Pause;

/// Each of its two sockets had 5 bytes acknowledged when it woke.
fn woken_after(length: Duration) -> Pause {
    let mut pause = Pause::None;
    pause.hold(Duration::ZERO, length, TIMING, vec![(0, Acknowledged(5)), (1, Acknowledged(5))]);
    pause
}

fn review(pause: &mut Pause, now: Duration, sockets: [Standing; 2], needs_sockets: bool) -> &str {
    pause.review(now, TIMING, &(0..).zip(sockets).collect(), needs_sockets);
    match pause {
        Pause::None => "reading",
        Pause::Holding(_) => "holding",
        Pause::Abandoned => "abandoned",
    }
}

#[test]
fn one_open_socket_ends_the_hold_and_only_all_hanging_up_abandon_it() {
    for (sockets, expected) in [
        ([Acknowledged(5), Acknowledged(5)], "holding"),
        ([HungUp, Acknowledged(5)], "holding"),
        ([HungUp, Acknowledged(6)], "reading"),
        ([Open, HungUp], "reading"),
        ([HungUp, HungUp], "abandoned"),
    ] {
        assert_eq!(review(&mut woken_after(TICK), TIMEOUT, sockets, true), expected, "{sockets:?}");
    }
}

#[test]
fn silent_sockets_are_waited_out_only_if_the_peer_cannot_have_given_up() {
    let wait = TIMING.patience() / 4;
    for (length, now, first, expected) in [
        (TICK, wait, Acknowledged(5), "reading"),
        (TICK, wait - TICK, Acknowledged(5), "holding"),
        (TIMEOUT, wait, Acknowledged(5), "holding"),
        (TICK, wait, HungUp, "holding"),
    ] {
        assert_eq!(
            review(&mut woken_after(length), now, [first, Acknowledged(5)], false),
            expected
        );
    }
}

#[test]
fn a_new_socket_ends_a_hold_but_nothing_brings_back_a_peer_that_left() {
    let mut pause = woken_after(TIMEOUT);
    pause.release();
    assert!(matches!(pause, Pause::None));

    let mut pause = woken_after(TIMEOUT);
    review(&mut pause, TICK, [HungUp, HungUp], true);
    pause.release();
    pause.hold(TICK, TICK, TIMING, Vec::new());
    assert_eq!(review(&mut pause, TIMEOUT, [Open, Open], true), "abandoned");
}
