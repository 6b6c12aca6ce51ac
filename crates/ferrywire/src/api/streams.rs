//! Ordering transfers behind the work that a program has queued on a GPU.

use ferrywire_gpu::Event;

use super::Peer;
use crate::copier::Detached;
use crate::error::{Error, Result};
use crate::memory::RegionCore;

impl Peer {
    /// A handle on the same connection, whose transfers of local GPU memory start after the work
    /// that `stream` has queued when they are submitted. No thread of the program waits for that,
    /// except in [`send`](Self::send) and [`receive`](Self::receive), which must keep their order.
    ///
    /// `stream` is a `CUstream` or a `hipStream_t`; 0 is the default stream of the region's GPU.
    /// Work that is queued later is not ordered: wait for the transfer before using its memory.
    ///
    /// # Safety
    /// The stream exists whenever a transfer is submitted through the handle.
    #[must_use]
    pub unsafe fn behind(&self, stream: usize) -> Self {
        Self { connection: self.connection.clone(), stream: Some(stream) }
    }

    pub(super) fn record<'a>(
        &self,
        regions: impl Iterator<Item = &'a RegionCore>,
    ) -> Result<Vec<(Detached, Box<dyn Event>)>> {
        record(self.stream, regions)
    }

    /// Waits for the stream's pending work, if the region is on a GPU.
    #[inline]
    pub(super) fn await_stream(&self, region: &RegionCore) -> Result<()> {
        if self.stream.is_none() {
            return Ok(());
        }
        let events = self.record([region].into_iter())?;
        events.iter().try_for_each(|(_, event)| event.wait()).map_err(cannot_order)
    }
}

/// Events behind the stream's pending work. Each GPU has a default stream of its own.
pub(super) fn record<'a>(
    stream: Option<usize>,
    regions: impl Iterator<Item = &'a RegionCore>,
) -> Result<Vec<(Detached, Box<dyn Event>)>> {
    let (mut seen, mut events) = (Vec::new(), Vec::new());
    let Some(stream) = stream else { return Ok(events) };
    for device in regions.filter_map(|region| region.memory.device.as_ref()) {
        if !seen.contains(&device.gpu_id()) {
            seen.push(device.gpu_id());
            let event = device.record(stream).map_err(cannot_order)?;
            events.extend(
                event.map(|event| {
                    (Detached::Stream { gpu: device.gpu_id(), handle: stream }, event)
                }),
            );
        }
    }
    Ok(events)
}

fn cannot_order(cause: ferrywire_transport::Error) -> Error {
    Error::system("cannot order the transfer behind its GPU stream", cause)
}
