//! Starting an engine, and closing it.

use std::ffi::{CString, c_char};
use std::ptr;
use std::sync::Arc;

use ferrywire::{Engine, Settings};

use crate::arguments::{array, limit, make, required, text};
use crate::errors::{c_string, contain, ferrywire_status, guard};
use crate::logging;

/// A timeout with no limit.
pub const FERRYWIRE_FOREVER: f64 = -1.0;

/// One process's end of any number of connections.
pub struct ferrywire_engine {
    pub(crate) inner: Arc<Engine>,
    address: CString,
}

/// A setting, such as {"listen", "0.0.0.0:7000"}, with the value that its variable would have.
#[repr(C)]
pub struct ferrywire_setting {
    pub name: *const c_char,
    pub value: *const c_char,
}

/// The library's version, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn ferrywire_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Starts an engine. Other settings come from their FERRYWIRE_* variables, or have their defaults.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrywire_engine_new(
    settings: *const ferrywire_setting,
    count: usize,
    result: *mut *mut ferrywire_engine,
) -> ferrywire_status {
    // SAFETY: the header's contract.
    unsafe {
        make(result, || {
            let mut all = Settings::new();
            for setting in array(settings, count, "settings")? {
                all = all.set(text(setting.name, "name")?, text(setting.value, "value")?);
            }
            logging::follow_variable()?;
            let engine = Engine::new(all)?;
            Ok(ferrywire_engine { address: c_string(engine.address()), inner: Arc::new(engine) })
        })
    }
}

/// What peers connect to. It lasts as long as the handle.
#[unsafe(no_mangle)]
pub extern "C" fn ferrywire_engine_address(engine: Option<&ferrywire_engine>) -> *const c_char {
    engine.map_or(ptr::null(), |engine| engine.address.as_ptr())
}

/// Waits until every transfer that this engine has started has ended.
#[unsafe(no_mangle)]
pub extern "C" fn ferrywire_engine_drain(
    engine: Option<&ferrywire_engine>,
    timeout: f64,
) -> ferrywire_status {
    guard(|| Ok(required(engine, "engine")?.inner.drain(limit(timeout)?)?))
}

/// Closes every peer, region and lease. Transfers and waiting calls end with FERRYWIRE_CLOSED.
#[unsafe(no_mangle)]
pub extern "C" fn ferrywire_engine_close(engine: Option<&ferrywire_engine>) -> ferrywire_status {
    guard(|| Ok(required(engine, "engine")?.inner.close()?))
}

/// Closes the engine if it is open, and frees the handle.
#[unsafe(no_mangle)]
pub extern "C" fn ferrywire_engine_free(engine: Option<Box<ferrywire_engine>>) {
    contain(|| drop(engine));
}

impl Drop for ferrywire_engine {
    fn drop(&mut self) {
        // A queue may hold the engine too.
        logging::warn_of(self.inner.close());
    }
}
