//! Where the driver put a queue pair's rings and doorbells.

use ferrywire_mlx5::format::BLOCK;
use ferrywire_mlx5::{CompletionLayout, ReceiveLayout, SendLayout, SendRing};

use super::sys;
use crate::verbs::library::status;
use crate::verbs::pair::QueuePair;
use crate::{Error, ErrorKind, Result};

/// A completion names its request in 16 bits.
const MOST_ENTRIES: u32 = 1 << 16;

#[derive(Clone, Copy)]
pub struct Layouts {
    pub sends: SendLayout,
    pub receives: ReceiveLayout,
    pub completions: CompletionLayout,
}

impl Layouts {
    pub(super) fn of(pair: &QueuePair) -> Result<Self> {
        let (qp, cq) = locate(pair)?;
        let sends = SendLayout {
            queue_pair: pair.number(),
            ring: qp.sq.buf,
            blocks: qp.sq.wqe_cnt,
            doorbell_record: qp.dbrec.wrapping_add(1),
            doorbell: qp.bf_reg,
            doorbell_stride: qp.bf_size,
            owns_doorbell: pair.owns_doorbell(),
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
        Ok(Self { sends, receives, completions })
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
