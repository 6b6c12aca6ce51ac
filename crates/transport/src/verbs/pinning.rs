//! Registering memory with one device, in chunks, under addresses of its own.
//!
//! A NIC soon hands out a freed key again. So each region is known to the NIC by a range of I/O
//! virtual addresses that this process never uses twice: an old key with its old address falls
//! outside whatever region has that key now.

use std::ffi::c_uint;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::data_direct::DataDirect;
use super::device::Device;
use super::keys::{Keys, RemoteRegion};
use super::library::is_rejection;
use super::object::Owned;
use super::ports::Adapter;
use super::{diagnosis, sys};
use crate::coverage::HUGE_PAGES;
use crate::{DeviceMemory, DeviceRoute, Error, Memory, Result};

/// A region on one device.
pub(super) struct Pinned {
    pub local: Keys,
    pub remote: RemoteRegion,
    _chunks: Vec<Owned<sys::Mr>>,
    _device: Arc<Device>,
}

impl Pinned {
    /// Calls `pin` with each route that the GPU may use, until one succeeds.
    pub fn by_route_of(
        gpu: &dyn DeviceMemory,
        pin: impl Fn(DeviceRoute<'_>) -> Result<Self>,
    ) -> Result<Self> {
        let mut pinned = None;
        gpu.register(&mut |route| {
            pinned = Some(pin(route)?);
            Ok(())
        })?;
        Ok(pinned.expect("a route has succeeded"))
    }
}

pub(super) struct Pinning<'a> {
    pub adapter: &'a Adapter,
    pub memory: &'a Memory,
    /// Host memory, like a peer-memory module's, is registered by its address.
    pub route: DeviceRoute<'a>,
    /// Whether to let PCI writes pass each other, which many hosts need to reach line rate.
    pub relaxed: bool,
    pub atomics: bool,
    /// Set if a dma-buf is to be reached by that path.
    pub direct: Option<&'a DataDirect>,
}

impl<'a> Pinning<'a> {
    /// Strictly ordered, without atomics, and by the NIC's usual path.
    pub fn plain(adapter: &'a Adapter, memory: &'a Memory, route: DeviceRoute<'a>) -> Self {
        Self { adapter, memory, route, relaxed: false, atomics: false, direct: None }
    }

    pub fn pin(mut self, cap: Option<u64>) -> Result<Pinned> {
        let len = self.memory.len;
        let limit = self.adapter.device.limits.max_mr_size.min(cap.unwrap_or(u64::MAX)).max(1);
        let shift = if len <= limit { 63 } else { limit.ilog2() as u8 };
        let first_byte = match self.route {
            DeviceRoute::DmaBuf { offset, .. } => offset,
            DeviceRoute::PeerMemory => self.memory.address as u64,
        };
        let page = rustix::param::page_size() as u64;
        // Starting at the page's first byte instead would open the bytes before the region.
        if self.direct.is_some() && !first_byte.is_multiple_of(page) {
            return Err(Error::failed("that path takes only memory that starts on a page"));
        }
        // A GPU's large pages line up with its addresses, not with the offsets of a dma-buf, which
        // may start at any small page. The kernel needs only the offset's place within one of those.
        let address = self.memory.address as u64;
        let model = if address % page == first_byte % page { address } else { first_byte };
        let base = fresh_addresses(model, len)?;
        let mut chunks = Vec::new();
        for offset in (0..len).step_by(1 << shift) {
            let chunk_len = (len - offset).min(1 << shift);
            let mut chunk = self.register(base, offset, chunk_len);
            if offset == 0 && self.relaxed && chunk.as_ref().is_err_and(is_rejection) {
                self.relaxed = false;
                chunk = self.register(base, offset, chunk_len);
            }
            chunks.push(chunk.map_err(|cause| self.explain(cause))?);
        }
        let keys = |base, pick: fn(&sys::Mr) -> u32| Keys {
            base,
            shift,
            keys: chunks.iter().map(|chunk| pick(chunk.fields())).collect(),
        };
        let local_base = if self.adapter.ignores_local_iova() { first_byte } else { base };
        let needs_flush = self.relaxed || self.memory.device.is_some();
        Ok(Pinned {
            local: keys(local_base, |chunk| chunk.lkey),
            remote: RemoteRegion {
                keys: keys(base, |chunk| chunk.rkey),
                needs_flush,
                scratch: None,
                is_on_host: self.memory.device.is_none(),
            },
            _chunks: chunks,
            _device: self.adapter.device.clone(),
        })
    }

