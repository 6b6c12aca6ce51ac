//! Gives libfabric settings that it takes only from the environment.

use ferrywire_sys::sync::lock;
use std::ffi::{CStr, c_char};
use std::sync::Mutex;
use std::sync::atomic::{AtomicPtr, Ordering};

unsafe extern "C" {
    static mut environ: *mut *mut c_char;
}

/// The arrays that have stood in. None is ever freed, as another thread may still be reading it.
static LENT: Mutex<Vec<&[AtomicPtr<c_char>]>> = Mutex::new(Vec::new());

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
fn with_variables<T>(settings: &[&'static CStr], call: impl FnOnce() -> T) -> T {
    let mut lent = lock(&LENT);
    // SAFETY: it is an aligned pointer that lives for ever.
    let current = unsafe { AtomicPtr::from_ptr(&raw mut environ) };
    let original = current.load(Ordering::Acquire);
    let entry = |n| {
        // SAFETY: the array goes on until a null entry.
        (!original.is_null()).then(|| unsafe { *original.add(n) }).filter(|entry| !entry.is_null())
    };
    let (first, last) =
        (settings.iter().map(|setting| setting.as_ptr().cast_mut()), std::ptr::null_mut());
    let entries: Vec<_> = first.chain((0..).map_while(entry)).chain([last]).collect();
    let matches = |array: &[AtomicPtr<c_char>]| {
        array.iter().map(|entry| entry.load(Ordering::Relaxed)).eq(entries.iter().copied())
    };
    let array = lent.iter().copied().rfind(|array| matches(array)).unwrap_or_else(|| {
        let array = &*entries.iter().copied().map(AtomicPtr::new).collect::<Vec<_>>().leak();
        lent.push(array);
        array
    });
    let stand_in = array.as_ptr().cast_mut().cast();
    current.store(stand_in, Ordering::Release);
    let made = call();
    // If another thread has changed a variable meanwhile, the array that has its change stays.
    if matches(array) {
        let _ = current.compare_exchange(stand_in, original, Ordering::AcqRel, Ordering::Relaxed);
    }
    made
}
