//! Which regions each end of a connection knows of, and how one is taken back.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Release;

use ferrywire_sys::sync::read;
use ferrywire_transport::{self as transport, shm::Window};

use super::Connection;
use super::control::{Control, Description};
use super::operations::RegionId;
use super::rail::{Chunk, Fault, Rail, Request};
use super::wire::{Refusal, Violation};
use crate::loans::Loan;
use crate::memory::RegionCore;
use crate::remote::RemoteCore;

/// Room for a few hundred thousand regions of one peer.
const MOST_DESCRIBED: usize = 128 << 20;

#[derive(Default)]
pub struct Regions {
    /// This engine's regions that the peer has been told of: all that it can reach.
    served: BTreeMap<u64, Arc<RegionCore>>,
    /// Those whose key the peer's NIC may be using.
    keyed: BTreeSet<u64>,
    remote: BTreeMap<u64, Arc<RemoteCore>>,
    /// The memory that those take.
    described: usize,
    /// The peer's revoked regions that this end's NIC may still be using.
    draining: Vec<u64>,
}

impl Regions {
    #[inline]
    pub fn served(&self, id: u64, writes: bool) -> Result<&Arc<RegionCore>, Refusal> {
        let region = self.served.get(&id).ok_or(Refusal::Closed)?;
        if writes && !region.memory.writable { Err(Refusal::ReadOnly) } else { Ok(region) }
    }

    pub fn remote(&self, id: u64) -> Option<Arc<RemoteCore>> {
        self.remote.get(&id).cloned()
    }

    pub fn released(&mut self, id: u64) {
        self.keyed.remove(&id);
    }

    /// Gives the mappings to release.
    pub fn end(&mut self) -> Vec<Arc<Window>> {
        self.remote.values().for_each(|remote| remote.closed.store(true, Release));
        let remote = std::mem::take(self).remote;
        remote.values().filter_map(|remote| remote.window.clone()).collect()
    }
}

impl Connection {
    /// Opens a region to the peer, unless it is already.
    pub(super) fn describe_region(&mut self, region: &Arc<RegionCore>) {
        if self.regions.served.insert(region.id, region.clone()).is_some() {
            return;
        }
        let registrations = read(&region.registrations);
        let registration =
            self.provider.as_ref().and_then(|p| registrations.get(p.index)?.as_ref());
        let description = Description {
            id: region.id,
            name: region.name.clone(),
            len: region.memory.len,
            writable: region.memory.writable,
            misalignment: (region.memory.address % 8) as u8,
            key: registration.map(|registration| registration.key()),
            distances: registration
                .map(|registration| registration.distances())
                .unwrap_or_default(),
            ticket: self.lend(region),
        };
        if description.key.is_some() {
            self.regions.keyed.insert(region.id);
        }
        self.tell(&Control::Region(description));
    }

    /// Lets a same-host peer map a region. Without a mapping, transfers take the stream.
    fn lend(&mut self, region: &Arc<RegionCore>) -> Option<(u32, Vec<u8>)> {
        let selected =
            self.selected.filter(|_| !region.name.is_empty() && self.node.may_lend(region))?;
        let rail = self.rails.iter_mut().find(|rail| rail.works() && rail.transport == selected)?;
        let shared = rail.link.share(&region.memory).inspect_err(|cause| {
            tracing::warn!("the region {:?} cannot be mapped by peers: {cause}", region.name);
        });
        let (ticket, grant) = shared.ok()??;
        self.node.loans.add(Loan {
            region: region.clone(),
            connection: self.identity.id,
            peer_address: self.identity.address.clone(),
            grant,
        });
        Some((rail.id, ticket))
    }

    pub(super) fn region_described(&mut self, description: Description) -> Result<(), Violation> {
        self.regions.described += description.weight();
        if self.regions.described > MOST_DESCRIBED {
            return Err("more regions than any engine has");
        }
        let (connection, window) = (self.identity.id, self.map(&description).map(Arc::new));
        let remote = RemoteCore {
            connection,
            description,
            window,
            prefaulted: std::sync::Once::new(),
            closed: AtomicBool::new(false),
        };
        self.regions.remote.insert(remote.description.id, Arc::new(remote));
        Ok(())
    }

