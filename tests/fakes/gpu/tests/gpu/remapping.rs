//! The application's virtual memory, which it may unmap and replace.

use std::ffi::{c_int, c_uint};
use std::fs::File;
use std::os::fd::AsFd;

use ferrywire_gpu as gpu;
use ferrywire_test_gpu::{Count, Driver, VirtualMemory};

use crate::memory::{MIB, Memory, assert_no_error_is_left};
use crate::{alone, assert_says};

const MAPPING: usize = 2 * MIB;

on_stand_ins!(
    a_change_to_any_mapping_of_a_range_is_noticed,
    a_range_of_many_mappings_is_checked_in_turns,
    a_range_with_a_hole_is_refused,
    other_ranges_are_checked_with_no_driver_call,
);

fn a_change_to_any_mapping_of_a_range_is_noticed(driver: Driver) {
    let mapped = VirtualMemory::new(driver, 0, MAPPING, 5);
    for change in [VirtualMemory::remap, VirtualMemory::unmap] {
        for mapping in 0..5 {
            // It lies in the middle three.
            let range = Memory::locate(mapped.address + 3 * MIB, 4 * MIB).device;
            range.check_mapping().unwrap();
            change(&mapped, mapping);
            match mapping {
                0 | 4 => range.check_mapping().unwrap(),
                _ => assert_says(range.check_mapping().unwrap_err(), &["register it again"]),
            }
            mapped.remap(mapping);
        }
    }
    assert_no_error_is_left(driver);
}

fn a_range_of_many_mappings_is_checked_in_turns(driver: Driver) {
    let mapped = VirtualMemory::new(driver, 0, MAPPING, 98);
    for (mapping, checks) in [(0, 1), (97, 1), (1, 1), (50, 25), (96, 48)] {
        let range = Memory::locate(mapped.address, 98 * MAPPING).device;
        mapped.remap(mapping);
        let before = driver.count(Count::PointerQueries);
        assert!((0..checks).any(|_| range.check_mapping().is_err()), "mapping {mapping}");
        assert!(driver.count(Count::PointerQueries) - before <= 4 * checks);
        assert!((0..4).all(|_| range.check_mapping().is_err()));
    }
}

fn a_range_with_a_hole_is_refused(driver: Driver) {
    let mapped = VirtualMemory::new(driver, 0, MAPPING, 3);
    mapped.unmap(1);
    assert_says(
        gpu::locate(mapped.address, 3 * MAPPING as u64).err().unwrap(),
        &["not all mapped"],
    );
}

fn other_ranges_are_checked_with_no_driver_call(driver: Driver) {
    let mapped = VirtualMemory::new(driver, 0, MAPPING, 1);
    let any_file = File::open(driver.library()).unwrap();
    let ranges = [
        gpu::locate_unchecked(mapped.address, 8).unwrap().unwrap(),
        gpu::from_dmabuf(mapped.address, 8, any_file.as_fd(), 0).unwrap(),
        Memory::plain(0, 8).device,
        Memory::allocate(0, 8).device,
    ];
    assert_no_error_is_left(driver);
    mapped.remap(0);
    let before = driver.count(Count::PointerQueries);
    ranges.iter().for_each(|range| range.check_mapping().unwrap());
    assert_eq!(driver.count(Count::PointerQueries), before);
}

#[test]
fn registering_virtual_memory_makes_the_contexts_copies_synchronous() {
    let driver = Driver::Cuda;
    alone(Some(driver), &[], || {
        type State = extern "C" fn(c_int, *mut c_uint, *mut c_int) -> c_int;
        // SAFETY: that is its signature.
        let state = unsafe { driver.function::<State>(c"cuDevicePrimaryCtxGetState") };
        let flags_after_registering = |memory: Memory| {
            let mut flags = 0;
            memory.device.register(&mut |_| Ok(())).unwrap();
            assert_eq!(state(0, &mut flags, &mut 0), 0);
            flags
        };
        assert_eq!(flags_after_registering(Memory::plain(0, 8)), 0);
        let mapped = VirtualMemory::new(driver, 0, MAPPING, 1);
        assert_eq!(flags_after_registering(Memory::locate(mapped.address, 8)), 0x80);
    });
}
