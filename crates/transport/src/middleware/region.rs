//! A region's registrations, and the key that a peer gets for them.

use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};

use serde::{Deserialize, Serialize};

use super::{Keyed, Nic};
use crate::{Memory, Registration, Result};
use ferrywire_sys::sync::lock;

#[derive(Serialize, Deserialize)]
pub struct RegionKey {
    pub len: u64,
    /// The length of every part but the last.
    pub part: u64,
    /// It is GPU memory, where a NIC's acknowledgement does not prove placement.
    pub on_device: bool,
    /// The library's keys, by port and then by part.
    pub keys: Vec<Vec<Vec<u8>>>,
}

pub struct Region<R> {
    pub address: usize,
    pub key: RegionKey,
    /// By port and then by part.
    pub parts: Vec<Vec<R>>,
    distances: Vec<u8>,
    retired: Arc<Retired>,
}

pub fn register<N: Nic>(
    nics: &[Arc<N>],
    memory: &Memory,
    part: u64,
    retired: &Arc<Retired>,
) -> Result<Option<Box<dyn Registration>>> {
    let (mut parts, mut keys) = (Vec::new(), Vec::new());
    for (port, nic) in nics.iter().enumerate() {
        let mut keyed = Vec::new();
        for offset in (0..memory.len).step_by(part as usize) {
            let len = part.min(memory.len - offset) as usize;
            let attempt = || nic.register(memory, offset, len);
            let Some(fresh) = retired.avoid::<N>(port, len as u64, attempt)? else {
                return Ok(None);
            };
            keyed.push(fresh);
        }
        let (on_port, keys_on_port): (Vec<_>, Vec<_>) = keyed.into_iter().unzip();
        parts.push(on_port);
        keys.push(keys_on_port);
    }
    Ok(Some(Box::new(Region {
        address: memory.address,
        key: RegionKey { len: memory.len, part, on_device: memory.device.is_some(), keys },
        parts,
        distances: nics.iter().map(|nic| nic.distance(memory)).collect(),
        retired: Arc::clone(retired),
    })))
}

impl<R: Send + Sync + 'static> Registration for Region<R> {
    fn key(&self) -> Vec<u8> {
        postcard::to_stdvec(&self.key).unwrap_or_default()
    }

    fn distances(&self) -> Vec<u8> {
        self.distances.clone()
    }
}

impl<R> Drop for Region<R> {
    fn drop(&mut self) {
        let (len, part) = (self.key.len, self.key.part);
        for (port, keys) in self.key.keys.iter().enumerate() {
            for (index, key) in keys.iter().enumerate() {
                self.retired.add(port, key, part.min(len - index as u64 * part));
            }
        }
    }
}

/// The keys of closed regions. A NIC hands its keys out again, and one that came back for any of
/// the same addresses would open the new region to a holder of the old.
#[derive(Default)]
pub struct Retired {
    hasher: RandomState,
    history: Mutex<History>,
}

#[derive(Default)]
struct History {
    /// By a key's digest, the addresses that it has opened, oldest first.
    ranges: HashMap<u64, Vec<Range<u64>>>,
    /// The digest of each of those ranges, oldest first.
    order: VecDeque<u64>,
}

impl Retired {
    const REMEMBERED: usize = 1 << 18;
    const ATTEMPTS: usize = 16;

    fn lock(&self) -> MutexGuard<'_, History> {
        lock(&self.history)
    }

    /// The digest of the library's own part of a key to `len` bytes, and their addresses.
    fn split(&self, port: usize, key: &[u8], len: u64) -> (u64, Range<u64>) {
        let (base, own) = match key.split_first_chunk::<8>() {
            Some((base, own)) => (u64::from_le_bytes(*base), own),
            None => (0, key),
        };
        (self.hasher.hash_one((port, own)), base..base.saturating_add(len))
    }

    fn add(&self, port: usize, key: &[u8], len: u64) {
        let (digest, range) = self.split(port, key, len);
        let mut history = self.lock();
        let History { ranges, order } = &mut *history;
        ranges.entry(digest).or_default().push(range);
        order.push_back(digest);
        if order.len() > Self::REMEMBERED
            && let Some(oldest) = order.pop_front()
            && let Some(opened) = ranges.get_mut(&oldest)
        {
            opened.remove(0);
            if opened.is_empty() {
                ranges.remove(&oldest);
            }
        }
    }

    /// Whether the holder of a closed key would reach any of the `len` bytes that `key` opens.
    fn reopens(&self, port: usize, key: &[u8], len: u64) -> bool {
        let (digest, new) = self.split(port, key, len);
        let history = self.lock();
        let overlaps = |old: &Range<u64>| old.start < new.end && new.start < old.end;
        history.ranges.get(&digest).is_some_and(|opened| opened.iter().any(overlaps))
    }

    /// Registers until the key is new. Each used one is held meanwhile, so that the NIC moves on.
    fn avoid<N: Nic>(
        &self,
        port: usize,
        len: u64,
        attempt: impl Fn() -> Result<Option<Keyed<N>>>,
    ) -> Result<Option<Keyed<N>>> {
        let mut held = Vec::new();
        while held.len() < Self::ATTEMPTS {
            let Some((registered, key)) = attempt()? else { break };
            if !self.reopens(port, &key, len) {
                return Ok(Some((registered, key)));
            }
            held.push(registered);
        }
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use super::Retired;

    #[test]
    fn a_recycled_key_is_refused_for_any_address_that_it_opened() {
        let key = |base: u64, own: u64| [base.to_le_bytes(), own.to_le_bytes()].concat();
        let retired = Retired::default();
        retired.add(0, &key(1000, 7), 100);
        for (base, len) in [(1000, 100), (1099, 50), (950, 51), (1040, 1), (0, 5000)] {
            assert!(retired.reopens(0, &key(base, 7), len), "{len} bytes at {base}");
        }
        assert!(!retired.reopens(0, &key(1100, 7), 50));
        assert!(!retired.reopens(0, &key(950, 7), 50));
        assert!(!retired.reopens(0, &key(1000, 8), 100));
        assert!(!retired.reopens(1, &key(1000, 7), 100));
    }
}
