//! libibverbs' functions over the model.

// Every function here relies on libibverbs' contract with its caller, and on nothing else.
#![allow(unsafe_op_in_unsafe_fn)]

use std::cell::Cell;
use std::ffi::{c_int, c_uint, c_void};
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, PoisonError};

use ferrywire_transport::verbs::Library;
use ferrywire_transport::verbs::sys::*;

use super::calls::{Call, Calls};
use super::nic::{Completions, Fabric, Pair, Region, Request};

pub const LIBRARY: Library = Library {
    get_device_list,
    free_device_list,
    open_device,
    close_device,
    query_device,
    query_port,
    query_gid,
    query_pkey,
    get_async_event,
    ack_async_event,
    alloc_pd,
    dealloc_pd,
    reg_mr_iova2,
    dereg_mr,
    create_comp_channel,
    destroy_comp_channel,
    create_cq,
    destroy_cq,
    get_cq_event,
    ack_cq_events,
    create_qp,
    modify_qp,
    destroy_qp,
    fork_init,
    reg_dmabuf_mr: Some(reg_dmabuf_mr),
    is_fork_initialized: Some(is_fork_initialized),
    query_ece: Some(query_ece),
    set_ece: Some(set_ece),
    data_direct: || None,
};

#[repr(C)]
struct Listed {
    device: Device,
    fabric: Arc<Mutex<Fabric>>,
    calls: Arc<Calls>,
    nic: usize,
}

/// The addresses of every lab's `Listed`, which are never freed.
static DEVICES: Mutex<Vec<usize>> = Mutex::new(Vec::new());

pub fn list(name: &str, fabric: &Arc<Mutex<Fabric>>, calls: &Arc<Calls>, nic: usize) {
    let mut device = Device::default();
    device.name.iter_mut().zip(name.bytes()).for_each(|(to, byte)| *to = byte as _);
    let listed = Box::new(Listed { device, fabric: fabric.clone(), calls: calls.clone(), nic });
    DEVICES.lock().unwrap().push(Box::into_raw(listed) as usize);
}

thread_local!(static IN_DRIVER: Cell<bool> = const { Cell::new(false) });

pub fn is_in_driver() -> bool {
    IN_DRIVER.get()
}

/// The model's work all happens in here, so that the cost tests can leave it out.
#[unsafe(no_mangle)]
#[inline(never)]
fn in_model_driver(work: &mut dyn FnMut()) {
    IN_DRIVER.set(true);
    work();
    IN_DRIVER.set(false);
}

unsafe fn with<T>(context: *mut Context, mut work: impl FnMut(&mut Fabric, usize) -> T) -> T {
    let listed = &*(*context).device.cast::<Listed>();
    let mut result = None;
    // A failed assertion may have poisoned it, and a second panic would hide the first.
    let fabric = || listed.fabric.lock().unwrap_or_else(PoisonError::into_inner);
    in_model_driver(&mut || result = Some(work(&mut fabric(), listed.nic)));
    result.unwrap()
}

unsafe fn slowly(context: *mut Context, call: Call) {
    let listed = &*(*context).device.cast::<Listed>();
    listed.calls.enter(call, listed.nic);
}

unsafe fn make<T>(context: *mut Context, object: T) -> *mut T {
    with(context, |fabric, _| fabric.objects += 1);
    Box::into_raw(Box::new(object))
}

unsafe fn free<T>(context: *mut Context, object: *mut T) -> c_int {
    with(context, |fabric, _| fabric.objects -= 1);
    drop(Box::from_raw(object));
    0
}

unsafe fn failing<T>(errno: c_int, result: T) -> T {
    *libc::__errno_location() = errno;
    result
}

unsafe extern "C" fn get_device_list(count: *mut c_int) -> *mut *mut Device {
    let devices = DEVICES.lock().unwrap();
    let list = libc::calloc(devices.len() + 1, size_of::<usize>()).cast::<usize>();
    list.copy_from(devices.as_ptr(), devices.len());
    *count = devices.len() as c_int;
    list.cast()
}

unsafe extern "C" fn free_device_list(list: *mut *mut Device) {
    libc::free(list.cast());
}

unsafe extern "C" fn open_device(device: *mut Device) -> *mut Context {
    let mut context = Context { device, num_comp_vectors: 4, ..Context::default() };
    context.cmd_fd = libc::eventfd(0, 0);
    context.async_fd = libc::eventfd(0, 0);
    context.ops.poll_cq = Some(poll_cq);
    context.ops.req_notify_cq = Some(req_notify_cq);
    context.ops.post_send = Some(post_send);
    context.ops.post_recv = Some(post_recv);
    let context = Box::into_raw(Box::new(context));
    with(context, |fabric, nic| {
        fabric.objects += 1;
        fabric.nics[nic].listeners.push((*context).async_fd);
    });
    context
}

