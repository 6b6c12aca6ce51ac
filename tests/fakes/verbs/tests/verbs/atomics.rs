//! Additions by the NIC of a word's owner.

use std::sync::Arc;

use ferrywire_transport::verbs::sys::ACCESS_REMOTE_ATOMIC;
use ferrywire_transport::{ErrorKind, Memory, Options, Transport};

use crate::harness::*;
use crate::model::{Lab, Traits};

fn words(side: &Arc<dyn Transport>, count: usize) -> Buffer {
    let bytes = vec![0; 8 * count];
    let memory = Memory { nic_atomics: true, ..memory(bytes.as_ptr(), bytes.len()) };
    Buffer { registration: side.register(&memory).unwrap().unwrap(), bytes }
}

fn additions_yield_each_old_value_in_order(site: &dyn Site, options: &Options) {
    const STEP: u64 = (1 << 40) + 3;
    const COUNT: u64 = 1100;
    let mut ends = site.ends("rc", options);
    assert!(ends.near.capabilities().atomics && ends.far.capabilities().atomics);
    let target = words(&ends.far_side, 3);
    let key = ends.key(&target);
    let (mut posted, mut taken) = (0, 0);
    while taken < COUNT {
        while posted < COUNT && ends.near.fetch_add(&key, 8, STEP).unwrap() {
            posted += 1;
        }
        let reported = ends.near.poll().unwrap();
        for _ in 0..reported {
            assert_eq!(ends.near.take_fetched(), taken * STEP);
            taken += 1;
        }
        if reported == 0 {
            doze(&mut [(&mut *ends.near, false)]);
        }
    }
    assert_eq!(target.bytes, [0, COUNT * STEP, 0].map(u64::to_ne_bytes).as_flattened());
}

#[test]
fn additions_are_in_memory_when_reported_whichever_queue_fills() {
    for depth in [4, 2048] {
        let options = Options { queue_depth: Some(depth), ..Options::default() };
        additions_yield_each_old_value_in_order(&Lab::pair(Traits::default()), &options);
    }
}

#[test]
#[ignore = "needs the RDMA virtual machine"]
fn additions_work_in_vm() {
    additions_yield_each_old_value_in_order(&SoftRoce, &Options::default());
}

#[test]
fn a_region_that_did_not_ask_for_atomics_refuses_them() {
    let lab = Lab::pair(Traits::default());
    let mut ends = lab.ends("rc", &Options::default());
    let target = Buffer::new(&ends.far_side, vec![0; 8]);
    assert_eq!(target.registration.atomic_ports(), [0; 0]);
    let key = ends.key(&target);
    assert!(ends.near.fetch_add(&key, 0, 1).unwrap());
    assert_eq!(failure_of(&mut *ends.near).kind(), ErrorKind::Refused { post: 0 });
    assert_eq!(target.bytes, [0; 8]);
}

#[test]
fn one_working_nic_with_atomics_gets_the_right_and_no_other() {
    let lab =
        Lab::new(&[false, true, true, true].map(|atomics| Traits { atomics, ..Traits::default() }));
    let side = lab.open_all("rc", &Options::default()).unwrap();
    lab.set_active(1, false);
    side.ports();
    let target = words(&side, 1);
    assert_eq!(target.registration.atomic_ports(), [2]);
    let has_right = |nic: usize| {
        let fabric = lab.fabric();
        fabric.nics[nic].regions.iter().flatten().any(|it| it.access & ACCESS_REMOTE_ATOMIC != 0)
    };
    assert_eq!([0, 1, 2, 3].map(has_right), [false, false, true, false]);
}

#[test]
fn a_link_has_atomics_only_if_both_nics_do() {
    let lab = Lab::new(&[true, false].map(|atomics| Traits { atomics, ..Traits::default() }));
    let mut ends = lab.ends("rc", &Options::default());
    assert!(!ends.near.capabilities().atomics && !ends.far.capabilities().atomics);
    let target = words(&ends.far_side, 1);
    assert_eq!(target.registration.atomic_ports(), [0; 0]);
    let key = ends.key(&target);
    assert_mentions(&ends.near.fetch_add(&key, 0, 1).unwrap_err(), &["no atomics"]);
}

#[test]
fn the_first_releases_offer_and_key_still_work() {
    let lab = Lab::pair(Traits::default());
    let [near_side, far_side] = [0, 1].map(|side| lab.provider("rc", side, &Options::default()));
    let route = route(&*near_side, &*far_side, 0);
    let (offered, offer) = near_side.offer(&route).unwrap();
    let (far, answer) = far_side.answer(&reversed(&route), as_first_release(&offer)).unwrap();
    let near = offered.complete(as_first_release(&answer)).unwrap();
    assert!(!near.capabilities().atomics && !far.capabilities().atomics);

    let mut ends = Ends { near, far, near_side, far_side };
    let source = Buffer::new(&ends.near_side, pattern(99, 1));
    let target = Buffer::new(&ends.far_side, vec![0; 99]);
    let old: FirstKey = postcard::from_bytes(&target.registration.key()).unwrap();
    let key = ends.near.import_key(&postcard::to_stdvec(&old).unwrap()).unwrap();
    ends.run(source.post(ferrywire_transport::Direction::Write, &key), &whole(99)).unwrap();
    assert_eq!(target.bytes, source.bytes);
}
