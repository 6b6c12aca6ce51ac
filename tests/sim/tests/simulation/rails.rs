//! Finding, losing and regaining rails.

use std::collections::BTreeMap;
use std::time::Duration;

use ferrywire::{Access, Block, ErrorKind, Plan, Region, RemoteRegion, Then, Transfer};
use ferrywire_sim::{Condition, Layout, Path, PathId, World, port};
use ferrywire_verify::Pattern;

const SECOND: Duration = Duration::from_secs(1);
const MIB: u64 = 1 << 20;
const WHOLE: [Block; 1] = [Block::new(0, 0, MIB)];

/// One host writes to the other.
pub struct Bench {
    pub world: World,
    pub source: Region,
    pub target: Region,
    pub remote: RemoteRegion,
    /// The host that has the source.
    pub host: usize,
}

impl Bench {
    pub fn new(layout: Layout, size: u64) -> Self {
        Self::on(World::new(0, layout).unwrap(), 0, size)
    }

    pub fn on(mut world: World, host: usize, size: u64) -> Self {
        let source = world.engines[host]
            .register("source", Pattern::new(1).bytes(0, size), Access::ReadOnly)
            .unwrap();
        let target = world.engines[1 - host]
            .register("target", vec![0; size as usize], Access::ReadWrite)
            .unwrap();
        let remote = world.region(host, "target").unwrap();
        world.run_for(5 * SECOND);
        Self { world, source, target, remote, host }
    }

    /// The bytes that each pair of ports or socket has carried, if any.
    pub fn carried(&self) -> BTreeMap<String, u64> {
        let mut carried = BTreeMap::new();
        let rails = self.world.peers[self.host].stats().rails.into_iter();
        for rail in rails.filter(|rail| rail.bytes > 0) {
            *carried.entry(rail.name).or_default() += rail.bytes;
        }
        carried
    }

    /// Bytes a second for so many writes, two at a time.
    pub fn rate(&mut self, blocks: &[Block], count: u32) -> f64 {
        let start = self.world.now();
        let mut running = self.start(blocks);
        for _ in 1..count {
            let next = self.start(blocks);
            self.world.wait(&std::mem::replace(&mut running, next)).unwrap();
        }
        let bytes = self.world.wait(&running).unwrap();
        self.check(blocks);
        bytes as f64 * f64::from(count) / (self.world.now() - start).as_secs_f64()
    }

    pub fn start(&self, blocks: &[Block]) -> Transfer {
        self.world.peers[self.host].write(&self.source, &self.remote, blocks).unwrap()
    }

    pub fn write(&mut self, blocks: &[Block]) -> u64 {
        let transfer = self.start(blocks);
        let bytes = self.world.wait(&transfer).unwrap();
        self.check(blocks);
        bytes
    }

    /// Checks the blocks, and wipes them.
    pub fn check(&self, blocks: &[Block]) {
        for block in blocks {
            let mut bytes = vec![0; block.len as usize];
            self.target.read_at(block.remote, &mut bytes).unwrap();
            assert!(Pattern::new(1).matches(block.local, &bytes), "{block:?}");
            bytes.fill(0);
            self.target.write_at(block.remote, &bytes).unwrap();
        }
    }
}

pub fn rail_bytes(world: &World, transport: &str) -> Vec<u64> {
    world.peers[0]
        .stats()
        .rails
        .iter()
        .filter(|rail| rail.transport == transport)
        .map(|rail| rail.bytes)
        .collect()
}

fn rails_up(world: &World) -> Vec<String> {
    let rails = world.peers[0].stats().rails.into_iter();
    rails.filter(|rail| rail.up && rail.transport != "tcp").map(|rail| rail.name).collect()
}

fn with_paths(mut layout: Layout, pairs: &[(usize, usize)]) -> Layout {
    layout.paths.retain(|id, _| matches!(id, PathId::Socket(_)));
    layout
        .paths
        .extend(pairs.iter().map(|&(here, there)| (PathId::Ports(here, there), Path::default())));
    layout
}

