//! C's number types, as atomics, waits and reductions need them.

use std::sync::atomic::{AtomicU16, AtomicU32, AtomicU64, Ordering};

use ferrywire_shmem::raw::Combine;
use ferrywire_shmem::{Reduction, combine};

/// Only ever moved; `long_double.c` computes with it.
#[repr(C, align(16))]
pub struct LongDouble([u8; 16]);

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Complex<T>(T, T);

/// A type that an atomic or a wait acts on.
pub trait Word: Copy + PartialOrd {
    fn bits(self) -> u64;
    fn with_bits(bits: u64) -> Self;
    /// An acquiring load of an aligned word.
    unsafe fn load(word: *const Self) -> Self;
}

macro_rules! words {
    ($($unsigned:ty, $atomic:ty: $($type:ty)*;)*) => {$($(
        impl Word for $type {
            #[inline]
            fn bits(self) -> u64 {
                <$unsigned>::from_ne_bytes(self.to_ne_bytes()).into()
            }

            #[inline]
            fn with_bits(bits: u64) -> Self {
                Self::from_ne_bytes((bits as $unsigned).to_ne_bytes())
            }

            #[inline]
            unsafe fn load(word: *const Self) -> Self {
                // SAFETY: as the caller vouches.
                let word = unsafe { <$atomic>::from_ptr(word.cast_mut().cast()) };
                Self::with_bits(word.load(Ordering::Acquire).into())
            }
        }
    )*)*};
}

words! {
    u16, AtomicU16: i16 u16;
    u32, AtomicU32: i32 u32 f32;
    u64, AtomicU64: i64 u64 f64;
}

pub trait Operand {
    fn combiner(reduction: Reduction) -> Option<Combine>;
}

impl<T: ferrywire_shmem::Element> Operand for T {
    fn combiner(reduction: Reduction) -> Option<Combine> {
        T::combiner(reduction)
    }
}

impl Operand for LongDouble {
    fn combiner(reduction: Reduction) -> Option<Combine> {
        unsafe extern "C" {
            fn ferrywire_long_double_sum(total: *mut u8, part: *const u8, count: usize);
            fn ferrywire_long_double_product(total: *mut u8, part: *const u8, count: usize);
            fn ferrywire_long_double_min(total: *mut u8, part: *const u8, count: usize);
            fn ferrywire_long_double_max(total: *mut u8, part: *const u8, count: usize);
        }
        match reduction {
            Reduction::Sum => Some(ferrywire_long_double_sum),
            Reduction::Product => Some(ferrywire_long_double_product),
            Reduction::Min => Some(ferrywire_long_double_min),
            Reduction::Max => Some(ferrywire_long_double_max),
            _ => None,
        }
    }
}

macro_rules! complex {
    ($($part:ty)*) => {$(
        impl Operand for Complex<$part> {
            fn combiner(reduction: Reduction) -> Option<Combine> {
                match reduction {
                    Reduction::Sum => {
                        Some(combine!(Complex<$part>, |a, b| Complex(a.0 + b.0, a.1 + b.1)))
                    }
                    Reduction::Product => Some(combine!(Complex<$part>, |a, b| {
                        Complex(a.0 * b.0 - a.1 * b.1, a.0 * b.1 + a.1 * b.0)
                    })),
                    _ => None,
                }
            }
        }
    )*};
}

complex!(f32 f64);
