//! The two-sided slots, each in its newest form.

use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::Arc;

use super::{NCCL, PLUGINS, Ptr, answer, buffer, read_handle, required};
use crate::connect::ListenComm;
use crate::domain::Domain;
use crate::failure::{Code, Failure, Result, guard};
use crate::log::Logger;
use crate::net::{Message, RecvComm, Request, SendComm};
use crate::opaque::{self, Opaque};
use crate::pool::Slot;
use crate::registration::Registration;

/// `ncclNetCommConfig_t`.
#[repr(C)]
pub struct Config {
    traffic_class: c_int,
}

impl Config {
    /// # Safety
    /// `config` is null or valid.
    pub unsafe fn class(config: *const Self) -> Result<Option<u8>> {
        // SAFETY: the caller's promise.
        let class = unsafe { config.as_ref() }.map(|it| it.traffic_class).filter(|&it| it >= 0);
        class.map(u8::try_from).transpose().map_err(|_| {
            Failure::usage(
                "the communicator's traffic class (NCCL_IB_TC, trafficClass) is over 255",
            )
        })
    }
}

/// What `init` gives a communicator.
struct Context {
    class: Option<u8>,
}

/// # Safety
/// `context` is null or the plugin's.
unsafe fn class_of(context: Ptr) -> Option<u8> {
    // SAFETY: the caller's promise.
    unsafe { opaque::find::<Context>(context) }?.class
}

/// What `irecv` finds in its result under LL and LL128, whose kernels poll the data itself.
const OPTIONAL_COMPLETION: usize = 1;

/// The request of a flush. A receive is visible to the GPU by the time it is done.
struct Flushed;

pub unsafe extern "C" fn init(
    context: *mut Ptr,
    _comm_id: u64,
    config: *const Config,
    logger: Option<Logger>,
    _profiler: Ptr,
) -> Code {
    // SAFETY: the contract.
    guard("init", || unsafe {
        crate::log::start(logger)?;
        let context = required(context)?;
        let class = Config::class(config)?;
        PLUGINS[NCCL].init(true)?;
        answer(context, opaque::give(Context { class }))
    })
}

/// The `init` of a table that has no `finalize`.
pub fn init_once(plugin: usize, logger: Option<Logger>) -> Code {
    guard("init", || crate::log::start(logger).and_then(|()| PLUGINS[plugin].init(false)))
}

pub unsafe extern "C" fn finalize(context: Ptr) -> Code {
    guard("finalize", || {
        // SAFETY: the contract.
        unsafe { opaque::take::<Context>(context) }?;
        PLUGINS[NCCL].finalize()
    })
}

pub unsafe extern "C" fn listen<const PLUGIN: usize>(
    context: Ptr,
    device: c_int,
    handle: Ptr,
    comm: *mut Ptr,
) -> Code {
    // SAFETY: the contract.
    guard("listen", || unsafe {
        answer(comm, null_mut())?;
        let listener = PLUGINS[PLUGIN].listen(device, class_of(context))?;
        answer(handle.cast(), listener.handle().encode())?;
        answer(comm, opaque::give(listener))
    })
}

pub unsafe extern "C" fn connect(
    context: Ptr,
    device: c_int,
    handle: Ptr,
    comm: *mut Ptr,
    _device_comm: *mut Ptr,
) -> Code {
    // SAFETY: the contract.
    unsafe { dial(NCCL, device, Ok(class_of(context)), handle, comm) }
}

/// # Safety
/// As for a `connect` slot.
pub unsafe fn dial(
    plugin: usize,
    device: c_int,
    class: Result<Option<u8>>,
    bytes: Ptr,
    comm: *mut Ptr,
) -> Code {
    // SAFETY: the contract.
    guard("connect", || unsafe {
        answer(comm, null_mut())?;
        let mut handle = read_handle(bytes)?;
        let connected = PLUGINS[plugin].connect(device, class?, &mut handle);
        answer(bytes.cast(), handle.encode())?;
        answer(comm, connected?.map(opaque::give).unwrap_or_default())
    })
}

pub unsafe extern "C" fn accept(listener: Ptr, comm: *mut Ptr, _device_comm: *mut Ptr) -> Code {
    // SAFETY: the contract.
    guard("accept", || unsafe {
        answer(comm, null_mut())?;
        let listener = opaque::get::<ListenComm>(listener)?;
        let Some(greeted) = listener.accept()? else { return Ok(()) };
        answer(comm, opaque::give(RecvComm::new(Arc::clone(&listener.domain), greeted)?))
    })
}

/// # Safety
/// As for a `regMr` slot.
pub unsafe fn register(
    comm: Ptr,
    (data, size, kind): (Ptr, usize, c_int),
    dma_buf: Option<(c_int, u64)>,
    handle: *mut Ptr,
) -> Code {
    // SAFETY: the contract.
    guard("regMr", || unsafe {
        answer(handle, null_mut())?;
        let domain: &Arc<Domain> = match opaque::find::<SendComm>(comm) {
            Some(sender) => &sender.domain,
            None => &opaque::get::<RecvComm>(comm)?.domain,
        };
        let registration = Registration::new(domain, buffer(data, size, kind, dma_buf)?)?;
        answer(handle, opaque::give(registration))
    })
}