#[test]
fn isolated_rails_pair_by_subnet_without_a_wasted_probe() {
    let mut layout = with_paths(Layout::rails("rc", 3), &[(0, 2), (1, 1), (2, 0)]);
    layout.ports[1].reverse();
    let bench = Bench::new(layout, MIB);
    assert_eq!(rails_up(&bench.world), ["port 0 to 2", "port 1 to 1", "port 2 to 0"]);
    assert_eq!(bench.world.dials(PathId::Ports(0, 0)), 0);
}

#[test]
fn where_addresses_say_nothing_probes_find_what_reaches_what() {
    for retries_run_out in [true, false] {
        let mut layout = with_paths(Layout::rails("rc", 2), &[(0, 1), (1, 0)]);
        layout.ports = [0, 1].map(|_| vec![port("ib", &[("ib", "fe80::1")]); 2]);
        layout.limits.retries_run_out = retries_run_out;
        let mut bench = Bench::new(layout, MIB);
        bench.write(&WHOLE);
        assert_eq!(rails_up(&bench.world), ["port 0 to 1", "port 1 to 0"]);
    }
}

#[test]
fn hosts_with_other_counts_and_kinds_of_nic_use_every_port_that_has_a_partner() {
    let mut layout = with_paths(Layout::rails("rc", 0), &[(0, 1), (0, 2), (1, 0)]);
    let (ib, roce) = (port("ib", &[("ib", "fe80::1")]), port("roce", &[("v2", "192.0.2.1")]));
    layout.ports = [vec![ib.clone(), roce.clone()], vec![roce, ib.clone(), ib]];
    let mut bench = Bench::new(layout, MIB);
    bench.write(&WHOLE);
    assert_eq!(rails_up(&bench.world), ["port 0 to 1", "port 1 to 0", "port 0 to 2"]);
    assert!(rail_bytes(&bench.world, "rc").iter().all(|&bytes| bytes > 0));
}

#[test]
fn a_failed_probe_tries_the_next_gid() {
    let mut layout = Layout::rails("rc", 1);
    layout.ports =
        ["192.0.2.1", "192.0.2.2"].map(|ip| vec![port("nic", &[("v2", ip), ("v1", ip)])]);
    layout.paths.get_mut(&PathId::Ports(0, 0)).unwrap().only_class = Some("v1");
    let mut bench = Bench::new(layout, MIB);
    bench.write(&WHOLE);
    assert_eq!(bench.world.dials(PathId::Ports(0, 0)), 2);
}

#[test]
fn with_no_reachable_pair_a_named_transport_fails_listing_both_sides() {
    let error = World::new(0, with_paths(Layout::rails("rc", 2), &[])).err().unwrap();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    for part in ["never worked", "retries exceeded", "nic1 (v2, 10.0.1.1)", "nic1 (v2, 10.0.1.2)"] {
        assert!(error.to_string().contains(part), "{error}");
    }
    let world = World::new(0, with_paths(Layout::rails("rc,tcp", 8), &[])).unwrap();
    assert_eq!(world.peers[0].transport(), "tcp");
}

#[test]
fn further_rails_are_made_on_first_use() {
    for user in 0..2 {
        let mut world = World::new(0, Layout::rails("rc", 4)).unwrap();
        world.run_for(5 * SECOND);
        assert_eq!(rails_up(&world).len(), 1);
        assert_eq!(world.region(user, "any").unwrap_err().kind(), ErrorKind::NotFound);
        world.run_for(SECOND);
        assert_eq!(rails_up(&world).len(), 4);
    }
}

#[test]
fn a_large_message_from_the_dialler_brings_up_every_rail() {
    let mut world = World::new(0, Layout::rails("rc", 4)).unwrap();
    let _send = world.peers[0].send_bytes(1, &vec![0; MIB as usize]).unwrap();
    world.run_for(SECOND);
    assert_eq!(rails_up(&world).len(), 4);
}

