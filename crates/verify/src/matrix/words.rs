//! Cases about single words: atomics, and signals under load or in error.

use std::collections::VecDeque;

use ferrywire::{Atomic, AtomicOp, Block, ErrorKind, Region, Then};

use super::fixture::{MARGIN, Ring, SIGNALS_LEN};
use crate::runner::{Rank, Stop};
use crate::{FILL, GUARD, Landing};

const STRESS_PUTS: u64 = 10_000;
const STRESS_LEN: u64 = 256;
const STRESS_WINDOW: u64 = 16;
const ADDS: u64 = 64;

#[track_caller]
fn expect(what: &str, found: u64, expected: u64) -> Result<(), Stop> {
    if found == expected {
        return Ok(());
    }
    Err(Stop::failed(format!("{what} is {found:#x}, not {expected:#x}")))
}

fn word_at(region: &Region, offset: u64) -> Result<u64, Stop> {
    let mut bytes = [0; 8];
    region.read_at(offset, &mut bytes)?;
    Ok(u64::from_le_bytes(bytes))
}

/// Each operation in both widths, then adds from all contexts at once.
pub(super) fn atomics(rank: &Rank, ring: &Ring<'_>) -> Result<(), Stop> {
    const TOP: u64 = 1 << 40;
    let wide = 0;
    let narrow = 8;
    let counter = 16;
    ring.destination.write_at(0, &[0; 24])?;
    rank.barrier()?;
    let start = |turn: u64, offset, op| {
        let context = ring.context(turn as usize);
        match context.peer.atomic(&context.destination, offset, op) {
            Err(error) if error.kind() == ErrorKind::Unsupported => {
                Err(Stop::Skipped(error.to_string()))
            }
            other => Ok(other?),
        }
    };
    let what = format!("an atomic on rank {}", ring.next);
    let steps = [
        (AtomicOp::Swap(TOP | 0xFFFF_FFFE), 0),
        (AtomicOp::Add(7), TOP | 0xFFFF_FFFE),
        (AtomicOp::And(TOP | 4), TOP | 0x1_0000_0005),
        (AtomicOp::Or(0x30), TOP | 4),
        (AtomicOp::Xor(0x11), TOP | 0x34),
        (AtomicOp::CompareSwap { expected: 1, new: 2 }, TOP | 0x25),
        (AtomicOp::CompareSwap { expected: TOP | 0x25, new: TOP | 9 }, TOP | 0x25),
        (AtomicOp::Load, TOP | 9),
    ];
    for ((op, old), turn) in steps.into_iter().zip(0..) {
        let found = rank.finish(&what, &start(turn, wide, Atomic::u64(op))?)?;
        expect(&format!("the old value of the 64-bit {op:x?}"), found, old)?;
        let found = rank.finish(&what, &start(turn, narrow, Atomic::u32(op))?)?;
        expect(&format!("the old value of the 32-bit {op:x?}"), found, old & 0xFFFF_FFFF)?;
    }
    let adds = (0..ADDS).map(|turn| start(turn, counter, Atomic::u64(AtomicOp::Add(1))));
    let mut tickets = Vec::new();
    for add in adds.collect::<Result<Vec<_>, _>>()? {
        tickets.push(rank.finish(&what, &add)?);
    }
    tickets.sort_unstable();
    if !tickets.iter().copied().eq(0..ADDS) {
        return Err(Stop::failed(format!("{ADDS} adds of 1 saw these old values: {tickets:?}")));
    }
    rank.barrier()?;
    expect("the 64-bit word", word_at(ring.destination, wide)?, TOP | 9)?;
    expect("the 32-bit word with its neighbour", word_at(ring.destination, narrow)?, 9)?;
    expect("the counter", word_at(ring.destination, counter)?, ADDS)
}

pub(super) fn signal_stress(rank: &Rank, ring: &Ring<'_>) -> Result<(), Stop> {
    let len = STRESS_WINDOW * STRESS_LEN;
    prepare(rank, ring, len)?;
    let what = format!("a put with a signal to rank {}", ring.next);
    let mut window = VecDeque::new();
    for turn in 0..STRESS_PUTS {
        if let Some(oldest) = window.pop_front_if(|_| turn >= STRESS_WINDOW) {
            rank.finish(&what, &oldest)?;
        }
        let context = ring.context(turn as usize);
        let at = MARGIN + turn % STRESS_WINDOW * STRESS_LEN;
        let then = Then::signal(&context.signals, 0, Atomic::u64(AtomicOp::Add(1)));
        let block = [Block::new(at, at, STRESS_LEN)];
        window.push_back(context.peer.write_then(
            ring.source,
            &context.destination,
            &block,
            then,
        )?);
        // Rank 0 takes a long silence for a hang.
        if turn % 1000 == 999 {
            rank.barrier()?;
        }
    }
    window.iter().try_for_each(|transfer| rank.finish(&what, transfer).map(drop))?;
    rank.barrier()?;
    expect("the signal", ring.signals.load(0)?, STRESS_PUTS)?;
    let landing = Landing::new(ring.pattern(ring.previous, 0), MARGIN, MARGIN, len).guarded(GUARD);
    ring.check(landing, ring.destination, &format!("signal-stress from rank {}", ring.previous))
}

/// A signal that is misaligned or out of range is refused, and its data does not move.
pub(super) fn invalid_signal(rank: &Rank, ring: &Ring<'_>) -> Result<(), Stop> {
    prepare(rank, ring, 0)?;
    for (context, offset) in ring.contexts.iter().flat_map(|c| [(c, 4), (c, SIGNALS_LEN)]) {
        let then = Then::signal(&context.signals, offset, Atomic::u64(AtomicOp::Add(1)));
        let block = [Block::new(MARGIN, MARGIN, GUARD)];
        match context.peer.write_then(ring.source, &context.destination, &block, then) {
            Err(error) if error.kind() == ErrorKind::Invalid => {}
            Err(error) => return Err(error.into()),
            Ok(_) => return Err(Stop::failed(format!("a signal at offset {offset} was accepted"))),
        }
        rank.finish(format_args!("a flush to rank {}", ring.next), &context.peer.flush()?)?;
    }
    rank.barrier()?;
    expect("the signal", ring.signals.load(0)?, 0)?;
    let landing = Landing::new(ring.pattern(ring.previous, 0), MARGIN, MARGIN, 0).guarded(GUARD);
    ring.check(landing, ring.destination, &format!("a refused put from rank {}", ring.previous))
}

fn prepare(rank: &Rank, ring: &Ring<'_>, len: u64) -> Result<(), Stop> {
    let len = len + 2 * MARGIN;
    ring.source.write_at(0, &ring.pattern(rank.rank(), 0).bytes(0, len))?;
    ring.destination.write_at(0, &vec![FILL; len as usize])?;
    ring.signals.write_at(0, &[0; 8])?;
    rank.barrier()
}
