//! One GPU: its identity, its copies and its staging buffers.

use std::ffi::{CStr, c_char, c_int, c_uint};
use std::sync::{Mutex, OnceLock};

use super::driver::{Driver, Status, Stream, Vendor};
use super::{Buffer, RouteKind};
use crate::{Error, Move, Result, Staging};
use ferrywire_sys::sync::lock;

/// Both drivers give these the same values.
pub(super) const STREAM_NON_BLOCKING: c_uint = 1;
pub(super) const PINNED_PORTABLE: c_uint = 1;
pub(super) const CAPTURE_RELAXED: c_int = 2;

/// What the process keeps about a GPU, for its whole life.
pub struct Device {
    pub ordinal: c_int,
    pub handle: c_int,
    name: String,
    pci_address: Option<String>,
    /// CUDA's primary context.
    pub context: OnceLock<usize>,
    pub route: Mutex<Option<RouteKind>>,
    idle_streams: Mutex<Vec<Stream>>,
    /// Addresses and lengths. Freeing pinned memory would wait for every running kernel, such as
    /// a collective that is itself waiting for ferrywire.
    idle_staging: Mutex<Vec<(usize, usize)>>,
}

impl Device {
    pub fn query(driver: &Driver, ordinal: c_int) -> Result<Self> {
        let mut handle = 0;
        // SAFETY: the call writes one integer.
        driver.check("finding a GPU", unsafe { (driver.calls.device)(&mut handle, ordinal) })?;
        let text = |call: unsafe extern "C" fn(*mut c_char, c_int, c_int) -> Status| {
            let mut bytes = [0u8; 256];
            // SAFETY: the call writes at most as many bytes as it is told.
            let status = unsafe { call(bytes.as_mut_ptr().cast(), 255, handle) };
            let text = CStr::from_bytes_until_nul(&bytes).ok().filter(|_| status == 0)?;
            Some(text.to_string_lossy().into_owned())
        };
        Ok(Self {
            ordinal,
            handle,
            name: text(driver.calls.name).unwrap_or_else(|| "unnamed".into()),
            pci_address: text(driver.calls.pci_address).map(|text| text.to_ascii_lowercase()),
            context: OnceLock::new(),
            route: Mutex::default(),
            idle_streams: Mutex::default(),
            idle_staging: Mutex::default(),
        })
    }
}

#[derive(Clone, Copy)]
pub struct Gpu {
    pub(super) driver: &'static Driver,
    pub(super) device: &'static Device,
}

impl PartialEq for Gpu {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.device, other.device)
    }
}

impl Gpu {
    pub(super) fn new(driver: &'static Driver, device: &'static Device) -> Self {
        Self { driver, device }
    }

    /// As in "CUDA GPU 0 (NVIDIA H100)".
    pub fn describe(&self) -> String {
        format!("{} GPU {} ({})", self.driver.vendor, self.device.ordinal, self.device.name)
    }

    pub fn vendor(&self) -> Vendor {
        self.driver.vendor
    }

    pub fn pci_address(&self) -> Option<String> {
        self.device.pci_address.clone()
    }

    pub fn supports_dmabuf(&self) -> bool {
        self.driver.dialect.supports_dmabuf(self.device.handle)
    }

    /// The route that this GPU keeps to, once a registration has succeeded.
    pub fn route(&self) -> Option<RouteKind> {
        *lock(&self.device.route)
    }

    /// Device memory, with whatever contents it had.
    pub fn allocate(&self, len: u64) -> Result<Buffer> {
        Buffer::new(*self, len)
    }

    pub(super) fn check(&self, doing: &str, status: Status) -> Result<()> {
        if status == 0 { Ok(()) } else { Err(self.failure(doing, status)) }
    }

    fn failure(&self, doing: &str, status: Status) -> Error {
        let cause = self.driver.dialect.explain(status);
        Error::failed(format!("{}: {doing}: {cause}", self.describe()))
    }

    /// Makes this the thread's GPU until the guard is dropped.
    pub(super) fn enter(&self) -> Result<Entered> {
        let before = self.driver.dialect.enter(self.device);
        let before = before.map_err(|status| self.failure("selecting it", status))?;
        // In the default mode a wait here would break a graph that any other thread is capturing.
        let mut capture_mode = CAPTURE_RELAXED;
        // SAFETY: the call swaps one integer.
        unsafe { (self.driver.calls.swap_capture_mode)(&mut capture_mode) };
        Ok(Entered { driver: self.driver, before, capture_mode })
    }

    /// The start and length of the allocation that holds `address`. The GPU must be entered.
    pub(super) fn allocation_of(&self, address: usize) -> Result<(usize, usize)> {
        let (mut start, mut len) = (0, 0);
        // SAFETY: the call writes two words.
        let status = unsafe { (self.driver.calls.allocation_of)(&mut start, &mut len, address) };
        self.check("finding an allocation", status).map(|()| (start, len))
    }

    /// Copies on a stream that waits for no other, so neither kernels nor other copies delay it.
    ///
    /// # Safety
    /// Every source is readable and every destination writable.
    pub(super) unsafe fn copy(&self, moves: &[Move]) -> Result<()> {
        let _entered = self.enter()?;
        let mut stream = lock(&self.device.idle_streams).pop().unwrap_or(0);
        if stream == 0 {
            // SAFETY: the call writes one handle.
            let status =
                unsafe { (self.driver.calls.create_stream)(&mut stream, STREAM_NON_BLOCKING) };
            self.check("creating a stream", status)?;
        }
        let started = moves.iter().filter(|copy| copy.len > 0).try_for_each(|copy| {
            // SAFETY: the caller's promise; the stream is finished below whatever happens.
            self.check("copying", unsafe { self.driver.dialect.start_copy(copy, stream) })
        });
        // SAFETY: the stream is this call's alone.
        let status = unsafe { (self.driver.calls.finish_stream)(stream) };
        lock(&self.device.idle_streams).push(stream);
        started.and(self.check("finishing a copy", status))
    }

    pub(super) fn staging(&self, len: usize) -> Result<Box<dyn Staging>> {
        let len = len.checked_next_power_of_two().unwrap_or(len);
        let mut idle = lock(&self.device.idle_staging);
        let found = idle.iter().position(|&(_, known)| known == len);
        let mut address = found.map_or(0, |index| idle.swap_remove(index).0);
        drop(idle);
        if address == 0 {
            let _entered = self.enter()?;
            // SAFETY: the call writes one address.
            let status =
                unsafe { (self.driver.calls.allocate_pinned)(&mut address, len, PINNED_PORTABLE) };
            self.check(&format!("pinning {len} bytes to stage through"), status)?;
        }
        Ok(Box::new(Pinned { device: self.device, address, len }))
    }
}

pub struct Entered {
    driver: &'static Driver,
    before: c_int,
    capture_mode: c_int,
}

impl Drop for Entered {
    fn drop(&mut self) {
        // SAFETY: the call swaps one integer.
        unsafe { (self.driver.calls.swap_capture_mode)(&mut self.capture_mode) };
        self.driver.dialect.leave(self.before);
    }
}

struct Pinned {
    device: &'static Device,
    address: usize,
    len: usize,
}

// SAFETY: pinned memory is never freed, and has one holder at a time.
unsafe impl Staging for Pinned {
    fn address(&self) -> *mut u8 {
        self.address as *mut u8
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        lock(&self.device.idle_staging).push((self.address, self.len));
    }
}
