//! What follows a transfer's data.

use super::RemoteRegion;
use crate::atomic::Atomic;
use crate::error::Result;
use crate::memory::try_copy;
use crate::session::{AtomicRoute, FollowUp, atomic_route};

/// What follows a transfer's data: once, and only if all of that has landed.
#[derive(Clone, Copy, Debug)]
pub struct Then<'a>(pub(super) Next<'a>);

#[derive(Clone, Copy, Debug)]
pub(super) enum Next<'a> {
    Nothing,
    Notify(&'a [u8]),
    Signal(&'a RemoteRegion, u64, Atomic),
}

impl<'a> Then<'a> {
    /// Nothing follows.
    pub const fn nothing() -> Self {
        Self(Next::Nothing)
    }

    /// The peer gets a notification of at most [`MAX_NOTIFICATION`](crate::MAX_NOTIFICATION) bytes.
    pub const fn notify(data: &'a [u8]) -> Self {
        Self(Next::Notify(data))
    }

    /// `atomic` is applied to the word at `offset` in one of the peer's regions.
    pub const fn signal(region: &'a RemoteRegion, offset: u64, atomic: Atomic) -> Self {
        Self(Next::Signal(region, offset, atomic))
    }

    /// Whether it is something that a frame carries.
    #[inline]
    pub(super) fn is_framed(self) -> bool {
        match self.0 {
            Next::Nothing => false,
            Next::Notify(_) => true,
            Next::Signal(region, _, atomic) => {
                atomic_route(&region.core, atomic) == AtomicRoute::Framed
            }
        }
    }

    #[inline]
    pub(super) fn to_follow_up(self) -> Result<Option<FollowUp>> {
        Ok(match self.0 {
            Next::Nothing => None,
            Next::Notify(data) => Some(FollowUp::Notify(try_copy(data)?)),
            Next::Signal(region, offset, atomic) => {
                Some(FollowUp::Signal { remote: region.core.clone(), offset, atomic })
            }
        })
    }
}
