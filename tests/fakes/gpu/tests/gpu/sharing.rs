//! Allocating GPU memory, and sharing it with other processes and engines.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};

use ferrywire_gpu::{self as gpu, DeviceMemory, Export, Place};
use ferrywire_test_gpu::{Count, Driver, VirtualMemory};
use ferrywire_test_support::process::Child;
use ferrywire_test_support::{role, skip};
use ferrywire_verify::Pattern;

use crate::assert_says;
use crate::memory::{MIB, Memory, assert_no_error_is_left, in_reverse, reversed};

const LEN: usize = 2 * MIB;

on_every_gpu!(
    new_memory_is_zero_and_is_freed_with_its_last_holder,
    only_exactly_whole_blocks_are_exported,
    another_process_copies_through_each_kind_of_export,
);

on_stand_ins!(
    allocating_starts_the_driver_and_names_a_missing_gpu,
    an_older_driver_allocates_plain_memory without "TEST_GPU_VIRTUAL",
    a_handles_ticket_is_what_released_versions_read,
    the_applications_virtual_memory_is_not_exported,
    an_import_is_opened_and_copied_on_the_near_gpu,
    with_no_near_gpu_an_import_keeps_off_strangers,
    an_import_out_of_reach_or_too_short_is_an_error without "TEST_GPU_PEER_ACCESS",
    only_a_descriptor_crosses_pid_namespaces,
    another_gpus_memory_is_adopted_with_no_handle,
    memory_out_of_reach_is_not_adopted without "TEST_GPU_PEER_ACCESS",
);

fn new_memory_is_zero_and_is_freed_with_its_last_holder() {
    let first = Memory::allocate(0, 1);
    for len in [LEN, LEN, 5000, 3 * MIB] {
        let (address, device) = first.device.allocate_beside(len as u64).unwrap();
        let memory = Memory { address, len, device };
        assert_eq!(memory.device.gpu_id(), first.device.gpu_id());
        // A peer can map the padding too.
        let padded = Memory::locate(address, len.next_multiple_of(LEN));
        assert!(padded.read().iter().all(|&byte| byte == 0));
        padded.write(&vec![1; padded.len]);
        assert!(memory.device.export().unwrap().is_some());
        assert!(Memory::locate(address, len - 1).device.export().unwrap().is_none());
        drop(memory);
        assert!(gpu::locate(address, 1).unwrap().is_none());
    }
}

fn an_older_driver_allocates_plain_memory(_: Driver) {
    new_memory_is_zero_and_is_freed_with_its_last_holder();
    assert!(Memory::allocate(0, 8).device.export().unwrap().unwrap().file.is_none());
}

fn allocating_starts_the_driver_and_names_a_missing_gpu(driver: Driver) {
    assert!(!gpu::loaded());
    let [a, b] = [2, 1].map(|ordinal| Memory::allocate(ordinal, 0).device);
    assert_eq!((a.ordinal(), b.ordinal(), driver.count(Count::Contexts)), (2, 1, 2));
    assert_ne!(a.gpu_id(), b.gpu_id());
    assert_says(gpu::allocate(7, 8).err().unwrap(), &["no GPU 7", "3 GPUs"]);
    for len in [1 << 50, u64::MAX] {
        assert_says(gpu::allocate(0, len).err().unwrap(), &["Test GPU A", "out of memory"]);
    }
    assert_no_error_is_left(driver);
}

fn only_exactly_whole_blocks_are_exported() {
    let is_exported = |at, len| Memory::locate(at, len).device.export().unwrap().is_some();
    let whole = Memory::plain(0, 2 * LEN).address;
    assert!(is_exported(whole, 2 * LEN));
    assert!(!is_exported(whole, LEN) && !is_exported(whole + LEN, LEN));
    // These share a block with whatever the driver puts beside them.
    for len in [4096, 3 * MIB] {
        assert!(!is_exported(Memory::plain(0, len).address, len));
    }
}

fn a_handles_ticket_is_what_released_versions_read(driver: Driver) {
    let Export { ticket, file } = Memory::plain(1, LEN).device.export().unwrap().unwrap();
    let start = [&[u8::from(driver == Driver::Hip), 1, 12][..], b"0000:9b:00.0", &[64]].concat();
    assert!(file.is_none() && ticket.starts_with(&start));
    assert_eq!(ticket[start.len() + 64..], [0]);
}

