//! A link's queues on a ConnectX NIC.

use std::sync::Mutex;

use ferrywire_mlx5::{
    CompletionRing, Opcode, Outcome, ReceiveRing, Remote, Segment, SendLayout, SendRing,
};
use ferrywire_sys::sync::lock;

use super::layouts::Layouts;
use super::syndromes::verbs_status;
use crate::verbs::pair::{Poster, QueuePair};
use crate::verbs::queues::{Completion, Operation, Queues, Target};
use crate::verbs::sys::Sge;
use crate::{Error, Result};

pub(in crate::verbs) struct DirectQueues {
    sends: SendRing,
    receives: ReceiveRing,
    completions: CompletionRing,
    /// Each request's number, by the block at which it starts.
    numbers: Box<[u64]>,
    /// Each receive's slot and buffer, by its place in the ring.
    buffers: Box<[(u32, Sge)]>,
    doorbell_lock: Option<&'static Mutex<()>>,
}

// SAFETY: the rings point into the queue pair's memory, which any one thread may use.
unsafe impl Send for DirectQueues {}

impl DirectQueues {
    #[inline(always)]
    fn number(&mut self, index: u16) -> &mut u64 {
        &mut self.numbers[usize::from(index) & (self.numbers.len() - 1)]
    }

    #[inline(always)]
    fn buffer(&mut self, index: u16) -> &mut (u32, Sge) {
        &mut self.buffers[usize::from(index) & (self.buffers.len() - 1)]
    }
}

/// Queue pairs that share a write-combining doorbell take turns at it, as they do in libmlx5. A
/// doorbell with one half is not write-combining.
fn doorbell_lock(layout: &SendLayout) -> Option<&'static Mutex<()>> {
    /// libmlx5 has 16 such doorbells for an open device.
    static LOCKS: [Mutex<()>; 61] = [const { Mutex::new(()) }; _];
    let is_needed = !layout.owns_doorbell && layout.doorbell_stride != 0;
    is_needed.then(|| &LOCKS[layout.doorbell.addr() % LOCKS.len()])
}

impl Queues for DirectQueues {
    const POSTER: Poster = Poster::Cpu;

    unsafe fn attach(pair: &QueuePair) -> Result<Self> {
        let Layouts { sends, receives, completions } = Layouts::of(pair)?;
        let numbers = vec![0; sends.blocks as usize].into();
        let buffers = vec![Default::default(); receives.slots as usize].into();
        let doorbell_lock = doorbell_lock(&sends);
        // SAFETY: the pair is new and outlives this, and `Layouts::of` checked the shapes.
        Ok(unsafe {
            let (sends, receives) = (SendRing::new(sends), ReceiveRing::new(receives));
            Self {
                sends,
                receives,
                completions: CompletionRing::new(completions),
                numbers,
                buffers,
                doorbell_lock,
            }
        })
    }

    #[inline(always)]
    unsafe fn push(&mut self, number: u64, operation: Operation, local: Sge, target: Target) {
        let index = self.sends.push(opcode(operation), segment(local), remote(target));
        *self.number(index) = number;
    }

    #[inline(always)]
    unsafe fn gather(&mut self, local: Sge) {
        self.sends.gather(segment(local));
    }

    #[inline]
    unsafe fn push_inline(
        &mut self,
        number: u64,
        operation: Operation,
        bytes: *const u8,
        len: u32,
        target: Target,
    ) {
        // SAFETY: the caller's promise.
        let index =
            unsafe { self.sends.push_inline(opcode(operation), bytes, len, remote(target)) };
        *self.number(index) = number;
    }

    unsafe fn push_fetch_add(&mut self, number: u64, local: Sge, target: Target, value: u64) {
        let index = self.sends.push_fetch_add(segment(local), remote(target), value);
        *self.number(index) = number;
    }

    fn fence(&mut self) {
        self.sends.fence();
    }

    fn submit(&mut self) -> Result<()> {
        let _held = self.doorbell_lock.map(lock);
        self.sends.ring();
        Ok(())
    }

    unsafe fn push_receive(&mut self, slot: u32, local: Sge) {
        let index = self.receives.push(segment(local));
        *self.buffer(index) = (slot, local);
    }

    fn submit_receives(&mut self) -> Result<()> {
        self.receives.publish();
        Ok(())
    }

    #[inline]
    fn poll(&mut self, mut each: impl FnMut(Completion)) -> Result<()> {
        let mut has_popped = false;
        while let Some(entry) = self.completions.pop() {
            has_popped = true;
            each(match entry.outcome {
                Outcome::Sent => Completion::Sent { number: *self.number(entry.index) },
                Outcome::Received { len, carried } => {
                    let (slot, buffer) = *self.buffer(entry.index);
                    if let Some(message) = carried {
                        // SAFETY: the entry holds the message, and a link's own buffers are
                        // registered at their true addresses.
                        unsafe {
                            message.copy_to(
                                buffer.addr as *mut u8,
                                len.min(buffer.length).min(64) as usize,
                            )
                        };
                    }
                    Completion::Received { slot, len }
                }
                Outcome::Failed { is_send, syndrome, vendor_syndrome } => Completion::Failed {
                    number: is_send.then(|| *self.number(entry.index)),
                    status: verbs_status(syndrome),
                    vendor_error: vendor_syndrome.into(),
                },
                Outcome::Unexpected(opcode) => {
                    return Err(Error::failed(format!("a completion has the opcode {opcode}")));
                }
            });
        }
        if has_popped {
            self.completions.release();
        }
        Ok(())
    }

    fn arm(&mut self) -> Result<()> {
        self.completions.arm();
        Ok(())
    }

    fn woken(&mut self) {
        self.completions.event_taken();
    }
}

#[inline(always)]
fn opcode(operation: Operation) -> Opcode {
    match operation {
        Operation::Write => Opcode::Write,
        Operation::Send => Opcode::Send,
        Operation::Read => Opcode::Read,
    }
}

#[inline(always)]
fn segment(Sge { addr, length, lkey }: Sge) -> Segment {
    Segment { address: addr, len: length, key: lkey }
}

#[inline(always)]
fn remote(Target { address, key }: Target) -> Remote {
    Remote { address, key }
}
