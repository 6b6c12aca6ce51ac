//! What particular NICs and fabrics need.

use ferrywire_transport::Direction::Write;
use ferrywire_transport::verbs::sys::ACCESS_RELAXED_ORDERING;
use ferrywire_transport::{Block, Options, Vendor};

use crate::gpu::{Gpu, gpu, on_gpu};
use crate::harness::*;
use crate::links::round_trip;
use crate::model::{Lab, PENSANDO, Traits};

#[test]
fn ionic_gathers_two_segments_though_it_reports_more() {
    let lab = Lab::pair(Traits::ionic());
    let mut ends = lab.ends("rc", &Options { relaxed_ordering: false, ..Options::default() });
    let [source, target] =
        [&ends.near_side, &ends.far_side].map(|side| Buffer::new(side, vec![0; 9000]));
    let blocks: Vec<_> = (0..8).map(|at| Block::new((7 - at) * 1000, at * 1000, 1000)).collect();
    ends.transfer(Write, &source, &target, &blocks).unwrap();
    assert_eq!(lab.fabric().counts.requests, 4);
}

#[test]
fn two_nics_use_the_features_that_both_have() {
    let nic = |ece| Traits { ece, ..Traits::default() };
    for (nics, agreed) in [
        ([nic(0b0111), nic(0b1101)], 0b0101),
        ([nic(0b01), nic(0b10)], 0),
        ([nic(0b11), nic(0)], 0),
        ([nic(0), nic(0b11)], 0),
        ([nic(0b11), Traits { vendor: PENSANDO, ..nic(0b11) }], 0),
    ] {
        let lab = Lab::new(&nics);
        let mut ends = lab.ends("rc", &Options::default());
        round_trip(&mut ends, 5000, 500, 1);
        assert!(lab.fabric().pairs.values().all(|pair| pair.ece == agreed), "{agreed:#b}");
    }
}

#[test]
fn no_features_are_used_with_the_first_release() {
    let lab = Lab::pair(Traits { ece: 0b11, ..Traits::default() });
    let [near_side, far_side] = [0, 1].map(|side| lab.provider("rc", side, &Options::default()));
    let route = route(&*near_side, &*far_side, 0);
    let (offered, offer) = near_side.offer(&route).unwrap();
    let (far, answer) = far_side.answer(&reversed(&route), as_first_release(&offer)).unwrap();
    let mut ends = Ends { near: offered.complete(&answer).unwrap(), far, near_side, far_side };
    round_trip(&mut ends, 5000, 500, 1);
    assert!(lab.fabric().pairs.values().all(|pair| pair.ece == 0));
}

#[test]
fn infiniband_works_within_a_subnet_and_across_a_router() {
    for subnets in [[1, 1], [1, 2]] {
        let nic = |subnet| Traits { infiniband: true, subnet: Some(subnet), ..Traits::default() };
        let lab = Lab::new(&subnets.map(nic));
        let mut ends = lab.ends("rc", &Options::default());
        round_trip(&mut ends, 5000, 500, 1);
        ends.exchange([5000, 5000], 2);
        assert_eq!(ends.near_side.ports()[0].addresses.len(), 2, "GID 0 is still offered");
    }
}

#[test]
fn firmware_with_only_relaxed_keys_serves_all_but_an_amd_gpu() {
    let lab = Lab::pair(Traits { required: ACCESS_RELAXED_ORDERING, ..Traits::default() });
    let mut ends = lab.ends("rc", &Options::default());
    round_trip(&mut ends, 5000, 500, 1);
    ends.exchange([5000, 5000], 2);
    on_gpu(&lab, &ends.far_side, gpu(true)).unwrap();
    // Nothing could prove that writes have landed there.
    let amd = Gpu { vendor: Vendor::Amd, pool: Some(0), ..gpu(true) };
    assert_mentions(&on_gpu(&lab, &ends.far_side, amd).err().unwrap(), &[&lab.name(1)]);
}

#[test]
fn by_default_a_queue_pair_outlasts_two_seconds_of_congestion() {
    let lab = Lab::pair(Traits::default());
    let _ends = lab.ends("rc", &Options::default());
    let set = lab.fabric().pair(17).attributes;
    let nanoseconds = (4096u64 << set.timeout) * (u64::from(set.retry_cnt) + 1);
    assert!((2_000_000_000..3_000_000_000).contains(&nanoseconds));
}
