//! Leases, closed under a peer that is frozen at every point of its transfer.

use std::time::Duration;

use ferrywire::{Access, Block, ErrorKind, Lease, Region, RemoteRegion, Then, Transfer};
use ferrywire_sim::{Backing, Layout, World};
use ferrywire_verify::Pattern;

const LEN: u64 = 640 << 10;
const WHOLE: [Block; 1] = [Block::new(0, 0, LEN)];
const SECOND: Duration = Duration::from_secs(1);
const REUSED: u8 = 0x5a;

const ROUTES: [(&str, usize, Backing); 7] = [
    ("tcp", 0, Backing::Heap),
    ("tcp", 0, Backing::File),
    ("rc", 1, Backing::Heap),
    ("rc", 2, Backing::Heap),
    ("uc", 1, Backing::Heap),
    ("shm", 1, Backing::Heap),
    ("shm", 1, Backing::Allocated),
];

/// The `owner` has two slots: one for the leased transfer, and one for a bystander.
struct Scene {
    world: World,
    owner: usize,
    cache: Region,
    local: Region,
    remote: RemoteRegion,
}

fn bytes(region: &Region, offset: u64) -> Vec<u8> {
    let mut bytes = vec![0; LEN as usize];
    region.read_at(offset, &mut bytes).unwrap();
    bytes
}

