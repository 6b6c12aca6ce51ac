use std::cell::Cell;
use std::collections::VecDeque;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::Span;

fn empty_ring() -> Box<Ring> {
    // SAFETY: all zeroes is an empty ring.
    unsafe { Box::new_zeroed().assume_init() }
}

/// Cuts `bytes` into spans of these lengths.
fn spans(bytes: &mut [u8], lens: &[usize]) -> Vec<Span> {
    let mut address = bytes.as_mut_ptr();
    let cut = |&len: &usize| {
        address = address.wrapping_add(len);
        Span { address: address.wrapping_sub(len), len }
    };
    lens.iter().map(cut).collect()
}

struct Ends {
    ring: Box<Ring>,
    writer: Writer,
    reader: Reader,
    bells: Cell<u32>,
}

impl Ends {
    /// Starts just before both counters wrap.
    fn new() -> Self {
        let start = RingIndex { slots: u32::MAX - 20, bulk: 0u32.wrapping_sub(3 * STEP as u32) };
        let ring = empty_ring();
        let mut writer = Writer::default();
        let mut reader = Reader::default();
        writer.index = start;
        writer.freed = start;
        reader.index = start;
        reader.published = start;
        ring.freed.0.store(start.pack(), Relaxed);
        for behind in 1..=SLOTS {
            let index = RingIndex { slots: start.slots - behind, bulk: 0 };
            ring.slot(index)
                .header
                .store(Entry { kind: Kind::Inline, len: 1 }.header(index), Relaxed);
        }
        Self { ring, writer, reader, bells: Cell::new(0) }
    }

    fn write(&mut self, bytes: &mut [u8], head: usize, body: &[usize]) -> crate::Result<usize> {
        let (head, rest) = bytes.split_at_mut(head);
        let wake = || self.bells.update(|bells| bells + 1);
        // SAFETY: the spans lie in `bytes`.
        unsafe { self.writer.write(&self.ring, head, &spans(rest, body), wake) }
    }

    fn read(&mut self, body: &[usize], spill: usize) -> crate::Result<Vec<u8>> {
        let len: usize = body.iter().sum();
        let mut bytes = vec![0xEE; len + spill];
        let (front, spill) = bytes.split_at_mut(len);
        let wake = || self.bells.update(|bells| bells + 1);
        // SAFETY: the spans lie in `bytes`.
        let count = unsafe { self.reader.read(&self.ring, &spans(front, body), spill, wake) }?;
        assert!(bytes[count..].iter().all(|&byte| byte == 0xEE), "wrote past its count");
        bytes.truncate(count);
        Ok(bytes)
    }
}

fn length() -> impl Strategy<Value = usize> {
    prop_oneof![4 => 0..70usize, 2 => 0..600usize, 1 => 0..9000usize, 1 => 0..150_000usize]
}

/// Whether it is a write, its head or spill, its body, and how often it is repeated.
fn call() -> impl Strategy<Value = (bool, usize, Vec<usize>, usize)> {
    let repeats = prop_oneof![6 => Just(1), 1 => 1..300usize];
    (any::<bool>(), length(), prop::collection::vec(length(), 0..4), repeats)
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 48, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
    })]

    #[test]
    fn the_ring_is_a_queue_of_bytes(calls in prop::collection::vec(call(), 1..80)) {
        let mut ends = Ends::new();
        let mut model = VecDeque::<u8>::new();
        let mut sent = 0;
        let mut payload: Vec<u8> = (0..700_000u32).map(|i| (i % 233) as u8).collect();
        for (is_write, edge, body, repeats) in calls {
            let len = edge + body.iter().sum::<usize>();
            for _ in 0..repeats.min(1 + 400_000 / (len + 1)) {
                if is_write {
                    let has_room = ends.writer.prepare_sleep(&ends.ring).unwrap();
                    let bytes = &mut payload[sent % 233..][..len];
                    let count = ends.write(bytes, edge, &body).unwrap();
                    prop_assert!(count > 0 || len == 0 || !has_room);
                    prop_assert!(has_room || !model.is_empty(), "an empty ring is full");
                    model.extend(&bytes[..count]);
                    sent += count;
                } else {
                    let bytes = ends.read(&body, edge).unwrap();
                    let least = model.len().min(len - edge).max(model.len().min(len).min(1));
                    prop_assert!((least..=model.len()).contains(&bytes.len()));
                    prop_assert!(model.drain(..bytes.len()).eq(bytes));
                }
                prop_assert_eq!(ends.reader.is_ready(&ends.ring), !model.is_empty());
            }
        }
    }

    #[test]
    fn any_header_is_refused_or_stays_within_the_ring(kind in 0..5u64, len in length(), lap in 0..3u32) {
        let mut index = Ends::new().reader.index;
        index.bulk += lap * STEP as u32;
        let bounds = [0, INLINE, BULK - index.bulk_offset(), BULK - index.bulk_offset(), 0];
        let is_valid = (1..=bounds[kind as usize]).contains(&len);
        prop_assert_eq!(Entry::parse(kind << 24 | len as u64, index).is_some(), is_valid);
    }
}

#[test]
fn a_small_frame_takes_one_cache_line() {
    let mut ends = Ends::new();
    let start = ends.writer.index;
    assert_eq!(ends.write(&mut [1; 56], 40, &[8, 8]).unwrap(), 56);
    assert_eq!(ends.writer.index.since(start).pack(), RingIndex { slots: 1, bulk: 0 }.pack());
}

#[test]
fn a_body_is_kept_out_of_the_spill_unless_nothing_else_can_be_read() {
    let mut ends = Ends::new();
    for head in [30, 1000] {
        ends.write(&mut [1; 6000], head, &[5000]).unwrap();
        assert_eq!(ends.read(&[], 9000).unwrap().len(), head);
        assert_eq!(ends.read(&[1000], 9000).unwrap().len(), 1000);
        assert_eq!(ends.read(&[], 9000).unwrap().len(), 4000);
    }
}

#[test]
fn the_bell_rings_once_and_only_for_a_sleeper() {
    let mut ends = Ends::new();
    ends.write(&mut [1], 1, &[]).unwrap();
    assert_eq!((ends.read(&[], 9).unwrap().len(), ends.bells.get()), (1, 0));
    assert!(!ends.reader.prepare_sleep(&ends.ring));
    while ends.write(&mut [1], 1, &[]).unwrap() > 0 {}
    assert_eq!(ends.bells.get(), 1);
    assert!(!ends.writer.prepare_sleep(&ends.ring).unwrap());
    ends.read(&[], 1000).unwrap();
    assert_eq!(ends.bells.get(), 2);
}

#[test]
fn a_corrupt_header_or_credit_is_an_error() {
    let mut ends = Ends::new();
    let index = ends.reader.index;
    let too_long = Entry { kind: Kind::Inline, len: INLINE + 1 };
    ends.ring.slot(index).header.store(too_long.header(index), Relaxed);
    assert!(ends.read(&[], 100).is_err());
    for (slots, bulk) in [(1, 0), (0, 64), (0, u32::MAX)] {
        let lie = RingIndex { slots: index.slots + slots, bulk: index.bulk.wrapping_add(bulk) };
        ends.ring.freed.0.store(lie.pack(), Relaxed);
        assert!(ends.writer.prepare_sleep(&ends.ring).is_err());
    }
}
