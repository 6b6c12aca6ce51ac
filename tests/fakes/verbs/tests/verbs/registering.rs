//! Which NICs a region is registered with, and what that costs them.

use std::sync::Arc;

use ferrywire_transport::Direction::Write;
use ferrywire_transport::verbs::sys::ACCESS_REMOTE_ATOMIC;
use ferrywire_transport::{Memory, Options, Position, Registration, Slices, Transport};

use crate::gpu::{Gpu, LEN, gpu, on_gpu};
use crate::harness::*;
use crate::model::{Call, Lab, Traits};

/// NICs in pairs under PCI switches, on two sockets.
fn host(nics: usize) -> Lab {
    let nic = |index: usize| Traits {
        switch: Some(index / 2),
        numa_node: (2 * index / nics) as u32,
        ..Traits::default()
    };
    Lab::new(&(0..nics).map(nic).collect::<Vec<_>>())
}

fn open(lab: &Lab) -> Arc<dyn Transport> {
    let side = lab.open_all("rc", &Options::default()).unwrap();
    lab.calls.forget();
    side
}

fn beside(lab: &Lab, nic: usize) -> Gpu {
    Gpu { pci_address: Some(lab.add_neighbour(nic)), ..gpu(true) }
}

fn covered(side: &Arc<dyn Transport>, registration: &dyn Registration) -> Vec<usize> {
    (0..side.ports().len()).filter(|&port| registration.covers(port)).collect()
}

fn refuse_regions(lab: &Lab, nics: &[usize]) {
    nics.iter().for_each(|&nic| lab.fabric().nics[nic].traits.pages = 0);
}

fn link(side: &Arc<dyn Transport>, from: usize, to: usize) -> Ends {
    Ends::along(side.clone(), side.clone(), &route_between(&**side, from, &**side, to))
}

#[test]
fn gpu_memory_costs_one_registration_on_each_nearest_nic_and_none_elsewhere() {
    for nics in [8, 32] {
        let lab = host(nics);
        let side = open(&lab);
        refuse_regions(&lab, &[0, 7]);
        let (region, _) = on_gpu(&lab, &side, beside(&lab, 2)).unwrap();
        assert_eq!(lab.calls.nics_of(Call::Register), [2, 3]);
        assert_eq!(covered(&side, &*region.registration), [2, 3]);
        let distances = region.registration.distances();
        assert_eq!(distances.len(), nics);
        assert!(distances[3] < distances[0] && distances[0] < distances[nics - 1], "{distances:?}");
    }
}

#[test]
fn nics_register_at_the_same_time() {
    let lab = host(8);
    let side = open(&lab);
    let at_once = |count, register: &(dyn Fn() + Sync)| {
        lab.calls.hold(&[Call::Register]);
        std::thread::scope(|scope| {
            scope.spawn(register);
            let all_came = lab.calls.come_to_wait(count);
            lab.calls.release();
            all_came
        })
    };
    assert!(at_once(8, &|| drop(Buffer::new(&side, vec![0; 5000]))));
    assert!(at_once(2, &|| drop(on_gpu(&lab, &side, beside(&lab, 5)).unwrap())));
}

#[test]
fn gpu_memory_falls_to_the_next_nearest_only_if_all_the_nearest_fail_or_are_down() {
    for (refusing, down, expected) in [
        (&[2][..], &[][..], &[3][..]),
        (&[], &[2], &[3]),
        (&[2, 3], &[], &[0, 1]),
        (&[2], &[3], &[0, 1]),
        (&[0, 1], &[2, 3], &[4, 5, 6, 7]),
        (&[], &[0, 1, 2, 3, 4, 5, 6, 7], &[2, 3]),
    ] {
        let lab = host(8);
        let side = open(&lab);
        refuse_regions(&lab, refusing);
        down.iter().for_each(|&nic| lab.set_active(nic, false));
        side.ports();
        let (region, _) = on_gpu(&lab, &side, beside(&lab, 2)).unwrap();
        assert_eq!(covered(&side, &*region.registration), expected, "{refusing:?} {down:?}");
    }
}

#[test]
fn when_no_nic_takes_gpu_memory_the_error_is_the_nearests() {
    let lab = host(4);
    let side = open(&lab);
    refuse_regions(&lab, &[0, 1, 2, 3]);
    assert_mentions(&on_gpu(&lab, &side, beside(&lab, 2)).err().unwrap(), &[&lab.name(2)]);
}

