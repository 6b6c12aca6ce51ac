//! How a NIC addresses a region, and what a peer is told of that.

use serde::{Deserialize, Serialize};

use super::queues::Target;
use crate::{Error, Result};

/// How one device addresses a region.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Keys {
    /// The address of the first byte.
    pub base: u64,
    /// A chunk holds `1 << shift` bytes.
    pub shift: u8,
    /// One for each chunk.
    pub keys: Vec<u32>,
}

pub(super) trait Locate: Copy {
    /// The address and key of an offset, and how far that key goes on. An offset outside the region
    /// gives something that the NIC refuses.
    fn locate(self, offset: u64) -> (u64, u32, u64);
}

/// A region in one chunk, as nearly all are.
#[derive(Clone, Copy)]
pub(super) struct Whole(u64, u32);

impl Locate for Whole {
    #[inline(always)]
    fn locate(self, offset: u64) -> (u64, u32, u64) {
        (self.0.wrapping_add(offset), self.1, u64::MAX)
    }
}

impl Keys {
    #[inline]
    pub fn whole(&self) -> Option<Whole> {
        match self.keys[..] {
            [key] => Some(Whole(self.base, key)),
            _ => None,
        }
    }
}

impl Locate for &Keys {
    #[inline(always)]
    fn locate(self, offset: u64) -> (u64, u32, u64) {
        let chunk = offset.wrapping_shr(self.shift.into()) as usize;
        let key = if chunk < self.keys.len() { self.keys[chunk] } else { 0 };
        let last = 1u64.wrapping_shl(self.shift.into()).wrapping_sub(1);
        (self.base.wrapping_add(offset), key, (!offset & last).wrapping_add(1))
    }
}

/// A peer's region, through one of its devices.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct RemoteRegion {
    pub keys: Keys,
    /// The NIC may acknowledge a write before it is in memory, so a read has to follow.
    pub needs_flush: bool,
    /// Where that read goes, after a write of its own, if the region's GPU has a
    /// [scratch byte](super::scratch). The first release reads no further than the list of
    /// regions, so these follow it.
    #[serde(skip)]
    pub scratch: Option<Target>,
}

impl RemoteRegion {
    /// Makes a [`crate::Registration::key`] of every device's part.
    pub fn export(all: &[&Self]) -> Vec<u8> {
        let scratches: Vec<_> = all.iter().map(|region| region.scratch).collect();
        postcard::to_stdvec(&(all, scratches)).expect("plain data always serialises")
    }

    /// Picks one device's part of such a key.
    pub fn import(key: &[u8], device: usize) -> Result<Self> {
        let pick = |(all, rest): (Vec<Self>, &[u8])| {
            let scratch = match rest {
                [] => None,
                _ => *postcard::from_bytes::<Vec<Option<Target>>>(rest).ok()?.get(device)?,
            };
            Some(Self { scratch, ..all.into_iter().nth(device)? })
        };
        (postcard::take_from_bytes(key).ok().and_then(pick))
            .filter(|region| region.keys.shift < 64)
            .ok_or_else(|| Error::failed("the peer sent a malformed RDMA key"))
    }
}
