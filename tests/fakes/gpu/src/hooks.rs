//! What a test does in the application's place: streams, virtual memory and a busy GPU.

use std::ffi::{CStr, c_char, c_int};

use crate::Driver;

/// Calls one of the `test_gpu_` functions.
macro_rules! call {
    ($driver:expr, $name:literal, fn($($type:ty),*) $(-> $result:ty)?, $($argument:expr),*) => {{
        // SAFETY: each use gives the signature that `model.h` has.
        let call = unsafe { $driver.function::<extern "C" fn($($type),*) $(-> $result)?>($name) };
        call($($argument),*)
    }};
}

impl Driver {
    /// Pins host memory with the flags of `cuMemHostRegister`, and gives the driver's status.
    pub fn pin(self, address: usize, len: usize, flags: u32) -> c_int {
        call!(self, c"test_gpu_pin", fn(usize, usize, u32) -> c_int, address, len, flags)
    }

    /// A module whose one variable is the `len` bytes of device memory at `address`.
    pub fn module_with(self, name: &CStr, address: usize, len: usize) -> usize {
        let name = name.as_ptr();
        call!(
            self,
            c"test_gpu_module_with",
            fn(*const c_char, usize, usize) -> usize,
            name,
            address,
            len
        )
    }

    pub fn unpin(self, address: usize) {
        assert_eq!(call!(self, c"test_gpu_unpin", fn(usize) -> c_int, address), 0);
    }
}

/// Blocks the copies to and from one allocation until it is dropped, as a busy GPU would.
pub struct Hold {
    driver: Driver,
    address: usize,
}

impl Hold {
    /// `address` is the start of an allocation.
    pub fn new(driver: Driver, address: *mut u8) -> Self {
        let hold = Self { driver, address: address as usize };
        hold.set(true);
        hold
    }

    /// Whether a copy has had to wait.
    pub fn has_blocked(&self) -> bool {
        call!(self.driver, c"test_gpu_has_blocked", fn(usize) -> bool, self.address)
    }

    fn set(&self, is_held: bool) {
        call!(self.driver, c"test_gpu_hold", fn(usize, bool), self.address, is_held);
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.set(false);
    }
}

/// A kernel that spins until this is dropped. Every copy, launch, module load and wait blocks.
pub struct Spin(Driver);

impl Spin {
    pub fn new(driver: Driver) -> Self {
        call!(driver, c"test_gpu_spin", fn(bool), true);
        Self(driver)
    }
}

impl Drop for Spin {
    fn drop(&mut self) {
        call!(self.0, c"test_gpu_spin", fn(bool), false);
    }
}

#[derive(Clone, Copy)]
pub struct Stream {
    driver: Driver,
    gpu: c_int,
    pub handle: usize,
}

impl Stream {
    pub fn new(driver: Driver, gpu: usize) -> Self {
        let handle = call!(driver, c"test_gpu_create_stream", fn(c_int) -> usize, gpu as c_int);
        Self::from_handle(driver, gpu, handle)
    }

    /// For a GPU's default streams, 0, 1 and 2.
    pub fn from_handle(driver: Driver, gpu: usize, handle: usize) -> Self {
        Self { driver, gpu: gpu as c_int, handle }
    }

    /// Queues a write to device memory, which holds the stream up until the result is dropped.
    pub fn queue_write(self, to: usize, bytes: &[u8]) -> HeldWrite {
        let handle = call!(
            self.driver,
            c"test_gpu_queue_write",
            fn(c_int, usize, usize, *const u8, usize) -> usize,
            self.gpu,
            self.handle,
            to,
            bytes.as_ptr(),
            bytes.len()
        );
        HeldWrite { driver: self.driver, handle }
    }

    /// Captures a graph during `body`, and returns whether the capture has survived it.
    pub fn capture(self, body: impl FnOnce()) -> bool {
        let set =
            |on| call!(self.driver, c"test_gpu_capture", fn(usize, bool) -> bool, self.handle, on);
        set(true);
        body();
        set(false)
    }
}

/// Any thread may drop it. The write then lands, unless an earlier one still holds the stream up.
pub struct HeldWrite {
    driver: Driver,
    handle: usize,
}

impl Drop for HeldWrite {
    fn drop(&mut self) {
        call!(self.driver, c"test_gpu_release_write", fn(usize), self.handle);
    }
}

/// Adjacent mappings, as PyTorch's expandable segments are. They are never freed.
pub struct VirtualMemory {
    driver: Driver,
    gpu: c_int,
    pub address: usize,
    mapping_len: usize,
}

impl VirtualMemory {
    /// `mapping_len` is a multiple of 2 MiB.
    pub fn new(driver: Driver, gpu: usize, mapping_len: usize, mappings: usize) -> Self {
        let gpu = gpu as c_int;
        let address = call!(
            driver,
            c"test_gpu_allocate_virtual",
            fn(c_int, usize, usize) -> usize,
            gpu,
            mapping_len,
            mappings
        );
        Self { driver, gpu, address, mapping_len }
    }

    /// As vLLM does when it goes to sleep.
    pub fn unmap(&self, mapping: usize) {
        let at = self.address + mapping * self.mapping_len;
        call!(self.driver, c"test_gpu_unmap", fn(usize, usize), at, self.mapping_len);
    }

    /// Puts new memory behind the same addresses, as vLLM does when it wakes.
    pub fn remap(&self, mapping: usize) {
        let (at, len) = (self.address + mapping * self.mapping_len, self.mapping_len);
        call!(self.driver, c"test_gpu_remap", fn(c_int, usize, usize), self.gpu, at, len);
    }
}
