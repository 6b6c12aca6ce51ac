//! What follows a transfer's data.

use super::{LeaseId, RemoteRegion};
use crate::atomic::Atomic;
use crate::error::Result;
use crate::memory::try_copy;
use crate::session::{AtomicRoute, FollowUp, atomic_route};

/// What follows a transfer's data: once, and only if all of that has landed.
#[derive(Clone, Copy, Debug)]
pub struct Then<'a> {
    pub(super) next: Next<'a>,
    pub(super) lease: Option<LeaseId>,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Next<'a> {
    Nothing,
    Notify(&'a [u8]),
    Signal(&'a RemoteRegion, u64, Atomic),
}

impl<'a> Then<'a> {
    /// Nothing follows.
    pub const fn nothing() -> Self {
        Self { next: Next::Nothing, lease: None }
    }

    /// The peer gets a notification of at most [`MAX_NOTIFICATION`](crate::MAX_NOTIFICATION) bytes.
    pub const fn notify(data: &'a [u8]) -> Self {
        Self { next: Next::Notify(data), lease: None }
    }

    /// `atomic` is applied to the word at `offset` in one of the peer's regions.
    pub const fn signal(region: &'a RemoteRegion, offset: u64, atomic: Atomic) -> Self {
        Self { next: Next::Signal(region, offset, atomic), lease: None }
    }

    /// The transfer uses this [`Lease`](crate::Lease) of the peer's, which ends before anything
    /// else follows. It fails with [`Closed`](crate::ErrorKind::Closed) if the lease is not open.
    #[must_use]
    pub const fn lease(self, id: LeaseId) -> Self {
        Self { lease: Some(id), ..self }
    }

    /// Whether it is something that a frame carries.
    #[inline]
    pub(super) fn is_framed(self) -> bool {
        match self.next {
            Next::Nothing => false,
            Next::Notify(_) => true,
            Next::Signal(region, _, atomic) => {
                atomic_route(&region.core, atomic) == AtomicRoute::Framed
            }
        }
    }

    #[inline]
    pub(super) fn to_follow_up(self) -> Result<Option<FollowUp>> {
        Ok(match self.next {
            Next::Nothing => None,
            Next::Notify(data) => Some(FollowUp::Notify(try_copy(data)?)),
            Next::Signal(region, offset, atomic) => {
                Some(FollowUp::Signal { remote: region.core.clone(), offset, atomic })
            }
        })
    }
}
