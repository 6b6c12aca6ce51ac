//! Undoes what libfabric and UCX do to the process's signal handlers.

use std::ffi::CStr;
use std::mem::{self, MaybeUninit};
use std::ptr;

/// Parts of the file names of libfabric, UCX, and the plug-ins and PSM libraries that they load.
const INSTALLERS: [&str; 7] =
    ["libfabric", "-fi.so", "libpsm", "infinipath", "libucs", "libucp", "libuct"];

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
        if handler != old.sa_sigaction && belongs_to_a_library(handler) {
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

fn belongs_to_a_library(handler: usize) -> bool {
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
