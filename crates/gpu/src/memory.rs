//! GPU memory as the engine and the providers see it.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

use ferrywire_sys::{Error, Move, Pages, Result};

use crate::Vendor;

/// How a NIC is to reach GPU memory.
#[derive(Clone, Copy, Debug)]
pub enum DeviceRoute<'a> {
    /// `ibv_reg_dmabuf_mr`; the memory's first byte is `offset` bytes into the buffer.
    DmaBuf { fd: BorrowedFd<'a>, offset: u64 },
    /// Plain registration of the address, served by a peer-memory module.
    PeerMemory,
}

/// Host memory through which a region reaches a stream. It is pinned if the region is on a GPU.
///
/// # Safety
/// `address` is valid for as many bytes as were asked for, until the value is dropped.
pub unsafe trait Staging: Send {
    fn address(&self) -> *mut u8;
}

// SAFETY: the pages are mapped until they are dropped.
unsafe impl Staging for Pages {
    fn address(&self) -> *mut u8 {
        self.span().address
    }
}

/// The kind of memory on one side of a copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    Device,
    /// Host memory from [`DeviceMemory::staging`], or at an address from [`crate::Reachable`].
    Pinned,
    /// Any other host memory.
    Pageable,
}

/// What another process on this host needs for [`crate::import`].
pub struct Export {
    pub ticket: Vec<u8>,
    pub file: Option<OwnedFd>,
}

/// A point in a stream's work.
pub trait Event: Send {
    /// Sleeps until the stream has passed it.
    fn wait(&self) -> Result<()>;
}

/// A range of one GPU's memory. The methods' defaults describe memory that only a NIC touches.
pub trait DeviceMemory: Send + Sync {
    /// Names the GPU, for errors.
    fn describe(&self) -> String;

    /// The GPU's PCI address, as in `0000:1b:00.0`.
    fn pci_address(&self) -> Option<String>;

    fn vendor(&self) -> Vendor {
        Vendor::Nvidia
    }

    /// The GPU's number in its vendor's driver, in this process.
    fn ordinal(&self) -> usize {
        0
    }

    /// Equal for the ranges of one GPU in this process, and for no others.
    fn gpu_id(&self) -> usize {
        0
    }

    /// Makes the copies on this range's GPU, in no set order, and returns once they are visible to
    /// every reader. They may lie in any memory that this GPU reaches.
    ///
    /// # Safety
    /// Every source is readable memory of the kind `from`, and every destination writable memory
    /// of the kind `to`.
    unsafe fn copy(&self, moves: &[Move], from: Place, to: Place) -> Result<()>;

    fn staging(&self, len: usize) -> Result<Box<dyn Staging>>;

    /// Calls `attempt` with each route that this GPU may use until one succeeds. If none does, the
    /// error has every cause. An AMD GPU keeps to its first route for the life of the process.
    fn register(&self, attempt: &mut dyn FnMut(DeviceRoute<'_>) -> Result<()>) -> Result<()>;

    /// A byte on this range's GPU, and its address, that NICs may write and that nothing reads. It
    /// registers by this range's route, and lasts as long as the process.
    fn scratch_byte(&self) -> Result<(usize, Arc<dyn DeviceMemory>)> {
        Err(Error::failed(format!("{} has no scratch memory", self.describe())))
    }

    /// A dma-buf that is mapped through the GPU's PCIe window, even where a faster link joins the
    /// GPU to the CPU, and the offset of the range's first byte in it.
    fn pcie_dmabuf(&self) -> Result<(OwnedFd, u64)> {
        Err(Error::failed(format!(
            "{} has no dma-buf that is mapped through PCIe",
            self.describe()
        )))
    }

    /// `None` if a peer could map a byte outside this range with it.
    fn export(&self) -> Result<Option<Export>> {
        Ok(None)
    }

    /// As [`crate::allocate`], on this range's GPU.
    fn allocate_beside(&self, _len: u64) -> Result<(usize, Arc<dyn DeviceMemory>)> {
        Err(Error::failed(format!("{} cannot allocate memory", self.describe())))
    }

    /// An event behind the work now queued on `stream`, a raw handle of any GPU of this vendor.
    /// The default streams 0, 1 and 2 are those of this range's GPU, and 2 is the calling thread's.
    /// `None` if there is no such work. It does not wait.
    fn record(&self, _stream: usize) -> Result<Option<Box<dyn Event>>> {
        Ok(None)
    }

    /// Fails if the memory behind the range's addresses has been unmapped or replaced. Call it
    /// before `copy`, as a kernel that touches unmapped memory ends all of the process's GPU work.
    fn check_mapping(&self) -> Result<()> {
        Ok(())
    }
}
