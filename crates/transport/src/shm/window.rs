//! A region mapped by a peer: the peer's [`Window`] and the owner's [`Grant`].

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering, fence};
use std::sync::{Arc, Mutex, OnceLock};

use ferrywire_gpu::Pins;
use ferrywire_sys::Gate;

use super::socket::{self, HangUpGuard};
use crate::{DeviceMemory, Error, Move, Result};
use ferrywire_sys::mapping::Mapping;
use ferrywire_sys::sync::lock;
use ferrywire_sys::{Fd, copy};

/// A put or get this long would only push everything else out of the cache.
const STREAM_FROM: usize = 1 << 20;

/// A gate in a page that owner and peer share.
pub(super) struct SharedGate {
    page: Mapping,
    /// Set if the link was dropped during a copy, to delay its hang-up until the window is dropped.
    pub hang_up: OnceLock<Arc<HangUpGuard>>,
}

impl SharedGate {
    const LEN: u64 = size_of::<Gate>() as u64;

    pub fn create() -> Result<(Self, Fd)> {
        let (page, file) = Mapping::create(c"ferrywire-gate", Self::LEN, true)?;
        Ok((Self { page, hang_up: OnceLock::new() }, file))
    }

    pub fn adopt(file: &Fd) -> Result<Self> {
        Ok(Self { page: Mapping::adopt(file, Self::LEN, true)?, hang_up: OnceLock::new() })
    }

    #[inline]
    pub fn get(&self) -> &Gate {
        // SAFETY: the page lives as long as `self`, and any bits are a valid gate.
        unsafe { &*self.page.address().cast() }
    }
}

pub(super) enum Backing {
    Host(Mapping, Pins),
    Device(Mutex<Import>),
}

/// A peer's GPU memory. Opening it may wait for the GPU, so its first user does that.
pub(super) struct Import {
    /// `None` once it has been released.
    origin: Option<Origin>,
    /// By the GPU that it was opened for: its address, and what keeps it mapped.
    opened: HashMap<Option<usize>, (usize, Arc<dyn DeviceMemory>)>,
}

pub(super) enum Origin {
    Exported { ticket: Vec<u8>, file: Option<Fd> },
    OwnProcess { address: usize },
}

impl Import {
    pub fn new(origin: Origin) -> Self {
        Self { origin: Some(origin), opened: HashMap::new() }
    }
}

/// A peer's region in this process's address space. Touch it only from inside its gate.
pub struct Window {
    pub(super) address: usize,
    pub(super) len: u64,
    pub(super) writable: bool,
    pub(super) backing: Backing,
    pub(super) gate: Arc<SharedGate>,
    pub(super) is_kept: AtomicBool,
}

impl Window {
    /// Null for GPU memory: see [`Self::open_device`].
    #[inline]
    pub fn address(&self) -> *mut u8 {
        self.address as *mut u8
    }

