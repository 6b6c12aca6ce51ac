//! Memory for kernels. With no GPU all of it is plain host memory, for kernels that run on a CPU.

use ferrywire::{Error, Result};
use ferrywire_gpu::{Gpu, Registration, Staging};
use ferrywire_sys::Pages;

/// The GPU that this rank's kernels run on, if any.
#[derive(Clone, Copy)]
pub struct Memory(Option<Gpu>);

pub(crate) fn from_driver(cause: ferrywire_sys::Error) -> Error {
    Error::system("the GPU's driver failed", cause)
}

impl Memory {
    pub const HOST: Self = Self(None);

    /// That of the GPU which the calling thread has selected.
    pub fn of_current_gpu() -> Result<Self> {
        ferrywire_gpu::current().map(Self).map_err(from_driver)
    }

    pub fn gpu(&self) -> Option<Gpu> {
        self.0
    }

    /// Zeroed memory on the GPU, which the CPU may not touch.
    pub fn device(&self, len: usize) -> Result<Block> {
        let Some(gpu) = self.0 else { return self.pinned(len) };
        let buffer = gpu.allocate(len as u64).map_err(from_driver)?;
        buffer.write(0, &vec![0; len]).map_err(from_driver)?;
        Ok(Block { address: buffer.address() as usize, len, gpu: self.0, _owner: Box::new(buffer) })
    }

    /// Zeroed pages of host memory, which kernels and the CPU find at the same address.
    pub fn pinned(&self, len: usize) -> Result<Block> {
        let pages: Box<dyn Staging> = match self.0 {
            Some(gpu) => {
                let pages = gpu.allocate_pinned(len.max(1)).map_err(from_driver)?;
                // SAFETY: the pages have this length, and nobody else has them.
                unsafe { pages.address().write_bytes(0, len) };
                pages
            }
            None => Box::new(
                Pages::new(len.max(1)).map_err(|_| Error::out_of_memory(format!("{len} bytes")))?,
            ),
        };
        Ok(Block { address: pages.address() as usize, len, gpu: None, _owner: pages })
    }

    /// # Safety
    /// `address` holds a `T`, in memory from [`device`](Self::device) or other memory of the GPU.
    pub unsafe fn read<T: Copy>(&self, address: usize) -> Result<T> {
        let mut bytes = vec![0; size_of::<T>()];
        // SAFETY: as the caller vouches.
        unsafe {
            let Some(gpu) = self.0 else { return Ok((address as *const T).read()) };
            gpu.read(address, &mut bytes).map_err(from_driver)?;
            Ok(bytes.as_ptr().cast::<T>().read_unaligned())
        }
    }

    /// Lets kernels reach host memory.
    ///
    /// # Safety
    /// The range is whole pages, which stay mapped while the result lives.
    pub unsafe fn map_host(&self, address: usize, len: usize) -> Result<Mapped> {
        // SAFETY: as the caller vouches.
        unsafe { self.pin(address, len, false) }
    }

    /// As [`map_host`](Self::map_host), for a device's registers.
    ///
    /// # Safety
    /// As for `map_host`.
    pub unsafe fn map_io(&self, address: usize, len: usize) -> Result<Mapped> {
        // SAFETY: as the caller vouches.
        unsafe { self.pin(address, len, true) }
    }

    unsafe fn pin(&self, address: usize, len: usize, is_io: bool) -> Result<Mapped> {
        // SAFETY: as the caller vouches.
        let pinned = self.0.map(|gpu| unsafe { gpu.pin(address, len, is_io) });
        let pinned = pinned.transpose().map_err(from_driver)?;
        Ok(Mapped { address: pinned.as_ref().map_or(address, Registration::address), _pin: pinned })
    }
}

pub struct Block {
    address: usize,
    len: usize,
    /// `None` for host memory.
    gpu: Option<Gpu>,
    _owner: Box<dyn Send>,
}

// SAFETY: a shared block only hands out its address, and its owner is touched only to drop it.
unsafe impl Sync for Block {}

impl Block {
    /// Where kernels find it.
    pub fn address(&self) -> usize {
        self.address
    }

    /// Stores `values` from `offset` bytes on. No kernel may be using those bytes.
    pub fn write<T: Copy>(&self, offset: usize, values: &[T]) -> Result<()> {
        let len = size_of_val(values);
        assert!(offset + len <= self.len, "a write past the end of a block");
        let (from, to) = (values.as_ptr().cast::<u8>(), self.address + offset);
        match self.gpu {
            // SAFETY: the range lies in this block, which is that GPU's memory.
            Some(gpu) => unsafe { gpu.write(from, to, len) }.map_err(from_driver)?,
            // SAFETY: the range lies in this block.
            None => unsafe { (to as *mut u8).copy_from(from, len) },
        }
        Ok(())
    }
}

/// Host addresses that kernels reach while this lives.
pub struct Mapped {
    address: usize,
    _pin: Option<Registration>,
}

impl Mapped {
    /// Where kernels find them, which need not be where the CPU does.
    pub fn address(&self) -> usize {
        self.address
    }
}
