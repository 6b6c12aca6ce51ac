//! The queue pairs of a 400 Gb/s port, which share its rate. All times are virtual.

use std::time::Duration;

use ferrywire::{Block, Then};
use ferrywire_sim::{Condition, Layout, PathId};
use ferrywire_verify::Pattern;

use crate::rails::Bench;

pub const PORT: f64 = 50e9;
const ROUND_TRIP: Duration = Duration::from_micros(6);
const RAIL: PathId = PathId::Ports(0, 0);

/// Ports with the lanes, the windows and the read depth that `rc` has on a ConnectX-7.
pub fn connectx(ports: usize) -> Layout {
    let mut layout = Layout::rails("rc", ports);
    layout.ports.iter_mut().flatten().for_each(|port| port.speed = 400_000);
    for path in layout.paths.values_mut() {
        (path.bytes_per_second, path.delay) = (PORT, ROUND_TRIP / 2);
    }
    let limits = &mut layout.limits;
    (limits.lanes, limits.window, limits.chunk) = (6, 4 << 20, 1 << 20);
    (limits.queue_depth, limits.read_depth) = (256, 16);
    layout
}

#[test]
fn small_reads_fill_the_port_in_a_batch_and_one_by_one() {
    const SIZE: u64 = 32 << 20;
    let blocks: Vec<_> =
        (0..SIZE >> 12).map(|at| Block::new(at << 12, SIZE - ((at + 1) << 12), 4096)).collect();
    for batch in [blocks.len(), 1] {
        let Bench { mut world, target, .. } = Bench::new(connectx(1), SIZE);
        let source = world.region(1, "source").unwrap();
        let start = world.now();
        let read = |blocks| world.peers[1].read(&target, &source, blocks).unwrap();
        let reads: Vec<_> = blocks.chunks(batch).map(read).collect();
        assert_eq!(reads.iter().map(|read| world.wait(read).unwrap()).sum::<u64>(), SIZE);
        let rate = SIZE as f64 / (world.now() - start).as_secs_f64();
        println!("4 KiB reads in batches of {batch}: {:.1} GB/s", rate / 1e9);
        assert!(rate >= 47e9, "{rate}");
        for block in &blocks {
            let mut bytes = [0; 4096];
            target.read_at(block.local, &mut bytes).unwrap();
            assert!(Pattern::new(1).matches(block.remote, &bytes));
        }
    }
}

#[test]
fn an_aligned_write_is_cut_into_aligned_requests() {
    for size in [64 << 20, 3 << 20, 1100 << 10] {
        let mut layout = connectx(3);
        layout.limits.window = 10_000_000;
        let mut bench = Bench::new(layout, size);
        bench.write(&[Block::new(0, 0, size)]);
        assert!(bench.world.request_alignment() >= 4096);
    }
}

#[test]
fn a_notification_and_a_small_write_do_not_queue_behind_bulk() {
    const SIZE: u64 = 64 << 20;
    let mut bench = Bench::new(connectx(1), SIZE);
    let large = bench.start(&[Block::new(8, 8, SIZE - 8)]);
    for turn in 0..8 {
        bench.world.run_for(Duration::from_micros(100));
        let start = bench.world.now();
        let small = match turn % 2 {
            0 => bench.world.peers[0].notify(b"now").unwrap(),
            _ => bench.start(&[Block::new(0, 0, 8)]),
        };
        bench.world.wait(&small).unwrap();
        let time = bench.world.now() - start;
        println!("beside bulk: {time:?}");
        // The model lets the request that has the port finish first.
        assert!(time < ROUND_TRIP + Duration::from_secs_f64((256 << 10) as f64 / PORT) * 11 / 10);
    }
    assert!(large.outcome().is_none());
}

fn notified_write(bench: &Bench, len: u64) -> ferrywire::Transfer {
    let blocks = [Block::new(0, 0, len)];
    bench.world.peers[0]
        .write_then(&bench.source, &bench.remote, &blocks, Then::notify(b"note"))
        .unwrap()
}

