//! Which NICs carry a region's bytes, on hosts with eight GPUs and eight NICs.

use std::time::Duration;

use ferrywire::Block;
use ferrywire_sim::{Condition, Layout, Path, PathId, World, beside};

use crate::lanes::{PORT, connectx};
use crate::rails::Bench;

const SIZE: u64 = 256 << 10;
const WHOLE: [Block; 1] = [Block::new(0, 0, SIZE)];

/// From GPU `here` of host 0 to GPU `there` of host 1. Each NIC reaches only its namesake.
fn isolated(here: usize, there: usize) -> Layout {
    Layout { distances: [beside(here, 8), beside(there, 8)], ..connectx(8) }
}

/// Every NIC reaches every other.
fn routed(here: usize, there: usize) -> Layout {
    let mut layout = isolated(here, there);
    let pairs = (0..8).flat_map(|from| (0..8).map(move |to| PathId::Ports(from, to)));
    layout.paths.extend(pairs.map(|pair| (pair, Path::default())));
    layout
}

fn used(bench: &Bench) -> Vec<String> {
    bench.carried().into_keys().collect()
}

fn registered(bench: &Bench) -> [Vec<usize>; 2] {
    [0, 1].map(|host| bench.world.registering_ports(host))
}

#[test]
fn every_pair_of_gpus_stays_under_its_switches_and_is_registered_nowhere_else() {
    for (here, there) in (0..8).flat_map(|here| (0..8).map(move |there| (here, there))) {
        // Whichever end writes, it is the dialler that makes the rail.
        let mut layout = routed(here, there);
        layout.limits.lanes = 1;
        let mut bench = Bench::on(World::new(0, layout).unwrap(), (here + there / 2) % 2, SIZE);
        bench.write(&WHOLE);
        assert_eq!(used(&bench), [format!("port {here} to {there}")]);
        assert_eq!(registered(&bench), [[here], [there]]);
    }
}

#[test]
fn a_pair_that_was_asked_for_gets_all_its_lanes() {
    let mut bench = Bench::new(routed(0, 5), SIZE);
    bench.write(&WHOLE);
    bench.world.run_for(Duration::from_secs(1));
    assert_eq!(bench.world.dials(PathId::Ports(0, 5)), u64::from(connectx(1).limits.lanes));
}

#[test]
fn where_rails_are_isolated_the_writer_takes_the_one_beside_the_target() {
    for (host, rail, ports) in [(0, 5, [vec![0, 5], vec![5]]), (1, 0, [vec![0], vec![0, 5]])] {
        let mut bench = Bench::on(World::new(0, isolated(0, 5)).unwrap(), host, SIZE);
        let start = bench.world.now();
        bench.write(&WHOLE);
        assert!(bench.world.now() - start < Duration::from_millis(400));
        assert_eq!(used(&bench), [format!("port {rail} to {rail}")]);
        assert_eq!(registered(&bench), ports);

        bench.world.run_for(Duration::from_secs(600));
        assert!(bench.world.dials(PathId::Ports(0, 5)) < 20);
        assert_eq!(bench.world.peers[0].stats().counters.failovers, 0);
    }
}

#[test]
fn when_the_nic_beside_both_gpus_fails_the_next_nearest_take_over_natively() {
    let mut bench = Bench::new(isolated(2, 2), SIZE);
    bench.write(&WHOLE);
    bench.world.set(PathId::Ports(2, 2), Condition::Down);
    let (streamed, start) = (bench.world.peers[1].stats().counters.bytes_served, bench.world.now());
    bench.write(&WHOLE);
    assert_eq!(bench.world.peers[1].stats().counters.bytes_served, streamed);
    assert!(bench.world.now() - start < Duration::from_millis(400));
    bench.rate(&WHOLE, 8);
    assert_eq!(used(&bench), [0, 1, 2, 3].map(|port| format!("port {port} to {port}")));
    assert_eq!(registered(&bench)[0], [0, 1, 2, 3]);
}

#[test]
fn where_no_further_nic_takes_a_region_a_stream_carries_it() {
    let mut bench = Bench::new(isolated(0, 5), SIZE);
    (0..16).for_each(|port| bench.world.fill_port(port / 8, port % 8));
    bench.write(&WHOLE);
    assert_eq!(bench.world.peers[1].stats().counters.bytes_served, SIZE);
}

fn host_memory() -> Layout {
    let on_socket = |socket| (0..8).map(|port| if port / 4 == socket { 3 } else { 5 }).collect();
    Layout { distances: [on_socket(0), on_socket(0)], ..connectx(8) }
}

#[test]
fn a_far_nic_that_cannot_register_host_memory_is_left_out() {
    let mut world = World::new(0, host_memory()).unwrap();
    world.fill_port(0, 6);
    world.fill_port(1, 7);
    let mut bench = Bench::on(world, 0, 32 << 20);
    bench.write(&[Block::new(0, 0, 32 << 20)]);
    assert_eq!(used(&bench), [0, 1, 2, 3, 4, 5].map(|port| format!("port {port} to {port}")));
}

#[test]
fn one_host_region_fills_eight_ports_as_far_as_the_link_between_the_sockets_allows() {
    const SIZE: u64 = 64 << 20;
    let blocks: Vec<_> =
        (0..SIZE >> 16).map(|at| Block::new(at << 16, SIZE - ((at + 1) << 16), 1 << 16)).collect();
    for far_rate in [PORT, PORT / 3.0] {
        let mut layout = host_memory();
        for port in 4..8 {
            layout.paths.get_mut(&PathId::Ports(port, port)).unwrap().bytes_per_second = far_rate;
        }
        let mut bench = Bench::new(layout, SIZE);
        bench.rate(&blocks, 2);
        let share = bench.rate(&blocks, 4) / (4.0 * PORT + 4.0 * far_rate);
        println!("far ports at {far_rate:e}: {share:.3} of the sum");
        assert!(share >= 0.9, "{share}");
    }
}

#[test]
fn a_light_load_on_host_memory_stays_on_its_own_socket() {
    let mut bench = Bench::new(host_memory(), SIZE);
    for len in [8, 4096, 64 << 10, SIZE].into_iter().cycle().take(40) {
        bench.write(&[Block::new(0, 0, len)]);
    }
    assert_eq!(used(&bench), [0, 1, 2, 3].map(|port| format!("port {port} to {port}")));
}
