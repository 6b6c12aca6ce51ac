//! Finding the driver libraries.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use ferrywire_sys::library::{Library, generation};

use super::driver::Driver;
use super::{cuda, hip};
use crate::{Error, Gpu, Result, Vendor};

const REMEDY: &str = "update the GPU driver";

pub fn find_loaded(prefix: &str) -> Option<Library> {
    Library::find_loaded(prefix, REMEDY)
}

struct Kind {
    prefix: &'static str,
    names: &'static [&'static str],
    bind: fn(&Library) -> Result<Driver>,
    driver: OnceLock<Result<Driver>>,
}

static KINDS: [Kind; 2] = [
    Kind {
        prefix: "libcuda.so",
        names: &["libcuda.so.1"],
        bind: cuda::bind,
        driver: OnceLock::new(),
    },
    Kind {
        prefix: "libamdhip64",
        names: &[
            "libamdhip64.so",
            "libamdhip64.so.7",
            "libamdhip64.so.6",
            "/opt/rocm/lib/libamdhip64.so",
        ],
        bind: hip::bind,
        driver: OnceLock::new(),
    },
];

/// The drivers that this process has loaded. It searches only after a library has been added.
pub fn loaded() -> impl Iterator<Item = Result<&'static Driver>> {
    static SEARCHED_AT: AtomicU64 = AtomicU64::new(u64::MAX);
    let generation = generation();
    if SEARCHED_AT.load(Ordering::Acquire) != generation {
        for kind in KINDS.iter().filter(|kind| kind.driver.get().is_none()) {
            if let Some(library) = find_loaded(kind.prefix) {
                // Bound first, so that a fork cannot catch the cell in the middle of a slow call.
                let driver = (kind.bind)(&library);
                kind.driver.get_or_init(|| driver);
            }
        }
        SEARCHED_AT.store(generation, Ordering::Release);
    }
    KINDS.iter().filter_map(|kind| Some(kind.driver.get()?.as_ref().map_err(Error::clone)))
}

/// The GPUs of a vendor's driver, or none unless the process has initialised it.
pub fn running_gpus(vendor: Vendor) -> Result<Vec<Gpu>> {
    let driver = loaded().flatten().find(|driver| driver.vendor == vendor);
    driver.filter(|driver| driver.dialect.is_running()).map_or(Ok(Vec::new()), Driver::gpus)
}

/// Loads the installed drivers of which the process has no copy yet.
pub fn load() -> impl Iterator<Item = Result<&'static Driver>> {
    for kind in KINDS.iter().filter(|kind| find_loaded(kind.prefix).is_none()) {
        // SAFETY: a GPU driver is meant to be loaded at run time.
        kind.names.iter().find_map(|name| unsafe { Library::load(name, REMEDY) }.ok());
    }
    loaded()
}
