//! Finding drivers, telling whose memory a range is, and copying.

use std::ffi::c_int;
use std::os::fd::AsFd;

use ferrywire::{Access, Engine, RawMemory, Settings};
use ferrywire_gpu as gpu;
use ferrywire_test_gpu::{Count, Driver};
use ferrywire_transport::{Move, Place};
use ferrywire_verify::Pattern;

use crate::memory::{MIB, Memory, assert_no_error_is_left};
use crate::{assert_says, first_gpu};

on_every_gpu!(
    device_memory_is_told_from_host_memory,
    a_batch_of_copies_has_landed_when_it_returns,
    a_malformed_ipc_handle_is_an_error,
    a_forked_child_leaves_its_parents_memory_alone,
);

on_stand_ins!(
    locating_neither_loads_nor_starts_a_driver,
    the_cpu_cannot_touch_the_stand_ins_memory,
    a_range_that_runs_past_device_memory_is_refused,
    the_callers_current_gpu_is_put_back,
    staging_buffers_are_pinned_once_and_reused,
    a_failed_call_names_the_gpu_and_the_cause without "TEST_GPU_COPIES",
);

fn locating_neither_loads_nor_starts_a_driver(driver: Driver) {
    let word = 0u64;
    let is_on_host = || gpu::locate(&raw const word as usize, 8).unwrap().is_none();
    assert!(is_on_host() && !gpu::loaded());
    driver.load();
    assert!(is_on_host() && gpu::loaded());
    assert_eq!(driver.count(Count::Initialisations), 0);
    first_gpu();
    assert!(is_on_host());
    assert_eq!([Count::Initialisations, Count::Contexts].map(|it| driver.count(it)), [1, 0]);
}

fn device_memory_is_told_from_host_memory() {
    for gpu in gpu::list().unwrap() {
        let buffer = gpu.allocate(4096).unwrap();
        let memory = gpu::locate(buffer.address() as usize + 100, 3996).unwrap().unwrap();
        assert_eq!((memory.describe(), memory.pci_address()), (gpu.describe(), gpu.pci_address()));
        let pinned = memory.staging(4096).unwrap();
        assert!(gpu::locate(pinned.address() as usize, 4096).unwrap().is_none());
    }
    let address = first_gpu().pci_address().unwrap();
    assert!(address.len() == 12 && address == address.to_lowercase(), "{address}");
}

fn the_cpu_cannot_touch_the_stand_ins_memory(_: Driver) {
    let buffer = first_gpu().allocate(4096).unwrap();
    let (_reader, writer) = std::io::pipe().unwrap();
    // SAFETY: the kernel checks the address.
    let sent = unsafe {
        libc::write(std::os::fd::AsRawFd::as_raw_fd(&writer), buffer.address().cast(), 1)
    };
    assert_eq!((sent, std::io::Error::last_os_error().raw_os_error()), (-1, Some(libc::EFAULT)));
}

fn a_range_that_runs_past_device_memory_is_refused(_: Driver) {
    let buffer = first_gpu().allocate(4096).unwrap();
    for len in [4097, u64::MAX] {
        let error = gpu::locate(buffer.address() as usize, len).err().unwrap();
        assert_says(error, &["Test GPU A", "run past it"]);
    }
    assert_says(buffer.write(4090, &[0; 7]).unwrap_err(), &["do not fit"]);
}

fn a_batch_of_copies_has_landed_when_it_returns() {
    let buffer = first_gpu().allocate(3000).unwrap();
    let start = buffer.address() as usize;
    let memory = gpu::locate(start, 3000).unwrap().unwrap();
    let source = Pattern::new(1).bytes(0, 3000);
    let from = source.as_ptr() as usize;
    let moves = [(0, 1999, 1001), (1001, 0, 1999), (5, 5, 0)];
    let moves = moves.map(|(a, b, len)| Move { from: from + a, to: start + b, len });
    // SAFETY: every move lies within `source` and `buffer`.
    let copy = || unsafe { memory.copy(&moves, Place::Pageable, Place::Device) }.unwrap();
    // From a thread on which no GPU is current.
    std::thread::scope(|scope| drop(scope.spawn(copy)));
    let mut found = vec![0; 3000];
    buffer.read(0, &mut found).unwrap();
    assert_eq!(found, [&source[1001..], &source[..1001]].concat());
}

