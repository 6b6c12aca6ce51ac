//! Plans and paged caches, through documented items alone.

use std::time::Duration;

use ferrywire::{
    Access, Block, Engine, ErrorKind, PageArray, Pages, Peer, Plan, RawMemory, Region, Result,
    Settings, Then,
};
use ferrywire_test_support::process::PATIENCE;

fn pair(transport: &str) -> (Engine, Engine, Peer) {
    let open = || Engine::new(Settings::new().set("transports", transport)).unwrap();
    let (near, far) = (open(), open());
    let peer = near.connect(far.address()).unwrap();
    (near, far, peer)
}

fn contents(region: &Region) -> Vec<u8> {
    let mut bytes = vec![0; region.len() as usize];
    region.read_at(0, &mut bytes).unwrap();
    bytes
}

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(outcome: Result<T>, kind: ErrorKind, words: &str) {
    let error = outcome.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
}

/// A cache "kv" of `layers` equal arrays, cut from a region "pool" of `bytes`.
fn cache(engine: &Engine, bytes: Vec<u8>, layers: u64, shape: &[u64], axis: usize) -> Pages {
    let pool = engine.register("pool", bytes, Access::ReadOnly).unwrap();
    let size = pool.len() / layers;
    let layer = |n| PageArray::in_region(&pool, n * size..(n + 1) * size, "uint8", shape, axis);
    let layers: Vec<_> = (0..layers).map(|n| layer(n).unwrap()).collect();
    // The cache alone keeps the memory alive from here on.
    pool.close().unwrap();
    engine.register_pages("kv", layers, Access::ReadWrite).unwrap()
}

#[test]
fn a_plan_merges_within_each_pair_and_can_be_used_again() {
    for transport in ["shm", "tcp"] {
        let (near, far, peer) = pair(transport);
        let local = near.register("local", (1..=8).collect(), Access::ReadOnly).unwrap();
        let targets = ["a", "b"].map(|name| far.allocate(name, 4, Access::ReadWrite).unwrap());
        let [a, b] = ["a", "b"].map(|name| peer.region(name).unwrap());
        let mut plan = Plan::new();
        plan.push(&local, &a, Block::new(0, 0, 2)).unwrap();
        plan.extend(&local, &b, &[Block::new(6, 0, 2), Block::new(4, 2, 2)]).unwrap();
        plan.push(&local, &a, Block::new(2, 2, 2)).unwrap();
        assert_eq!((plan.blocks(), plan.bytes()), (3, 8));

        assert_eq!(peer.write_plan(&plan, Then::notify(b"all")).unwrap().wait().unwrap(), 8);
        assert_eq!(far.notification(Some(PATIENCE)).unwrap().data(), b"all");
        assert_eq!(targets.each_ref().map(contents), [[1, 2, 3, 4], [7, 8, 5, 6]]);
        targets[1].write_at(0, &[0; 2]).unwrap();
        peer.read_plan(&plan, Then::nothing()).unwrap().wait().unwrap();
        assert_eq!(contents(&local), [1, 2, 3, 4, 5, 6, 0, 0]);
        assert_eq!(peer.write_plan(&Plan::new(), Then::nothing()).unwrap().wait().unwrap(), 0);
    }
}

#[test]
fn a_plan_refuses_blocks_out_of_range_and_stays_as_it_was() {
    let (near, far, peer) = pair("tcp");
    let local = near.allocate("local", 8, Access::ReadOnly).unwrap();
    far.allocate("remote", 4, Access::ReadWrite).unwrap();
    let remote = peer.region("remote").unwrap();
    let mut plan = Plan::new();
    for (block, side) in [
        (Block::new(u64::MAX, 0, 2), "local"),
        (Block::new(1, 1, u64::MAX), "local"),
        (Block::new(0, u64::MAX, 2), "remote"),
        (Block::new(0, 1, 4), "remote"),
    ] {
        let outcome = plan.extend(&local, &remote, &[Block::new(0, 0, 1), block]);
        assert_fails(outcome, ErrorKind::Invalid, &format!("the {side} region"));
        assert_eq!((plan.blocks(), plan.bytes()), (0, 0));
    }
}

#[test]
fn a_plan_tells_apart_the_regions_of_different_engines_and_connections() {
    let (near, far, peer) = pair("tcp");
    let (other, _other_far, _other_peer) = pair("tcp");
    let [local, foreign] = [&near, &other].map(|it| it.allocate("a", 8, Access::ReadOnly).unwrap());
    far.allocate("a", 8, Access::ReadWrite).unwrap();
    let remote = peer.region("a").unwrap();
    let stale = near.connect(far.address()).unwrap().region("a").unwrap();
    for (second, words) in
        [((&foreign, &remote), "another engine"), ((&local, &stale), "another connection")]
    {
        let mut plan = Plan::new();
        plan.push(&local, &remote, Block::new(0, 0, 4)).unwrap();
        plan.push(second.0, second.1, Block::new(4, 4, 4)).unwrap();
        assert_fails(peer.write_plan(&plan, Then::nothing()), ErrorKind::Invalid, words);
    }
}

