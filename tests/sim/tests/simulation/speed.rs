//! The scheduler on modelled rails. All times are virtual.

use std::time::Duration;

use ferrywire::Block;
use ferrywire_sim::{Condition, Layout, PathId};

use crate::rails::{Bench, rail_bytes};

const SIZE: u64 = 64 << 20;
const RAIL: f64 = 12.5e9;

/// Bytes a second, one transfer at a time, after one in which the rails are measured.
fn bandwidth(layout: Layout, blocks: &[Block]) -> f64 {
    let mut bench = Bench::new(layout, SIZE);
    bench.write(blocks);
    let start = bench.world.now();
    let bytes = bench.write(blocks) + bench.write(blocks);
    bytes as f64 / (bench.world.now() - start).as_secs_f64()
}

fn workloads() -> [Vec<Block>; 2] {
    let count = SIZE >> 15;
    [
        vec![Block::new(0, 0, SIZE)],
        (0..count).map(|at| Block::new(at << 15, (count - 1 - at) << 15, 1 << 15)).collect(),
    ]
}

#[test]
fn eight_equal_rails_give_nearly_eight_times_one() {
    for blocks in workloads() {
        let ratio =
            bandwidth(Layout::rails("rc", 8), &blocks) / bandwidth(Layout::rails("rc", 1), &blocks);
        println!("eight rails: {ratio:.2} times one");
        assert!(ratio >= 7.5, "{ratio}");
    }
}

#[test]
fn a_slow_rail_takes_less_and_never_sets_the_pace() {
    for blocks in workloads() {
        let mut layout = Layout::rails("rc", 8);
        layout.paths.get_mut(&PathId::Ports(3, 3)).unwrap().bytes_per_second = RAIL / 10.0;
        let share = bandwidth(layout, &blocks) / (7.1 * RAIL);
        println!("one rail at a tenth: {share:.3} of the sum");
        assert!(share >= 0.9, "{share}");
    }
}

#[test]
fn failover_after_a_reported_failure_is_quick() {
    for rail in 0..2 {
        let mut bench = Bench::new(Layout::rails("rc", 2), 8 << 20);
        let transfer = bench.start(&[Block::new(0, 0, 8 << 20)]);
        bench.world.run_for(Duration::from_micros(50));
        let start = bench.world.now();
        bench.world.set(PathId::Ports(rail, rail), Condition::Down);
        bench.world.wait(&transfer).unwrap();
        let time = bench.world.now() - start;
        println!("the rest of 8 MiB after a failure: {time:?}");
        assert!(time < Duration::from_millis(100), "{time:?}");
        assert_eq!(bench.world.peers[0].stats().counters.failovers, 1);
        bench.check(&[Block::new(0, 0, 8 << 20)]);
    }
}

#[test]
fn slices_and_small_transfers_spread_over_every_queue_pair() {
    for (size, count) in [(16 << 20, 4), (4096, 800), (64 << 10, 400)] {
        let mut layout = Layout::rails("rc", 2);
        layout.limits.lanes = 2;
        let mut bench = Bench::new(layout, size);
        for _ in 0..count {
            bench.write(&[Block::new(0, 0, size)]);
        }
        let bytes = rail_bytes(&bench.world, "rc");
        let (least, most) = (*bytes.iter().min().unwrap(), *bytes.iter().max().unwrap());
        assert!(bytes.len() == 4 && least * 11 >= most * 10, "{size}: {bytes:?}");
    }
}

#[test]
fn a_small_transfer_takes_one_rail_and_passes_a_huge_one() {
    let mut bench = Bench::new(Layout::rails("rc", 2), SIZE);
    bench.write(&[Block::new(0, 0, 64 << 10)]);
    assert_eq!(rail_bytes(&bench.world, "rc").iter().filter(|&&bytes| bytes > 0).count(), 1);
    let huge = bench.start(&[Block::new(8, 8, SIZE - 8)]);
    bench.write(&[Block::new(0, 0, 8)]);
    assert!(huge.outcome().is_none());
}

#[test]
fn a_large_transfer_makes_way_once_small_ones_have_met_it() {
    let mut bench = Bench::new(Layout::rails("tcp", 0), SIZE);
    let waits_beside_a_large_write = |bench: &mut Bench| -> Vec<Duration> {
        let large = [Block::new(8, 8, SIZE - 8)];
        let running = bench.start(&large);
        let wait = |_| {
            bench.world.run_for(Duration::from_micros(300));
            let start = bench.world.now();
            bench.write(&[Block::new(0, 0, 8)]);
            bench.world.now() - start
        };
        let waits = (0..4).map(wait).collect();
        bench.world.wait(&running).unwrap();
        bench.check(&large);
        bench.world.run_for(Duration::from_secs(2));
        waits
    };
    // The second time shows that the large one is back at full size.
    for _ in 0..2 {
        let waits = waits_beside_a_large_write(&mut bench);
        let later = waits[1..].iter().sum::<Duration>() / 3;
        assert!(later < waits[0].mul_f32(0.7), "{waits:?}");
    }
}
