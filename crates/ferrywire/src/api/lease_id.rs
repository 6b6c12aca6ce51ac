//! The name by which a peer uses a lease.

use std::fmt;

use crate::error::{Error, Result};
use crate::wire::control::LeaseName;

/// Names a [`Lease`](crate::Lease). Send its bytes to the peer by any channel.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct LeaseId(pub(super) LeaseName);

impl LeaseId {
    /// 16 random bytes.
    pub const fn as_bytes(&self) -> &[u8; 16] {
        &self.0
    }

    /// # Errors
    /// [`Invalid`](crate::ErrorKind::Invalid) unless there are 16 bytes.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let len = bytes.len();
        let name = bytes.try_into();
        name.map(Self).map_err(|_| Error::invalid(format!("a lease's id has 16 bytes, not {len}")))
    }
}

impl fmt::Debug for LeaseId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "LeaseId({:032x})", u128::from_be_bytes(self.0))
    }
}
