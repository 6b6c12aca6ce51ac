//! A link's own registered memory, which no peer has a right to.

use std::sync::Arc;

use super::chores::Deferred;
use super::device::Device;
use super::library::is_rejection;
use super::object::Owned;
use super::{diagnosis, sys};
use crate::{Error, Result};
use ferrywire_sys::Pages;

/// Equal slots. Drop it after the queue pair that was told of them.
pub(super) struct Buffers {
    memory: Deferred<Registered>,
    slot_len: usize,
}

struct Registered {
    registration: Owned<sys::Mr>,
    pages: Pages,
    _device: Arc<Device>,
}

impl Buffers {
    pub fn new(device: &Arc<Device>, slots: usize, slot_len: usize) -> Result<Self> {
        let len = slots * slot_len;
        let pages = Pages::not_inherited(len)
            .map_err(|cause| Error::os("mapping message buffers", cause))?;
        let library = &device.library;
        let start = pages.span().address;
        // SAFETY: the pages and the domain outlive the registration.
        let register = |ordering| unsafe {
            let domain = device.domain.as_ptr();
            let access = sys::ACCESS_LOCAL_WRITE | ordering;
            let made = (library.reg_mr_iova2)(domain, start.cast(), len, start as u64, access);
            Owned::new(made, library.dereg_mr)
        };
        // Some ConnectX firmware takes only relaxed keys. A completion still follows its data.
        let registration = register(0).or_else(|cause| match is_rejection(&cause) {
            true => register(sys::ACCESS_RELAXED_ORDERING).or(Err(cause)),
            false => Err(cause),
        });
        let registration = registration.map_err(|cause| {
            let doing = format!("registering message buffers with {}", device.name);
            diagnosis::locking(&doing, len as u64, cause)
        })?;
        let memory = Registered { registration, pages, _device: device.clone() };
        Ok(Self { memory: device.helper.defer_drop(memory), slot_len })
    }

    pub fn slot_len(&self) -> usize {
        self.slot_len
    }

    #[inline]
    pub fn slot(&self, slot: usize) -> *mut u8 {
        let offset = slot * self.slot_len;
        assert!(offset < self.memory.pages.span().len);
        self.memory.pages.span().address.wrapping_add(offset)
    }

    /// The first `len` bytes of a slot, as the NIC addresses them.
    #[inline]
    pub fn segment(&self, slot: usize, len: usize) -> sys::Sge {
        let lkey = self.memory.registration.fields().lkey;
        sys::Sge { addr: self.slot(slot) as u64, length: len as u32, lkey }
    }
}
