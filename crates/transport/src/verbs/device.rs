//! An open device: its protection domain, its limits and its asynchronous events.

use std::ffi::{CStr, c_int};
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};

use ferrywire_sys::sync::lock;

use super::chores::Helper;
use super::fork::PrivateContext;
use super::library::{Library, created, status};
use super::object::Owned;
use super::{diagnosis, sys};
use crate::{Error, ErrorKind, Options, Result};

/// The PCI vendor of AMD's ionic NICs.
const PENSANDO: u32 = 0x1dd8;

pub struct Device {
    pub(super) library: Library,
    pub(super) name: String,
    pub(super) limits: sys::DeviceAttr,
    /// Counts the events after which a link has to look at its port again.
    changes: AtomicU64,
    broken: AtomicBool,
    /// Each port in use, and its state when last queried. A query can wait for the kernel's routing
    /// lock, so links look here.
    ports: Vec<(u8, Mutex<Option<PortState>>)>,
    /// Held from a query to its record, so that an older answer cannot replace a newer.
    querying: Mutex<()>,
    /// Held from reading an event to its record, so that whoever finds none knows them all.
    reading: Mutex<()>,
    pub(super) helper: Helper,
    pub(super) domain: Owned<sys::Pd>,
    context: PrivateContext,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum PortState {
    Active { lid: u16 },
    Down,
    Unreadable,
}

impl Device {
    /// `None` if the library does not list the device.
    pub(super) fn open(library: Library, name: &str, ports: &[u8]) -> Result<Option<Self>> {
        let failed = |doing: &str, cause| Error::os(&format!("{doing} {name}"), cause);
        let Some(context) = open_context(&library, name).map_err(|e| failed("opening", e))? else {
            return Ok(None);
        };
        let raw = context.get().as_ptr();
        let mut limits = sys::DeviceAttr::default();
        // SAFETY: the context is open, and `limits` has the header's layout.
        status(unsafe { (library.query_device)(raw, &mut limits) })
            .map_err(|cause| failed("querying", cause))?;
        // ionic reports more than this, which is what AMD's own library keeps to.
        if limits.vendor_id == PENSANDO {
            limits.max_sge = limits.max_sge.min(2);
            limits.max_qp_wr = limits.max_qp_wr.min(32767);
        }
        // SAFETY: the context is open, and is dropped after the domain.
        let domain = unsafe { Owned::new((library.alloc_pd)(raw), library.dealloc_pd) }
            .map_err(|cause| failed("making a protection domain on", cause))?;
        never_block(context.get().fields().async_fd).map_err(|cause| failed("watching", cause))?;
        Ok(Some(Self {
            library,
            name: name.into(),
            limits,
            changes: AtomicU64::new(0),
            broken: AtomicBool::new(false),
            ports: ports.iter().map(|&port| (port, Mutex::new(None))).collect(),
            querying: Mutex::new(()),
            reading: Mutex::new(()),
            helper: Helper::default(),
            domain,
            context,
        }))
    }

    pub fn context(&self) -> *mut sys::Context {
        self.context.get().as_ptr()
    }

    pub(super) fn context_fields(&self) -> &sys::Context {
        self.context.get().fields()
    }

    /// Whether it both starts and serves atomics, which take the place of a read in its queues.
    pub(super) fn has_atomics(&self) -> bool {
        let limits = &self.limits;
        limits.atomic_cap != sys::ATOMIC_NONE
            && limits.max_qp_rd_atom.min(limits.max_qp_init_rd_atom) > 0
    }

    /// How many reads a queue pair may have in flight.
    pub(super) fn reads_started(&self) -> u8 {
        read_depth(self.limits.max_qp_init_rd_atom)
    }

    /// How many of the peer's it may serve at once.
    pub(super) fn reads_served(&self) -> u8 {
        read_depth(self.limits.max_qp_rd_atom)
    }

    /// Asks the kernel, which may be slow.
    pub(super) fn port(&self, port: u8) -> Result<sys::PortAttr> {
        let _in_order = lock(&self.querying);
        let mut attributes = sys::PortAttr::default();
        // SAFETY: the context is open, and `attributes` is at least as large as the header's.
        let outcome =
            status(unsafe { (self.library.query_port)(self.context(), port, &mut attributes) });
        let state = match (&outcome, attributes.state) {
            (Ok(()), sys::PORT_ACTIVE) => PortState::Active { lid: attributes.lid },
            (Ok(()), _) => PortState::Down,
            (Err(_), _) => PortState::Unreadable,
        };
        let before = self.record_of(port).and_then(|record| lock(record).replace(state));
        if before.is_some_and(|before| before != state) {
            self.changes.fetch_add(1, Ordering::Release);
        }
        outcome.map_err(|cause| Error::os(&format!("querying {}:{port}", self.name), cause))?;
        Ok(attributes)
    }

    /// What the last query of a port found.
    pub(super) fn last_state(&self, port: u8) -> Option<PortState> {
        *lock(self.record_of(port)?)
    }

