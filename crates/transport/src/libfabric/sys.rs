//! The parts of libfabric's ABI that are used. Names are those of its headers, against which
//! `layout` checks every offset and constant. A structure that the library allocates may stop
//! after the last field in use.

#![allow(non_camel_case_types)]

use std::ffi::{c_char, c_int, c_void};

use crate::Span;

pub const FI_RMA: u64 = 1 << 2;
pub const FI_TAGGED: u64 = 1 << 3;
pub const FI_READ: u64 = 1 << 8;
pub const FI_WRITE: u64 = 1 << 9;
pub const FI_RECV: u64 = 1 << 10;
pub const FI_SEND: u64 = 1 << 11;
pub const FI_REMOTE_READ: u64 = 1 << 12;
pub const FI_REMOTE_WRITE: u64 = 1 << 13;
pub const FI_MORE: u64 = 1 << 18;
pub const FI_COMPLETION: u64 = 1 << 24;
pub const FI_DELIVERY_COMPLETE: u64 = 1 << 28;
pub const FI_HMEM: u64 = 1 << 47;
pub const FI_REMOTE_COMM: u64 = 1 << 52;
pub const FI_DIRECTED_RECV: u64 = 1 << 59;
pub const FI_CONTEXT2: u64 = 1 << 52;
pub const FI_SOURCE: u64 = 1 << 57;
pub const FI_CONTEXT: u64 = 1 << 59;
pub const FI_ADDR_UNSPEC: u64 = u64::MAX;

pub const FI_MR_LOCAL: c_int = 1 << 2;
pub const FI_MR_RAW: c_int = 1 << 3;
pub const FI_MR_VIRT_ADDR: c_int = 1 << 4;
pub const FI_MR_ALLOCATED: c_int = 1 << 5;
pub const FI_MR_PROV_KEY: c_int = 1 << 6;
pub const FI_MR_ENDPOINT: c_int = 1 << 9;
pub const FI_MR_HMEM: c_int = 1 << 10;

pub const FI_SOCKADDR: u32 = 1;
pub const FI_SOCKADDR_IN6: u32 = 3;
pub const FI_ADDR_STR: u32 = 9;
pub const FI_EP_RDM: c_int = 3;
pub const FI_THREAD_SAFE: c_int = 1;
pub const FI_RM_ENABLED: c_int = 2;
pub const FI_PROGRESS_MANUAL: c_int = 2;
pub const FI_CQ_FORMAT_MSG: c_int = 2;
pub const FI_WAIT_NONE: c_int = 0;
pub const FI_WAIT_FD: c_int = 3;
pub const FI_GETWAIT: c_int = 5;
pub const FI_ENABLE: c_int = 6;
pub const FI_OPT_ENDPOINT: c_int = 0;
pub const FI_HMEM_CUDA: c_int = 1;
pub const FI_HMEM_ROCR: c_int = 2;
pub const FI_EAVAIL: c_int = 259;

// Newer than the oldest supported headers: checked where the installed ones have them.
pub const FI_MR_DMABUF: u64 = 1 << 40;
pub const FI_OPT_CUDA_API_PERMITTED: c_int = 10;
pub const FI_OPT_SHARED_MEMORY_PERMITTED: c_int = 11;
pub const FI_OPT_EFA_EMULATED_READ: c_int = 1 - (0xefa << 16);
pub const FI_OPT_EFA_EMULATED_WRITE: c_int = 2 - (0xefa << 16);
pub const FI_OPT_EFA_WRITE_IN_ORDER_ALIGNED_128_BYTES: c_int = 6 - (0xefa << 16);
/// In no public header, so a domain tests that it has the effect: see `Domain::revokes_keys`.
pub const OFI_MR_NOCACHE: u64 = 1 << 60;

pub const fn version(major: u32, minor: u32) -> u32 {
    major << 16 | minor
}

type Unused = *const c_void;
pub type Context = *mut c_void;

#[repr(C)]
pub struct fi_info {
    pub next: *mut fi_info,
    pub caps: u64,
    pub mode: u64,
    pub addr_format: u32,
    pub src_addrlen: usize,
    dest_addrlen: usize,
    pub src_addr: *mut c_void,
    _dest_addr_handle: [Unused; 2],
    pub tx_attr: *mut fi_tx_attr,
    pub rx_attr: *mut fi_rx_attr,
    pub ep_attr: *mut fi_ep_attr,
    pub domain_attr: *mut fi_domain_attr,
    pub fabric_attr: *mut fi_fabric_attr,
}

