//! Writes and reads: sizes, batches, memory kinds, and that success means delivered.

use ferrywire::{Block, Peer, Region};
use ferrywire_verify::{GUARD, Landing, Pattern, blank};

use crate::{Bed, Memory, Pair, Side, all_blank, finish, remote, scattered, whole};

/// Lengths on both sides of every likely threshold, up to `largest`.
pub(super) fn sizes(largest: u64) -> impl Iterator<Item = u64> {
    let edges = [8, 64, 256, 1 << 10, 4 << 10, 16 << 10, 64 << 10, 1 << 20];
    let around = edges.into_iter().flat_map(|edge| [edge - 1, edge, edge + 1]);
    [0, 1, 2, 3, 4].into_iter().chain(around).filter(move |&len| len < largest).chain([largest + 1])
}

/// Writes `blocks` from `near` to `far`, then reads them back, checking each and its guards.
#[track_caller]
pub fn there_and_back(near: &Side, peer: &Peer, far: &Side, blocks: &[Block], len: u64) {
    let pattern = Pattern::new(len);
    let source = near.painted(pattern, len);
    let target = far.blank(len);
    let back = near.blank(len);
    let theirs = remote(peer, &target);
    let total: u64 = blocks.iter().map(|block| block.len).sum();
    let check = |region: &Region, at: fn(&Block) -> u64| {
        for block in blocks {
            let landing = Landing::new(pattern, block.local, at(block), block.len);
            landing.guarded(GUARD).check(region).unwrap();
        }
    };
    assert_eq!(finish(peer.write(&source, &theirs, blocks)), total);
    check(&target, |block| block.remote);
    assert_eq!(finish(peer.read(&back, &theirs, blocks)), total);
    check(&back, |block| block.local);
}

pub fn every_size_is_written_and_read_at_odd_offsets(bed: &Bed) {
    let Pair { a, b, ab, .. } = &bed.pair();
    let room = bed.budget.bytes + 4 * GUARD;
    let pattern = Pattern::new(1);
    let source = a.painted(pattern, room);
    let target = b.blank(room);
    let back = a.blank(room);
    let theirs = remote(ab, &target);
    // Lengths only grow, so each payload covers the last, and its source offset makes it differ.
    for (len, from) in sizes(bed.budget.bytes).zip(1..) {
        let (there, here) = (GUARD + 3, GUARD + 5);
        assert_eq!(finish(ab.write(&source, &theirs, &[Block::new(from, there, len)])), len);
        Landing::new(pattern, from, there, len).guarded(GUARD).check(&target).unwrap();
        assert_eq!(finish(ab.read(&back, &theirs, &[Block::new(here, there, len)])), len);
        Landing::new(pattern, from, here, len).guarded(GUARD).check(&back).unwrap();
    }
}

pub fn either_side_moves_scattered_blocks(bed: &Bed) {
    let Pair { a, b, ab, ba } = &bed.pair();
    for (count, longest) in [(200, 300), (24, bed.budget.bytes / 24)] {
        let (blocks, len) = scattered(longest, count, longest);
        there_and_back(a, ab, b, &blocks, len);
        there_and_back(b, ba, a, &blocks, len);
    }
}

pub fn a_batch_far_deeper_than_any_queue_arrives_whole(bed: &Bed) {
    let Pair { a, b, ab, .. } = &bed.pair();
    let (blocks, len) = scattered(2, bed.budget.blocks, 24);
    there_and_back(a, ab, b, &blocks, len);
}

pub fn registered_and_allocated_memory_mix(bed: &Bed) {
    let Pair { mut a, mut b, ab, .. } = bed.pair();
    let (blocks, len) = scattered(3, 16, bed.budget.bytes / 32);
    for kinds in [[Memory::Registered, Memory::Allocated], [Memory::Allocated, Memory::Registered]]
    {
        [a.memory, b.memory] = kinds;
        there_and_back(&a, &ab, &b, &blocks, len);
    }
}

pub fn an_engine_connects_to_itself(bed: &Bed) {
    let side = bed.first(&[]);
    let dialled = bed.connect(&side, side.engine.address());
    let (blocks, len) = scattered(4, 16, bed.budget.bytes / 32);
    there_and_back(&side, &dialled, &side, &blocks, len);
    there_and_back(&side, &side.other_end(&dialled), &side, &blocks, len);
}

pub fn blocks_merge_only_when_adjacent_on_both_sides(bed: &Bed) {
    let Pair { a, b, ab, .. } = &bed.pair();
    let pattern = Pattern::new(5);
    let source = a.painted(pattern, 8192);
    let target = b.blank(8192);
    let run = (0..16).map(|index| Block::new(100 * index, 100 + 100 * index, 100));
    let blocks: Vec<Block> = run
        .chain([Block::new(1600, 2000, 100), Block::new(1700, 2100, 0)])
        .chain([Block::new(3000, 2100, 100), Block::new(2900, 1900, 100)])
        .collect();
    assert_eq!(finish(ab.write(&source, &remote(ab, &target), &blocks)), 1900);
    Landing::new(pattern, 0, 100, 1600).guarded(GUARD).check(&target).unwrap();
    for block in &blocks[16..] {
        Landing::new(pattern, block.local, block.remote, block.len).check(&target).unwrap();
    }
}