unsafe extern "C" fn close_device(context: *mut Context) -> c_int {
    with(context, |fabric, nic| fabric.nics[nic].listeners.retain(|&it| it != (*context).async_fd));
    libc::close((*context).cmd_fd);
    libc::close((*context).async_fd);
    free(context, context)
}

unsafe extern "C" fn query_device(context: *mut Context, out: *mut DeviceAttr) -> c_int {
    let traits = with(context, |fabric, nic| fabric.nics[nic].traits.clone());
    let out = &mut *out;
    out.vendor_id = traits.vendor;
    out.max_mr_size = traits.max_mr_size;
    out.max_qp_wr = traits.max_qp_wr;
    out.max_cqe = traits.max_cqe;
    out.max_sge = traits.max_sge;
    out.max_sge_rd = traits.max_sge_rd;
    out.max_qp_rd_atom = traits.reads;
    out.max_qp_init_rd_atom = traits.reads;
    out.atomic_cap = traits.atomics.into();
    0
}

unsafe extern "C" fn query_port(context: *mut Context, _: u8, out: *mut PortAttr) -> c_int {
    slowly(context, Call::QueryPort);
    with(context, |fabric, index| {
        let nic = &fabric.nics[index];
        let out = &mut *out;
        out.state = if nic.active { PORT_ACTIVE } else { 1 };
        out.max_mtu = MTU_4096;
        out.active_mtu = nic.traits.mtu;
        out.max_msg_sz = nic.traits.max_message;
        (out.link_layer, out.lid) =
            if nic.traits.infiniband { (1, index as u16 + 1) } else { (2, 0) };
        out.pkey_tbl_len = PARTITIONS.len() as u16;
        0
    })
}

unsafe extern "C" fn query_gid(context: *mut Context, _: u8, index: c_int, out: *mut Gid) -> c_int {
    let gid = with(context, |fabric, nic| fabric.nics[nic].gids.get(&(index as u8)).copied());
    *out = gid.unwrap_or_default();
    0
}

const PARTITIONS: [u16; 4] = [0xffff, 0, 0x0012, 0x8012];

unsafe extern "C" fn query_pkey(_: *mut Context, _: u8, index: c_int, out: *mut u16) -> c_int {
    *out = PARTITIONS[index as usize].to_be();
    0
}

unsafe extern "C" fn get_async_event(context: *mut Context, out: *mut AsyncEvent) -> c_int {
    let event = with(context, |fabric, nic| {
        let Some((kind, element)) = fabric.nics[nic].events.pop_front() else {
            libc::eventfd_read((*context).async_fd, &mut 0);
            return None;
        };
        if kind == EVENT_QP_ACCESS_ERR {
            fabric.pair((*(element as *mut Qp)).qp_num).open_events += 1;
        }
        Some((kind, element))
    });
    let Some((event_type, element)) = event else { return failing(libc::EAGAIN, -1) };
    *out = AsyncEvent { element: element as _, event_type };
    0
}

unsafe extern "C" fn ack_async_event(event: *mut AsyncEvent) {
    if (*event).event_type == EVENT_QP_ACCESS_ERR {
        let qp = (*event).element.cast::<Qp>();
        with((*qp).context, |fabric, _| fabric.pair((*qp).qp_num).open_events -= 1);
    }
}

unsafe extern "C" fn alloc_pd(context: *mut Context) -> *mut Pd {
    make(context, Pd { context })
}

unsafe extern "C" fn dealloc_pd(domain: *mut Pd) -> c_int {
    with((*domain).context, |fabric, nic| {
        let in_use =
            fabric.nics[nic].regions.iter().flatten().any(|it| it.domain == domain as usize)
                || fabric.pairs.values().any(|pair| pair.domain == domain as usize);
        fabric.require(!in_use, "a protection domain was freed while in use");
    });
    free((*domain).context, domain)
}

const GPU_PAGE_SHIFT: u32 = 21;

