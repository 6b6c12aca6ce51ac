//! GPU to GPU on one host: what a peer maps, on which GPU, and for how long.

use ferrywire::{Access, Block, ErrorKind, Plan, Then, Vendor};
use ferrywire_test_gpu::{Count, Driver, Hold};
use ferrywire_test_support::process::{PATIENCE, eventually};
use ferrywire_transport::Direction;

use crate::assert_says;
use crate::caches::{Cache, Kind, Pair, SMALL_BLOCKS, Shape, driver_calls, engine, region};

const PAGES: Shape = Shape { layers: 3, blocks: 512, block_len: 4096 };

on_stand_ins!(
    a_peer_maps_only_what_has_no_neighbour,
    imports_open_on_the_gpu_of_the_local_region,
    gpus_that_cannot_reach_each_other_go_through_the_host without "TEST_GPU_PEER_ACCESS",
    closing_a_region_waits_for_its_unmapping,
    a_packed_transfer_to_a_closed_region_fails_alone,
    a_cancelled_packed_transfer_leaves_the_connection_working,
    two_engines_of_one_process_need_no_handle,
    allocated_memory_is_zeroed_and_on_its_gpu,
);

fn a_peer_maps_only_what_has_no_neighbour(driver: Driver) {
    for (kind, is_mapped) in
        [(Kind::Whole, true), (Kind::Allocated, true), (Kind::Slice, false), (Kind::Virtual, false)]
    {
        let mut pair = Pair::new(driver, "shm", (Kind::Virtual, 0), kind, PAGES);
        pair.write_and_read();
        assert_eq!(pair.remotes[0].is_mapped(), is_mapped, "{kind:?}");
        // Each layer, or else the owner's one buffer.
        assert_eq!(driver.count(Count::OpenImports), if is_mapped { 3 } else { 1 }, "{kind:?}");
        assert!(pair.bytes_on_rails() < pair.plan.bytes() / 20, "{kind:?} went through the host");
        drop(pair);
        eventually("every import is closed", || driver.count(Count::OpenImports) == 0);
    }
}

fn imports_open_on_the_gpu_of_the_local_region(driver: Driver) {
    // A stray context on the owner's GPU must not attract them.
    let _stray = crate::first_gpu().allocate(4096).unwrap();
    for kind in [Kind::Whole, Kind::Slice] {
        Pair::new(driver, "shm", (Kind::Slice, 2), kind, PAGES).write_and_read();
    }
    assert_eq!([0, 1, 2].map(|gpu| driver.imports_on(gpu)), [0, 0, 4]);
    assert_eq!([0, 1].map(|gpu| driver.copies_on(gpu)), [0, 0]);
}

fn gpus_that_cannot_reach_each_other_go_through_the_host(driver: Driver) {
    let mut pair = Pair::new(driver, "shm", (Kind::Slice, 1), Kind::Whole, PAGES);
    pair.write_and_read();
    assert!(pair.bytes_on_rails() >= 2 * pair.plan.bytes());
}

fn closing_a_region_waits_for_its_unmapping(driver: Driver) {
    let mut pair = Pair::new(driver, "shm", (Kind::Slice, 0), Kind::Whole, PAGES);
    pair.write_and_read();
    assert_eq!(pair.owner.ask("close"), "done");
    // The owner waits only so long for a peer that is kept off its core.
    eventually("the handles are closed", || driver.count(Count::OpenImports) == 0);
    assert!(pair.remotes.iter().all(|remote| remote.is_closed()));
}

fn a_packed_transfer_to_a_closed_region_fails_alone(driver: Driver) {
    let mut pair = Pair::new(driver, "shm", (Kind::Slice, 0), Kind::Slice, SMALL_BLOCKS);
    pair.transfer(Direction::Write, 1);
    let address = pair.cache.layers[0].as_ptr().wrapping_sub(512);
    pair.cache.paint(2);
    let hold = Hold::new(driver, address);
    let write = pair.peer.write_plan(&pair.plan, Then::nothing()).unwrap();
    eventually("the write is being packed", || hold.has_blocked());
    assert_eq!(pair.owner.ask("close"), "done");
    drop(hold);
    assert_eq!(write.wait_timeout(PATIENCE).unwrap_err().kind(), ErrorKind::Closed);
    assert_eq!(pair.owner.ask("holds 1"), "true", "bytes landed after the close");
    pair.peer.notify(b"still there").unwrap().wait().unwrap();
}

fn a_cancelled_packed_transfer_leaves_the_connection_working(driver: Driver) {
    let mut pair = Pair::new(driver, "shm", (Kind::Slice, 0), Kind::Slice, PAGES);
    for _ in 0..50 {
        let writes = [(); 4].map(|()| pair.peer.write_plan(&pair.plan, Then::nothing()).unwrap());
        writes.iter().for_each(|write| write.cancel());
        for outcome in writes.map(|write| write.wait_timeout(PATIENCE)) {
            assert!(outcome.err().is_none_or(|error| error.kind() == ErrorKind::Cancelled));
        }
    }
    pair.write_and_read();
    assert_eq!(pair.peer.stats().counters.in_flight, 0);
}

fn two_engines_of_one_process_need_no_handle(driver: Driver) {
    let [near, far] = [(); 2].map(|()| engine("shm"));
    let source = Cache::new(driver, &near, (Kind::Virtual, 0), PAGES);
    let sink = Cache::new(driver, &far, (Kind::Slice, 0), PAGES);
    let peer = near.connect(far.address()).unwrap();
    let mut plan = Plan::new();
    for layer in &source.layers {
        let blocks: Vec<_> =
            (0..512).map(|n| Block::new(n * 4096, (511 - n) * 4096, 4096)).collect();
        plan.extend(layer, &peer.region(layer.name()).unwrap(), &blocks).unwrap();
    }
    source.paint(3);
    let before = driver_calls(driver);
    peer.write_plan(&plan, Then::nothing()).unwrap().wait().unwrap();
    assert_eq!(driver_calls(driver) - before, 2);
    assert_eq!(driver.imports_on(0), 0);
    assert!(sink.holds(3));
}

fn allocated_memory_is_zeroed_and_on_its_gpu(driver: Driver) {
    let engine = engine("shm");
    for _ in 0..2 {
        let made = region(driver, &engine, "kv", (Kind::Allocated, 1), 5000);
        let vendor = if driver == Driver::Cuda { Vendor::Nvidia } else { Vendor::Amd };
        assert_eq!(made.gpu(), Some((vendor, 1)));
        let mut bytes = [1; 5000];
        made.read_at(0, &mut bytes).unwrap();
        assert_eq!(bytes, [0; 5000]);
        made.write_at(0, &[7; 5000]).unwrap();
        made.close().unwrap();
    }
    let missing = engine.allocate_on_gpu("kv", 8, Access::ReadWrite, 9).unwrap_err();
    assert_says(missing, &["GPU 9", "3 GPUs"]);
}
