//! Rails coming and going.
//!
//! A failed rail is dropped, which quiets this end. Its chunks then wait until the peer has
//! acknowledged a fence, and so has dropped its end too: only then can none of them land late.

use std::collections::BTreeMap;

use ferrywire_transport::{self as transport, ErrorKind as LinkError, Link};

use super::Connection;
use super::control::Control;
use super::ordered::OnAnswer;
use super::rail::{Chunk, Fault, Rail, Request};
use super::wire::Refusal;
use crate::RailStats;
use crate::providers::TCP;

/// Bounds the reading of what a dying link still holds.
const LAST_READS: usize = 4096;

#[derive(Default)]
pub struct Failover {
    /// Chunks of dropped rails, by rail, that wait for the fence.
    unfenced: Vec<(u32, Chunk)>,
    /// One for each path that has worked.
    pub records: BTreeMap<u16, RailStats>,
    /// The first fault since every rail last worked.
    pub first_fault: Option<String>,
    /// Faults by rail. One is a failover only once the peer has acknowledged its fence.
    unreported: Vec<(u32, String)>,
    /// Failed sockets, which are not touched again. They stay open until the fence is acknowledged,
    /// or the peer might take their closing for this end's exit.
    parked: Vec<(u32, Box<dyn Link>)>,
}

impl Connection {
    /// A rail has been proven, and may carry data.
    pub(super) fn bring_up(&mut self, index: usize, slot: u16) {
        let rail = &mut self.rails[index];
        if std::mem::replace(&mut rail.is_up, true) {
            return;
        }
        rail.slot = slot;
        let (peer, name, transport) =
            (&self.identity.address, rail.link.describe(), rail.transport);
        let (bytes, failures) =
            self.failover.records.get(&slot).map_or((0, 0), |old| (old.bytes, old.failures));
        if failures > 0 {
            tracing::info!("peer {peer}: the {transport} rail {name} is back");
        } else {
            tracing::debug!("peer {peer}: the {transport} rail {name} is up");
        }
        self.failover
            .records
            .insert(slot, RailStats { name, transport, up: true, bytes, failures });
        if self.failover.records.values().all(|record| record.up) {
            self.failover.first_fault = None;
        }
        self.choose_active();
    }

    /// Uses the selected transport while it has a rail, and else TCP where both ends allow that.
    pub(super) fn choose_active(&mut self) {
        self.ordered.reconsider = true;
        let Some(selected) = self.selected else { return };
        let has_rail = self.rails.iter().any(|rail| rail.works() && rail.transport == selected);
        let may_fall_back = self.common.iter().any(|choice| choice.name == TCP);
        self.active = if !has_rail && may_fall_back { TCP } else { selected };
    }

    #[cold]
    pub(super) fn link_failed(&mut self, index: usize, cause: transport::Error) {
        let Some(rail) = self.rails.get_mut(index) else { return };
        let blameless = matches!(cause.kind(), LinkError::Refused { .. });
        rail.fault.get_or_insert(Fault { cause, blameless });
        self.has_faults = true;
    }

    pub(super) fn fence_arrived(&mut self, id: u32, blameless: bool) {
        let Some(index) = self.rail_index(id) else { return };
        // A refused key ends both queue pairs, and only this end's knows which post was at fault.
        if self.rails[index].fault.is_none() && !self.rails[index].posts.is_empty() {
            for _ in 0..2 {
                match self.rails[index].link.poll() {
                    Ok(completed) => self.posts_completed(index, completed),
                    Err(cause) => return self.link_failed(index, cause),
                }
            }
        }
        let cause = transport::Error::failed("the peer gave it up");
        self.rails[index].fault.get_or_insert(Fault { cause, blameless });
        self.has_faults = true;
    }

