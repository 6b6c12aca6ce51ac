//! Starting writes and reads, and waiting for them.

use std::borrow::Cow;
use std::ffi::c_void;
use std::mem::offset_of;
use std::sync::Arc;
use std::time::Duration;

use ferrywire::{Block, LeaseId, Peer, Plan, Region, RemoteRegion, Then, Transfer};

use crate::arguments::{array, limit, make, offer, required};
use crate::errors::{Failure, Outcome, contain, ferrywire_status, guard};
use crate::peers::{ferrywire_peer, ferrywire_remote};
use crate::regions::ferrywire_region;

/// The bytes in a lease's id.
pub const FERRYWIRE_LEASE_ID_SIZE: usize = 16;

/// One contiguous piece of a transfer: its offset in each region, and its length, in bytes.
#[repr(C)]
pub struct ferrywire_block {
    pub local: u64,
    pub remote: u64,
    pub length: u64,
}

// So an array of these is one of `Block`, and needs no copy.
const _: () = assert!(
    size_of::<Block>() == size_of::<ferrywire_block>()
        && offset_of!(Block, local) == offset_of!(ferrywire_block, local)
        && offset_of!(Block, remote) == offset_of!(ferrywire_block, remote)
        && offset_of!(Block, len) == offset_of!(ferrywire_block, length)
);

/// The blocks of a transfer that lie in one pair of regions.
#[repr(C)]
pub struct ferrywire_batch {
    pub local: *const ferrywire_region,
    pub remote: *const ferrywire_remote,
    pub blocks: *const ferrywire_block,
    pub count: usize,
}

/// How a transfer starts and ends. Zeros are the defaults, as is NULL for the whole.
#[repr(C)]
pub struct ferrywire_options {
    /// If not NULL, the peer gets these bytes as a notification once every block has landed.
    pub notify: *const c_void,
    pub notify_length: usize,
    /// If not NULL, the id of the peer's lease that the transfer uses.
    pub lease: *const u8,
    /// A cudaStream_t or hipStream_t. A transfer of local GPU memory starts after the work that is
    /// queued there, with no wait on the host. NULL is the default stream.
    pub stream: *mut c_void,
    /// It waits for no stream.
    pub ignore_stream: bool,
}

/// A write, read or notification that has been submitted.
pub struct ferrywire_transfer(pub(crate) Arc<Transfer>);

impl ferrywire_transfer {
    pub(crate) fn new(transfer: Transfer) -> Self {
        Self(Arc::new(transfer))
    }
}

impl ferrywire_batch {
    /// # Safety
    /// The header's contract.
    unsafe fn open(&self) -> Outcome<(&Region, &RemoteRegion, &[Block])> {
        // SAFETY: the caller's contract, and the two kinds of block have one layout.
        unsafe {
            Ok((
                &required(self.local.as_ref(), "local")?.inner,
                &required(self.remote.as_ref(), "remote")?.0,
                array(self.blocks.cast::<Block>(), self.count, "blocks")?,
            ))
        }
    }
}

impl ferrywire_options {
    /// # Safety
    /// The header's contract.
    unsafe fn then(&self) -> Outcome<Then<'_>> {
        // SAFETY: the caller's contract.
        let data = unsafe { array(self.notify.cast(), self.notify_length, "notify") }?;
        let then = if self.notify.is_null() { Then::nothing() } else { Then::notify(data) };
        // SAFETY: the caller's contract.
        match unsafe { self.lease.cast::<[u8; FERRYWIRE_LEASE_ID_SIZE]>().as_ref() } {
            Some(id) => Ok(then.lease(LeaseId::from_bytes(id)?)),
            None => Ok(then),
        }
    }
}

#[derive(Clone, Copy)]
enum Direction {
    Write,
    Read,
}

