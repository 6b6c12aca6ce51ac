//! Regions of a peer's memory.

use std::fmt;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Acquire;
use std::sync::{Arc, Once};

use ferrywire_transport::shm::Window;

use crate::connection::control::Description;
use crate::memory::fits;
use crate::region::{misaligned, out_of_range};
use crate::{Atomic, Error, ErrorKind, Result};

pub(crate) struct RemoteCore {
    /// The connection on which it was looked up, and the only one on which its id means anything.
    pub connection: u128,
    pub description: Description,
    pub window: Option<Arc<Window>>,
    pub prefaulted: Once,
    pub closed: AtomicBool,
}

impl RemoteCore {
    pub fn closed_error(&self, peer: &str) -> Error {
        Error::closed(format!("peer {peer} has closed the region {:?}", self.description.name))
    }

    #[inline]
    pub fn check_right(&self, writes: bool) -> Result<()> {
        if writes && !self.description.writable {
            let message = format!("the peer's region {:?} is read-only", self.description.name);
            return Err(Error::new(ErrorKind::AccessDenied, message));
        }
        Ok(())
    }

    #[inline]
    pub fn check_range(&self, offset: u64, len: u64) -> Result<()> {
        let Description { name, len: size, .. } = &self.description;
        if fits(offset, len, *size) { Ok(()) } else { Err(out_of_range(offset, len, name, *size)) }
    }

    #[inline]
    pub fn check_word(&self, offset: u64, atomic: Atomic) -> Result<()> {
        let width = u64::from(atomic.width);
        self.check_range(offset, width)?;
        if offset.wrapping_add(self.description.misalignment.into()) & (width - 1) != 0 {
            return Err(misaligned(offset, atomic, &self.description.name));
        }
        self.check_right(atomic.writes())
    }

    /// Applies a checked atomic through the mapping, if there is an open one of host memory.
    #[inline]
    pub fn apply_mapped(&self, offset: u64, atomic: Atomic) -> Option<u64> {
        let window = self.window.as_ref().filter(|window| !window.is_on_device())?;
        let word = window.address().wrapping_add(offset as usize);
        let _inside = window.gate().enter()?;
        let is_aligned = word.addr() & (usize::from(atomic.width) - 1) == 0;
        // SAFETY: `check_word` passed, and the window has the described size and right.
        is_aligned.then(|| unsafe { atomic.apply(word) })
    }
}

/// A peer's region, from [`Peer::region`](crate::Peer::region). It is good for that peer alone.
#[derive(Clone)]
pub struct RemoteRegion {
    pub(crate) core: Arc<RemoteCore>,
}

impl RemoteRegion {
    /// Its name.
    pub fn name(&self) -> &str {
        &self.core.description.name
    }

    /// Its size in bytes.
    pub fn len(&self) -> u64 {
        self.core.description.len
    }

    /// Whether its size is 0.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether its owner lets peers write it.
    pub fn is_writable(&self) -> bool {
        self.core.description.writable
    }

    /// Whether it is known to be closed, or its connection to have ended.
    pub fn is_closed(&self) -> bool {
        self.core.closed.load(Acquire)
    }

    /// Its mapping, where the peer is on this host and allocated it.
    #[doc(hidden)]
    pub fn window(&self) -> Option<&Arc<Window>> {
        self.core.window.as_ref()
    }
}

impl fmt::Debug for RemoteRegion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RemoteRegion")
            .field("name", &self.name())
            .field("len", &self.len())
            .finish()
    }
}