    /// Only the rights that transfers use: some NICs reject any that they lack, such as atomics.
    fn access(&self) -> c_uint {
        let when = |wanted, flag| if wanted { flag } else { 0 };
        sys::ACCESS_REMOTE_READ
            | when(self.memory.locally_writable, sys::ACCESS_LOCAL_WRITE)
            | when(self.memory.writable, sys::ACCESS_REMOTE_WRITE)
            | when(self.atomics, sys::ACCESS_REMOTE_ATOMIC)
            | when(self.relaxed, sys::ACCESS_RELAXED_ORDERING)
    }

    fn register(&self, base: u64, offset: u64, len: u64) -> io::Result<Owned<sys::Mr>> {
        let library = &self.adapter.device.library;
        let domain = self.adapter.device.domain.as_ptr();
        let len = len as usize;
        let iova = base + offset;
        let access = self.access();
        // SAFETY: the engine keeps the memory valid while it is registered, and `Pinned` drops its
        // chunks before its device.
        unsafe {
            let chunk = match (self.route, self.direct) {
                (DeviceRoute::PeerMemory, _) => {
                    let address = self.memory.address + offset as usize;
                    (library.reg_mr_iova2)(domain, address as _, len, iova, access)
                }
                (DeviceRoute::DmaBuf { fd, offset: start }, Some(direct)) => {
                    direct.register(domain, start + offset, len, iova, fd.as_raw_fd(), access)
                }
                (DeviceRoute::DmaBuf { fd, offset: start }, None) => {
                    let register = library.reg_dmabuf_mr.ok_or_else(|| {
                        io::Error::other("this libibverbs is older than rdma-core 34")
                    })?;
                    register(domain, start + offset, len, iova, fd.as_raw_fd(), access)
                }
            };
            Owned::new(chunk, library.dereg_mr)
        }
    }

    fn explain(&self, cause: io::Error) -> Error {
        let len = self.memory.len;
        let name = &self.adapter.device.name;
        let doing = format!("registering {len} bytes with {name}");
        if self.memory.device.is_some() {
            Error::os(&doing, cause)
        } else if cause.raw_os_error() == Some(libc::EFAULT) {
            Error::failed(format!(
                "{doing}: {cause}. The memory is not all mapped, or is a read-only mapping given \
                 as writable, or a writable shared mapping of a file, which Linux does not pin"
            ))
        } else if matches!(cause.raw_os_error(), Some(libc::EINVAL | libc::ENOMEM)) {
            Error::failed(format!("{}. {HUGE_PAGES}", diagnosis::locking(&doing, len, cause)))
        } else {
            diagnosis::locking(&doing, len, cause)
        }
    }
}

/// Takes `len` addresses that were never used, aligned as `model` is, so that the driver can still
/// map huge pages whole.
fn fresh_addresses(model: u64, len: u64) -> Result<u64> {
    static NEXT: AtomicU64 = AtomicU64::new(1 << 32);
    let alignment = len.clamp(64 << 10, 1 << 30).next_power_of_two();
    let base = |next: u64| next.next_multiple_of(alignment) + model % alignment;
    NEXT.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |next| {
        base(next).checked_add(len).filter(|&end| end < 1 << 63)
    })
    .map(base)
    .map_err(|_| Error::failed("this process has used up the NIC's 2^63 addresses: restart it"))
}
