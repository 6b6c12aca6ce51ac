//! Ended means quiet, and closed means closed.

use std::sync::Arc;

use ferrywire::{Access, ErrorKind, Peer, RawMemory, Region, Then, Transfer};
use ferrywire_test_support::process::{PATIENCE, eventually};
use ferrywire_verify::{FILL, Landing, Pattern, blank};

use super::{assert_stays_blank, close_patiently, endless};
use crate::{Bed, Pair, finish, kind_of, next_notification, remote, whole};

/// Waits until the region's first or last bytes have been written.
pub(super) fn await_first_bytes(region: &Region) {
    let word = u64::from_ne_bytes([FILL; 8]);
    let written = |offset| {
        let mut bytes = [0; 8];
        region.read_at(offset, &mut bytes).unwrap();
        u64::from_ne_bytes(bytes) != word
    };
    eventually("bytes arrive", || written(0) || written(region.len() - 8));
}

/// An endless write or read that is under way, and its destination.
fn under_way(bed: &Bed, pair: &Pair, peer: &Peer, reading: bool) -> (Transfer, Region) {
    let pattern = Pattern::new(1);
    let len = bed.budget.bytes / 2;
    let (transfer, destination) = if reading {
        let back = pair.a.blank(len);
        let source = pair.b.painted(pattern, len);
        (peer.read(&back, &remote(peer, &source), &endless(len)), back)
    } else {
        let source = pair.a.painted(pattern, len);
        let target = pair.b.blank(len);
        (peer.write(&source, &remote(peer, &target), &endless(len)), target)
    };
    let transfer = transfer.unwrap();
    await_first_bytes(&destination);
    (transfer, destination)
}

/// Checks that `peer` still moves data while `interrupt` runs, and afterwards.
fn spares_others(bed: &Bed, pair: &Pair, peer: &Peer, interrupt: impl FnOnce()) {
    let pattern = Pattern::new(2);
    let len = bed.budget.bytes / 2;
    let source = pair.a.painted(pattern, len);
    let target = pair.b.blank(len);
    let theirs = remote(peer, &target);
    let during = peer.write(&source, &theirs, &[whole(len)[0]; 4]);
    interrupt();
    finish(during);
    Landing::new(pattern, 0, 0, len).check(&target).unwrap();
    finish(peer.read(&source, &theirs, &whole(len)));
}

pub fn a_cancelled_transfer_goes_quiet_and_spares_the_others(bed: &Bed) {
    let pair = &bed.pair();
    for reading in [false, true] {
        let (transfer, destination) = under_way(bed, pair, &pair.ab, reading);
        spares_others(bed, pair, &pair.ab, || {
            transfer.cancel();
            assert_eq!(kind_of(Ok(transfer)), ErrorKind::Cancelled);
            blank(&destination).unwrap();
        });
        assert_stays_blank(bed, &destination);
    }
}

pub fn a_cancel_that_races_completion_notifies_only_on_success(bed: &Bed) {
    let Pair { a, b, ab, .. } = &bed.pair();
    let pattern = Pattern::new(3);
    let room = bed.budget.bytes / 4;
    let source = a.painted(pattern, room);
    let target = b.blank(room);
    let theirs = remote(ab, &target);
    for round in 0..bed.budget.rounds {
        let len = room >> (round % 12);
        target.write_at(0, &vec![FILL; len as usize]).unwrap();
        let transfer = ab.write_then(&source, &theirs, &whole(len), Then::notify(b"data")).unwrap();
        for _ in 0..round % 5 {
            transfer.try_wait();
        }
        transfer.cancel();
        match transfer.wait_timeout(PATIENCE) {
            Ok(_) => {
                Landing::new(pattern, 0, 0, len).check(&target).unwrap();
                assert_eq!(next_notification(b).data(), b"data");
            }
            Err(error) => assert_eq!(error.kind(), ErrorKind::Cancelled),
        }
        finish(ab.notify(b"next"));
        assert_eq!(next_notification(b).data(), b"next");
    }
}

