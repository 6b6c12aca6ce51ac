//! What providers and the engine need of the operating system. Internal to ferrywire: no stable API.

pub mod address_space;
pub mod checked_copy;
pub mod copy;
mod error;
mod fd;
pub mod file;
pub mod fork;
mod gate;
pub mod headroom;
pub mod library;
pub mod mapping;
pub mod owner;
mod pages;
mod spans;
pub mod sync;

// The gate takes its atomics from here, so that its loom model can supply others.
use std::sync::atomic;

pub use error::{Error, ErrorKind, Result};
pub use fd::Fd;
pub use gate::{Entered, Gate};
pub use pages::Pages;
pub use spans::{Move, Span};

/// Bytes that nobody can guess.
pub fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes)
        .map_err(|cause| Error::failed(format!("cannot get random bytes: {cause}")))?;
    Ok(bytes)
}

/// Signals sent to the process are for the caller's threads, so each of ours calls this first.
pub fn block_signals() {
    let mut all = std::mem::MaybeUninit::uninit();
    // SAFETY: `sigfillset` initialises the set, and the mask is this thread's own.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        for fault in [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE, libc::SIGSYS] {
            libc::sigdelset(all.as_mut_ptr(), fault);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, all.as_ptr(), std::ptr::null_mut());
    }
}