#[repr(C)]
pub struct fi_tx_attr {
    _caps_mode: [u64; 2],
    pub op_flags: u64,
    _orders: [u64; 2],
    pub inject_size: usize,
    pub size: usize,
}

#[repr(C)]
pub struct fi_rx_attr {
    _caps_to_orders: [u64; 5],
    total_buffered_recv: usize,
    pub size: usize,
}

#[repr(C)]
pub struct fi_ep_attr {
    pub r#type: c_int,
    pub protocol: u32,
    protocol_version: u32,
    pub max_msg_size: usize,
}

#[repr(C)]
pub struct fi_domain_attr {
    domain: Unused,
    pub name: *mut c_char,
    pub threading: c_int,
    control_progress: c_int,
    pub data_progress: c_int,
    pub resource_mgmt: c_int,
    pub av_type: c_int,
    pub mr_mode: c_int,
    pub mr_key_size: usize,
    _cq_data_size_and_count: [usize; 2],
    pub ep_cnt: usize,
}

#[repr(C)]
pub struct fi_fabric_attr {
    fabric: Unused,
    name: Unused,
    pub prov_name: *mut c_char,
}

#[repr(C)]
pub struct fid {
    fclass: usize,
    context: Unused,
    pub ops: *const fi_ops,
}

#[repr(C)]
pub struct fi_ops {
    size: usize,
    pub close: unsafe extern "C" fn(*mut fid) -> c_int,
    pub bind: unsafe extern "C" fn(*mut fid, *mut fid, u64) -> c_int,
    pub control: unsafe extern "C" fn(*mut fid, c_int, *mut c_void) -> c_int,
}

type Open<A, T> = unsafe extern "C" fn(*mut fid, *mut A, *mut *mut T, Context) -> c_int;

#[repr(C)]
pub struct fid_fabric {
    fid: fid,
    pub ops: *const fi_ops_fabric,
}

#[repr(C)]
pub struct fi_ops_fabric {
    size: usize,
    pub domain: Open<fi_info, fid_domain>,
    _passive_ep_to_wait_open: [Unused; 3],
    pub trywait: unsafe extern "C" fn(*mut fid, *mut *mut fid, c_int) -> c_int,
}

#[repr(C)]
pub struct fid_domain {
    fid: fid,
    pub ops: *const fi_ops_domain,
    pub mr: *const fi_ops_mr,
}

#[repr(C)]
pub struct fi_ops_domain {
    size: usize,
    pub av_open: Open<fi_av_attr, fid_av>,
    pub cq_open: Open<fi_cq_attr, fid_cq>,
    pub endpoint: Open<fi_info, fid_ep>,
}

#[repr(C)]
pub struct fi_ops_mr {
    size: usize,
    _reg_regv: [Unused; 2],
    pub regattr: unsafe extern "C" fn(*mut fid, *const fi_mr_attr, u64, *mut *mut fid_mr) -> c_int,
}