#[test]
fn a_notification_rides_behind_its_write() {
    for (ports, lanes, len) in
        [(1, 6, 32 << 10), (1, 6, 256 << 10), (8, 6, 64 << 10), (1, 1, 2 << 20)]
    {
        let mut layout = connectx(ports);
        layout.limits.lanes = lanes;
        // The ordered frames have to move to the GPUs' rail first.
        layout.distances = [(); 2].map(|()| ferrywire_sim::beside(ports - 1, ports));
        let mut bench = Bench::new(layout, len);
        let (write, start) = (notified_write(&bench, len), bench.world.now());
        let wire = Duration::from_secs_f64(len as f64 / PORT + 1e-7);
        let is_told =
            |world: &ferrywire_sim::World| world.engines[1].try_notification().unwrap().is_some();
        assert!(bench.world.run_until(wire + ROUND_TRIP / 2, is_told), "{len}");
        bench.check(&[Block::new(0, 0, len)]);
        bench.world.wait(&write).unwrap();
        assert!(bench.world.now() - start <= wire + ROUND_TRIP);
    }
}

/// The reader wipes the memory the moment that it is told.
#[test]
fn whenever_its_rail_fails_such_a_write_is_announced_once_and_never_lands_after_that() {
    const LEN: u64 = 128 << 10;
    let conditions = [Condition::Down, Condition::Silent, Condition::Mute(0), Condition::Mute(1)];
    for (condition, micros) in conditions.into_iter().flat_map(|it| (0..10).map(move |at| (it, at)))
    {
        let mut layout = connectx(2);
        layout.limits.chunk = 32 << 10;
        let mut bench = Bench::new(layout, LEN);
        let write = notified_write(&bench, LEN);
        bench.world.run_for(Duration::from_micros(micros));
        bench.world.set(RAIL, condition);
        let is_told =
            |world: &ferrywire_sim::World| world.engines[1].try_notification().unwrap().is_some();
        assert!(bench.world.run_until(Duration::from_secs(5), is_told));
        bench.check(&[Block::new(0, 0, LEN)]);
        assert_eq!(bench.world.wait(&write).unwrap(), LEN);
        bench.world.set(RAIL, Condition::Up);
        assert!(!bench.world.run_until(Duration::from_secs(1), is_told));
        let mut bytes = vec![1; LEN as usize];
        bench.target.read_at(0, &mut bytes).unwrap();
        assert!(bytes.iter().all(|&byte| byte == 0), "{condition:?} after {micros} µs");
    }
}

#[test]
fn such_a_write_to_a_closed_region_is_not_announced() {
    let mut bench = Bench::new(connectx(2), 64 << 10);
    let write = notified_write(&bench, 64 << 10);
    bench.target.close().unwrap();
    assert_eq!(bench.world.wait(&write).unwrap_err().kind(), ferrywire::ErrorKind::Closed);
    bench.world.run_for(Duration::from_secs(1));
    assert!(bench.world.engines[1].try_notification().unwrap().is_none());
}

#[test]
fn such_a_write_succeeds_though_its_reader_leaves_before_the_nic_has_answered() {
    let mut bench = Bench::new(connectx(1), 64 << 10);
    bench.world.set(RAIL, Condition::Mute(1));
    let write = notified_write(&bench, 64 << 10);
    bench.world.run_for(ROUND_TRIP);
    assert!(bench.world.engines[1].try_notification().unwrap().is_some());
    bench.world.peers[1].close().unwrap();
    assert_eq!(bench.world.wait(&write).unwrap(), 64 << 10);
}

#[test]
fn a_plan_whose_notification_is_riding_ends_with_the_connection() {
    let Bench { mut world, source, remote, .. } = Bench::new(connectx(1), 64 << 10);
    let other = world.engines[0].allocate("other", 8, ferrywire::Access::Local).unwrap();
    let mut plan = ferrywire::Plan::new();
    plan.extend(&other, &remote, &[]).unwrap();
    plan.extend(&source, &remote, &[Block::new(0, 0, 64 << 10)]).unwrap();
    let write = world.peers[0].write_plan(&plan, Then::notify(b"note")).unwrap();
    world.peers[0].close().unwrap();
    assert_eq!(world.wait(&write).unwrap_err().kind(), ferrywire::ErrorKind::Closed);
}
