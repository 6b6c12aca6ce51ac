//! Leases, at their owner.

use std::ptr;
use std::sync::Arc;

use ferrywire::{Lease, LeaseId};

use crate::arguments::{limit, make, offer, required};
use crate::engine::ferrywire_engine;
use crate::errors::{contain, ferrywire_status, guard};
use crate::logging;

/// An owner's permission for one transfer by a peer, which it can take back.
pub struct ferrywire_lease {
    pub(crate) inner: Arc<Lease>,
    id: LeaseId,
}

/// Opens a lease. The first transfer that names it, from any peer, takes it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrywire_lease_new(
    engine: Option<&ferrywire_engine>,
    result: *mut *mut ferrywire_lease,
) -> ferrywire_status {
    let body = || {
        let lease = required(engine, "engine")?.inner.lease()?;
        Ok(ferrywire_lease { id: lease.id(), inner: Arc::new(lease) })
    };
    // SAFETY: the header's contract.
    unsafe { make(result, body) }
}

/// FERRYWIRE_LEASE_ID_SIZE bytes, to send to the peer by any channel. They last as long as the
/// handle.
#[unsafe(no_mangle)]
pub extern "C" fn ferrywire_lease_id(lease: Option<&ferrywire_lease>) -> *const u8 {
    lease.map_or(ptr::null(), |lease| lease.id.as_bytes().as_ptr())
}

/// Waits until its transfer has succeeded, and stores that one's length in `bytes`, which may be
/// NULL. After any failure, close the lease before reusing the memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrywire_lease_wait(
    lease: Option<&ferrywire_lease>,
    timeout: f64,
    bytes: *mut u64,
) -> ferrywire_status {
    guard(|| {
        let lease = &required(lease, "lease")?.inner;
        let moved = limit(timeout)?.map_or_else(|| lease.wait(), |it| lease.wait_timeout(it))?;
        // SAFETY: the header's contract.
        unsafe { offer(bytes, moved) };
        Ok(())
    })
}

/// Takes the memory back: once this succeeds, no byte of the lease's write lands, and its read
/// cannot succeed with later bytes. After FERRYWIRE_CAUSE_MEMORY_BUSY, call it again.
#[unsafe(no_mangle)]
pub extern "C" fn ferrywire_lease_close(lease: Option<&ferrywire_lease>) -> ferrywire_status {
    guard(|| Ok(required(lease, "lease")?.inner.close()?))
}

/// Closes the lease if it is open, and frees the handle.
#[unsafe(no_mangle)]
pub extern "C" fn ferrywire_lease_free(lease: Option<Box<ferrywire_lease>>) {
    contain(|| drop(lease));
}

impl Drop for ferrywire_lease {
    fn drop(&mut self) {
        // A queue may hold the lease too.
        logging::warn_of(self.inner.close());
    }
}
