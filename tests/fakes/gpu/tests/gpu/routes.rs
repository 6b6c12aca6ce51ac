//! How a NIC reaches GPU memory, with the stand-ins' own model of a NIC.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use ferrywire_gpu::{self as gpu, Buffer, RouteKind};
use ferrywire_test_gpu::Driver;
use ferrywire_transport::{DeviceMemory, DeviceRoute, Error, Result};

use crate::memory::Memory;
use crate::{alone, assert_says, first_gpu};

const BOTH: &[RouteKind] = &[RouteKind::DmaBuf, RouteKind::PeerMemory];
/// Where the registered part of each buffer starts, and its length.
const AT: u64 = 4099;
const LEN: usize = 5000;

on_stand_ins!(
    dmabuf_comes_first_and_has_the_true_offset,
    peer_memory_serves_a_driver_without_dmabuf without "TEST_GPU_DMABUF",
    with_no_route_the_error_has_both_causes without "TEST_GPU_DMABUF",
    allocated_memory_is_registered_by_dmabuf,
    allocated_memory_is_registered_by_peer_memory without "TEST_GPU_DMABUF",
    a_callers_dmabuf_is_used_with_its_offset_after_the_caller_closes_it,
);

/// Only an AMD GPU keeps to one route.
mod on_amd {
    use ferrywire_test_gpu::Driver;

    macro_rules! tests {
        ($($name:ident),* $(,)?) => {$(
            #[test]
            fn $name() {
                crate::alone(Some(Driver::Hip), &[], || super::$name(Driver::Hip));
            }
        )*};
    }

    tests!(
        a_gpu_keeps_its_route_across_a_free_and_a_new_allocation,
        each_gpu_has_a_route_of_its_own,
        racing_threads_settle_on_one_route,
        a_callers_dmabuf_gives_way_to_the_gpus_route,
        memory_allocated_later_can_take_the_gpus_route,
    );
}

fn buffer() -> Buffer {
    let buffer = first_gpu().allocate(AT + LEN as u64).unwrap();
    buffer.write(0, &vec![0; buffer.len() as usize]).unwrap();
    buffer
}

fn part(buffer: &Buffer) -> usize {
    buffer.address() as usize + AT as usize
}

fn located(buffer: &Buffer) -> Arc<dyn DeviceMemory> {
    gpu::locate(part(buffer), LEN as u64).unwrap().unwrap()
}

/// Registers with a NIC that takes `routes`, writes ones through it, and returns the route.
fn receive(
    driver: Driver,
    buffer: &Buffer,
    memory: &dyn DeviceMemory,
    routes: &[RouteKind],
) -> Result<RouteKind> {
    let mut taken = None;
    memory.register(&mut |offered| {
        let route = match offered {
            DeviceRoute::DmaBuf { .. } => RouteKind::DmaBuf,
            DeviceRoute::PeerMemory => RouteKind::PeerMemory,
        };
        let target = routes.contains(&route).then(|| match offered {
            DeviceRoute::DmaBuf { fd, offset } => driver.dma_by_descriptor(fd, offset, LEN),
            DeviceRoute::PeerMemory => driver.dma_by_address(part(buffer) as *mut u8, LEN),
        });
        let target = target.flatten().ok_or_else(|| Error::failed("the NIC refuses"))?;
        // SAFETY: the model gives `LEN` writable bytes.
        unsafe { target.write_bytes(1, LEN) };
        taken = Some(route);
        Ok(())
    })?;
    Ok(taken.unwrap())
}

fn has_received(buffer: &Buffer) -> bool {
    let mut found = vec![9; buffer.len() as usize];
    buffer.read(0, &mut found).unwrap();
    let (before, part) = found.split_at(AT as usize);
    assert!(before.iter().all(|&byte| byte == 0), "bytes landed before the registered part");
    part.iter().all(|&byte| byte == 1)
}

