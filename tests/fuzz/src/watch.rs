//! Watches a run for too much memory, and for panics that the engine contains.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::panic;
use std::sync::Once;

/// A run may take this much, and [`PER_BYTE`] more for each byte of its input.
const BASE: usize = 4 << 20;
/// The 12 bytes of one block can ask to read a whole region, into a buffer that grows by doubling.
const PER_BYTE: usize = 2048;

// The engines have no threads, so a run stays on one.
thread_local! {
    static LIVE: Cell<isize> = const { Cell::new(0) };
    static PEAK: Cell<isize> = const { Cell::new(0) };
    static PANICS: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: it passes every call on.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        LIVE.set(LIVE.get().saturating_add_unsigned(layout.size()));
        PEAK.set(PEAK.get().max(LIVE.get()));
        // SAFETY: the caller's contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, address: *mut u8, layout: Layout) {
        LIVE.set(LIVE.get().saturating_sub_unsigned(layout.size()));
        // SAFETY: the caller's contract.
        unsafe { System.dealloc(address, layout) }
    }
}

pub fn watched<T>(input: &[u8], run: impl FnOnce() -> T) -> T {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |about| {
            PANICS.set(PANICS.get() + 1);
            report(about);
        }));
    });
    LIVE.set(0);
    PEAK.set(0);
    PANICS.set(0);
    let value = run();
    assert_eq!(PANICS.get(), 0, "the engine contained a panic");
    let peak = PEAK.get() as usize;
    assert!(peak <= BASE + PER_BYTE * input.len(), "{} bytes made it take {peak}", input.len());
    value
}
