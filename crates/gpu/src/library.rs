//! Finding the driver libraries.

use std::ffi::{CStr, CString, c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use super::driver::Driver;
use super::{cuda, hip};
use crate::{Error, Result};

/// A library that stays loaded for the life of the process.
pub struct Library {
    handle: *mut c_void,
    path: CString,
}

impl Library {
    fn open(path: &CStr, flags: c_int) -> Option<Self> {
        // SAFETY: the path is a C string, and names a GPU driver, which is meant to be loaded so.
        let handle = unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | flags) };
        (!handle.is_null()).then(|| Self { handle, path: path.to_owned() })
    }

    /// The loaded library whose file name starts with `prefix`. PyTorch's wheels bring their own
    /// copies, under names and paths that the loader's search would miss.
    pub fn find_loaded(prefix: &str) -> Option<Self> {
        let mut found = None;
        each_loaded(&mut |info| {
            // SAFETY: the loader gives each object a name, if only an empty one.
            let path = unsafe { CStr::from_ptr(info.dlpi_name) };
            let file = path.to_bytes().rsplit(|&byte| byte == b'/').next().unwrap_or_default();
            found = file.starts_with(prefix.as_bytes()).then(|| path.to_owned());
            found.is_some()
        });
        Self::open(&found?, libc::RTLD_NOLOAD)
    }

    /// # Safety
    /// `F` is a pointer to a function with the symbol's signature.
    pub unsafe fn function<F: Copy>(&self, name: &CStr) -> Result<F> {
        // SAFETY: the handle is open and the name is a C string.
        let address = unsafe { libc::dlsym(self.handle, name.as_ptr()) };
        if address.is_null() {
            let (path, name) = (self.path.to_string_lossy(), name.to_string_lossy());
            return Err(Error::failed(format!(
                "the GPU driver {path} is too old: it lacks {name}"
            )));
        }
        // SAFETY: the caller's promise.
        Ok(unsafe { std::mem::transmute_copy(&address) })
    }
}

/// Calls `visit` for each loaded object until it returns true.
fn each_loaded(mut visit: &mut dyn FnMut(&libc::dl_phdr_info) -> bool) {
    unsafe extern "C" fn step(info: *mut libc::dl_phdr_info, _: usize, to: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid entry, and the pointer to `visit` given below.
        unsafe { (*to.cast::<&mut dyn FnMut(&libc::dl_phdr_info) -> bool>())(&*info).into() }
    }
    // SAFETY: `visit` outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(step), (&raw mut visit).cast()) };
}

struct Kind {
    prefix: &'static str,
    names: &'static [&'static CStr],
    bind: fn(&Library) -> Result<Driver>,
    driver: OnceLock<Result<Driver>>,
}

static KINDS: [Kind; 2] = [
    Kind {
        prefix: "libcuda.so",
        names: &[c"libcuda.so.1"],
        bind: cuda::bind,
        driver: OnceLock::new(),
    },
    Kind {
        prefix: "libamdhip64",
        names: &[
            c"libamdhip64.so",
            c"libamdhip64.so.7",
            c"libamdhip64.so.6",
            c"/opt/rocm/lib/libamdhip64.so",
        ],
        bind: hip::bind,
        driver: OnceLock::new(),
    },
];

/// The drivers that this process has loaded. It searches only after a library has been added.
pub fn loaded() -> impl Iterator<Item = Result<&'static Driver>> {
    static SEARCHED_AT: AtomicU64 = AtomicU64::new(u64::MAX);
    let mut additions = 0;
    each_loaded(&mut |info| {
        additions = info.dlpi_adds;
        true
    });
    if SEARCHED_AT.load(Ordering::Acquire) != additions {
        for kind in KINDS.iter().filter(|kind| kind.driver.get().is_none()) {
            if let Some(library) = Library::find_loaded(kind.prefix) {
                // Bound first, so that a fork cannot catch the cell in the middle of a slow call.
                let driver = (kind.bind)(&library);
                kind.driver.get_or_init(|| driver);
            }
        }
        SEARCHED_AT.store(additions, Ordering::Release);
    }
    KINDS.iter().filter_map(|kind| Some(kind.driver.get()?.as_ref().map_err(Error::clone)))
}

/// Loads the installed drivers of which the process has no copy yet.
pub fn load() -> impl Iterator<Item = Result<&'static Driver>> {
    for kind in KINDS.iter().filter(|kind| Library::find_loaded(kind.prefix).is_none()) {
        kind.names.iter().find_map(|name| Library::open(name, libc::RTLD_LOCAL));
    }
    loaded()
}
