//! loom's atomics, in a form that can be made in a `const fn` or from zeroed memory.
//!
//! A word holds only the number of a loom atomic, which it takes from a pool on first use. The pool
//! is made before any thread starts, as loom counts making an atomic as a write to it.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::atomic as real;

pub use loom::sync::atomic::{Ordering, fence};

struct Pool<T> {
    atomics: Vec<Rc<T>>,
    taken: usize,
}

macro_rules! word {
    ($name:ident, $integer:ty, $pool:ident) => {
        // All the threads of a model run on one thread of the system.
        thread_local! {
            static $pool: RefCell<Pool<loom::sync::atomic::$name>> =
                const { RefCell::new(Pool { atomics: Vec::new(), taken: 0 }) };
        }

        #[derive(Debug, Default)]
        #[repr(transparent)]
        pub struct $name(real::$name);

        impl $name {
            pub const fn new(value: $integer) -> Self {
                assert!(value == 0, "the pool's atomics start at zero");
                Self(real::$name::new(0))
            }

            fn reset(count: usize) {
                let atomics = (0..count).map(|_| Rc::default()).collect();
                $pool.set(Pool { atomics, taken: 0 });
            }

            fn atomic(&self) -> Rc<loom::sync::atomic::$name> {
                $pool.with_borrow_mut(|pool| {
                    if self.0.load(Ordering::Relaxed) == 0 {
                        pool.taken += 1;
                        self.0.store(pool.taken as $integer, Ordering::Relaxed);
                    }
                    let index = self.0.load(Ordering::Relaxed) as usize - 1;
                    pool.atomics.get(index).expect("the model asked for enough words").clone()
                })
            }

            pub fn load(&self, order: Ordering) -> $integer {
                self.atomic().load(order)
            }

            pub fn store(&self, value: $integer, order: Ordering) {
                self.atomic().store(value, order)
            }

            pub fn swap(&self, value: $integer, order: Ordering) -> $integer {
                self.atomic().swap(value, order)
            }

            pub fn fetch_or(&self, value: $integer, order: Ordering) -> $integer {
                self.atomic().fetch_or(value, order)
            }

            pub fn fetch_and(&self, value: $integer, order: Ordering) -> $integer {
                self.atomic().fetch_and(value, order)
            }

            pub fn fetch_sub(&self, value: $integer, order: Ordering) -> $integer {
                self.atomic().fetch_sub(value, order)
            }

            pub fn fetch_update(
                &self,
                success: Ordering,
                failure: Ordering,
                update: impl FnMut($integer) -> Option<$integer>,
            ) -> Result<$integer, $integer> {
                self.atomic().fetch_update(success, failure, update)
            }

            pub fn compare_exchange(
                &self,
                current: $integer,
                new: $integer,
                success: Ordering,
                failure: Ordering,
            ) -> Result<$integer, $integer> {
                self.atomic().compare_exchange(current, new, success, failure)
            }

            pub fn compare_exchange_weak(
                &self,
                current: $integer,
                new: $integer,
                success: Ordering,
                failure: Ordering,
            ) -> Result<$integer, $integer> {
                self.atomic().compare_exchange_weak(current, new, success, failure)
            }
        }
    };
}

word!(AtomicU32, u32, NARROW);
word!(AtomicU64, u64, WIDE);

pub(crate) fn reset(count: usize) {
    AtomicU32::reset(count);
    AtomicU64::reset(count);
}
