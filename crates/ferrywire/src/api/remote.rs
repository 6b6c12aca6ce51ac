//! Regions of a peer's memory.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;

use ferrywire_transport::Window;

use crate::memory::RemoteCore;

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

    /// Whether it is GPU memory. An engine of the first release does not tell.
    pub fn is_on_device(&self) -> bool {
        self.core.is_on_device()
    }

    /// Whether it is a file.
    pub fn is_file(&self) -> bool {
        self.core.description.file.is_some()
    }

    /// As [`Region::alignment`](crate::Region::alignment).
    pub fn alignment(&self) -> u64 {
        self.core.description.file.map_or(1, |shape| shape.alignment.into())
    }

    /// Whether it is known to be closed, or its connection to have ended.
    pub fn is_closed(&self) -> bool {
        self.core.closed.load(Acquire)
    }

    /// Whether this process maps it, so that transfers are plain copies.
    pub fn is_mapped(&self) -> bool {
        self.core.is_mapped()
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