pub fn memory_lives_until_its_transfer_ends_whatever_is_dropped(bed: &Bed) {
    let Pair { a, b, ab, .. } = &bed.pair();
    let pattern = Pattern::new(4);
    let len = bed.budget.bytes;
    let bytes = Arc::new(pattern.bytes(0, len));
    let alive = Arc::downgrade(&bytes);
    let memory = RawMemory::new(bytes.as_ptr().cast_mut(), len).read_only().owner(Box::new(bytes));
    // SAFETY: the owner keeps the bytes alive, and nothing writes them.
    let source = unsafe { a.engine.register_raw("source", memory, Access::ReadOnly) }.unwrap();
    let target = b.blank(len);
    drop(ab.write_then(&source, &remote(ab, &target), &whole(len), Then::notify(b"done")));
    assert_eq!(next_notification(b).data(), b"done");
    Landing::new(pattern, 0, 0, len).check(&target).unwrap();

    let transfer = ab.write(&source, &remote(ab, &target), &endless(len)).unwrap();
    source.close().unwrap();
    drop(source);
    let is_kept = alive.strong_count() == 1;
    // The memory goes just before the outcome comes, under the lock that `stats` waits for.
    ab.stats();
    assert!(is_kept || transfer.outcome().is_some(), "freed while in use");
    transfer.cancel();
    assert!(matches!(kind_of(Ok(transfer)), ErrorKind::Cancelled | ErrorKind::Closed));
    eventually("the memory is let go", || alive.strong_count() == 0);
}

pub fn a_region_closed_under_load_takes_no_more_and_spares_the_others(bed: &Bed) {
    let pair = &bed.pair();
    let (transfer, target) = under_way(bed, pair, &pair.ab, false);
    spares_others(bed, pair, &pair.ab, || {
        close_patiently(|| target.close());
        blank(&target).unwrap();
    });
    assert_eq!(kind_of(Ok(transfer)), ErrorKind::Closed);
    assert_stays_blank(bed, &target);
    assert_eq!(pair.ab.stats().counters.failures, 1);
}

pub fn a_region_closed_under_its_own_read_takes_no_more(bed: &Bed) {
    let pair = &bed.pair();
    let (transfer, back) = under_way(bed, pair, &pair.ab, true);
    back.close().unwrap();
    blank(&back).unwrap();
    assert!(matches!(kind_of(Ok(transfer)), ErrorKind::Cancelled | ErrorKind::Closed));
    assert_stays_blank(bed, &back);
}

pub fn a_peer_closed_under_load_lands_no_more_and_spares_the_others(bed: &Bed) {
    let pair = &bed.pair();
    let other = bed.connect(&pair.a, pair.b.engine.address());
    let (write, target) = under_way(bed, pair, &pair.ab, false);
    let (read, back) = under_way(bed, pair, &pair.ab, true);
    spares_others(bed, pair, &other, || {
        close_patiently(|| pair.ba.close());
        blank(&target).unwrap();
        assert_eq!(kind_of(Ok(read)), ErrorKind::PeerLost);
        blank(&back).unwrap();
    });
    assert_eq!(kind_of(Ok(write)), ErrorKind::PeerLost);
    assert_stays_blank(bed, &target);
    assert!(crate::all_blank(&back));
    assert!(pair.ab.is_closed() && pair.ba.is_closed());
    assert_eq!(kind_of(pair.ba.notify(b"closed here")), ErrorKind::Closed);
    assert_eq!(kind_of(pair.ab.notify(b"closed there")), ErrorKind::PeerLost);
}

pub fn closing_an_engine_ends_every_wait_at_both_ends(bed: &Bed) {
    let pair = &bed.pair();
    let Pair { a, b, ab, ba } = pair;
    let (write, target) = under_way(bed, pair, ab, false);
    let (here, there) = (ba.receive(1, &b.blank(8), 0, 8), ab.receive(1, &a.blank(8), 0, 8));
    std::thread::scope(|scope| {
        let waiter = scope.spawn(|| b.engine.notification(Some(PATIENCE)).err().unwrap().kind());
        close_patiently(|| b.engine.close());
        blank(&target).unwrap();
        assert_eq!(waiter.join().unwrap(), ErrorKind::Closed);
    });
    assert!(matches!(kind_of(here), ErrorKind::Closed | ErrorKind::PeerLost));
    assert_eq!(kind_of(there), ErrorKind::PeerLost);
    assert!(matches!(kind_of(Ok(write)), ErrorKind::Closed | ErrorKind::PeerLost));
    assert_stays_blank(bed, &target);
    assert_eq!(b.engine.connect(a.engine.address()).err().unwrap().kind(), ErrorKind::Closed);
    for again in [b.engine.close(), ba.close(), target.close(), ab.close(), ab.close()] {
        again.unwrap();
    }
}
