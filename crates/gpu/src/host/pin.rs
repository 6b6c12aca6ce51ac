//! One range of shared memory, pinned for one GPU.
//!
//! What is pinned is a second mapping of the same pages. A driver refuses to pin an address twice,
//! and refuses a copy that is only partly pinned, so pinning the first mapping would break the
//! application's own calls. The first can also be unmapped without waiting for the driver.

use std::ffi::c_uint;
use std::mem::ManuallyDrop;
use std::ops::Range;

use ferrywire_sys::mapping::Mapping;

use crate::device::Holder;
use crate::{Error, Gpu, Result};

// Both drivers give these the same values.
pub const REGISTER_PORTABLE_AND_MAPPED: c_uint = 1 | 2;
pub const REGISTER_READ_ONLY: c_uint = 8;

/// Dropping it can wait for running kernels.
pub struct Pin {
    holder: Holder,
    alias: ManuallyDrop<Mapping>,
}

impl Pin {
    /// Pins `part` of a mapping, in whole pages. Also gives the address at which kernels find it.
    pub fn new(gpu: Gpu, mapping: &Mapping, part: Range<usize>) -> Result<(Self, usize)> {
        let mut flags = REGISTER_PORTABLE_AND_MAPPED;
        if !mapping.is_writable() {
            if !gpu.driver.dialect.pins_read_only(gpu.device.handle) {
                return Err(Error::failed(format!("{} pins no read-only memory", gpu.describe())));
            }
            flags |= REGISTER_READ_ONLY;
        }
        let holder = Holder::new(gpu);
        let alias = mapping.alias(part)?;
        let address = alias.address().expose_provenance();
        let _entered = gpu.enter()?;
        // SAFETY: the range is mapped, and stays so until it has been unpinned.
        let status = unsafe { (gpu.driver.calls.pin)(address, alias.size(), flags) };
        gpu.check("pinning host memory", status)?;
        let pin = Self { holder, alias: ManuallyDrop::new(alias) };
        Ok((pin, gpu.address_of_pinned(address)?))
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        let Some(_entered) = self.holder.enter_to_release() else { return };
        let gpu = self.holder.gpu;
        // SAFETY: `new` pinned this address, and a copy keeps its pins until it has finished.
        let status = unsafe { (gpu.driver.calls.unpin)(self.alias.address().addr()) };
        match gpu.check("unpinning host memory", status) {
            // SAFETY: it is dropped nowhere else.
            Ok(()) => unsafe { ManuallyDrop::drop(&mut self.alias) },
            // It stays mapped, or the driver would mistake later memory at this address for it.
            Err(cause) => tracing::debug!("{cause}"),
        }
    }
}