unsafe fn register(
    pd: *mut Pd,
    address: usize,
    len: usize,
    iova: u64,
    access: c_uint,
    dmabuf: bool,
) -> *mut Mr {
    let context = (*pd).context;
    slowly(context, Call::Register);
    let key = with(context, |fabric, nic| {
        let nic = &mut fabric.nics[nic];
        let len = len as u64;
        let on_gpu = fabric.gpu.contains(&address);
        let writes_remotely_only = access & ACCESS_LOCAL_WRITE == 0
            && access & (ACCESS_REMOTE_WRITE | ACCESS_REMOTE_ATOMIC) != 0;
        let rejected =
            nic.traits.rejected | if nic.traits.atomics { 0 } else { ACCESS_REMOTE_ATOMIC };
        let misaligned = address as u64 % 4096 != iova % 4096;
        let bad_length = len == 0 || len > nic.traits.max_mr_size;
        let bad_access = access & rejected != 0 || !access & nic.traits.required != 0;
        // As `ib_umem_find_best_pgsz`: a page is no larger than its two addresses agree.
        let largest = if on_gpu { GPU_PAGE_SHIFT } else { fabric.huge_pages.unwrap_or(12) };
        let shift = (address as u64 ^ iova).trailing_zeros().min(largest);
        let pages = (iova + len).div_ceil(1 << shift) - (iova >> shift);
        let mapped: u64 = nic.regions.iter().flatten().map(|region| region.pages).sum();
        let is_full = mapped + pages > nic.traits.pages;
        if bad_access || writes_remotely_only || misaligned || bad_length || is_full {
            return Err(libc::EINVAL);
        } else if on_gpu && !dmabuf && !fabric.peer_memory {
            return Err(libc::EFAULT);
        } else if nic.locked + len > nic.traits.lockable {
            return Err(libc::ENOMEM);
        }
        nic.locked += len;
        let slot = nic.regions.iter().position(Option::is_none).unwrap_or(nic.regions.len());
        nic.regions.resize_with(nic.regions.len().max(slot + 1), || None);
        let domain = pd as usize;
        let posted = Vec::new();
        nic.regions[slot] =
            Some(Region { domain, address, iova, len, pages, access, on_gpu, posted });
        Ok(slot as u32 + 1)
    });
    match key {
        Ok(key) => make(context, Mr { context, pd, lkey: key, rkey: key, ..Mr::default() }),
        Err(errno) => failing(errno, null_mut()),
    }
}

unsafe extern "C" fn reg_mr_iova2(
    pd: *mut Pd,
    at: *mut c_void,
    len: usize,
    iova: u64,
    access: c_uint,
) -> *mut Mr {
    register(pd, at as usize, len, iova, access, false)
}

unsafe extern "C" fn reg_dmabuf_mr(
    pd: *mut Pd,
    offset: u64,
    len: usize,
    iova: u64,
    _: c_int,
    access: c_uint,
) -> *mut Mr {
    let gpu = with((*pd).context, |fabric, _| fabric.gpu.clone());
    if offset as usize + len > gpu.len() {
        return failing(libc::EINVAL, null_mut());
    }
    register(pd, gpu.start + offset as usize, len, iova, access, true)
}

unsafe extern "C" fn dereg_mr(region: *mut Mr) -> c_int {
    slowly((*region).context, Call::Deregister);
    with((*region).context, |fabric, nic| {
        let key = (*region).lkey;
        let posted =
            |pair: &Pair| pair.nic == nic && pair.receives.iter().any(|it| it.1.lkey == key);
        fabric
            .require(!fabric.pairs.values().any(posted), "memory was freed under a posted receive");
        let nic = &mut fabric.nics[nic];
        nic.locked -= nic.regions[key as usize - 1].take().unwrap().len;
    });
    free((*region).context, region)
}

unsafe extern "C" fn create_comp_channel(context: *mut Context) -> *mut CompChannel {
    make(context, CompChannel { context, fd: libc::eventfd(0, libc::EFD_SEMAPHORE) })
}

unsafe extern "C" fn destroy_comp_channel(channel: *mut CompChannel) -> c_int {
    with((*channel).context, |fabric, _| {
        let in_use = fabric.completions.values().any(|queue| queue.descriptor == (*channel).fd);
        fabric.require(!in_use, "a channel was freed before its queue");
    });
    libc::close((*channel).fd);
    free((*channel).context, channel)
}

unsafe extern "C" fn create_cq(
    context: *mut Context,
    size: c_int,
    _: *mut c_void,
    channel: *mut CompChannel,
    vector: c_int,
) -> *mut Cq {
    slowly(context, Call::CreateCq);
    if size > with(context, |fabric, nic| fabric.nics[nic].traits.max_cqe) || vector >= 4 {
        return failing(libc::EINVAL, null_mut());
    }
    let cq = make(context, Cq { context });
    with(context, |fabric, _| {
        let queue =
            Completions { size: size as usize, descriptor: (*channel).fd, ..Default::default() };
        fabric.completions.insert(cq as usize, queue);
    });
    cq
}

