//! Copies to and from memory that another process may be using.

#[cfg(target_arch = "x86_64")]
mod x86;

use std::ffi::c_void;

use crate::Move;

const LINE: usize = 64;

/// How far ahead the source is prefetched. Hardware prefetchers stop at the end of a page.
const PIECE: usize = 4096;

/// A shorter move has too few whole lines to gain from the vector loop.
const SHORT: usize = 512;

/// Read as volatile, so that the compiler cannot tell which function it calls.
static MEMMOVE: unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void =
    libc::memmove;

/// A copy that may race with another thread, another process or a NIC. One of 1, 2, 4 or 8 bytes
/// is a single access at each end that is aligned. Any other may mix old and new bytes.
///
/// Rust has no atomic `memcpy`, so its memory model does not define such a race. Instead, every
/// access here is atomic, volatile, in assembly or in a call that the compiler cannot see into. So
/// the compiler cannot repeat a read or assume that the bytes stay the same, and the outcome is the
/// hardware's: each byte has a value that someone wrote. The copy orders nothing.
///
/// # Safety
/// `from` is readable and `to` writable for `len` bytes.
#[inline]
pub unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    // A plain `mov` is atomic where it is aligned, and allowed where it is not.
    #[cfg(target_arch = "x86_64")]
    macro_rules! word {
        ($word:ty, $atomic:ident, $load:literal, $store:literal) => {
            std::arch::asm!(
                $load,
                $store,
                from = in(reg) from,
                to = in(reg) to,
                value = out(reg) _,
                options(nostack, preserves_flags),
            )
        };
    }
    #[cfg(not(target_arch = "x86_64"))]
    macro_rules! word {
        ($word:ty, $atomic:ident, $load:literal, $store:literal) => {{
            use std::sync::atomic::{Ordering::Relaxed, $atomic};
            #[repr(C, packed)]
            struct Unaligned($word);
            let (from, to) = (from.cast::<$word>(), to.cast::<$word>());
            let value = if from.is_aligned() {
                <$atomic>::from_ptr(from.cast_mut()).load(Relaxed)
            } else {
                from.cast::<Unaligned>().read_volatile().0
            };
            if to.is_aligned() {
                <$atomic>::from_ptr(to).store(value, Relaxed)
            } else {
                to.cast::<Unaligned>().write_volatile(Unaligned(value))
            }
        }};
    }
    // SAFETY: each arm touches exactly the `len` bytes that the caller vouches for.
    unsafe {
        match len {
            8 => word!(u64, AtomicU64, "mov {value}, [{from}]", "mov [{to}], {value}"),
            4 => word!(u32, AtomicU32, "mov {value:e}, [{from}]", "mov [{to}], {value:e}"),
            2 => {
                word!(u16, AtomicU16, "movzx {value:e}, word ptr [{from}]", "mov [{to}], {value:x}")
            }
            1 => word!(u8, AtomicU8, "movzx {value:e}, byte ptr [{from}]", "mov [{to}], {value:l}"),
            0 => {}
            _ => _ = (&raw const MEMMOVE).read_volatile()(to.cast(), from.cast(), len),
        }
    }
}

/// Starts taking a line from other cores, for a store that is to come soon.
#[inline]
pub fn prefetch_for_write(address: *const u8) {
    // SAFETY: a prefetch never faults.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, preserves_flags, readonly));
    }
    // SAFETY: as above.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!("prfm pstl1keep, [{}]", in(reg) address, options(nostack, preserves_flags, readonly));
    }
}

/// A copy whose aligned words become visible in ascending order. `memmove` promises no order, and
/// often writes a range's first bytes last.
///
/// # Safety
/// `from` is readable and `to` writable for `len` bytes, and nothing else writes `from`.
pub unsafe fn copy_in_order(from: *const u8, to: *mut u8, len: usize) {
    use std::sync::atomic::{AtomicU64, Ordering::Release, fence};
    let head = (to.addr().wrapping_neg() % 8).min(len);
    let tail = len - (len - head) % 8;
    // SAFETY: the three parts tile the range, and the middle one is whole, aligned words.
    unsafe {
        copy(from, to, head);
        for at in (head..tail).step_by(8) {
            let word = from.add(at).cast::<u64>().read_unaligned();
            AtomicU64::from_ptr(to.add(at).cast()).store(word, Release);
        }
        fence(Release);
        copy(from.add(tail), to.add(tail), len - tail);
    }
}

/// Bulk copies that bypass the cache. When it returns, any later store is ordered after them.
///
/// # Safety
/// Every source is readable and every destination writable.
#[inline]
pub unsafe fn stream(moves: impl Iterator<Item = Move>) {
    // SAFETY: as the caller vouches.
    unsafe { run(moves, Kernel::best::<true>()) };
    #[cfg(target_arch = "x86_64")]
    x86::fence();
}

/// Bulk copies into memory that is about to be read, and so should stay in the cache.
///
/// # Safety
/// Every source is readable and every destination writable.
#[inline]
pub unsafe fn gather(moves: impl Iterator<Item = Move>) {
    // SAFETY: as the caller vouches.
    unsafe { run(moves, Kernel::best::<false>()) };
}

