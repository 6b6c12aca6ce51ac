//! Regions of this process's memory.

use std::ffi::{CString, c_char, c_int, c_void};
use std::ptr;

use ferrywire::{Access, Engine, RawMemory, Region};

use crate::arguments::{make, optional_text, required};
use crate::engine::ferrywire_engine;
use crate::errors::{Outcome, contain, ferrywire_status, guard, invalid};
use crate::logging;

/// What peers may do to a region.
pub type ferrywire_access = c_int;

/// Peers neither find nor reach it: it is only the local side of transfers.
pub const FERRYWIRE_LOCAL: ferrywire_access = 0;
/// Peers only read it.
pub const FERRYWIRE_READ_ONLY: ferrywire_access = 1;
/// Peers read and write it.
pub const FERRYWIRE_READ_WRITE: ferrywire_access = 2;

/// Host or GPU memory that transfers start from or land in, and that peers find by name.
pub struct ferrywire_region {
    pub(crate) inner: Region,
    name: CString,
}

/// # Safety
/// The header's contract.
unsafe fn open(
    engine: Option<&ferrywire_engine>,
    name: *const c_char,
    access: ferrywire_access,
    result: *mut *mut ferrywire_region,
    create: impl FnOnce(&Engine, &str, Access) -> Outcome<Region>,
) -> ferrywire_status {
    let body = || {
        let access = match access {
            FERRYWIRE_LOCAL => Access::Local,
            FERRYWIRE_READ_ONLY => Access::ReadOnly,
            FERRYWIRE_READ_WRITE => Access::ReadWrite,
            _ => return Err(invalid(format!("{access} is no ferrywire_access"))),
        };
        // SAFETY: the caller's contract.
        let name = match unsafe { optional_text(name, "name") }? {
            Some(name) => name.to_owned(),
            None => ferrywire::secret_name()?,
        };
        let inner = create(&required(engine, "engine")?.inner, &name, access)?;
        Ok(ferrywire_region { inner, name: CString::new(name).unwrap_or_default() })
    };
    // SAFETY: the caller's contract.
    unsafe { make(result, body) }
}

/// Makes a region of the program's own host or GPU memory, which must stay valid until the region
/// is closed. A NULL name gives it one that peers cannot guess.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrywire_register(
    engine: Option<&ferrywire_engine>,
    name: *const c_char,
    address: *mut c_void,
    length: u64,
    access: ferrywire_access,
    result: *mut *mut ferrywire_region,
) -> ferrywire_status {
    // SAFETY: the header's contract.
    unsafe {
        open(engine, name, access, result, |engine, name, access| {
            Ok(engine.register_raw(name, RawMemory::new(address.cast(), length), access)?)
        })
    }
}

/// Makes a region of new, zeroed host memory. This kind is the fastest: peers on this host map it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrywire_allocate(
    engine: Option<&ferrywire_engine>,
    name: *const c_char,
    length: u64,
    access: ferrywire_access,
    result: *mut *mut ferrywire_region,
) -> ferrywire_status {
    let create = |engine: &Engine, name: &str, access| Ok(engine.allocate(name, length, access)?);
    // SAFETY: the header's contract.
    unsafe { open(engine, name, access, result, create) }
}

/// As ferrywire_allocate, on the GPU with this number.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrywire_allocate_on_gpu(
    engine: Option<&ferrywire_engine>,
    name: *const c_char,
    length: u64,
    access: ferrywire_access,
    gpu: c_int,
    result: *mut *mut ferrywire_region,
) -> ferrywire_status {
    let create = |engine: &Engine, name: &str, access| {
        let gpu = gpu.try_into().map_err(|_| invalid(format!("{gpu} is no GPU's number")))?;
        Ok(engine.allocate_on_gpu(name, length, access, gpu)?)
    };
    // SAFETY: the header's contract.
    unsafe { open(engine, name, access, result, create) }
}

/// Its first byte. Memory that the engine allocated lasts as long as the handle.
#[unsafe(no_mangle)]
pub extern "C" fn ferrywire_region_address(region: Option<&ferrywire_region>) -> *mut c_void {
    region.map_or(ptr::null_mut(), |region| region.inner.as_ptr().cast())
}

#[unsafe(no_mangle)]
pub extern "C" fn ferrywire_region_length(region: Option<&ferrywire_region>) -> u64 {
    region.map_or(0, |region| region.inner.len())
}

/// It lasts as long as the handle.
#[unsafe(no_mangle)]
pub extern "C" fn ferrywire_region_name(region: Option<&ferrywire_region>) -> *const c_char {
    region.map_or(ptr::null(), |region| region.name.as_ptr())
}

/// Withdraws the region: once this succeeds, nothing more lands in it. Transfers that use it end
/// with FERRYWIRE_CLOSED. After FERRYWIRE_CAUSE_MEMORY_BUSY, call it again.
#[unsafe(no_mangle)]
pub extern "C" fn ferrywire_region_close(region: Option<&ferrywire_region>) -> ferrywire_status {
    guard(|| Ok(required(region, "region")?.inner.close()?))
}

/// Closes the region if it is open, and frees the handle.
#[unsafe(no_mangle)]
pub extern "C" fn ferrywire_region_free(region: Option<Box<ferrywire_region>>) {
    contain(|| drop(region));
}

impl Drop for ferrywire_region {
    fn drop(&mut self) {
        // The program is about to free the memory, and has no other handle.
        logging::warn_of(self.inner.close());
    }
}
