//! A simulated libfabric for one process. Internal to ferrywire: for tests only.
//!
//! It delivers messages, applies writes and reports completions in random order, is often busy, and
//! aborts when its caller breaks a rule. Its rules are those of libfabric's `efa` and `cxi` providers.
//!
//! | Variable | Effect |
//! | --- | --- |
//! | `SIMULATED_FABRIC` | Names a row of `profiles` in `library/info.c`. |
//! | `SIMULATED_NICS` | How many NICs there are: 2 by default, and 8 at most. |

use std::ffi::{CStr, CString, c_int};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

/// The folder for `LD_LIBRARY_PATH`.
pub fn folder() -> &'static Path {
    let folder = Path::new(env!("OUT_DIR"));
    assert!(folder.join("libfabric.so.1").exists(), "the simulated library needs libfabric-dev");
    folder
}

/// A `FERRYWIRE_SYSFS` in which NICs `2 * n` and `2 * n + 1` share a switch with stand-in GPU `n`.
/// NICs 0 to 3 are on one NUMA node.
pub fn sysfs() -> PathBuf {
    Path::new(env!("OUT_DIR")).join("sys")
}

/// What a NIC has, or has done so far. In the order of `enum count`.
#[derive(Clone, Copy, Debug)]
pub enum Count {
    /// Open registrations of memory that peers may reach.
    Regions,
    /// Calls that wait because of [`Knob::HoldsRegistrations`].
    HeldRegistrations,
    /// Native writes and reads.
    Transfers,
    Doorbells,
    /// Operations that it has been given and has not ended.
    InFlight,
    /// Packet buffers that its endpoints keep pinned, each of about 9 KB.
    Packets,
    /// Calls to the GPU's driver on the data path.
    DriverCalls,
    /// Reads of a completion queue, and turns of a close, that found work for a silent NIC.
    TurnsInVain,
}

/// What a test may change about a NIC. In the order of `enum knob`.
#[derive(Clone, Copy, Debug)]
pub enum Knob {
    /// Unless 0, registering a region waits, as it does for seconds on the hardware.
    HoldsRegistrations,
    /// How many pages of 4 KiB it can map.
    PageBudget,
    MostEndpoints,
    /// Unless 0, nothing that is sent to it ends, as when its host has died.
    IsSilent,
    /// Unless 0, it refuses the operation that follows one with `FI_MORE`.
    IsBusyAfterMore,
}

pub fn count(nic: usize, what: Count) -> u64 {
    // SAFETY: the signature is the one in `model.h`.
    let call: extern "C" fn(c_int, c_int) -> u64 = unsafe { function(c"simulated_count") };
    call(nic as c_int, what as c_int)
}

pub fn set(nic: usize, what: Knob, value: u64) {
    // SAFETY: the signature is the one in `model.h`.
    let call: extern "C" fn(c_int, c_int, u64) = unsafe { function(c"simulated_set") };
    call(nic as c_int, what as c_int, value);
}

/// # Safety
/// `F` is a pointer to a function with that entry point's signature.
unsafe fn function<F: Copy>(name: &CStr) -> F {
    let path = CString::new(folder().join("libfabric.so.1").into_os_string().into_vec()).unwrap();
    // SAFETY: the library is this crate's own, and the caller vouches for `F`.
    unsafe {
        let address = libc::dlsym(libc::dlopen(path.as_ptr(), libc::RTLD_NOW), name.as_ptr());
        assert!(!address.is_null(), "{path:?} lacks {name:?}");
        std::mem::transmute_copy(&address)
    }
}
