//! The host's buffers as engine regions, and the cache that makes registering them again cheap.

use std::collections::BTreeMap;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex};

use ferrywire::{Access, RawMemory, Region};
use ferrywire_gpu::{self as gpu, DeviceMemory, RouteKind};

use crate::domain::{Domain, region_name};
use crate::failure::{Code, Failure, Result};
use crate::gpu_memory::{GpuPath, NicOnly};
use crate::lock;

/// Where the host says that a buffer is.
#[derive(Clone, Copy)]
pub enum BufferKind<'a> {
    Host,
    Gpu,
    /// On a GPU, `offset` bytes into a dma-buf.
    DmaBuf {
        fd: BorrowedFd<'a>,
        offset: u64,
    },
}

/// A range of the host's memory.
#[derive(Clone)]
pub struct Buffer {
    pub address: usize,
    pub len: u64,
    device: Option<Arc<dyn DeviceMemory>>,
}

impl Buffer {
    /// # Safety
    /// The memory stays valid while anything made from this buffer is registered.
    pub unsafe fn new(address: usize, len: u64, kind: BufferKind<'_>) -> Result<Self> {
        if len > 0 && (address == 0 || address.checked_add(len as usize).is_none()) {
            return Err(Failure::argument(format_args!("no {len} bytes start at {address:#x}")));
        }
        let device = match kind {
            _ if len == 0 => Ok(None),
            BufferKind::Host => Ok(None),
            _ if !gpu::loaded() => {
                return Err(Failure::usage("GPU memory, but no CUDA or HIP driver is loaded"));
            }
            BufferKind::Gpu => gpu::locate_unchecked(address, len),
            BufferKind::DmaBuf { fd, offset } => {
                gpu::from_dmabuf(address, len, fd, offset).map(Some)
            }
        };
        let device = device.map_err(|error| Failure::new(Code::SystemError, error))?;
        Ok(Self { address, len, device })
    }

    /// Its GPU, as `domain`'s NICs are to reach it.
    fn device_for(&self, domain: &Domain) -> Result<Option<Arc<dyn DeviceMemory>>> {
        if self.device.is_none() || !domain.gpu_path.forbids_dma_buf() {
            return Ok(self.device.clone());
        }
        let device = gpu::force_route(self.address, self.len, RouteKind::PeerMemory);
        device.map(Some).map_err(|error| Failure::new(Code::SystemError, error))
    }
}

/// An engine region, closed when this is dropped.
pub struct Published {
    pub region: Region,
    /// What peers know it by.
    pub number: u64,
    pub is_on_gpu: bool,
}

impl Published {
    pub fn new(domain: &Domain, buffer: &Buffer) -> Result<Self> {
        let memory = RawMemory::new(buffer.address as *mut u8, buffer.len);
        let memory = match buffer.device_for(domain)? {
            Some(device) => memory.device(device),
            None => memory,
        };
        Self::register(domain, memory)
    }

    /// A window of one-sided operations, whose words take their signals from a NIC.
    pub fn for_signals(domain: &Domain, buffer: &Buffer) -> Result<Self> {
        let memory = RawMemory::new(buffer.address as *mut u8, buffer.len).nic_atomics();
        let memory = match buffer.device_for(domain)? {
            Some(device) => memory.device(Arc::new(NicOnly(device))),
            None => memory,
        };
        Self::register(domain, memory)
    }

    /// A buffer of sends and receives, on which a kernel may spin.
    fn for_messages(domain: &Domain, buffer: &Buffer) -> Result<Self> {
        let memory = RawMemory::new(buffer.address as *mut u8, buffer.len);
        let memory = match (buffer.device_for(domain)?, domain.gpu_path) {
            (None, _) => memory.lands_in_order(),
            (Some(device), GpuPath::NicOrStaged { .. }) => memory.device(device),
            (Some(device), GpuPath::Nic { .. }) => memory.device(Arc::new(NicOnly(device))),
            (Some(_), GpuPath::Unneeded | GpuPath::Refused) => {
                return Err(Failure::usage(
                    "this device takes host memory only, as its properties say; NCCL_DEBUG=INFO \
                     shows why, and NCCL_NET_GDR_LEVEL=LOC keeps NCCL's buffers on the host",
                ));
            }
        };
        let published = Self::register(domain, memory)?;
        // Host memory too, as it may be written to a peer's GPU.
        if domain.gpu_path.is_nic_only() && buffer.len > 0 && !published.region.is_on_nic() {
            let (len, address) = (buffer.len, buffer.address);
            let message = format_args!("no NIC registers the {len} bytes at {address:#x}");
            return Err(Failure::new(Code::SystemError, message));
        }
        Ok(published)
    }