/// Copies whole lines to an aligned destination, and prefetches as many from `ahead`.
#[derive(Clone, Copy)]
struct Kernel(unsafe fn(from: *const u8, to: *mut u8, lines: usize, ahead: *const u8));

impl Kernel {
    #[inline]
    fn best<const BYPASS: bool>() -> Self {
        Self::usable::<BYPASS>().next().unwrap_or(Self(portable))
    }

    /// This processor's vector kernels, best first.
    #[inline]
    fn usable<const BYPASS: bool>() -> impl Iterator<Item = Self> {
        #[cfg(target_arch = "x86_64")]
        return x86::kernels::<BYPASS>();
        #[cfg(not(target_arch = "x86_64"))]
        std::iter::empty()
    }
}

unsafe fn portable(from: *const u8, to: *mut u8, lines: usize, ahead: *const u8) {
    for offset in (0..lines * LINE).step_by(LINE) {
        prefetch(ahead.wrapping_add(offset));
        // SAFETY: the line lies within what the caller vouches for.
        unsafe { std::ptr::copy(from.add(offset), to.add(offset), LINE) };
    }
}

/// Asks for a line to be brought near. Any address will do.
#[inline(always)]
pub fn prefetch(address: *const u8) {
    // SAFETY: a prefetch never faults.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    // SAFETY: a prefetch never faults.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly));
    }
    let _ = address;
}

#[inline]
unsafe fn run(moves: impl Iterator<Item = Move>, kernel: Kernel) {
    // A long move waits for the next, whose source it prefetches. Scalars, as reloading a `Move`
    // from the stack would stall until every earlier store had left the processor.
    let mut from = 0;
    let mut to = 0;
    let mut len = 0;
    // SAFETY: each move is made once, and the caller vouches for all.
    unsafe {
        for next in moves {
            if len > 0 {
                long(from as *const u8, to as *mut u8, std::mem::take(&mut len), next.from, kernel);
            }
            if next.len < SHORT {
                copy(next.from as *const u8, next.to as *mut u8, next.len);
            } else {
                from = next.from;
                to = next.to;
                len = next.len;
            }
        }
        if len > 0 {
            long(from as *const u8, to as *mut u8, len, from, kernel);
        }
    }
}

/// One move of at least a line. `following` is the likeliest next source.
unsafe fn long(from: *const u8, to: *mut u8, len: usize, following: usize, Kernel(kernel): Kernel) {
    let mut done = to.addr().wrapping_neg() % LINE;
    let end = done + (len - done) / LINE * LINE;
    // SAFETY: the three parts tile the move, and the middle one is whole, aligned lines.
    unsafe {
        copy(from, to, done);
        while done < end {
            let piece = (end - done).min(PIECE);
            let ahead = if done + piece < end { from.add(done + piece) } else { following as _ };
            kernel(from.add(done), to.add(done), piece / LINE, ahead);
            done += piece;
        }
        copy(from.add(end), to.add(end), len - end);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// A compiler that saw the copy could read once, and then spin for ever.
    #[test]
    fn a_loop_of_copies_sees_another_threads_copy() {
        fn poll<const LEN: usize>(offset: usize) {
            let shared = Box::into_raw(Box::new([0u64; 8])) as usize + offset;
            let (done, seen) = std::sync::mpsc::channel();
            std::thread::spawn(move || {
                let mut bytes = [0; LEN];
                done.send(()).unwrap();
                while bytes != [1; LEN] {
                    // SAFETY: the block is never freed, and holds the range.
                    unsafe { copy(shared as *const u8, bytes.as_mut_ptr(), LEN) };
                }
                done.send(()).unwrap();
            });
            seen.recv().unwrap();
            // SAFETY: as above.
            unsafe { copy([1; LEN].as_ptr(), shared as *mut u8, LEN) };
            seen.recv_timeout(Duration::from_secs(60)).unwrap();
        }
        for offset in [0, 1] {
            poll::<8>(offset);
            poll::<16>(offset);
        }
    }

    #[test]
    fn every_kernel_copies_exactly_its_bytes_at_any_alignment() {
        let source: Vec<u8> = (0..20_000u32).map(|i| (i % 251) as u8).collect();
        let kernels = Kernel::usable::<true>().chain(Kernel::usable::<false>());
        for kernel in kernels.chain([Kernel(portable)]) {
            for len in (0..10).chain([63, 64, 511, 512, 513, 575, 4095, 4096, 4161, 12_345]) {
                for shift in 0..=LINE {
                    let mut target = vec![0xff; len + 3 * LINE];
                    let mut expected = target.clone();
                    let source = &source[shift * 3..][..len];
                    expected[shift..][..len].copy_from_slice(source);
                    let (from, to) = (source.as_ptr() as usize, target.as_mut_ptr() as usize);
                    // SAFETY: both vectors hold the range.
                    unsafe {
                        run([Move { from, to: to + shift, len }].into_iter(), kernel);
                        stream(std::iter::empty());
                    }
                    assert!(target == expected, "{len} bytes at offset {shift}");
                }
            }
        }
    }
}
