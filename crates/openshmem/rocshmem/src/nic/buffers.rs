//! The table in which kernels find the keys of registered buffers.

use std::sync::Mutex;
use std::sync::atomic::Ordering::{Relaxed, Release};

use ferrywire::Result;
use ferrywire_shmem::raw::{invalid, lock};
use ferrywire_transport::verbs::mlx5::lent::Registered;

use super::layout::{Buffers, MOST_BUFFERS};
use crate::{Block, Memory};

pub struct BufferTable {
    /// What each of the table's entries holds.
    entries: Mutex<[Option<Registered>; MOST_BUFFERS]>,
    table: Block,
}

impl BufferTable {
    pub fn new(memory: Memory) -> Result<Self> {
        Ok(Self {
            entries: Mutex::new([const { None }; _]),
            table: memory.pinned(size_of::<Buffers>())?,
        })
    }

    pub fn address(&self) -> usize {
        self.table.address()
    }

    fn table(&self) -> &Buffers {
        // SAFETY: the block is pages of host memory, and any bytes are a valid table.
        unsafe { &*(self.address() as *const Buffers) }
    }

    pub fn add(&self, base: usize, len: usize, registered: Registered) -> Result<()> {
        let mut entries = lock(&self.entries);
        let index = (entries.iter().position(Option::is_none))
            .ok_or_else(|| invalid(format!("{MOST_BUFFERS} buffers are registered already")))?;
        let window = &self.table().windows[index];
        window.base.store(base as u64, Relaxed);
        window.address.store(registered.address, Relaxed);
        window.key.store(registered.local_key, Relaxed);
        window.len.store(len as u64, Release);
        self.table().count.fetch_max(index as u64 + 1, Release);
        entries[index] = Some(registered);
        Ok(())
    }

    pub fn remove(&self, base: usize) {
        for (entry, window) in lock(&self.entries).iter_mut().zip(&self.table().windows) {
            if entry.is_some() && window.base.load(Relaxed) == base as u64 {
                window.len.store(0, Release);
                *entry = None;
            }
        }
    }
}