    fn record_of(&self, port: u8) -> Option<&Mutex<Option<PortState>>> {
        self.ports.iter().find(|(number, _)| *number == port).map(|(_, record)| record)
    }

    /// What a slot of the GID table holds, if it can be read.
    pub(super) fn gid(&self, port: u8, index: u8) -> Option<[u8; 16]> {
        let mut gid = sys::Gid::default();
        // SAFETY: the context is open, and `gid` has the header's layout.
        let code =
            unsafe { (self.library.query_gid)(self.context(), port, index.into(), &mut gid) };
        (code == 0).then_some(gid.raw)
    }

    /// The slot of a partition key, or the first. Full and limited membership name one partition.
    pub(super) fn partition_index(&self, port: u8, options: &Options) -> Result<u16> {
        const FULL_MEMBER: u16 = 0x8000;
        let Some(key) = options.partition_key else { return Ok(0) };
        let slots = self.port(port)?.pkey_tbl_len;
        let slot_of = |wanted: u16| {
            (0..slots).find(|&index| {
                let mut found = 0;
                // SAFETY: the context is open.
                let code = unsafe {
                    (self.library.query_pkey)(self.context(), port, index.into(), &mut found)
                };
                code == 0 && u16::from_be(found) == wanted
            })
        };
        Some(key & !FULL_MEMBER)
            .filter(|&partition| partition != 0)
            .and_then(|partition| slot_of(partition | FULL_MEMBER).or_else(|| slot_of(partition)))
            .ok_or_else(|| {
                let name = &self.name;
                let setting = options.sources.name("partition_key");
                let message = format!("{setting}: {name}:{port} is not in partition {key:#06x}");
                Error::new(ErrorKind::Setting, message)
            })
    }

    pub(super) fn is_broken(&self) -> bool {
        self.broken.load(Ordering::Relaxed)
    }

    pub(super) fn mark_broken(&self) {
        self.broken.store(true, Ordering::Relaxed);
    }

    /// A count that rises when a port may have changed.
    pub(super) fn changes(&self) -> u64 {
        self.changes.load(Ordering::Acquire)
    }

    /// Readable while an event waits.
    pub(super) fn events(&self) -> BorrowedFd<'_> {
        // SAFETY: the context owns the descriptor.
        unsafe { BorrowedFd::borrow_raw(self.context_fields().async_fd) }
    }

    /// Reads the events, and queries the ports.
    pub(super) fn survey(&self) {
        self.read_events();
        for &(port, _) in &self.ports {
            // A failure is recorded as the port's state.
            let _ = self.port(port);
        }
    }

    pub(super) fn read_events(&self) {
        let _alone = lock(&self.reading);
        let mut event = sys::AsyncEvent::default();
        // SAFETY: the context is open, and its event descriptor does not block.
        while unsafe { (self.library.get_async_event)(self.context(), &mut event) } == 0 {
            match event.event_type {
                sys::EVENT_PORT_ACTIVE
                | sys::EVENT_PORT_ERR
                | sys::EVENT_LID_CHANGE
                | sys::EVENT_GID_CHANGE => {
                    self.changes.fetch_add(1, Ordering::Release);
                }
                sys::EVENT_DEVICE_FATAL => self.mark_broken(),
                // SAFETY: these events name a queue pair, whose context is its `last_event`.
                // Destroying it waits for the acknowledgement below.
                kind if diagnosis::event(kind).is_some() => unsafe {
                    let last_event = (*event.element.cast::<sys::Qp>()).qp_context;
                    (*last_event.cast::<AtomicU32>()).store(kind, Ordering::Relaxed);
                },
                _ => {}
            }
            // SAFETY: the event has just been read.
            unsafe { (self.library.ack_async_event)(&mut event) };
        }
    }
}

/// Drivers round a read depth to a power of two, some up and some down.
fn read_depth(limit: i32) -> u8 {
    limit.clamp(0, 128).checked_ilog2().map_or(0, |bits| 1 << bits)
}

fn open_context(library: &Library, name: &str) -> io::Result<Option<PrivateContext>> {
    let mut count = 0;
    // SAFETY: the list holds `count` devices with terminated names, and is freed after its last
    // use; a device that was opened outlives it.
    unsafe {
        let list = created((library.get_device_list)(&mut count))?.as_ptr();
        let context = std::slice::from_raw_parts(list, count.max(0) as usize)
            .iter()
            .find(|&&device| CStr::from_ptr((*device).name.as_ptr()).to_bytes() == name.as_bytes())
            .map(|&device| {
                PrivateContext::open(|| {
                    Owned::new((library.open_device)(device), library.close_device)
                })
            });
        (library.free_device_list)(list);
        context.transpose()
    }
}

/// Makes reads of one of the library's event descriptors return at once.
pub(super) fn never_block(descriptor: c_int) -> io::Result<()> {
    // SAFETY: the caller holds the object that owns the descriptor.
    let descriptor = unsafe { BorrowedFd::borrow_raw(descriptor) };
    Ok(rustix::io::ioctl_fionbio(descriptor, true)?)
}
