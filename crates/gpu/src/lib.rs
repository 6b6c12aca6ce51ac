//! GPU memory, through the CUDA and HIP driver libraries, found at run time.
//!
//! Only [`list`], [`in_use`], [`current`] and [`allocate`] load or initialise a driver. Everything
//! else uses one that the process has.

mod allocation;
mod application;
mod buffer;
mod copy;
mod cuda;
mod device;
mod driver;
mod event;
#[cfg(test)]
mod headers;
mod hip;
mod host;
mod ipc;
mod library;
mod mappings;
mod memory;
mod peer_access;
mod pinned;
mod range;
mod releasing;
mod route;
mod scratch;
mod virtual_memory;

use std::os::fd::BorrowedFd;
use std::sync::Arc;

pub use application::Registration;
pub use buffer::Buffer;
pub use device::Gpu;
pub use driver::Vendor;
pub use host::{Pins, Reachable};
pub use ipc::import;
pub use memory::{DeviceMemory, DeviceRoute, Event, Export, Place, Staging};
pub use releasing::{FREEING, Releases, await_releases};
pub use route::{RouteKind, peer_memory_module};

use ferrywire_sys::{Error, ErrorKind, Move, Result};
use range::{Range, Reach};

/// Whether this process has loaded a GPU driver.
pub fn loaded() -> bool {
    library::loaded().next().is_some()
}

/// Loads and initialises the installed drivers, and lists their GPUs. It fails only if a driver is
/// broken and no other has a GPU.
pub fn list() -> Result<Vec<Gpu>> {
    let mut gpus = Vec::new();
    let mut broken = None;
    for driver in library::load() {
        match driver.and_then(|driver| if driver.start()? { driver.gpus() } else { Ok(Vec::new()) })
        {
            Ok(found) => gpus.extend(found),
            Err(error) => broken = Some(error),
        }
    }
    broken.filter(|_| gpus.is_empty()).map_or(Ok(gpus), Err)
}

/// A GPU that the process already uses, as touching another would cost it a context. If it has
/// loaded a driver, this starts the installed ones as [`list`] does.
pub fn in_use() -> Option<Gpu> {
    let gpus = loaded().then(list)?.ok()?;
    gpus.into_iter().find(|gpu| gpu.driver.dialect.is_chosen(gpu.device))
}

/// Asks the drivers whose memory a range is. `None` is host memory.
pub fn locate(address: usize, len: u64) -> Result<Option<Arc<dyn DeviceMemory>>> {
    let range = Range::find(address, len)?.map(Range::watched).transpose()?;
    Ok(range.map(|range| Arc::new(range) as _))
}

/// As [`locate`], but [`DeviceMemory::check_mapping`] passes with no driver call.
pub fn locate_unchecked(address: usize, len: u64) -> Result<Option<Arc<dyn DeviceMemory>>> {
    Ok(Range::find(address, len)?.map(|range| Arc::new(range) as _))
}

/// Zeroed memory on a GPU, and its address. It can always be exported, and is freed when the last
/// `Arc` is dropped, which waits for the work that is queued on that GPU.
///
/// `ordinal` counts the GPUs of the driver that the process uses. If it uses none, this loads and
/// initialises the installed ones, and takes the first that has a GPU.
pub fn allocate(ordinal: usize, len: u64) -> Result<(usize, Arc<dyn DeviceMemory>)> {
    let gpus = of_one_driver()?;
    let gpu = gpus.get(ordinal).ok_or_else(|| {
        let message = format!("there is no GPU {ordinal}: this process sees {} GPUs", gpus.len());
        Error::new(ErrorKind::Absent, message)
    })?;
    Range::allocate(*gpu, len, allocation::User::Application)
}

/// The GPU on which this thread's kernels would run: the one that it has selected, or else the
/// first. It starts a driver as [`allocate`] does.
pub fn current() -> Result<Option<Gpu>> {
    let gpus = of_one_driver()?;
    let is_current = |gpu: &&Gpu| gpu.driver.dialect.current() == Some(gpu.device.handle);
    Ok(gpus.iter().find(is_current).or(gpus.first()).copied())
}

/// Waits for the work on a raw stream. The default streams are those of the [`current`] GPU.
pub fn wait_for_stream(stream: usize) -> Result<()> {
    // With no driver loaded, nothing can have been queued.
    let Some(gpu) = loaded().then(current).transpose()?.flatten() else { return Ok(()) };
    event::record(gpu, stream)?.map_or(Ok(()), |event| event.wait())
}

fn of_one_driver() -> Result<Vec<Gpu>> {
    let mut gpus = library::running_gpus(Vendor::Nvidia)?;
    if gpus.is_empty() {
        gpus = library::running_gpus(Vendor::Amd)?;
    }
    if gpus.is_empty() {
        gpus = list()?;
        let vendor = gpus.first().map(Gpu::vendor);
        gpus.retain(|gpu| Some(gpu.vendor()) == vendor);
    }
    Ok(gpus)
}

/// GPU memory of another engine in this process, which needs no handle. The result copies on
/// `near`'s GPU, or with no `near` on the memory's own. It does not keep the memory alive.
pub fn adopt(
    address: usize,
    len: u64,
    near: Option<&dyn DeviceMemory>,
) -> Result<Arc<dyn DeviceMemory>> {
    let mut range = on_a_gpu(address, len)?.watched()?;
    if let Some(near) = near {
        let gpu = Gpu::of(near)?;
        peer_access::enable(gpu, &range)?;
        range.gpu = gpu;
    }
    Ok(Arc::new(range))
}

/// GPU memory whose first byte is `offset` bytes into the caller's own dma-buf. The descriptor is
/// duplicated, and goes unused on an AMD GPU that already registers by peer memory.
pub fn from_dmabuf(
    address: usize,
    len: u64,
    fd: BorrowedFd<'_>,
    offset: u64,
) -> Result<Arc<dyn DeviceMemory>> {
    let mut range = on_a_gpu(address, len)?;
    range.reach = Reach::by_dmabuf(fd, offset, len)?;
    Ok(Arc::new(range))
}

/// GPU memory that registers by `route`, whichever its GPU keeps to. `ferrywire verify` and the
/// NCCL plugin try routes with it, and the plugin keeps off dma-buf with it. On AMD, memory that
/// has gone by both routes can silently receive nothing.
pub fn force_route(address: usize, len: u64, route: RouteKind) -> Result<Arc<dyn DeviceMemory>> {
    let mut range = on_a_gpu(address, len)?;
    range.reach = Reach::Forced(route);
    Ok(Arc::new(range))
}

fn on_a_gpu(address: usize, len: u64) -> Result<Range> {
    Range::find(address, len)?.ok_or_else(|| {
        let message = format!("no GPU driver of this process owns the {len} bytes at {address:#x}");
        Error::new(ErrorKind::Absent, message)
    })
}
