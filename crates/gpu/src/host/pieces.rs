//! Pinning a shared mapping piece by piece, as copies come to need it.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use ferrywire_sys::mapping::Mapping;
use ferrywire_sys::sync::lock;

use super::pin::Pin;
use super::reachable::Reachable;
use crate::Gpu;
use crate::releasing::UNPINNING;

/// 64 MiB, so that one driver call never takes long, however large the mapping is.
const PIECE_LOG2: u32 = 26;
/// What a smaller piece counts as, because each call has a cost of its own.
const LEAST_CHARGE: usize = 2 << 20;

/// The pinned pieces of one mapping. Nothing here waits for another thread's driver call.
#[derive(Default)]
pub struct Pins(Mutex<Option<Arc<Mutex<Pieces>>>>);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Piece {
    Untried,
    /// Another thread is pinning it, or that has failed.
    Unavailable,
    /// Kernels find it at this address.
    At(usize),
}

#[derive(Default)]
pub(super) struct Pieces {
    by_gpu: HashMap<usize, Vec<Piece>>,
    pins: Vec<Pin>,
    has_failed: bool,
}

impl Pins {
    /// What `gpu` reaches of `mapping`, after pinning the pieces that hold the `wanted` addresses
    /// for as long as `budget` has bytes left. After one failure it pins no more.
    pub fn reach(
        &self,
        gpu: Gpu,
        mapping: &Mapping,
        wanted: impl Iterator<Item = Range<usize>>,
        budget: &mut usize,
    ) -> Reachable {
        let shared = lock(&self.0).get_or_insert_default().clone();
        let (start, size) = (mapping.address().addr(), mapping.size());
        let count = size.div_ceil(1 << PIECE_LOG2);
        let mut pieces = lock(&shared).of(gpu, count).to_vec();
        let index_of = |address: usize| (address - start) >> PIECE_LOG2;
        let wanted = wanted.filter(|range| !range.is_empty());
        if pieces.contains(&Piece::Untried) {
            for index in wanted.flat_map(|range| index_of(range.start)..=index_of(range.end - 1)) {
                if *budget == 0 {
                    break;
                }
                if pieces[index] == Piece::Untried {
                    pieces[index] = pin_piece(&shared, gpu, mapping, index, budget);
                }
            }
        }
        Reachable { start, piece_log2: PIECE_LOG2, pieces, _pins: Some(shared) }
    }

    /// Has everything unpinned once no copy uses it. It does not wait.
    pub fn release(&self) {
        let pieces = lock(&self.0).take();
        drop(pieces);
    }
}

fn pin_piece(
    shared: &Mutex<Pieces>,
    gpu: Gpu,
    mapping: &Mapping,
    index: usize,
    budget: &mut usize,
) -> Piece {
    let count = mapping.size().div_ceil(1 << PIECE_LOG2);
    let mut pieces = lock(shared);
    let known = pieces.of(gpu, count)[index];
    if known != Piece::Untried {
        return known;
    }
    pieces.of(gpu, count)[index] = Piece::Unavailable;
    if pieces.has_failed {
        return Piece::Unavailable;
    }
    drop(pieces);

    let part = index << PIECE_LOG2..mapping.size().min((index + 1) << PIECE_LOG2);
    *budget = budget.saturating_sub(part.len().max(LEAST_CHARGE));
    match Pin::new(gpu, mapping, part) {
        Ok((pin, address)) => {
            let mut pieces = lock(shared);
            pieces.pins.push(pin);
            pieces.of(gpu, count)[index] = Piece::At(address);
            Piece::At(address)
        }
        Err(cause) => {
            tracing::debug!("{cause}; the CPU helps to copy this memory");
            lock(shared).has_failed = true;
            Piece::Unavailable
        }
    }
}

impl Pieces {
    fn of(&mut self, gpu: Gpu, count: usize) -> &mut [Piece] {
        self.by_gpu.entry(gpu.id()).or_insert_with(|| vec![Piece::Untried; count])
    }
}

impl Drop for Pieces {
    /// Unpinning can wait for running kernels, and this may be dropped under a lock.
    fn drop(&mut self) {
        let pins = std::mem::take(&mut self.pins);
        if !pins.is_empty() {
            UNPINNING.start(pins);
        }
    }
}
