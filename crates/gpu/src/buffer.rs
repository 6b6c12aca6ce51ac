//! Device memory that ferrywire allocates itself, to check a GPU with.

use super::Gpu;
use crate::{Error, Move, Result};
use ferrywire_sys::fork;

pub struct Buffer {
    gpu: Gpu,
    address: usize,
    len: u64,
    epoch: u64,
}

impl Buffer {
    pub(super) fn new(gpu: Gpu, len: u64) -> Result<Self> {
        fork::watch();
        let _entered = gpu.enter()?;
        let mut address = 0;
        // SAFETY: the call writes one address. CUDA refuses a length of 0.
        let status = unsafe { (gpu.driver.calls.allocate)(&mut address, len.max(1) as usize) };
        gpu.check(&format!("allocating {len} bytes"), status)?;
        Ok(Self { gpu, address, len, epoch: fork::epoch() })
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
        // SAFETY: the source is a slice, and the destination lies in this buffer.
        unsafe { self.gpu.copy(&[Move { from: bytes.as_ptr() as usize, to, len: bytes.len() }]) }
    }

    pub fn read(&self, offset: u64, into: &mut [u8]) -> Result<()> {
        let from = self.at(offset, into.len())?;
        // SAFETY: the source lies in this buffer, and the destination is a mutable slice.
        unsafe { self.gpu.copy(&[Move { from, to: into.as_mut_ptr() as usize, len: into.len() }]) }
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
        // A forked child may not call its parent's driver.
        if self.epoch == fork::epoch()
            && let Ok(_entered) = self.gpu.enter()
        {
            // SAFETY: the address is this buffer's own allocation.
            unsafe { (self.gpu.driver.calls.free)(self.address) };
        }
    }
}
