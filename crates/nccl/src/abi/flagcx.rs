//! `flagcxNetAdaptorPlugin_v1`: NCCL's two-sided slots, in FlagCX's order.

use std::ffi::{CStr, c_char, c_int};

use super::net_tables::{CLOSE, Close, DATA_V10, DataV10, Flush, SetupV6, setup_v6};
use super::properties::{V8, devices, get_properties};
use super::{FLAGCX, NAME, Name, PLUGINS, PTR_CUDA, Ptr, Unused, answer, net, required};
use crate::failure::{Code, Failure, guard};

#[repr(C)]
struct Table {
    name: Name,
    init: slot!(),
    devices: slot!(*mut c_int),
    get_properties: slot!(c_int, *mut V8),
    setup: SetupV6,
    close: Close,
    reg_mr: slot!(Ptr, Ptr, usize, c_int, c_int, *mut Ptr),
    reg_mr_dma_buf: slot!(Ptr, Ptr, usize, c_int, u64, c_int, c_int, *mut Ptr),
    dereg_mr: slot!(Ptr, Ptr),
    data: DataV10,
    iflush: Flush,
    test: slot!(Ptr, *mut c_int, *mut c_int),
    /// `iput`, `iget` and `iputSignal`. For these FlagCX reads memory handles as verbs objects of
    /// its own; null turns that off.
    one_sided: [Unused; 3],
    get_device_from_name: slot!(*mut c_char, *mut c_int),
}

#[unsafe(export_name = "flagcxNetAdaptorPlugin_v1")]
static TABLE: Table = Table {
    name: NAME,
    init,
    devices: devices::<FLAGCX>,
    get_properties: get_properties::<FLAGCX, V8>,
    setup: setup_v6::<FLAGCX>(),
    close: CLOSE,
    reg_mr,
    reg_mr_dma_buf,
    dereg_mr: net::dereg_mr,
    data: DATA_V10,
    iflush: net::iflush::<true>,
    test: net::test,
    one_sided: [None; 3],
    get_device_from_name,
};

extern "C" fn init() -> Code {
    net::init_once(FLAGCX, None)
}

/// FlagCX registers a user's buffer on any accelerator, whatever the properties say, and hangs after
/// an error. Success with no handle, which a failed call has left, makes it copy the buffer instead.
fn decline_on_failure(kind: c_int, result: Code) -> Code {
    if kind == PTR_CUDA && result != Code::InternalError { Code::Success } else { result }
}

// The one flag asks for strict ordering, which the engine's completions already give.
unsafe extern "C" fn reg_mr(
    comm: Ptr,
    data: Ptr,
    size: usize,
    kind: c_int,
    _flags: c_int,
    handle: *mut Ptr,
) -> Code {
    // SAFETY: the contract.
    decline_on_failure(kind, unsafe { net::reg_mr(comm, data, size, kind, handle) })
}

unsafe extern "C" fn reg_mr_dma_buf(
    comm: Ptr,
    data: Ptr,
    size: usize,
    kind: c_int,
    offset: u64,
    fd: c_int,
    _flags: c_int,
    handle: *mut Ptr,
) -> Code {
    // SAFETY: the contract.
    decline_on_failure(kind, unsafe {
        net::reg_mr_dma_buf(comm, data, size, kind, offset, fd, handle)
    })
}

unsafe extern "C" fn get_device_from_name(name: *mut c_char, index: *mut c_int) -> Code {
    // SAFETY: the contract.
    guard("getDevFromName", || unsafe {
        let plugin = &PLUGINS[FLAGCX];
        let name = CStr::from_ptr(required(name)?).to_string_lossy();
        for device in 0..plugin.device_count()? as c_int {
            if plugin.describe(device)?.device.name == name {
                return answer(index, device);
            }
        }
        Err(Failure::argument(format_args!("no device in use is called {name:?}")))
    })
}
