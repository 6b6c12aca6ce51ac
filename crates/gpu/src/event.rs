//! Following the work that the application has queued on a stream.

use std::ffi::c_uint;

use crate::device::Holder;
use crate::driver::{CAPTURE_IMPLICIT, NOT_READY, Stream};
use crate::{Error, Event, Gpu, Result, Vendor};

// Both drivers give these the same values.
pub(super) const STREAM_LEGACY: Stream = 1;
pub(super) const STREAM_PER_THREAD: Stream = 2;
pub(super) const EVENT_SLEEPING_AND_UNTIMED: c_uint = 1 | 2;

/// The default streams, whose handles are the same on every GPU, are taken to be `gpu`'s.
pub fn record(gpu: Gpu, stream: Stream) -> Result<Option<Box<dyn Event>>> {
    // HIP 6 takes this handle for a pointer in some calls, and 0 means the same stream.
    let stream = if stream == STREAM_LEGACY && gpu.vendor() == Vendor::Amd { 0 } else { stream };
    let _entered = if stream > STREAM_PER_THREAD { gpu.enter_stream(stream) } else { gpu.enter() }?;
    refuse_capture(gpu, stream)?;
    let calls = &gpu.driver.calls;
    // SAFETY: the handle is a stream's.
    match unsafe { (calls.query_stream)(stream) } {
        0 => return Ok(None),
        NOT_READY => gpu.driver.dialect.forget_error(),
        status => return Err(gpu.failure("asking whether a stream is busy", status)),
    }
    let mut handle = 0;
    // SAFETY: the call writes one handle.
    let status = unsafe { (calls.create_event)(&mut handle, EVENT_SLEEPING_AND_UNTIMED) };
    gpu.check("creating an event", status)?;
    let event = Recorded { holder: Holder::new(gpu), handle };
    // SAFETY: the event was made on the stream's GPU.
    gpu.check("recording an event", unsafe { (calls.record_event)(handle, stream) })?;
    Ok(Some(Box::new(event)))
}

/// Any other question to a capturing stream would ruin its graph.
fn refuse_capture(gpu: Gpu, stream: Stream) -> Result<()> {
    let mut capture = 0;
    // SAFETY: the call writes one integer.
    match unsafe { (gpu.driver.calls.is_capturing)(stream, &mut capture) } {
        0 if capture == 0 => Ok(()),
        0 | CAPTURE_IMPLICIT => {
            gpu.driver.dialect.forget_error();
            Err(Error::failed(format!(
                "{}: a graph is being captured on stream {stream:#x}, and a transfer cannot be \
                 part of one; start it outside the capture, or name another stream",
                gpu.describe()
            )))
        }
        status => Err(gpu.failure("asking whether a stream is capturing", status)),
    }
}

struct Recorded {
    holder: Holder,
    handle: usize,
}

impl Event for Recorded {
    fn wait(&self) -> Result<()> {
        let gpu = self.holder.gpu;
        let _entered = gpu.enter()?;
        // SAFETY: the event is alive, and may be waited for from any GPU.
        let status = unsafe { (gpu.driver.calls.finish_event)(self.handle) };
        gpu.check("waiting for a stream's earlier work", status)
    }
}

impl Drop for Recorded {
    fn drop(&mut self) {
        if let Some(_entered) = self.holder.enter_to_release() {
            // SAFETY: this is the event's only owner. The driver keeps it while it is pending.
            unsafe { (self.holder.gpu.driver.calls.destroy_event)(self.handle) };
        }
    }
}
