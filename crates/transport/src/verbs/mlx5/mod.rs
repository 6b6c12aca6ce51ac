//! Queues worked directly in a ConnectX NIC's memory, with no driver on the data path.

pub mod sys;

use ferrywire_mlx5::{
    CompletionLayout, CompletionRing, Opcode, Outcome, ReceiveLayout, ReceiveRing, Remote, Segment,
    SendLayout, SendRing,
};

use super::library::status;
use super::pair::QueuePair;
use super::queues::{Completion, Operation, Queues, Target};
use super::sys::Sge;
use crate::{Error, ErrorKind, Result};

const BLOCK: u32 = 64;
/// A completion names its request in 16 bits.
const MOST_ENTRIES: u32 = 1 << 16;

pub(super) struct DirectQueues {
    sends: SendRing,
    receives: ReceiveRing,
    completions: CompletionRing,
    /// Each request's number, by the block at which it starts.
    numbers: Box<[u64]>,
    /// Each receive's slot and buffer, by its place in the ring.
    buffers: Box<[(u32, Sge)]>,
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

/// Asks the driver where a queue pair's rings are, which also makes them the caller's.
fn locate(pair: &QueuePair) -> Result<(sys::Qp, sys::Cq)> {
    let library = sys::Library::shared()?;
    let device = pair.device();
    // SAFETY: the device is open.
    if !unsafe { (library.is_supported)(device.context_fields().device.cast()) } {
        let message =
            format!("{} is not a ConnectX NIC; the transport rc works on it", device.name);
        return Err(Error::new(ErrorKind::Absent, message));
    }
    if std::env::var_os("MLX5_QP_SIGNATURE").is_some() {
        return Err(Error::new(
            ErrorKind::Setting,
            "MLX5_QP_SIGNATURE changes the queues' format: unset it",
        ));
    }
    let (mut qp, mut cq) = (sys::Qp::default(), sys::Cq::default());
    let mut objects = sys::Objects {
        qp_in: pair.qp(),
        qp_out: &mut qp,
        cq_in: pair.cq(),
        cq_out: &mut cq,
        other_kinds: [0; 10],
    };
    // SAFETY: the objects live, and the structures have the header's layout.
    status(unsafe { (library.init_obj)(&mut objects, sys::OBJ_QP_AND_CQ) })
        .map_err(|cause| Error::os(&format!("finding the queues on {}", device.name), cause))?;

    let wanted = pair.capacity();
    let holds =
        |count: u32, least: u32| count.is_power_of_two() && (least..=MOST_ENTRIES).contains(&count);
    let is_usable = qp.sq.stride == BLOCK
        && holds(
            qp.sq.wqe_cnt,
            wanted.max_send_wr * SendRing::blocks_for(wanted.max_send_sge, wanted.max_inline_data),
        )
        && holds(qp.rq.wqe_cnt, wanted.max_recv_wr)
        && cq.cqe_cnt.is_power_of_two()
        && matches!(cq.cqe_size, 64 | 128);
    if !is_usable {
        return Err(Error::failed(format!(
            "the queues on {} have a shape that mlx5 cannot use ({} blocks of {} bytes): lower queue_depth, or use rc",
            device.name, qp.sq.wqe_cnt, qp.sq.stride,
        )));
    }
    Ok((qp, cq))
}

impl Queues for DirectQueues {
    unsafe fn attach(pair: &QueuePair) -> Result<Self> {
        let (qp, cq) = locate(pair)?;
        let sends = SendLayout {
            queue_pair: pair.number(),
            ring: qp.sq.buf,
            blocks: qp.sq.wqe_cnt,
            doorbell_record: qp.dbrec.wrapping_add(1),
            doorbell: qp.bf_reg,
            doorbell_stride: qp.bf_size,
        };
        let receives = ReceiveLayout {
            ring: qp.rq.buf,
            slots: qp.rq.wqe_cnt,
            stride: qp.rq.stride,
            doorbell_record: qp.dbrec,
        };
        let completions = CompletionLayout {
            number: cq.cqn,
            ring: cq.buf,
            entries: cq.cqe_cnt,
            entry_size: cq.cqe_size,
            doorbell_record: cq.dbrec,
            doorbell_page: cq.cq_uar,
        };
        let numbers = vec![0; qp.sq.wqe_cnt as usize].into();
        let buffers = vec![Default::default(); qp.rq.wqe_cnt as usize].into();
        // SAFETY: the pair is new and outlives this, and `locate` checked the shapes.
        Ok(unsafe {
            let (sends, receives) = (SendRing::new(sends), ReceiveRing::new(receives));
            Self {
                sends,
                receives,
                completions: CompletionRing::new(completions),
                numbers,
                buffers,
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

    fn submit(&mut self) -> Result<()> {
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

/// The `ibv_wc_status` of a syndrome, so that failures read the same as over `rc`.
pub fn verbs_status(syndrome: u8) -> u32 {
    const GENERAL_ERROR: u32 = 21;
    match syndrome {
        0x01 | 0x02 | 0x04..=0x06 => syndrome.into(),
        0x10..=0x16 => u32::from(syndrome) - 0x10 + 7,
        0x22 => 16,
        _ => GENERAL_ERROR,
    }
}
