//! Makes the `shm` provider safe against a peer that freezes, dies or closes.
//!
//! That provider guards each endpoint's shared file with a spin lock, which it holds while it
//! copies. A peer that stopped there would hang this process inside the library for ever. So each
//! end has a word in a page of its own, which is taken, without waiting, around every call that
//! locks that end's file. The page also says when its end has closed.

use std::collections::BTreeMap;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use rustix::fs::{self, FallocateFlags, Mode, OFlags};
use rustix::mm::{self, MapFlags, ProtFlags};

use super::handles::Handles;
use crate::{Error, ErrorKind, Result};
use ferrywire_sys::sync::lock;

pub type Id = [u8; 16];

/// This process's own ends.
static LOCAL: Mutex<BTreeMap<Id, Weak<Handles>>> = Mutex::new(BTreeMap::new());

fn local() -> MutexGuard<'static, BTreeMap<Id, Weak<Handles>>> {
    lock(&LOCAL)
}

#[repr(C)]
struct LockWords {
    taken: AtomicU32,
    /// Set by a peer that is trying for `taken`, so that an owner who polls lets it in.
    wanted: AtomicU32,
    closed: AtomicU32,
}

struct Page(NonNull<LockWords>);

// SAFETY: the page holds only atomics.
unsafe impl Send for Page {}

impl Page {
    fn file(id: Id) -> String {
        format!("/dev/shm/ferrywire-{:032x}", u128::from_le_bytes(id))
    }

    fn map(id: Id, flags: OFlags) -> rustix::io::Result<Self> {
        let flags = flags | OFlags::RDWR | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let file = fs::open(Self::file(id), flags, Mode::RUSR | Mode::WUSR)?;
        let len = size_of::<LockWords>();
        let rights = ProtFlags::READ | ProtFlags::WRITE;
        fs::fallocate(&file, FallocateFlags::empty(), 0, len as u64)?;
        // SAFETY: a new mapping, of a file that has this length.
        let address =
            unsafe { mm::mmap(ptr::null_mut(), len, rights, MapFlags::SHARED, &file, 0) }?;
        NonNull::new(address.cast()).map(Self).ok_or(rustix::io::Errno::NOMEM)
    }

    fn words(&self) -> &LockWords {
        // SAFETY: it is mapped, and any bits are valid.
        unsafe { self.0.as_ref() }
    }

    fn try_take(&self) -> Option<PeerLockGuard<'_>> {
        let taken = &self.words().taken;
        (taken.load(Ordering::Relaxed) == 0 && taken.swap(1, Ordering::Acquire) == 0)
            .then(|| PeerLockGuard(taken))
    }
}

impl Drop for Page {
    fn drop(&mut self) {
        // SAFETY: the mapping is this page's.
        let _ = unsafe { mm::munmap(self.0.as_ptr().cast(), size_of::<LockWords>()) };
    }
}

pub struct PeerLockGuard<'a>(&'a AtomicU32);

impl Drop for PeerLockGuard<'_> {
    fn drop(&mut self) {
        self.0.store(0, Ordering::Release);
    }
}

pub struct PeerLock {
    pub id: Id,
    own: Page,
    peer: Option<Page>,
    /// Two ends in one process use one mapping of each file, so neither may close before the other
    /// has. An endpoint that nobody polls touches no memory.
    local_peer: Option<Arc<Handles>>,
}

impl PeerLock {
    const ATTEMPTS: usize = 64;

    pub fn new(handles: &Arc<Handles>) -> Result<Self> {
        let id = ferrywire_sys::random()?;
        let own = Page::map(id, OFlags::CREATE | OFlags::EXCL).map_err(|cause| {
            let _ = fs::unlink(Page::file(id));
            Error::os("libfabric shm: making a file in /dev/shm", cause)
        })?;
        local().insert(id, Arc::downgrade(handles));
        Ok(Self { id, own, peer: None, local_peer: None })
    }

    pub fn connect(&mut self, id: Id) -> Result<()> {
        self.local_peer = local().get(&id).and_then(Weak::upgrade);
        self.peer = Some(Page::map(id, OFlags::empty()).map_err(|cause| {
            let why = format!(
                "libfabric shm: the peer has gone, or has another /dev/shm or user ({cause})"
            );
            Error::new(ErrorKind::Absent, why)
        })?);
        let _ = fs::unlink(Page::file(id));
        Ok(())
    }

    pub fn has_local_peer(&self) -> bool {
        self.local_peer.is_some()
    }

    /// For receiving and polling.
    pub fn try_lock_own(&self) -> Option<PeerLockGuard<'_>> {
        let wanted = &self.own.words().wanted;
        if wanted.load(Ordering::Relaxed) != 0 {
            wanted.store(0, Ordering::Relaxed);
            return None;
        }
        self.own.try_take()
    }

    /// For sending.
    pub fn try_lock_peers(&self) -> Option<PeerLockGuard<'_>> {
        let page = self.peer.as_ref()?;
        (0..Self::ATTEMPTS).find_map(|_| {
            page.try_take().or_else(|| {
                page.words().wanted.store(1, Ordering::Relaxed);
                std::hint::spin_loop();
                None
            })
        })
    }

    pub fn peer_has_closed(&self) -> bool {
        self.peer.as_ref().is_some_and(|page| page.words().closed.load(Ordering::SeqCst) != 0)
    }
}

impl Drop for PeerLock {
    fn drop(&mut self) {
        self.own.words().closed.store(1, Ordering::SeqCst);
        let _ = fs::unlink(Page::file(self.id));
        local().remove(&self.id);
    }
}