impl Scene {
    fn new((transport, rails, backing): (&'static str, usize, Backing), owner: usize) -> Self {
        let mut layout = Layout::rails(transport, rails);
        (layout.limits.chunk, layout.limits.window) = (64 << 10, 128 << 10);
        layout.task_delay = Duration::from_micros(10);
        let mut world = World::new(0, layout).unwrap();
        let painted = |seed| Pattern::new(seed).bytes(0, 2 * LEN);
        let cache =
            backing.region(&world.engines[owner], "kv", painted(1), Access::ReadWrite).unwrap();
        let local =
            world.engines[1 - owner].register("own", painted(2), Access::ReadWrite).unwrap();
        let remote = world.region(1 - owner, "kv").unwrap();
        world.run_for(SECOND);
        Self { world, owner, cache, local, remote }
    }

    fn start(&self, writes: bool, blocks: &[Block], then: Then<'_>) -> Transfer {
        let peer = &self.world.peers[1 - self.owner];
        match writes {
            true => peer.write_then(&self.local, &self.remote, blocks, then).unwrap(),
            false => peer.read_then(&self.local, &self.remote, blocks, then).unwrap(),
        }
    }

    fn start_leased(&self, writes: bool) -> (Lease, Transfer) {
        let lease = self.world.engines[self.owner].lease().unwrap();
        let transfer = self.start(writes, &WHOLE, Then::notify(b"moved").lease(lease.id()));
        (lease, transfer)
    }

    /// How long a transfer takes.
    fn time(&mut self, writes: bool, then: Then<'_>) -> Duration {
        let (transfer, start) = (self.start(writes, &WHOLE, then), self.world.now());
        self.world.wait(&transfer).unwrap();
        self.world.now() - start
    }
}

#[test]
fn a_lease_closed_under_a_frozen_peer_keeps_its_memory_and_spares_the_rest() {
    const POINTS: u32 = 24;
    for (route, writes) in ROUTES.into_iter().flat_map(|route| [(route, true), (route, false)]) {
        let whole_time = Scene::new(route, 1).time(writes, Then::nothing());
        let (mut failed, mut succeeded) = (0, 0);
        for point in 0..=POINTS {
            let mut scene = Scene::new(route, point as usize % 2);
            let (lease, transfer) = scene.start_leased(writes);
            let bystander = scene.start(true, &[Block::new(LEN, LEN, LEN)], Then::nothing());
            let Scene { world, owner, cache, local, .. } = &mut scene;
            world.run_for((whole_time * 3 + Duration::from_micros(60)) * point / POINTS);
            world.frozen[1 - *owner] = true;
            let has_moved = Pattern::new(1).matches(0, &bytes(local, 0));
            world.run_for(Duration::from_micros(point.into()));

            lease.close().unwrap();
            let had_ended = bytes(cache, 0);
            cache.write_at(0, &[REUSED; LEN as usize]).unwrap();
            world.run_for(SECOND / 2);
            world.frozen = [false; 2];
            let outcome = world.wait(&transfer);
            world.wait(&bystander).unwrap();
            world.run_for(SECOND);

            let case = format!("{route:?}, writes {writes}, point {point}: {outcome:?}");
            assert!(bytes(cache, 0) == [REUSED; LEN as usize], "{case}");
            assert!(Pattern::new(2).matches(LEN, &bytes(cache, LEN)), "{case}");
            let is_notified = world.engines[*owner].try_notification().unwrap().is_some();
            assert_eq!(is_notified, outcome.is_ok(), "{case}");
            match outcome {
                Ok(_) => {
                    // A reader that was frozen has asked whether its lease stayed open.
                    assert!(writes || has_moved, "{case}");
                    assert!(had_ended == bytes(local, 0), "{case}");
                    succeeded += 1;
                }
                Err(error) => {
                    assert_eq!(error.kind(), ErrorKind::Closed, "{case}");
                    assert!(error.to_string().contains("lease") && !lease.is_done(), "{case}");
                    failed += 1;
                }
            }
            assert_eq!(world.peers[*owner].stats().counters.failovers, 0, "{case}");
        }
        assert!(failed > 2 && succeeded > 0, "{route:?}, {writes}: {failed} and {succeeded}");
    }
}

#[test]
fn a_lease_that_ends_normally_costs_a_round_trip_only_on_a_nic_and_no_queue_pair() {
    let round_trip = Duration::from_micros(10);
    for (route, writes) in
        [0, 2].into_iter().flat_map(|at| [(ROUTES[at], true), (ROUTES[at], false)])
    {
        let mut scene = Scene::new(route, 1);
        let plain = scene.time(writes, Then::nothing());
        let lease = scene.world.engines[1].lease().unwrap();
        let leased = scene.time(writes, Then::nothing().lease(lease.id()));
        let most = round_trip.mul_f32(if route.0 == "rc" { 1.01 } else { 0.01 });
        assert!(leased <= plain + most, "{route:?}: {leased:?}, not {plain:?}");
        scene.world.run_for(round_trip);
        assert_eq!(lease.outcome().unwrap().unwrap(), LEN);
        let links = scene.world.links();
        lease.close().unwrap();
        assert_eq!(scene.world.links(), links);
    }
}

#[test]
fn a_lease_fails_with_its_transfer_its_region_and_its_peer() {
    type Ending = fn(&Scene, &Transfer);
    let endings: [(Ending, ErrorKind); 3] = [
        (|_, transfer| transfer.cancel(), ErrorKind::Cancelled),
        (|scene, _| scene.cache.close().unwrap(), ErrorKind::Closed),
        (|scene, _| scene.world.peers[0].close().unwrap(), ErrorKind::PeerLost),
    ];
    for (route, (end, kind)) in [0, 2].into_iter().flat_map(|at| endings.map(|it| (ROUTES[at], it)))
    {
        let mut scene = Scene::new(route, 1);
        let (lease, transfer) = scene.start_leased(true);
        scene.world.run_for(Duration::from_micros(20));
        end(&scene, &transfer);
        assert!(scene.world.wait(&transfer).is_err());
        scene.world.run_for(SECOND);
        assert_eq!(lease.outcome().unwrap().unwrap_err().kind(), kind, "{route:?}");
    }
}

#[test]
fn a_frozen_writer_loses_only_the_mappings_that_its_lease_used() {
    let mut scene = Scene::new(ROUTES[6], 1);
    let engine = &scene.world.engines[1];
    let _other = Backing::Allocated.region(engine, "other", vec![0; 4096], Access::ReadWrite);
    let other = scene.world.region(0, "other").unwrap();
    let (lease, transfer) = scene.start_leased(true);
    // It never hears of its grant.
    scene.world.frozen[0] = true;
    scene.world.run_for(SECOND);
    lease.close().unwrap();
    scene.world.frozen[0] = false;
    assert_eq!(scene.world.wait(&transfer).unwrap_err().kind(), ErrorKind::Closed);
    assert!(!scene.remote.is_mapped() && other.is_mapped());

    let (lease, transfer) = scene.start_leased(true);
    scene.world.wait(&transfer).unwrap();
    scene.world.run_for(SECOND);
    assert!(lease.is_done() && bytes(&scene.cache, 0) == bytes(&scene.local, 0));
}