/// # Safety
/// The header's contract.
#[inline]
unsafe fn start(
    direction: Direction,
    peer: &Peer,
    batches: &[ferrywire_batch],
    options: Option<&ferrywire_options>,
) -> Outcome<ferrywire_transfer> {
    // SAFETY: the caller's contract.
    let then = options.map_or(Ok(Then::nothing()), |options| unsafe { options.then() })?;
    let stream = match options {
        Some(options) => (!options.ignore_stream).then_some(options.stream as usize),
        None => Some(0),
    };
    let ordered = |is_on_device: bool| match stream.filter(|_| is_on_device) {
        // SAFETY: the caller's contract; the handle serves this call alone.
        Some(stream) => Cow::Owned(unsafe { peer.behind(stream) }),
        None => Cow::Borrowed(peer),
    };
    if let [batch] = batches {
        // SAFETY: the caller's contract.
        let (local, remote, blocks) = unsafe { batch.open() }?;
        let peer = ordered(local.is_on_device());
        return Ok(ferrywire_transfer::new(match direction {
            Direction::Write => peer.write_then(local, remote, blocks, then)?,
            Direction::Read => peer.read_then(local, remote, blocks, then)?,
        }));
    }
    let (mut plan, mut is_on_device) = (Plan::new(), false);
    for batch in batches {
        // SAFETY: the caller's contract.
        let (local, remote, blocks) = unsafe { batch.open() }?;
        plan.extend(local, remote, blocks)?;
        is_on_device |= local.is_on_device();
    }
    Ok(ferrywire_transfer::new(match direction {
        Direction::Write => ordered(is_on_device).write_plan(&plan, then)?,
        Direction::Read => ordered(is_on_device).read_plan(&plan, then)?,
    }))
}

/// Starts one transfer that copies every batch into the peer. It does not block, and checks every
/// block before a byte moves. Neither transfers nor their blocks are ordered.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrywire_write(
    peer: Option<&ferrywire_peer>,
    batches: *const ferrywire_batch,
    count: usize,
    options: Option<&ferrywire_options>,
    result: *mut *mut ferrywire_transfer,
) -> ferrywire_status {
    // SAFETY: the header's contract.
    unsafe {
        make(result, || {
            let peer = &required(peer, "peer")?.inner;
            start(Direction::Write, peer, array(batches, count, "batches")?, options)
        })
    }
}

/// As ferrywire_write, from the peer's regions into the local ones.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrywire_read(
    peer: Option<&ferrywire_peer>,
    batches: *const ferrywire_batch,
    count: usize,
    options: Option<&ferrywire_options>,
    result: *mut *mut ferrywire_transfer,
) -> ferrywire_status {
    // SAFETY: the header's contract.
    unsafe {
        make(result, || {
            let peer = &required(peer, "peer")?.inner;
            start(Direction::Read, peer, array(batches, count, "batches")?, options)
        })
    }
}

/// Waits until it has ended. On success every byte is in the destination's memory, and their count
/// is in `bytes`, which may be NULL. After FERRYWIRE_TIMEOUT it is still running.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrywire_transfer_wait(
    transfer: Option<&ferrywire_transfer>,
    timeout: f64,
    bytes: *mut u64,
) -> ferrywire_status {
    guard(|| {
        let transfer = &required(transfer, "transfer")?.0;
        let moved = match limit(timeout)? {
            Some(Duration::ZERO) => transfer.try_wait().ok_or(Failure::NotYet)?,
            Some(limit) => transfer.wait_timeout(limit),
            None => transfer.wait(),
        };
        // SAFETY: the header's contract.
        unsafe { offer(bytes, moved?) };
        Ok(())
    })
}

/// Starts no more of it, and returns at once. Wait for it before reusing its memory.
#[unsafe(no_mangle)]
pub extern "C" fn ferrywire_transfer_cancel(
    transfer: Option<&ferrywire_transfer>,
) -> ferrywire_status {
    guard(|| required(transfer, "transfer").map(|transfer| transfer.0.cancel()))
}

/// Frees the handle. The transfer runs on.
#[unsafe(no_mangle)]
pub extern "C" fn ferrywire_transfer_free(transfer: Option<Box<ferrywire_transfer>>) {
    contain(|| drop(transfer));
}
