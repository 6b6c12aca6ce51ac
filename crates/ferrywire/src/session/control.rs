//! The peer's control messages, and the answers to those that need the engine.

use std::sync::Arc;

use ferrywire_transport::{Port, PortPair, Setup};

use super::action::{Action, Linking};
use super::messages::{Announcement, Early};
use super::operations::RegionId;
use super::ordered::Class;
use super::rails::MOST_RAILS;
use super::state::Session;
use crate::completion::Answer;
use crate::memory::{RegionCore, RemoteCore};
use crate::wire::control::{Control, Declined, Description, OperationId, RailId};
use crate::wire::frame::{Verdict, Violation};
use crate::wire::hello::escape_ports;

impl Session {
    pub(super) fn control_arrived(&mut self, message: Control) -> Result<Verdict, Violation> {
        match message {
            Control::Region(description) => {
                self.regions.described(description, &mut self.actions)?
            }
            Control::DeviceRegion { mut description, gpu } => {
                description.gpu = Some(gpu);
                self.regions.described(description, &mut self.actions)?
            }
            Control::NicAtomicRegion { description, gpu, ports } => {
                let description = Description { gpu, atomic_ports: Some(ports), ..description };
                self.regions.described(description, &mut self.actions)?
            }
            Control::FileRegion { description, file } => {
                let description = Description { file: Some(file), ..description };
                self.regions.described(description, &mut self.actions)?
            }
            Control::AskDisk { query, writes, buffer, region, pieces } => {
                self.disk_asked(query, writes, (buffer, region), &pieces)?
            }
            Control::DiskAnswer { query, fault } => self.disk_answered(query, fault),
            Control::Revoke { region } => self.region_revoked(region),
            Control::Released { region } => {
                self.regions.keyed.remove(&region);
            }
            Control::Lookup { query, name } => {
                self.want_all_rails();
                self.find(query, name);
            }
            Control::Found { query, region } => {
                let remote = region.and_then(|id| self.regions.remote(id));
                // Only a buffer is found without a name. This one has come too late.
                let is_unclaimed = |remote: &&Arc<RemoteCore>| {
                    remote.description.name.is_empty() && self.operations.find(query).is_none()
                };
                if let Some(buffer) = remote.as_ref().filter(is_unclaimed) {
                    self.return_buffer(buffer);
                }
                self.queries.answered(&mut self.operations, query, remote.map(Answer::Region));
            }
            Control::List { query, after } => self.actions.push_back(Action::List { query, after }),
            Control::Names { query, names } => {
                self.queries.answered(&mut self.operations, query, Some(Answer::Names(names)));
            }
            Control::Announce { send, tag, region, offset, len } => {
                let announcement = || Announcement { send, region, offset, len };
                let early = || Early::Announced(announcement());
                if let Some(receive) = self.messages.arrived((tag, 0), early, &mut self.ordered)? {
                    self.fetch(receive, &announcement());
                }
            }
            Control::Retract { send } => {
                if self.messages.retract(send, &mut self.ordered) {
                    self.ordered.tell(&Control::Finish { send, received: false });
                }
            }
            Control::Finish { send, received } => self.message_finished(send, received),
            Control::Credit { notifications, messages } => {
                self.ordered.add_credit(Class::Notifications, notifications);
                self.ordered.add_credit(Class::Messages, messages);
            }
            Control::Offer { rail, transport, route, offer } => {
                self.offer_arrived(rail, &transport, route, offer)
            }
            Control::Answer { rail, answer } => {
                let offered =
                    self.with_dialler(|dialler, context| dialler.take_offer(context, rail));
                match (offered.flatten(), answer) {
                    (Some(linking), Ok(answer)) => {
                        self.actions.push_back(Action::Complete(linking, answer))
                    }
                    (_, answer) => self.handle_rail_declined(rail, true, answer.err()),
                }
            }
            Control::Confirm { rail, confirmation } => {
                let index = self.rails.find(rail);
                self.actions.extend(index.map(|index| Action::Confirm(index, confirmation)));
            }
            Control::Retired { paths } => self.rails.retire(&paths),
            Control::Joined { rail, path } => {
                if let Some(index) = self.rails.find(rail) {
                    self.rails.bring_up(index, path, &self.peer);
                }
            }
            Control::Fence { rail, blameless } => {
                self.actions
                    .extend(self.rails.find(rail).map(|rail| Action::Fence { rail, blameless }));
            }
            Control::Selected { transport } => self.selection_arrived(&transport)?,
            Control::AskPorts => match self.transports.selected {
                _ if self.transports.owes_ports => {}
                Some(selected) if !self.is_on_sockets() => {
                    self.transports.owes_ports = true;
                    self.actions.push_back(Action::ReadPorts(selected));
                }
                _ => self.ordered.tell(&Control::Ports(Vec::new())),
            },
            Control::AskBuffer { query, beside, len } => self.buffer_asked(query, beside, len),
            Control::ReturnBuffer { region } => self.buffer_returned(region),
            Control::Ports(ports) => self.ports_arrived(ports),
            Control::AskFlows { count } => {
                self.with_dialler(|dialler, context| dialler.peer_wants_flows(context, count));
            }
            Control::AskPair { ports: (here, there) } => {
                self.with_dialler(|dialler, context| dialler.want_pair(context, here, there));
            }
            Control::Widen { region } => self.widening_asked(region),
            Control::Widened { region, key } => self.wider_key_arrived(region, key)?,
            Control::Claim { claim, lease, regions, bypass } => {
                self.claim_arrived(claim, lease, &regions, bypass)?
            }
            Control::ClaimTurn(request) => self.turn_claim_arrived(request)?,
            Control::Turn { claim, version } => self.turn_arrived(claim, version),
            Control::Grant { claim } => self.grant_arrived(claim),
            Control::Recall { claim } => self.recall_arrived(claim),
            Control::Settle { claim, moved } => return Ok(self.settlement_arrived(claim, moved)),
        }
        Ok(Ok(0))
    }

