//! One rail's signs of life, and the receipts that it owes.

use std::time::Duration;

use super::fixtures::TICK;
use crate::session::liveness::{Liveness, RailReport};
use crate::wire::frame::HEADER;

#[test]
fn a_rail_stalls_only_for_whole_ticks_in_which_it_owes_an_answer() {
    let mut liveness = Liveness::default();
    let stalled = [false, true, true, true, false].map(|is_waiting| {
        liveness.advance(TICK, is_waiting);
        liveness.stalled
    });
    assert_eq!(stalled, [0, 0, 1, 2, 0].map(|ticks| TICK * ticks));
    assert_eq!(liveness.unheard, 5 * TICK);
}

#[test]
fn every_sign_of_life_ends_a_stall_but_only_a_reply_counts_as_one() {
    let signs: [fn(&mut Liveness); 5] = [
        |liveness| liveness.has_replied = true,
        |liveness| liveness.has_completed = true,
        |liveness| liveness.report.received = 1,
        |liveness| liveness.report.has_moved_bulk = true,
        |liveness| liveness.report.is_suspended = true,
    ];
    for (number, sign) in signs.into_iter().enumerate() {
        let mut liveness = Liveness::default();
        (0..3).for_each(|_| liveness.advance(TICK, true));
        sign(&mut liveness);
        liveness.advance(TICK, true);
        assert_eq!([liveness.stalled, liveness.unheard], [Duration::ZERO; 2], "sign {number}");
        assert_eq!(liveness.since_reply.is_zero(), number == 0);
    }
}

/// The ticks, of seven, at which a receipt is sent, if one is due after three.
fn receipts(report_at: impl Fn(u64) -> RailReport) -> Vec<u64> {
    let mut liveness = Liveness::default();
    let mut sent = Vec::new();
    for tick in 1..=7 {
        liveness.report = report_at(tick);
        liveness.report.stream_end += (sent.len() * HEADER) as u64;
        if liveness.take_receipt(TICK, 3 * TICK) {
            sent.push(tick);
        }
    }
    sent
}

#[test]
fn a_sender_gets_receipts_while_its_bytes_trickle_in_or_wait_for_a_copy() {
    assert_eq!(receipts(|_| RailReport { received: 100, ..Default::default() }), [3, 6]);
    assert_eq!(receipts(|_| RailReport { is_suspended: true, ..Default::default() }), [3, 6]);
}

#[test]
fn a_receipt_gets_no_receipt() {
    let received = |tick| if tick == 1 { HEADER } else { 0 };
    assert!(
        receipts(|tick| RailReport { received: received(tick), ..Default::default() }).is_empty()
    );
}

#[test]
fn an_end_that_is_sending_anyway_adds_no_receipt() {
    let trickle = RailReport { received: 100, ..Default::default() };
    assert!(receipts(|tick| RailReport { stream_end: tick, ..trickle }).is_empty());
    assert!(receipts(|_| RailReport { has_unsent: true, ..trickle }).is_empty());
}
