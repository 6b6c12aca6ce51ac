//! Where a GPU's kernels find host memory, which need not be where the CPU does.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use super::pieces::{Piece, Pieces};
use crate::Gpu;

/// The parts of some host memory that one GPU reaches. Those that ferrywire has pinned stay so
/// while this lives.
pub struct Reachable {
    pub(super) start: usize,
    pub(super) piece_log2: u32,
    pub(super) pieces: Vec<Piece>,
    pub(super) _pins: Option<Arc<Mutex<Pieces>>>,
}

impl Reachable {
    /// `None` unless the application has pinned all of `range`, with the right that a copy needs.
    /// Ask again for each copy, as the application may unpin it in between.
    pub fn if_pinned(gpu: Gpu, range: Range<usize>, is_written: bool) -> Option<Self> {
        let (first, last) = (range.start, range.last()?);
        let dialect = &gpu.driver.dialect;
        let _entered = gpu.enter().ok()?;
        let address = gpu.address_of_pinned(first).ok()?;
        // Two pinned ends may have pageable memory between them, unless they are of one allocation.
        let id = dialect.mapping_id(first).filter(|id| id[0] != 0)?;
        let is_whole = dialect.mapping_id(last) == Some(id)
            && gpu.address_of_pinned(last).ok()? == address + (last - first);
        (is_whole && dialect.allows_access(first, is_written)).then(|| Self {
            start: first,
            piece_log2: usize::BITS - 1,
            pieces: vec![Piece::At(address)],
            _pins: None,
        })
    }

    /// Where kernels find `address`, if they do, and for how many bytes that answer holds.
    #[inline]
    pub fn find(&self, address: usize) -> (Option<usize>, usize) {
        let (offset, piece_len) = (address - self.start, 1 << self.piece_log2);
        let within = offset & (piece_len - 1);
        match self.pieces[offset >> self.piece_log2] {
            Piece::At(found) => (Some(found + within), piece_len - within),
            _ => (None, piece_len - within),
        }
    }
}
