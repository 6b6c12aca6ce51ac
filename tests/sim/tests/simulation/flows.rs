//! TCP between hosts: how many flows it takes, and how much it keeps in flight. All times are virtual.

use std::collections::VecDeque;
use std::time::Duration;

use ferrywire::Block;
use ferrywire_sim::{Layout, Path, PathId, World};
use ferrywire_test_support::Random;

use crate::rails::Bench;

const MIB: u64 = 1 << 20;
const SECOND: Duration = Duration::from_secs(1);
/// Slow, so that virtual seconds take few bytes.
const LINK: f64 = 250e6;
const SIZE: u64 = 8 * MIB;
const WHOLE: [Block; 1] = [Block::new(0, 0, SIZE)];

/// With the chunks and the first window of `tcp`.
fn hosts(path: Path) -> Layout {
    let mut layout = Layout::rails("tcp", 0);
    layout.paths.insert(PathId::Socket(0), path);
    let limits = &mut layout.limits;
    limits.stream_buffer = 1 << 20;
    (limits.chunk, limits.window, limits.crosses_network) = (MIB, 8 * MIB, true);
    layout
}

fn capped(share: f64) -> Layout {
    let delay = Duration::from_micros(50);
    hosts(Path {
        bytes_per_second: LINK,
        link_bytes_per_second: LINK * share,
        delay,
        ..Path::default()
    })
}

fn flows(bench: &Bench) -> usize {
    bench.world.links() / 2
}

#[test]
fn capped_flows_are_added_until_the_link_is_full_and_an_idle_peer_keeps_one() {
    for host in 0..2 {
        let mut bench = Bench::on(World::new(0, capped(1.0 / 16.0)).unwrap(), host, SIZE);
        bench.rate(&WHOLE, 24);
        let share = bench.rate(&WHOLE, 8) / LINK;
        println!("flows capped at a sixteenth: {share:.3} of the link, on {}", flows(&bench));
        assert!(share >= 0.8, "{share}");

        bench.world.run_for(4 * SECOND);
        assert_eq!(flows(&bench), 1);
        for peer in &bench.world.peers {
            let stats = peer.stats();
            assert_eq!((stats.rails.len(), stats.rails[0].failures), (1, 0));
            assert_eq!(stats.counters.failovers, 0);
        }
        assert!(bench.carried()["socket 0"] >= 32 * SIZE);

        // The count is remembered, so the next burst does not start from one.
        bench.write(&[Block::new(0, 0, MIB)]);
        assert!(flows(&bench) >= 16);
    }
}

#[test]
fn where_one_flow_fills_the_link_no_more_stay() {
    let mut bench = Bench::new(capped(1.0), SIZE);
    let share = bench.rate(&WHOLE, 24) / LINK;
    assert!(share >= 0.95 && flows(&bench) == 1, "{share} on {}", flows(&bench));
    assert!(bench.world.dials(PathId::Socket(0)) <= 3);
}

#[test]
fn within_a_host_and_for_light_loads_there_is_one_flow() {
    for (crosses_network, len) in [(false, MIB), (true, 16 << 10)] {
        let mut layout = capped(0.01);
        layout.limits.crosses_network = crosses_network;
        let mut bench = Bench::new(layout, MIB);
        bench.rate(&[Block::new(0, 0, len)], 20);
        assert_eq!(bench.world.dials(PathId::Socket(0)), 1);
    }
}

#[test]
fn a_slow_flow_does_not_hold_up_the_rest() {
    let mut bench = Bench::new(capped(1.0 / 4.0), SIZE);
    bench.rate(&WHOLE, 32);
    // A whole transfer ends only with its last chunk, on whichever flow.
    let one_by_one = |bench: &mut Bench| (0..8).map(|_| bench.rate(&WHOLE, 1)).sum::<f64>() / 8.0;
    let before = one_by_one(&mut bench);
    bench.world.slow_newest_link(LINK / 100.0);
    bench.rate(&WHOLE, 4);
    let share = one_by_one(&mut bench) / before;
    println!("with one of {} flows slow: {share:.3} of the rate before", flows(&bench));
    assert!(share >= 0.7, "{share}");
}

