//! Telling a slow, cut-off or paused peer from a dead one.

use std::time::Duration;

use ferrywire::{Access, Block, ErrorKind};
use ferrywire_sim::{Condition, Layout, Path, PathId, World, port};

use crate::rails::{Bench, rail_bytes};

const SECOND: Duration = Duration::from_secs(1);
const MIB: u64 = 1 << 20;
const WHOLE: [Block; 1] = [Block::new(0, 0, MIB)];

fn sockets(count: usize) -> Layout {
    let mut layout = Layout::rails("tcp", 0);
    layout.paths.extend((1..count).map(|index| (PathId::Socket(index), Path::default())));
    layout
}

fn layouts() -> [Layout; 5] {
    let rdma = Layout::rails;
    [sockets(1), sockets(2), rdma("rc", 1), rdma("rc,tcp", 2), rdma("uc", 1)]
}

fn with_timeouts(layout: &Layout, [dialler, listener]: [f64; 2]) -> Layout {
    let timeout = Duration::from_secs_f64(dialler);
    Layout { timeout, listener_timeout: Some(Duration::from_secs_f64(listener)), ..layout.clone() }
}

fn failovers(world: &World) -> [u64; 2] {
    world.peers.each_ref().map(|peer| peer.stats().counters.failovers)
}

#[test]
fn a_chunk_that_takes_longer_than_the_timeout_loses_neither_peer_nor_rail() {
    for (count, timeouts) in [(1, [2.0, 2.0]), (2, [2.0, 2.0]), (2, [1.0, 60.0]), (2, [60.0, 1.0])]
    {
        let mut layout = with_timeouts(&sockets(count), timeouts);
        layout.paths.values_mut().for_each(|path| path.bytes_per_second = 20e3);
        layout.limits.stream_buffer = 1 << 10;
        let mut bench = Bench::new(layout, MIB);
        bench.write(&WHOLE);

        let world = &mut bench.world;
        let back = world.engines[0].register("back", vec![0; MIB as usize], Access::ReadWrite);
        let remote = world.region(0, "target").unwrap();
        let read = world.peers[0].read(&back.unwrap(), &remote, &WHOLE).unwrap();
        world.wait(&read).unwrap();
        assert_eq!(failovers(world), [0, 0]);
    }
}

#[test]
fn a_cut_shorter_than_the_timeout_loses_nothing_though_tcp_backs_off() {
    let timeouts = [[10.0, 10.0], [1.0, 1.0], [60.0, 2.0], [2.0, 60.0]];
    for (number, layout) in layouts().iter().enumerate() {
        for (timeouts, is_busy) in timeouts.into_iter().flat_map(|it| [(it, false), (it, true)]) {
            let shorter = Duration::from_secs_f64(f64::min(timeouts[0], timeouts[1]));
            let mut bench = Bench::new(with_timeouts(layout, timeouts), MIB);
            // Each round begins at another point between two heartbeats.
            for round in 0..4 {
                let transfer = is_busy.then(|| bench.start(&WHOLE));
                let lookup = is_busy.then(|| bench.world.peers[1].start_lookup("source").unwrap());
                bench.world.cut_for(shorter * 99 / 100);
                bench.world.run_for(shorter * 2 + shorter * round / 31);
                let lost = bench.world.peers.iter().any(|peer| peer.is_closed());
                assert!(!lost, "layout {number}, {timeouts:?}, busy {is_busy}, round {round}");
                lookup.inspect(|lookup| drop(lookup.try_wait().unwrap().unwrap()));
                transfer.inspect(|transfer| assert_eq!(bench.world.wait(transfer).unwrap(), MIB));
                bench.write(&WHOLE);
            }
        }
    }
}

#[test]
fn a_frozen_peer_is_lost_soon_after_the_timeout_and_nothing_fails_over() {
    for (layout, frozen) in layouts().iter().flat_map(|layout| [(layout, 0), (layout, 1)]) {
        let mut world = Bench::new(layout.clone(), MIB).world;
        world.frozen[frozen] = true;
        let is_lost = |world: &World| world.peers[1 - frozen].is_closed();
        assert!(!world.run_until(10 * SECOND, is_lost));
        assert!(world.run_until(3 * SECOND, is_lost));
        assert_eq!(failovers(&world), [0, 0]);
    }
}

