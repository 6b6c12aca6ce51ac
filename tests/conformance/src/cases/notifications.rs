//! Notifications and signals: behind their data, once, and in order.

use std::thread;

use ferrywire::{Atomic, AtomicOp, Block, ErrorKind, MAX_NOTIFICATION, Then};
use ferrywire_test_support::process::PATIENCE;
use ferrywire_verify::{Landing, Pattern, blank};

use super::endless;
use crate::{Bed, Pair, Side, all_blank, finish, kind_of, next_notification, remote, whole};

/// Slots that transfers in flight together write, one each.
const SLOTS: u64 = 8;

/// Checks that nothing is waiting ahead of a notification sent now.
#[track_caller]
fn assert_none_waiting(peer: &ferrywire::Peer, receiver: &Side) {
    finish(peer.notify(b"the end"));
    assert_eq!(next_notification(receiver).data(), b"the end");
    assert!(receiver.engine.try_notification().unwrap().is_none());
}

/// A slot in four blocks, the last first.
fn quarters(slot: u64, len: u64) -> Vec<Block> {
    let starts = (0..4).rev().map(|quarter| slot * len + quarter * len / 4);
    starts.map(|start| Block::new(start, start, len / 4)).collect()
}

pub fn a_notification_follows_its_data_once(bed: &Bed) {
    let Pair { a, b, ab, ba } = &bed.pair();
    let len = bed.budget.bytes / SLOTS / 2;
    let (source, target) = (a.blank(SLOTS * len), b.blank(SLOTS * len));
    let theirs = remote(ab, &target);
    for round in 0..bed.budget.rounds / SLOTS {
        let pattern = Pattern::new(1).in_round(round);
        pattern.paint(&source).unwrap();
        let transfers: Vec<_> = (0..SLOTS)
            .map(|n| ab.write_then(&source, &theirs, &quarters(n, len), Then::notify(&[n as u8])))
            .collect();
        let mut seen = [false; SLOTS as usize];
        for _ in 0..SLOTS {
            let note = next_notification(b);
            let at = u64::from(note.data()[0]) * len;
            Landing::new(pattern, at, at, len).check(&target).unwrap();
            assert!(note.peer() == ba);
            assert!(!std::mem::replace(&mut seen[note.data()[0] as usize], true), "a repeat");
        }
        assert!(transfers.into_iter().all(|transfer| finish(transfer) == len));
    }
    assert_none_waiting(ab, b);
}

pub fn after_a_reads_notification_the_owner_may_reuse_the_source(bed: &Bed) {
    let Pair { a, b, ab, .. } = &bed.pair();
    let len = bed.budget.bytes / 4;
    let (back, source) = (a.blank(len), b.blank(len));
    let theirs = remote(ab, &source);
    for round in 0..bed.budget.rounds / 8 {
        let pattern = Pattern::new(2).in_round(round);
        pattern.paint(&source).unwrap();
        let read = ab.read_then(&back, &theirs, &quarters(0, len), Then::notify(b"read"));
        assert_eq!(next_notification(b).data(), b"read");
        blank(&source).unwrap();
        finish(read);
        Landing::new(pattern, 0, 0, len).check(&back).unwrap();
    }
}

pub fn bare_notifications_keep_their_order(bed: &Bed) {
    let Pair { a, b, ab, ba } = &bed.pair();
    let count = bed.budget.blocks / 10;
    let data = |index: u64| {
        let len = if index % 97 == 1 { 20_000 } else { index % 50 };
        Pattern::new(index).bytes(0, len)
    };
    let sent: Vec<_> =
        (0..count).flat_map(|n| [ab.notify(&data(n)), ba.notify(&data(n))]).collect();
    for index in 0..count {
        for receiver in [a, b] {
            assert!(next_notification(receiver).data() == data(index), "number {index} differs");
        }
    }
    for transfer in sent {
        finish(transfer);
    }
    assert_none_waiting(ab, b);
}

pub fn a_notification_may_reach_its_limit_but_not_pass_it(bed: &Bed) {
    let Pair { b, ab, .. } = &bed.pair();
    let data = Pattern::new(3).bytes(0, MAX_NOTIFICATION as u64 + 1);
    assert_eq!(ab.notify(&data).err().unwrap().kind(), ErrorKind::Invalid);
    finish(ab.notify(&data[1..]));
    assert!(next_notification(b).data() == &data[1..]);
}

