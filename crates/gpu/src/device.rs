//! One GPU: its identity, and making it the thread's current one.

use std::ffi::{CStr, c_char, c_int};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, OnceLock};

use super::copy::CopyState;
use super::driver::{Driver, Status, Stream, Vendor};
use super::pinned::PinnedPool;
use super::{Buffer, RouteKind};
use crate::{DeviceMemory, Error, Result, library};
use ferrywire_sys::fork;
use ferrywire_sys::sync::lock;

/// Both drivers give it the same value.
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
    /// Whether ferrywire has located or allocated memory of this process on it.
    pub holds_our_memory: AtomicBool,
    pub copies: CopyState,
    pub pinned: PinnedPool,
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
            holds_our_memory: AtomicBool::new(false),
            copies: CopyState::default(),
            pinned: PinnedPool::default(),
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

    /// The GPU that `memory` is on.
    pub fn of(memory: &dyn DeviceMemory) -> Result<Self> {
        let gpus = library::running_gpus(memory.vendor())?;
        gpus.into_iter().find(|gpu| gpu.id() == memory.gpu_id()).ok_or_else(|| {
            Error::failed(format!("no GPU driver of this process knows {}", memory.describe()))
        })
    }

    pub(super) fn id(&self) -> usize {
        std::ptr::from_ref(self.device).addr()
    }

    pub(super) fn note_our_memory(&self) {
        self.device.holds_our_memory.store(true, Ordering::Relaxed);
    }

    /// As in "CUDA GPU 0 (NVIDIA H100)".
    pub fn describe(&self) -> String {
        format!("{} GPU {} ({})", self.driver.vendor, self.device.ordinal, self.device.name)
    }

    pub fn vendor(&self) -> Vendor {
        self.driver.vendor
    }

    /// The number that its driver gives it in this process.
    pub fn ordinal(&self) -> usize {
        self.device.ordinal as usize
    }

    pub fn pci_address(&self) -> Option<String> {
        self.device.pci_address.clone()
    }

    pub fn supports_dmabuf(&self) -> bool {
        self.driver.dialect.supports_dmabuf(self.device.handle)
    }

    /// The route of the first registration that succeeded. An AMD GPU keeps to it.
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

    pub(super) fn failure(&self, doing: &str, status: Status) -> Error {
        let cause = self.driver.dialect.explain(status);
        Error::failed(format!("{}: {doing}: {cause}", self.describe()))
    }

    /// Makes this the thread's GPU until the guard is dropped.
    pub(super) fn enter(&self) -> Result<Entered> {
        let before = self.driver.dialect.enter(self.device);
        let before = before.map_err(|status| self.failure("selecting it", status))?;
        Ok(Entered::new(self.driver, before))
    }

    /// The start and length of the allocation that holds `address`. The GPU must be entered.
    pub(super) fn allocation_of(&self, address: usize) -> Result<(usize, usize)> {
        let (mut start, mut len) = (0, 0);
        // SAFETY: the call writes two words.
        let status = unsafe { (self.driver.calls.allocation_of)(&mut start, &mut len, address) };
        self.check("finding an allocation", status).map(|()| (start, len))
    }

    /// Where kernels find the pinned host memory at `address`. The GPU must be entered.
    pub(super) fn address_of_pinned(&self, address: usize) -> Result<usize> {
        let mut found = 0;
        // SAFETY: the call writes one address. Any address may be asked about.
        let status = unsafe { (self.driver.calls.address_of_pinned)(&mut found, address, 0) };
        self.check("finding pinned memory", status).map(|()| found)
    }

    /// As [`Self::enter`], for the GPU of a stream that the application created.
    pub(super) fn enter_stream(&self, stream: Stream) -> Result<Entered> {
        let before = self.driver.dialect.enter_stream(stream);
        let before = before.map_err(|status| self.failure("finding a stream's GPU", status))?;
        Ok(Entered::new(self.driver, before))
    }
}

/// A GPU, as something that must be given back to its driver holds it.
pub struct Holder {
    pub gpu: Gpu,
    epoch: u64,
}

impl Holder {
    pub fn new(gpu: Gpu) -> Self {
        fork::watch();
        Self { gpu, epoch: fork::epoch() }
    }

    /// `None` in a forked child, which may not call its parent's driver.
    pub fn enter_to_release(&self) -> Option<Entered> {
        (self.epoch == fork::epoch()).then(|| self.gpu.enter().ok())?
    }
}

pub struct Entered {
    driver: &'static Driver,
    before: c_int,
    capture_mode: c_int,
}

impl Entered {
    fn new(driver: &'static Driver, before: c_int) -> Self {
        // In the default mode a wait here would break a graph that any other thread is capturing.
        let mut capture_mode = CAPTURE_RELAXED;
        // SAFETY: the call swaps one integer.
        unsafe { (driver.calls.swap_capture_mode)(&mut capture_mode) };
        Self { driver, before, capture_mode }
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        // SAFETY: the call swaps one integer.
        unsafe { (self.driver.calls.swap_capture_mode)(&mut self.capture_mode) };
        self.driver.dialect.leave(self.before);
    }
}
