//! Gives libfabric settings that it takes only from the environment.

use ferrywire_sys::sync::lock;
use std::ffi::{CStr, c_char};
use std::sync::Mutex;
use std::sync::atomic::{AtomicPtr, Ordering};

unsafe extern "C" {
    static mut environ: *mut *mut c_char;
}

type Entry = *mut c_char;
type Array = &'static [AtomicPtr<c_char>];

/// The arrays that have been installed. None is ever freed, as another thread may be reading it.
static ARRAYS: Mutex<Vec<Array>> = Mutex::new(Vec::new());

/// Runs `call`, which asks for or opens something of `provider`, with the settings that it needs.
pub fn tuned_for<T>(provider: &str, call: impl FnOnce() -> T) -> T {
    const _: () = assert!(crate::middleware::MAX_PIECE <= 4194304);
    match provider {
        // In libfabric 1.17, a connection that ends in the middle of a rendezvous frees the read
        // twice and the process crashes: a peer's death is enough.
        "tcp;ofi_rxm" => with_variables(&[c"FI_OFI_RXM_EAGER_LIMIT=4194304"], call),
        // Without a shared receive queue, a connection that ends with a message unread posts its
        // buffer to the queue pair that has just been freed.
        "verbs;ofi_rxm" if std::env::var_os("FI_OFI_RXM_USE_SRX").is_none() => {
            with_variables(&[c"FI_OFI_RXM_USE_SRX=1"], call)
        }
        _ => call(),
    }
}

/// Runs `call`, which may be the one that starts the library and reads these for good.
pub fn starting<T>(has_soft_roce: bool, call: impl FnOnce() -> T) -> T {
    let is_unset = |name| std::env::var_os(name).is_none();
    let settings = [
        // The default without a shared receive queue; with one it is 4,096, or 64 MiB a link.
        is_unset("FI_OFI_RXM_MSG_RX_SIZE").then_some(c"FI_OFI_RXM_MSG_RX_SIZE=128"),
        // Completion queues are sized for 1,024 peers, which Soft-RoCE refuses to everyone.
        (has_soft_roce && is_unset("FI_UNIVERSE_SIZE")).then_some(c"FI_UNIVERSE_SIZE=16"),
    ];
    with_variables(&settings.into_iter().flatten().collect::<Vec<_>>(), call)
}

/// Runs `call` with `settings`, as in `NAME=value`, first in the environment.
///
/// `setenv` may free the array that another thread's `getenv` is reading, and would reach the
/// program's other users of libfabric. So a longer array stands in, just for the call.
///
/// What another thread sets during the call is kept. The C library's lock is private, so a `setenv`
/// at the instant of a swap is a race, as it is with any `getenv`.
fn with_variables<T>(settings: &[&'static CStr], call: impl FnOnce() -> T) -> T {
    let mut arrays = lock(&ARRAYS);
    if settings.is_empty() {
        return call();
    }
    let ours: Vec<Entry> = settings.iter().map(|setting| setting.as_ptr().cast_mut()).collect();
    let mut longer = Vec::new();
    let (original, installed) = replace(&mut arrays, |entries| {
        longer = [&ours[..], &entries].concat();
        longer.clone()
    });
    let outcome = call();
    // SAFETY: an installed array ends with null, and is never freed.
    let is_unchanged = unsafe { entries(installed) } == longer;
    if !(is_unchanged && swap(installed, original)) {
        replace(&mut arrays, |mut entries| {
            entries.retain(|entry| !ours.contains(entry));
            entries
        });
    }
    outcome
}

/// Installs an edited copy of the environment. Returns the old array and the new one.
fn replace(
    arrays: &mut Vec<Array>,
    mut edit: impl FnMut(Vec<Entry>) -> Vec<Entry>,
) -> (*mut Entry, *mut Entry) {
    loop {
        let old = environment().load(Ordering::Acquire);
        // SAFETY: it is the process's environment.
        let mut wanted = edit(unsafe { entries(old) });
        wanted.push(std::ptr::null_mut());
        let matches = |array: &Array| {
            array.iter().map(|entry| entry.load(Ordering::Relaxed)).eq(wanted.iter().copied())
        };
        let array = arrays.iter().copied().rfind(matches).unwrap_or_else(|| {
            let array = &*wanted.iter().copied().map(AtomicPtr::new).collect::<Vec<_>>().leak();
            arrays.push(array);
            array
        });
        let new = array.as_ptr().cast_mut().cast();
        if swap(old, new) {
            return (old, new);
        }
    }
}

fn swap(old: *mut Entry, new: *mut Entry) -> bool {
    environment().compare_exchange(old, new, Ordering::AcqRel, Ordering::Relaxed).is_ok()
}

fn environment() -> &'static AtomicPtr<Entry> {
    // SAFETY: it is an aligned pointer that lives for ever.
    unsafe { AtomicPtr::from_ptr(&raw mut environ) }
}

/// # Safety
/// `array` is null, or goes on until a null entry.
unsafe fn entries(array: *mut Entry) -> Vec<Entry> {
    if array.is_null() {
        return Vec::new();
    }
    // SAFETY: the caller's promise.
    (0..).map(|n| unsafe { *array.add(n) }).take_while(|entry| !entry.is_null()).collect()
}

#[cfg(test)]
mod tests {
    use std::env::{remove_var, set_var, var};

    use ferrywire_test_support::process::{Child, PATIENCE, Role};

    use super::with_variables;

    #[test]
    fn a_change_during_the_call_stays_and_the_settings_go() {
        let role = Role::new(concat!(
            module_path!(),
            "::a_change_during_the_call_stays_and_the_settings_go"
        ));
        if !role.is_playing() {
            let mut child = Child::spawn(role.command());
            assert_eq!(child.hear_within(PATIENCE), "passed");
            return child.finish();
        }
        role.play(|parent| {
            // The C library adds a variable in a new array, and replaces or removes one in place.
            for theirs in [Some("added"), Some("replaced"), None] {
                with_variables(&[c"OURS=1"], || {
                    assert_eq!(var("OURS").unwrap(), "1");
                    // SAFETY: this process runs no other test.
                    unsafe {
                        theirs.map_or_else(|| remove_var("THEIRS"), |it| set_var("THEIRS", it))
                    }
                });
                assert_eq!(var("THEIRS").ok().as_deref(), theirs);
                assert!(var("OURS").is_err());
            }
            parent.say("passed");
        });
    }
}
