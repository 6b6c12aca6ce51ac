//! Steps that a GPU makes: one driver call for the blocks of many regions.

use std::sync::Arc;

use ferrywire_gpu::Reachable;
use ferrywire_sys::Entered;
use ferrywire_transport::{DeviceMemory, Direction, Move, Place, Window};

use super::stepped::{Claim, Copied, Interruption};
use crate::error::Error;
use crate::memory::RegionCore;

/// Where a window lies for a copy, while its gate is held.
struct Opened<'a> {
    address: usize,
    /// The GPU that copies, if the window is on one.
    device: Option<Arc<dyn DeviceMemory>>,
    _inside: Entered<'a>,
}

/// Copies claims between their regions and the peer's mappings, of which one side is on a GPU.
/// Gives each claim's outcome.
pub(crate) fn copy_mapped(claims: &[Claim]) -> Vec<Copied> {
    let hosts = super::pinning::reach_host_sides(claims);
    let opened = claims.iter().zip(&hosts).map(|(claim, host)| open_both(claim, host.as_ref()));
    let opened: Vec<_> = opened.collect();
    // Windows that were opened at different times may be on different GPUs.
    let mut outcomes = Vec::new();
    let gpu_of = |both: &Result<Both<'_>, _>| Some(both.as_ref().ok()?.gpu().ok()?.gpu_id());
    for run in opened.chunk_by(|one, next| gpu_of(one) == gpu_of(next)) {
        let copied = copy_opened(run.iter().flatten());
        outcomes.extend(run.iter().map(|both| {
            let both = both.as_ref().map_err(Interruption::clone)?;
            copied.clone()?;
            super::mapped::confirm(both.claim.copy.direction, both.window)
        }));
    }
    outcomes
}

/// A claim whose two sides are kept alive.
struct Both<'a> {
    claim: &'a Claim,
    window: &'a Window,
    there: Opened<'a>,
    /// What the GPU reaches of the side that is in host memory.
    host: Option<&'a Reachable>,
    _here: Entered<'a>,
}

impl Both<'_> {
    fn gpu(&self) -> Result<&dyn DeviceMemory, Interruption> {
        let here = self.claim.copy.local.memory.device.as_deref();
        self.there.device.as_deref().or(here).ok_or(Interruption::Unmapped)
    }
}

fn open_both<'a>(claim: &'a Claim, host: Option<&'a Reachable>) -> Result<Both<'a>, Interruption> {
    let local = &claim.copy.local;
    let _here = enter(local)?;
    // A GPU's driver would touch a file's pages itself.
    let window = claim.copy.remote.window.as_ref().filter(|_| !local.is_file_backed);
    let window = window.ok_or(Interruption::Unmapped)?;
    Ok(Both { claim, window, there: open(window, local)?, host, _here })
}

fn copy_opened<'a>(all: impl Iterator<Item = &'a Both<'a>> + Clone) -> Copied {
    let Some(first) = all.clone().next() else { return Ok(()) };
    let direction = first.claim.copy.direction;
    let is_here_on_gpu = first.claim.copy.local.memory.device.is_some();
    let is_from_host = is_here_on_gpu == (direction == Direction::Read);
    let (mut pinned, mut others) = (Vec::new(), Vec::new());
    for Both { claim, there, host, .. } in all {
        let moves = claim.blocks().map(|block| {
            let here = claim.copy.local.memory.address + block.local as usize;
            oriented(direction, here, there.address + block.remote as usize, block.len)
        });
        match host {
            Some(host) => {
                moves.for_each(|it| sort_move(it, host, is_from_host, &mut pinned, &mut others));
            }
            None => others.extend(moves),
        }
    }
    let is_between_gpus = is_here_on_gpu && first.there.device.is_some();
    let other_place = if is_between_gpus { Place::Device } else { Place::Pageable };
    for (moves, place) in [(pinned, Place::Pinned), (others, other_place)] {
        let (from, to) = if is_from_host { (place, Place::Device) } else { (Place::Device, place) };
        if !moves.is_empty() {
            // SAFETY: the blocks are in range, the rights are checked, the gates keep the memory
            // alive, and each `host` keeps it pinned.
            unsafe { run(first.gpu()?, &moves, from, to) }?;
        }
    }
    Ok(())
}

