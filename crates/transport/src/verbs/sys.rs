//! The parts of `<infiniband/verbs.h>` in use, under the header's own field names.
//!
//! A test compares every size, offset and constant with the installed header. The objects that
//! the library allocates are declared only as far as they are read.

use std::ffi::{c_char, c_int, c_uint, c_void};

/// Plain C data, for which all zeros is a value.
macro_rules! zero_by_default {
    ($($name:ty),*) => {$(
        impl Default for $name {
            fn default() -> Self {
                // SAFETY: every field is an integer, a raw pointer or an optional function.
                unsafe { std::mem::zeroed() }
            }
        }
    )*};
}
zero_by_default!(
    Device,
    Context,
    Pd,
    Mr,
    CompChannel,
    Cq,
    Qp,
    DeviceAttr,
    PortAttr,
    AsyncEvent,
    QpInitAttr,
    QpAttr,
    SendWr,
    RecvWr
);

macro_rules! constants {
    ($($name:ident: $type:ty = $value:expr;)*) => {
        $(pub const $name: $type = $value;)*
        /// Each constant by its name in the header, less `IBV_`.
        pub const CONSTANTS: &[(&str, u64)] = &[$((stringify!($name), $name as u64)),*];
    };
}
constants! {
    ACCESS_LOCAL_WRITE: c_uint = 1;
    ACCESS_REMOTE_WRITE: c_uint = 1 << 1;
    ACCESS_REMOTE_READ: c_uint = 1 << 2;
    ACCESS_REMOTE_ATOMIC: c_uint = 1 << 3;
    ACCESS_RELAXED_ORDERING: c_uint = 1 << 20;
    ATOMIC_NONE: c_uint = 0;
    PORT_ACTIVE: c_uint = 4;
    LINK_LAYER_ETHERNET: u8 = 2;
    QPF_GRH_REQUIRED: u8 = 1;
    MTU_256: c_uint = 1;
    MTU_4096: c_uint = 5;
    FORK_DISABLED: c_uint = 0;
    FORK_UNNEEDED: c_uint = 2;
    QPT_RC: c_uint = 2;
    QPT_UC: c_uint = 3;
    QPS_INIT: c_uint = 1;
    QPS_RTR: c_uint = 2;
    QPS_RTS: c_uint = 3;
    QP_STATE: c_int = 1;
    QP_ACCESS_FLAGS: c_int = 1 << 3;
    QP_PKEY_INDEX: c_int = 1 << 4;
    QP_PORT: c_int = 1 << 5;
    QP_AV: c_int = 1 << 7;
    QP_PATH_MTU: c_int = 1 << 8;
    QP_TIMEOUT: c_int = 1 << 9;
    QP_RETRY_CNT: c_int = 1 << 10;
    QP_RNR_RETRY: c_int = 1 << 11;
    QP_RQ_PSN: c_int = 1 << 12;
    QP_MAX_QP_RD_ATOMIC: c_int = 1 << 13;
    QP_MIN_RNR_TIMER: c_int = 1 << 15;
    QP_SQ_PSN: c_int = 1 << 16;
    QP_MAX_DEST_RD_ATOMIC: c_int = 1 << 17;
    QP_DEST_QPN: c_int = 1 << 20;
    WR_RDMA_WRITE: c_uint = 0;
    WR_SEND: c_uint = 2;
    WR_RDMA_READ: c_uint = 4;
    WR_ATOMIC_FETCH_AND_ADD: c_uint = 6;
    SEND_FENCE: c_uint = 1;
    SEND_SIGNALED: c_uint = 1 << 1;
    SEND_INLINE: c_uint = 1 << 3;
    WC_SUCCESS: c_uint = 0;
    WC_LOC_LEN_ERR: c_uint = 1;
    WC_LOC_QP_OP_ERR: c_uint = 2;
    WC_LOC_PROT_ERR: c_uint = 4;
    WC_WR_FLUSH_ERR: c_uint = 5;
    WC_BAD_RESP_ERR: c_uint = 7;
    WC_LOC_ACCESS_ERR: c_uint = 8;
    WC_REM_INV_REQ_ERR: c_uint = 9;
    WC_REM_ACCESS_ERR: c_uint = 10;
    WC_REM_OP_ERR: c_uint = 11;
    WC_RETRY_EXC_ERR: c_uint = 12;
    WC_RNR_RETRY_EXC_ERR: c_uint = 13;
    WC_REM_ABORT_ERR: c_uint = 16;
    WC_RESP_TIMEOUT_ERR: c_uint = 20;
    EVENT_QP_FATAL: c_uint = 1;
    EVENT_QP_REQ_ERR: c_uint = 2;
    EVENT_QP_ACCESS_ERR: c_uint = 3;
    EVENT_DEVICE_FATAL: c_uint = 8;
    EVENT_PORT_ACTIVE: c_uint = 9;
    EVENT_PORT_ERR: c_uint = 10;
    EVENT_LID_CHANGE: c_uint = 11;
    EVENT_GID_CHANGE: c_uint = 18;
}

