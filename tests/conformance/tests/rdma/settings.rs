//! Settings and limits as an engine on `rc` meets them.

use ferrywire::{Access, ErrorKind, Region};
use ferrywire_conformance::{Bed, Memory, Side, all_blank, finish, kind_of, remote, whole};
use ferrywire_verify::{Landing, Pattern};

use crate::network::{Undo, sent_on, without_ipv4};
use crate::traffic::Traffic;
use crate::{one_rail, vm_test};

#[track_caller]
fn assert_holds(region: &Region, seed: u64) {
    Landing::new(Pattern::new(seed), 0, 0, region.len()).check(region).unwrap();
}

/// The sends that a device has received, each of which took a posted receive.
fn sends_received(device: &str) -> u64 {
    let path = format!("/sys/class/infiniband/{device}/ports/1/hw_counters/rdma_recvs");
    std::fs::read_to_string(path).unwrap().trim().parse().unwrap()
}

fn with_notifications_off_at_one_end_no_receive_is_used(bed: &Bed) {
    let count = || ["rxe0", "rxe1"].map(sends_received);
    for (notifications, uses_receives) in [("off", false), ("on", true)] {
        let before = count();
        let sent = sent_on(0);
        let a = bed.first(&[]);
        let b = bed.second(&[("notifications", notifications)]);
        let peer = bed.connect(&a, b.engine.address());
        let source = a.painted(Pattern::new(1), 100_000);
        let target = b.blank(100_000);
        finish(peer.write(&source, &remote(&peer, &target), &whole(100_000)));
        assert_holds(&target, 1);
        assert!(sent_on(0) >= sent + 100_000);
        assert_eq!(count() != before, uses_receives);
    }
}
vm_test!(with_notifications_off_at_one_end_no_receive_is_used, one_rail("rc"));

fn ports_with_different_mtus_move_large_transfers(bed: &Bed) {
    let _small = Undo::after("ip", "link set rail0b mtu 1500", "link set rail0b mtu 9000");
    let pair = bed.pair();
    for (side, other, peer) in [(&pair.a, &pair.b, &pair.ab), (&pair.b, &pair.a, &pair.ba)] {
        let source = side.painted(Pattern::new(2), 1 << 20);
        let target = other.blank(1 << 20);
        let copy = side.blank(1 << 20);
        let there = remote(peer, &target);
        finish(peer.write(&source, &there, &whole(1 << 20)));
        finish(peer.read(&copy, &there, &whole(1 << 20)));
        assert_holds(&copy, 2);
    }
    assert_eq!(pair.ab.stats().counters.failovers, 0);
}
vm_test!(ports_with_different_mtus_move_large_transfers, one_rail("rc"));

fn ports_with_only_ipv6_gids_work(bed: &Bed) {
    let _bare = ['a', 'b'].map(without_ipv4);
    let pair = bed.pair();
    Traffic::during(&pair, |traffic| traffic.crosses(&[0]));
    assert!(pair.ab.stats().rails.iter().any(|rail| rail.up && rail.name.contains("fe80::")));
}
vm_test!(ports_with_only_ipv6_gids_work, one_rail("rc"));

fn closing_regions_under_a_stream_harms_no_other_transfer(bed: &Bed) {
    let pair = bed.pair();
    let source = pair.a.painted(Pattern::new(3), 8192);
    Traffic::during(&pair, |traffic| {
        for _ in 0..4 {
            let old = pair.b.named("reused", 8192, Access::ReadWrite);
            let stale = remote(&pair.ab, &old);
            old.close().unwrap();
            let new = pair.b.named("reused", 8192, Access::ReadWrite);
            assert_eq!(kind_of(pair.ab.write(&source, &stale, &whole(8192))), ErrorKind::Closed);
            traffic.goes_on();
            assert!(all_blank(&old) && all_blank(&new));
            new.close().unwrap();
        }
    });
}
vm_test!(closing_regions_under_a_stream_harms_no_other_transfer, one_rail("rc"));

/// Lowers this process's memlock limit, from which root is exempt, until it is dropped.
struct LowLimit;

impl LowLimit {
    fn set(bytes: u64) -> Self {
        let limit = libc::rlimit { rlim_cur: bytes, rlim_max: libc::RLIM_INFINITY };
        // SAFETY: plain system calls.
        let outcomes =
            unsafe { (libc::setrlimit(libc::RLIMIT_MEMLOCK, &limit), libc::seteuid(65534)) };
        assert_eq!(outcomes, (0, 0));
        Self
    }
}

impl Drop for LowLimit {
    fn drop(&mut self) {
        let limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: libc::RLIM_INFINITY };
        // SAFETY: plain system calls.
        unsafe { (libc::seteuid(0), libc::setrlimit(libc::RLIMIT_MEMLOCK, &limit)) };
    }
}

fn a_low_memlock_limit_is_named_and_stops_only_rdma(bed: &Bed) {
    let named = bed.first(&[]);
    let [a, b] = [(); 2].map(|()| Side::open(&[("devices", "rxe0")], Memory::Registered).unwrap());
    let _limit = LowLimit::set(1 << 20);
    let error = named.engine.register("large", vec![0; 2 << 20], Access::ReadWrite).err().unwrap();
    assert_eq!(error.kind(), ErrorKind::System);
    for part in ["2097152 bytes", "is 1048576 bytes", "ulimit -l"] {
        assert!(error.to_string().contains(part), "{part} is not in: {error}");
    }
    let source = a.painted(Pattern::new(5), 2 << 20);
    let target = b.blank(2 << 20);
    let peer = a.engine.connect(b.engine.address()).unwrap();
    finish(peer.write(&source, &remote(&peer, &target), &whole(2 << 20)));
    assert_holds(&target, 5);
}
vm_test!(a_low_memlock_limit_is_named_and_stops_only_rdma, one_rail("rc"));