#[test]
fn flows_that_are_reset_come_back_and_lose_nothing() {
    for seed in 0..2 {
        let mut random = Random(seed);
        let world = World::new(seed, capped(1.0 / 4.0)).unwrap();
        let mut bench = Bench::on(world, seed as usize % 2, SIZE);
        bench.rate(&WHOLE, 16);
        for _ in 0..6 {
            let write = bench.start(&WHOLE);
            bench.world.run_for(random.up_to(Duration::from_millis(20)));
            bench.world.reset_link(random.below(64));
            assert_eq!(bench.world.wait(&write).unwrap(), SIZE);
            bench.check(&WHOLE);
            bench.world.run_for(SECOND);
        }
        assert!(bench.rate(&WHOLE, 8) >= 0.7 * LINK);
        assert!(bench.world.peers[0].stats().counters.failovers > 0);
    }
}

#[test]
fn a_socket_that_is_down_as_the_peer_turns_idle_is_neither_fatal_nor_missed_afterwards() {
    for place in [0, 1] {
        let mut bench = Bench::new(capped(1.0 / 4.0), SIZE);
        bench.rate(&WHOLE, 8);
        // Sooner before the flows go than the socket is redialled.
        bench.world.run_for(Duration::from_millis(2990));
        assert!(flows(&bench) >= 4);
        bench.world.reset_link(place);
        bench.world.run_for(SECOND);
        bench.write(&[Block::new(0, 0, 8)]);
        assert_eq!(flows(&bench), 1);
        for peer in &bench.world.peers {
            let rails = peer.stats().rails;
            assert!(matches!(&rails[..], [only] if only.up && only.failures == 1), "{rails:?}");
        }
    }
}

#[test]
fn one_flows_window_grows_to_a_long_path() {
    const SIZE: u64 = 32 * MIB;
    let delay = Duration::from_millis(10);
    let mut layout = hosts(Path { bytes_per_second: 1.25e9, delay, ..Path::default() });
    layout.limits.stream_buffer = usize::MAX;
    let mut bench = Bench::new(layout, SIZE);
    let share = bench.rate(&[Block::new(0, 0, SIZE)], 8) / 1.25e9;
    assert_eq!(flows(&bench), 1);
    // The first window alone would give a third.
    assert!(share >= 0.7, "{share}");
}

#[test]
fn a_hundred_gigabits_fill_a_path_of_ten_milliseconds() {
    const SIZE: u64 = 64 * MIB;
    let mut layout = hosts(Path { delay: Duration::from_millis(5), ..Path::default() });
    // Linux's default buffer of 4 MiB for each round trip. The model frees its own after one way.
    layout.limits.stream_buffer = 2 << 20;
    layout.turn_every = Duration::from_micros(250);
    let mut bench = Bench::new(layout, SIZE);
    let whole = [Block::new(0, 0, SIZE)];
    let mut running: VecDeque<_> = (0..8).map(|_| bench.start(&whole)).collect();
    let mut rate_of = |count: u64| {
        let arrived = |world: &World| world.peers[1].stats().counters.bytes_served;
        let (start, before) = (bench.world.now(), arrived(&bench.world));
        for _ in 0..count {
            bench.world.wait(&running.pop_front().unwrap()).unwrap();
            running.push_back(bench.start(&whole));
        }
        (arrived(&bench.world) - before) as f64 / (bench.world.now() - start).as_secs_f64()
    };
    // Until the trial of twice as many flows is over.
    rate_of(80);
    let share = rate_of(16) / 12.5e9;
    println!("10 ms round trip: {share:.3} of the link, on {} flows", flows(&bench));
    bench.check(&whole);
    assert!(share >= 0.9, "{share}");
}
