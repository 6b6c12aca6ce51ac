//! Leases: one transfer each, which the owner can take back.

use ferrywire::{ErrorKind, Lease, Then};
use ferrywire_test_support::process::PATIENCE;
use ferrywire_verify::{Landing, Pattern, blank};

use super::endings::await_first_bytes;
use super::{assert_stays_blank, close_patiently, endless};
use crate::{Bed, Pair, finish, kind_of, next_notification, remote, whole};

fn under(lease: &Lease) -> Then<'static> {
    Then::nothing().lease(lease.id())
}

pub fn a_lease_ends_with_its_write_or_read_and_serves_only_one(bed: &Bed) {
    let Pair { a, b, ab, .. } = bed.pair();
    for len in [0, 8, bed.budget.bytes / 8] {
        let (source, cache, back) = (a.painted(Pattern::new(1), len), b.blank(len), a.blank(len));
        let there = remote(&ab, &cache);
        let [to_write, to_read] = [(); 2].map(|()| b.engine.lease().unwrap());
        assert!(!to_write.is_done());

        let write = ab.write_then(&source, &there, &whole(len), under(&to_write));
        assert_eq!(to_write.wait_timeout(PATIENCE).unwrap(), len);
        Landing::new(Pattern::new(1), 0, 0, len).check(&cache).unwrap();
        assert_eq!(finish(write), len);

        let read =
            ab.read_then(&back, &there, &whole(len), Then::notify(b"read").lease(to_read.id()));
        assert_eq!(next_notification(&b).data(), b"read");
        assert!(to_read.is_done());
        assert_eq!(finish(read), len);
        Landing::new(Pattern::new(1), 0, 0, len).check(&back).unwrap();

        blank(&cache).unwrap();
        let (unused, foreign) = (b.engine.lease().unwrap(), a.engine.lease().unwrap());
        unused.close().unwrap();
        for lease in [&to_write, &unused, &foreign] {
            let write = ab.write_then(&source, &there, &whole(len), under(lease));
            assert_eq!(kind_of(write), ErrorKind::Closed);
        }
        assert!(crate::all_blank(&cache) && to_write.is_done());
    }
}

pub fn a_lease_closed_under_load_takes_no_more_and_spares_the_others(bed: &Bed) {
    let Pair { a, b, ab, .. } = bed.pair();
    let len = bed.budget.bytes / 4;
    let (source, cache, other) = (a.painted(Pattern::new(1), len), b.blank(len), b.blank(len));
    let (there, beside) = (remote(&ab, &cache), remote(&ab, &other));
    let lease = b.engine.lease().unwrap();
    let write = ab.write_then(&source, &there, &endless(len), under(&lease));
    await_first_bytes(&cache);
    let bystander = ab.write(&source, &beside, &whole(len));
    close_patiently(|| lease.close());
    blank(&cache).unwrap();
    assert_eq!(kind_of(write), ErrorKind::Closed);
    assert_eq!(lease.wait().unwrap_err().kind(), ErrorKind::Closed);
    finish(bystander);
    Landing::new(Pattern::new(1), 0, 0, len).check(&other).unwrap();
    assert_stays_blank(bed, &cache);
}

pub fn a_read_whose_lease_is_closed_never_succeeds_with_later_bytes(bed: &Bed) {
    let Pair { a, b, ab, .. } = bed.pair();
    let len = bed.budget.bytes / 4;
    let (cache, back) = (b.painted(Pattern::new(1), len), a.blank(len));
    let there = remote(&ab, &cache);
    let lease = b.engine.lease().unwrap();
    let read = ab.read_then(&back, &there, &endless(len), under(&lease));
    await_first_bytes(&back);
    lease.close().unwrap();
    assert_eq!(kind_of(read), ErrorKind::Closed);

    // This one races the close.
    let lease = b.engine.lease().unwrap();
    blank(&back).unwrap();
    let read = ab.read_then(&back, &there, &whole(len), under(&lease)).unwrap();
    await_first_bytes(&back);
    lease.close().unwrap();
    blank(&cache).unwrap();
    match read.wait_timeout(PATIENCE) {
        Ok(_) => Landing::new(Pattern::new(1), 0, 0, len).check(&back).unwrap(),
        Err(error) => assert_eq!(error.kind(), ErrorKind::Closed, "{error}"),
    }
}

pub fn a_frozen_writer_whose_lease_is_closed_lands_nothing_on_waking(bed: &Bed) {
    let (side, mut actor) = (bed.first(&[]), bed.actor(&[]));
    let (cache, other) = (side.blank(bed.budget.bytes / 2), side.blank(4096));
    assert_eq!(actor.connect(side.engine.address()), bed.transport());
    let lease = side.engine.lease().unwrap();
    let id = u128::from_le_bytes(*lease.id().as_bytes());
    actor.order(&["flood-leased", cache.name(), &id.to_string()]);
    await_first_bytes(&cache);
    actor.process.stop();
    if let Err(error) = lease.close() {
        // The one exception: frozen inside a copy into memory that it maps.
        assert!(bed.is_mapped() && error.kind() == ErrorKind::Timeout, "{error}");
        actor.process.resume();
        close_patiently(|| lease.close());
    }
    blank(&cache).unwrap();
    actor.process.resume();
    let error = actor.flood_error();
    assert!(error.starts_with("Closed") && error.contains("lease"), "{error}");
    actor.round_trip(other.name());
    assert_stays_blank(bed, &cache);
}
