//! Memory that a same-host peer can map.

use crate::Result;
use ferrywire_gpu::Pins;
use ferrywire_sys::Fd;
use ferrywire_sys::mapping::Mapping;

/// Zeroed, page-aligned memory in a file of its own. It stays mapped in a forked child.
pub struct Segment {
    mapping: Mapping,
    pins: Pins,
    pub(super) file: Fd,
    pub(super) len: u64,
    peers_may_write: bool,
}

impl Segment {
    /// Reserves every page, or says how many bytes are free.
    pub fn allocate(len: u64, peers_may_write: bool) -> Result<Self> {
        let (mapping, file) = Mapping::create(c"ferrywire-region", len, peers_may_write)?;
        Ok(Self { mapping, pins: Pins::default(), file, len, peers_may_write })
    }

    #[inline]
    pub fn address(&self) -> *mut u8 {
        self.mapping.address()
    }

    /// The addresses of the bytes that were asked for.
    pub fn range(&self) -> std::ops::Range<usize> {
        let start = self.address().addr();
        start..start + self.len as usize
    }

    /// What is pinned for GPUs, and the mapping that it is part of.
    pub fn pins(&self) -> (&Pins, &Mapping) {
        (&self.pins, &self.mapping)
    }

    pub fn peers_may_write(&self) -> bool {
        self.peers_may_write
    }
}
