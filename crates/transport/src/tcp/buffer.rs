//! Room for a few records. A link borrows it from its thread only while bytes are in it, so an idle
//! socket holds none, and a thread that serves many keeps working in the same cache lines.

use std::cell::RefCell;

use super::record::MAX_RECORD;

/// Enough to share out the cost of a system call, and little enough for the second-level cache.
const LEN: usize = 4 * MAX_RECORD;
const MOST_SPARES: usize = 4;

thread_local! {
    static SPARES: RefCell<Vec<Box<[u8]>>> = const { RefCell::new(Vec::new()) };
}

#[derive(Default)]
pub struct Buffer(Option<Box<[u8]>>);

impl Buffer {
    /// Its bytes, which are borrowed now if it has none.
    #[inline]
    pub fn bytes(&mut self) -> &mut [u8] {
        self.0.get_or_insert_with(|| {
            let spare = SPARES.try_with(|spares| spares.borrow_mut().pop());
            spare.ok().flatten().unwrap_or_else(|| vec![0; LEN].into())
        })
    }

    #[inline]
    pub fn give_back(&mut self) {
        let Some(bytes) = self.0.take() else { return };
        // A thread that is ending has no spares.
        let _ = SPARES.try_with(|spares| {
            let mut spares = spares.borrow_mut();
            if spares.len() < MOST_SPARES {
                spares.push(bytes);
            }
        });
    }
}
