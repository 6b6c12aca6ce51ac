//! A region's registrations, and the key that a peer gets for them.

use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};

use serde::{Deserialize, Serialize};

use super::location::left_to_the_stream;
use super::{Keyed, Nic, Registered};
use crate::coverage::Coverage;
use crate::{Error, ErrorKind, Memory, Registration, Result};
use ferrywire_sys::sync::lock;

#[derive(Serialize, Deserialize)]
pub struct RegionKey {
    pub len: u64,
    /// The length of every part but the last.
    pub part: u64,
    /// It is GPU memory, where a NIC's acknowledgement does not prove placement.
    pub on_device: bool,
    /// The library's keys, by port and then by part. A port that lacks the region has none.
    pub keys: Vec<Vec<Vec<u8>>>,
}

/// A region on one NIC, part by part.
pub struct OnNic<R> {
    pub parts: Vec<R>,
    pub keys: Arc<[Vec<u8>]>,
}

type Register<R> = Box<dyn Fn(usize) -> Result<OnNic<R>> + Send + Sync>;

pub struct Region<R: Send + Sync> {
    pub address: usize,
    len: u64,
    /// The length of every part but the last.
    pub part: u64,
    /// Which GPU it is on.
    pub gpu: Option<usize>,
    pub coverage: Coverage<OnNic<R>>,
    /// Registers it on a port.
    register: Register<R>,
    distances: Vec<u8>,
    retired: Arc<Retired>,
}

pub fn register<N: Nic>(
    nics: &[Arc<N>],
    memory: &Memory,
    part: u64,
    retired: &Arc<Retired>,
) -> Result<Option<Box<dyn Registration>>> {
    let reaches: Vec<_> = nics.iter().map(|nic| nic.reach(memory)).collect();
    let register = {
        let (nics, memory, retired) = (nics.to_vec(), memory.clone(), Arc::clone(retired));
        Box::new(move |port: usize| register_on(&nics[port], port, &memory, part, &retired))
    };
    let region = Region {
        address: memory.address,
        len: memory.len,
        part,
        gpu: memory.device.as_ref().map(|device| device.gpu_id()),
        coverage: Coverage::new(nics.len()),
        register,
        distances: reaches.iter().map(|reach| reach.distance).collect(),
        retired: Arc::clone(retired),
    };
    match region.coverage.fill(memory, &reaches, &region.register) {
        Ok(()) => Ok(Some(Box::new(region))),
        Err(why) if why.kind() == ErrorKind::Absent => {
            tracing::debug!("a region's transfers go as messages: {why}");
            Ok(None)
        }
        Err(error) => Err(error),
    }
}

fn register_on<N: Nic>(
    nic: &Arc<N>,
    port: usize,
    memory: &Memory,
    part: u64,
    retired: &Retired,
) -> Result<OnNic<Registered<N>>> {
    let keyed = (0..memory.len).step_by(part as usize).map(|offset| {
        let len = part.min(memory.len - offset);
        retired.avoid::<N>(port, len, || nic.register(memory, offset, len as usize))
    });
    let (parts, keys): (Vec<_>, Vec<_>) = keyed.collect::<std::result::Result<_, Error>>()?;
    Ok(OnNic { parts, keys: keys.into() })
}

impl<R: Send + Sync + 'static> Registration for Region<R> {
    fn key(&self) -> Vec<u8> {
        let keys = self.coverage.iter().map(|nic| nic.map_or(Vec::new(), |nic| nic.keys.to_vec()));
        let (len, part, on_device) = (self.len, self.part, self.gpu.is_some());
        let key = RegionKey { len, part, on_device, keys: keys.collect() };
        postcard::to_stdvec(&key).unwrap_or_default()
    }

    fn covers(&self, port: usize) -> bool {
        self.coverage.get(port).is_some()
    }

    fn extend(&self, port: usize) -> Result<()> {
        self.coverage.extend(port, || (self.register)(port))
    }

    fn distances(&self) -> Vec<u8> {
        self.distances.clone()
    }
}

impl<R: Send + Sync> Drop for Region<R> {
    fn drop(&mut self) {
        for (port, nic) in self.coverage.iter().enumerate() {
            for (index, key) in nic.iter().flat_map(|nic| nic.keys.iter()).enumerate() {
                self.retired.add(port, key, self.part.min(self.len - index as u64 * self.part));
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
        attempt: impl Fn() -> Result<Keyed<N>>,
    ) -> Result<Keyed<N>> {
        let mut held = Vec::new();
        while held.len() < Self::ATTEMPTS {
            let (registered, key) = attempt()?;
            if !self.reopens(port, &key, len) {
                return Ok((registered, key));
            }
            held.push(registered);
        }
        Err(left_to_the_stream(&format!("port {port}"), "its NIC gives only closed regions' keys"))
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
