//! The slots of the one-sided tables, each in the form that its newest version has.

use std::ffi::c_int;
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicU32, Ordering};

use ferrywire::Block;

use super::properties::V12;
use super::{NCCL, PLUGINS, Ptr, answer, buffer, net, read_handle, required};
use crate::failure::{Code, Failure, Result, guard};
use crate::log::Logger;
use crate::opaque;
use crate::pool::Slot;
use crate::rma::{Context, Extent, Group, Request, Signal};

const SIGNAL_INCREMENT: u32 = 1;
const SIGNAL_ADD: u32 = 2;
/// The device type of a plugin whose operations the host's CPU starts.
const GIN_PROXY: c_int = 2;

/// How `ncclRmaConfig_t` starts. Contexts share the group's connections, which reach every rank,
/// so the traffic class and the choice of peers that follow have nothing to decide.
#[repr(C)]
pub struct Config {
    pub contexts: c_int,
}

/// `ncclRmaProperties_t`
#[repr(C)]
pub struct GroupProperties {
    flushes_all_puts_on_any_signal: bool,
}

#[repr(transparent)]
pub struct Properties(V12);

impl From<V12> for Properties {
    fn from(mut properties: V12) -> Self {
        properties.device_type = GIN_PROXY;
        Self(properties)
    }
}

/// It fails where no NIC can add signals, and NCCL then turns to its own back end.
pub unsafe extern "C" fn init(context: *mut Ptr, comm_id: u64, logger: Option<Logger>) -> Code {
    // SAFETY: the contract.
    let code = unsafe { net::init(context, comm_id, null(), logger, null_mut()) };
    if code != Code::Success {
        return code;
    }
    guard("init", || {
        PLUGINS[NCCL].check_one_sided().map_err(|failure| {
            tracing::info!("leaving one-sided operations to the host: {}", failure.message);
            // SAFETY: the context has just been made, and a host does not finalize what failed.
            unsafe { net::finalize(context.replace(null_mut())) };
            // It has no message, as this is nothing to warn of.
            Failure::usage("")
        })
    })
}

pub unsafe extern "C" fn get_group_properties(
    _group: Ptr,
    properties: *mut GroupProperties,
) -> Code {
    // A signal vouches only for its own sender's puts.
    let ours = GroupProperties { flushes_all_puts_on_any_signal: false };
    // SAFETY: the contract.
    guard("getRmaProperties", || unsafe { answer(properties, ours) })
}

pub unsafe extern "C" fn listen(
    _context: Ptr,
    device: c_int,
    handle: Ptr,
    listener: *mut Ptr,
) -> Code {
    // SAFETY: the contract.
    guard("listen", || unsafe {
        answer(listener, null_mut())?;
        let made = PLUGINS[NCCL].listen_one_sided(device)?;
        answer(handle.cast(), made.handle().encode())?;
        answer(listener, opaque::give(made))
    })
}

// The context is not looked at: NCCL 2.30 passes the net plugin's, which may not be this library.
pub unsafe extern "C" fn connect(
    _context: Ptr,
    handles: *mut Ptr,
    ranks: c_int,
    rank: c_int,
    listener: Ptr,
    group: *mut Ptr,
    abort_flag: *const AtomicU32,
) -> Code {
    // SAFETY: the contract, by which there is a handle for each rank.
    guard("connect", || unsafe {
        answer(group, null_mut())?;
        if !(0..ranks).contains(&rank) {
            return Err(Failure::argument(format_args!("there is no rank {rank} among {ranks}")));
        }
        let handles = std::slice::from_raw_parts(required(handles)?, ranks as usize);
        let handles = handles.iter().map(|&it| read_handle(it)).collect::<Result<Vec<_>>>()?;
        let abort_flag = abort_flag.as_ref();
        let is_aborted = || abort_flag.is_some_and(|flag| flag.load(Ordering::Acquire) != 0);
        let made = Group::connect(opaque::get(listener)?, &handles, rank as usize, is_aborted)?;
        answer(group, opaque::give(made))
    })
}

pub unsafe extern "C" fn create_context(
    group: Ptr,
    config: *mut Config,
    contexts: *mut Ptr,
) -> Code {
    // SAFETY: the contract.
    guard("createContext", || unsafe {
        answer(contexts, null_mut())?;
        let count = (*required(config)?).contexts;
        if count < 1 {
            return Err(Failure::argument(format_args!("it takes 1 context or more, not {count}")));
        }
        answer(contexts, opaque::give(Context::new(opaque::get(group)?, count as usize)))
    })
}

// The flags are hints about PCI ordering. A signal is added only once its data is in place.
pub unsafe extern "C" fn reg_mr_sym(
    group: Ptr,
    data: Ptr,
    size: usize,
    kind: c_int,
    _flags: u64,
    window: *mut Ptr,
) -> Code {
    // SAFETY: the contract.
    guard("regMrSym", || unsafe {
        answer(window, null_mut())?;
        answer(window, opaque::get::<Group>(group)?.register(buffer(data, size, kind, None))?)
    })
}

