//! Getting the host side of a step within a GPU's reach, so that the CPU need not copy it.

use ferrywire_gpu::{Gpu, Reachable};
use ferrywire_transport::Direction;

use super::stepped::{Claim, SteppedCopy};

/// A smaller step uses what is pinned already, but is not worth pinning for.
const PIN_FROM: u64 = 1 << 20;
/// About the most that one step pins. The CPU helps with the rest, and later steps pin more.
const PINNED_IN_A_STEP: usize = 256 << 20;

/// What the GPU reaches of each claim's host side. Pinning is slow and a `close` waits for those
/// inside a gate, so call this from outside.
pub(super) fn reach_host_sides(claims: &[Claim]) -> Vec<Option<Reachable>> {
    let bytes: u64 = claims.iter().map(|claim| claim.bytes).sum();
    let mut budget = if bytes >= PIN_FROM { PINNED_IN_A_STEP } else { 0 };
    let reach = |claim: &Claim| match (
        claim.copy.local.memory.device.is_some(),
        claim.copy.remote.is_on_device(),
    ) {
        (true, false) => reach_window(claim, &mut budget),
        (false, true) => reach_local(claim, &mut budget),
        _ => None,
    };
    claims.iter().map(reach).collect()
}

fn reach_window(claim: &Claim, budget: &mut usize) -> Option<Reachable> {
    let window = claim.copy.remote.window.as_ref()?;
    let gpu = Gpu::of(claim.copy.local.memory.device.as_deref()?).ok()?;
    let (pins, mapping) = window.pins()?;
    let wanted = claim.blocks().map(|block| {
        let start = window.address().addr() + block.remote as usize;
        start..start + block.len as usize
    });
    let reachable = pins.reach(gpu, mapping, wanted, budget);
    // Whoever closed it may have released the pins before these were made.
    if window.gate().is_closed() {
        pins.release();
    }
    Some(reachable)
}

fn reach_local(claim: &Claim, budget: &mut usize) -> Option<Reachable> {
    let SteppedCopy { direction, local, remote, .. } = &*claim.copy;
    let window = remote.window.as_ref()?;
    let gpu = {
        let _inside = window.gate().enter()?;
        Gpu::of(&*super::device::open_on_gpu(window, local).ok()?.1).ok()?
    };
    let address = local.memory.address;
    let Some(segment) = &local.whole().memory.segment else {
        let range = address..address + local.memory.len as usize;
        return Reachable::if_pinned(gpu, range, *direction == Direction::Read);
    };
    let (pins, mapping) = segment.pins();
    let wanted = claim.blocks().map(|block| {
        let start = address + block.local as usize;
        start..start + block.len as usize
    });
    let reachable = pins.reach(gpu, mapping, wanted, budget);
    // As for a window.
    if local.gate().is_closed() {
        local.whole().unpin();
    }
    Some(reachable)
}
