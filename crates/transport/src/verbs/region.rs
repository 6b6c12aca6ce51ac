//! Regions: which path, ordering and rights each device registers one with.

use std::os::fd::AsFd;
use std::sync::Arc;

use ferrywire_host::Location;

use super::keys::RemoteRegion;
use super::pinning::{Pinned, Pinning};
use super::ports::{Adapter, Ports};
use super::queues::Target;
use crate::coverage::{Coverage, Reach};
use crate::{DeviceMemory, DeviceRoute, Error, Memory, Registration, Result, Vendor};

pub(super) struct Region {
    /// In the order of [`Ports::adapters`].
    coverage: Coverage<Pinned>,
    /// The one adapter that serves atomics on it.
    executor: Option<usize>,
    memory: Memory,
    place: Option<Location>,
    ports: Arc<Ports>,
}

impl Region {
    pub fn register(ports: &Arc<Ports>, memory: &Memory) -> Result<Self> {
        let mut this = Self {
            coverage: Coverage::new(ports.adapters.len()),
            executor: None,
            memory: memory.clone(),
            place: ports.place_of(memory),
            ports: ports.clone(),
        };
        let reach = |adapter| Reach {
            distance: this.distance(adapter).unwrap_or(0),
            is_up: ports.has_active_port(adapter),
        };
        let nics: Vec<_> = (0..ports.adapters.len()).map(reach).collect();
        if memory.nic_atomics {
            this.executor = this.appoint_executor(&nics)?;
        }
        this.coverage.fill(memory, &nics, |adapter| this.plan(adapter).pin())?;
        Ok(this)
    }

    /// Registers with the best adapter that has atomics and takes the memory.
    fn appoint_executor(&self, nics: &[Reach]) -> Result<Option<usize>> {
        let has_atomics = |&adapter: &usize| self.ports.adapters[adapter].device.has_atomics();
        let mut able: Vec<_> = (0..nics.len()).filter(has_atomics).collect();
        able.sort_by_key(|&adapter| (!nics[adapter].is_up, nics[adapter].distance));
        let mut first_failure = None;
        for adapter in able {
            let plan = Plan { atomics: true, ..self.plan(adapter) };
            match self.coverage.extend(adapter, || plan.pin()) {
                Ok(()) => return Ok(Some(adapter)),
                Err(error) => first_failure = first_failure.or(Some(error)),
            }
        }
        first_failure.map_or(Ok(None), Err)
    }

    #[inline]
    pub fn on(&self, adapter: usize) -> Option<&Pinned> {
        self.coverage.get(adapter)
    }

    /// Where the CPU finds it: `None` on a GPU.
    #[inline]
    pub fn host_address(&self) -> Option<usize> {
        self.memory.device.is_none().then_some(self.memory.address)
    }

    fn distance(&self, adapter: usize) -> Option<u8> {
        Some(self.ports.adapters[adapter].distance(self.place.as_ref()?) as u8)
    }

    fn plan(&self, adapter: usize) -> Plan<'_> {
        Plan { region: self, adapter: &self.ports.adapters[adapter], atomics: false }
    }
}

impl Registration for Region {
    fn key(&self) -> Vec<u8> {
        RemoteRegion::export(self.coverage.iter().map(|pinned| Some(&pinned?.remote)))
    }

    fn covers(&self, port: usize) -> bool {
        self.ports.owner(port).is_some_and(|adapter| self.on(adapter).is_some())
    }

    fn extend(&self, port: usize) -> Result<()> {
        let adapter = (self.ports.owner(port))
            .ok_or_else(|| Error::failed(format!("there is no RDMA port {port}")))?;
        self.coverage.extend(adapter, || self.plan(adapter).pin())
    }

    fn distances(&self) -> Vec<u8> {
        self.ports.owners().filter_map(|adapter| self.distance(adapter)).collect()
    }

    fn atomic_ports(&self) -> Vec<usize> {
        (self.ports.owners().enumerate())
            .filter_map(|(port, adapter)| (Some(adapter) == self.executor).then_some(port))
            .collect()
    }
}

/// A region's registration with one adapter, before it is made.
struct Plan<'a> {
    region: &'a Region,
    adapter: &'a Adapter,
    atomics: bool,
}

impl Plan<'_> {
    fn pin(&self) -> Result<Pinned> {
        let Some(gpu) = self.region.memory.device.as_deref() else {
            return self.finish(self.pinning(DeviceRoute::PeerMemory));
        };
        if let Some(pinned) = self.pin_directly(gpu) {
            return Ok(pinned);
        }
        let is_on_amd = gpu.vendor() == Vendor::Amd;
        let scratch = if is_on_amd { self.prepare_amd(gpu)? } else { None };
        let mut pinned = Pinned::by_route_of(gpu, |route| {
            let mut pinning = self.pinning(route);
            // Without a scratch byte, nothing could prove that relaxed writes have landed.
            pinning.relaxed &= scratch.is_some() || !is_on_amd;
            self.finish(pinning)
        })?;
        pinned.remote.scratch = scratch;
        Ok(pinned)
    }

    /// Settles the GPU's route, and finds its scratch byte if one is needed.
    fn prepare_amd(&self, gpu: &dyn DeviceMemory) -> Result<Option<Target>> {
        // One byte cannot succeed in part. Trying another route after a partial success would leave
        // the memory registered both ways, and it then receives nothing.
        let memory = &self.region.memory;
        let byte = &Memory { len: memory.len.min(1), ..memory.clone() };
        Pinned::by_route_of(gpu, |route| Pinning::plain(self.adapter, byte, route).pin(None))?;
        let is_needed = !self.adapter.is_software();
        Ok(is_needed.then(|| self.adapter.scratches.on(gpu, self.adapter)).flatten())
    }

    fn pinning<'a>(&'a self, route: DeviceRoute<'a>) -> Pinning<'a> {
        Pinning {
            relaxed: self.region.ports.options.relaxed_ordering && !self.adapter.is_software(),
            atomics: self.atomics,
            ..Pinning::plain(self.adapter, &self.region.memory, route)
        }
    }

    fn finish(&self, pinning: Pinning<'_>) -> Result<Pinned> {
        pinning.pin(self.region.ports.options.max_registration)
    }

    /// `None` leaves the GPU to the NIC's usual path.
    fn pin_directly(&self, gpu: &dyn DeviceMemory) -> Option<Pinned> {
        let direct = self.adapter.direct_path_to(self.region.place.as_ref()?)?;
        let pinned = gpu.pcie_dmabuf().and_then(|(file, offset)| {
            let route = DeviceRoute::DmaBuf { fd: file.as_fd(), offset };
            self.finish(Pinning { direct: Some(direct), ..self.pinning(route) })
        });
        let (nic, gpu) = (&self.adapter.device.name, gpu.describe());
        let explain = |cause: &_| {
            tracing::info!("{nic} reaches a region of {gpu} without Data Direct: {cause}");
        };
        pinned.inspect_err(explain).ok()
    }
}