#[repr(C)]
pub struct fid_mr {
    fid: fid,
    pub mem_desc: *mut c_void,
    pub key: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct fi_mr_attr {
    /// An `iovec` or, with `FI_MR_DMABUF`, a `fi_mr_dmabuf`.
    pub mr_iov: *const c_void,
    pub iov_count: usize,
    pub access: u64,
    pub offset: u64,
    pub requested_key: u64,
    pub _context_and_auth_key: [usize; 3],
    pub iface: c_int,
    pub device: u64,
    pub _later_versions: [usize; 8],
}

#[repr(C)]
pub struct fi_mr_dmabuf {
    pub fd: c_int,
    pub offset: u64,
    pub len: usize,
    pub base_addr: usize,
}

#[repr(C)]
#[derive(Default)]
pub struct fi_av_attr {
    pub r#type: c_int,
    pub rx_ctx_bits: c_int,
    pub count: usize,
    pub _rest: [u64; 4],
}

#[repr(C)]
pub struct fid_av {
    fid: fid,
    pub ops: *const fi_ops_av,
}

#[repr(C)]
pub struct fi_ops_av {
    size: usize,
    pub insert: unsafe extern "C" fn(*mut fid, *const u8, usize, *mut u64, u64, Context) -> c_int,
}

#[repr(C)]
#[derive(Default)]
pub struct fi_cq_attr {
    pub size: usize,
    pub flags: u64,
    pub format: c_int,
    pub wait_obj: c_int,
    pub _rest: [u64; 2],
}

#[repr(C)]
pub struct fid_cq {
    fid: fid,
    pub ops: *const fi_ops_cq,
}

#[repr(C)]
pub struct fi_ops_cq {
    size: usize,
    pub read: unsafe extern "C" fn(*mut fid, *mut fi_cq_msg_entry, usize) -> isize,
    readfrom: Unused,
    pub readerr: unsafe extern "C" fn(*mut fid, *mut fi_cq_err_entry, u64) -> isize,
    pub sread: unsafe extern "C" fn(*mut fid, *mut fi_cq_msg_entry, usize, Unused, c_int) -> isize,
    _sreadfrom_signal: [Unused; 2],
    pub strerror:
        unsafe extern "C" fn(*mut fid, c_int, *const c_void, *mut c_char, usize) -> *const c_char,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct fi_cq_msg_entry {
    pub op_context: usize,
    flags: u64,
    pub len: usize,
}

#[repr(C)]
#[derive(Default)]
pub struct fi_cq_err_entry {
    pub op_context: usize,
    _flags_to_olen: [u64; 6],
    pub err: c_int,
    pub prov_errno: c_int,
    pub err_data: *const c_void,
    err_data_size: usize,
    _later_versions: [u64; 4],
}

#[repr(C)]
pub struct fid_ep {
    fid: fid,
    pub ops: *const fi_ops_ep,
    pub cm: *const fi_ops_cm,
    msg: Unused,
    pub rma: *const fi_ops_rma,
    pub tagged: *const fi_ops_tagged,
}

#[repr(C)]
pub struct fi_ops_ep {
    size: usize,
    cancel: Unused,
    pub getopt: unsafe extern "C" fn(*mut fid, c_int, c_int, *mut c_void, *mut usize) -> c_int,
    pub setopt: unsafe extern "C" fn(*mut fid, c_int, c_int, *const c_void, usize) -> c_int,
}

#[repr(C)]
pub struct fi_ops_cm {
    size: usize,
    setname: Unused,
    pub getname: unsafe extern "C" fn(*mut fid, *mut u8, *mut usize) -> c_int,
}

type Post<M> = unsafe extern "C" fn(*mut fid, *const M, u64) -> isize;

#[repr(C)]
pub struct fi_ops_tagged {
    size: usize,
    _recv_recvv: [Unused; 2],
    pub recvmsg: Post<fi_msg_tagged>,
    _send_sendv: [Unused; 2],
    pub sendmsg: Post<fi_msg_tagged>,
    pub inject: unsafe extern "C" fn(*mut fid, *const u8, usize, u64, u64) -> isize,
}

#[repr(C)]
pub struct fi_msg_tagged {
    pub msg_iov: *const Span,
    pub desc: *mut *mut c_void,
    pub iov_count: usize,
    pub addr: u64,
    pub tag: u64,
    pub ignore: u64,
    pub context: Context,
    pub data: u64,
}

#[repr(C)]
pub struct fi_ops_rma {
    size: usize,
    _read_readv: [Unused; 2],
    pub readmsg: Post<fi_msg_rma>,
    _write_writev: [Unused; 2],
    pub writemsg: Post<fi_msg_rma>,
}

#[repr(C)]
pub struct fi_rma_iov {
    pub addr: u64,
    pub len: usize,
    pub key: u64,
}

#[repr(C)]
pub struct fi_msg_rma {
    pub msg_iov: *const Span,
    pub desc: *mut *mut c_void,
    pub iov_count: usize,
    pub addr: u64,
    pub rma_iov: *const fi_rma_iov,
    pub rma_iov_count: usize,
    pub context: Context,
    pub data: u64,
}

#[repr(C)]
#[derive(Default)]
pub struct fi_context2 {
    internal: [usize; 8],
}
