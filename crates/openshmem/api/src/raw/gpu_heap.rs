//! A heap in GPU memory, which the CPU reaches only through the driver's copies.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use ferrywire::{Atomic, Error, Region, RemoteRegion, Result};
use ferrywire_gpu::{DeviceMemory, Gpu, Place};
use ferrywire_transport::Move;

use super::{invalid, lock};

pub(super) struct GpuHeap {
    region: Region,
    device: Arc<dyn DeviceMemory>,
    /// By rank: what keeps its heap mapped for as long as pointers into it may be in use.
    mappings: Mutex<HashMap<usize, Arc<dyn DeviceMemory>>>,
}

impl GpuHeap {
    pub fn new(region: Region) -> Result<Self> {
        let device = locate(region.as_ptr(), region.len() as usize)?
            .ok_or_else(|| invalid("the heap that was made for a GPU is in host memory"))?;
        Ok(Self { region, device, mappings: Mutex::default() })
    }

    pub fn gpu(&self) -> Result<Gpu> {
        Gpu::of(&*self.device).map_err(|cause| Error::system("cannot find the heap's GPU", cause))
    }

    pub fn base(&self) -> usize {
        self.region.as_ptr() as usize
    }

    #[inline]
    pub fn contains(&self, address: *const u8) -> bool {
        (address.addr().wrapping_sub(self.base()) as u64) < self.region.len()
    }

    /// Whether a range is on the heap's GPU, in the heap or not. If not, it is host memory.
    #[cold]
    pub fn is_beside(&self, address: *const u8, len: usize) -> Result<bool> {
        if self.contains(address) {
            let end = (address.addr() - self.base()).saturating_add(len);
            if end as u64 > self.region.len() {
                return Err(invalid(format!("{len} bytes at {address:p} overrun the heap")));
            }
            return Ok(true);
        }
        match locate(address, len)? {
            Some(other) if other.gpu_id() != self.device.gpu_id() => Err(invalid(format!(
                "address {address:p} is on {}, but the heap is on {}",
                other.describe(),
                self.device.describe()
            ))),
            found => Ok(found.is_some()),
        }
    }

    /// The flags say which sides of the moves are on the GPU.
    #[cold]
    pub unsafe fn copy(&self, moves: &[Move], from_gpu: bool, to_gpu: bool) -> Result<()> {
        let [from, to] =
            [from_gpu, to_gpu].map(|on_gpu| if on_gpu { Place::Device } else { Place::Pageable });
        // SAFETY: as the caller vouches.
        unsafe { self.device.copy(moves, from, to) }
            .map_err(|cause| Error::system("cannot copy GPU memory", cause))
    }

    /// Either side may be host memory.
    #[cold]
    pub unsafe fn copy_range(&self, from: *const u8, to: *mut u8, len: usize) -> Result<()> {
        let whole = Move { from: from as usize, to: to as usize, len };
        // SAFETY: as the caller vouches.
        unsafe { self.copy(&[whole], self.is_beside(from, len)?, self.is_beside(to, len)?) }
    }

    /// On a word of the heap. The engine applies peers' atomics too, so they are atomic together.
    #[cold]
    pub fn apply(&self, word: *mut u8, op: Atomic) -> Result<u64> {
        self.region.atomic((word.addr() - self.base()) as u64, op)
    }

    /// Where this GPU finds `rank`'s heap, if it can map it.
    pub fn map(&self, rank: usize, heap: &RemoteRegion) -> Option<*mut u8> {
        let window = heap.window()?;
        let _inside = window.gate().enter()?;
        let (address, mapping) = (window.open_device(Some(&*self.device)))
            .inspect_err(|cause| tracing::info!("rank {rank}'s heap cannot be mapped: {cause}"))
            .ok()?;
        lock(&self.mappings).insert(rank, mapping);
        Some(address as *mut u8)
    }
}

fn locate(address: *const u8, len: usize) -> Result<Option<Arc<dyn DeviceMemory>>> {
    ferrywire_gpu::locate_unchecked(address as usize, len as u64)
        .map_err(|cause| Error::system(&format!("cannot tell whose memory {address:p} is"), cause))
}