#[test]
fn pages_move_by_id_between_caches_that_group_their_layers_differently() {
    for transport in ["shm", "tcp"] {
        let (near, far, peer) = pair(transport);
        let local = cache(&near, (1..=24).collect(), 2, &[2, 3, 2], 1);
        let owned = cache(&far, vec![0; 16], 1, &[2, 2, 2, 2], 2);
        let remote = peer.pages("kv").unwrap();
        assert_eq!((local.count(), remote.count(), remote.block_bytes()), (3, 2, 8));
        peer.write_pages(&local, &[2], &remote, &[1], Then::nothing()).unwrap().wait().unwrap();
        let expected = [0, 0, 5, 6, 0, 0, 11, 12, 0, 0, 17, 18, 0, 0, 23, 24];
        assert_eq!(contents(&owned.arrays()[0]), expected);
        let read = peer.read_pages(&local, &[1, 0], &remote, &[1, 1], Then::nothing());
        read.unwrap().wait().unwrap();
        assert_eq!(contents(&local.arrays()[1]), [17, 18, 17, 18, 17, 18, 23, 24, 23, 24, 23, 24]);

        for (from, to, words) in [
            (&[0, 1][..], &[1, 1][..], "more than once"),
            (&[u64::MAX], &[0], "the cache has 3 pages"),
            (&[0], &[0, 1], "1 items"),
        ] {
            let outcome = peer.write_pages(&local, from, &remote, to, Then::nothing());
            assert_fails(outcome, ErrorKind::Invalid, words);
        }
    }
}

#[test]
fn a_lookup_of_pages_can_be_polled_and_a_closed_cache_frees_its_names() {
    let (_near, far, peer) = pair("tcp");
    let owned = cache(&far, vec![0; 3000], 3000, &[1], 0);
    let mut lookup = peer.start_pages_lookup("kv");
    let remote = loop {
        match lookup.try_wait() {
            Some(outcome) => break outcome.unwrap(),
            None => std::thread::sleep(Duration::from_millis(1)),
        }
    };
    assert_eq!(remote.arrays().len(), 3000);
    assert_eq!(lookup.wait(Some(Duration::ZERO)).unwrap().name(), "kv");
    owned.close().unwrap();
    assert!(owned.is_closed());
    assert_fails(peer.pages("kv"), ErrorKind::NotFound, "no paged cache");
    cache(&far, vec![0; 3000], 3000, &[1], 0);
}

#[test]
fn a_wrong_description_registers_nothing() {
    let (_near, far, _peer) = pair("tcp");
    let pool = far.allocate("pool", 64, Access::ReadWrite).unwrap();
    let array = |shape: &[u64], axis| PageArray::in_region(&pool, 0..64, "uint8", shape, axis);
    for (shape, axis, words) in [
        (&[8, 8][..], 2, "no axis 2"),
        (&[8, 8], usize::MAX, "no axis"),
        (&[7, 8], 0, "whole bytes"),
        (&[0, 8], 0, "whole bytes"),
        (&[1 << 63, 2, 8], 2, "whole bytes"),
    ] {
        let layers = [array(&[64], 0).unwrap(), array(shape, axis).unwrap()];
        assert_fails(far.register_pages("kv", layers, Access::ReadOnly), ErrorKind::Invalid, words);
    }
    assert_fails(far.register_pages("kv", [], Access::ReadOnly), ErrorKind::Invalid, "empty");
    far.register("kv#1/2:1x64", Vec::new(), Access::ReadOnly).unwrap();
    let layers = [array(&[64], 0).unwrap(), array(&[64], 0).unwrap()];
    assert_fails(far.register_pages("kv", layers, Access::ReadOnly), ErrorKind::Invalid, "in use");
    far.register_pages("kv", [array(&[64], 0).unwrap()], Access::ReadOnly).unwrap();

    let beyond = PageArray::in_region(&pool, 1..65, "uint8", &[64], 0);
    assert_fails(beyond, ErrorKind::Invalid, "out of range");
    let memory = RawMemory::new(pool.as_ptr(), 64);
    // SAFETY: `pool` stays open as long as the engine.
    let unowned = unsafe { far.register_raw("unowned", memory, Access::ReadOnly) }.unwrap();
    let array = PageArray::in_region(&unowned, 0..64, "uint8", &[64], 0);
    assert_fails(array, ErrorKind::Invalid, "from_raw");
}
