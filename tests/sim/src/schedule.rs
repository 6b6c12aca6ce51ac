//! One random schedule: a layout, then operations and faults, all drawn from a seed.

use std::time::Duration;

use super::memory::Backing;
use super::network::{Condition, Limits, Path, PathId};
use super::oracle::{OPERATIONS, Oracle};
use super::world::{Layout, World, beside};
use ferrywire_test_support::Random;

const TIMEOUT: Duration = Duration::from_secs(3);

/// What happened in schedules, to show that they reach what they are meant to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub failovers: u64,
    /// Transfers that the submitting call copied through a mapping.
    pub direct_copies: u64,
    /// Steps of longer mapped copies, and how many such copies were cancelled or failed.
    pub copy_steps: u64,
    pub interrupted_copies: u64,
    /// The copier's jobs for files, where nothing is mapped.
    pub staged_copies: u64,
    /// Leases that were closed before their transfers had ended.
    pub recalled_leases: u64,
}

impl std::ops::AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.failovers += other.failovers;
        self.direct_copies += other.direct_copies;
        self.copy_steps += other.copy_steps;
        self.interrupted_copies += other.interrupted_copies;
        self.staged_copies += other.staged_copies;
        self.recalled_leases += other.recalled_leases;
    }
}

/// Runs the schedule of this seed.
///
/// # Panics
/// If a guarantee is broken.
pub fn run_schedule(seed: u64) -> Tally {
    let random = &mut Random(seed);
    let (transports, backings) = draw_memory(random);
    let mut layout = draw_layout(random, transports);
    if backings != [[Backing::Heap; 3]; 2] {
        layout.task_delay = Duration::from_micros(random.pick(&[20, 300, 5000]));
    }
    let mut paths: Vec<_> = layout.paths.keys().copied().collect();
    // In most schedules some paths are spared, and then no transfer may fail.
    let is_harsh = random.percent(25);
    if !is_harsh {
        let spared = spared_paths(&layout, random);
        paths.retain(|path| !spared.contains(path));
    }
    // A stale key or a closed lease ends its queue pair, which must not be the only path that is spared.
    let may_close_region =
        is_harsh || !layout.transports.contains("rc") || !paths.contains(&PathId::Socket(0));
    let mut world = World::new(seed, layout).expect("a sound network connects");
    let mut oracle = Oracle::new(&mut world, backings).expect("a sound network finds regions");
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
            40..46 => world.stalled[host] = random.percent(50),
            46..60 if may_close_region => oracle.close_lease(&world),
            _ => {}
        }
        if random.percent(12) {
            oracle.watch(&mut world, random.up_to(TIMEOUT / 2));
        }
    }

    world.frozen = [false; 2];
    world.stalled = [false; 2];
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
    Tally {
        failovers: world.peers.iter().map(|peer| peer.stats().counters.failovers).sum(),
        copy_steps: world.copy_steps,
        staged_copies: if transports.contains("shm") { 0 } else { world.tasks },
        ..oracle.tally
    }
}

/// The transports, and what backs each host's regions.
fn draw_memory(random: &mut Random) -> (&'static str, [[Backing; 3]; 2]) {
    use Backing::{Allocated, File, Heap};
    let networks = &["rc", "rc", "rc,tcp", "tcp", "uc", "uc,tcp"];
    let (transports, backings): (&[_], &[_]) = match random.within(0..100) {
        0..12 => (&["shm", "shm,tcp"], &[Allocated, Allocated, Allocated, Allocated, File, Heap]),
        12..22 => (networks, &[File, File, Heap]),
        _ => (networks, &[Heap]),
    };
    (random.pick(transports), [(); 2].map(|()| [(); 3].map(|()| random.pick(backings))))
}

fn draw_layout(random: &mut Random, transports: &'static str) -> Layout {
    let rails = if transports.contains("shm") { 1 } else { random.within(1..4) as usize };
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
        lanes: if transports.starts_with("rc") { random.pick(&[1, 1, 2, 3]) } else { 1 },
        retries_run_out: random.percent(50),
        read_depth: random.pick(&[2, 512]),
        stream_follows_writes: random.percent(80),
        crosses_network: random.percent(50),
    };
    if transports.starts_with("rc") && random.percent(30) {
        // As between two GPUs, on a fabric that keeps its rails apart.
        layout.distances = [(); 2].map(|()| beside(random.below(rails), rails));
    }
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
