//! Shared libraries that are loaded at run time, so that one build runs with or without them.

use std::ffi::{CStr, CString, OsStr, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;

use crate::{Error, Result};

/// A library that is never unloaded, as drivers leave threads and exit handlers behind.
pub struct Library {
    handle: *mut c_void,
    file: String,
    /// What the user can do if the library is missing or too old.
    remedy: &'static str,
}

impl Library {
    /// # Safety
    /// The library's initialisers are sound to run.
    pub unsafe fn load(file: impl AsRef<OsStr>, remedy: &'static str) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { Self::open(file.as_ref(), libc::RTLD_LAZY | libc::RTLD_LOCAL, remedy) }
    }

    /// For a library whose plug-ins look its symbols up globally.
    ///
    /// # Safety
    /// As for [`Self::load`].
    pub unsafe fn load_global(file: impl AsRef<OsStr>, remedy: &'static str) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { Self::open(file.as_ref(), libc::RTLD_NOW | libc::RTLD_GLOBAL, remedy) }
    }

    /// The loaded library whose file name starts with `prefix`. This loads nothing. It also finds
    /// the copies in Python wheels, under names and paths that the loader's search would miss.
    pub fn find_loaded(prefix: &str, remedy: &'static str) -> Option<Self> {
        let mut found = None;
        each_loaded(&mut |info| {
            // SAFETY: the loader gives each object a name, if only an empty one.
            let path = unsafe { CStr::from_ptr(info.dlpi_name) }.to_bytes();
            let file = path.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
            found = file.starts_with(prefix.as_bytes()).then(|| OsStr::from_bytes(path).to_owned());
            found.is_some()
        });
        // SAFETY: with `RTLD_NOLOAD` no initialiser runs.
        unsafe { Self::open(&found?, libc::RTLD_LAZY | libc::RTLD_NOLOAD, remedy) }.ok()
    }

    unsafe fn open(path: &OsStr, flags: c_int, remedy: &'static str) -> Result<Self> {
        let file = path.to_string_lossy().into_owned();
        let failed = |cause: &str| Error::failed(format!("cannot load {file} ({cause}); {remedy}"));
        let path = CString::new(path.as_bytes()).map_err(|_| failed("its name has a NUL"))?;
        // SAFETY: the path is a C string, and the caller vouches for the initialisers.
        let handle = unsafe { libc::dlopen(path.as_ptr(), flags) };
        if handle.is_null() {
            // SAFETY: the message is this thread's own, and lasts until its next call.
            return Err(failed(&unsafe { text(libc::dlerror()) }));
        }
        Ok(Self { handle, file, remedy })
    }

    /// # Safety
    /// `F` is a pointer to a function with the symbol's signature.
    pub unsafe fn function<F: Copy>(&self, name: &str) -> Result<F> {
        const { assert!(size_of::<F>() == size_of::<*mut c_void>()) };
        let symbol = CString::new(name).unwrap_or_default();
        // SAFETY: the handle is open and the name is a C string.
        let address = unsafe { libc::dlsym(self.handle, symbol.as_ptr()) };
        if address.is_null() {
            return Err(self.too_old(&format!("it lacks {name}")));
        }
        // SAFETY: the caller's promise.
        Ok(unsafe { std::mem::transmute_copy(&address) })
    }

    pub fn too_old(&self, sign: &str) -> Error {
        Error::failed(format!("{} is too old ({sign}); {}", self.file, self.remedy))
    }
}

/// A number that changes whenever the process loads a library.
pub fn generation() -> u64 {
    let mut additions = 0;
    each_loaded(&mut |info| {
        additions = info.dlpi_adds;
        true
    });
    additions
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

/// A library's string, or an empty one for null.
///
/// # Safety
/// `text` is null or a C string.
pub unsafe fn text(text: *const c_char) -> String {
    if text.is_null() {
        return String::new();
    }
    // SAFETY: the caller vouches for it.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finding_a_library_does_not_load_it() {
        let find = || Library::find_loaded("libresolv.so", "").is_some();
        let before = generation();
        assert!(!find());
        assert_eq!(generation(), before);
        // SAFETY: it is part of the C library.
        unsafe { Library::load("libresolv.so.2", "") }.unwrap();
        assert!(find());
        assert_ne!(generation(), before);
    }
}