#[test]
fn the_nearest_nics_are_used_until_they_fail() {
    let mut bench = Bench::new(
        Layout { distances: [vec![3, 1, 1, 3], Vec::new()], ..Layout::rails("rc", 4) },
        MIB,
    );
    bench.write(&WHOLE);
    let used =
        |world: &World| rail_bytes(world, "rc").iter().map(|&bytes| bytes > 0).collect::<Vec<_>>();
    assert_eq!(used(&bench.world), [false, true, true, false]);
    (1..3).for_each(|rail| bench.world.set(PathId::Ports(rail, rail), Condition::Down));
    bench.rate(&WHOLE, 3);
    assert_eq!(used(&bench.world), [true; 4]);
}

#[test]
fn a_rail_that_comes_back_with_another_gid_rejoins() {
    for host in 0..2 {
        let mut bench = Bench::new(Layout::rails("rc", 2), MIB);
        bench.world.set(PathId::Ports(1, 1), Condition::Down);
        bench.world.replace_port(host, 1, port("nic1", &[]));
        bench.write(&WHOLE);
        bench.world.run_for(3 * SECOND);
        assert_eq!(rails_up(&bench.world), ["port 0 to 0"]);

        bench.world.replace_port(host, 1, port("nic1", &[("v2", "10.0.1.77")]));
        bench.world.set(PathId::Ports(1, 1), Condition::Up);
        bench.world.run_for(10 * SECOND);
        let before = rail_bytes(&bench.world, "rc")[1];
        bench.write(&WHOLE);
        assert_eq!(rails_up(&bench.world), ["port 0 to 0", "port 1 to 1"]);
        assert!(rail_bytes(&bench.world, "rc")[1] - before >= MIB / 4);
    }
}

#[test]
fn a_flapping_rail_backs_off_and_leaves_no_queue_pairs_behind() {
    let mut bench = Bench::new(Layout::rails("rc", 2), MIB);
    let (flapping, links) = (PathId::Ports(1, 1), bench.world.links());
    for _ in 0..100 {
        bench.world.set(flapping, Condition::Down);
        bench.world.set(flapping, Condition::Up);
        bench.world.run_for(SECOND / 2);
    }
    assert!(bench.world.dials(flapping) < 15, "{}", bench.world.dials(flapping));
    bench.world.run_for(11 * SECOND);
    assert_eq!(bench.world.links(), links);
}

#[test]
fn with_every_rdma_rail_gone_only_an_allowed_tcp_takes_over() {
    let cut = |transports| {
        let mut bench = Bench::new(Layout::rails(transports, 2), MIB);
        let transfer = bench.start(&WHOLE);
        (0..2).for_each(|rail| bench.world.set(PathId::Ports(rail, rail), Condition::Down));
        (bench.world.wait(&transfer), bench)
    };
    let (outcome, mut bench) = cut("rc,tcp");
    assert_eq!((outcome.unwrap(), bench.world.peers[0].stats().transport), (MIB, "tcp"));
    bench.check(&WHOLE);
    bench.world.set(PathId::Ports(1, 1), Condition::Up);
    bench.world.run_for(11 * SECOND);
    assert_eq!(bench.world.peers[0].stats().transport, "rc");

    let (outcome, bench) = cut("rc");
    let error = outcome.unwrap_err();
    assert_eq!((error.kind(), rail_bytes(&bench.world, "tcp")), (ErrorKind::PeerLost, vec![0]));
    for part in ["host1", "rc", "port 0 to 0", "the port is down"] {
        assert!(error.to_string().contains(part), "{error}");
    }
}

#[test]
fn an_outage_shorter_than_the_timeout_is_survived_and_a_longer_one_is_not() {
    for (seconds, survives) in [(6, true), (12, false)] {
        let mut bench = Bench::new(Layout::rails("rc", 1), MIB);
        let paths = [PathId::Socket(0), PathId::Ports(0, 0)];
        paths.iter().for_each(|&path| bench.world.set(path, Condition::Silent));
        let transfer = bench.start(&WHOLE);
        bench.world.run_for(seconds * SECOND);
        paths.iter().for_each(|&path| bench.world.set(path, Condition::Up));
        assert_eq!(bench.world.wait(&transfer).is_ok(), survives);
    }
}