/// The dma-buf and offset that an application would get for itself.
fn export(buffer: &Buffer) -> (OwnedFd, u64) {
    let mut exported = None;
    let memory = gpu::force_route(part(buffer), LEN as u64, RouteKind::DmaBuf).unwrap();
    let mut keep = |route: DeviceRoute<'_>| {
        let DeviceRoute::DmaBuf { fd, offset } = route else { unreachable!() };
        exported = Some((fd.try_clone_to_owned().unwrap(), offset));
        Ok(())
    };
    memory.register(&mut keep).unwrap();
    exported.unwrap()
}

fn dmabuf_comes_first_and_has_the_true_offset(driver: Driver) {
    let (neighbour, buffer) = (buffer(), buffer());
    assert_eq!(receive(driver, &buffer, &*located(&buffer), BOTH).unwrap(), RouteKind::DmaBuf);
    assert!(has_received(&buffer) && !has_received(&neighbour));
    assert_eq!(first_gpu().route(), Some(RouteKind::DmaBuf));
}

fn peer_memory_serves_a_driver_without_dmabuf(driver: Driver) {
    let buffer = buffer();
    assert!(!first_gpu().supports_dmabuf());
    assert_eq!(receive(driver, &buffer, &*located(&buffer), BOTH).unwrap(), RouteKind::PeerMemory);
    assert!(has_received(&buffer));
}

fn with_no_route_the_error_has_both_causes(driver: Driver) {
    let buffer = buffer();
    let error = receive(driver, &buffer, &*located(&buffer), &[]).unwrap_err();
    let causes =
        ["By dma-buf: the GPU's driver does not offer it", "By peer memory: the NIC refuses"];
    assert_says(&error, &causes);
    assert_says(&error, &["Test GPU A", first_gpu().vendor().remedy()]);
    assert_eq!(first_gpu().route(), None);
}

fn a_gpu_keeps_its_route_across_a_free_and_a_new_allocation(driver: Driver) {
    let first = buffer();
    receive(driver, &first, &*located(&first), BOTH).unwrap();
    drop(first);
    let second = buffer();
    let error = receive(driver, &second, &*located(&second), &[RouteKind::PeerMemory]).unwrap_err();
    assert_says(error, &["keeps to dma-buf"]);
    receive(driver, &second, &*located(&second), BOTH).unwrap();
    assert!(has_received(&second));
}

fn each_gpu_has_a_route_of_its_own(driver: Driver) {
    let first = buffer();
    receive(driver, &first, &*located(&first), &[RouteKind::PeerMemory]).unwrap();
    assert_eq!(receive(driver, &first, &*located(&first), BOTH).unwrap(), RouteKind::PeerMemory);
    let other = gpu::list().unwrap().into_iter().find(|it| it.describe().contains("GPU B"));
    let second = other.unwrap().allocate(first.len()).unwrap();
    assert_eq!(receive(driver, &second, &*located(&second), BOTH).unwrap(), RouteKind::DmaBuf);
}

fn racing_threads_settle_on_one_route(driver: Driver) {
    let buffer = buffer();
    let line = std::sync::Barrier::new(8);
    let race = |index: usize| {
        let memory = located(&buffer);
        line.wait();
        receive(driver, &buffer, &*memory, &BOTH[index % 2..][..1]).ok()
    };
    let taken: Vec<_> = std::thread::scope(|scope| {
        let threads: Vec<_> = (0..8).map(|index| scope.spawn(move || race(index))).collect();
        threads.into_iter().filter_map(|thread| thread.join().unwrap()).collect()
    });
    assert_eq!(taken, [first_gpu().route().unwrap(); 4]);
}

fn a_callers_dmabuf_is_used_with_its_offset_after_the_caller_closes_it(driver: Driver) {
    let (named, meant) = (buffer(), buffer());
    // Another buffer's descriptor shows that it is the caller's which counts.
    let (fd, offset) = export(&meant);
    let given = |offset| gpu::from_dmabuf(part(&named), LEN as u64, fd.as_fd(), offset);
    for wrong in [1 << 30, u64::MAX] {
        assert_says(given(wrong).err().unwrap(), &["do not fit the dma-buf"]);
    }
    let on_host = gpu::from_dmabuf(&raw const offset as usize, 8, fd.as_fd(), 0);
    assert_says(on_host.err().unwrap(), &["no GPU driver"]);
    let memory = given(offset).unwrap();
    drop(fd);
    assert_eq!(receive(driver, &named, &*memory, BOTH).unwrap(), RouteKind::DmaBuf);
    assert!(has_received(&meant) && !has_received(&named));
}

