//! GPU memory that refuses every driver call but registration.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use ferrywire_gpu::{DeviceMemory, DeviceRoute, Event, Export, Place, Staging, Vendor};
use ferrywire_sys::{Error, Move, Result};

/// No transfer of the plugin's should need the driver. With this, one that does fails, where it
/// could otherwise wait for ever behind the kernel that waits for it.
pub struct NicOnly(pub Arc<dyn DeviceMemory>);

impl NicOnly {
    fn refuse<T>(&self) -> Result<T> {
        Err(Error::failed(format!(
            "only a NIC may move NCCL's buffers on {}, and none has both ends of this message \
             registered; NCCL_NET_GDR_LEVEL=LOC keeps the buffers on the host",
            self.describe()
        )))
    }
}

// A new method has to be either passed on or refused.
#[deny(clippy::missing_trait_methods)]
impl DeviceMemory for NicOnly {
    fn describe(&self) -> String {
        self.0.describe()
    }

    fn pci_address(&self) -> Option<String> {
        self.0.pci_address()
    }

    fn vendor(&self) -> Vendor {
        self.0.vendor()
    }

    fn ordinal(&self) -> usize {
        self.0.ordinal()
    }

    fn gpu_id(&self) -> usize {
        self.0.gpu_id()
    }

    fn register(&self, attempt: &mut dyn FnMut(DeviceRoute<'_>) -> Result<()>) -> Result<()> {
        self.0.register(attempt)
    }

    fn scratch_byte(&self) -> Result<(usize, Arc<dyn DeviceMemory>)> {
        self.0.scratch_byte()
    }

    fn pcie_dmabuf(&self) -> Result<(OwnedFd, u64)> {
        self.0.pcie_dmabuf()
    }

    unsafe fn copy(&self, _: &[Move], _: Place, _: Place) -> Result<()> {
        self.refuse()
    }

    fn staging(&self, _: usize) -> Result<Box<dyn Staging>> {
        self.refuse()
    }

    fn allocate_beside(&self, _: u64) -> Result<(usize, Arc<dyn DeviceMemory>)> {
        self.refuse()
    }

    fn export(&self) -> Result<Option<Export>> {
        Ok(None)
    }

    fn record(&self, _: usize) -> Result<Option<Box<dyn Event>>> {
        Ok(None)
    }

    fn check_mapping(&self) -> Result<()> {
        Ok(())
    }
}
