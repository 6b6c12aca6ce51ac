//! The stand-ins refuse what a real driver does, so that the other tests mean something.

use std::os::fd::AsFd;
use std::thread;

use ferrywire_gpu::{self as gpu, Export, Place};
use ferrywire_test_gpu::{Count, Driver, Spin, VirtualMemory};
use ferrywire_test_support::process::eventually;

use crate::assert_says;
use crate::memory::{MIB, Memory, reversed};

on_stand_ins!(
    a_kernel_faults_on_host_and_foreign_memory,
    a_kernel_faults_on_unmapped_memory_and_anothers_import,
    an_ipc_handle_does_not_open_in_its_own_process,
    a_spinning_kernel_blocks_copies,
);

/// A fault ends a GPU's work, so each needs its own GPU.
fn assert_faults(ordinal: usize, from: usize) {
    let to = Memory::allocate(ordinal, 16);
    let moves = reversed(from, to.address, 2, 8);
    // SAFETY: the stand-in checks each access before it makes it.
    let copied = unsafe { to.device.copy(&moves, Place::Device, Place::Device) };
    assert_says(copied.unwrap_err(), &["finishing a copy", "illegal memory access"]);
    assert_says(gpu::allocate(ordinal, 8).err().unwrap(), &["illegal memory access"]);
}

fn a_kernel_faults_on_host_and_foreign_memory(_: Driver) {
    let pageable = [0u8; 16];
    let (plain, own) = (Memory::plain(0, 16), Memory::allocate(0, 16));
    for (ordinal, from) in
        [pageable.as_ptr() as usize, plain.address, own.address].into_iter().enumerate()
    {
        assert_faults(ordinal, from);
    }
}

fn a_kernel_faults_on_unmapped_memory_and_anothers_import(driver: Driver) {
    let [owner, near] = [0, 1].map(|ordinal| Memory::allocate(ordinal, 16).device);
    let Export { ticket, file } = owner.export().unwrap().unwrap();
    let imported = gpu::import(&ticket, file.as_ref().map(AsFd::as_fd), 16, Some(&*near)).unwrap();
    assert_faults(2, imported.0);
    let mapped = VirtualMemory::new(driver, 0, 2 * MIB, 2);
    mapped.unmap(1);
    assert_faults(0, mapped.address + 2 * MIB - 8);
}

fn an_ipc_handle_does_not_open_in_its_own_process(_: Driver) {
    let ticket = Memory::plain(0, 2 * MIB).device.export().unwrap().unwrap().ticket;
    assert_says(gpu::import(&ticket, None, 8, None).err().unwrap(), &["invalid device context"]);
}

fn a_spinning_kernel_blocks_copies(driver: Driver) {
    let memory = Memory::allocate(0, 1);
    let (spin, waits) = (Spin::new(driver), driver.count(Count::Waits));
    thread::scope(|scope| {
        let writer = scope.spawn(|| memory.write(&[1]));
        eventually("the copy is called", || driver.count(Count::Copies) == 1);
        assert!(driver.count(Count::Waits) == waits && !writer.is_finished());
        drop(spin);
    });
    assert_eq!(memory.read(), [1]);
}
