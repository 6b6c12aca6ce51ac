//! Gives libfabric's `ofi_rxm` layer the settings that it takes only from `getenv`.
//!
//! The process's environment is not touched, as other threads may be reading or changing it. For the
//! length of one call, the library's own `getenv` leads here, and answers this thread alone.

use std::cell::Cell;
use std::ffi::{CStr, c_char};
use std::sync::Mutex;

use ferrywire_sys::sync::lock;

use super::api::Api;
use crate::Result;

#[derive(Clone, Copy)]
struct Setting {
    name: &'static CStr,
    value: &'static CStr,
    /// It outranks the user's variable.
    is_forced: bool,
}

const fn default(name: &'static CStr, value: &'static CStr) -> Setting {
    Setting { name, value, is_forced: false }
}

/// In libfabric 1.17, a TCP connection that ends in the middle of a rendezvous frees the read twice
/// and the process crashes: a peer's death is enough. Both ends need the same limit.
const NO_RENDEZVOUS: Setting =
    Setting { name: c"FI_OFI_RXM_EAGER_LIMIT", value: c"4194304", is_forced: true };
const _: () = assert!(crate::middleware::MAX_PIECE <= 4194304);
/// Without it, a verbs connection that ends with a message unread posts its buffer to the queue pair
/// that has just been freed.
const SHARED_RECEIVES: Setting = default(c"FI_OFI_RXM_USE_SRX", c"1");
/// The default without a shared receive queue; with one it is 4,096, or 64 MiB a link.
const FEW_RECEIVES: Setting = default(c"FI_OFI_RXM_MSG_RX_SIZE", c"128");
/// Completion queues are sized for 1,024 peers, which Soft-RoCE refuses to everyone.
const FEW_PEERS: Setting = default(c"FI_UNIVERSE_SIZE", c"16");

thread_local! {
    static SETTINGS: Cell<&'static [Setting]> = const { Cell::new(&[]) };
}

/// Runs `call`, which asks for or opens something of `provider`, with the settings that it needs.
pub fn tuned_for<T>(api: &Api, provider: &str, call: impl FnOnce() -> Result<T>) -> Result<T> {
    match provider {
        "tcp;ofi_rxm" => with_settings(api, &[NO_RENDEZVOUS], call),
        "verbs;ofi_rxm" => with_settings(api, &[SHARED_RECEIVES], call),
        _ => call(),
    }
}

/// Runs `call`, which may be the one that starts the library and reads these for good.
pub fn starting<T>(api: &Api, has_soft_roce: bool, call: impl FnOnce() -> Result<T>) -> Result<T> {
    with_settings(
        api,
        if has_soft_roce { &[FEW_RECEIVES, FEW_PEERS] } else { &[FEW_RECEIVES] },
        call,
    )
}

fn with_settings<T>(
    api: &Api,
    settings: &'static [Setting],
    call: impl FnOnce() -> Result<T>,
) -> Result<T> {
    static REPLACING: Mutex<()> = Mutex::new(());
    let _alone = lock(&REPLACING);
    // SAFETY: ours is a `getenv`, and the lock is held.
    let theirs = unsafe { api.getenv.replace(getenv as *const () as usize) }?;
    SETTINGS.set(settings);
    let outcome = call();
    SETTINGS.set(&[]);
    // SAFETY: the library had this very one. It is put back as this code may be unloaded first.
    unsafe { api.getenv.replace(theirs) }?;
    outcome
}

unsafe extern "C" fn getenv(name: *const c_char) -> *const c_char {
    // SAFETY: the library passes a C string.
    let (users, name) = unsafe { (libc::getenv(name), CStr::from_ptr(name)) };
    let applies = |it: &&Setting| it.name == name && (it.is_forced || users.is_null());
    SETTINGS.get().iter().find(applies).map_or(users, |setting| setting.value.as_ptr())
}

#[cfg(test)]
mod tests {
    use std::ffi::{c_int, c_void};

    use ferrywire_sys::library::{Library, text};

    use super::*;

    /// What the library reads of its own variable `FI_UNIVERSE_SIZE`.
    fn universe_size() -> Option<usize> {
        type Get = unsafe extern "C" fn(*const c_void, *const c_char, *mut usize) -> c_int;
        let mut size = 0;
        // SAFETY: that is the function's type, and the variable's.
        let code = unsafe {
            let get = Library::load("libfabric.so.1", "").unwrap().function::<Get>("fi_param_get");
            get.unwrap()(std::ptr::null(), c"universe_size".as_ptr(), &mut size)
        };
        (code == 0).then_some(size)
    }

    #[test]
    fn a_setting_reaches_only_the_library_on_this_thread_during_the_call() {
        let Ok(api) = Api::get() else { return ferrywire_test_support::skip("libfabric1") };
        api.offers(Default::default()).unwrap();
        let during = with_settings(api, &[FEW_PEERS], || {
            // SAFETY: the name is a C string.
            let variable = unsafe { text(libc::getenv(FEW_PEERS.name.as_ptr())) };
            Ok((universe_size(), std::thread::spawn(universe_size).join().unwrap(), variable))
        });
        assert_eq!(during.unwrap(), (Some(16), None, String::new()));
        assert_eq!(universe_size(), None);
    }
}
