//! The parts of UCP's ABI that are used. Names are those of its headers, against which `layout`
//! checks every offset and constant. The library reads only the fields that a mask names.

#![allow(non_camel_case_types)]

use std::ffi::{c_char, c_int, c_uint, c_void};

pub type Handle = *mut c_void;
pub type ucs_status_t = i8;

pub const UCS_OK: ucs_status_t = 0;
pub const UCS_ERR_INVALID_PARAM: ucs_status_t = -5;
pub const UCS_ERR_BUSY: ucs_status_t = -15;
pub const UCS_ERR_NOT_CONNECTED: ucs_status_t = -24;
pub const UCS_ERR_CONNECTION_RESET: ucs_status_t = -25;
pub const UCS_ERR_LAST: ucs_status_t = -100;

pub const UCP_PARAM_FIELD_FEATURES: u64 = 1;
pub const UCP_PARAM_FIELD_MT_WORKERS_SHARED: u64 = 1 << 5;
pub const UCP_FEATURE_TAG: u64 = 1;
pub const UCP_FEATURE_RMA: u64 = 1 << 1;
pub const UCP_FEATURE_WAKEUP: u64 = 1 << 4;

pub const UCP_WORKER_PARAM_FIELD_THREAD_MODE: u64 = 1;
pub const UCP_WORKER_PARAM_FIELD_FLAGS: u64 = 1 << 5;
pub const UCP_WORKER_FLAG_IGNORE_REQUEST_LEAK: u64 = 1;
pub const UCS_THREAD_MODE_SERIALIZED: c_int = 1;

pub const UCP_EP_PARAM_FIELD_REMOTE_ADDRESS: u64 = 1;
pub const UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE: u64 = 1 << 1;
pub const UCP_EP_PARAM_FIELD_ERR_HANDLER: u64 = 1 << 2;
pub const UCP_ERR_HANDLING_MODE_PEER: c_int = 1;
pub const UCP_EP_CLOSE_FLAG_FORCE: u32 = 1;

pub const UCP_MEM_MAP_PARAM_FIELD_ADDRESS: u64 = 1;
pub const UCP_MEM_MAP_PARAM_FIELD_LENGTH: u64 = 1 << 1;
pub const UCP_MEM_ATTR_FIELD_ADDRESS: u64 = 1;
pub const UCP_MEM_ATTR_FIELD_LENGTH: u64 = 1 << 1;
pub const UCP_MEM_ATTR_FIELD_MEM_TYPE: u64 = 1 << 2;
pub const UCS_MEMORY_TYPE_HOST: c_int = 0;

pub const UCP_OP_ATTR_FIELD_CALLBACK: u32 = 1 << 1;
pub const UCP_OP_ATTR_FIELD_USER_DATA: u32 = 1 << 2;
pub const UCP_OP_ATTR_FIELD_FLAGS: u32 = 1 << 4;
pub const UCP_OP_ATTR_FIELD_MEMORY_TYPE: u32 = 1 << 6;
pub const UCP_OP_ATTR_FIELD_MEMH: u32 = 1 << 8;
pub const UCP_OP_ATTR_FLAG_NO_IMM_CMPL: u32 = 1 << 16;

pub const UCS_LOG_LEVEL_FATAL: c_int = 0;
pub const UCS_LOG_LEVEL_WARN: c_int = 2;
pub const UCS_LOG_FUNC_RC_STOP: c_int = 0;
pub const UCS_LOG_FUNC_RC_CONTINUE: c_int = 1;

/// The last argument is a `va_list`, which x86-64 and Arm both pass as a pointer.
pub type ucs_log_func_t = unsafe extern "C" fn(
    *const c_char,
    c_uint,
    *const c_char,
    c_int,
    Handle,
    *const c_char,
    Handle,
) -> c_int;

#[repr(C)]
#[derive(Default)]
pub struct ucp_params_t {
    pub field_mask: u64,
    pub features: u64,
    pub _request_size_to_sender_mask: [u64; 4],
    pub mt_workers_shared: c_int,
    pub _rest: [u64; 3],
}

#[repr(C)]
#[derive(Default)]
pub struct ucp_worker_params_t {
    pub field_mask: u64,
    pub thread_mode: c_int,
    pub _cpu_mask_to_event_fd: [u64; 19],
    pub flags: u64,
    pub _rest: [u64; 3],
}

#[repr(C)]
pub struct ucp_err_handler_t {
    pub cb: unsafe extern "C" fn(Handle, Handle, ucs_status_t),
    pub arg: Handle,
}

#[repr(C)]
pub struct ucp_ep_params_t {
    pub field_mask: u64,
    pub address: *const u8,
    pub err_mode: c_int,
    pub err_handler: ucp_err_handler_t,
    pub _rest: [u64; 8],
}

#[repr(C)]
#[derive(Default)]
pub struct ucp_mem_map_params_t {
    pub field_mask: u64,
    pub address: *mut u8,
    pub length: usize,
    pub _rest: [u64; 2],
}

#[repr(C)]
#[derive(Default)]
pub struct ucp_mem_attr_t {
    pub field_mask: u64,
    pub address: *mut u8,
    pub length: usize,
    pub mem_type: c_int,
}

#[repr(C)]
pub struct ucp_tag_recv_info_t {
    sender_tag: u64,
    pub length: usize,
}

#[repr(C)]
#[derive(Default)]
pub struct ucp_request_param_t {
    pub op_attr_mask: u32,
    pub flags: u32,
    pub request: Handle,
    pub cb: *const c_void,
    pub datatype: u64,
    pub user_data: Handle,
    pub reply_buffer: Handle,
    pub memory_type: c_int,
    pub recv_info: Handle,
    pub memh: Handle,
}
