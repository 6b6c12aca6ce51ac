//! EFA's queues, waits and endpoints, on the simulated library.

use std::time::{Duration, Instant};

use ferrywire_conformance::{Memory, Side, finish, remote, whole};
use ferrywire_test_libfabric::{Count, Knob, count, set};
use ferrywire_test_support::process::{PATIENCE, eventually};
use ferrywire_transport::{
    Block, Direction, Link, Local, Options, Position, Post, Registration, RemoteKey, Sleep, Slices,
    Transport,
};
use ferrywire_verify::Pattern;

use crate::pair::{Pair, is_readable, memory, route, spin_until};
use crate::setup::{named, open, open_nics};
use crate::simulated;

/// A link from NIC 0 to NIC 1, and a source and a target for many small writes.
struct Writer {
    key: RemoteKey,
    pair: Pair,
    from: Box<dyn Registration>,
    _to: Box<dyn Registration>,
    source: Vec<u8>,
    target: Vec<u8>,
    blocks: Vec<Block>,
}

impl Writer {
    const BLOCKS: u64 = 5000;

    fn new(near: &dyn Transport) -> Self {
        let far = open_nics("simulated1");
        let mut pair = Pair::new(near, &*far);
        let mut source = Pattern::new(1).bytes(0, 8 * Self::BLOCKS);
        let mut target = vec![0; source.len()];
        let from = near.register(&memory(&mut source, true)).unwrap().unwrap();
        let to = far.register(&memory(&mut target, true)).unwrap().unwrap();
        let key = pair.near.import_key(&to.key()).unwrap();
        let blocks = (0..Self::BLOCKS).map(|n| Block::new(8 * n, 8 * n, 8)).collect();
        Self { key, pair, from, _to: to, source, target, blocks }
    }

    /// Posts without polling until the link takes no more. Gives the number of posts and of blocks.
    fn fill(&mut self) -> (usize, usize) {
        let mut slices = Slices::new(&self.blocks, Position::default(), u64::MAX);
        let local = Local::Registered(&*self.from);
        let post = Post { direction: Direction::Write, local, remote: &self.key };
        // The library is busy at random, so one refusal says nothing.
        let (mut posts, mut refusals) = (0, 0);
        while refusals < 50 {
            let before = slices.position();
            // SAFETY: the registration outlives the link.
            unsafe { self.pair.near.post(post, &mut slices) }.unwrap();
            (posts, refusals) =
                if slices.position() == before { (posts, refusals + 1) } else { (posts + 1, 0) };
        }
        (posts, slices.position().block)
    }

    fn finish(&mut self, (mut posts, blocks): (usize, usize)) {
        spin_until(|| {
            posts -= self.pair.near.poll().unwrap();
            posts == 0
        });
        assert!(self.target[..8 * blocks] == self.source[..8 * blocks]);
    }
}

simulated!(a_link_fills_the_nics_queue_and_rings_once_for_many_writes, "efa", || {
    let mut writer = Writer::new(&*open_nics("simulated0"));
    let posted = writer.fill();
    let (in_flight, doorbells) = (count(0, Count::InFlight), count(0, Count::Doorbells));
    assert!((4000..=4096).contains(&in_flight), "{in_flight} writes in flight");
    assert!((in_flight / 32..=in_flight / 15).contains(&doorbells), "{doorbells} doorbells");
    writer.finish(posted);
});

simulated!(queue_depth_sets_how_many_writes_are_in_flight, "efa", || {
    for depth in [7, 1000] {
        let devices = Some("simulated0".into());
        let near = open(Options { queue_depth: Some(depth), devices, ..named() }).unwrap();
        let mut writer = Writer::new(&*near);
        let posted = writer.fill();
        assert_eq!(count(0, Count::InFlight), u64::from(depth));
        writer.finish(posted);
    }
});

simulated!(writes_complete_though_the_one_that_was_to_ring_is_refused, "efa-2.1", || {
    set(0, Knob::IsBusyAfterMore, 1);
    let mut writer = Writer::new(&*open_nics("simulated0"));
    let posted = writer.fill();
    writer.finish(posted);
    // The library's close would wait for ever for a write that the NIC was never told of.
    writer.fill();
});

simulated!(the_more_peers_a_nic_has_the_less_each_pins, "efa", || {
    let (near, far) = (open_nics("simulated0"), open_nics("simulated1"));
    let links: Vec<_> = (0..96).map(|_| Pair::new(&*near, &*far)).collect();
    let packets = count(0, Count::Packets);
    assert!(packets < 96 * 720, "{packets} packets");
    drop(links);
    assert!(Writer::new(&*near).fill().1 >= 4000);
});

fn side(devices: &str) -> Side {
    Side::open(&[("devices", devices), ("timeout", "50")], Memory::Registered).unwrap()
}

fn write(from: &Side, peer: &ferrywire::Peer, to: &Side) {
    let (pattern, target) = (Pattern::new(2), to.blank(100_000));
    finish(peer.write(&from.painted(pattern, 100_000), &remote(peer, &target), &whole(100_000)));
    let mut landed = vec![0; 100_000];
    target.read_at(0, &mut landed).unwrap();
    assert!(pattern.matches(0, &landed));
}

