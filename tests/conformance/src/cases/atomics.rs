//! 32- and 64-bit atomics.

use std::thread;

use ferrywire::{Atomic, AtomicOp, ErrorKind};
use ferrywire_verify::FILL;

use crate::{Bed, Pair, all_blank, finish, remote};

pub fn each_atomic_gives_the_old_value_and_spares_its_neighbours(bed: &Bed) {
    let Pair { b, ab, .. } = &bed.pair();
    let words = b.blank(32);
    let theirs = remote(ab, &words);
    let (wide, narrow): (fn(_) -> _, fn(_) -> _) = (Atomic::u64, Atomic::u32);
    for (width, offset, atomic) in [(8, 8, wide), (4, 16, narrow), (4, 20, narrow)] {
        ferrywire_verify::blank(&words).unwrap();
        let mask = u64::MAX >> (64 - 8 * width);
        let mut value = u64::from_ne_bytes([FILL; 8]) & mask;
        let steps = [
            (AtomicOp::Load, value),
            (AtomicOp::Swap(u64::MAX - 1), u64::MAX - 1),
            (AtomicOp::Add(7), 5),
            (AtomicOp::Or(0xF0F0_0000_F0F0_0006), 0xF0F0_0000_F0F0_0007),
            (AtomicOp::And(0xFF00_0000_FF00_000C), 0xF000_0000_F000_0004),
            (AtomicOp::Xor(0x3000_0000_3000_0005), 0xC000_0000_C000_0001),
            (AtomicOp::CompareSwap { expected: 1, new: 9 }, 0xC000_0000_C000_0001),
            (AtomicOp::CompareSwap { expected: 0xC000_0000_C000_0001, new: 9 }, 9),
        ];
        for (step, (op, after)) in steps.into_iter().enumerate() {
            assert_eq!(finish(ab.atomic(&theirs, offset, atomic(op))), value, "step {step}");
            value = after & mask;
            let (mut expected, mut found) = ([FILL; 32], [0; 32]);
            expected[offset as usize..][..width].copy_from_slice(&value.to_le_bytes()[..width]);
            words.read_at(0, &mut found).unwrap();
            assert_eq!(found, expected, "step {step} of width {width}");
        }
    }
}

pub fn peers_and_the_owner_never_lose_or_repeat_an_add(bed: &Bed) {
    let Pair { a, b, ab, .. } = &bed.pair();
    let second = bed.connect(a, b.engine.address());
    let counter = b.words(2);
    let each = bed.budget.blocks / 20;
    for (offset, add) in [(0, Atomic::u64(AtomicOp::Add(1))), (8, Atomic::u32(AtomicOp::Add(1)))] {
        let mut tickets: Vec<u64> = thread::scope(|scope| {
            let adders = [ab, ab, &second].map(|peer| {
                let theirs = remote(peer, &counter);
                scope.spawn(move || {
                    let adds: Vec<_> =
                        (0..each).map(|_| peer.atomic(&theirs, offset, add)).collect();
                    adds.into_iter().map(finish).collect::<Vec<_>>()
                })
            });
            let own: Vec<_> = (0..each).map(|_| counter.atomic(offset, add).unwrap()).collect();
            adders.into_iter().flat_map(|adder| adder.join().unwrap()).chain(own).collect()
        });
        tickets.sort_unstable();
        assert!(tickets.into_iter().eq(0..4 * each));
        assert_eq!(counter.load(offset).unwrap(), 4 * each);
    }
}

pub fn a_misaligned_or_outlying_atomic_is_refused(bed: &Bed) {
    let Pair { b, ab, .. } = &bed.pair();
    let words = b.blank(20);
    let theirs = remote(ab, &words);
    let (wide, narrow) = (Atomic::u64(AtomicOp::Swap(0)), Atomic::u32(AtomicOp::Swap(0)));
    for (offset, op) in [(4, wide), (2, narrow), (16, wide), (20, narrow), (u64::MAX - 7, wide)] {
        assert_eq!(ab.atomic(&theirs, offset, op).err().unwrap().kind(), ErrorKind::Invalid);
    }
    assert!(all_blank(&words));
}