unsafe extern "C" fn destroy_cq(cq: *mut Cq) -> c_int {
    slowly((*cq).context, Call::DestroyCq);
    with((*cq).context, |fabric, _| {
        let in_use = fabric.pairs.values().any(|pair| pair.completions == cq as usize);
        fabric.require(!in_use, "a completion queue was freed before its queue pair");
        fabric.completions.remove(&(cq as usize));
    });
    free((*cq).context, cq)
}

unsafe extern "C" fn get_cq_event(
    channel: *mut CompChannel,
    _: *mut *mut Cq,
    _: *mut *mut c_void,
) -> c_int {
    libc::eventfd_read((*channel).fd, &mut 0)
}

unsafe extern "C" fn ack_cq_events(_: *mut Cq, _: c_uint) {}

unsafe extern "C" fn create_qp(pd: *mut Pd, wanted: *mut QpInitAttr) -> *mut Qp {
    let context = (*pd).context;
    slowly(context, Call::CreateQp);
    let wanted = &*wanted;
    let traits = with(context, |fabric, nic| fabric.nics[nic].traits.clone());
    let capacity = wanted.cap;
    let depths = 1..=traits.max_qp_wr as u32;
    if !traits.connects || !wanted.srq.is_null() {
        return failing(libc::EOPNOTSUPP, null_mut());
    } else if !depths.contains(&capacity.max_send_wr)
        || !depths.contains(&capacity.max_recv_wr)
        || capacity.max_send_sge > traits.max_sge as u32
        || capacity.max_inline_data > traits.inline
    {
        return failing(libc::EINVAL, null_mut());
    }
    let qp = make(context, Qp { context, qp_context: wanted.qp_context, ..Qp::default() });
    with(context, |fabric, nic| {
        // `mlx5dv_create_qp(3)`: that scatters small reads by way of the completion, to the I/O address.
        fabric.require(wanted.sq_sig_all == 0, "a queue pair signals every request");
        (*qp).qp_num = (17..).find(|number| !fabric.pairs.contains_key(number)).unwrap();
        let object = qp as usize;
        let domain = pd as usize;
        let completions = wanted.send_cq as usize;
        let reliable = wanted.qp_type == QPT_RC;
        let ece = traits.ece;
        let pair =
            Pair { nic, object, domain, completions, reliable, capacity, ece, ..Pair::default() };
        fabric.pairs.insert((*qp).qp_num, pair);
    });
    qp
}

unsafe extern "C" fn modify_qp(qp: *mut Qp, given: *mut QpAttr, _mask: c_int) -> c_int {
    with((*qp).context, |fabric, nic| {
        let traits = fabric.nics[nic].traits.clone();
        let given = *given;
        let known = &mut fabric.pair((*qp).qp_num).attributes;
        let reads = given.max_rd_atomic.max(given.max_dest_rd_atomic);
        if given.qp_state != known.qp_state + 1
            || given.path_mtu > traits.mtu
            || c_int::from(reads) > traits.reads
            || (given.qp_access_flags & ACCESS_REMOTE_ATOMIC != 0 && !traits.atomics)
        {
            return libc::EINVAL;
        }
        let QpAttr { pkey_index, qp_access_flags, .. } =
            if given.qp_state == QPS_INIT { given } else { *known };
        *known = QpAttr { pkey_index, qp_access_flags, ..given };
        if given.qp_state == QPS_RTR {
            let pair = fabric.pair((*qp).qp_num);
            pair.ece &= pair.wanted_ece.unwrap_or(0);
        }
        0
    })
}

unsafe extern "C" fn query_ece(qp: *mut Qp, out: *mut Ece) -> c_int {
    *out = with((*qp).context, |fabric, nic| {
        let options = fabric.pair((*qp).qp_num).ece;
        Ece { vendor_id: fabric.nics[nic].traits.vendor, options, comp_mask: 0 }
    });
    0
}

/// As libmlx5's.
unsafe extern "C" fn set_ece(qp: *mut Qp, wanted: *mut Ece) -> c_int {
    with((*qp).context, |fabric, nic| {
        let traits = &fabric.nics[nic].traits;
        if (*wanted).comp_mask != 0 || (*wanted).vendor_id != traits.vendor {
            return libc::EINVAL;
        } else if traits.ece == 0 {
            return libc::EOPNOTSUPP;
        }
        fabric.pair((*qp).qp_num).wanted_ece = Some((*wanted).options);
        0
    })
}