fn the_applications_virtual_memory_is_not_exported(driver: Driver) {
    let address = VirtualMemory::new(driver, 0, LEN, 1).address;
    for locate in [gpu::locate, gpu::locate_unchecked] {
        assert!(locate(address, LEN as u64).unwrap().unwrap().export().unwrap().is_none());
    }
}

// Is told "NEAR FD LEN TICKET", where "-" is none. It reverses the memory's pages, and answers with
// the GPU that it did that on, or with an error.
role!(IMPORTER, |parent| {
    gpu::list().unwrap();
    while let Some(order) = parent.hear() {
        let [near, fd, len, ticket] = order.split(' ').collect::<Vec<_>>()[..] else { panic!() };
        let ticket: Vec<u8> = ticket.split(',').map(|byte| byte.parse().unwrap()).collect();
        let near = near.parse().ok().map(|ordinal| Memory::allocate(ordinal, 8).device);
        // SAFETY: the descriptor is inherited, and each order gets a copy.
        let file = fd.parse().ok().map(|fd| unsafe { OwnedFd::from_raw_fd(libc::dup(fd)) });
        let len = len.parse().unwrap();
        let imported = gpu::import(&ticket, file.as_ref().map(AsFd::as_fd), len, near.as_deref());
        drop(file);
        match imported {
            Ok((address, device)) => parent.say(reverse_pages(address, &*device)),
            Err(error) => parent.say(error),
        }
    }
});

/// Reverses [`LEN`] bytes by way of new memory on the GPU that copies, and returns that GPU.
fn reverse_pages(address: usize, device: &dyn DeviceMemory) -> usize {
    let (local, _local) = device.allocate_beside(LEN as u64).unwrap();
    for moves in [reversed(address, local, LEN / 4096, 4096), reversed(local, address, 1, LEN)] {
        // SAFETY: both have that length.
        unsafe { device.copy(&moves, Place::Device, Place::Device) }.unwrap();
    }
    device.ordinal()
}

/// Memory that is exported to one child process.
struct Shared {
    memory: Memory,
    export: Export,
    importer: Child,
}

impl Shared {
    /// By an IPC handle, and by whatever `allocate` uses.
    fn each_kind(ordinal: usize, wrapper: &[&str]) -> [Self; 2] {
        [Memory::plain(ordinal, LEN), Memory::allocate(ordinal, LEN)].map(|memory| {
            let export = memory.device.export().unwrap().unwrap();
            if let Some(file) = &export.file {
                // SAFETY: this only lets the child inherit it.
                unsafe { libc::fcntl(file.as_raw_fd(), libc::F_SETFD, 0) };
            }
            Self { memory, export, importer: Child::spawn(IMPORTER.command_under(wrapper)) }
        })
    }

    /// The importer's answer. If that is a GPU, the memory must have been reversed.
    fn ask(&mut self, near: &str, len: usize) -> String {
        let bytes = Pattern::new(2).bytes(0, LEN as u64);
        self.memory.write(&bytes);
        let fd = self.export.file.as_ref().map_or("-".into(), |file| file.as_raw_fd().to_string());
        let ticket: Vec<_> = self.export.ticket.iter().map(u8::to_string).collect();
        let answer = self.importer.ask(format!("{near} {fd} {len} {}", ticket.join(",")));
        assert!(answer.len() > 1 || self.memory.read() == in_reverse(&bytes, 4096));
        answer
    }
}

fn another_process_copies_through_each_kind_of_export() {
    for mut shared in Shared::each_kind(0, &[]) {
        assert_eq!([shared.ask("0", LEN), shared.ask("0", LEN)], ["0", "0"]);
        shared.importer.finish();
    }
}