    /// `memory` is a [`Buffer`]'s.
    fn register(domain: &Domain, memory: RawMemory) -> Result<Self> {
        let number = domain.fresh_number();
        // SAFETY: whoever made the buffer keeps it valid until `drop` has closed the region.
        let region =
            unsafe { domain.engine.register_raw(&region_name(number), memory, Access::ReadWrite) }?;
        // Registering calls the GPU's driver, so it cannot be left until a rail fails.
        region.cover_every_port();
        Ok(Self { is_on_gpu: region.is_on_device(), region, number })
    }

    /// Zeroed host memory of the plugin's own.
    pub fn scratch(domain: &Domain, len: u64) -> Result<Self> {
        let number = domain.fresh_number();
        let bytes = vec![0; len as usize];
        let region = domain.engine.register(&region_name(number), bytes, Access::ReadWrite)?;
        Ok(Self { region, number, is_on_gpu: false })
    }

    /// An empty region. While it is open, a peer's look-up of its number succeeds.
    pub fn marker(domain: &Domain) -> Result<Self> {
        Self::new(domain, &Buffer { address: 0, len: 0, device: None })
    }
}

impl Drop for Published {
    fn drop(&mut self) {
        if let Err(error) = self.region.close() {
            tracing::warn!("releasing registered memory: {error}");
        }
    }
}

/// The ranges that the host has registered now, by start and number, each with its length.
///
/// It lists those and not the regions: part of a region may have been deregistered and mapped
/// anew, and a NIC would still hold the old pages.
#[derive(Default)]
pub struct Cache(BTreeMap<(usize, u64), (u64, Arc<Published>)>);

impl Cache {
    fn containing(&self, buffer: &Buffer) -> Option<Arc<Published>> {
        let end = buffer.address as u64 + buffer.len;
        let mut earlier = self.0.range(..=(buffer.address, u64::MAX)).rev();
        let (_, (_, published)) = earlier.find(|((start, _), (len, published))| {
            *start as u64 + len >= end && published.is_on_gpu == buffer.device.is_some()
        })?;
        Some(Arc::clone(published))
    }
}

/// What the net tables call a memory handle. It serves every communicator on its device, and
/// host memory's serves those on other devices too.
pub struct Registration {
    buffer: Buffer,
    number: u64,
    published: Arc<Published>,
    /// The same buffer in other domains, made when a communicator there first uses this handle.
    elsewhere: Mutex<Vec<Registration>>,
    domain: Arc<Domain>,
}

impl Registration {
    pub fn new(domain: &Arc<Domain>, buffer: Buffer) -> Result<Self> {
        let mut cache = lock(&domain.cache);
        let published = match cache.containing(&buffer) {
            Some(published) => published,
            None => Arc::new(Published::for_messages(domain, &buffer)?),
        };
        let number = domain.fresh_number();
        cache.0.insert((buffer.address, number), (buffer.len, Arc::clone(&published)));
        let domain = Arc::clone(domain);
        Ok(Self { buffer, number, published, elsewhere: Mutex::default(), domain })
    }

    /// The region of `domain` that holds `len` bytes at `address`, and their offset in it.
    #[inline]
    pub fn locate(
        &self,
        domain: &Arc<Domain>,
        address: usize,
        len: u64,
    ) -> Result<(&Published, u64)> {
        let Buffer { address: start, len: registered, .. } = self.buffer;
        let room = address.checked_sub(start).and_then(|skip| registered.checked_sub(skip as u64));
        if room.is_none_or(|room| room < len) {
            return Err(Failure::argument(format_args!(
                "{len} bytes at {address:#x} are not within the {registered} registered at {start:#x}"
            )));
        }
        let published =
            if Arc::ptr_eq(domain, &self.domain) { &self.published } else { self.within(domain)? };
        Ok((published, (address - published.region.as_ptr() as usize) as u64))
    }

    #[cold]
    fn within(&self, domain: &Arc<Domain>) -> Result<&Published> {
        // Registering calls the driver, and this is the data path. NCCL registers on each device.
        if self.buffer.device.is_some() && !matches!(domain.gpu_path, GpuPath::NicOrStaged { .. }) {
            return Err(Failure::argument("this GPU buffer is registered on another device"));
        }
        let mut elsewhere = lock(&self.elsewhere);
        let known = elsewhere.iter().position(|other| Arc::ptr_eq(domain, &other.domain));
        let index = known.unwrap_or(elsewhere.len());
        if known.is_none() {
            elsewhere.push(Self::new(domain, self.buffer.clone())?);
        }
        // SAFETY: `elsewhere` only grows, so it holds this `Arc` for as long as `self` lives.
        Ok(unsafe { &*Arc::as_ptr(&elsewhere[index].published) })
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        lock(&self.domain.cache).0.remove(&(self.buffer.address, self.number));
    }
}