    #[cold]
    pub(super) fn drop_faulty_rails(&mut self) {
        self.review_hold();
        let hung_up =
            |rail: &Rail| rail.fault.as_ref().is_some_and(|f| f.cause.kind() == LinkError::HungUp);
        if self.goodbye.is_some() || self.rails.iter().any(hung_up) {
            self.read_last_words();
        }
        self.take_all_late_acks();
        if let Some(goodbye) = self.goodbye.take() {
            return self.take_leave(goodbye);
        }
        while let Some(index) = self.rails.iter().position(|rail| rail.fault.is_some()) {
            let rail = self.rails.remove(index);
            self.drop_rail(rail);
        }
        self.has_faults = false;
        if self.ended.is_none() && !self.rails.iter().any(|rail| rail.is_up) {
            return self.lose("no path to it is left");
        }
        self.choose_active();
        self.release_drained_keys();
    }

    /// A peer that leaves may have sent answers and a goodbye first, on any rail.
    fn read_last_words(&mut self) {
        for index in 0..self.rails.len() {
            let Some(rail) = self.rails.get_mut(index) else { return };
            let fault = rail.fault.take_if(|fault| fault.cause.kind() == LinkError::HungUp);
            (0..LAST_READS)
                .take_while(|_| index < self.rails.len() && self.receive(index, false))
                .count();
            if let (Some(rail), Some(fault)) = (self.rails.get_mut(index), fault) {
                rail.fault = Some(fault);
            }
        }
    }

    fn drop_rail(&mut self, mut rail: Rail) {
        let Some(Fault { cause, blameless }) = rail.fault.take() else { return };
        let (id, was_up, name) = (rail.id, rail.is_up, rail.link.describe());
        let culprit = match cause.kind() {
            LinkError::Refused { post } => rail.posts.get(post).and_then(Request::chunk),
            _ => None,
        };
        if let Some(Chunk { operation, .. }) = culprit {
            let error = self.refused(operation, Refusal::Closed);
            self.operations[operation].failure.get_or_insert(error);
        }
        self.failover.unfenced.extend(rail.chunks().map(|chunk| (id, chunk)));
        let account = format!("the {} rail {name} failed: {cause}", rail.transport);
        if was_up {
            self.record_down(&rail, 1);
            if rail.is_socket() && cause.kind() == LinkError::HungUp {
                self.suspect_exit();
            }
            if blameless {
                tracing::debug!("peer {}: {account}", self.peer());
            } else {
                self.failover.first_fault.get_or_insert_with(|| account.clone());
                self.failover.unreported.push((id, account));
            }
        }
        if was_up && rail.is_socket() && cause.kind() != LinkError::HungUp {
            rail.link.discard_on_drop();
            self.failover.parked.push((id, rail.link));
        } else {
            drop(rail);
        }
        self.ordered.rail_lost(id);
        self.tell_then(&Control::Fence { rail: id, blameless }, OnAnswer::Fenced(id));
        self.rail_gone(id, was_up, blameless, &format!("{name}: {cause}"));
    }

    pub(super) fn record_down(&mut self, rail: &Rail, failures: u64) {
        if let Some(record) = self.failover.records.get_mut(&rail.slot) {
            record.up = self.rails.iter().any(|other| other.is_up && other.slot == rail.slot);
            record.failures += failures;
            record.bytes += rail.bytes;
        }
    }

    /// The peer has dropped its end of a rail, so what was on it may be sent again.
    pub(super) fn replay(&mut self, rail: u32) {
        self.failover.parked.retain(|(id, _)| *id != rail);
        for (_, account) in self.failover.unreported.extract_if(.., |(id, _)| *id == rail) {
            self.counters.failovers += 1;
            let peer = &self.identity.address;
            tracing::warn!("peer {peer}: {account}; its work moves to the other rails");
        }
        let fenced: Vec<_> = self.failover.unfenced.extract_if(.., |(id, _)| *id == rail).collect();
        for (_, chunk) in fenced.into_iter().rev() {
            if let Some(data) = &mut self.operations[chunk.operation].data {
                data.replays.push((chunk.at, chunk.bytes));
            }
            self.schedule(chunk.operation);
            self.resolve(chunk.operation, None);
        }
    }

    pub(super) fn forget_unfenced(&mut self) {
        self.failover.unfenced.clear();
        self.failover.unreported.clear();
        self.failover.parked.clear();
    }
}