    pub fn find(&mut self, query: OperationId, name: String) {
        self.actions.push_back(Action::Find { query, name });
    }

    /// A region that is found has been described.
    pub fn handle_found(&mut self, query: OperationId, region: Option<u64>) {
        self.ordered.tell(&Control::Found { query, region });
    }

    pub fn handle_listed(&mut self, query: OperationId, names: Vec<String>) {
        self.ordered.tell(&Control::Names { query, names });
    }

    pub fn handle_described(&mut self, region: Arc<RegionCore>, description: Description) {
        if self.error().is_none() {
            self.regions.serve(region, description, &mut self.ordered);
        }
    }

    pub fn handle_mapped(&mut self, remote: Arc<RemoteCore>) {
        self.regions.mapped(remote);
    }

    pub fn handle_unmapped(&mut self, remote: &RemoteCore) {
        if super::regions::awaits_release(&remote.description) {
            self.ordered.tell(&Control::Released { region: remote.description.id });
        }
    }

    fn region_revoked(&mut self, id: u64) {
        if let Some(remote) = self.regions.revoked(id, &mut self.actions) {
            let why = remote.closed_error(&self.peer);
            for user in self.operations.table.users_of(RegionId::Remote(id)) {
                self.operations.stop(user, &why);
            }
        }
        self.release_drained_keys();
    }

    fn offer_arrived(&mut self, rail: RailId, name: &str, route: PortPair, offer: Vec<u8>) {
        let transports = &mut self.transports;
        let has_room = self.rails.iter().count() + transports.answering < MOST_RAILS;
        let is_taken = |&at: &usize| has_room && transports.common[at].setup == Setup::Offered;
        let Some(transport) = transports.find(name).filter(is_taken) else {
            let refusal =
                Declined { is_expected: false, reason: "the peer takes no such rail".into() };
            return self.ordered.tell(&Control::Answer { rail, answer: Err(refusal) });
        };
        transports.answering += 1;
        let is_first = transports.selected.is_none();
        self.actions.push_back(Action::Answer(Linking { rail, transport, route, is_first }, offer));
    }

    fn selection_arrived(&mut self, name: &str) -> Result<(), Violation> {
        let is_expected = self.dialler.is_none() && self.transports.selected.is_none();
        let index = self.transports.find(name).filter(|_| is_expected);
        let index = index.ok_or("a transport that was not agreed")?;
        self.transports.selected = Some(index);
        self.rails.select(self.transports.common[index].name, self.transports.fallback());
        self.establish();
        Ok(())
    }

    fn ports_arrived(&mut self, mut ports: Vec<Port>) {
        escape_ports(&mut ports);
        self.with_dialler(|dialler, context| {
            if context.transports.is_on_sockets() {
                dialler.plan.offered =
                    ports.iter().filter_map(|port| port.name.parse().ok()).collect();
            } else {
                dialler.remote_ports_arrived(context, ports);
            }
        });
    }
}
