//! One random schedule: a layout, then operations and faults, all drawn from a seed.

use std::time::Duration;

use super::network::{Condition, Limits, Path, PathId};
use super::oracle::{OPERATIONS, Oracle};
use super::world::{Layout, World};
use ferrywire_test_support::Random;

const TIMEOUT: Duration = Duration::from_secs(3);

/// Runs the schedule of this seed, and returns how many rails failed over in it.
///
/// # Panics
/// If a guarantee is broken.
pub fn run_schedule(seed: u64) -> u64 {
    let random = &mut Random(seed);
    let layout = draw_layout(random);
    let mut paths: Vec<_> = layout.paths.keys().copied().collect();
    // In most schedules some paths are spared, and then no transfer may fail.
    let is_harsh = random.percent(25);
    if !is_harsh {
        let spared = spared_paths(&layout, random);
        paths.retain(|path| !spared.contains(path));
    }
    // A stale key ends its queue pair, which must not be the only path that is spared.
    let may_close_region =
        is_harsh || !layout.transports.contains("rc") || !paths.contains(&PathId::Socket(0));
    let mut world = World::new(seed, layout).expect("a sound network connects");
    let mut oracle = Oracle::new(&mut world).expect("a sound network finds regions");
    oracle.may_lose_peer = is_harsh;
    world.run_for(Duration::from_millis(if is_harsh { 0 } else { 50 }));

    for number in 0..OPERATIONS {
        let host = random.within(0..2) as usize;
        if world.frozen == [false; 2] {
            oracle.start(&world, random, number, host);
        }
        let pause = random.pick(&[0, 0, 10, 30, 100, 300]);
        oracle.watch(&mut world, random.up_to(Duration::from_micros(pause)));
        match random.within(0..100) {
            0..25 if !paths.is_empty() => {
                let (up, mute) = (Condition::Up, Condition::Mute(host));
                world.set(
                    random.pick(&paths),
                    random.pick(&[up, up, Condition::Silent, Condition::Down, mute]),
                );
            }
            25..32 if world.frozen == [false; 2] => oracle.cancel(random),
            32 if may_close_region && !world.frozen[host] => oracle.close(&world, host, false),
            33..35 if is_harsh && !world.frozen[host] => oracle.close(&world, host, true),
            35..40 if is_harsh => world.frozen[host] = random.percent(50),
            _ => {}
        }
        if random.percent(12) {
            oracle.watch(&mut world, random.up_to(TIMEOUT / 2));
        }
    }

    world.frozen = [false; 2];
    if random.percent(50) {
        assert!(
            world.run_until(TIMEOUT * 5, |world| oracle.observe(world)),
            "a transfer hangs on a broken network"
        );
    }
    paths.iter().for_each(|&path| world.set(path, Condition::Up));
    assert!(world.run_until(TIMEOUT * 5, |world| oracle.observe(world)), "a transfer hangs");
    oracle.watch(&mut world, Duration::from_millis(200));
    oracle.finish();
    world.peers.iter().map(|peer| peer.stats().counters.failovers).sum()
}

fn draw_layout(random: &mut Random) -> Layout {
    let transports = random.pick(&["rc", "rc", "rc,tcp", "tcp", "uc", "uc,tcp"]);
    let rails = random.within(1..4) as usize;
    let mut layout = Layout::rails(transports, if transports == "tcp" { 0 } else { rails });
    if transports == "tcp" {
        layout.paths.extend((1..rails).map(|index| (PathId::Socket(index), Path::default())));
    }
    for path in layout.paths.values_mut() {
        path.bytes_per_second = random.pick(&[1e8, 1e9, 1e10]);
        path.delay = Duration::from_micros(random.pick(&[2, 20, 200]));
        path.jitter = Duration::from_micros(random.pick(&[0, 10, 300]));
        path.loss = random.pick(&[0, 1, 5, 10]);
    }
    let chunk = random.pick(&[5 << 10, 12 << 10, 64 << 10]);
    layout.limits = Limits {
        chunk,
        window: chunk * random.pick(&[1, 4]),
        queue_depth: random.pick(&[4, 16, 512]),
        stream_buffer: random.pick(&[7 << 10, 64 << 10]),
        lanes: if transports.starts_with("rc") { random.pick(&[1, 1, 2]) } else { 1 },
        retries_run_out: random.percent(50),
    };
    (layout.timeout, layout.rdma_streams) = (TIMEOUT, random.percent(80));
    layout
}

/// Enough to keep the connection working: one path for data, and one with a stream.
fn spared_paths(layout: &Layout, random: &mut Random) -> Vec<PathId> {
    let carries_data =
        |path: &PathId| matches!(path, PathId::Ports(..)) || layout.transports.contains("tcp");
    let candidates: Vec<_> = layout.paths.keys().copied().filter(carries_data).collect();
    let data = random.pick(&candidates);
    if layout.rdma_streams || layout.transports == "tcp" {
        vec![data]
    } else {
        vec![data, PathId::Socket(0)]
    }
}
