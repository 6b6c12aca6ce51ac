//! A queue pair with its own completion queue and channel, and its way from new to ready.

use std::ffi::{c_int, c_uint};
use std::io;
use std::os::fd::RawFd;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use super::chores::Deferred;
use super::device::{Device, never_block};
use super::doorbell::OwnDoorbell;
use super::library::status;
use super::object::Owned;
use super::queues::SEGMENTS;
use super::{diagnosis, sys};
use crate::{Error, ErrorKind, Result};

/// The inline sizes to ask for. No query gives the limit. The first fills a ConnectX request of
/// 256 bytes, which is what its doorbell page can take whole.
const INLINE_SIZES: [u32; 7] = [220, 128, 96, 64, 48, 32, 0];

/// The least send queue that has room for a message, a transfer and the two requests of a flush.
pub(super) const LEAST_DEPTH: u32 = 4;
const LEAST_RECEIVES: u32 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Service {
    Reliable,
    Unreliable,
}

/// Who writes a queue pair's requests and rings its doorbell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Poster {
    Driver,
    /// This process, past the driver, whose lock on shared doorbells it cannot take.
    Cpu,
    /// As for the CPU, and nothing sleeps on its completions.
    Gpu,
}

/// What a queue pair is asked to hold, before the device's limits.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub service: Service,
    pub poster: Poster,
    pub depth: u32,
    pub receives: u32,
    /// The most inline bytes worth asking for.
    pub inline: u32,
}

/// Dropping it destroys the queue pair at once, which is a link's fence, and the rest later.
pub struct QueuePair {
    qp: Owned<sys::Qp>,
    belongings: Deferred<Belongings>,
    /// Written by whichever thread reads the device's events.
    last_event: Arc<AtomicU32>,
    capacity: sys::QpCap,
    service: Service,
    device: Arc<Device>,
}

struct Belongings {
    cq: Owned<sys::Cq>,
    channel: Option<Owned<sys::CompChannel>>,
    doorbell: Option<OwnDoorbell>,
    _device: Arc<Device>,
}

impl QueuePair {
    pub(super) fn create(device: &Arc<Device>, shape: Shape) -> Result<Self> {
        let (library, name) = (&device.library, &device.name);
        let mut capacity = fit(device, shape)?;
        // Every request completes when a queue pair fails, so the queue has room for them all.
        let completions = capacity.max_send_wr + capacity.max_recv_wr;
        let failed = |what: &str, bytes_each: u32, cause| {
            let bytes = u64::from(completions * bytes_each);
            diagnosis::locking(&format!("making a {what} on {name}"), bytes, cause)
        };
        let channel = (shape.poster != Poster::Gpu).then(|| open_channel(device)).transpose()?;
        // Spreads the links' interrupts.
        let vectors = device.context_fields().num_comp_vectors.max(1);
        let vector = channel.as_ref().map_or(0, |channel| channel.fields().fd % vectors);
        // SAFETY: the device and the channel outlive the queue.
        let cq = unsafe {
            let context = device.context();
            let size = completions as c_int;
            let channel = channel.as_ref().map_or(ptr::null_mut(), Owned::as_ptr);
            let made = (library.create_cq)(context, size, ptr::null_mut(), channel, vector);
            Owned::new(made, library.destroy_cq)
        }
        .map_err(|cause| failed("completion queue", 64, cause))?;

        let doorbell =
            (shape.poster != Poster::Driver).then(|| OwnDoorbell::take(device)).flatten();
        let domain = doorbell.as_ref().map_or(device.domain.as_ptr(), OwnDoorbell::domain);
        let last_event = Arc::new(AtomicU32::new(0));
        let mut qp = Err(io::ErrorKind::InvalidInput.into());
        for inline in INLINE_SIZES.into_iter().filter(|&size| size <= shape.inline) {
            capacity.max_inline_data = inline;
            let mut attributes = sys::QpInitAttr {
                qp_context: Arc::as_ptr(&last_event).cast_mut().cast(),
                send_cq: cq.as_ptr(),
                recv_cq: cq.as_ptr(),
                cap: capacity,
                qp_type: match shape.service {
                    Service::Reliable => sys::QPT_RC,
                    Service::Unreliable => sys::QPT_UC,
                },
                // With `sq_sig_all`, mlx5 puts a small read's data in its completion, from where its
                // driver copies it to the I/O address as if that were a pointer.
                ..Default::default()
            };
            // SAFETY: the domain, the queue and `last_event` outlive the queue pair.
            qp = unsafe {
                let made = (library.create_qp)(domain, &mut attributes);
                Owned::new(made, library.destroy_qp)
            };
            if qp.is_ok() {
                // Some drivers grant less than was asked rather than fail.
                capacity.max_inline_data = inline.min(attributes.cap.max_inline_data);
                break;
            }
        }
        let qp = qp.map_err(|cause| match cause.raw_os_error() {
            Some(libc::EOPNOTSUPP | libc::ENOSYS) => {
                let service = if shape.service == Service::Reliable { "RC" } else { "UC" };
                Error::new(ErrorKind::Absent, format!("{name} has no {service} queue pairs"))
            }
            _ => failed("queue pair", 256, cause),
        })?;
        let service = shape.service;
        let device = device.clone();
        let belongings = Belongings { cq, channel, doorbell, _device: device.clone() };
        let belongings = device.helper.defer_drop(belongings);
        Ok(Self { qp, belongings, last_event, capacity, service, device })
    }

    pub fn device(&self) -> &Arc<Device> {
        &self.device
    }

