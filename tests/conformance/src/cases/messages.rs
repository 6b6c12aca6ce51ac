//! Tagged messages, eager and by rendezvous.

use ferrywire::ErrorKind;
use ferrywire_verify::{GUARD, Landing, Pattern};

use super::transfers::sizes;
use crate::{Bed, Pair, all_blank, finish, kind_of};

const EAGER_LIMIT: u64 = 16 << 10;

pub fn messages_of_every_size_arrive_whoever_comes_first(bed: &Bed) {
    let Pair { a, b, ab, ba } = &bed.pair();
    let pattern = Pattern::new(1);
    let room = bed.budget.bytes / 2 + 4 * GUARD;
    let source = a.painted(pattern, room);
    for receive_first in [true, false] {
        let inbox = b.blank(room);
        for (len, from) in sizes(bed.budget.bytes / 2).zip(1..) {
            let receive = || ba.receive(len, &inbox, GUARD + 1, len + 7);
            let early = receive_first.then(receive);
            let send = ab.send(len, &source, from, len);
            if !receive_first {
                // A round trip, so that the message is most likely there before its receive.
                ab.region(inbox.name()).unwrap();
            }
            assert_eq!(finish(early.unwrap_or_else(receive)), len);
            Landing::new(pattern, from, GUARD + 1, len).guarded(GUARD).check(&inbox).unwrap();
            assert_eq!(finish(send), len);
        }
    }
}

pub fn a_small_send_needs_no_receive_and_a_large_one_waits_for_it(bed: &Bed) {
    let Pair { b, ab, ba, .. } = &bed.pair();
    let pattern = Pattern::new(2);
    let large = ab.send_bytes(1, &pattern.bytes(0, EAGER_LIMIT + 1)).unwrap();
    finish(ab.send_bytes(2, &pattern.bytes(0, EAGER_LIMIT)));
    assert!(!large.is_done());
    for (tag, len) in [(2, EAGER_LIMIT), (1, EAGER_LIMIT + 1)] {
        let inbox = b.blank(len);
        assert_eq!(finish(ba.receive(tag, &inbox, 0, len)), len);
        Landing::new(pattern, 0, 0, len).check(&inbox).unwrap();
    }
    finish(Ok(large));
}

pub fn messages_match_by_peer_and_tag_in_order(bed: &Bed) {
    let Pair { a, b, ab, ba } = &bed.pair();
    let other = bed.connect(a, b.engine.address());
    finish(other.send_bytes(0, b"from another peer"));
    let tags = [0, 1, u64::MAX];
    let each = bed.budget.rounds / 2;
    let pattern = |tag, index| Pattern::new(tag).in_round(index);
    let len = |index: u64| if index % 4 == 1 { EAGER_LIMIT + index } else { index };
    let sends: Vec<_> = (0..each)
        .flat_map(|n| tags.map(|tag| ab.send_bytes(tag, &pattern(tag, n).bytes(0, len(n)))))
        .collect();
    let room = EAGER_LIMIT + each;
    let inbox = b.blank(each * room);
    for tag in tags.into_iter().rev() {
        let receives: Vec<_> = (0..each).map(|n| ba.receive(tag, &inbox, n * room, room)).collect();
        for (receive, n) in receives.into_iter().zip(0..) {
            assert_eq!(finish(receive), len(n));
            Landing::new(pattern(tag, n), 0, n * room, len(n)).check(&inbox).unwrap();
        }
    }
    for send in sends {
        finish(send);
    }
    assert_eq!(finish(b.other_end(&other).receive(0, &inbox, 0, room)), 17);
}

pub fn a_short_receive_takes_a_prefix_and_says_so(bed: &Bed) {
    let Pair { b, ab, ba, .. } = &bed.pair();
    let pattern = Pattern::new(3);
    for (sent, room) in [(100, 40), (100, 0), (4 * EAGER_LIMIT, 20_000), (4 * EAGER_LIMIT, 0)] {
        let inbox = b.blank(sent + 2 * GUARD);
        let send = ab.send_bytes(1, &pattern.bytes(0, sent));
        assert_eq!(kind_of(ba.receive(1, &inbox, GUARD, room)), ErrorKind::Truncated);
        Landing::new(pattern, 0, GUARD, room).guarded(GUARD).check(&inbox).unwrap();
        finish(send);
    }
}

pub fn a_cancelled_receive_leaves_the_message_to_the_next(bed: &Bed) {
    let Pair { b, ab, ba, .. } = &bed.pair();
    let (abandoned, inbox) = (b.blank(64), b.blank(64));
    let receive = ba.receive(1, &abandoned, 0, 64).unwrap();
    receive.cancel();
    assert_eq!(kind_of(Ok(receive)), ErrorKind::Cancelled);
    finish(ab.send_bytes(1, &Pattern::new(4).bytes(0, 64)));
    assert_eq!(finish(ba.receive(1, &inbox, 0, 64)), 64);
    Landing::new(Pattern::new(4), 0, 0, 64).check(&inbox).unwrap();
    assert!(all_blank(&abandoned));
}

pub fn a_receive_that_is_taken_back_is_no_failure(bed: &Bed) {
    let Pair { b, ab, ba, .. } = &bed.pair();
    let (abandoned, inbox) = (b.blank(64), b.blank(64));
    let receive = ba.receive(1, &abandoned, 0, 64).unwrap();
    receive.unpost();
    assert_eq!(finish(Ok(receive)), 0);
    finish(ab.send_bytes(1, &Pattern::new(4).bytes(0, 64)));
    assert_eq!(finish(ba.receive(1, &inbox, 0, 64)), 64);
    assert!(all_blank(&abandoned));
    assert_eq!(ba.stats().counters.failures, 0);
}

pub fn a_cancelled_send_that_nobody_receives_ends(bed: &Bed) {
    let Pair { b, ab, ba, .. } = &bed.pair();
    let inbox = b.blank(2 * EAGER_LIMIT);
    let send = ab.send_bytes(1, &Pattern::new(5).bytes(0, 2 * EAGER_LIMIT)).unwrap();
    ab.region(inbox.name()).unwrap();
    send.cancel();
    assert_eq!(kind_of(Ok(send)), ErrorKind::Cancelled);
    finish(ab.send_bytes(1, b"instead"));
    assert_eq!(finish(ba.receive(1, &inbox, 0, inbox.len())), 7);
}