pub fn empty_batches_blocks_and_regions_move_nothing(bed: &Bed) {
    let Pair { a, b, ab, .. } = &bed.pair();
    for len in [0, 4096] {
        let local = a.painted(Pattern::new(6), len);
        let target = b.blank(len);
        let theirs = remote(ab, &target);
        assert_eq!(theirs.len(), len);
        for blocks in [&[][..], &[Block::new(0, 0, 0), Block::new(len, len, 0)]] {
            assert_eq!(finish(ab.write(&local, &theirs, blocks)), 0);
            assert_eq!(finish(ab.read(&local, &theirs, blocks)), 0);
        }
        assert_eq!(finish(ab.put(&[], &theirs, len)), 0);
        assert!(all_blank(&target));
        Landing::new(Pattern::new(6), 0, 0, len).check(&local).unwrap();
    }
}

pub fn a_put_takes_unregistered_bytes_before_it_returns(bed: &Bed) {
    let Pair { b, ab, .. } = &bed.pair();
    let target = b.blank(bed.budget.bytes + 4 * GUARD);
    let theirs = remote(ab, &target);
    let mut stack = [0; 1025];
    let mut heap = vec![0; bed.budget.bytes as usize + 1];
    for len in sizes(bed.budget.bytes) {
        let pattern = Pattern::new(len);
        let bytes = stack.get_mut(..len as usize).unwrap_or(&mut heap[..len as usize]);
        pattern.fill(0, bytes);
        let transfer = ab.put(bytes, &theirs, GUARD + 1);
        std::hint::black_box(bytes).fill(0);
        assert_eq!(finish(transfer), len);
        Landing::new(pattern, 0, GUARD + 1, len).guarded(GUARD).check(&target).unwrap();
    }
}

pub fn a_write_has_landed_when_it_succeeds(bed: &Bed) {
    let Pair { a, b, ab, .. } = &bed.pair();
    let len = bed.budget.bytes / 8;
    let (source, target) = (a.blank(len), b.blank(len));
    let theirs = remote(ab, &target);
    for round in 0..bed.budget.rounds {
        let pattern = Pattern::new(7).in_round(round);
        pattern.paint(&source).unwrap();
        finish(ab.write(&source, &theirs, &whole(len)));
        // The end first: it is what would still be on its way.
        Landing::new(pattern, len - 64, len - 64, 64).check(&target).unwrap();
        Landing::new(pattern, 0, 0, len).check(&target).unwrap();
    }
}

/// A late or repeated packet must not land in memory that its transfer has given back.
pub fn a_destination_refilled_on_completion_stays_as_refilled(bed: &Bed) {
    let Pair { a, b, ab, .. } = &bed.pair();
    let pattern = Pattern::new(8);
    let len = 20_000;
    let (near, far) = (a.painted(pattern, len), b.painted(pattern, len));
    let far_source = remote(ab, &far);
    let mut refilled = Vec::new();
    for _ in 0..bed.budget.rounds.min(32) / 2 {
        let (target, back) = (b.blank(len), a.blank(len));
        let write = ab.write(&near, &remote(ab, &target), &whole(len));
        let read = ab.read(&back, &far_source, &whole(len));
        for (transfer, destination) in [(write, target), (read, back)] {
            finish(transfer);
            Landing::new(pattern, 0, 0, len).check(&destination).unwrap();
            blank(&destination).unwrap();
            refilled.push(destination);
        }
    }
    super::let_stragglers_land(bed);
    assert!(refilled.iter().all(all_blank));
}

pub fn counters_tell_what_each_peer_moved(bed: &Bed) {
    let Pair { a, b, ab, ba } = &bed.pair();
    let idle = bed.connect(a, b.engine.address());
    let (local, target) = (a.blank(5000), b.blank(5000));
    let theirs = remote(ab, &target);
    finish(ab.write(&local, &theirs, &whole(5000)));
    finish(ab.read(&local, &theirs, &whole(300)));
    let stats = ab.stats();
    assert_eq!((&*stats.address, stats.transport), (ab.address(), bed.transport()));
    let counters = stats.counters;
    assert_eq!((counters.bytes_written, counters.bytes_read), (5000, 300));
    assert_eq!((counters.transfers, counters.failures, counters.in_flight), (2, 0, 0));
    finish(ab.notify(b"counted"));
    crate::next_notification(b);
    assert_eq!(ab.stats().counters.notifications_sent, 1);
    assert_eq!(ba.stats().counters.notifications_received, 1);
    assert_eq!(idle.stats().counters.bytes_written, 0);
    assert_eq!(a.engine.stats().len(), 2);
}
