//! A post is reported only once its bytes are in memory, and GPU memory registers by either route.

use ferrywire_transport::Direction::{Read, Write};
use ferrywire_transport::verbs::sys::ACCESS_RELAXED_ORDERING;
use ferrywire_transport::{Block, ErrorKind, Options, Position, Slices, Vendor};

use crate::gpu::{Gpu, LEN, gpu, on_gpu};
use crate::harness::*;
use crate::model::{Lab, Traits};

#[test]
fn writes_and_reads_are_in_gpu_memory_when_reported_by_either_route() {
    for (exports, direction) in [(true, Write), (true, Read), (false, Write), (false, Read)] {
        let lab = Lab::pair(Traits { driver: None, ..Traits::default() });
        lab.fabric().peer_memory = !exports;
        let mut ends = lab.ends("rc", &Options::default());
        let sides = [&ends.near_side, &ends.far_side];
        let source = Buffer::new(sides[usize::from(direction == Read)], pattern(LEN, 1));
        let (pool, start) =
            on_gpu(&lab, sides[usize::from(direction == Write)], gpu(exports)).unwrap();
        let (local, remote) = if direction == Write { (&source, &pool) } else { (&pool, &source) };
        for at in [0, LEN as u64 / 2] {
            ends.transfer(direction, local, remote, &[Block::new(at, at, LEN as u64 / 2)]).unwrap();
        }
        assert!(pool.bytes[start..][..LEN] == source.bytes, "{direction:?}");
        assert_eq!(pool.bytes.iter().filter(|&&byte| byte != 0).count(), LEN);
    }
}

#[test]
fn relaxed_writes_are_in_an_amd_gpu_when_reported_and_strict_ones_serve_if_it_is_full() {
    for (has_room, direction, depth) in [
        (true, Write, 512),
        (true, Write, 4),
        (true, Read, 512),
        (false, Write, 512),
        (false, Read, 512),
    ] {
        let lab = Lab::pair(Traits::default());
        let mut ends = lab.ends("rc", &Options { queue_depth: Some(depth), ..Options::default() });
        let sides = [&ends.near_side, &ends.far_side];
        let owner = usize::from(direction == Write);
        let source = Buffer::new(sides[1 - owner], pattern(LEN, 1));
        let amd = Gpu { vendor: Vendor::Amd, pool: has_room.then_some(0), ..gpu(true) };
        let (pool, start) = on_gpu(&lab, sides[owner], amd).unwrap();
        let (local, remote) = if direction == Write { (&source, &pool) } else { (&pool, &source) };
        let blocks: Vec<_> =
            (0..10).rev().map(|at| Block::new(at * 4000, at * 4000, 4000)).collect();
        ends.transfer(direction, local, remote, &blocks).unwrap();
        assert!(pool.bytes[start..][..LEN] == source.bytes, "{has_room} {direction:?} {depth}");
        assert_eq!(pool.bytes.iter().filter(|&&byte| byte != 0).count(), LEN);

        let fabric = lab.fabric();
        let mut regions = fabric.nics[owner].regions.iter().flatten();
        let region = regions.find(|region| region.len == LEN as u64).unwrap();
        assert_eq!(region.access & ACCESS_RELAXED_ORDERING != 0, has_room);
    }
}

#[test]
fn a_failed_gpu_registration_names_the_device_and_cause() {
    let lab = Lab::pair(Traits::default());
    let side = lab.provider("rc", 0, &Options::default());
    assert_mentions(
        &on_gpu(&lab, &side, gpu(false)).err().unwrap(),
        &[&lab.name(0), "Bad address"],
    );
}

#[test]
fn the_nic_beside_the_memory_is_nearest() {
    let lab = Lab::new(&[1000, 0].map(|numa_node| Traits { numa_node, ..Traits::default() }));
    let side = lab.open_all("rc", &Options::default()).unwrap();
    let beside_first = Gpu { pci_address: Some(lab.add_neighbour(0)), ..gpu(true) };
    let distances = on_gpu(&lab, &side, beside_first).unwrap().0.registration.distances();
    assert!(distances[0] < distances[1], "{distances:?}");

    let host = Buffer::new(&side, vec![1; 64]);
    let distances = host.registration.distances();
    let on_node_zero = ferrywire_host::numa_node_of(host.bytes.as_ptr() as usize) == Some(0);
    assert_eq!(distances[1] < distances[0], on_node_zero, "{distances:?}");
}

/// Posts a kilobyte to each named target while the NIC is stopped, and counts the reads that follow.
fn reads_behind(traits: Traits, order: &[usize]) -> usize {
    let lab = Lab::pair(traits);
    let mut ends = lab.ends("rc", &Options::default());
    let source = Buffer::new(&ends.near_side, pattern(100_000, 2));
    let targets = [(); 2].map(|()| Buffer::new(&ends.far_side, vec![0; 100_000]));
    let keys = targets.each_ref().map(|target| ends.key(target));
    lab.fabric().paused = true;
    for (at, &target) in (0..).step_by(1000).zip(order) {
        let blocks = [Block::new(at, at, 1000)];
        assert!(ends.start(
            source.post(Write, &keys[target]),
            &mut Slices::new(&blocks, Position::default(), 1000)
        ));
    }
    lab.fabric().resume();
    let mut reported = 0;
    for _ in 0..3 {
        lab.fabric().paused = true;
        reported += ends.near.poll().unwrap();
        for (at, &target) in (0..).step_by(1000).zip(&order[..reported]) {
            assert!(targets[target].bytes[at..][..1000] == source.bytes[at..][..1000]);
        }
        lab.fabric().resume();
    }
    assert_eq!(reported, order.len());
    lab.fabric().counts.reads
}

#[test]
fn one_read_serves_many_relaxed_writes_to_a_region() {
    assert_eq!(reads_behind(Traits::default(), &[0; 100]), 2);
    assert_eq!(reads_behind(Traits::default(), &[0, 0, 0, 1, 1, 0]), 4);
}

#[test]
fn strictly_ordered_host_memory_needs_no_read() {
    let rejected = ACCESS_RELAXED_ORDERING;
    assert_eq!(reads_behind(Traits { rejected, ..Traits::default() }, &[0, 1, 0]), 0);
}

#[test]
fn a_region_closed_before_the_read_behind_a_write_refuses_that_write() {
    let lab = Lab::pair(Traits::default());
    let mut ends = lab.ends("rc", &Options::default());
    let [source, target] =
        [&ends.near_side, &ends.far_side].map(|side| Buffer::new(side, vec![0; 999]));
    let key = ends.key(&target);
    let blocks = whole(999);
    for _ in 0..3 {
        ends.start(source.post(Write, &key), &mut Slices::new(&blocks, Position::default(), 999));
    }
    drop(target);
    assert_eq!(ends.near.poll().unwrap(), 1);
    assert_eq!(failure_of(&mut *ends.near).kind(), ErrorKind::Refused { post: 0 });
}
