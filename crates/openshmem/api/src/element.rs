//! The types that symmetric arrays hold, and the reductions on them.

use crate::raw::Combine;

/// How a reduction combines elements. Integers wrap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reduction {
    /// Addition.
    Sum,
    /// Multiplication.
    Product,
    /// The least.
    Min,
    /// The greatest.
    Max,
    /// Bitwise and, for integers.
    And,
    /// Bitwise or, for integers.
    Or,
    /// Bitwise exclusive or, for integers.
    Xor,
}

/// A number for which any bits are a value: the integers up to 64 bits, `f32` and `f64`.
pub trait Element: Copy + Default + Send + Sync + Reducible + 'static {}

/// Unnameable outside this crate, which seals [`Element`].
pub trait Reducible {
    #[doc(hidden)]
    fn combiner(reduction: Reduction) -> Option<Combine>;
}

/// Makes a [`Combine`] from an operation on two values.
#[doc(hidden)]
#[macro_export]
macro_rules! combine {
    ($type:ty, $operation:expr) => {{
        unsafe extern "C" fn combine(total: *mut u8, part: *const u8, count: usize) {
            let (total, part) = (total.cast::<$type>(), part.cast::<$type>());
            let operation: fn($type, $type) -> $type = $operation;
            for at in 0..count {
                // SAFETY: both arrays hold `count` elements.
                unsafe {
                    let (total, part) = (total.add(at), part.add(at));
                    total.write_unaligned(operation(total.read_unaligned(), part.read_unaligned()));
                }
            }
        }
        combine as $crate::raw::Combine
    }};
}

macro_rules! elements {
    ($($type:ty)* => $operations:tt) => { $(elements!(@one $type, $operations);)* };
    (@one $type:ty, { $($reduction:ident: $operation:expr,)* }) => {
        impl Element for $type {}

        impl Reducible for $type {
            fn combiner(reduction: Reduction) -> Option<Combine> {
                $(if reduction == Reduction::$reduction {
                    return Some(combine!($type, $operation));
                })*
                None
            }
        }
    };
}

elements!(u8 u16 u32 u64 usize i8 i16 i32 i64 isize => {
    Sum: |a, b| a.wrapping_add(b),
    Product: |a, b| a.wrapping_mul(b),
    Min: |a, b| a.min(b),
    Max: |a, b| a.max(b),
    And: |a, b| a & b,
    Or: |a, b| a | b,
    Xor: |a, b| a ^ b,
});

elements!(f32 f64 => {
    Sum: |a, b| a + b,
    Product: |a, b| a * b,
    Min: |a, b| a.min(b),
    Max: |a, b| a.max(b),
});