pub fn nothing_follows_a_transfer_that_did_not_succeed(bed: &Bed) {
    let Pair { a, b, ab, .. } = &bed.pair();
    let len = bed.budget.bytes;
    let source = a.blank(len);
    let target = b.blank(len);
    let flag = b.words(1);
    let (theirs, to_flag) = (remote(ab, &target), remote(ab, &flag));
    let both = || [Then::notify(b"no"), Then::signal(&to_flag, 0, Atomic::u64(AtomicOp::Add(1)))];
    for then in both() {
        let transfer = ab.write_then(&source, &theirs, &endless(len), then).unwrap();
        transfer.cancel();
        assert_eq!(kind_of(Ok(transfer)), ErrorKind::Cancelled);
    }
    let refused = both().map(|then| ab.write_then(&source, &theirs, &endless(len), then));
    super::close_patiently(|| target.close());
    assert_eq!(refused.map(kind_of), [ErrorKind::Closed; 2]);
    assert_none_waiting(ab, b);
    assert_eq!(flag.load(0).unwrap(), 0);
}

pub fn with_notifications_off_data_still_moves(bed: &Bed) {
    let Pair { a, b, ab, .. } = &bed.pair_with(&[("notifications", "false")]);
    let (blocks, len) = crate::scattered(4, 16, bed.budget.bytes / 32);
    super::transfers::there_and_back(a, ab, b, &blocks, len);
    let error = ab.notify(b"unwanted").and_then(|sent| sent.wait_timeout(PATIENCE)).unwrap_err();
    assert!(error.to_string().contains("notifications"), "{error}");
}

pub fn a_signal_follows_its_data(bed: &Bed) {
    let Pair { a, b, ab, .. } = &bed.pair();
    let pattern = Pattern::new(5);
    let len = bed.budget.bytes / SLOTS / 2;
    let source = a.painted(pattern, SLOTS * len);
    let target = b.blank(SLOTS * len);
    let flags = b.words(SLOTS);
    let (theirs, to_flags) = (remote(ab, &target), remote(ab, &flags));
    for round in 1..=bed.budget.rounds / SLOTS {
        blank(&target).unwrap();
        thread::scope(|scope| {
            scope.spawn(|| {
                for slot in 0..SLOTS {
                    let then = Then::signal(&to_flags, 8 * slot, Atomic::u64(AtomicOp::Add(1)));
                    if slot % 2 == 0 {
                        ab.write_then(&source, &theirs, &quarters(slot, len), then).unwrap();
                    } else {
                        let bytes = pattern.bytes(slot * len, len);
                        ab.put_then(&bytes, &theirs, slot * len, then).unwrap();
                    }
                }
                finish(ab.flush());
            });
            for slot in 0..SLOTS {
                let raised = || flags.load(8 * slot).unwrap() >= round;
                b.engine.wait_until(Some(PATIENCE), raised).unwrap();
                Landing::new(pattern, slot * len, slot * len, len).check(&target).unwrap();
            }
        });
        assert!((0..SLOTS).all(|slot| flags.load(8 * slot).unwrap() == round));
    }
}

pub fn an_empty_transfer_still_signals_and_notifies(bed: &Bed) {
    let Pair { a, b, ab, .. } = &bed.pair();
    let source = a.painted(Pattern::new(6), 64);
    let target = b.blank(64);
    let flag = b.words(1);
    let (theirs, to_flag) = (remote(ab, &target), remote(ab, &flag));
    let signal = |op| Then::signal(&to_flag, 0, Atomic::u64(op));
    finish(ab.write_then(&source, &theirs, &whole(0), signal(AtomicOp::Swap(40))));
    finish(ab.put_then(&[], &theirs, 0, signal(AtomicOp::Add(2))));
    assert_eq!(flag.load(0).unwrap(), 42);
    finish(ab.write_then(&source, &theirs, &[], Then::notify(b"")));
    assert_eq!(next_notification(b).data(), b"");
    assert!(all_blank(&target));
}