fn an_import_is_opened_and_copied_on_the_near_gpu(driver: Driver) {
    for mut shared in Shared::each_kind(1, &[]) {
        assert_eq!(["0", "1", "2"].map(|near| shared.ask(near, LEN)), ["0", "1", "2"]);
    }
    // A descriptor opens in its own process too, where the counters can be read.
    let (far, near) = (Memory::allocate(1, LEN), Memory::allocate(2, 8));
    let Export { ticket, file } = far.device.export().unwrap().unwrap();
    let copies = || [0, 1, 2].map(|gpu| driver.copies_on(gpu));
    let before = copies();
    let file = file.as_ref().map(AsFd::as_fd);
    let (address, device) = gpu::import(&ticket, file, LEN as u64, Some(&*near.device)).unwrap();
    reverse_pages(address, &*device);
    assert_eq!([0, 1, 2].map(|gpu| driver.imports_on(gpu)), [0, 0, 1]);
    assert_eq!(copies(), [before[0], before[1], 2]);
    assert!(device.export().unwrap().is_none());
    drop(device);
    assert_eq!(driver.count(Count::OpenImports), 0);
}

fn with_no_near_gpu_an_import_keeps_off_strangers(_: Driver) {
    for mut shared in Shared::each_kind(1, &[]) {
        assert_says(shared.ask("-", LEN), &["this process uses no"]);
        assert_eq!(["2", "-", "1", "-"].map(|near| shared.ask(near, LEN)), ["2", "2", "1", "1"]);
    }
}

fn an_import_out_of_reach_or_too_short_is_an_error(_: Driver) {
    for mut shared in Shared::each_kind(1, &[]) {
        assert_says(shared.ask("2", LEN), &["Test GPU C", "error"]);
        assert_says(shared.ask("1", LEN + 1), &["shorter than it claims"]);
        assert_eq!(shared.ask("1", LEN), "1");
    }
    let ticket = Memory::allocate(0, LEN).device.export().unwrap().unwrap().ticket;
    let other_file = File::open("/dev/null").unwrap();
    assert!(gpu::import(&ticket, Some(other_file.as_fd()), 8, None).is_err());
}

fn only_a_descriptor_crosses_pid_namespaces(_: Driver) {
    let container = ["unshare", "--pid", "--ipc", "--fork", "--kill-child", "--mount-proc"];
    let probe = std::process::Command::new("unshare").args(&container[1..]).arg("true").output();
    if !probe.is_ok_and(|probe| probe.status.success()) {
        return skip("the right to make PID namespaces");
    }
    let [mut by_handle, mut by_descriptor] = Shared::each_kind(0, &container);
    assert_says(by_handle.ask("0", LEN), &["opening the peer's IPC handle"]);
    assert_eq!(by_descriptor.ask("0", LEN), "0");
}

/// Plain memory, ferrywire's own, and the middle of the application's virtual memory.
fn each_kind_of_memory(driver: Driver, ordinal: usize) -> [Memory; 3] {
    let mapped = VirtualMemory::new(driver, ordinal, LEN, 2).address;
    [Memory::plain(ordinal, LEN), Memory::allocate(ordinal, LEN), Memory::locate(mapped + MIB, LEN)]
}

fn another_gpus_memory_is_adopted_with_no_handle(driver: Driver) {
    let near = Memory::allocate(2, 8).device;
    let bytes = Pattern::new(6).bytes(0, LEN as u64);
    for memory in each_kind_of_memory(driver, 1) {
        // The second time, access is enabled already.
        for (near, copier) in [(Some(&*near), 2), (Some(&*near), 2), (None, 1)] {
            memory.write(&bytes);
            let adopted = gpu::adopt(memory.address, LEN as u64, near).unwrap();
            assert_no_error_is_left(driver);
            assert_eq!(reverse_pages(memory.address, &*adopted), copier);
            assert!(memory.read() == in_reverse(&bytes, 4096));
        }
    }
    assert_eq!([driver.imports_on(2), driver.copies_on(0)], [0, 0]);
}

fn memory_out_of_reach_is_not_adopted(driver: Driver) {
    let [same, other] = [1, 2].map(|ordinal| Memory::allocate(ordinal, 8).device);
    for memory in each_kind_of_memory(driver, 1) {
        let adopt = |near| gpu::adopt(memory.address, LEN as u64, Some(near));
        assert_says(adopt(&*other).err().unwrap(), &["GPU C) cannot reach", "GPU B"]);
        assert_eq!(reverse_pages(memory.address, &*adopt(&*same).unwrap()), 1);
    }
}
