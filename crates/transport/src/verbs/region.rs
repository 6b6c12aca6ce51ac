//! Regions: registered once for each protection domain, in chunks, under addresses of their own.
//!
//! A NIC soon hands out a freed key again. So each region is known to the NIC by a range of I/O
//! virtual addresses that this process never uses twice: an old key with its old address falls
//! outside whatever region has that key now.

use std::ffi::c_uint;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use serde::{Deserialize, Serialize};

use super::device::Device;
use super::object::Owned;
use super::ports::{Adapter, Ports};
use super::{diagnosis, sys};
use crate::{DeviceRoute, Error, Memory, Registration, Result};

/// How one device addresses a region.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Keys {
    /// The address of the first byte.
    pub base: u64,
    /// A chunk holds `1 << shift` bytes.
    pub shift: u8,
    /// One for each chunk.
    pub keys: Vec<u32>,
}

pub(super) trait Locate: Copy {
    /// The address and key of an offset, and how far that key goes on. An offset outside the region
    /// gives something that the NIC refuses.
    fn locate(self, offset: u64) -> (u64, u32, u64);
}

/// A region in one chunk, as nearly all are.
#[derive(Clone, Copy)]
pub(super) struct Whole(u64, u32);

impl Locate for Whole {
    #[inline(always)]
    fn locate(self, offset: u64) -> (u64, u32, u64) {
        (self.0.wrapping_add(offset), self.1, u64::MAX)
    }
}

impl Keys {
    #[inline]
    pub fn whole(&self) -> Option<Whole> {
        match self.keys[..] {
            [key] => Some(Whole(self.base, key)),
            _ => None,
        }
    }
}

impl Locate for &Keys {
    #[inline(always)]
    fn locate(self, offset: u64) -> (u64, u32, u64) {
        let chunk = offset.wrapping_shr(self.shift.into()) as usize;
        let key = if chunk < self.keys.len() { self.keys[chunk] } else { 0 };
        let last = 1u64.wrapping_shl(self.shift.into()).wrapping_sub(1);
        (self.base.wrapping_add(offset), key, (!offset & last).wrapping_add(1))
    }
}

/// A peer's region, through one of its devices.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct RemoteRegion {
    pub keys: Keys,
    /// The NIC may acknowledge a write before it is in memory, so a read has to follow.
    pub needs_flush: bool,
}

impl RemoteRegion {
    /// Picks one device's part of a [`Registration::key`].
    pub fn import(key: &[u8], device: usize) -> Result<Self> {
        postcard::from_bytes::<Vec<Self>>(key)
            .ok()
            .and_then(|all| all.into_iter().nth(device))
            .filter(|region| region.keys.shift < 64)
            .ok_or_else(|| Error::failed("the peer sent a malformed RDMA key"))
    }
}

/// A region on one device.
pub(super) struct Pinned {
    pub local: Keys,
    pub remote: RemoteRegion,
    _chunks: Vec<Owned<sys::Mr>>,
    _device: Arc<Device>,
}

pub(super) struct Region {
    /// In the order of [`Ports::adapters`].
    pub pinned: Vec<Pinned>,
    /// Where the CPU finds it: `None` on a GPU.
    pub host_address: Option<usize>,
    distances: Vec<u8>,
}

impl Region {
    pub fn register(ports: &Ports, memory: &Memory) -> Result<Self> {
        let mut pinned = Vec::new();
        let mut attempt = |route: DeviceRoute<'_>| {
            let pin = |adapter: &Adapter| {
                let relaxed = !adapter.is_software();
                Pinning { adapter, memory, route, relaxed }.pin(ports.options.max_registration)
            };
            pinned = ports.adapters.iter().map(pin).collect::<Result<_>>()?;
            Ok(())
        };
        match &memory.device {
            None => attempt(DeviceRoute::PeerMemory)?,
            Some(gpu) => {
                // One registration settles the GPU's route. Trying another after a partial success
                // would leave AMD memory registered both ways, and it then receives nothing.
                let adapter = &ports.adapters[0];
                let memory = &Memory { len: memory.len.min(1), ..memory.clone() };
                gpu.register(&mut |route| {
                    Pinning { adapter, memory, route, relaxed: false }.pin(None).map(drop)
                })?;
                gpu.register(&mut attempt)?;
            }
        }
        let host_address = memory.device.is_none().then_some(memory.address);
        Ok(Self { pinned, host_address, distances: ports.distances(memory) })
    }
}

impl Registration for Region {
    fn key(&self) -> Vec<u8> {
        let all: Vec<_> = self.pinned.iter().map(|pinned| &pinned.remote).collect();
        postcard::to_stdvec(&all).expect("plain data always serialises")
    }

    fn distances(&self) -> Vec<u8> {
        self.distances.clone()
    }
}

struct Pinning<'a> {
    adapter: &'a Adapter,
    memory: &'a Memory,
    /// Host memory, like a peer-memory module's, is registered by its address.
    route: DeviceRoute<'a>,
    /// Whether to let PCI writes pass each other, which many hosts need to reach line rate.
    relaxed: bool,
}

impl Pinning<'_> {
    fn pin(mut self, cap: Option<u64>) -> Result<Pinned> {
        let len = self.memory.len;
        let limit = self.adapter.device.limits.max_mr_size.min(cap.unwrap_or(u64::MAX)).max(1);
        let shift = if len <= limit { 63 } else { limit.ilog2() as u8 };
        let first_byte = match self.route {
            DeviceRoute::DmaBuf { offset, .. } => offset,
            DeviceRoute::PeerMemory => self.memory.address as u64,
        };
        let base = fresh_addresses(first_byte, len)?;
        let mut chunks = Vec::new();
        for offset in (0..len).step_by(1 << shift) {
            let chunk_len = (len - offset).min(1 << shift);
            let mut chunk = self.register(base, offset, chunk_len);
            let rejected = |error: &io::Error| {
                matches!(error.raw_os_error(), Some(libc::EINVAL | libc::EOPNOTSUPP))
            };
            if offset == 0 && self.relaxed && chunk.as_ref().is_err_and(rejected) {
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
            remote: RemoteRegion { keys: keys(base, |chunk| chunk.rkey), needs_flush },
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
            let chunk = match self.route {
                DeviceRoute::PeerMemory => {
                    let address = self.memory.address + offset as usize;
                    (library.reg_mr_iova2)(domain, address as _, len, iova, access)
                }
                DeviceRoute::DmaBuf { fd, offset: start } => {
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
        } else {
            diagnosis::locking(&doing, len, cause)
        }
    }
}

/// Takes `len` addresses that were never used, aligned as `first_byte` is, so that the driver can
/// still map huge pages whole.
fn fresh_addresses(first_byte: u64, len: u64) -> Result<u64> {
    static NEXT: AtomicU64 = AtomicU64::new(1 << 32);
    let alignment = len.clamp(64 << 10, 1 << 30).next_power_of_two();
    let base = |next: u64| next.next_multiple_of(alignment) + first_byte % alignment;
    NEXT.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |next| {
        base(next).checked_add(len).filter(|&end| end < 1 << 63)
    })
    .map(base)
    .map_err(|_| Error::failed("this process has used up the NIC's 2^63 addresses: restart it"))
}
