//! Queues worked through the device's own driver, as any verbs device allows.

use std::ptr;

use super::library::status;
use super::pair::QueuePair;
use super::queues::{CHAIN, Completion, Operation, Queues, SEGMENTS, Target};
use super::sys::{self, RecvWr, SendWr, Sge, Wc};
use crate::{Error, Result};

/// Marks a receive's id. A failed completion has no valid opcode to tell it by.
const RECEIVE: u64 = 1 << 63;

pub struct DriverQueues {
    qp: *mut sys::Qp,
    cq: *mut sys::Cq,
    post_send: sys::PostSend,
    post_recv: sys::PostRecv,
    poll_cq: sys::PollCq,
    req_notify_cq: sys::ReqNotifyCq,
    /// Linked once, so that a request costs only its own fields. It points into itself.
    scratch: *mut Scratch,
    sends: usize,
    receives: usize,
}

struct Scratch {
    sends: [(SendWr, [Sge; SEGMENTS]); CHAIN],
    receives: [(RecvWr, Sge); CHAIN],
    completions: [Wc; 16],
}

// SAFETY: the scratch space is owned, and verbs objects may be used from any thread.
unsafe impl Send for DriverQueues {}

impl DriverQueues {
    #[inline(always)]
    fn next_send(
        &mut self,
        number: u64,
        operation: Operation,
        flags: u32,
        local: Sge,
        remote: Target,
    ) {
        // SAFETY: the scratch space is ours, and no reference to it outlives a call.
        let (request, segments) = unsafe { &mut (*self.scratch).sends[self.sends] };
        self.sends = self.sends.wrapping_add(1);
        request.wr_id = number;
        request.num_sge = 1;
        request.opcode = operation as u32;
        request.send_flags = flags;
        request.remote_addr = remote.address;
        request.rkey = remote.key;
        segments[0] = local;
    }
}

impl Queues for DriverQueues {
    unsafe fn attach(pair: &QueuePair) -> Result<Self> {
        let ops = &pair.device().context_fields().ops;
        let (Some(post_send), Some(post_recv), Some(poll_cq), Some(req_notify_cq)) =
            (ops.post_send, ops.post_recv, ops.poll_cq, ops.req_notify_cq)
        else {
            return Err(Error::failed(format!("{}'s driver has no data path", pair.device().name)));
        };
        let scratch = Box::into_raw(Box::new(Scratch {
            sends: [Default::default(); CHAIN],
            receives: [Default::default(); CHAIN],
            completions: Default::default(),
        }));
        for index in 0..CHAIN {
            // SAFETY: the scratch space has just been made. The last link is never followed.
            unsafe {
                let next = (index + 1) % CHAIN;
                let (sends, receives) = (&raw mut (*scratch).sends, &raw mut (*scratch).receives);
                (*sends)[index].0.next = &raw mut (*sends)[next].0;
                (*sends)[index].0.sg_list = (&raw mut (*sends)[index].1).cast();
                (*receives)[index].0.next = &raw mut (*receives)[next].0;
                (*receives)[index].0.sg_list = &raw mut (*receives)[index].1;
                (*receives)[index].0.num_sge = 1;
            }
        }
        let (qp, cq) = (pair.qp(), pair.cq());
        Ok(Self {
            qp,
            cq,
            post_send,
            post_recv,
            poll_cq,
            req_notify_cq,
            scratch,
            sends: 0,
            receives: 0,
        })
    }

    #[inline(always)]
    unsafe fn push(&mut self, number: u64, operation: Operation, local: Sge, remote: Target) {
        self.next_send(number, operation, 0, local, remote);
    }

    #[inline(always)]
    unsafe fn gather(&mut self, local: Sge) {
        // SAFETY: the scratch space is ours.
        unsafe {
            let last = &raw mut (*self.scratch).sends[self.sends.wrapping_sub(1)];
            (*last).1[(*last).0.num_sge as usize] = local;
            (*last).0.num_sge += 1;
        }
    }

    #[inline]
    unsafe fn push_inline(
        &mut self,
        number: u64,
        operation: Operation,
        bytes: *const u8,
        len: u32,
        remote: Target,
    ) {
        let flags = if len == 0 { 0 } else { sys::SEND_INLINE };
        self.next_send(
            number,
            operation,
            flags,
            Sge { addr: bytes as u64, length: len, lkey: 0 },
            remote,
        );
        // Some NICs read an empty segment as 2 GiB.
        // SAFETY: the scratch space is ours.
        unsafe { (*self.scratch).sends[self.sends - 1].0.num_sge = (len > 0).into() };
    }

