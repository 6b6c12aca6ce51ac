//! Letting one GPU of this process reach the memory of another.

use crate::driver::PEER_ACCESS_ALREADY_ENABLED;
use crate::range::Range;
use crate::virtual_memory::grant_access;
use crate::{Error, Gpu, Result};

/// Lets the kernels of `gpu` touch `range`, for as long as its memory lasts.
pub fn enable(gpu: Gpu, range: &Range) -> Result<()> {
    let owner = range.gpu;
    if gpu == owner {
        return Ok(());
    }
    let mut can = 0;
    if gpu.vendor() == owner.vendor() {
        let ask = gpu.driver.calls.can_reach;
        // SAFETY: the call writes one integer.
        let status = unsafe { ask(&mut can, gpu.device.handle, owner.device.handle) };
        gpu.check("asking which GPUs it reaches", status)?;
    }
    if can == 0 {
        let (name, owner) = (gpu.describe(), owner.describe());
        return Err(Error::failed(format!("{name} cannot reach the memory of {owner}")));
    }
    let _entered = gpu.enter()?;
    // Peer access covers only plain allocations.
    if let Some(mappings) = &range.mappings {
        return mappings.all.iter().try_for_each(|it| grant_access(gpu, it.address, it.len));
    }
    match gpu.driver.dialect.enable_peer_access(owner.device) {
        PEER_ACCESS_ALREADY_ENABLED => {
            gpu.driver.dialect.forget_error();
            Ok(())
        }
        status => gpu.check(&format!("enabling access to {}", owner.describe()), status),
    }
}