#[test]
fn sockets_that_hang_up_together_are_no_failover() {
    let mut world = Bench::new(sockets(2), MIB).world;
    (0..2).for_each(|index| world.set(PathId::Socket(index), Condition::Down));
    assert!(world.run_until(SECOND, |world| world.peers[0].is_closed()));
    assert_eq!(failovers(&world), [0, 0]);
}

#[test]
fn a_short_timeout_fails_over_before_it_loses_the_peer() {
    for timeouts in [[0.2, 0.2], [0.2, 10.0], [10.0, 0.2]] {
        let mut bench = Bench::new(with_timeouts(&sockets(2), timeouts), MIB);
        bench.world.set(PathId::Socket(0), Condition::Silent);
        bench.write(&WHOLE);
        bench.world.run_for(SECOND);
        assert_eq!(failovers(&bench.world), [1, 1]);
    }
}

#[test]
fn a_peer_with_one_silent_socket_is_dialled_at_its_other_address() {
    for sender in 0..2 {
        let mut world = World::new(0, sockets(2)).unwrap();
        let notify = |world: &mut World| {
            let sent = world.peers[sender].notify(b"small").unwrap();
            world.wait(&sent).unwrap();
        };
        notify(&mut world);
        world.run_for(5 * SECOND);
        assert_eq!(world.dials(PathId::Socket(1)), 0);
        world.set(PathId::Socket(0), Condition::Silent);
        notify(&mut world);
        world.run_for(30 * SECOND);
        notify(&mut world);
        assert_eq!(failovers(&world), [1, 1]);
    }
}

#[test]
fn a_port_that_was_down_at_first_is_used_once_it_is_up() {
    for host in 0..2 {
        let mut layout = Layout::rails("rc", 2);
        let late = std::mem::replace(&mut layout.ports[host][1], port("nic1", &[]));
        let mut bench = Bench::new(layout, MIB);
        bench.world.replace_port(host, 1, late);
        bench.world.run_for(21 * SECOND);
        bench.write(&WHOLE);
        assert!(rail_bytes(&bench.world, "rc").iter().filter(|&&bytes| bytes > 0).count() >= 2);
    }
}

#[test]
fn an_owner_that_wakes_applies_nothing_of_a_peer_that_has_left() {
    for layout in [sockets(1), sockets(2), Layout::rails("uc", 1)] {
        for (gives_up, is_cut) in [(false, false), (true, false), (true, true)] {
            let mut bench = Bench::new(layout.clone(), MIB);
            bench.world.frozen[1] = true;
            let transfer = bench.start(&WHOLE);
            bench.world.run_for(SECOND);
            if is_cut {
                layout.paths.keys().for_each(|&path| bench.world.set(path, Condition::Silent));
            }
            if gives_up {
                assert_eq!(bench.world.wait(&transfer).unwrap_err().kind(), ErrorKind::PeerLost);
            }
            bench.world.peers[0].close().unwrap();
            bench.world.frozen[1] = false;
            assert!(bench.world.run_until(13 * SECOND, |world| world.peers[1].is_closed()));
            let mut bytes = vec![1; MIB as usize];
            bench.target.read_at(0, &mut bytes).unwrap();
            assert!(bytes.iter().all(|&byte| byte == 0), "gives up {gives_up}, cut {is_cut}");
        }
    }
}

#[test]
fn a_pause_of_both_ends_or_a_short_one_loses_nothing() {
    for layout in layouts() {
        for (frozen, seconds) in [([true, true], 100), ([false, true], 9), ([true, false], 9)] {
            let mut bench = Bench::new(layout.clone(), MIB);
            let (transfer, links) = (bench.start(&WHOLE), bench.world.links());
            bench.world.frozen = frozen;
            bench.world.run_for(seconds * SECOND);
            bench.world.frozen = [false; 2];
            bench.world.wait(&transfer).unwrap();
            bench.check(&WHOLE);
            bench.world.run_for(10 * SECOND);
            // A `uc` rail backs off by itself during a pause, and may then be replaced.
            assert!(layout.transports == "uc" || failovers(&bench.world) == [0, 0], "{frozen:?}");
            assert_eq!(bench.world.links(), links);
        }
    }
}
