//! Giving memory back to the driver.

use std::time::{Duration, Instant};

use ferrywire::{Access, Engine, Settings};
use ferrywire_gpu as gpu;
use ferrywire_test_gpu::{Count, Driver, Stream};
use ferrywire_test_support::process::eventually;

use crate::memory::Memory;

on_stand_ins!(
    allocated_memory_outlasts_queued_work,
    closing_waits_for_freeing_but_not_for_ever,
    a_packing_buffer_waits_for_no_stream,
);

fn engine() -> Engine {
    Engine::new(Settings::new().transports("tcp")).unwrap()
}

fn is_mapped(address: usize) -> bool {
    gpu::locate_unchecked(address, 1).unwrap().is_some()
}

fn allocated_memory_outlasts_queued_work(driver: Driver) {
    let engine = engine();
    let region = engine.allocate_on_gpu("kv", 8, Access::ReadWrite, 0).unwrap();
    let address = region.as_ptr().addr();
    let write = Stream::new(driver, 0).queue_write(address, &[1]);
    region.close().unwrap();
    let waits = driver.count(Count::Waits);
    drop(region);
    eventually("freeing waits", || driver.count(Count::Waits) > waits);
    assert!(is_mapped(address));
    drop(write);
    eventually("it is unmapped", || !is_mapped(address));
    // A write to unmapped memory would have left the GPU failing for good.
    assert_eq!(Memory::allocate(0, 1).read(), [0]);
}

fn closing_waits_for_freeing_but_not_for_ever(driver: Driver) {
    let engine = engine();
    let region = engine.allocate_on_gpu("kv", 8, Access::ReadWrite, 0).unwrap();
    let write = Stream::new(driver, 0).queue_write(region.as_ptr().addr(), &[1]);
    region.close().unwrap();
    drop(region);
    let started = Instant::now();
    engine.close().unwrap();
    assert!(started.elapsed() >= Duration::from_millis(500) && !gpu::FREEING.is_idle());
    drop(write);
    eventually("it is freed", || gpu::FREEING.is_idle());
}

fn a_packing_buffer_waits_for_no_stream(driver: Driver) {
    let memory = Memory::allocate(0, 8);
    let (address, buffer) = memory.device.allocate_beside(8).unwrap();
    let _write = Stream::new(driver, 0).queue_write(memory.address, &[1]);
    drop(buffer);
    assert!(!is_mapped(address));
}