pub unsafe extern "C" fn reg_mr_sym_dma_buf(
    group: Ptr,
    data: Ptr,
    size: usize,
    kind: c_int,
    offset: u64,
    fd: c_int,
    _flags: u64,
    window: *mut Ptr,
) -> Code {
    // SAFETY: the contract.
    guard("regMrSymDmaBuf", || unsafe {
        answer(window, null_mut())?;
        let buffer = buffer(data, size, kind, Some((fd, offset)));
        answer(window, opaque::get::<Group>(group)?.register(buffer)?)
    })
}

pub unsafe extern "C" fn dereg_mr_sym(group: Ptr, window: Ptr) -> Code {
    // SAFETY: the contract.
    guard("deregMrSym", || unsafe { opaque::get::<Group>(group)?.deregister(window) })
}

// The flags of these three let a doorbell wait, and the engine rings its own.
pub unsafe extern "C" fn iput(
    contexts: Ptr,
    context: c_int,
    from_offset: u64,
    from: Ptr,
    size: usize,
    to_offset: u64,
    to: Ptr,
    rank: u32,
    _flags: u32,
    request: *mut Ptr,
) -> Code {
    // SAFETY: the contract.
    unsafe {
        start("iput", contexts, request, |it| {
            let extent = extent((from, from_offset), (to, to_offset), size)?;
            it.put((context as usize, rank as usize), extent, None)
        })
    }
}

pub unsafe extern "C" fn iput_signal(
    contexts: Ptr,
    context: c_int,
    from_offset: u64,
    from: Ptr,
    size: usize,
    to_offset: u64,
    to: Ptr,
    rank: u32,
    offset: u64,
    window: Ptr,
    value: u64,
    operation: u32,
    is_strong: bool,
    _flags: u32,
    request: *mut Ptr,
) -> Code {
    // SAFETY: the contract.
    unsafe {
        start("iputSignal", contexts, request, |it| {
            let value = addend(operation, value)?;
            let signal = Signal { window: opaque::get(window)?, offset, value, is_strong };
            let extent = extent((from, from_offset), (to, to_offset), size)?;
            it.put((context as usize, rank as usize), extent, Some(signal))
        })
    }
}

pub unsafe extern "C" fn iget(
    contexts: Ptr,
    context: c_int,
    from_offset: u64,
    from: Ptr,
    size: usize,
    to_offset: u64,
    to: Ptr,
    rank: u32,
    _flags: u32,
    request: *mut Ptr,
) -> Code {
    // SAFETY: the contract.
    unsafe {
        start("iget", contexts, request, |it| {
            let extent = extent((to, to_offset), (from, from_offset), size)?;
            it.get((context as usize, rank as usize), extent)
        })
    }
}

fn addend(operation: u32, value: u64) -> Result<u64> {
    match operation {
        SIGNAL_INCREMENT => Ok(1),
        SIGNAL_ADD => Ok(value),
        _ => Err(Failure::argument(format_args!("{operation:#x} is not a signal operation"))),
    }
}

/// What moves between two windows, each with its offset. With no bytes, they are not looked at.
///
/// # Safety
/// Otherwise each is null or the plugin's, and lives for `'a`.
unsafe fn extent<'a>(
    local: (Ptr, u64),
    remote: (Ptr, u64),
    size: usize,
) -> Result<Option<Extent<'a>>> {
    if size == 0 {
        return Ok(None);
    }
    let block = Block::new(local.1, remote.1, size as u64);
    // SAFETY: the caller's promise.
    unsafe {
        Ok(Some(Extent { local: opaque::get(local.0)?, remote: opaque::get(remote.0)?, block }))
    }
}

/// # Safety
/// As for a slot that starts an operation.
unsafe fn start(
    slot: &str,
    contexts: Ptr,
    request: *mut Ptr,
    operation: impl FnOnce(&Context) -> Result<Ptr>,
) -> Code {
    // SAFETY: the contract.
    guard(slot, || unsafe {
        answer(request, null_mut())?;
        answer(request, operation(opaque::get(contexts)?)?)
    })
}

pub unsafe extern "C" fn iflush(
    contexts: Ptr,
    context: c_int,
    _window: Ptr,
    rank: u32,
    request: *mut Ptr,
) -> Code {
    // SAFETY: the contract.
    unsafe { start("iflush", contexts, request, |it| it.flush((context as usize, rank as usize))) }
}

pub unsafe extern "C" fn test(_group: Ptr, request: Ptr, done: *mut c_int) -> Code {
    // SAFETY: the contract.
    guard("test", || unsafe {
        answer(done, 0)?;
        answer(done, opaque::get::<Slot<Request>>(request)?.poll(Request::poll)?.into())
    })
}

pub unsafe extern "C" fn progress(contexts: Ptr) -> Code {
    // SAFETY: the contract.
    guard("rmaProgress", || unsafe { opaque::get(contexts).map(Context::progress) })
}

pub unsafe extern "C" fn query_last_error(contexts: Ptr, has_error: *mut bool) -> Code {
    // SAFETY: the contract.
    guard("queryLastError", || unsafe {
        answer(has_error, opaque::get::<Context>(contexts)?.has_error())
    })
}
