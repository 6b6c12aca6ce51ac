//! Which queue pairs have a doorbell of their own, and what they write to it.

use ferrywire::Access;
use ferrywire_conformance::{Bed, finish, remote, whole};

use crate::encoder::symbol;

fn count(what: &str) -> i32 {
    symbol::<extern "C" fn() -> i32>(&format!("test_nic_count_{what}"))()
}

/// Writes one at a time, and gives how many whole requests and thread domains the NIC has seen.
fn write_singly(bed: &Bed) -> (i32, i32) {
    let pair = bed.pair();
    let source = pair.a.engine.register("source", vec![7; 64], Access::ReadWrite).unwrap();
    let target = pair.b.engine.register("target", vec![0; 64], Access::ReadWrite).unwrap();
    let there = remote(&pair.ab, &target);
    for _ in 0..20 {
        finish(pair.ab.write(&source, &there, &whole(64)));
    }
    let mut landed = [0; 64];
    target.read_at(0, &mut landed).unwrap();
    assert_eq!(landed, [7; 64]);
    (count("whole_requests"), count("thread_domains"))
}

case!(lone_requests_go_whole_to_a_doorbell_of_their_own, [], |bed| {
    let (whole_requests, thread_domains) = write_singly(bed);
    assert!(whole_requests > 0 && thread_domains >= 2, "{whole_requests} {thread_domains}");
});

case!(a_shared_doorbell_gets_eight_bytes, ["TEST_NIC_OWN_DOORBELLS" = "0"], |bed| {
    assert_eq!(write_singly(bed), (0, 0));
});
