//! What this engine knows of a peer's region.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Once};

use ferrywire_transport::Window;

use super::local::{fits, misaligned, out_of_range};
use crate::atomic::Atomic;
use crate::error::{Error, ErrorKind, Result};
use crate::wire::control::Description;

pub(crate) struct RemoteCore {
    /// The connection on which it was looked up, and the only one on which its id means anything.
    pub connection: u128,
    pub description: Description,
    pub window: Option<Arc<Window>>,
    pub prefaulted: Once,
    pub closed: AtomicBool,
}

impl RemoteCore {
    pub fn new(connection: u128, description: Description, window: Option<Window>) -> Arc<Self> {
        Arc::new(Self {
            connection,
            description,
            window: window.map(Arc::new),
            prefaulted: Once::new(),
            closed: AtomicBool::new(false),
        })
    }

    #[inline]
    pub fn is_mapped(&self) -> bool {
        self.window.as_ref().is_some_and(|window| !window.gate().is_closed())
    }

    /// A peer of the first release tells only through a mapping.
    #[inline]
    pub fn is_on_device(&self) -> bool {
        self.description.gpu.is_some() || self.window.as_ref().is_some_and(|it| it.is_on_device())
    }

    /// Fills the mapping's page tables. It takes long for a large region.
    pub fn prefault(&self) {
        self.prefaulted.call_once(|| self.window.iter().for_each(|window| window.prefault()));
    }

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
        if self.description.file.is_some() {
            let name = &self.description.name;
            let message =
                format!("the peer's region {name:?} is a file, which takes no atomics or signals");
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        if offset.wrapping_add(self.description.misalignment.into()) & (width - 1) != 0 {
            return Err(misaligned(offset, atomic, &self.description.name));
        }
        if let Some(ports) = &self.description.atomic_ports {
            self.check_for_nic(ports, atomic)?;
        }
        self.check_right(atomic.writes())
    }

    fn check_for_nic(&self, ports: &[usize], atomic: Atomic) -> Result<()> {
        let lack = match atomic.addend() {
            None => "it takes only 64-bit additions and loads",
            Some(_) if ports.is_empty() => {
                "this connection's transport does not use that NIC for them"
            }
            Some(_) => return Ok(()),
        };
        let name = &self.description.name;
        let message =
            format!("a NIC applies the atomics of the peer's region {name:?}, and {lack}");
        Err(Error::new(ErrorKind::Unsupported, message))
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