simulated!(a_nic_with_no_endpoint_left_says_so_and_the_others_carry_on, "efa", || {
    let (a, b) = (side("simulated0,simulated1"), side("simulated2,simulated3"));
    let transport = open_nics("simulated0");
    set(0, Knob::MostEndpoints, 0);
    let error = transport.offer(&route(&*transport, 0)).err().unwrap().to_string();
    assert!(error.contains("768 endpoints") && error.contains("FERRYWIRE_DEVICES"), "{error}");
    write(&a, &a.engine.connect(b.engine.address()).unwrap(), &b);

    // Nor does it keep an engine from starting.
    let c = side("simulated0,simulated1");
    write(&c, &c.engine.connect(b.engine.address()).unwrap(), &b);
    assert!(count(1, Count::Transfers) > 0);
});

fn sleep_of(link: &mut dyn Link) -> Sleep {
    let mut sleep = Sleep::default();
    link.poll().unwrap();
    link.prepare_sleep(false, &mut sleep).unwrap();
    sleep
}

/// A notification is to arrive within 0.2 ms, of which waking takes some.
const LONGEST_NAP: Duration = Duration::from_micros(100);

simulated!(an_idle_link_sleeps_on_a_descriptor_time_after_time, "efa", || {
    let mut pair = Pair::new(&*open_nics("simulated0"), &*open_nics("simulated1"));
    for _ in 0..3 {
        let mut sleep = Sleep::default();
        spin_until(|| {
            sleep = sleep_of(&mut *pair.far);
            let naps = sleep.limit.is_some_and(|nap| nap <= LONGEST_NAP);
            assert!(naps || !sleep.readable.is_empty(), "{sleep:?}");
            assert!(!is_readable(&sleep), "an idle link would spin");
            sleep.limit.is_none()
        });
        // SAFETY: there is no body.
        assert_eq!(unsafe { pair.near.send(b"!", &[]) }.unwrap(), 1);
        spin_until(|| pair.near.poll().is_ok() && is_readable(&sleep));
        spin_until(|| {
            pair.far.poll().unwrap();
            // SAFETY: as above.
            unsafe { pair.far.receive(&[], &mut [0]) }.unwrap() == 1
        });
    }
});

simulated!(with_no_descriptor_an_idle_link_takes_only_short_naps, "efa-2.1", || {
    let mut pair = Pair::new(&*open_nics("simulated0"), &*open_nics("simulated1"));
    let start = Instant::now();
    eventually("the link has long been idle", || {
        let sleep = sleep_of(&mut *pair.far);
        assert!(sleep.limit.is_some_and(|nap| nap <= LONGEST_NAP), "{sleep:?}");
        start.elapsed() > 1000 * LONGEST_NAP
    });
});

simulated!(closing_a_link_to_a_dead_host_holds_up_no_other_link, "efa-2.1", || {
    let near = open_nics("simulated0");
    let mut dying = Writer::new(&*near);
    let mut living = Pair::new(&*near, &*open_nics("simulated2"));
    set(1, Knob::IsSilent, 1);
    dying.fill();
    assert!(dying.pair.near.closes_slowly());
    let Pair { near: link, far: _silent } = dying.pair;
    let closing = std::thread::spawn(|| drop(link));
    eventually("the close has begun", || count(0, Count::TurnsInVain) > 0);
    living.carry(b"still here", &[], &[]);
    assert!(!closing.is_finished());
    set(1, Knob::IsSilent, 0);
    closing.join().unwrap();
});

simulated!(reading_the_ports_leaves_their_gid_tables_alone, "efa", || {
    let sysfs = tempfile::tempdir().unwrap();
    let port = sysfs.path().join("class/infiniband/simulated0/ports/1");
    std::fs::create_dir_all(port.join("gids")).unwrap();
    std::fs::write(port.join("state"), "4: ACTIVE\n").unwrap();
    let transport = open(Options { sysfs: sysfs.path().into(), ..named() }).unwrap();
    // Whoever opens this waits for ever.
    let made = std::process::Command::new("mkfifo").arg(port.join("gids/0")).status();
    assert!(made.unwrap().success());
    assert!(!transport.ports()[0].addresses.is_empty());
    std::fs::write(port.join("state"), "1: DOWN\n").unwrap();
    assert!(transport.ports()[0].addresses.is_empty());
});

simulated!(a_peer_whose_close_is_slow_holds_up_no_other_peer, "efa-2.1", || {
    let open = |devices| Side::open(&[("devices", devices), ("workers", "1")], Memory::Registered);
    let [own, dead, living] =
        ["simulated0", "simulated1", "simulated2"].map(|it| open(it).unwrap());
    let to_dead = own.engine.connect(dead.engine.address()).unwrap();
    let to_own = living.engine.connect(own.engine.address()).unwrap();
    let (source, target) = (own.painted(Pattern::new(3), 100_000), dead.blank(100_000));
    let target = remote(&to_dead, &target);
    set(1, Knob::IsSilent, 1);
    let stuck = to_dead.write(&source, &target, &whole(100_000)).unwrap();
    eventually("the write is with the NIC", || count(0, Count::Transfers) > 0);
    // The hang-up reaches the worker, which the other peer's requests need too.
    let closing = std::thread::spawn(move || drop(dead));
    eventually("the peer is seen to have gone", || to_dead.notify(b"?").is_err());
    write(&living, &to_own, &own);
    assert!(stuck.outcome().is_none(), "the NIC may still read the source");
    set(1, Knob::IsSilent, 0);
    closing.join().unwrap();
    assert!(stuck.wait_timeout(PATIENCE).is_err());
});