    pub fn qp(&self) -> *mut sys::Qp {
        self.qp.as_ptr()
    }

    pub fn cq(&self) -> *mut sys::Cq {
        self.belongings.cq.as_ptr()
    }

    pub fn number(&self) -> u32 {
        self.qp.fields().qp_num
    }

    /// What may be outstanding. The driver's queues may be larger.
    pub fn capacity(&self) -> sys::QpCap {
        self.capacity
    }

    pub(super) fn service(&self) -> Service {
        self.service
    }

    pub(super) fn descriptor(&self) -> RawFd {
        self.channel().fields().fd
    }

    fn channel(&self) -> &Owned<sys::CompChannel> {
        self.belongings.channel.as_ref().expect("only links sleep, and a CPU posts theirs")
    }

    /// Whether no other queue pair rings its doorbell.
    pub(super) fn owns_doorbell(&self) -> bool {
        self.belongings.doorbell.is_some()
    }

    /// Why the NIC stopped this queue pair, if it has said.
    pub(super) fn stop_reason(&self) -> Option<&'static str> {
        diagnosis::event(self.last_event.load(Ordering::Relaxed))
    }

    /// Reads one completion event, if there is one.
    pub(super) fn take_event(&self) -> Result<bool> {
        let library = &self.device.library;
        let (mut cq, mut context) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel lives, and does not block.
        match status(unsafe {
            (library.get_cq_event)(self.channel().as_ptr(), &mut cq, &mut context)
        }) {
            Ok(()) => {
                // SAFETY: the event named this queue.
                unsafe { (library.ack_cq_events)(cq, 1) };
                Ok(true)
            }
            Err(cause) if matches!(cause.raw_os_error(), Some(libc::EAGAIN | libc::EINTR)) => {
                Ok(false)
            }
            Err(cause) => Err(Error::os("reading a completion event", cause)),
        }
    }

    /// Binds it to a port, after which it takes receives.
    pub(super) fn initialise(&self, port: u8, partition_index: u16) -> io::Result<()> {
        // Each region's own rights decide. Some NICs reject a right that they lack.
        let atomics = if self.device.has_atomics() { sys::ACCESS_REMOTE_ATOMIC } else { 0 };
        let attributes = sys::QpAttr {
            port_num: port,
            pkey_index: partition_index,
            qp_access_flags: match self.service {
                Service::Reliable => sys::ACCESS_REMOTE_READ | sys::ACCESS_REMOTE_WRITE | atomics,
                Service::Unreliable => 0,
            },
            ..Default::default()
        };
        self.enter(
            sys::QPS_INIT,
            attributes,
            sys::QP_PORT | sys::QP_PKEY_INDEX | sys::QP_ACCESS_FLAGS,
            0,
        )
    }

    pub(super) fn ready_to_receive(&self, attributes: sys::QpAttr) -> io::Result<()> {
        let always = sys::QP_AV | sys::QP_PATH_MTU | sys::QP_DEST_QPN | sys::QP_RQ_PSN;
        self.enter(
            sys::QPS_RTR,
            attributes,
            always,
            sys::QP_MAX_DEST_RD_ATOMIC | sys::QP_MIN_RNR_TIMER,
        )
    }

    pub(super) fn ready_to_send(&self, attributes: sys::QpAttr) -> io::Result<()> {
        let reliable =
            sys::QP_TIMEOUT | sys::QP_RETRY_CNT | sys::QP_RNR_RETRY | sys::QP_MAX_QP_RD_ATOMIC;
        self.enter(sys::QPS_RTS, attributes, sys::QP_SQ_PSN, reliable)
    }

    /// The kernel insists on exactly the attributes of each step and service.
    fn enter(
        &self,
        state: c_uint,
        mut attributes: sys::QpAttr,
        always: c_int,
        reliable: c_int,
    ) -> io::Result<()> {
        attributes.qp_state = state;
        let mask =
            sys::QP_STATE | always | if self.service == Service::Reliable { reliable } else { 0 };
        // SAFETY: the queue pair lives, and `attributes` has the header's layout.
        status(unsafe { (self.device.library.modify_qp)(self.qp(), &mut attributes, mask) })
    }
}

fn open_channel(device: &Device) -> Result<Owned<sys::CompChannel>> {
    let (library, name) = (&device.library, &device.name);
    // SAFETY: the queue pair that holds the channel holds the device too.
    unsafe {
        Owned::new((library.create_comp_channel)(device.context()), library.destroy_comp_channel)
    }
    .and_then(|channel| never_block(channel.fields().fd).map(|()| channel))
    .map_err(|cause| Error::os(&format!("making a completion channel on {name}"), cause))
}

/// Cuts a shape down to the device's limits.
fn fit(device: &Device, shape: Shape) -> Result<sys::QpCap> {
    let limit = |value: c_int| value.max(0) as u32;
    let (requests, completions) = (limit(device.limits.max_qp_wr), limit(device.limits.max_cqe));
    if requests < LEAST_RECEIVES || completions < 2 * LEAST_RECEIVES {
        return Err(Error::failed(format!(
            "{} allows only {requests} requests in a queue and {completions} completions",
            device.name
        )));
    }
    // Some drivers reject an empty receive queue.
    let receives = shape.receives.clamp(1, requests.min(completions / 2));
    Ok(sys::QpCap {
        max_send_wr: shape.depth.clamp(LEAST_DEPTH, requests.min(completions - receives)),
        max_recv_wr: receives,
        max_send_sge: limit(device.limits.max_sge).clamp(1, SEGMENTS as u32),
        max_recv_sge: 1,
        max_inline_data: 0,
    })
}
