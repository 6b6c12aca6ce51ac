//! The buffers that one end lends to the other, for packed transfers and for files.

use std::collections::BTreeSet;

use crate::limits::LARGEST_GPU_BUFFER;
use crate::wire::control::OperationId;

/// Two for each pair of eight GPUs. The engine limits their bytes.
pub const MOST_LENT: usize = 128;

/// What is under way through the buffers of files.
#[derive(Default)]
pub struct Files {
    /// This end's transfers, each with an operation that one of its steps has started.
    pub steps: Vec<(OperationId, OperationId)>,
    /// The peer's requests that a disk has yet to answer.
    pub serving: usize,
}

#[derive(Default)]
pub struct Buffers {
    lent: BTreeSet<u64>,
    /// Those that are being made.
    promised: usize,
}

impl Buffers {
    /// Whether one of this size is to be made. If so, call [`Self::made`] in any case.
    pub fn promise(&mut self, len: u64) -> bool {
        let may_lend =
            (1..=LARGEST_GPU_BUFFER).contains(&len) && self.lent.len() + self.promised < MOST_LENT;
        self.promised += usize::from(may_lend);
        may_lend
    }

    pub fn made(&mut self, region: Option<u64>) {
        self.promised = self.promised.saturating_sub(1);
        self.lent.extend(region);
    }

    pub fn is_lent(&self, region: u64) -> bool {
        self.lent.contains(&region)
    }

    /// False if the region is no buffer, and so is not the peer's to give back.
    pub fn take_back(&mut self, region: u64) -> bool {
        self.lent.remove(&region)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peer_gets_a_bounded_number_and_gives_back_only_those() {
        let mut buffers = Buffers::default();
        assert!(!buffers.promise(0) && !buffers.promise(LARGEST_GPU_BUFFER + 1));
        assert_eq!((0..1000).filter(|_| buffers.promise(4096)).count(), MOST_LENT);
        buffers.made(Some(7));
        assert!(!buffers.promise(4096) && !buffers.take_back(8));
        assert!(buffers.take_back(7) && buffers.promise(4096));
    }
}
