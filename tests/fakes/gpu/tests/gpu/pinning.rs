//! Same-host copies between a GPU and host memory, which a kernel reaches once it is pinned.

use std::time::{Duration, Instant};

use ferrywire::{Access, Block, Engine, Peer, Plan, RawMemory, Region, RemoteRegion, Then};
use ferrywire_test_gpu::{Count, Driver, Spin};
use ferrywire_test_support::process::PATIENCE;
use ferrywire_transport::Direction::{self, Read, Write};
use ferrywire_verify::Pattern;

use crate::alone;
use crate::caches::{Kind, Pair, SMALL_BLOCKS, Shape, driver_calls, engine, region};

const MIB: u64 = 1 << 20;
const GPU: (Kind, usize) = (Kind::Whole, 0);

on_stand_ins!(
    a_peers_memory_takes_one_launch_and_is_unpinned_when_it_closes,
    our_own_memory_takes_one_launch_and_is_unpinned_when_it_closes,
    layers_take_one_launch_and_are_unpinned_when_the_peer_goes,
    a_small_transfer_pins_nothing,
    views_of_one_allocation_may_overlap,
    a_refusal_is_met_once without "TEST_GPU_PIN",
    a_large_region_is_pinned_over_several_steps,
    the_application_can_still_pin_allocated_memory,
    read_only_memory_is_pinned_where_the_driver_can,
    what_the_application_has_pinned_is_used_only_if_it_is_whole,
);

