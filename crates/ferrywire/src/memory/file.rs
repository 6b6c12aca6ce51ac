//! Regions that are files. They have no memory: only the copier's disk threads reach their bytes.

use std::sync::{Arc, Mutex};

use ferrywire_sys::file::File;
use ferrywire_sys::sync::lock;
use ferrywire_transport::{Block, Memory};

use super::local::{Owner, RegionCore, RegionFile, host_memory};
use crate::error::{Error, Result};
use crate::wire::control::FileShape;

/// No process has memory from here on, so the kernel would refuse a stray copy.
const NOWHERE: usize = 1 << 63;

impl RegionCore {
    /// A region of the first `len` bytes of a file, which need not exist yet.
    pub fn of_file(id: u64, name: &str, file: File, len: u64) -> Self {
        let nowhere = host_memory(std::ptr::without_provenance_mut(NOWHERE), len);
        let memory = Memory { locally_writable: file.is_writable, ..nowhere };
        let shape = FileShape { disk: file.disk, alignment: file.alignment };
        let mut region = Self::new(id, name, memory, Owner::Caller);
        region.file = Some(Box::new(RegionFile { shape, open: Mutex::new(Some(Arc::new(file))) }));
        region.is_file_backed = true;
        region
    }

    /// `None` unless it is a file, or a view of one.
    #[inline]
    pub fn file_shape(&self) -> Option<FileShape> {
        self.whole().file.as_ref().map(|file| file.shape)
    }

    /// Call it from inside the gate, and drop the file before leaving.
    pub fn open_file(&self) -> Option<Arc<File>> {
        lock(&self.whole().file.as_ref()?.open).clone()
    }

    /// Call once it is closed.
    pub fn close_file(&self) {
        drop(self.file.as_ref().and_then(|file| lock(&file.open).take()));
    }
}

/// Checks that blocks suit a file with `O_DIRECT`. `offset` gives a block's side in the file.
pub(crate) fn check_alignment(
    (name, shape): (&str, FileShape),
    blocks: &[Block],
    offset: fn(&Block) -> u64,
) -> Result<()> {
    let alignment = u64::from(shape.alignment);
    let is_misaligned =
        |it: &&Block| it.len > 0 && !(offset(it) | it.len).is_multiple_of(alignment);
    let Some(block) = blocks.iter().find(is_misaligned) else { return Ok(()) };
    Err(Error::invalid(format!(
        "{} bytes at offset {} of the file {name:?} are misaligned: with O_DIRECT, offsets and \
         lengths are multiples of {alignment}",
        block.len,
        offset(block),
    )))
}
