//! GPU memory that ferrywire allocates to share, which has no neighbour for a peer to see.

use std::os::fd::AsFd;

use crate::range::Reach;
use crate::virtual_memory::VirtualMemory;
use crate::{Buffer, Export, Gpu, Result, Vendor, copy, ipc};
use ferrywire_sys::Fd;

/// Whose kernels use an allocation.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum User {
    /// They may still be queued when it is freed.
    Application,
    Engine,
}

pub enum Allocation {
    Virtual { file: Fd, memory: VirtualMemory },
    Plain(Buffer),
}

impl Allocation {
    /// At least `len` bytes, all of them zero.
    pub fn new(gpu: Gpu, len: u64, user: User) -> Result<Self> {
        let len = whole_blocks(len);
        let mut allocation = match Self::virtual_memory(gpu, len) {
            Some(allocation) => allocation,
            None => Self::Plain(gpu.allocate(len as u64)?),
        };
        gpu.note_our_memory();
        // A peer can map the padding too.
        let (address, len) = allocation.extent();
        // SAFETY: the memory is new, and nobody else has it.
        unsafe { copy::zero(gpu, address, len) }?;
        if let Self::Virtual { memory, .. } = &mut allocation {
            memory.outlasts_kernels = user == User::Application;
        }
        Ok(allocation)
    }

    /// As `new`, for memory that other devices write while the application's kernels poll it.
    pub fn coherent(gpu: Gpu, len: u64) -> Result<Self> {
        let Some(buffer) = Buffer::uncached(gpu, whole_blocks(len) as u64)? else {
            return Self::new(gpu, len, User::Application);
        };
        // SAFETY: the memory is new, and nobody else has it.
        unsafe { copy::zero(gpu, buffer.address() as usize, buffer.len() as usize) }?;
        Ok(Self::Plain(buffer))
    }

    fn virtual_memory(gpu: Gpu, len: usize) -> Option<Self> {
        let support = gpu.driver.dialect.virtual_support(gpu.device)?;
        VirtualMemory::create(gpu, len, support)
            .and_then(|memory| Ok(Self::Virtual { file: memory.export()?, memory }))
            .inspect_err(|cause| tracing::debug!("{cause}; trying a plain allocation"))
            .ok()
    }

    /// Its address, and its length with the padding.
    pub fn extent(&self) -> (usize, usize) {
        match self {
            Self::Virtual { memory, .. } => (memory.address, memory.len),
            Self::Plain(buffer) => (buffer.address() as usize, buffer.len() as usize),
        }
    }

    pub fn reach(&self, gpu: Gpu) -> Result<Reach> {
        match self {
            // HSA exports only plain memory by its address, but this descriptor is a dma-buf.
            Self::Virtual { file, .. } if gpu.vendor() == Vendor::Amd => {
                Reach::by_dmabuf(file.as_fd(), 0, 0)
            }
            _ => Ok(Reach::Usual),
        }
    }

    pub fn export(&self, gpu: Gpu) -> Result<Export> {
        match self {
            Self::Virtual { file, memory } => ipc::export_file(gpu, file.as_fd(), memory.len),
            Self::Plain(buffer) => ipc::export_handle(gpu, buffer.address() as usize),
        }
    }
}

/// A length that overflows is left for the driver to refuse.
fn whole_blocks(len: u64) -> usize {
    let len = (len as usize).max(1);
    len.checked_next_multiple_of(ipc::BLOCK).unwrap_or(len)
}
