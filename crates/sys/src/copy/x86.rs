//! The line-copying loop at each x86 vector width.

use std::arch::x86_64::*;

use super::{Kernel, LINE, prefetch};

macro_rules! kernel {
    ($name:ident, $feature:literal, $width:literal, $load:ident, $store:ident, $bypass:ident) => {
        #[target_feature(enable = $feature)]
        unsafe fn $name<const BYPASS: bool>(
            from: *const u8,
            to: *mut u8,
            lines: usize,
            ahead: *const u8,
        ) {
            for line in 0..lines {
                prefetch(ahead.wrapping_add(line * LINE));
                for part in 0..LINE / $width {
                    let offset = line * LINE + part * $width;
                    // SAFETY: the caller vouches for the lines, and `to` is aligned to one.
                    unsafe {
                        let vector = $load(from.add(offset).cast());
                        if BYPASS {
                            $bypass(to.add(offset).cast(), vector);
                        } else {
                            $store(to.add(offset).cast(), vector);
                        }
                    }
                }
            }
        }
    };
}

kernel!(avx512, "avx512f", 64, _mm512_loadu_si512, _mm512_store_si512, _mm512_stream_si512);
kernel!(avx, "avx", 32, _mm256_loadu_si256, _mm256_store_si256, _mm256_stream_si256);
kernel!(sse2, "sse2", 16, _mm_loadu_si128, _mm_store_si128, _mm_stream_si128);

#[inline]
pub(super) fn kernels<const BYPASS: bool>() -> impl Iterator<Item = Kernel> {
    [
        is_x86_feature_detected!("avx512f").then_some(Kernel(avx512::<BYPASS>)),
        is_x86_feature_detected!("avx").then_some(Kernel(avx::<BYPASS>)),
        Some(Kernel(sse2::<BYPASS>)),
    ]
    .into_iter()
    .flatten()
}

/// Non-temporal stores are not ordered by a release store, only by this.
#[inline]
pub(super) fn fence() {
    // SAFETY: every x86-64 processor has SSE.
    unsafe { _mm_sfence() };
}
