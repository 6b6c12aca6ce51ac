//! Steps between memory and files, and the queues in which they wait for their disk.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use ferrywire_sys::file::{self, File, Requests};
use ferrywire_sys::{Entered, Span};
use ferrywire_transport::{Block, Direction, Move, Place};

use super::staging::{Stage, Staging};
use crate::error::{Cause, Error, ErrorKind, Result};
use crate::memory::RegionCore;
use crate::pool;

/// Each names a disk, so that a slow one holds up only its own transfers.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum DiskQueue {
    /// Between this engine's memory and its files.
    Local(u64),
    /// This end's transfers with a peer, by the connection's serial number and each end's disk.
    Started(u64, Option<u64>, Option<u64>),
    /// That peer's requests. Its steps wait for these, and so must not take their threads.
    Served(u64, u64),
}

impl pool::Key for DiskQueue {
    fn width(self) -> usize {
        4
    }
}

/// Blocks whose `local` side is in memory, and whose `remote` side is in a file.
pub(crate) struct FileBlocks {
    pub memory: Arc<RegionCore>,
    pub file: Arc<RegionCore>,
    pub blocks: Vec<Block>,
}

/// Blocks whose two sides are kept alive.
struct Opened<'a> {
    part: &'a FileBlocks,
    /// Declared before the gates, so that a region's `close` is what closes it.
    file: Arc<File>,
    /// The disk cannot reach the memory: it is on a GPU, or is misaligned for `O_DIRECT`.
    is_staged: bool,
    _inside: [Entered<'a>; 2],
}

/// Writes or reads the files, and waits for that.
///
/// # Safety
/// The blocks lie within both regions, and the destinations are writable. They hold no more than
/// [`STAGED_BATCH`](crate::limits::STAGED_BATCH) bytes. Call it only on a thread of the disks' pool.
pub(crate) unsafe fn copy_with_files(
    staging: &Staging,
    direction: Direction,
    parts: &[FileBlocks],
) -> Result<()> {
    // SAFETY: the caller's contract.
    let step = || unsafe { copy(staging, direction, parts) };
    // A step that panics must still end, or a `close` would wait for it.
    catch_unwind(AssertUnwindSafe(step)).unwrap_or_else(|_| {
        let message = "a file's copy panicked; this is a bug in ferrywire";
        Err(Error::new(ErrorKind::System, message).because(Cause::Bug))
    })
}

/// # Safety
/// As for [`copy_with_files`].
unsafe fn copy(staging: &Staging, direction: Direction, parts: &[FileBlocks]) -> Result<()> {
    let opened = parts.iter().map(open).collect::<Result<Vec<_>>>()?;
    let staged = opened.iter().filter(|it| it.is_staged).map(|it| &*it.part.memory);
    let stage = staged.max_by_key(|memory| memory.memory.device.is_some());
    let stage = stage.map(|memory| staging.take_whole(memory)).transpose();
    let stage = stage.map_err(|cause| Error::system("cannot stage a file's bytes", cause))?;

    let is_write = direction == Direction::Write;
    let mut requests = Requests::new(is_write);
    let mut next = stage.as_ref().map_or(std::ptr::null_mut(), |stage| stage.span().address);
    let mut packed = Vec::new();
    for (index, Opened { part, file, is_staged, .. }) in opened.iter().enumerate() {
        packed.extend(is_staged.then_some((*part, next)));
        for block in &part.blocks {
            let mut memory = part.memory.span((block.local, block.len));
            if *is_staged {
                memory = Span { address: next, ..memory };
                next = next.wrapping_add(memory.len);
            }
            requests.push(file, index, block.remote, memory);
        }
    }
    // SAFETY: the caller's contract, the gates keep the memory alive, and the stage holds it all.
    let restage = || stage.iter().try_for_each(|it| unsafe { restage(it, &packed, is_write) });
    if is_write {
        restage()?;
    }
    // SAFETY: as above.
    unsafe { file::run(&mut requests.all) }.map_err(|(index, cause)| {
        let (verb, name) =
            (if is_write { "write" } else { "read" }, &parts[index].file.whole().name);
        Error::system(&format!("cannot {verb} the file {name:?}"), cause)
    })?;
    if is_write { Ok(()) } else { restage() }
}

fn open(part: &FileBlocks) -> Result<Opened<'_>> {
    let FileBlocks { memory, file, blocks } = part;
    let _inside = [enter(memory)?, enter(file)?];
    memory.check_mapping()?;
    let file = file.open_file().ok_or_else(|| file.closed_error())?;
    let is_aligned =
        |it: &Block| memory.at(it.local).addr().is_multiple_of(file.alignment as usize);
    let is_staged = memory.memory.device.is_some() || !blocks.iter().all(is_aligned);
    Ok(Opened { part, file, is_staged, _inside })
}

fn enter(region: &RegionCore) -> Result<Entered<'_>> {
    region.gate().enter().ok_or_else(|| region.closed_error())
}

/// Gathers each part's blocks, end to end, at its address in the stage, or scatters them from it.
///
/// # Safety
/// The blocks are in range, their memory is alive, and the stage has room for them.
unsafe fn restage(stage: &Stage, packed: &[(&FileBlocks, *mut u8)], gathers: bool) -> Result<()> {
    let gpu = |part: &FileBlocks| part.memory.memory.device.as_ref().map(|it| it.gpu_id());
    let cannot = |cause| Error::system("cannot copy the local region", cause);
    for run in packed.chunk_by(|one, next| gpu(one.0).is_some() && gpu(one.0) == gpu(next.0)) {
        let (FileBlocks { memory, blocks, .. }, address) = run[0];
        let Some(device) = &memory.memory.device else {
            let pieces = blocks.iter().map(|block| (block.local, block.len));
            let copied = match gathers {
                // SAFETY: the caller's contract.
                true => unsafe { memory.gather(pieces, address) },
                // SAFETY: as above.
                false => unsafe { memory.scatter(pieces, address) },
            };
            copied.map_err(cannot)?;
            continue;
        };
        let mut moves = Vec::<Move>::new();
        for &(part, address) in run {
            let pieces: Vec<_> = part.blocks.iter().map(|it| (it.local, it.len)).collect();
            super::jobs::add_moves(&mut moves, &part.memory, &pieces, address.addr(), !gathers);
        }
        let host = if stage.is_pinned() { Place::Pinned } else { Place::Pageable };
        let (from, to) = if gathers { (Place::Device, host) } else { (host, Place::Device) };
        // SAFETY: the caller's contract.
        unsafe { device.copy(&moves, from, to) }.map_err(cannot)?;
    }
    Ok(())
}