/// Adds the parts of a move that the GPU reaches to `pinned`, by the GPU's addresses for them.
fn sort_move(
    mut rest: Move,
    host: &Reachable,
    is_from_host: bool,
    pinned: &mut Vec<Move>,
    others: &mut Vec<Move>,
) {
    while rest.len > 0 {
        let (found, room) = host.find(if is_from_host { rest.from } else { rest.to });
        let len = rest.len.min(room);
        match found {
            Some(from) if is_from_host => pinned.push(Move { from, len, ..rest }),
            Some(to) => pinned.push(Move { to, len, ..rest }),
            None => others.push(Move { len, ..rest }),
        }
        rest = Move { from: rest.from + len, to: rest.to + len, len: rest.len - len };
    }
}

/// A buffer in which the blocks of a step lie end to end.
#[derive(Clone, Copy)]
pub(crate) enum Packed<'a> {
    Own(&'a RegionCore),
    Peers(&'a Window),
}

/// Gathers the claims' local blocks into `buffer` for a write, or scatters them from it after a
/// read. It is all or nothing.
///
/// # Safety
/// The claims' regions are on one GPU, and the buffer is writable GPU memory with room for them.
pub(crate) unsafe fn repack(claims: &[Claim], buffer: Packed<'_>) -> Copied {
    let first = &claims.first().ok_or(Interruption::Unmapped)?.copy;
    let _inside = claims.iter().map(|it| enter(&it.copy.local)).collect::<Result<Vec<_>, _>>()?;
    let opened = match buffer {
        Packed::Peers(window) => open(window, &first.local)?,
        Packed::Own(own) => Opened {
            address: own.memory.address,
            device: own.memory.device.clone(),
            _inside: enter(own)?,
        },
    };
    let mut moves = Vec::new();
    let mut next = opened.address;
    for claim in claims {
        for block in claim.blocks() {
            let here = claim.copy.local.memory.address + block.local as usize;
            moves.push(oriented(first.direction, here, next, block.len));
            next += block.len as usize;
        }
    }
    let device = opened.device.as_ref().ok_or(Interruption::Unmapped)?;
    // SAFETY: the caller's contract, and the gates keep the memory alive.
    unsafe { run(&**device, &moves, Place::Device, Place::Device) }
}

fn oriented(direction: Direction, here: usize, there: usize, len: u64) -> Move {
    let (from, to) = if direction == Direction::Write { (here, there) } else { (there, here) };
    Move { from, to, len: len as usize }
}

fn enter(local: &RegionCore) -> Result<Entered<'_>, Interruption> {
    let inside = local.gate().enter().ok_or_else(|| Interruption::Failed(local.closed_error()))?;
    local.check_mapping().map_err(Interruption::Failed)?;
    Ok(inside)
}

/// A window on a GPU is opened on the GPU of `local`.
fn open<'a>(window: &'a Window, local: &RegionCore) -> Result<Opened<'a>, Interruption> {
    let inside = window.gate().enter().ok_or(Interruption::Unmapped)?;
    if !window.is_on_device() {
        let address = window.address().expose_provenance();
        return Ok(Opened { address, device: None, _inside: inside });
    }
    let (address, device) = open_on_gpu(window, local)?;
    device.check_mapping().map_err(|_| Interruption::Unmapped)?;
    Ok(Opened { address, device: Some(device), _inside: inside })
}

/// Call it from inside the window's gate.
pub(super) fn open_on_gpu(
    window: &Window,
    local: &RegionCore,
) -> Result<(usize, Arc<dyn DeviceMemory>), Interruption> {
    window.open_device(local.memory.device.as_deref()).map_err(|cause| {
        tracing::info!("a peer's GPU memory cannot be mapped: {cause}");
        Interruption::Unmapped
    })
}

/// # Safety
/// As for [`DeviceMemory::copy`].
unsafe fn run(device: &dyn DeviceMemory, moves: &[Move], from: Place, to: Place) -> Copied {
    // SAFETY: the caller's contract.
    unsafe { device.copy(moves, from, to) }
        .map_err(|cause| Interruption::Failed(Error::system("cannot copy the blocks", cause)))
}
