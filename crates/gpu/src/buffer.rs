//! A plain allocation of device memory.

use super::Gpu;
use super::device::Holder;
use super::driver::Status;
use crate::{Error, Result};

pub struct Buffer {
    holder: Holder,
    address: usize,
    len: u64,
}

impl Buffer {
    pub(super) fn new(gpu: Gpu, len: u64) -> Result<Self> {
        let _entered = gpu.enter()?;
        let mut address = 0;
        // SAFETY: the call writes one address. CUDA refuses a length of 0.
        let status = unsafe { (gpu.driver.calls.allocate)(&mut address, len.max(1) as usize) };
        Self::allocated(gpu, address, len, status)
    }

    /// `None` on a GPU that needs no such memory.
    pub(super) fn uncached(gpu: Gpu, len: u64) -> Result<Option<Self>> {
        let _entered = gpu.enter()?;
        let mut address = 0;
        let status = gpu.driver.dialect.allocate_uncached(&mut address, len as usize);
        status.map(|status| Self::allocated(gpu, address, len, status)).transpose()
    }

    fn allocated(gpu: Gpu, address: usize, len: u64, status: Status) -> Result<Self> {
        gpu.check(&format!("allocating {len} bytes"), status)?;
        gpu.note_our_memory();
        Ok(Self { holder: Holder::new(gpu), address, len })
    }

    /// A device address, which the CPU must not touch.
    pub fn address(&self) -> *mut u8 {
        self.address as *mut u8
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        let to = self.at(offset, bytes.len())?;
        // SAFETY: the destination lies in this buffer.
        unsafe { self.holder.gpu.write(bytes.as_ptr(), to, bytes.len()) }
    }

    pub fn read(&self, offset: u64, into: &mut [u8]) -> Result<()> {
        let from = self.at(offset, into.len())?;
        // SAFETY: the source lies in this buffer.
        unsafe { self.holder.gpu.read(from, into) }
    }

    fn at(&self, offset: u64, len: usize) -> Result<usize> {
        match offset.checked_add(len as u64) {
            Some(end) if end <= self.len => Ok(self.address + offset as usize),
            _ => Err(Error::failed(format!(
                "{len} bytes at offset {offset} do not fit a GPU buffer of {}",
                self.len
            ))),
        }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Some(_entered) = self.holder.enter_to_release() {
            // SAFETY: the address is this buffer's own allocation.
            unsafe { (self.holder.gpu.driver.calls.free)(self.address) };
        }
    }
}
