//! The kinds of memory, and the routes by which a NIC registers a GPU's.

use std::sync::{Arc, Mutex};

use ferrywire::{Access, Engine, RawMemory, Region};
use ferrywire_gpu::{self as gpu, Event, Export, Gpu, Place, RouteKind, Vendor};
use ferrywire_sys::sync::lock;
use ferrywire_transport::{DeviceMemory, DeviceRoute, Move, Result, Staging};

use crate::runner::Stop;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Registered,
    Allocated,
    /// By this route, or with `None` by whichever the engine takes.
    Gpu(Option<RouteKind>),
    /// By `now`, after the same memory has gone by the other route.
    GpuAgain {
        now: RouteKind,
    },
}

impl Kind {
    /// Peer memory goes before any dma-buf, which on AMD spoils the memory for it.
    pub const ALL: [Self; 7] = [
        Self::Registered,
        Self::Allocated,
        Self::Gpu(Some(RouteKind::PeerMemory)),
        Self::Gpu(Some(RouteKind::DmaBuf)),
        Self::Gpu(None),
        Self::GpuAgain { now: RouteKind::DmaBuf },
        Self::GpuAgain { now: RouteKind::PeerMemory },
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Registered => "registered",
            Self::Allocated => "allocated",
            Self::Gpu(None) => "gpu",
            Self::Gpu(Some(RouteKind::DmaBuf)) => "gpu-dmabuf",
            Self::Gpu(Some(RouteKind::PeerMemory)) => "gpu-peermem",
            Self::GpuAgain { now: RouteKind::DmaBuf } => "gpu-peermem-then-dmabuf",
            Self::GpuAgain { now: RouteKind::PeerMemory } => "gpu-dmabuf-then-peermem",
        }
    }

    pub fn is_gpu(self) -> bool {
        !matches!(self, Self::Registered | Self::Allocated)
    }

    pub fn forced_route(self) -> Option<RouteKind> {
        match self {
            Self::Gpu(route) => route,
            Self::GpuAgain { now } => Some(now),
            _ => None,
        }
    }

    pub fn earlier_route(self) -> Option<RouteKind> {
        let Self::GpuAgain { now } = self else { return None };
        Some(if now == RouteKind::DmaBuf { RouteKind::PeerMemory } else { RouteKind::DmaBuf })
    }
}

/// Regions of one kind, and the words for them in a report.
pub(super) struct Memory {
    pub regions: Vec<Region>,
    pub description: String,
    /// What to try when nothing lands in it.
    pub remedy: Option<&'static str>,
}

const AMD_REMEDY: &str = "On AMD GPUs, memory that has been registered by dma-buf can receive \
    nothing through peer memory, even after it is freed and allocated again. Set \
    HSA_DISABLE_FRAGMENT_ALLOCATOR=1 for programs that use both routes.";

pub(super) fn make(
    engine: &Engine,
    kind: Kind,
    rank: usize,
    names: &[&str],
    len: u64,
) -> std::result::Result<Memory, Stop> {
    if !kind.is_gpu() {
        let regions = names.iter().map(|name| match kind {
            Kind::Allocated => engine.allocate(name, len, Access::ReadWrite),
            _ => engine.register(name, vec![0; len as usize], Access::ReadWrite),
        });
        let regions = regions.collect::<ferrywire::Result<_>>()?;
        let description = format!("{} host memory", kind.name());
        return Ok(Memory { regions, description, remedy: None });
    }
    let gpus = gpu::list()?;
    let Some(&gpu) = gpus.get(rank % gpus.len().max(1)) else {
        return Err(Stop::Skipped("no CUDA or HIP driver found a GPU".into()));
    };
    let all = |route| {
        let each = names.iter().map(|name| on_gpu(engine, gpu, name, len, route));
        each.collect::<std::result::Result<(Vec<_>, Vec<_>), _>>()
    };
    // Freed, so that the driver hands the same memory out again, as it does to a framework.
    if let Some(earlier) = kind.earlier_route() {
        all(Some(earlier))?.0.iter().try_for_each(Region::close)?;
    }
    let (regions, routes) = all(kind.forced_route())?;
    let description = match (routes[0], kind.earlier_route()) {
        (None, _) => format!("{}, not registered with a NIC", gpu.describe()),
        (Some(route), None) => format!("{}, registered by {route}", gpu.describe()),
        (Some(route), Some(earlier)) => {
            format!("{}, registered by {route} after {earlier}", gpu.describe())
        }
    };
    let both_on_amd = gpu.vendor() == Vendor::Amd && kind.earlier_route().is_some();
    Ok(Memory { regions, description, remedy: both_on_amd.then_some(AMD_REMEDY) })
}

