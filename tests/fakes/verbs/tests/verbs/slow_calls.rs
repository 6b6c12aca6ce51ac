//! Other peers wait for a link's turn, so the slow kernel calls happen on the provider's thread.

use ferrywire_transport::Direction::{Read, Write};
use ferrywire_transport::verbs::sys;
use ferrywire_transport::{Options, Position, Slices};

use crate::gpu::{LEN, gpu, on_gpu};
use crate::harness::*;
use crate::model::{Call, Lab, Traits};

#[test]
fn a_link_works_while_its_port_is_queried_and_then_learns_the_answer() {
    let lab = Lab::pair(Traits::ionic());
    let mut ends = lab.ends("rc", &Options::default());
    let source = Buffer::new(&ends.near_side, pattern(5000, 1));
    let target = Buffer::new(&ends.far_side, vec![0; 5000]);
    lab.calls.forget();
    lab.calls.hold(&[Call::QueryPort]);
    lab.raise(0, sys::EVENT_GID_CHANGE);
    // The other NIC is queried with no event, within a second.
    assert!(lab.calls.come_to_wait(2));
    ends.near.check().and(ends.far.check()).unwrap();
    ends.transfer(Write, &source, &target, &whole(5000)).unwrap();
    assert!(source.bytes == target.bytes);

    lab.set_active(0, false);
    lab.calls.release();
    assert_mentions(&failure_of(&mut *ends.near), &["port went down"]);
    assert_eq!(lab.calls.made_by_this_thread(), []);
}

#[test]
fn the_first_read_into_a_gpu_waits_for_its_loopback_without_blocking() {
    let lab = Lab::pair(Traits::default());
    let mut ends = lab.ends("rc", &Options::default());
    let source = Buffer::new(&ends.far_side, pattern(LEN, 1));
    let (target, start) = on_gpu(&lab, &ends.near_side, gpu(true)).unwrap();
    let (key, blocks) = (ends.key(&source), whole(LEN));
    lab.calls.forget();
    lab.calls.hold(&[Call::CreateQp]);
    let mut slices = Slices::new(&blocks, Position::default(), u64::MAX);
    assert!(ends.start(target.post(Read, &key), &mut slices));
    assert!(lab.calls.come_to_wait(1));
    assert_eq!(ends.near.poll().unwrap(), 0);

    lab.calls.release();
    while ends.near.poll().unwrap() == 0 {
        doze(&mut [(&mut *ends.near, false)]);
    }
    assert!(target.bytes[start..][..LEN] == source.bytes);
    drop(ends.near);
    assert_eq!(lab.calls.made_by_this_thread(), [Call::DestroyQp]);
}

#[test]
fn dropping_a_link_destroys_its_queue_pair_and_leaves_the_rest_to_the_provider() {
    for name in ["rc", "uc"] {
        let lab = Lab::pair(Traits::default());
        let Ends { near, far, near_side, far_side } = lab.ends(name, &Options::default());
        lab.calls.forget();
        lab.calls.hold(&[Call::DestroyCq, Call::Deregister]);
        drop((near, far));
        assert!(lab.fabric().pairs.is_empty());
        assert_eq!(lab.calls.made_by_this_thread(), [Call::DestroyQp; 2]);
        assert!(lab.calls.come_to_wait(2));
        lab.calls.release();
        drop((near_side, far_side));
        assert_eq!(lab.fabric().objects, 0);
    }
}

#[test]
fn a_gid_table_is_read_again_only_after_an_event() {
    let lab = Lab::pair(Traits::default());
    let side = lab.provider("rc", 0, &Options { gid_index: Some(3), ..Options::default() });
    let has_address = || !side.ports()[0].addresses.is_empty();
    // This reading also confirms the first, which is otherwise done after a while.
    lab.raise(0, sys::EVENT_GID_CHANGE);
    assert!(has_address());
    lab.move_gid(0, 11);
    assert!(has_address());
    lab.raise(0, sys::EVENT_GID_CHANGE);
    assert!(!has_address());
}
