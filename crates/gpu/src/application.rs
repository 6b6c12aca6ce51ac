//! What the application's own kernels share with the host: memory that both use while a kernel
//! runs, and the variables of a module.

use std::ffi::{CStr, c_uint};
use std::sync::Arc;

use crate::allocation::Allocation;
use crate::device::Holder;
use crate::driver::{NOT_FOUND, Stream};
use crate::event::STREAM_PER_THREAD;
use crate::host::pin::REGISTER_PORTABLE_AND_MAPPED;
use crate::pinned::Pinned;
use crate::range::Range;
use crate::{DeviceMemory, Error, Gpu, Move, Place, Result, Staging, Vendor, copy};

/// CUDA must be told that a range is a device's registers. HIP finds that out itself.
pub(super) const REGISTER_IO_MEMORY: c_uint = 4;

impl Gpu {
    /// Zeroed memory in which a running kernel sees what other GPUs and NICs write, and its
    /// address. Otherwise it is like that of [`crate::allocate`].
    pub fn allocate_coherent(&self, len: u64) -> Result<(usize, Arc<dyn DeviceMemory>)> {
        Range::of_allocation(*self, Allocation::coherent(*self, len)?, len)
    }

    /// Host memory with whatever contents it had, which kernels find at the CPU's address.
    pub fn allocate_pinned(&self, len: usize) -> Result<Box<dyn Staging>> {
        Ok(Box::new(Pinned::take(*self, len)?))
    }

    /// Lets kernels reach host memory, or with `is_io` a device's registers.
    ///
    /// # Safety
    /// The range is whole pages, which stay mapped while the result lives.
    pub unsafe fn pin(&self, address: usize, len: usize, is_io: bool) -> Result<Registration> {
        let io = if is_io && self.vendor() == Vendor::Nvidia { REGISTER_IO_MEMORY } else { 0 };
        let _entered = self.enter()?;
        // SAFETY: the caller's promise.
        let status =
            unsafe { (self.driver.calls.pin)(address, len, REGISTER_PORTABLE_AND_MAPPED | io) };
        self.check(&format!("pinning {len} bytes"), status)?;
        let mut pinned = Registration { holder: Holder::new(*self), on_host: address, address: 0 };
        pinned.address = self.address_of_pinned(address)?;
        Ok(pinned)
    }

    /// Whether this GPU's atomics on the memory of the GPU at `pci_address` are atomic against that
    /// GPU's own. False for a GPU that this process does not see.
    pub fn has_atomics_with(&self, pci_address: &str) -> Result<bool> {
        let is_it = |gpu: &Gpu| gpu.pci_address().as_deref() == Some(pci_address);
        let Some(other) = self.driver.gpus()?.into_iter().find(is_it) else { return Ok(false) };
        if other == *self {
            return Ok(true);
        }
        let (mut yes, attribute) = (0, self.driver.dialect.native_atomics_attribute());
        let (own, other) = (self.device.handle, other.device.handle);
        // SAFETY: the call writes one integer.
        let status = unsafe { (self.driver.calls.link_attribute)(&mut yes, attribute, own, other) };
        self.check("asking about atomics between GPUs", status).map(|()| yes != 0)
    }

    /// # Safety
    /// `len` bytes are host memory at `from`, and this GPU's writable memory at `to`.
    pub unsafe fn write(&self, from: *const u8, to: usize, len: usize) -> Result<()> {
        let moves = [Move { from: from as usize, to, len }];
        // SAFETY: the caller's promise.
        unsafe { copy::copy(*self, &moves, Place::Pageable, Place::Device) }
    }

    /// # Safety
    /// `into.len()` bytes at `from` are this GPU's memory.
    pub unsafe fn read(&self, from: usize, into: &mut [u8]) -> Result<()> {
        let moves = [Move { from, to: into.as_mut_ptr() as usize, len: into.len() }];
        // SAFETY: the destination is a slice, and the caller vouches for the source.
        unsafe { copy::copy(*self, &moves, Place::Device, Place::Pageable) }
    }

    /// Queues a copy of `len` bytes into a variable of a loaded module, in a way that a graph can
    /// capture. The null stream means the calling thread's. False if there is no such variable.
    ///
    /// # Safety
    /// The handles are this GPU's, and `from` is its memory for as long as the copy may run.
    pub unsafe fn set_variable(
        &self,
        module: usize,
        name: &CStr,
        (from, len): (usize, usize),
        stream: Stream,
    ) -> Result<bool> {
        let _entered = self.enter()?;
        let (mut to, mut size) = (0, 0);
        // SAFETY: the call writes two words, and the caller vouches for the module.
        match unsafe {
            (self.driver.calls.find_variable)(&mut to, &mut size, module, name.as_ptr())
        } {
            NOT_FOUND => {
                self.driver.dialect.forget_error();
                return Ok(false);
            }
            status => self.check(&format!("finding {name:?} in a module"), status)?,
        }
        if size != len {
            return Err(Error::failed(format!(
                "the module's {name:?} has {size} bytes, not {len}"
            )));
        }
        let stream = if stream == 0 { STREAM_PER_THREAD } else { stream };
        // SAFETY: the variable has `len` bytes, and the caller vouches for the source.
        let status = unsafe { self.driver.dialect.start_copy(&Move { from, to, len }, stream) };
        self.check(&format!("setting {name:?}"), status).map(|()| true)
    }

    /// Waits for all the work that is queued on it.
    pub fn finish(&self) -> Result<()> {
        let _entered = self.enter()?;
        // SAFETY: it takes nothing.
        self.check("waiting for its work", unsafe { (self.driver.calls.finish_device)() })
    }
}

/// A range that is pinned where it lies. Dropping it can wait for running kernels.
pub struct Registration {
    holder: Holder,
    on_host: usize,
    address: usize,
}

impl Registration {
    /// Where kernels find it.
    pub fn address(&self) -> usize {
        self.address
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if let Some(_entered) = self.holder.enter_to_release() {
            // SAFETY: `Gpu::pin` pinned this address.
            unsafe { (self.holder.gpu.driver.calls.unpin)(self.on_host) };
        }
    }
}