#[test]
fn losing_the_handshake_socket_is_the_loss_of_one_rail() {
    for condition in [Condition::Down, Condition::Silent] {
        let mut bench = Bench::new(Layout::rails("rc", 1), MIB);
        bench.world.set(PathId::Socket(0), condition);
        bench.world.run_for(30 * SECOND);
        bench.write(&WHOLE);
        assert!(!bench.world.peers[0].stats().rails[0].up);
        bench.world.set(PathId::Socket(0), Condition::Up);
        bench.world.run_for(11 * SECOND);
        assert!(bench.world.peers[0].stats().rails[0].up);
    }
}

#[test]
fn lost_acknowledgements_fail_the_transfer_at_both_ends() {
    let mut bench = Bench::new(Layout::rails("tcp", 0), MIB);
    bench.world.set(PathId::Socket(0), Condition::Mute(1));
    let (transfer, start) = (bench.start(&WHOLE), bench.world.now());
    assert_eq!(bench.world.wait(&transfer).unwrap_err().kind(), ErrorKind::PeerLost);
    assert!(bench.world.now() - start < 12 * SECOND);
    assert!(bench.world.run_until(11 * SECOND, |world| world.peers[1].is_closed()));
}

#[test]
fn a_plan_that_waits_for_its_notification_ends_with_the_connection() {
    let Bench { mut world, source, remote, .. } = Bench::new(Layout::rails("tcp", 0), MIB);
    world.set(PathId::Socket(0), Condition::Silent);
    let other = world.engines[0].allocate("other", 8, Access::Local).unwrap();
    let mut plan = Plan::new();
    plan.extend(&source, &remote, &[]).unwrap();
    plan.extend(&other, &remote, &[]).unwrap();
    let planned = world.peers[0].write_plan(&plan, Then::notify(b"lost")).unwrap();
    let flush = world.peers[0].flush().unwrap();
    assert_eq!(world.wait(&planned).unwrap_err().kind(), ErrorKind::PeerLost);
    assert_eq!(world.wait(&flush).unwrap_err().kind(), ErrorKind::PeerLost);
}

#[test]
fn a_long_transfer_is_not_a_silent_one() {
    for (transport, path) in [("tcp", PathId::Socket(0)), ("rc", PathId::Ports(0, 0))] {
        let mut layout = Layout::rails(transport, 1);
        layout.paths.get_mut(&path).unwrap().bytes_per_second = 1e6;
        let mut bench = Bench::new(layout, 32 * MIB);
        bench.write(&[Block::new(0, 0, 32 * MIB)]);
        assert!(bench.world.now() > 35 * SECOND);
        assert_eq!(bench.world.peers[0].stats().counters.failovers, 0);
    }
}

#[test]
fn a_peer_that_the_owner_has_closed_is_never_failed_over() {
    let mut bench = Bench::new(Layout::rails("rc,tcp", 2), MIB);
    (0..2).for_each(|rail| bench.world.set(PathId::Ports(rail, rail), Condition::Silent));
    bench.world.set(PathId::Socket(0), Condition::Mute(1));
    let transfer = bench.start(&WHOLE);
    bench.world.peers[1].close().unwrap();
    (0..2).for_each(|rail| bench.world.set(PathId::Ports(rail, rail), Condition::Up));
    assert_eq!(bench.world.wait(&transfer).unwrap_err().kind(), ErrorKind::PeerLost);
    let mut bytes = vec![1; MIB as usize];
    bench.target.read_at(0, &mut bytes).unwrap();
    assert!(bytes.iter().all(|&byte| byte == 0));
    assert_eq!(bench.world.links(), 0);
}

#[test]
fn a_hundred_thousand_slices_pass_through_a_queue_of_sixteen() {
    let mut layout = Layout::rails("rc", 1);
    layout.limits.queue_depth = 16;
    let blocks: Vec<_> =
        (0..100_000).map(|index| Block::new(index * 16, index * 16 + 8, 8)).collect();
    assert_eq!(Bench::new(layout, 2 * MIB).write(&blocks), 800_000);
}
