//! GPU memory that the engine has allocated itself.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use ferrywire_gpu::FREEING;
use ferrywire_transport::{DeviceMemory, Memory};

use super::local::{Owner, RegionCore, host_memory};
use crate::error::{Error, ErrorKind, Result};
use crate::limits::{GPU_BUFFER_LIMIT, SMALLEST_GPU_BUFFER};
use crate::poll::poll_until;

/// Frees its memory on a thread of its own. The driver may wait for running kernels, and a region's
/// last handle may be dropped under a lock.
struct Allocation {
    memory: Option<Arc<dyn DeviceMemory>>,
    _share: Option<Share>,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        FREEING.start(self.memory.take());
    }
}

/// The bytes of an engine's buffers of one kind: for packed transfers, or for files.
#[derive(Default)]
pub(crate) struct BufferBudget(Arc<AtomicU64>);

pub(crate) struct Share {
    used: Arc<AtomicU64>,
    pub len: u64,
}

impl BufferBudget {
    /// Up to `len` bytes, and no more than a quarter of what is left, so that late peers get some.
    pub fn take(&self, len: u64, what: &str) -> Result<Share> {
        let mut granted = 0;
        let grow = |used: u64| {
            let quarter = (GPU_BUFFER_LIMIT - used) / 4 / SMALLEST_GPU_BUFFER * SMALLEST_GPU_BUFFER;
            granted = len.min(quarter.max(SMALLEST_GPU_BUFFER));
            Some(used + granted).filter(|&total| total <= GPU_BUFFER_LIMIT)
        };
        self.0.try_update(Relaxed, Relaxed, grow).map_err(|_| {
            let limit = GPU_BUFFER_LIMIT >> 20;
            Error::new(ErrorKind::QueueFull, format!("{what} are at their limit of {limit} MiB"))
        })?;
        Ok(Share { used: self.0.clone(), len: granted })
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.used.fetch_sub(self.len, Relaxed);
    }
}

impl RegionCore {
    /// A region of the `len` bytes that `allocate` gives.
    pub fn on_gpu(
        id: u64,
        name: &str,
        len: u64,
        share: Option<Share>,
        allocate: impl FnOnce() -> ferrywire_transport::Result<(usize, Arc<dyn DeviceMemory>)>,
    ) -> Result<Self> {
        // A program that drops one region to make room for the next must find that room.
        poll_until(Duration::from_secs(1), || FREEING.is_idle());
        let (address, device) = allocate().map_err(|cause| {
            Error::system(&format!("cannot allocate {len} bytes on a GPU"), cause)
        })?;
        let owner = Allocation { memory: Some(device.clone()), _share: share };
        let address = std::ptr::with_exposed_provenance_mut(address);
        let memory = Memory { device: Some(device), ..host_memory(address, len) };
        Ok(Self::new(id, name, memory, Owner::Engine(Box::new(owner))))
    }

    /// Call once it is closed. If it is a whole allocation of host memory, GPUs let go of that.
    pub fn unpin(&self) {
        let segment = self.memory.segment.as_ref();
        if let Some(segment) = segment.filter(|it| it.range().len() as u64 == self.memory.len) {
            segment.pins().0.release();
        }
    }

    /// Fails if it is GPU memory that has been unmapped or replaced since it was registered.
    #[inline]
    pub fn check_mapping(&self) -> Result<()> {
        let Some(device) = &self.memory.device else { return Ok(()) };
        device.check_mapping().map_err(|cause| {
            Error::invalid(format!("the region {:?} cannot be used: {cause}", self.whole().name))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn late_buffers_are_smaller_and_all_stay_within_the_limit() {
        let budget = BufferBudget::default();
        let shares: Vec<_> = std::iter::from_fn(|| budget.take(128 << 20, "").ok()).collect();
        assert_eq!(shares.iter().map(|share| share.len).sum::<u64>(), GPU_BUFFER_LIMIT);
        // Two for each of seven neighbours.
        assert!(shares[0].len == 128 << 20 && shares[13].len >= 8 << 20);
        drop(shares);
        assert_eq!(budget.take(128 << 20, "").unwrap().len, 128 << 20);
    }
}
