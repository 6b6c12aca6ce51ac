//! Which regions each end of a connection knows of, and how one is taken back.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::Release;

use super::action::{Action, Actions};
use super::ordered::Ordered;
use crate::memory::{RegionCore, RemoteCore};
use crate::wire::control::{Control, Description, WiderKey};
use crate::wire::frame::{Refusal, Violation};

/// Room for a few hundred thousand regions of one peer.
const MOST_DESCRIBED: usize = 128 << 20;

#[derive(Default)]
pub struct Regions {
    /// This engine's regions that the peer has been told of: all that it can reach.
    served: BTreeMap<u64, Arc<RegionCore>>,
    /// Those whose key the peer's NIC may be using, or whose GPU memory the peer may have mapped.
    pub keyed: BTreeSet<u64>,
    remote: BTreeMap<u64, Arc<RemoteCore>>,
    /// The memory that those take.
    described: usize,
    /// The peer's revoked regions that this end's NIC may still be using.
    draining: Vec<u64>,
}

impl Regions {
    /// The region that a request may reach, up to `extent`. The initiator is never trusted.
    #[inline]
    pub fn admit(&self, id: u64, extent: u64, writes: bool) -> Result<&Arc<RegionCore>, Refusal> {
        let region = self.served.get(&id).ok_or(Refusal::Closed)?;
        if writes && !region.memory.writable {
            return Err(Refusal::ReadOnly);
        }
        // A file has no memory for a frame to reach.
        let is_outside = extent > region.memory.len || region.file_shape().is_some();
        if is_outside { Err(Refusal::OutOfRange) } else { Ok(region) }
    }

    pub fn served(&self, id: u64) -> Option<&Arc<RegionCore>> {
        self.served.get(&id)
    }

    /// Opens a region to the peer.
    pub fn serve(
        &mut self,
        region: Arc<RegionCore>,
        mut description: Description,
        ordered: &mut Ordered,
    ) {
        if awaits_release(&description) {
            self.keyed.insert(region.id);
        }
        self.served.insert(region.id, region);
        let gpu = description.gpu;
        ordered.tell(&match (description.atomic_ports.take(), gpu) {
            (Some(ports), _) => Control::NicAtomicRegion { description, gpu, ports },
            (None, Some(gpu)) => Control::DeviceRegion { description, gpu },
            (None, None) => match description.file {
                Some(file) => Control::FileRegion { description, file },
                None => Control::Region(description),
            },
        });
    }

    /// After this, and its actions, no stream reads or writes the region.
    pub fn stop_serving(&mut self, id: u64, ordered: &mut Ordered, actions: &mut Actions) {
        if self.served.remove(&id).is_some() {
            ordered.tell(&Control::Revoke { region: id });
        }
        actions.push_back(Action::Withdraw(id));
    }

    /// Lets the peer reach these views as `first`, `first + 1` and so on.
    pub fn serve_aliases(&mut self, first: u64, views: Vec<Arc<RegionCore>>) {
        self.served.extend((first..).zip(views));
    }

    pub fn withdraw_aliases(&mut self, first: u64, count: usize) {
        (first..).take(count).for_each(|alias| drop(self.served.remove(&alias)));
    }

    pub fn remote(&self, id: u64) -> Option<Arc<RemoteCore>> {
        self.remote.get(&id).cloned()
    }

    pub fn described(
        &mut self,
        description: Description,
        actions: &mut Actions,
    ) -> Result<(), Violation> {
        self.add_weight(description.weight())?;
        actions.push_back(Action::Map(description));
        Ok(())
    }

    /// With no key, the region keeps the one that it has.
    pub fn widened(&mut self, id: u64, key: Option<WiderKey>) -> Result<(), Violation> {
        let Some(RemoteCore { description, .. }) = self.remote.get(&id).map(Arc::as_ref) else {
            return Ok(());
        };
        self.described -= description.weight();
        description.wider.get_or_init(|| {
            key.unwrap_or_else(|| WiderKey {
                key: description.key.clone().unwrap_or_default(),
                distances: description.distances.clone(),
            })
        });
        self.add_weight(description.weight())
    }

    fn add_weight(&mut self, weight: usize) -> Result<(), Violation> {
        self.described += weight;
        if self.described > MOST_DESCRIBED {
            Err("more regions than any engine has")
        } else {
            Ok(())
        }
    }

    pub fn mapped(&mut self, remote: Arc<RemoteCore>) {
        self.remote.insert(remote.description.id, remote);
    }

    /// The peer has taken a region back. Gives it, if transfers may have been using it.
    pub fn revoked(&mut self, id: u64, actions: &mut Actions) -> Option<Arc<RemoteCore>> {
        let remote = self.remote.remove(&id)?;
        self.described -= remote.description.weight();
        close(&remote, actions);
        // One that is mapped is released once it has been unmapped.
        if awaits_release(&remote.description) && remote.window.is_none() {
            self.draining.push(id);
        }
        // One without a name held a single message, whose read has ended or will be refused.
        Some(remote).filter(|remote| !remote.description.name.is_empty())
    }

    #[inline]
    pub fn has_draining_keys(&self) -> bool {
        !self.draining.is_empty()
    }

    /// Tells the peer of each revoked region that no post uses any more.
    pub fn release_keys(
        &mut self,
        is_used: impl Fn(u64) -> bool,
        ordered: &mut Ordered,
        actions: &mut Actions,
    ) {
        for region in self.draining.extract_if(.., |&mut region| !is_used(region)) {
            actions.push_back(Action::ForgetKey(region));
            ordered.tell(&Control::Released { region });
        }
    }

    pub fn close(&mut self, actions: &mut Actions) {
        std::mem::take(self).remote.values().for_each(|remote| close(remote, actions));
    }
}

/// Whether the owner waits to hear that the peer has let go. Freeing GPU memory that another
/// process has mapped is undefined.
pub fn awaits_release(description: &Description) -> bool {
    description.key.is_some() || (description.gpu.is_some() && description.ticket.is_some())
}

fn close(remote: &Arc<RemoteCore>, actions: &mut Actions) {
    remote.closed.store(true, Release);
    if remote.window.is_some() {
        actions.push_back(Action::Unmap(remote.clone()));
    }
}
