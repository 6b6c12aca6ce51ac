//! Where heaps are put, and which routes and atomics follow from that.

use ferrywire_rocshmem::layout::{Atomics, Peer, Route};
use ferrywire_rocshmem::stand_in::state;
use ferrywire_rocshmem::{Backend, Options};
use ferrywire_test_gpu::{Count, Driver};

use crate::harness::{Job, Rank, SHM, TCP, assert_says};

/// Has this thread select the GPU with its rank's number, as a program would.
fn select_gpu(driver: Driver, gpu: usize) {
    // SAFETY: these are the functions' signatures. A stand-in's context is its GPU's number plus 1.
    let status = unsafe {
        match driver {
            Driver::Hip => {
                driver.function::<extern "C" fn(i32) -> i32>(c"hipSetDevice")(gpu as i32)
            }
            Driver::Cuda => {
                driver.function::<extern "C" fn(u32) -> i32>(c"cuInit")(0);
                driver.function::<extern "C" fn(usize) -> i32>(c"cuCtxSetCurrent")(gpu + 1)
            }
        }
    };
    assert_eq!(status, 0);
}

/// Reads the routes as a kernel does, and stores through the mapping if there is one.
fn check(rank: &Rank<'_>, is_on_gpu: bool, route: Route, atomics: Atomics) {
    let (memory, state) = (rank.runtime.memory(), state(rank.runtime).unwrap());
    assert_eq!((rank.pe().heap_region().0.is_on_device(), state.atomics), (is_on_gpu, atomics));
    // SAFETY: the state has a peer for each rank.
    let peer =
        |rank| unsafe { memory.read::<Peer>(state.peers + rank * size_of::<Peer>()) }.unwrap();
    let (own, next) = (peer(rank.me), peer(rank.next()));
    assert_eq!((own.route, own.heap, next.route), (Route::Mapped, state.heap, route));
    let word = state.heap + rank.block as usize;
    let there = rank.runtime.heaps().pointer(word, rank.next());
    assert_eq!(there, (route == Route::Mapped).then(|| next.heap + rank.block as usize));
    let (Some(there), Some(gpu)) = (there, memory.gpu()) else { return };
    assert_says(gpu.describe(), &format!("GPU {}", rank.me));
    // SAFETY: the word lies in the mapping.
    unsafe { gpu.write([rank.me as u8 + 1].as_ptr(), there, 1) }.unwrap();
    rank.barrier();
    let mut byte = [0];
    rank.runtime.heaps().load(word, &mut byte).unwrap();
    assert_eq!(byte, [rank.previous() as u8 + 1]);
}

pub fn on_two_gpus(driver: Driver, variables: &[(&str, &str)], body: impl FnOnce(&Rank<'_>)) {
    Job::new(2, variables).on(driver).start(|start| {
        select_gpu(driver, start.me);
        let in_order = |rank: &Rank<'_>| {
            body(rank);
            rank.barrier();
        };
        start.join(in_order).unwrap().leave().unwrap();
        assert_eq!(driver.count(Count::RegisteredBytes), 0);
    });
}

macro_rules! placements {
    ($($name:ident: $driver:ident, $variables:expr => $on_gpu:literal, $route:ident, $atomics:ident;)*) => {$(
        #[test]
        fn $name() {
            on_two_gpus(Driver::$driver, $variables, |rank| {
                check(rank, $on_gpu, Route::$route, Atomics::$atomics);
            });
        }
    )*};
}

const NO_ATOMICS: (&str, &str) = ("TEST_GPU_PEER_ATOMICS", "0");

placements! {
    cuda_gpus_of_one_host_map_gpu_heaps: Cuda, &[] => true, Mapped, Gpu;
    hip_gpus_of_one_host_map_gpu_heaps: Hip, &[] => true, Mapped, Gpu;
    cuda_gpus_without_atomics_leave_them_to_the_proxy: Cuda, &[NO_ATOMICS] => false, Mapped, Proxy;
    hip_gpus_without_atomics_leave_them_to_the_proxy: Hip, &[NO_ATOMICS] => false, Mapped, Proxy;
    a_gpu_heap_can_be_asked_for: Cuda, &[NO_ATOMICS, ("FERRYWIRE_HEAP", " GPU")] => true, Mapped, Gpu;
    a_pinned_heap_can_be_asked_for: Hip, &[("FERRYWIRE_HEAP", "pinned")] => false, Mapped, Proxy;
    tcp_needs_the_proxy: Hip, TCP => false, Proxy, Proxy;
    reverse_offload_maps_no_peer: Cuda, SHM => false, Proxy, Proxy;
    mapping_can_be_disabled: Cuda, &[("ROCSHMEM_DISABLE_MIXED_IPC", "1")] => false, Proxy, Proxy;
}

#[test]
fn with_no_gpu_the_cpus_of_one_host_apply_atomics_themselves() {
    Job::new(2, &[]).run(|rank| check(rank, false, Route::Mapped, Atomics::Gpu));
}

/// Every rank is refused, and none waits for another.
pub fn refused(job: Job<'_>, change: impl FnOnce(usize, &mut Options), words: &str) {
    job.start(|start| {
        let mut options = start.options.clone();
        change(start.me, &mut options);
        let error = start.join_with(options, |_| ()).err().expect("the start succeeded");
        assert_says(error, words);
    });
}

#[test]
fn a_gpu_heap_is_refused_where_the_proxy_is_needed() {
    let job =
        Job::new(2, &[("FERRYWIRE_TRANSPORTS", "tcp"), ("FERRYWIRE_HEAP", "gpu")]).on(Driver::Cuda);
    refused(job, |_, _| (), "FERRYWIRE_HEAP is gpu, but the first transport is not shm");
}

#[test]
fn a_gpu_heap_that_cannot_be_mapped_names_the_remedy() {
    let job = Job::new(2, &[("TEST_GPU_IPC", "0")]).on(Driver::Hip);
    refused(job, |_, _| (), "FERRYWIRE_HEAP=pinned");
}

#[test]
fn the_ipc_backend_is_refused_where_heaps_are_not_mapped() {
    let job = Job::new(2, &[("FERRYWIRE_TRANSPORTS", "tcp"), ("ROCSHMEM_BACKEND", "ipc")]);
    refused(job, |_, _| (), "rank 0 cannot map the heap of rank 1; ROCSHMEM_BACKEND=ipc");
}

#[test]
fn ranks_must_agree_on_the_backend() {
    let change = |rank, options: &mut Options| {
        options.backend = [Backend::Auto, Backend::Proxy][rank];
    };
    refused(Job::new(2, &[]), change, "ROCSHMEM_BACKEND is not the same on rank");
}