/// A region in new GPU memory, and the route that a NIC took to it.
fn on_gpu(
    engine: &Engine,
    gpu: Gpu,
    name: &str,
    len: u64,
    forced: Option<RouteKind>,
) -> std::result::Result<(Region, Option<RouteKind>), Stop> {
    let buffer = gpu.allocate(len)?;
    let address = buffer.address();
    let device = match forced {
        Some(route) => gpu::force_route(address as usize, len, route)?,
        None => gpu::locate(address as usize, len)?
            .ok_or_else(|| Stop::failed("the driver does not know its own allocation"))?,
    };
    let recorder = Arc::new(RouteRecorder { device, outcome: Mutex::default() });
    let memory = RawMemory::new(address, len).device(recorder.clone()).owner(Box::new(buffer));
    // SAFETY: the region owns the buffer, which is `len` bytes long.
    let region = unsafe { engine.register_raw(name, memory, Access::ReadWrite) };
    let outcome = lock(&recorder.outcome).take();
    match (forced, outcome) {
        (Some(route), Some(Err(cause))) => {
            Err(Stop::Skipped(format!("the NIC cannot register GPU memory by {route}: {cause}")))
        }
        (Some(_), None) if region.is_ok() => Err(Stop::Skipped(NO_NIC.into())),
        (_, outcome) => Ok((region?, outcome.and_then(Result::ok))),
    }
}

pub(super) const NO_NIC: &str = "the transport in use does not give GPU memory to a NIC";

/// Notes whether and how a provider registers GPU memory, so that no case claims a route unused.
struct RouteRecorder {
    device: Arc<dyn DeviceMemory>,
    outcome: Mutex<Option<Result<RouteKind>>>,
}

impl DeviceMemory for RouteRecorder {
    fn register(&self, attempt: &mut dyn FnMut(DeviceRoute<'_>) -> Result<()>) -> Result<()> {
        let mut last = RouteKind::PeerMemory;
        let result = self.device.register(&mut |route| {
            let by_address = matches!(route, DeviceRoute::PeerMemory);
            last = if by_address { RouteKind::PeerMemory } else { RouteKind::DmaBuf };
            attempt(route)
        });
        let mut outcome = lock(&self.outcome);
        if !matches!(*outcome, Some(Err(_))) {
            *outcome = Some(result.clone().map(|()| last));
        }
        result
    }

    fn describe(&self) -> String {
        self.device.describe()
    }

    fn pci_address(&self) -> Option<String> {
        self.device.pci_address()
    }

    fn scratch_byte(&self) -> Result<(usize, Arc<dyn DeviceMemory>)> {
        self.device.scratch_byte()
    }

    unsafe fn copy(&self, moves: &[Move], from: Place, to: Place) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.device.copy(moves, from, to) }
    }

    fn staging(&self, len: usize) -> Result<Box<dyn Staging>> {
        self.device.staging(len)
    }

    fn export(&self) -> Result<Option<Export>> {
        self.device.export()
    }

    fn vendor(&self) -> Vendor {
        self.device.vendor()
    }

    fn ordinal(&self) -> usize {
        self.device.ordinal()
    }

    fn gpu_id(&self) -> usize {
        self.device.gpu_id()
    }

    fn allocate_beside(&self, len: u64) -> Result<(usize, Arc<dyn DeviceMemory>)> {
        self.device.allocate_beside(len)
    }

    fn record(&self, stream: usize) -> Result<Option<Box<dyn Event>>> {
        self.device.record(stream)
    }

    fn check_mapping(&self) -> Result<()> {
        self.device.check_mapping()
    }
}