fn the_callers_current_gpu_is_put_back(driver: Driver) {
    let second = gpu::list().unwrap().into_iter().find(|it| it.describe().contains("GPU B"));
    second.unwrap().allocate(8).unwrap().write(0, &[1; 8]).unwrap();
    let name = if driver == Driver::Cuda { c"cuCtxGetCurrent" } else { c"hipGetDevice" };
    let mut current = 0usize;
    // SAFETY: each writes a context or an ordinal, for which a word has room.
    let ask = unsafe { driver.function::<extern "C" fn(*mut usize) -> c_int>(name) };
    assert_eq!((ask(&mut current), current), (0, 0));
}

fn staging_buffers_are_pinned_once_and_reused(driver: Driver) {
    let buffer = first_gpu().allocate(8).unwrap();
    let memory = gpu::locate(buffer.address() as usize, 8).unwrap().unwrap();
    for _ in 0..100 {
        let pair = [memory.staging(1 << 20).unwrap(), memory.staging(1 << 20).unwrap()];
        assert_ne!(pair[0].address(), pair[1].address());
    }
    assert_eq!(driver.count(Count::PinnedAllocations), 2);
}

fn a_failed_call_names_the_gpu_and_the_cause(driver: Driver) {
    let gpu = first_gpu();
    assert_says(gpu.allocate(1 << 50).err().unwrap(), &["GPU 0 (Test GPU A)", "out of memory"]);
    let error = gpu.allocate(8).unwrap().write(0, &[0; 8]).unwrap_err();
    assert_says(error, &["Test GPU A", "copying", "illegal memory access", "700"]);
    assert_no_error_is_left(driver);
}

fn a_malformed_ipc_handle_is_an_error() {
    let buffer = first_gpu().allocate(2 * MIB as u64).unwrap();
    let plain = gpu::locate(buffer.address() as usize, buffer.len()).unwrap().unwrap();
    for memory in [plain.allocate_beside(4096).unwrap().1, plain] {
        let gpu::Export { ticket, file } = memory.export().unwrap().unwrap();
        for len in 0..ticket.len() {
            let imported = gpu::import(&ticket[..len], file.as_ref().map(AsFd::as_fd), 4096, None);
            assert_says(imported.err().unwrap(), &["malformed"]);
        }
    }
}

fn a_forked_child_leaves_its_parents_memory_alone() {
    let buffer = first_gpu().allocate(8).unwrap();
    buffer.write(0, b"parent's").unwrap();
    let mut status = -1;
    // SAFETY: the child runs only ferrywire's code, which is meant to survive a fork.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            let is_on_host = matches!(gpu::locate(&raw const status as usize, 4), Ok(None));
            drop(buffer);
            libc::_exit(i32::from(!is_on_host));
        }
        libc::waitpid(child, &mut status, 0);
    }
    let mut found = [0; 8];
    buffer.read(0, &mut found).unwrap();
    assert_eq!((status, &found), (0, b"parent's"));
}

on_stand_ins!(memory_that_is_declared_the_hosts_costs_no_driver_call);

/// The NCCL plugin may register it on the data path.
fn memory_that_is_declared_the_hosts_costs_no_driver_call(driver: Driver) {
    let _in_use = Memory::allocate(0, 8);
    let engine = Engine::new(Settings::new().transports("shm,tcp")).unwrap();
    let mut bytes = vec![0u8; 64];
    let memory = RawMemory::new(bytes.as_mut_ptr(), 64).owner(Box::new(bytes)).lands_in_order();
    let queries = driver.count(Count::PointerQueries);
    // SAFETY: the region owns the memory.
    unsafe { engine.register_raw("host", memory, Access::ReadWrite) }.unwrap();
    assert_eq!(driver.count(Count::PointerQueries), queries);
}
