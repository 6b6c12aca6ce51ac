//! A plain allocation of device memory.

use super::Gpu;
use super::copy::copy;
use super::device::Holder;
use crate::{Error, Move, Place, Result};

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
        let moves = [Move { from: bytes.as_ptr() as usize, to, len: bytes.len() }];
        // SAFETY: the source is a slice, and the destination lies in this buffer.
        unsafe { copy(self.holder.gpu, &moves, Place::Pageable, Place::Device) }
    }

    pub fn read(&self, offset: u64, into: &mut [u8]) -> Result<()> {
        let from = self.at(offset, into.len())?;
        let moves = [Move { from, to: into.as_mut_ptr() as usize, len: into.len() }];
        // SAFETY: the source lies in this buffer, and the destination is a mutable slice.
        unsafe { copy(self.holder.gpu, &moves, Place::Device, Place::Pageable) }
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
