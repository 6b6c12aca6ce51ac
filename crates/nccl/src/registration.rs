//! The host's buffers as engine regions, and the cache that makes registering them again cheap.

use std::collections::BTreeMap;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex};

use ferrywire::{Access, RawMemory, Region};
use ferrywire_gpu::{self as gpu, DeviceMemory};

use crate::domain::{Domain, region_name};
use crate::failure::{Code, Failure, Result};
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
            BufferKind::Gpu => gpu::locate(address, len),
            BufferKind::DmaBuf { fd, offset } => {
                gpu::from_dmabuf(address, len, fd, offset).map(Some)
            }
        };
        let device = device.map_err(|error| Failure::new(Code::SystemError, error))?;
        Ok(Self { address, len, device })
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
        Self::with(domain, buffer, |memory| memory)
    }

    /// One whose words take their signals from a NIC.
    pub fn with_nic_atomics(domain: &Domain, buffer: &Buffer) -> Result<Self> {
        Self::with(domain, buffer, RawMemory::nic_atomics)
    }

    fn with(domain: &Domain, buffer: &Buffer, adjust: fn(RawMemory) -> RawMemory) -> Result<Self> {
        let memory = adjust(RawMemory::new(buffer.address as *mut u8, buffer.len));
        let memory = match &buffer.device {
            Some(device) => memory.device(Arc::clone(device)),
            None => memory,
        };
        let number = domain.fresh_number();
        // SAFETY: whoever made `buffer` keeps it valid until `drop` has closed the region.
        let region =
            unsafe { domain.engine.register_raw(&region_name(number), memory, Access::ReadWrite) }?;
        Ok(Self { region, number, is_on_gpu: buffer.device.is_some() })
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

/// What the net tables call a memory handle. It serves every communicator.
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
            None => Arc::new(Published::new(domain, &buffer)?),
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
