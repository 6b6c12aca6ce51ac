//! Memory that NICs may write to and that nothing reads, for their flushes.

use std::sync::Mutex;

use ferrywire_sys::sync::lock;

use super::{Gpu, RouteKind};
use crate::Result;

/// One of the driver's blocks, as AMD memory that shares a block has to share its route too.
const BYTES: u64 = 2 << 20;

/// The address of a GPU's scratch memory for one route, or for its usual one. It is never freed,
/// because freeing waits for every kernel on the GPU.
pub fn address(gpu: Gpu, route: Option<RouteKind>) -> Result<usize> {
    static ALL: Mutex<Vec<(usize, Option<RouteKind>, usize)>> = Mutex::new(Vec::new());
    let mut all = lock(&ALL);
    if let Some(&(.., address)) = all.iter().find(|it| (it.0, it.1) == (gpu.id(), route)) {
        return Ok(address);
    }
    let address = std::mem::ManuallyDrop::new(gpu.allocate(BYTES)?).address() as usize;
    all.push((gpu.id(), route, address));
    Ok(address)
}
