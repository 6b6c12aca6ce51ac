//! Symmetric registration: one handle names a buffer on every rank.

use std::ffi::c_void;
use std::sync::Arc;

use ferrywire::RemoteRegion;

use super::{Group, from_rank};
use crate::domain::region_name;
use crate::failure::{Failure, Result};
use crate::lock;
use crate::opaque::Opaque;
use crate::registration::{Buffer, Published};

pub struct Window {
    pub(super) local: Published,
    /// By rank. Their lengths may differ.
    pub(super) remotes: Vec<RemoteRegion>,
}

struct Entry {
    window: Arc<Opaque<Window>>,
    /// Which of the group's registrations made it, from 1: alike on every rank.
    serial: u64,
    users: usize,
    /// The least that any user has registered.
    shortest: u64,
    /// How much is sure to be registered still. The host may have mapped the rest anew, and a NIC
    /// would hold the old pages.
    reusable: u64,
}

#[derive(Default)]
pub(super) struct Windows {
    open: Vec<Entry>,
    made: u64,
}

impl Group {
    /// Registers `buffer` here and every other rank's there. Collective, even if `buffer` is an
    /// error. If each rank's is the start of one open window, that window serves again.
    pub fn register(&self, buffer: Result<Buffer>) -> Result<*mut c_void> {
        let windows = &mut *lock(&self.windows);
        let covering = |buffer: &Buffer| {
            let covers = |entry: &&Entry| {
                let region = &entry.window.local.region;
                region.as_ptr() as usize == buffer.address && entry.reusable >= buffer.len
            };
            windows.open.iter().rev().find(covers).map_or(0, |entry| entry.serial)
        };
        let (buffer, serials) = self.agree(buffer, covering)?;
        let is_shared = |entry: &&mut Entry| serials.iter().all(|&serial| serial == entry.serial);
        if let Some(entry) = windows.open.iter_mut().find(is_shared) {
            entry.users += 1;
            entry.shortest = entry.shortest.min(buffer.len);
            return Ok(entry.window.as_ptr());
        }

        // Any window may be given as a signal's.
        let local = Published::for_signals(&self.domain, &buffer);
        let (local, numbers) = self.agree(local, |local| local.number)?;
        // Also a barrier: no rank may deregister while another is still looking it up.
        let (remotes, _) = self.agree(self.look_up(&numbers), |_| 0)?;
        let window = Arc::new(Opaque::new(Window { local, remotes }));
        let handle = window.as_ptr();
        windows.made += 1;
        let (serial, len) = (windows.made, buffer.len);
        windows.open.push(Entry { window, serial, users: 1, shortest: len, reusable: len });
        Ok(handle)
    }

    fn look_up(&self, numbers: &[u64]) -> Result<Vec<RemoteRegion>> {
        let asked = self.peers().zip(numbers);
        let asked: Vec<_> = asked.map(|(peer, &it)| peer.start_lookup(&region_name(it))).collect();
        let answers = asked.into_iter().map(|lookup| lookup?.wait(None)).enumerate();
        answers.map(|(rank, answer)| answer.map_err(from_rank(rank))).collect()
    }

    /// Undoes one registration, on this rank alone.
    pub fn deregister(&self, handle: *mut c_void) -> Result<()> {
        let open = &mut lock(&self.windows).open;
        let index = open.iter().position(|entry| entry.window.as_ptr() == handle);
        let index = index.ok_or_else(|| Failure::misuse("the group has no such window"))?;
        open[index].users -= 1;
        // The handle does not tell which of its users has left.
        open[index].reusable = open[index].shortest;
        if open[index].users == 0 {
            open.remove(index);
        }
        Ok(())
    }
}