pub unsafe extern "C" fn reg_mr<Size: TryInto<usize>>(
    comm: Ptr,
    data: Ptr,
    size: Size,
    kind: c_int,
    handle: *mut Ptr,
) -> Code {
    match length(size) {
        // SAFETY: the contract.
        Ok(size) => unsafe { register(comm, (data, size, kind), None, handle) },
        Err(failure) => guard("regMr", || Err(failure)),
    }
}

pub unsafe extern "C" fn reg_mr_dma_buf(
    comm: Ptr,
    data: Ptr,
    size: usize,
    kind: c_int,
    offset: u64,
    fd: c_int,
    handle: *mut Ptr,
) -> Code {
    // SAFETY: the contract.
    unsafe { register(comm, (data, size, kind), Some((fd, offset)), handle) }
}

pub unsafe extern "C" fn dereg_mr(_comm: Ptr, handle: Ptr) -> Code {
    // SAFETY: the contract. NCCL's own transport also takes null for nothing to do.
    if handle.is_null() { Code::Success } else { unsafe { close::<Registration>(handle) } }
}

pub unsafe extern "C" fn close<T: 'static>(object: Ptr) -> Code {
    // SAFETY: the contract.
    guard("close", || unsafe { opaque::take::<T>(object).map(drop) })
}

/// Earlier tables give sizes as `int`.
#[inline]
fn length(size: impl TryInto<usize>) -> Result<usize> {
    size.try_into().map_err(|_| Failure::argument("a size is negative"))
}

/// # Safety
/// Unless `size` is 0, `handle` is null or the plugin's, and lives for `'a`.
#[inline]
unsafe fn message<'a>(tag: c_int, data: Ptr, size: usize, handle: Ptr) -> Message<'a> {
    // SAFETY: the caller's promise.
    let registration = if size == 0 { None } else { unsafe { opaque::find(handle) } };
    Message { tag, address: data as usize, len: size as u64, registration }
}

pub unsafe extern "C" fn isend<Size: TryInto<usize>>(
    comm: Ptr,
    data: Ptr,
    size: Size,
    tag: c_int,
    handle: Ptr,
    _profiler_handle: Ptr,
    request: *mut Ptr,
) -> Code {
    // SAFETY: the contract.
    guard("isend", || unsafe {
        answer(request, null_mut())?;
        let posted = opaque::get::<SendComm>(comm)?.send(message(tag, data, length(size)?, handle));
        answer(request, posted?.unwrap_or_default())
    })
}

pub unsafe extern "C" fn irecv<Size: TryInto<usize>>(
    comm: Ptr,
    count: c_int,
    data: *mut Ptr,
    sizes: *mut Size,
    tags: *mut c_int,
    handles: *mut Ptr,
    _profiler_handles: *mut Ptr,
    request: *mut Ptr,
) -> Code {
    // SAFETY: the contract, by which each list has `count` entries.
    guard("irecv", || unsafe {
        // The hint must not pass for a request.
        let is_polled = required(request)?.read().addr() == OPTIONAL_COMPLETION;
        answer(request, null_mut())?;
        let data = required(data)?;
        let sizes = required(sizes)?;
        let tags = required(tags)?;
        let messages = (0..length(count)?).map(|at| {
            let handle = if handles.is_null() { null_mut() } else { *handles.add(at) };
            Ok(message(*tags.add(at), *data.add(at), length(sizes.add(at).read())?, handle))
        });
        let posted = opaque::get::<RecvComm>(comm)?.receive(messages, is_polled)?;
        answer(request, posted.unwrap_or_default())
    })
}

/// FlagCX needs a request even though there is nothing to wait for; NCCL takes null for that.
pub unsafe extern "C" fn iflush<const NEEDS_REQUEST: bool>(
    comm: Ptr,
    _count: c_int,
    _data: *mut Ptr,
    _sizes: *mut c_int,
    _handles: *mut Ptr,
    request: *mut Ptr,
) -> Code {
    static FLUSHED: Opaque<Flushed> = Opaque::new(Flushed);
    // SAFETY: the contract.
    guard("iflush", || unsafe {
        opaque::get::<RecvComm>(comm)?;
        answer(request, if NEEDS_REQUEST { FLUSHED.as_ptr() } else { null_mut() })
    })
}

pub unsafe extern "C" fn test(request: Ptr, done: *mut c_int, sizes: *mut c_int) -> Code {
    // SAFETY: the contract, by which `sizes` is null or has an entry for each buffer.
    guard("test", || unsafe {
        answer(done, 0)?;
        let Some(slot) = opaque::find::<Slot<Request>>(request) else {
            let flushed = opaque::find::<Flushed>(request);
            flushed.ok_or_else(|| Failure::misuse(format_args!("{request:p} is not a request")))?;
            return answer(done, 1);
        };
        let report = |index, len| {
            if !sizes.is_null() {
                sizes.add(index).write(len);
            }
        };
        answer(done, slot.poll(|request| request.poll(report))?.into())
    })
}
