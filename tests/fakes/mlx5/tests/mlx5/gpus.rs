//! Engines on the software NIC, with the memory of stand-in GPUs behind its PCI bus.

use ferrywire::{Access, Atomic, AtomicOp, ErrorKind, RawMemory, Region, Then};
use ferrywire_conformance::{Bed, Pair, Side, finish, kind_of, remote, whole};
use ferrywire_test_gpu::Driver;
use ferrywire_transport::verbs::sys::ACCESS_RELAXED_ORDERING;

use crate::encoder::symbol;

const LEN: u64 = 100_000;

/// As in `nic.h`.
#[derive(Clone, Copy)]
#[repr(C)]
enum Path {
    Usual = 1,
    Direct = 2,
}

/// How many registrations of [`LEN`] bytes take `path`, with relaxed ordering.
fn relaxed_regions(path: Path) -> i32 {
    let count = symbol::<extern "C" fn(usize, Path, u32) -> i32>("test_nic_count_regions");
    count(LEN as usize, path, ACCESS_RELAXED_ORDERING)
}

/// [`LEN`] zeros that start `skip` bytes into an allocation. A NIC applies their atomics.
fn on_gpu(side: &Side, gpu: usize, skip: usize) -> Region {
    let buffer = ferrywire_gpu::list().unwrap()[gpu].allocate(LEN + skip as u64).unwrap();
    buffer.write(skip as u64, &vec![0; LEN as usize]).unwrap();
    let memory = RawMemory::new(buffer.address().wrapping_add(skip), LEN).owner(Box::new(buffer));
    // SAFETY: the region owns the memory.
    unsafe { side.engine.register_raw("gpu", memory.nic_atomics(), Access::ReadWrite) }.unwrap()
}

/// A write, one with a signal, and a read are each in `b`'s GPU once they have succeeded.
fn transfers_land(pair: &Pair, driver: Driver, target: &Region) {
    let driver_copies = || driver.copies_on(0) + driver.copies_on(1);
    let holds = |byte: u8| {
        let mut bytes = vec![0; LEN as usize - 8];
        target.read_at(0, &mut bytes).unwrap();
        bytes.iter().all(|&found| found == byte)
    };
    let source = pair.a.engine.register("source", vec![1; LEN as usize - 8], Access::ReadWrite);
    let (source, there, blocks) = (source.unwrap(), remote(&pair.ab, target), whole(LEN - 8));
    assert!(there.is_on_device());
    let add = Atomic::u64(AtomicOp::Add(5 << 32));

    let copies = driver_copies();
    finish(pair.ab.write(&source, &there, &whole(4096)));
    let mut first = [0; 4096];
    assert_eq!(driver_copies(), copies);
    target.read_at(0, &mut first).unwrap();
    assert_eq!(first, [1; 4096]);

    let copies = driver_copies();
    finish(pair.ab.write_then(&source, &there, &blocks, Then::signal(&there, LEN - 8, add)));
    assert_eq!(finish(pair.ab.atomic(&there, LEN - 8, add)), 5 << 32);
    assert_eq!(driver_copies(), copies);
    assert!(holds(1));
    assert_eq!(target.load(LEN - 8).unwrap(), 10 << 32);

    source.write_at(0, &vec![2; LEN as usize - 8]).unwrap();
    let copies = driver_copies();
    finish(pair.ba.read(target, &remote(&pair.ba, &source), &blocks));
    assert_eq!(driver_copies(), copies);
    assert!(holds(2));
}

/// `b` has `mlx5_1`, whose second device is beside GPU 1.
fn takes_path(bed: &Bed, driver: Driver, (gpu, skip): (usize, usize), path: Path) {
    driver.load();
    let pair = bed.pair();
    let target = on_gpu(&pair.b, gpu, skip);
    assert_eq!(relaxed_regions(path), 1);
    transfers_land(&pair, driver, &target);
}

case!(relaxed_writes_are_in_an_amd_gpu_on_success, [], |bed| {
    takes_path(bed, Driver::Hip, (0, 0), Path::Usual)
});

case!(relaxed_ordering_can_be_switched_off, ["FERRYWIRE_RELAXED_ORDERING" = "0"], |bed| {
    Driver::Hip.load();
    let pair = bed.pair();
    let target = on_gpu(&pair.b, 0, 0);
    assert_eq!(relaxed_regions(Path::Usual), 0);
    transfers_land(&pair, Driver::Hip, &target);
});

case!(a_nic_without_data_direct_takes_its_usual_path, [], |bed| {
    takes_path(bed, Driver::Cuda, (1, 0), Path::Usual)
});

case!(data_direct_reaches_the_gpu_beside_it, ["TEST_NIC_DATA_DIRECT" = "1"], |bed| {
    takes_path(bed, Driver::Cuda, (1, 0), Path::Direct)
});

case!(data_direct_is_not_for_a_far_gpu, ["TEST_NIC_DATA_DIRECT" = "1"], |bed| {
    takes_path(bed, Driver::Cuda, (0, 0), Path::Usual)
});

case!(
    data_direct_is_not_for_a_region_that_starts_within_a_page,
    ["TEST_NIC_DATA_DIRECT" = "1"],
    |bed| { takes_path(bed, Driver::Cuda, (1, 512), Path::Usual) }
);

case!(data_direct_is_not_for_an_amd_gpu, ["TEST_NIC_DATA_DIRECT" = "1"], |bed| {
    takes_path(bed, Driver::Hip, (1, 0), Path::Usual)
});

case!(
    data_direct_can_be_switched_off,
    ["TEST_NIC_DATA_DIRECT" = "1", "FERRYWIRE_DATA_DIRECT" = "0"],
    |bed| { takes_path(bed, Driver::Cuda, (1, 0), Path::Usual) }
);

case!(a_peer_on_this_host_neither_maps_nor_adds_to_a_nics_words, [], |bed| {
    Driver::Cuda.load();
    let [a, b] = [(); 2].map(|()| bed.second(&[("transports", "shm,mlx5")]));
    let peer = a.engine.connect(b.engine.address()).unwrap();
    let there = remote(&peer, &on_gpu(&b, 0, 0));
    assert_eq!((peer.transport(), there.is_mapped()), ("shm", false));
    let refusal = kind_of(peer.atomic(&there, 0, Atomic::u64(AtomicOp::Add(1))));
    assert_eq!(refusal, ErrorKind::Unsupported);
});
