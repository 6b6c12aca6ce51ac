//! Running a connection's stepped copies: through the peer's mappings, packed, or with files.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use ferrywire_gpu::Event;

use super::handover::pending;
use super::locked::Locked;
use super::state::{Connection, Input};
use crate::copier::{self, Claim, Copied, CopyQueue, Detached, Interruption, SteppedCopy};
use crate::error::{Cause, Error, ErrorKind};
use crate::runtime::wakers::wake_all;
use crate::session::{MappedTransfer, Route, Session};
use crate::wire::control::OperationId;

thread_local! {
    static IS_IN_STEP: Cell<bool> = const { Cell::new(false) };
}

/// For a thread of the copier whose steps drive a connection. It stays marked.
pub(super) fn mark_step_thread() {
    IS_IN_STEP.set(true);
}

impl Locked<'_> {
    pub fn start_copy(&mut self, transfer: MappedTransfer) {
        let MappedTransfer { operation, route, direction, local, remote, addressed, blocks, total } =
            transfer;
        let is_slow = local.needs_staging() || remote.is_on_device();
        // SAFETY: the transfer is in range, and a window has the described size and right.
        let copy = unsafe {
            SteppedCopy::new(operation, direction, (local, remote, addressed), blocks, total)
        };
        let copy = Arc::new(copy);
        self.core.copies += 1;
        self.core.mapped.insert(operation, copy.clone());
        let connection = self.connection;
        if route == Route::File {
            let connection = connection.clone();
            return self.defer(move || connection.queue_file_step(copy));
        }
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
            Err(Interruption::Unmapped) => copy.blocks.try_clone().map(Some),
        };
        self.core.session.handle_mapped_copy_ended(id, outcome);
    }
}

impl Connection {
    fn slow_queue(&self, route: Route) -> &CopyQueue {
        if route == Route::Packed { &self.packed_copies } else { &self.slow_copies }
    }

    fn start_thread_for(self: &Arc<Self>, route: Route) {
        let (copier, connection) = (&self.node.copier, self.clone());
        let serve = move || connection.serve_slow(route);
        match route {
            Route::Packed => copier.packers.start(copier::Queue::Packed(self.serial), serve),
            _ => copier.pool.start(copier::Queue::Mapped(self.serial), serve),
        }
    }

    /// For the copier, before it applies a peer's write. After a pause it waits to learn whether
    /// that peer has given up.
    pub(super) fn may_apply(&self) -> bool {
        let is_in_doubt = || self.is_tick_overdue() || self.inspect(Session::is_holding);
        while self.node.clock.is_real() && self.ended.get().is_none() && is_in_doubt() {
            std::thread::sleep(Duration::from_millis(1));
        }
        !self.inspect(Session::refuses_writes)
    }

    /// A waker may close the engine, which waits for every step. So a step's thread calls none.
    pub(super) fn wake(&self, wakers: Vec<Waker>) {
        if IS_IN_STEP.get() && !wakers.is_empty() {
            return self.node.copier.detached.start(Detached::Wakers, || wake_all(wakers));
        }
        wake_all(wakers);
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
                Route::Packed => self.packed_step(&claims),
                _ => copier::copy_claims(&claims),
            });
            let ended = claims.into_iter().zip(outcomes).filter_map(|(claim, it)| claim.finish(it));
            let ended: Vec<_> = ended.collect();
            if !ended.is_empty() {
                self.post(Input::MappedCopies(ended));
            }
        }
    }

    fn packed_step(self: &Arc<Self>, claims: &[Claim]) -> Vec<Copied> {
        mark_step_thread();
        let moved = self.move_packed(claims);
        // The next route may be a NIC, which would use memory that has been replaced.
        let explain = |claim: &Claim| {
            claim.copy.local.check_mapping().map_err(Interruption::Failed)?;
            Err(Interruption::Unmapped)
        };
        claims.iter().map(|claim| moved.clone().or_else(|_| explain(claim))).collect()
    }

    /// Starts a waiting transfer once the GPU has passed each event.
    pub fn release_after(
        self: &Arc<Self>,
        id: OperationId,
        events: Vec<(Detached, Box<dyn Event>)>,
    ) {
        let Some(&(stream, _)) = events.first() else { return };
        let connection = Arc::downgrade(self);
        self.node.copier.detached.start(stream, move || {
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