#[repr(C)]
pub struct Device {
    pub _ops: [usize; 2],
    pub node_type: c_int,
    pub transport_type: c_int,
    pub name: [c_char; 64],
}

pub type PollCq = unsafe extern "C" fn(*mut Cq, c_int, *mut Wc) -> c_int;
pub type ReqNotifyCq = unsafe extern "C" fn(*mut Cq, c_int) -> c_int;
pub type PostSend = unsafe extern "C" fn(*mut Qp, *mut SendWr, *mut *mut SendWr) -> c_int;
pub type PostRecv = unsafe extern "C" fn(*mut Qp, *mut RecvWr, *mut *mut RecvWr) -> c_int;

/// The data path is not exported: the header calls it through this table.
#[repr(C)]
pub struct ContextOps {
    pub _setup: [usize; 11],
    pub poll_cq: Option<PollCq>,
    pub req_notify_cq: Option<ReqNotifyCq>,
    pub _queues: [usize; 12],
    pub post_send: Option<PostSend>,
    pub post_recv: Option<PostRecv>,
    pub _datagrams: [usize; 5],
}

#[repr(C)]
pub struct Context {
    pub device: *mut Device,
    pub ops: ContextOps,
    pub cmd_fd: c_int,
    pub async_fd: c_int,
    pub num_comp_vectors: c_int,
}

#[repr(C)]
pub struct Pd {
    pub context: *mut Context,
}

#[repr(C)]
pub struct Mr {
    pub context: *mut Context,
    pub pd: *mut Pd,
    pub addr: *mut c_void,
    pub length: usize,
    pub handle: u32,
    pub lkey: u32,
    pub rkey: u32,
}

#[repr(C)]
pub struct CompChannel {
    pub context: *mut Context,
    pub fd: c_int,
}

#[repr(C)]
pub struct Cq {
    pub context: *mut Context,
}

#[repr(C)]
pub struct Qp {
    pub context: *mut Context,
    pub qp_context: *mut c_void,
    pub pd: *mut Pd,
    pub send_cq: *mut Cq,
    pub recv_cq: *mut Cq,
    pub srq: *mut c_void,
    pub handle: u32,
    pub qp_num: u32,
}

#[repr(C)]
pub struct DeviceAttr {
    pub fw_ver: [c_char; 64],
    pub node_guid: u64,
    pub sys_image_guid: u64,
    pub max_mr_size: u64,
    pub page_size_cap: u64,
    pub vendor_id: u32,
    pub vendor_part_id: u32,
    pub hw_ver: u32,
    pub max_qp: c_int,
    pub max_qp_wr: c_int,
    pub device_cap_flags: c_uint,
    pub max_sge: c_int,
    pub max_sge_rd: c_int,
    pub max_cq: c_int,
    pub max_cqe: c_int,
    pub max_mr: c_int,
    pub max_pd: c_int,
    pub max_qp_rd_atom: c_int,
    pub max_ee_rd_atom: c_int,
    pub max_res_rd_atom: c_int,
    pub max_qp_init_rd_atom: c_int,
    pub max_ee_init_rd_atom: c_int,
    pub atomic_cap: c_uint,
    pub _rest: [c_int; 15],
}