    unsafe fn push_fetch_add(&mut self, number: u64, local: Sge, remote: Target, value: u64) {
        self.next_send(number, Operation::Read, 0, local, remote);
        // SAFETY: the scratch space is ours, and both types describe the same C structure.
        unsafe {
            let request = &raw mut (*self.scratch).sends[self.sends - 1].0;
            (*request).opcode = sys::WR_ATOMIC_FETCH_AND_ADD;
            let atomic = &mut *request.cast::<sys::AtomicWr>();
            (atomic.compare_add, atomic.swap, atomic.rkey) = (value, 0, remote.key);
        }
    }

    fn fence(&mut self) {
        // SAFETY: the scratch space is ours.
        unsafe { (*self.scratch).sends[self.sends - 1].0.send_flags |= sys::SEND_FENCE };
    }

    fn submit(&mut self) -> Result<()> {
        // Some drivers write through this pointer even when they succeed.
        let mut rejected = ptr::null_mut();
        // SAFETY: the chain is well formed, and those who pushed vouched for the memory.
        let code = unsafe {
            let sends = &raw mut (*self.scratch).sends;
            let last = &raw mut (*sends)[std::mem::take(&mut self.sends) - 1].0;
            (*last).send_flags |= sys::SEND_SIGNALED;
            let next = std::mem::take(&mut (*last).next);
            let code = (self.post_send)(self.qp, &raw mut (*sends)[0].0, &mut rejected);
            (*last).next = next;
            code
        };
        status(code).map_err(|cause| Error::os("posting work", cause))
    }

    #[inline]
    unsafe fn push_receive(&mut self, slot: u32, local: Sge) {
        // SAFETY: the scratch space is ours.
        unsafe {
            let receive = &raw mut (*self.scratch).receives[self.receives];
            (*receive).0.wr_id = RECEIVE | u64::from(slot);
            (*receive).1 = local;
        }
        self.receives += 1;
    }

    fn submit_receives(&mut self) -> Result<()> {
        let Some(last) = std::mem::take(&mut self.receives).checked_sub(1) else { return Ok(()) };
        let mut rejected = ptr::null_mut();
        // SAFETY: as in `submit`.
        let code = unsafe {
            let receives = &raw mut (*self.scratch).receives;
            let next = std::mem::take(&mut (*receives)[last].0.next);
            let code = (self.post_recv)(self.qp, &raw mut (*receives)[0].0, &mut rejected);
            (*receives)[last].0.next = next;
            code
        };
        status(code).map_err(|cause| Error::os("posting receives", cause))
    }

    #[inline]
    fn poll(&mut self, mut each: impl FnMut(Completion)) -> Result<()> {
        // SAFETY: the scratch space is ours, and nothing points at this part of it.
        let found = unsafe { &mut (*self.scratch).completions };
        loop {
            // SAFETY: the queue lives, and `found` has room for as many as are asked for.
            let count = unsafe { (self.poll_cq)(self.cq, found.len() as _, found.as_mut_ptr()) };
            let count = usize::try_from(count)
                .map_err(|_| Error::failed(format!("polling for completions gave {count}")))?;
            for &Wc { wr_id, status, vendor_err, byte_len, .. } in &found[..count] {
                let number = (wr_id & RECEIVE == 0).then_some(wr_id);
                each(match (status, number) {
                    (sys::WC_SUCCESS, Some(number)) => Completion::Sent { number },
                    (sys::WC_SUCCESS, None) => {
                        Completion::Received { slot: wr_id as u32, len: byte_len }
                    }
                    _ => Completion::Failed { number, status, vendor_error: vendor_err },
                });
            }
            if count < found.len() {
                return Ok(());
            }
        }
    }

    fn arm(&mut self) -> Result<()> {
        // SAFETY: the queue lives.
        status(unsafe { (self.req_notify_cq)(self.cq, 0) })
            .map_err(|cause| Error::os("asking for a completion event", cause))
    }
}

impl Drop for DriverQueues {
    fn drop(&mut self) {
        // SAFETY: it came from a box, and drivers keep no pointer to a request.
        drop(unsafe { Box::from_raw(self.scratch) });
    }
}
