//! Running a connection's stepped copies: through the peer's mappings, or packed.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use ferrywire_gpu::Event;

use super::handover::pending;
use super::locked::Locked;
use super::state::{Connection, Input};
use crate::copier::{self, Claim, Copied, CopyQueue, GpuStream, Interruption, SteppedCopy};
use crate::error::{Cause, Error, ErrorKind};
use crate::memory::Batch;
use crate::session::{MappedTransfer, Route};
use crate::wire::control::OperationId;

impl Locked<'_> {
    pub fn start_copy(&mut self, transfer: MappedTransfer) {
        let MappedTransfer { operation, route, direction, local, remote, blocks, total } = transfer;
        let is_slow = local.needs_staging() || remote.is_on_device();
        // SAFETY: the transfer is in range, and a window has the described size and right.
        let copy =
            unsafe { SteppedCopy::new(operation, direction, (local, remote), blocks, total) };
        let copy = Arc::new(copy);
        self.core.copies += 1;
        self.core.mapped.insert(operation, copy.clone());
        let connection = self.connection;
        if !is_slow {
            connection.cpu_copies.push(copy);
            connection.request(pending::COPIES);
            return connection.wake_worker();
        }
        if connection.slow_queue(route).push(copy) {
            // By then the transfer's other parts are queued too, and so share its first step.
            let connection = connection.clone();
            self.defer(move || connection.start_thread_for(route));
        }
    }

    pub fn mapped_copy_ended(&mut self, id: OperationId, copied: Copied) {
        let Some(copy) = self.core.mapped.remove(&id) else { return };
        self.core.copies -= 1;
        let outcome = match copied {
            Ok(()) => Ok(None),
            Err(Interruption::Failed(error)) => Err(error),
            Err(Interruption::Unmapped) => Batch::merged(&copy.blocks).map(Some),
        };
        self.core.session.handle_mapped_copy_ended(id, outcome);
    }
}

impl Connection {
    fn slow_queue(&self, route: Route) -> &CopyQueue {
        if route == Route::Packed { &self.packed_copies } else { &self.slow_copies }
    }

    fn start_thread_for(self: &Arc<Self>, route: Route) {
        let queue =
            if route == Route::Packed { copier::Queue::Packed } else { copier::Queue::Mapped };
        let connection = self.clone();
        self.node.copier.pool.start(queue(self.serial), move || connection.serve_slow(route));
    }

    fn serve_slow(self: &Arc<Self>, route: Route) {
        let queue = self.slow_queue(route);
        let mut has_called_second = false;
        loop {
            let claims = match route {
                Route::Packed => queue.claim(super::packing::step_size),
                _ => queue.claim(copier::step_size),
            };
            if claims.is_empty() {
                return;
            }
            if !queue.is_empty() && !std::mem::replace(&mut has_called_second, true) {
                self.start_thread_for(route);
            }
            let outcomes = contain(&claims, || match route {
                Route::Packed => vec![self.move_packed(&claims); claims.len()],
                _ => copier::copy_claims(&claims),
            });
            let ended = claims.into_iter().zip(outcomes).filter_map(|(claim, it)| claim.finish(it));
            let ended: Vec<_> = ended.collect();
            if !ended.is_empty() {
                self.post(Input::MappedCopies(ended));
            }
        }
    }

    /// Starts a waiting transfer once the GPU has passed each event.
    pub fn release_after(
        self: &Arc<Self>,
        id: OperationId,
        events: Vec<(GpuStream, Box<dyn Event>)>,
    ) {
        let Some(&(stream, _)) = events.first() else { return };
        let connection = Arc::downgrade(self);
        self.node.copier.stream_waits.start(stream, move || {
            let passed = events.iter().try_for_each(|(_, event)| event.wait());
            let passed =
                passed.map_err(|cause| Error::system("cannot wait for the GPU stream", cause));
            if let Some(connection) = connection.upgrade() {
                connection.with(|session| session.release(id, passed));
            }
        });
    }
}

/// A step that panics must still end, or closing the connection would wait for it.
pub(super) fn contain(claims: &[Claim], step: impl FnOnce() -> Vec<Copied>) -> Vec<Copied> {
    catch_unwind(AssertUnwindSafe(step)).unwrap_or_else(|_| {
        let bug = Error::new(ErrorKind::System, "the copy panicked; this is a bug in ferrywire");
        vec![Err(Interruption::Failed(bug.because(Cause::Bug))); claims.len()]
    })
}
