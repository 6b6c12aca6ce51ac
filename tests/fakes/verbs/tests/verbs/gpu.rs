//! GPU memory as the model's NICs meet it.

use std::os::fd::AsFd;
use std::sync::Arc;

use ferrywire_transport::{
    DeviceMemory, DeviceRoute, Error, Memory, Move, Place, Result, Staging, Transport, Vendor,
};

use crate::harness::{Buffer, memory};
use crate::model::Lab;

/// A range that starts `offset` bytes into a pool, which is exported whole.
pub struct Gpu {
    pub offset: u64,
    pub exports: bool,
    pub pci_address: Option<String>,
    pub vendor: Vendor,
    /// The pool's address, if its first byte is spare.
    pub pool: Option<usize>,
}

impl DeviceMemory for Gpu {
    fn describe(&self) -> String {
        "a test GPU".into()
    }

    fn pci_address(&self) -> Option<String> {
        self.pci_address.clone()
    }

    fn vendor(&self) -> Vendor {
        self.vendor
    }

    fn scratch_byte(&self) -> Result<(usize, Arc<dyn DeviceMemory>)> {
        let pool = self.pool.ok_or_else(|| Error::failed("out of memory"))?;
        Ok((pool, Arc::new(Self { offset: 0, pci_address: None, ..*self })))
    }

    fn register(&self, attempt: &mut dyn FnMut(DeviceRoute<'_>) -> Result<()>) -> Result<()> {
        let any_file = std::io::stdin();
        attempt(match self.exports {
            true => DeviceRoute::DmaBuf { fd: any_file.as_fd(), offset: self.offset },
            false => DeviceRoute::PeerMemory,
        })
    }

    unsafe fn copy(&self, _: &[Move], _: Place, _: Place) -> Result<()> {
        Err(Error::failed("only a NIC touches it"))
    }

    fn staging(&self, _: usize) -> Result<Box<dyn Staging>> {
        Err(Error::failed("only a NIC touches it"))
    }
}

pub const LEN: usize = 40_000;
const OFFSET: usize = 12_345;

/// The pool, and where in it the region is.
pub fn on_gpu(lab: &Lab, side: &Arc<dyn Transport>, gpu: Gpu) -> Result<(Buffer, usize)> {
    let bytes = vec![0; 16 * 4096];
    let pool = bytes.as_ptr().align_offset(4096);
    lab.fabric().gpu = &raw const bytes[pool] as usize..bytes.as_ptr_range().end as usize;
    lab.fabric().is_gpu_amd = gpu.vendor == Vendor::Amd;
    let gpu = Gpu { pool: gpu.pool.map(|_| &raw const bytes[pool] as usize), ..gpu };
    let memory = Memory { device: Some(Arc::new(gpu)), ..memory(&bytes[pool + OFFSET], LEN) };
    Ok((Buffer { registration: side.register(&memory)?.unwrap(), bytes }, pool + OFFSET))
}

pub fn gpu(exports: bool) -> Gpu {
    Gpu { offset: OFFSET as u64, exports, pci_address: None, vendor: Vendor::Nvidia, pool: None }
}
