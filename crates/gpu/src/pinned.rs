//! Host memory that GPUs reach directly, and its pool.

use std::ffi::c_uint;
use std::sync::Mutex;

use crate::{Gpu, Result, Staging};
use ferrywire_sys::sync::lock;

/// Any GPU may use it, and kernels find it at the CPU's address. Both drivers use these values.
pub(super) const PINNED_PORTABLE_AND_MAPPED: c_uint = 1 | 2;

/// The addresses and lengths of idle buffers. Freeing pinned memory would wait for every running
/// kernel, such as a collective that is itself waiting for ferrywire.
#[derive(Default)]
pub struct PinnedPool(Mutex<Vec<(usize, usize)>>);

pub struct Pinned {
    pool: &'static PinnedPool,
    pub address: usize,
    pub len: usize,
}

impl Pinned {
    /// A buffer of at least `len` bytes, aligned to a page.
    pub fn take(gpu: Gpu, len: usize) -> Result<Self> {
        let (pool, len) = (&gpu.device.pinned, len.checked_next_power_of_two().unwrap_or(len));
        let mut idle = lock(&pool.0);
        let found = idle.iter().position(|&(_, known)| known == len);
        let mut address = found.map_or(0, |index| idle.swap_remove(index).0);
        drop(idle);
        if address == 0 {
            let _entered = gpu.enter()?;
            let allocate = gpu.driver.calls.allocate_pinned;
            // SAFETY: the call writes one address.
            let status = unsafe { allocate(&mut address, len, PINNED_PORTABLE_AND_MAPPED) };
            gpu.check(&format!("pinning {len} bytes to stage through"), status)?;
        }
        Ok(Self { pool, address, len })
    }

    /// A buffer that holds `len` bytes, or `most` if that is less. It comes in one of three sizes,
    /// so that copies of every length do not each leave one in the pool.
    pub fn take_up_to(gpu: Gpu, len: usize, most: usize) -> Result<Self> {
        let size = [64 << 10, 1 << 20].into_iter().find(|&size| len <= size);
        Self::take(gpu, size.unwrap_or(most))
    }
}

// SAFETY: pinned memory is never freed, and has one holder at a time.
unsafe impl Staging for Pinned {
    fn address(&self) -> *mut u8 {
        self.address as *mut u8
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        lock(&self.pool.0).push((self.address, self.len));
    }
}
