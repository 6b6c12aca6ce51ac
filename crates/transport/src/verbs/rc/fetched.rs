//! Where the old values of a link's additions land, and wait to be taken.

use std::sync::Arc;

use crate::Result;
use crate::verbs::buffers::Buffers;
use crate::verbs::device::Device;
use crate::verbs::sys::Sge;

const WORD: usize = size_of::<u64>();
/// They fill the smallest page.
const SLOTS: usize = 4096 / WORD;

/// A ring of words. Drop it after the queue pair.
pub(super) struct Fetched {
    words: Buffers,
    oldest: usize,
    count: usize,
}

impl Fetched {
    pub fn new(device: &Arc<Device>) -> Result<Self> {
        Ok(Self { words: Buffers::new(device, SLOTS, WORD)?, oldest: 0, count: 0 })
    }

    /// The next word, unless all are in use.
    pub fn vacant(&self) -> Option<Sge> {
        (self.count < SLOTS).then(|| self.words.segment((self.oldest + self.count) % SLOTS, WORD))
    }

    /// That word has been given to the NIC.
    pub fn occupy(&mut self) {
        self.count += 1;
    }

    /// Frees the oldest word, whose request is complete.
    pub fn take(&mut self) -> Option<u64> {
        self.count = self.count.checked_sub(1)?;
        let word = self.words.slot(self.oldest).cast::<u64>();
        self.oldest = (self.oldest + 1) % SLOTS;
        // SAFETY: the word is aligned, and the ring's own. A device that reports atomics stores it
        // in the host's byte order.
        Some(unsafe { word.read_volatile() })
    }
}