#[repr(C)]
pub struct PortAttr {
    pub state: c_uint,
    pub max_mtu: c_uint,
    pub active_mtu: c_uint,
    pub gid_tbl_len: c_int,
    pub port_cap_flags: u32,
    pub max_msg_sz: u32,
    pub bad_pkey_cntr: u32,
    pub qkey_viol_cntr: u32,
    pub pkey_tbl_len: u16,
    pub lid: u16,
    pub sm_lid: u16,
    pub _link: [u8; 8],
    pub link_layer: u8,
    pub flags: u8,
    /// With room for the fields that newer releases append.
    pub _rest: [u32; 8],
}

#[repr(C)]
pub struct AsyncEvent {
    /// A union: the queue pair, or the port number, that the event is about.
    pub element: *mut c_void,
    pub event_type: c_uint,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C, align(8))]
pub struct Gid {
    pub raw: [u8; 16],
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct GlobalRoute {
    pub dgid: Gid,
    pub flow_label: u32,
    pub sgid_index: u8,
    pub hop_limit: u8,
    pub traffic_class: u8,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct AhAttr {
    pub grh: GlobalRoute,
    pub dlid: u16,
    pub sl: u8,
    pub src_path_bits: u8,
    pub static_rate: u8,
    pub is_global: u8,
    pub port_num: u8,
}

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct QpCap {
    pub max_send_wr: u32,
    pub max_recv_wr: u32,
    pub max_send_sge: u32,
    pub max_recv_sge: u32,
    pub max_inline_data: u32,
}

#[repr(C)]
pub struct QpInitAttr {
    pub qp_context: *mut c_void,
    pub send_cq: *mut Cq,
    pub recv_cq: *mut Cq,
    pub srq: *mut c_void,
    pub cap: QpCap,
    pub qp_type: c_uint,
    pub sq_sig_all: c_int,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct QpAttr {
    pub qp_state: c_uint,
    pub cur_qp_state: c_uint,
    pub path_mtu: c_uint,
    pub path_mig_state: c_uint,
    pub qkey: u32,
    pub rq_psn: u32,
    pub sq_psn: u32,
    pub dest_qp_num: u32,
    pub qp_access_flags: c_uint,
    pub cap: QpCap,
    pub ah_attr: AhAttr,
    pub alt_ah_attr: AhAttr,
    pub pkey_index: u16,
    pub alt_pkey_index: u16,
    pub en_sqd_async_notify: u8,
    pub sq_draining: u8,
    pub max_rd_atomic: u8,
    pub max_dest_rd_atomic: u8,
    pub min_rnr_timer: u8,
    pub port_num: u8,
    pub timeout: u8,
    pub retry_cnt: u8,
    pub rnr_retry: u8,
    pub alt_port_num: u8,
    pub alt_timeout: u8,
    pub rate_limit: u32,
}

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Ece {
    pub vendor_id: u32,
    pub options: u32,
    pub comp_mask: u32,
}

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Sge {
    pub addr: u64,
    pub length: u32,
    pub lkey: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct SendWr {
    pub wr_id: u64,
    pub next: *mut SendWr,
    pub sg_list: *mut Sge,
    pub num_sge: c_int,
    pub opcode: c_uint,
    pub send_flags: c_uint,
    pub imm_data: u32,
    /// `wr.rdma.remote_addr`
    pub remote_addr: u64,
    /// `wr.rdma.rkey`
    pub rkey: u32,
    pub _unions: [u64; 9],
}

/// A [`SendWr`] with the other member of its union, `wr.atomic`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct AtomicWr {
    pub _common: [u64; 5],
    pub remote_addr: u64,
    pub compare_add: u64,
    pub swap: u64,
    pub rkey: u32,
    pub _unions: [u64; 7],
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct RecvWr {
    pub wr_id: u64,
    pub next: *mut RecvWr,
    pub sg_list: *mut Sge,
    pub num_sge: c_int,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Wc {
    pub wr_id: u64,
    pub status: c_uint,
    pub opcode: c_uint,
    pub vendor_err: u32,
    pub byte_len: u32,
    pub _rest: [u32; 6],
}