unsafe extern "C" fn destroy_qp(qp: *mut Qp) -> c_int {
    slowly((*qp).context, Call::DestroyQp);
    // It waits until every event that was read has been acknowledged.
    let try_destroying = |fabric: &mut Fabric, nic: usize| {
        fabric.nics[nic].events.retain(|&(_, element)| element != qp as usize);
        fabric.pair((*qp).qp_num).open_events == 0 && fabric.pairs.remove(&(*qp).qp_num).is_some()
    };
    while !with((*qp).context, try_destroying) {
        std::thread::yield_now();
    }
    free((*qp).context, qp)
}

unsafe extern "C" fn post_send(
    qp: *mut Qp,
    mut next: *mut SendWr,
    rejected: *mut *mut SendWr,
) -> c_int {
    with((*qp).context, |fabric, nic| {
        fabric.require(!rejected.is_null(), "bad_wr was null");
        fabric.counts.doorbells += 1;
        while let Some(&header) = next.as_ref() {
            let segments =
                std::slice::from_raw_parts(header.sg_list, header.num_sge as usize).to_vec();
            let read =
                |it: &Sge| std::slice::from_raw_parts(it.addr as *const u8, it.length as usize);
            let inline = (header.send_flags & SEND_INLINE != 0)
                .then(|| segments.iter().flat_map(read).copied().collect::<Vec<u8>>());
            let reading = header.opcode == WR_RDMA_READ;
            let traits = &fabric.nics[nic].traits;
            let most_segments = if reading { traits.max_sge_rd.max(1) } else { c_int::MAX };
            let most_segments = most_segments.min(traits.working_segments());
            fabric.counts.fenced += usize::from(header.send_flags & SEND_FENCE != 0);
            fabric.counts.requests += 1;
            fabric.counts.reads += usize::from(reading);
            fabric.counts.inline += usize::from(inline.is_some());
            fabric.counts.signalled += usize::from(header.send_flags & SEND_SIGNALED != 0);
            fabric.require(segments.iter().all(|it| it.length > 0), "an empty segment");
            let pair = fabric.pair((*qp).qp_num);
            let fits = pair.outstanding < pair.capacity.max_send_wr
                && pair.attributes.qp_state == QPS_RTS
                && header.num_sge <= most_segments.min(pair.capacity.max_send_sge as c_int)
                && inline
                    .as_ref()
                    .is_none_or(|it| it.len() <= pair.capacity.max_inline_data as usize);
            pair.outstanding += 1;
            pair.sends.push_back(Request { header, segments, inline });
            fabric.require(fits, "a request was beyond its queue's capacity");
            next = header.next;
        }
        fabric.run((*qp).qp_num);
        0
    })
}

unsafe extern "C" fn post_recv(
    qp: *mut Qp,
    mut next: *mut RecvWr,
    rejected: *mut *mut RecvWr,
) -> c_int {
    with((*qp).context, |fabric, _| {
        fabric.require(!rejected.is_null(), "bad_wr was null");
        while let Some(request) = next.as_ref() {
            let pair = fabric.pair((*qp).qp_num);
            pair.receives.push_back((request.wr_id, *request.sg_list));
            let fits = pair.receives.len() <= pair.capacity.max_recv_wr as usize;
            fabric.require(fits, "a receive queue overran");
            fabric.counts.receives += 1;
            next = request.next;
        }
        0
    })
}

unsafe extern "C" fn poll_cq(cq: *mut Cq, most: c_int, out: *mut Wc) -> c_int {
    with((*cq).context, |fabric, _| {
        for count in 0..most {
            let queue = fabric.completions.get_mut(&(cq as usize)).unwrap();
            let Some((entry, number, frees)) = queue.entries.pop_front() else { return count };
            fabric.pair(number).outstanding -= frees;
            *out.add(count as usize) = entry;
        }
        most
    })
}

unsafe extern "C" fn req_notify_cq(cq: *mut Cq, _: c_int) -> c_int {
    with((*cq).context, |fabric, _| {
        fabric.completions.get_mut(&(cq as usize)).unwrap().armed = true
    });
    0
}

unsafe extern "C" fn is_fork_initialized() -> c_uint {
    const UNNEEDED: c_uint = 2;
    UNNEEDED
}

unsafe extern "C" fn fork_init() -> c_int {
    panic!("fork protection was asked for on a kernel that needs none");
}
