//! A region's gate: once it is closed and empty, the owner has the memory to itself.

#[path = "../../../crates/sys/src/gate.rs"]
mod gate;

use std::sync::Arc;

use ferrywire_test_loom::{atomic, model};
use loom::cell::UnsafeCell;
use loom::thread;

use gate::Gate;

struct Region {
    gate: Gate,
    /// One for each copier.
    bytes: [UnsafeCell<u8>; 2],
}

// SAFETY: loom fails the test on any access to the bytes that the gate does not order.
unsafe impl Sync for Region {}

#[test]
fn no_copy_overlaps_or_follows_the_owners_reuse() {
    model(1, || {
        let region = Arc::new(Region { gate: Gate::new(), bytes: Default::default() });
        let copiers = [0, 1].map(|index| {
            let region = region.clone();
            thread::spawn(move || match region.gate.enter() {
                Some(_inside) => region.bytes[index].with_mut(|_| ()),
                None => assert!(region.gate.is_closed()),
            })
        });
        region.gate.close();
        if region.gate.is_empty() {
            region.bytes.iter().for_each(|byte| byte.with_mut(|_| ()));
        }
        for copier in copiers {
            copier.join().unwrap();
        }
        assert!(region.gate.is_empty() && region.gate.enter().is_none());
    });
}