    #[inline]
    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline]
    pub fn is_writable(&self) -> bool {
        self.writable
    }

    /// Whether the memory is on a GPU, where the CPU must not touch it.
    #[inline]
    pub fn is_on_device(&self) -> bool {
        matches!(self.backing, Backing::Device(_))
    }

    /// The GPU memory and its address, opened on the GPU of `near`. Call it from inside the gate.
    /// A failure closes the window.
    pub fn open_device(
        &self,
        near: Option<&dyn DeviceMemory>,
    ) -> Result<(usize, Arc<dyn DeviceMemory>)> {
        let Backing::Device(import) = &self.backing else {
            return Err(Error::failed("it is not GPU memory"));
        };
        let Import { origin, opened } = &mut *lock(import);
        let gpu = near.map(DeviceMemory::gpu_id);
        if let Some(known) = opened.get(&gpu) {
            return Ok(known.clone());
        }
        let new = match origin.as_ref().ok_or_else(|| Error::failed("it has been released"))? {
            Origin::Exported { ticket, file } => {
                ferrywire_gpu::import(ticket, file.as_ref().map(AsFd::as_fd), self.len, near)
            }
            &Origin::OwnProcess { address } => {
                ferrywire_gpu::adopt(address, self.len, near).map(|memory| (address, memory))
            }
        };
        let new = new.inspect_err(|_| self.gate().close())?;
        opened.insert(gpu, new.clone());
        Ok(new)
    }

    /// For host memory, what is pinned for GPUs, and the mapping that it is part of.
    pub fn pins(&self) -> Option<(&Pins, &Mapping)> {
        let Backing::Host(mapping, pins) = &self.backing else { return None };
        Some((pins, mapping))
    }

    /// The address, for one who touches the memory from outside the gate. The window is then never
    /// released. `None` if it is closed already.
    pub fn keep(&self) -> Option<*mut u8> {
        let _inside = self.gate().enter()?;
        self.is_kept.store(true, Ordering::Relaxed);
        Some(self.address())
    }

    /// Closes the window and lets go of the peer's memory. False while a copier is still inside.
    pub fn release(&self) -> bool {
        self.gate().close();
        // A copier that is inside has its own hold, and lets go as it leaves.
        match &self.backing {
            Backing::Host(_, pins) => pins.release(),
            Backing::Device(import) => {
                *lock(import) = Import { origin: None, opened: HashMap::new() };
            }
        }
        if !self.gate().is_empty() {
            return false;
        }
        if let (Backing::Host(mapping, _), false) =
            (&self.backing, self.is_kept.load(Ordering::Relaxed))
        {
            // The addresses stay valid, as the peer can write the gate and so open it again.
            mapping.detach();
        }
        true
    }

    #[inline]
    pub fn gate(&self) -> &Gate {
        self.gate.get()
    }

    /// Fills the page tables, so that the first transfer is as fast as later ones.
    pub fn prefault(&self) {
        if let (Backing::Host(mapping, _), false) = (&self.backing, self.gate().is_closed()) {
            mapping.prefault();
        }
    }

    /// Copies into the window. False, with nothing moved, if the range is outside it or it is
    /// read-only, closed or on a GPU.
    ///
    /// # Safety
    /// `from` is readable for `len` bytes.
    #[inline]
    pub unsafe fn put(&self, offset: u64, from: *const u8, len: usize) -> bool {
        match self.locate(offset, len) {
            // SAFETY: the range is mapped for writing, and the caller vouches for `from`.
            Some(to) if self.writable => unsafe { self.copy(from, to, len) },
            _ => false,
        }
    }

    /// Copies out of the window. False as for [`Self::put`].
    ///
    /// # Safety
    /// `to` is writable for `len` bytes.
    #[inline]
    pub unsafe fn get(&self, offset: u64, to: *mut u8, len: usize) -> bool {
        // SAFETY: the range is mapped, and the caller vouches for `to`.
        let done = self.locate(offset, len).is_some_and(|from| unsafe { self.copy(from, to, len) });
        fence(Ordering::Acquire);
        done
    }

    #[inline]
    fn locate(&self, offset: u64, len: usize) -> Option<*mut u8> {
        let fits = offset.checked_add(len as u64)? <= self.len;
        (fits && !self.is_on_device()).then(|| self.address().wrapping_add(offset as usize))
    }

    #[inline]
    unsafe fn copy(&self, from: *const u8, to: *mut u8, len: usize) -> bool {
        let Some(_inside) = self.gate().enter() else { return false };
        // SAFETY: as the caller vouches.
        unsafe {
            if len < STREAM_FROM {
                copy::copy(from, to, len);
            } else {
                copy::stream(std::iter::once(Move { from: from as usize, to: to as usize, len }));
            }
        }
        true
    }
}

/// The owner's hold on one [`Window`]. It outlives its link.
pub struct Grant {
    pub(super) gate: SharedGate,
    pub(super) socket: Arc<Fd>,
}

impl Grant {
    /// Lets no more copies begin.
    pub fn revoke(&self) {
        // The page is shared with a forked child, whose teardown must not harm its parent.
        if !self.socket.is_inherited() {
            self.gate.get().close();
        }
    }

    /// Whether it is revoked and the peer will never touch the memory again.
    pub fn is_quiet(&self) -> bool {
        let gate = self.gate.get();
        gate.is_closed() && (gate.is_empty() || socket::has_hung_up(&self.socket))
    }
}
