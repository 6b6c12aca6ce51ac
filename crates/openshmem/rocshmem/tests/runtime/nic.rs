//! Setting up the mlx5 route for stand-in GPUs, on the software NIC. No kernel runs here.

use ferrywire_rocshmem::layout::{AtomicOp, Atomics, Context, Peer, Route};
use ferrywire_rocshmem::stand_in::state;
use ferrywire_test_gpu::Driver;

use crate::harness::{Job, Rank};
use crate::placement::{on_two_gpus, refused};

fn with_nics(driver: Driver, more: (&str, &str), run: impl FnOnce(&[(&str, &str)])) {
    let folders = [driver.library(), ferrywire_test_mlx5::library()]
        .map(|library| library.parent().unwrap().to_str().unwrap().to_owned());
    run(&[
        ("ROCSHMEM_BACKEND", "gda"),
        ("ROCSHMEM_DISABLE_MIXED_IPC", "1"),
        ("LD_LIBRARY_PATH", &folders.join(":")),
        ("FERRYWIRE_SYSFS", &ferrywire_test_mlx5::sysfs_with_pci()),
        more,
    ]);
}

fn check(rank: &Rank<'_>, is_on_gpu: bool) {
    let (memory, state) = (rank.runtime.memory(), state(rank.runtime).unwrap());
    assert_eq!(
        (rank.pe().heap_region().0.is_on_device(), state.atomics),
        (is_on_gpu, Atomics::Nic)
    );
    // SAFETY: the library has stored these structures there. A queue starts with five pointers.
    let (peer, pointers) = unsafe {
        let context = memory.read::<Context>(state.contexts).unwrap();
        let peer = memory.read::<Peer>(state.peers + rank.next() * size_of::<Peer>());
        (peer.unwrap(), memory.read::<[usize; 5]>(context.nic).unwrap())
    };
    assert_eq!(peer.route, Route::Nic);
    // The stand-in gives pinned pages an address for kernels that has this bit.
    assert!(pointers.iter().all(|pointer| pointer & 1 << 52 != 0), "{pointers:x?}");

    let word = state.heap + rank.block as usize;
    let add = |to, value| rank.runtime.nic_atomic(to, word, 4, AtomicOp::Add, [value, 0]).unwrap();
    assert_eq!(add(rank.next(), rank.me as u64 + 1), 0);
    rank.barrier();
    assert_eq!(add(rank.me, 0), rank.previous() as u64 + 1);
}

fn heap_is_reached(driver: Driver, heap: &str) {
    with_nics(driver, ("FERRYWIRE_HEAP", heap), |variables| {
        on_two_gpus(driver, variables, |rank| check(rank, heap == "gpu"));
    });
}

#[test]
fn cuda_kernels_get_mapped_queues_and_a_gpu_heap() {
    heap_is_reached(Driver::Cuda, "gpu");
}

#[test]
fn hip_kernels_get_mapped_queues_and_a_gpu_heap() {
    heap_is_reached(Driver::Hip, "gpu");
}

#[test]
fn a_pinned_heap_is_registered_at_the_cpus_address() {
    heap_is_reached(Driver::Hip, "pinned");
}

#[test]
fn a_gpu_that_cannot_map_the_doorbell_says_so() {
    with_nics(Driver::Cuda, ("TEST_GPU_PIN", "0"), |variables| {
        let words = "the GPU cannot reach the NIC's doorbell";
        refused(Job::new(2, variables).on(Driver::Cuda), |_, _| (), words);
    });
}