    fn map(&mut self, description: &Description) -> Option<Window> {
        let (rail, ticket) = description.ticket.as_ref()?;
        let index = self.rail_index(*rail)?;
        let window = self.rails[index].link.map(ticket).inspect_err(|cause| {
            tracing::warn!(
                "the region {:?} cannot be mapped, so it is slower: {cause}",
                description.name
            );
        });
        // Copies rely on the description, so the mapping must bear it out.
        window.ok().filter(|window| {
            window.len() >= description.len && window.is_writable() >= description.writable
        })
    }

    pub(super) fn region_revoked(&mut self, id: u64) {
        let Some(remote) = self.regions.remote.remove(&id) else { return };
        self.regions.described -= remote.description.weight();
        remote.closed.store(true, Release);
        if let Some(window) = &remote.window {
            self.effects().closed_windows.push(window.clone());
        }
        if remote.description.name.is_empty() {
            return;
        }
        let why = remote.closed_error(self.peer());
        let users = self.operations.users_of(RegionId::Remote(id));
        users.into_iter().for_each(|user| self.stop(user, &why));
        if remote.description.key.is_some() {
            self.regions.draining.push(id);
            self.release_drained_keys();
        }
    }

    /// Tells the peer of each revoked region that no post uses any more.
    #[inline]
    pub(super) fn release_drained_keys(&mut self) {
        if self.regions.draining.is_empty() {
            return;
        }
        for region in std::mem::take(&mut self.regions.draining) {
            let reaches = |chunk: Chunk| {
                let data = self.operations[chunk.operation].data.as_ref();
                data.is_some_and(|data| data.remote.description.id == region)
            };
            if self.rails.iter().any(|rail| posted(rail).any(reaches)) {
                self.regions.draining.push(region);
            } else {
                self.rails.iter_mut().for_each(|rail| drop(rail.keys.remove(&region)));
                self.tell(&Control::Released { region });
            }
        }
    }

    /// Stops using a region that is closing. True if a NIC may be using it still.
    pub fn withdraw_region(&mut self, region: &RegionCore) -> bool {
        let (id, why) = (region.id, region.closed_error());
        let users = self.operations.users_of(RegionId::Local(id));
        self.warn_of_unobserved(&users, "a region");
        let is_known = self.regions.served.contains_key(&id);
        if is_known || !users.is_empty() {
            users.into_iter().for_each(|user| self.stop(user, &why));
            self.stop_serving(id);
            self.activity += 1;
            self.transmit(false);
        }
        self.nic_may_use(id)
    }

    /// After this no stream reads or writes the region.
    pub(super) fn stop_serving(&mut self, id: u64) {
        if self.regions.served.remove(&id).is_some() {
            self.tell(&Control::Revoke { region: id });
        }
        for rail in &mut self.rails {
            // A send may have finished without the link having said so yet.
            if !self.has_faults
                && rail.link.borrows()
                && let Err(cause) = rail.outbox.flush(&mut *rail.link)
            {
                rail.fail(cause);
                self.has_faults = true;
            }
            if rail.link.borrows()
                && (rail.outbox.is_sending_from(id) || rail.intake.is_landing_in(id))
            {
                take_back(rail);
                self.has_faults = true;
            } else {
                rail.outbox.withdraw(id);
                rail.intake.withdraw(id);
            }
        }
    }

    pub fn nic_may_use(&self, region: u64) -> bool {
        self.regions.keyed.contains(&region)
            || self.rails.iter().any(|rail| self.has_posted_from(rail, region))
    }

    /// Stops waiting for NICs: this end's are fenced, and the peer's will find the key gone.
    pub fn take_region_back(&mut self, region: u64) {
        self.regions.keyed.remove(&region);
        for index in 0..self.rails.len() {
            if self.has_posted_from(&self.rails[index], region) {
                take_back(&mut self.rails[index]);
                self.has_faults = true;
            }
        }
        self.activity += 1;
        self.transmit(false);
    }

    fn has_posted_from(&self, rail: &Rail, region: u64) -> bool {
        posted(rail).any(|chunk| {
            self.operations[chunk.operation].local.as_ref().is_some_and(|local| local.id == region)
        })
    }
}

fn posted(rail: &Rail) -> impl Iterator<Item = Chunk> {
    rail.posts.iter().filter_map(Request::chunk)
}

fn take_back(rail: &mut Rail) {
    let cause = transport::Error::failed("it was still using a region that has been closed");
    rail.fault.get_or_insert(Fault { cause, blameless: true });
}
