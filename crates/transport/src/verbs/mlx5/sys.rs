//! What `mlx5dv.h` says of a queue pair's memory, and libmlx5 loaded at run time.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;

use crate::Result;
use crate::verbs::sys as verbs;

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct WorkQueue {
    pub buf: *mut u8,
    pub wqe_cnt: u32,
    pub stride: u32,
}

#[derive(Default)]
#[repr(C)]
pub struct Qp {
    /// The receive queue's record, then the send queue's.
    pub dbrec: *mut u32,
    pub sq: WorkQueue,
    pub rq: WorkQueue,
    pub bf_reg: *mut u8,
    pub bf_size: u32,
    pub comp_mask: u64,
    /// Filled in only if `comp_mask` asks.
    pub optional: [u64; 4],
}

#[derive(Default)]
#[repr(C)]
pub struct Cq {
    pub buf: *mut u8,
    pub dbrec: *mut u32,
    pub cqe_cnt: u32,
    pub cqe_size: u32,
    pub cq_uar: *mut u8,
    pub cqn: u32,
    pub comp_mask: u64,
}

#[repr(C)]
pub struct Objects {
    pub qp_in: *mut verbs::Qp,
    pub qp_out: *mut Qp,
    pub cq_in: *mut verbs::Cq,
    pub cq_out: *mut Cq,
    pub other_kinds: [usize; 10],
}

pub const OBJ_QP_AND_CQ: u64 = 0b11;

#[derive(Clone, Copy)]
pub struct Library {
    pub is_supported: unsafe extern "C" fn(*mut c_void) -> bool,
    pub init_obj: unsafe extern "C" fn(*mut Objects, u64) -> c_int,
}

impl Library {
    pub fn shared() -> Result<Self> {
        static SHARED: OnceLock<Result<Library>> = OnceLock::new();
        const REMEDY: &str =
            "install rdma-core 28 or later (Debian: ibverbs-providers; Fedora: libibverbs)";
        // SAFETY: the name fixes the interface.
        let load = || unsafe {
            let file = ferrywire_sys::library::Library::load("libmlx5.so.1", REMEDY)?;
            Ok(Self {
                is_supported: file.function("mlx5dv_is_supported")?,
                init_obj: file.function("mlx5dv_init_obj")?,
            })
        };
        SHARED.get_or_init(load).clone()
    }
}
