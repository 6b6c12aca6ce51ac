//! Loads a library, and undoes what it does to the process's signal handlers.

use std::ffi::CStr;
use std::mem::{self, MaybeUninit};
use std::ptr;

use libloading::os::unix::{Library as Handle, RTLD_LAZY, RTLD_LOCAL};

use crate::{Error, Result};

/// Parts of the file names of libfabric, UCX, and the plug-ins and PSM libraries that they load.
const INSTALLERS: [&str; 7] =
    ["libfabric", "-fi.so", "libpsm", "infinipath", "libucs", "libucp", "libuct"];

/// A library that is never unloaded: these leave threads and exit handlers behind.
pub struct Library {
    handle: &'static Handle,
    file: &'static str,
    remedy: &'static str,
}

impl Library {
    pub fn load(file: &'static str, remedy: &'static str) -> Result<Self> {
        // SAFETY: the initialisers of the libraries that this crate names are sound to run.
        let handle =
            keeping_signals(|| unsafe { Handle::open(Some(file), RTLD_LAZY | RTLD_LOCAL) });
        let handle = handle.map_err(|cause| {
            let cause =
                std::error::Error::source(&cause).map_or(cause.to_string(), ToString::to_string);
            Error::failed(format!("cannot load {file} ({cause}); {remedy}"))
        })?;
        Ok(Self { handle: Box::leak(Box::new(handle)), file, remedy })
    }

    pub fn is_loaded(file: &str) -> bool {
        // SAFETY: with `RTLD_NOLOAD` no initialiser runs.
        unsafe { Handle::open(Some(file), RTLD_LAZY | libc::RTLD_NOLOAD) }.is_ok()
    }

    /// # Safety
    /// `F` is the function's type.
    pub unsafe fn function<F: Copy>(&self, name: &str) -> Result<F> {
        // SAFETY: the caller vouches for the type, and the library stays loaded.
        let symbol = unsafe { self.handle.get::<F>(name) };
        symbol.map(|symbol| *symbol).map_err(|_| self.too_old(&format!("it lacks {name}")))
    }

    pub fn too_old(&self, sign: &str) -> Error {
        Error::failed(format!("{} is too old ({sign}); {}", self.file, self.remedy))
    }
}

/// Runs `call`, then puts back the signal handlers and the signal stack that a library replaced.
/// A handler that another thread of the program installs meanwhile is left in place.
pub fn keeping_signals<T>(call: impl FnOnce() -> T) -> T {
    let before: Vec<_> = (1..32).filter_map(|signal| Some((signal, action(signal)?))).collect();
    let mut stack = MaybeUninit::<libc::stack_t>::uninit();
    // SAFETY: only reads this thread's signal stack.
    let has_stack = unsafe { libc::sigaltstack(ptr::null(), stack.as_mut_ptr()) } == 0;

    let outcome = call();

    for (signal, old) in before {
        let handler = action(signal).map_or(old.sa_sigaction, |now| now.sa_sigaction);
        if handler != old.sa_sigaction && is_a_librarys(handler) {
            // SAFETY: the process had this very action a moment ago.
            unsafe { libc::sigaction(signal, &old, ptr::null_mut()) };
        }
    }
    if has_stack {
        // SAFETY: the thread had this very stack, or none, a moment ago.
        unsafe { libc::sigaltstack(stack.as_ptr(), ptr::null_mut()) };
    }
    outcome
}

fn action(signal: i32) -> Option<libc::sigaction> {
    // SAFETY: all zeroes is a valid action, and the call only reads the current one.
    unsafe {
        let mut action = mem::zeroed();
        (libc::sigaction(signal, ptr::null(), &mut action) == 0).then_some(action)
    }
}

fn is_a_librarys(handler: usize) -> bool {
    // SAFETY: `dladdr` takes any address, and on success names a loaded file or none.
    let path = unsafe {
        let mut found: libc::Dl_info = mem::zeroed();
        if libc::dladdr(handler as *const _, &mut found) == 0 || found.dli_fname.is_null() {
            return false;
        }
        CStr::from_ptr(found.dli_fname).to_string_lossy()
    };
    let file = path.rsplit('/').next().unwrap_or_default();
    INSTALLERS.iter().any(|part| file.contains(part))
}

/// A C string that may be null.
///
/// # Safety
/// `text` is null or a C string.
pub unsafe fn text(text: *const libc::c_char) -> String {
    if text.is_null() {
        return String::new();
    }
    // SAFETY: the caller vouches for it.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned()
}