fn a_callers_dmabuf_gives_way_to_the_gpus_route(driver: Driver) {
    let (first, second) = (buffer(), buffer());
    receive(driver, &first, &*located(&first), &[RouteKind::PeerMemory]).unwrap();
    let (fd, offset) = export(&second);
    let memory = gpu::from_dmabuf(part(&second), LEN as u64, fd.as_fd(), offset).unwrap();
    assert_eq!(receive(driver, &second, &*memory, BOTH).unwrap(), RouteKind::PeerMemory);
    assert!(has_received(&second));
}

#[test]
fn an_nvidia_gpu_finds_a_route_for_each_range() {
    alone(Some(Driver::Cuda), &[], || {
        for (taken, route) in [(&BOTH[1..], 1), (BOTH, 0), (&BOTH[1..], 1)] {
            let buffer = buffer();
            assert_eq!(
                receive(Driver::Cuda, &buffer, &*located(&buffer), taken).unwrap(),
                BOTH[route]
            );
            assert!(has_received(&buffer));
        }
    });
}

/// Writes through a NIC that takes `route` to memory from `allocate`.
fn receive_in_allocated_memory(driver: Driver, route: RouteKind) {
    let memory = Memory::allocate(0, LEN);
    let mut write = |offered: DeviceRoute<'_>| {
        let target = match (offered, route) {
            (DeviceRoute::DmaBuf { fd, offset }, RouteKind::DmaBuf) => {
                driver.dma_by_descriptor(fd, offset, LEN)
            }
            (DeviceRoute::PeerMemory, RouteKind::PeerMemory) => {
                driver.dma_by_address(memory.address as *mut u8, LEN)
            }
            _ => None,
        };
        // SAFETY: the model gives `LEN` writable bytes.
        target.map(|target| unsafe { target.write_bytes(1, LEN) }).ok_or(Error::failed("refused"))
    };
    memory.device.register(&mut write).unwrap();
    assert_eq!(memory.read(), [1; LEN]);
}

fn allocated_memory_is_registered_by_dmabuf(driver: Driver) {
    receive_in_allocated_memory(driver, RouteKind::DmaBuf);
}

fn allocated_memory_is_registered_by_peer_memory(driver: Driver) {
    receive_in_allocated_memory(driver, RouteKind::PeerMemory);
}

fn memory_allocated_later_can_take_the_gpus_route(driver: Driver) {
    let first = buffer();
    receive(driver, &first, &*located(&first), &[RouteKind::PeerMemory]).unwrap();
    receive_in_allocated_memory(driver, RouteKind::PeerMemory);
}

/// Whether freed dma-buf memory, allocated anew, receives through forced peer memory.
fn receives_by_the_other_route(driver: Driver) -> bool {
    let first = buffer();
    let address = first.address();
    receive(driver, &first, &*located(&first), BOTH).unwrap();
    drop(first);
    let second = buffer();
    assert_eq!(second.address(), address);
    let forced = gpu::force_route(part(&second), LEN as u64, RouteKind::PeerMemory).unwrap();
    assert_eq!(receive(driver, &second, &*forced, BOTH).unwrap(), RouteKind::PeerMemory);
    assert_eq!(first_gpu().route(), Some(RouteKind::DmaBuf));
    has_received(&second)
}

#[test]
fn forcing_the_other_route_silently_loses_data_on_amd() {
    alone(Some(Driver::Hip), &[], || assert!(!receives_by_the_other_route(Driver::Hip)));
}

#[test]
fn forcing_the_other_route_works_on_amd_without_the_fragment_allocator() {
    let variables = [("HSA_DISABLE_FRAGMENT_ALLOCATOR", "1")];
    alone(Some(Driver::Hip), &variables, || assert!(receives_by_the_other_route(Driver::Hip)));
}

#[test]
fn forcing_the_other_route_works_on_nvidia() {
    alone(Some(Driver::Cuda), &[], || assert!(receives_by_the_other_route(Driver::Cuda)));
}
