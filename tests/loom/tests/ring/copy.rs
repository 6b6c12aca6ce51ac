//! Stands in for `ferrywire_sys::copy`, and tells loom which of the ring's lines each copy touches.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::Range;

use loom::cell::UnsafeCell;
use sys::Move;
pub use sys::copy::prefetch;

const LINE: usize = 64;

#[derive(Default)]
struct Shadow {
    ring: Range<usize>,
    lines: HashMap<usize, UnsafeCell<()>>,
}

thread_local! {
    static SHADOW: RefCell<Shadow> = RefCell::default();
}

pub fn track(ring: Range<usize>) {
    SHADOW.set(Shadow { ring, lines: HashMap::new() });
}

/// One end at a time owns a line, so a read counts as exclusive too.
fn touch(address: usize, len: usize) {
    SHADOW.with_borrow_mut(|shadow| {
        if len > 0 && shadow.ring.contains(&address) {
            for line in address / LINE..(address + len).div_ceil(LINE) {
                shadow.lines.entry(line).or_default().with_mut(|_| ());
            }
        }
    });
}

pub unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    touch(from.addr(), len);
    touch(to.addr(), len);
    // SAFETY: the caller's promise.
    unsafe { sys::copy::copy(from, to, len) };
}

pub unsafe fn gather(moves: impl Iterator<Item = Move>) {
    for Move { from, to, len } in moves {
        // SAFETY: the caller's promise.
        unsafe { copy(from as *const u8, to as *mut u8, len) };
    }
}

pub use gather as stream;
