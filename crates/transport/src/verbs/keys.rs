//! How a NIC addresses a region, and what a peer is told of that.

use serde::de::DeserializeOwned;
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
///
/// The first release reads no further than the list of regions, so each field that is skipped here
/// follows that in a list of its own.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct RemoteRegion {
    pub keys: Keys,
    /// The NIC may acknowledge a write before it is in memory, so a read has to follow.
    pub needs_flush: bool,
    /// Where that read goes, after a write of its own, if the region's GPU has a
    /// [scratch byte](super::scratch).
    #[serde(skip)]
    pub scratch: Option<Target>,
    /// Whether it is known to be host memory, where a later message's completion is proof enough.
    #[serde(skip)]
    pub is_on_host: bool,
}

/// The shift of a device that does not have the region. Every release refuses such a key.
const UNCOVERED: u8 = 64;

impl RemoteRegion {
    /// Makes a [`crate::Registration::key`] of every device's part.
    pub fn export<'a>(parts: impl Iterator<Item = Option<&'a Self>>) -> Vec<u8> {
        let uncovered = Self {
            keys: Keys { base: 0, shift: UNCOVERED, keys: Vec::new() },
            needs_flush: false,
            scratch: None,
            is_on_host: false,
        };
        let all: Vec<_> = parts.map(|part| part.unwrap_or(&uncovered)).collect();
        let scratches: Vec<_> = all.iter().map(|region| region.scratch).collect();
        let on_host: Vec<_> = all.iter().map(|region| region.is_on_host).collect();
        postcard::to_stdvec(&(all, scratches, on_host)).expect("plain data always serialises")
    }

    /// Picks one device's part of such a key.
    pub fn import(key: &[u8], device: usize) -> Result<Self> {
        let pick = |(all, mut rest): (Vec<Self>, &[u8])| {
            let scratch = next_entry(&mut rest, device)?;
            let is_on_host = next_entry(&mut rest, device)?;
            Some(Self { scratch, is_on_host, ..all.into_iter().nth(device)? })
        };
        match postcard::take_from_bytes(key).ok().and_then(pick) {
            Some(region) if region.keys.shift < UNCOVERED => Ok(region),
            Some(region) if region.keys.shift == UNCOVERED => {
                Err(Error::failed("the peer has not registered the region with this link's NIC"))
            }
            _ => Err(Error::failed("the peer sent a malformed RDMA key")),
        }
    }
}

/// A device's entry in a key's next list, or the default if the key ends. `None` if it is malformed.
fn next_entry<T: DeserializeOwned + Default>(rest: &mut &[u8], device: usize) -> Option<T> {
    if rest.is_empty() {
        return Some(T::default());
    }
    let list: Vec<T>;
    (list, *rest) = postcard::take_from_bytes(rest).ok()?;
    list.into_iter().nth(device)
}