#[track_caller]
fn wait_until_unpinned(driver: Driver) {
    let deadline = Instant::now() + PATIENCE;
    while driver.count(Count::RegisteredBytes) > 0 {
        assert!(Instant::now() < deadline, "memory is still pinned");
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// Each direction is one launch and one wait.
fn assert_direct(pair: &mut Pair) {
    assert_eq!(pair.write_and_read(), [[2, 0]; 2]);
    assert!((1..=12).contains(&pair.driver.count(Count::LargestHostGrid)));
    assert!(pair.driver.count(Count::RegisteredBytes) >= pair.plan.bytes());
}

fn a_peers_memory_takes_one_launch_and_is_unpinned_when_it_closes(driver: Driver) {
    let mut pair = Pair::new(driver, "shm", GPU, Kind::AllocatedHost, SMALL_BLOCKS);
    assert_direct(&mut pair);
    assert_eq!(driver.count(Count::HostRegistrations), 1);
    assert_eq!(pair.owner.ask("close"), "done");
    wait_until_unpinned(driver);
}

fn our_own_memory_takes_one_launch_and_is_unpinned_when_it_closes(driver: Driver) {
    // A process maps a peer's GPU memory only on a GPU that it uses.
    let _in_use = region(driver, &engine("shm"), "other", GPU, MIB);
    let mut pair = Pair::new(driver, "shm", (Kind::AllocatedHost, 0), Kind::Whole, SMALL_BLOCKS);
    assert_direct(&mut pair);
    // Unpinning waits for this kernel, and closing must not.
    let spin = Spin::new(driver);
    pair.cache.layers[0].close().unwrap();
    drop(spin);
    wait_until_unpinned(driver);
}

fn layers_take_one_launch_and_are_unpinned_when_the_peer_goes(driver: Driver) {
    let shape = Shape { layers: 80, blocks: 16, block_len: 4096 };
    let mut pair = Pair::new(driver, "shm", GPU, Kind::AllocatedHost, shape);
    assert_direct(&mut pair);
    drop(pair.owner);
    wait_until_unpinned(driver);
}

fn a_small_transfer_pins_nothing(driver: Driver) {
    let shape = Shape { blocks: 16, ..SMALL_BLOCKS };
    Pair::new(driver, "shm", GPU, Kind::AllocatedHost, shape).write_and_read();
    assert_eq!(driver.count(Count::HostRegistrations), 0);
}

fn a_refusal_is_met_once(driver: Driver) {
    let bed = Bed::new();
    let host = bed.owner.allocate("far", 130 * MIB, Access::ReadWrite).unwrap();
    let local = region(driver, &bed.user, "near", GPU, 4 * MIB);
    for direction in [Write, Read] {
        bed.check(driver, direction, &local, &host, &spread(3, 64 * MIB));
    }
    assert_eq!(driver.count(Count::HostRegistrations), 1);
}

/// Two engines in this process.
struct Bed {
    peer: Peer,
    user: Engine,
    owner: Engine,
    seed: std::cell::Cell<u64>,
}

impl Bed {
    fn new() -> Self {
        let (user, owner) = (engine("shm"), engine("shm"));
        Self { peer: user.connect(owner.address()).unwrap(), user, owner, seed: 0.into() }
    }

    /// Moves and checks the blocks, and gives the driver calls that the transfer took.
    fn check(
        &self,
        driver: Driver,
        direction: Direction,
        local: &Region,
        far: &Region,
        blocks: &[Block],
    ) -> u64 {
        let remote: RemoteRegion = self.peer.region(far.name()).unwrap();
        let pattern = Pattern::new(self.seed.replace(self.seed.get() + 1));
        let ends = |block: &Block| match direction {
            Write => ((local, block.local), (far, block.remote)),
            Read => ((far, block.remote), (local, block.local)),
        };
        for block in blocks {
            let (source, at) = ends(block).0;
            source.write_at(at, &pattern.bytes(block.local, block.len)).unwrap();
        }
        let mut plan = Plan::new();
        plan.extend(local, &remote, blocks).unwrap();
        let before = driver_calls(driver);
        let transfer = match direction {
            Write => self.peer.write_plan(&plan, Then::nothing()),
            Read => self.peer.read_plan(&plan, Then::nothing()),
        };
        transfer.unwrap().wait_timeout(PATIENCE).unwrap();
        let calls = driver_calls(driver) - before;
        for block in blocks {
            let ((destination, at), mut bytes) = (ends(block).1, vec![0; block.len as usize]);
            destination.read_at(at, &mut bytes).unwrap();
            assert!(pattern.matches(block.local, &bytes), "{block:?} differs");
        }
        calls
    }
}

/// Blocks of 384 KiB, `stride` apart at the peer. All but the first lie across a multiple of it.
fn spread(count: u64, stride: u64) -> Vec<Block> {
    let len = 384 << 10;
    (0..count).map(|n| Block::new(n * len, (n * stride).saturating_sub(1001), len)).collect()
}

/// 12 MiB, which takes more than two driver calls if it goes as pageable memory.
fn many_blocks() -> Vec<Block> {
    (0..48).map(|n| Block::new(n << 18, (47 - n) << 18, 1 << 18)).collect()
}

fn a_large_region_is_pinned_over_several_steps(driver: Driver) {
    let bed = Bed::new();
    let host = bed.owner.allocate("far", 257 * MIB, Access::ReadWrite).unwrap();
    let local = region(driver, &bed.user, "near", GPU, 4 * MIB);
    let blocks = spread(5, 64 * MIB);
    bed.check(driver, Write, &local, &host, &blocks);
    assert_eq!(driver.count(Count::RegisteredBytes), 256 * MIB);
    assert_eq!(bed.check(driver, Read, &local, &host, &blocks), 2);
    assert_eq!(driver.count(Count::RegisteredBytes), 257 * MIB);
}

/// The GPU benchmark's host memory is such views.
fn views_of_one_allocation_may_overlap(driver: Driver) {
    let bed = Bed::new();
    let whole = bed.owner.allocate("whole", 16 * MIB, Access::ReadWrite).unwrap();
    let local = region(driver, &bed.user, "near", GPU, 12 * MIB);
    for offset in [0, (3 << 20) + 100] {
        let memory = RawMemory::new(whole.as_ptr().wrapping_add(offset), 12 * MIB);
        let name = format!("view {offset}");
        // SAFETY: the view lies in the allocation, and keeps that alive.
        let view = unsafe { bed.owner.register_raw(&name, memory, Access::ReadWrite) }.unwrap();
        assert_eq!(
            [Write, Read].map(|it| bed.check(driver, it, &local, &view, &many_blocks())),
            [2; 2]
        );
    }
    bed.owner.close().unwrap();
    wait_until_unpinned(driver);
}

fn the_application_can_still_pin_allocated_memory(driver: Driver) {
    let bed = Bed::new();
    let far = region(driver, &bed.owner, "far", GPU, 12 * MIB);
    let host = bed.user.allocate("near", 12 * MIB, Access::ReadWrite).unwrap();
    assert_eq!(bed.check(driver, Read, &host, &far, &many_blocks()), 2);
    assert_eq!(driver.pin(host.as_ptr() as usize, 12 << 20, 0), 0);
    assert_eq!(bed.check(driver, Write, &host, &far, &many_blocks()), 2);
}

/// The driver calls of a read from memory that this side maps read-only.
fn read_read_only(driver: Driver) -> u64 {
    let bed = Bed::new();
    let host = bed.owner.allocate("far", 12 * MIB, Access::ReadOnly).unwrap();
    let local = region(driver, &bed.user, "near", GPU, 12 * MIB);
    bed.check(driver, Read, &local, &host, &many_blocks())
}

fn read_only_memory_is_pinned_where_the_driver_can(driver: Driver) {
    assert_eq!(read_read_only(driver) == 2, driver == Driver::Cuda);
}

#[test]
fn read_only_memory_is_copied_where_cuda_cannot_pin_it() {
    alone(Some(Driver::Cuda), &[("TEST_GPU_PIN_READ_ONLY", "0")], || {
        assert!(read_read_only(Driver::Cuda) > 2);
    });
}

fn what_the_application_has_pinned_is_used_only_if_it_is_whole(driver: Driver) {
    const LEN: usize = 12 << 20;
    const READ_ONLY: u32 = 8;
    let bed = Bed::new();
    let far = region(driver, &bed.owner, "far", GPU, LEN as u64);
    let start = vec![0u8; LEN].leak().as_mut_ptr();
    let memory = RawMemory::new(start, LEN as u64);
    // SAFETY: the memory is never freed.
    let host = unsafe { bed.user.register_raw("near", memory, Access::Local) }.unwrap();
    let is_direct =
        || [Write, Read].map(|it| bed.check(driver, it, &host, &far, &many_blocks()) == 2);
    let (start, last_page) = (start as usize, start as usize + LEN - 4096);

    assert_eq!(driver.pin(start, LEN, 0), 0);
    assert_eq!(is_direct(), [true; 2]);
    driver.unpin(start);
    assert_eq!(is_direct(), [false; 2]);

    assert_eq!([start, last_page].map(|at| driver.pin(at, 4096, 0)), [0; 2]);
    assert_eq!(is_direct(), [false; 2], "the middle is not pinned");
    [start, last_page].into_iter().for_each(|at| driver.unpin(at));

    assert_eq!(driver.pin(start, LEN, READ_ONLY), 0);
    assert_eq!(is_direct(), [true, driver == Driver::Hip], "only HIP ignores the flag");
}
