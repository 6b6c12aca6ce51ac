//! Regions: which path, ordering and rights each device registers one with.

use std::os::fd::AsFd;

use ferrywire_host::Location;

use super::keys::RemoteRegion;
use super::pinning::{Pinned, Pinning};
use super::ports::{Adapter, Ports};
use super::queues::Target;
use crate::{DeviceRoute, Memory, Registration, Result, Vendor};

pub(super) struct Region {
    /// In the order of [`Ports::adapters`].
    pub pinned: Vec<Pinned>,
    /// Where the CPU finds it: `None` on a GPU.
    pub host_address: Option<usize>,
    distances: Vec<u8>,
    atomic_ports: Vec<usize>,
}

impl Region {
    pub fn register(ports: &Ports, memory: &Memory) -> Result<Self> {
        let place = ports.place_of(memory);
        let distance = |adapter: usize| Some(ports.adapters[adapter].distance(place.as_ref()?));
        let executor = (0..ports.adapters.len())
            .filter(|&adapter| memory.nic_atomics && ports.adapters[adapter].device.has_atomics())
            .min_by_key(|&adapter| (!ports.has_active_port(adapter), distance(adapter)));
        let pinned = Plan { ports, memory, executor }.pin_everywhere(place.as_ref())?;
        Ok(Self {
            pinned,
            host_address: memory.device.is_none().then_some(memory.address),
            distances: ports.owners().filter_map(distance).map(|it| it as u8).collect(),
            atomic_ports: (ports.owners().enumerate())
                .filter_map(|(port, adapter)| (Some(adapter) == executor).then_some(port))
                .collect(),
        })
    }
}

impl Registration for Region {
    fn key(&self) -> Vec<u8> {
        RemoteRegion::export(&self.pinned.iter().map(|pinned| &pinned.remote).collect::<Vec<_>>())
    }

    fn distances(&self) -> Vec<u8> {
        self.distances.clone()
    }

    fn atomic_ports(&self) -> Vec<usize> {
        self.atomic_ports.clone()
    }
}

struct Plan<'a> {
    ports: &'a Ports,
    memory: &'a Memory,
    /// The one adapter that serves atomics on it.
    executor: Option<usize>,
}

impl Plan<'_> {
    fn pin_everywhere(&self, place: Option<&Location>) -> Result<Vec<Pinned>> {
        let adapters = &self.ports.adapters;
        let Some(gpu) = &self.memory.device else {
            let pin = |index| self.pin(index, DeviceRoute::PeerMemory, None);
            return (0..adapters.len()).map(pin).collect();
        };
        let mut all: Vec<_> =
            (0..adapters.len()).map(|index| self.pin_directly(index, place?)).collect();
        let rest: Vec<_> = (0..all.len()).filter(|&index| all[index].is_none()).collect();
        if let Some(&first) = rest.first() {
            // One registration settles the GPU's route. Trying another after a partial success
            // would leave AMD memory registered both ways, and it then receives nothing.
            let byte = &Memory { len: self.memory.len.min(1), ..self.memory.clone() };
            gpu.register(&mut |route| {
                Pinning::plain(&adapters[first], byte, route).pin(None).map(drop)
            })?;
            // Found first, as finding one may register memory of the same GPU.
            let scratches: Vec<_> = rest.iter().map(|&it| self.scratch(&adapters[it])).collect();
            gpu.register(&mut |route| {
                for (&index, &scratch) in rest.iter().zip(&scratches) {
                    all[index] = Some(self.pin(index, route, scratch)?);
                }
                Ok(())
            })?;
        }
        Ok(all.into_iter().flatten().collect())
    }

    fn is_on_amd(&self) -> bool {
        self.memory.device.as_ref().is_some_and(|gpu| gpu.vendor() == Vendor::Amd)
    }

    fn scratch(&self, adapter: &Adapter) -> Option<Target> {
        let is_needed = self.is_on_amd() && !adapter.is_software();
        adapter.scratches.on(self.memory.device.as_deref().filter(|_| is_needed)?, adapter)
    }

    fn pinning<'a>(&'a self, index: usize, route: DeviceRoute<'a>) -> Pinning<'a> {
        let adapter = &self.ports.adapters[index];
        Pinning {
            relaxed: self.ports.options.relaxed_ordering && !adapter.is_software(),
            atomics: self.executor == Some(index),
            ..Pinning::plain(adapter, self.memory, route)
        }
    }

    fn pin(&self, index: usize, route: DeviceRoute<'_>, scratch: Option<Target>) -> Result<Pinned> {
        let mut pinning = self.pinning(index, route);
        // Without a scratch byte, nothing could prove that relaxed writes have landed.
        pinning.relaxed &= scratch.is_some() || !self.is_on_amd();
        let mut pinned = pinning.pin(self.ports.options.max_registration)?;
        pinned.remote.scratch = scratch;
        Ok(pinned)
    }

    /// `None` leaves the GPU to the NIC's usual path.
    fn pin_directly(&self, index: usize, place: &Location) -> Option<Pinned> {
        let adapter = &self.ports.adapters[index];
        let (direct, gpu) = (adapter.direct_path_to(place)?, self.memory.device.as_ref()?);
        let pinned = gpu.pcie_dmabuf().and_then(|(file, offset)| {
            let route = DeviceRoute::DmaBuf { fd: file.as_fd(), offset };
            Pinning { direct: Some(direct), ..self.pinning(index, route) }
                .pin(self.ports.options.max_registration)
        });
        let (nic, gpu) = (&adapter.device.name, gpu.describe());
        let explain = |cause: &_| {
            tracing::info!("{nic} reaches a region of {gpu} without Data Direct: {cause}");
        };
        pinned.inspect_err(explain).ok()
    }
}
