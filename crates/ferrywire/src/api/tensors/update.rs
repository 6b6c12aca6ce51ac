//! Changing a set of tensors, and publishing the result as one version.

use std::fmt;
use std::time::Duration;

use super::local::Tensors;
use crate::error::Result;

/// The program's turn on a set of tensors, from [`Tensors::update`].
///
/// If it is dropped unpublished, the set has no version, and reads of it fail until the next.
#[must_use = "dropping an update leaves the tensors with no version"]
pub struct Update {
    /// `None` once it has ended.
    tensors: Option<Tensors>,
    version: u64,
}

impl Tensors {
    /// Waits until no transfer uses the set, so that the program can change it.
    ///
    /// Transfers that still run after `timeout`, by default the engine's, fail with
    /// [`Closed`](crate::ErrorKind::Closed). New ones wait for the update's end, except those that
    /// the program asks for: its own reads into the set, and peers' writes under a lease.
    /// `version` defaults to one more than the last.
    ///
    /// # Errors
    /// [`Invalid`](crate::ErrorKind::Invalid) during another update, and as for
    /// [`Lease::close`](crate::Lease::close) if a peer is frozen inside a write.
    pub fn update(&self, version: Option<u64>, timeout: Option<Duration>) -> Result<Update> {
        self.check_open()?;
        let node = self.node();
        let next = self.turnstile().begin_update(node, timeout.unwrap_or(node.config.timeout))?;
        Ok(Update { tensors: Some(self.clone()), version: version.unwrap_or(next) })
    }
}

impl Update {
    /// Lets transfers see what the memory now holds, and gives its version. Wait first for any
    /// work that a GPU still has to do on it.
    ///
    /// # Errors
    /// If the set has been closed or its GPU memory remapped, and as for
    /// [`Lease::close`](crate::Lease::close). The set then has no version.
    pub fn publish(mut self) -> Result<u64> {
        if let Some(tensors) = &self.tensors {
            tensors.check_open()?;
            tensors.regions().iter().try_for_each(|region| region.core.check_mapping())?;
        }
        self.end(Some(self.version)).map(|()| self.version)
    }

    fn end(&mut self, version: Option<u64>) -> Result<()> {
        let Some(tensors) = self.tensors.take() else { return Ok(()) };
        tensors.node().check_process()?;
        tensors.turnstile().end_update(tensors.node(), version)
    }
}

impl Drop for Update {
    fn drop(&mut self) {
        // The set is left with no version either way.
        let _ = self.end(None);
    }
}

impl fmt::Debug for Update {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Update").field("version", &self.version).finish_non_exhaustive()
    }
}
