//! GPU memory for the tests of the driver layer.

use std::sync::Arc;

use ferrywire_gpu::{self as gpu, DeviceMemory, Place};
use ferrywire_test_gpu::Driver;
use ferrywire_transport::Move;

pub const MIB: usize = 1 << 20;

/// A range, which is read and written by one plain copy call and so never by the kernel.
pub struct Memory {
    pub address: usize,
    pub len: usize,
    pub device: Arc<dyn DeviceMemory>,
}

impl Memory {
    pub fn allocate(ordinal: usize, len: usize) -> Self {
        let (address, device) = gpu::allocate(ordinal, len as u64).unwrap();
        Self { address, len, device }
    }

    /// A plain allocation, as an application makes. It is never freed.
    pub fn plain(ordinal: usize, len: usize) -> Self {
        let buffer =
            Box::leak(Box::new(gpu::list().unwrap()[ordinal].allocate(len as u64).unwrap()));
        Self::locate(buffer.address() as usize, len)
    }

    pub fn locate(address: usize, len: usize) -> Self {
        Self { address, len, device: gpu::locate(address, len as u64).unwrap().unwrap() }
    }

    pub fn write(&self, bytes: &[u8]) {
        assert!(bytes.len() <= self.len);
        let moves = [Move { from: bytes.as_ptr() as usize, to: self.address, len: bytes.len() }];
        // SAFETY: the bytes fit.
        unsafe { self.device.copy(&moves, Place::Pageable, Place::Device) }.unwrap();
    }

    pub fn read(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.len];
        let moves = [Move { from: self.address, to: bytes.as_mut_ptr() as usize, len: self.len }];
        // SAFETY: both sides have that length.
        unsafe { self.device.copy(&moves, Place::Device, Place::Pageable) }.unwrap();
        bytes
    }
}

/// `count` blocks of `len` bytes in reverse order, so that none merge.
pub fn reversed(from: usize, to: usize, count: usize, len: usize) -> Vec<Move> {
    let block = |index| Move { from: from + index * len, to: to + (count - 1 - index) * len, len };
    (0..count).map(block).collect()
}

/// What [`reversed`] makes of `bytes`.
pub fn in_reverse(bytes: &[u8], len: usize) -> Vec<u8> {
    bytes.chunks(len).rev().collect::<Vec<_>>().concat()
}

/// A failure that HIP remembers would surface in the application's next check.
pub fn assert_no_error_is_left(driver: Driver) {
    if driver == Driver::Hip {
        // SAFETY: that is its signature.
        let last_error = unsafe { driver.function::<extern "C" fn() -> i32>(c"hipGetLastError") };
        assert_eq!(last_error(), 0, "the application would find ferrywire's error");
    }
}
