//! GPU memory as the engine and the providers see it.

use std::os::fd::BorrowedFd;

use ferrywire_sys::{Move, Pages, Result};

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

/// A range of one GPU's memory.
pub trait DeviceMemory: Send + Sync {
    /// Names the GPU, for errors.
    fn describe(&self) -> String;

    /// The GPU's PCI address, as in `0000:1b:00.0`.
    fn pci_address(&self) -> Option<String>;

    /// Makes the copies, and returns once they are visible to every reader.
    ///
    /// # Safety
    /// Every source is readable and every destination writable.
    unsafe fn copy(&self, moves: &[Move]) -> Result<()>;

    fn staging(&self, len: usize) -> Result<Box<dyn Staging>>;

    /// Calls `attempt` with each route that this GPU may use until one succeeds, and keeps the
    /// GPU to that route for the life of the process. If none does, the error has every cause.
    fn register(&self, attempt: &mut dyn FnMut(DeviceRoute<'_>) -> Result<()>) -> Result<()>;

    /// An IPC handle for [`crate::import`] in another process on this host.
    fn export(&self) -> Result<Vec<u8>>;
}