#[test]
fn host_memory_goes_without_a_nic_that_fails_and_gains_it_later() {
    let lab = host(4);
    let side = open(&lab);
    refuse_regions(&lab, &[1]);
    let region = Buffer::new(&side, vec![0; 5000]).registration;
    assert_eq!(covered(&side, &*region), [0, 2, 3]);
    assert_mentions(&region.extend(1).unwrap_err(), &[&lab.name(1)]);
    assert_mentions(&region.extend(4).unwrap_err(), &["no RDMA port 4"]);
    lab.fabric().nics[1].traits.pages = u64::MAX;
    region.extend(1).unwrap();
    assert_eq!(covered(&side, &*region), [0, 1, 2, 3]);
}

#[test]
fn a_port_that_is_not_covered_is_an_error_until_the_region_is_extended() {
    let lab = host(4);
    let side = open(&lab);
    let source = Buffer::new(&side, pattern(LEN, 1));
    let (target, start) = on_gpu(&lab, &side, beside(&lab, 2)).unwrap();
    let first_key = target.registration.key();
    let mut far_way = link(&side, 1, 0);
    assert_mentions(&far_way.near.import_key(&first_key).unwrap_err(), &["has not registered"]);
    let (key, blocks) = (far_way.key(&source), whole(LEN));
    let mut slices = Slices::new(&blocks, Position::default(), u64::MAX);
    // SAFETY: the memory outlives the link.
    let posted = unsafe { far_way.near.post(target.post(Write, &key), &mut slices) };
    assert_mentions(&posted.unwrap_err(), &["not registered"]);
    assert_eq!(lab.fabric().counts.requests, 0);

    // The first release refuses a part whose shift is 64 or more.
    let parts: FirstKey = postcard::from_bytes(&first_key).unwrap();
    let is_accepted: Vec<_> = parts.iter().map(|((_, shift, _), _)| *shift < 64).collect();
    assert_eq!(is_accepted, [false, false, true, true]);

    lab.calls.forget();
    [0, 0, 2].into_iter().try_for_each(|port| target.registration.extend(port)).unwrap();
    assert_eq!(lab.calls.nics_of(Call::Register), [0]);
    far_way.transfer(Write, &source, &target, &whole(LEN / 2)).unwrap();
    assert!(target.bytes[start..][..LEN / 2] == source.bytes[..LEN / 2]);

    let mut near_way = link(&side, 1, 2);
    let key = near_way.near.import_key(&first_key).unwrap();
    near_way.run(source.post(Write, &key), &blocks).unwrap();
    assert!(target.bytes[start..][..LEN] == source.bytes);
}

#[test]
fn atomics_go_to_the_best_nic_that_takes_the_region_and_never_to_a_later_one() {
    let lab = host(4);
    let side = open(&lab);
    refuse_regions(&lab, &[0]);
    let word = Box::new(0u64);
    let memory = Memory { nic_atomics: true, ..memory((&raw const *word).cast(), 8) };
    let region = side.register(&memory).unwrap().unwrap();
    lab.fabric().nics[0].traits.pages = u64::MAX;
    region.extend(0).unwrap();
    let has_right = |&nic: &usize| {
        let fabric = lab.fabric();
        fabric.nics[nic].regions.iter().flatten().any(|it| it.access & ACCESS_REMOTE_ATOMIC != 0)
    };
    assert_eq!(region.atomic_ports().len(), 1);
    assert_ne!(region.atomic_ports(), [0]);
    assert_eq!((0..4).filter(has_right).collect::<Vec<_>>(), region.atomic_ports());
}

#[test]
fn a_nic_that_is_out_of_pages_asks_for_huge_ones() {
    let lab = Lab::new(&[Traits::ionic()]);
    let side = open(&lab);
    // The model touches no byte of it.
    let large = memory((1usize << 30) as *const u8, 5 << 30);
    assert_mentions(&side.register(&large).err().unwrap(), &[&lab.name(0), "huge pages"]);
    lab.fabric().huge_pages = Some(21);
    assert!(side.register(&large).unwrap().is_some());
}

#[test]
fn gpu_memory_keeps_its_large_pages_wherever_its_dmabuf_starts() {
    const LARGE_PAGE: usize = 2 << 20;
    let lab = Lab::new(&[Traits::default()]);
    let side = open(&lab);
    // CUDA exports from the small page on which the region starts.
    let exported = (1 << 40) + 5 * 4096;
    let len = 64 * LARGE_PAGE;
    lab.fabric().gpu = exported..exported + len + 4096;
    let device = Arc::new(Gpu { offset: 256, ..gpu(true) });
    let memory = Memory { device: Some(device), ..memory((exported + 256) as *const u8, len) };
    let _region = side.register(&memory).unwrap();
    let fabric = lab.fabric();
    let region = fabric.nics[0].regions.iter().flatten().find(|it| it.on_gpu).unwrap();
    assert_eq!((region.iova as usize % LARGE_PAGE, region.pages), (5 * 4096 + 256, 65));
}
