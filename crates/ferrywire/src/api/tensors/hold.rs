//! A turn that this engine holds for reads that it arranges itself, as a broadcast does.

use std::sync::mpsc;

use super::local::Tensors;
use super::turnstile::Party;
use crate::api::Lease;
use crate::error::{Error, Result};
use crate::session::no_turn;

/// Updates wait for it as for a running read, and end it as they would that.
pub struct Hold {
    /// No peer claims it. The turnstile closes it to end the turn.
    lease: Lease,
    version: u64,
}

impl Tensors {
    /// Waits, for at most the engine's timeout, until the set has one whole version.
    pub(in crate::api) fn hold(&self) -> Result<Hold> {
        self.check_open()?;
        let lease = Lease::open(self.node())?;
        let party = Party::Peers { name: *lease.id().as_bytes(), leased: lease.leased.clone() };
        let (sender, verdict) = mpsc::channel();
        self.turnstile().enter(self.node(), party, None, Box::new(move |it| _ = sender.send(it)));
        let verdict = verdict.recv_timeout(self.node().config.timeout).map_err(|_| {
            Error::invalid("the tensors are still being updated; send them after the update")
        })?;
        Ok(Hold { lease, version: verdict.map_err(|why| no_turn(why, "the local tensors"))? })
    }

    /// Whether peers can find it.
    pub(in crate::api) fn is_shared(&self) -> bool {
        self.description().core.is_published
    }
}

impl Hold {
    pub fn version(&self) -> u64 {
        self.version
    }

    /// An error once the set may have changed.
    pub fn check(&self) -> Result<()> {
        self.lease.outcome().map_or(Ok(()), |_| {
            Err(Error::closed(
                "the tensors were updated, or their engine closed, as they were sent",
            ))
        })
    }
}
