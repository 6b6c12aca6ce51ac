//! Doing what a session asks for.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use ferrywire_sys::sync::{lock, read};
use ferrywire_transport::{self as transport, Transport};

use super::locked::Locked;
use super::state::Input;
use crate::copier::{self, Interruption, Job, Unmapping};
use crate::error::Error;
use crate::memory::{
    CopyFailure, Coverage, Holder, Loan, PeersTurn, RegionCore, RemoteCore, Scope,
};
use crate::random::random;
use crate::runtime::dial::{Dial, Purpose};
use crate::runtime::events::Change;
use crate::runtime::mailbox::Mail;
use crate::runtime::node::Queue;
use crate::session::{
    Action, Addition, Choice, ClaimRequest, Disposal, Fault, FollowUp, Linking, RailIndex, Session,
};
use crate::wire::control::{Declined, Description, OperationId, RailId, TurnClaim, WiderKey};
use crate::wire::frame::{Header, Kind};
use crate::wire::hello::Features;

const NAMES_PER_ANSWER: usize = 2048;
const LONGEST_JOIN: Duration = Duration::from_secs(3);

impl Locked<'_> {
    #[inline]
    pub fn run_actions(&mut self) {
        if self.core.session.has_actions() {
            self.run_each_action();
        }
    }

    fn run_each_action(&mut self) {
        while let Some(action) = self.core.session.poll_action() {
            self.found.activity = true;
            self.run_action(action);
        }
    }

    fn run_action(&mut self, action: Action) {
        let connection = self.connection;
        let node = &connection.node;
        let session = &mut self.core.session;
        match action {
            Action::Probe(index) => {
                if self.rails.with(index, |rail| rail.probe()) == Some(true) {
                    session.handle_probe_sent(index);
                }
            }
            Action::SendReceipt(index) => {
                self.rails.with(index, |rail| rail.outbox.push(Header::new(Kind::Ack), &[]));
            }
            Action::SendGoodbye(index, goodbye) => {
                self.rails.with(index, |rail| {
                    rail.outbox.push(Header::new(Kind::Goodbye), &goodbye);
                    rail.flush();
                });
            }
            Action::Fence { rail, blameless } => self.fence(rail, blameless),
            Action::DropRail(index, disposal) => self.drop_rail(index, disposal),
            Action::CloseParked(id) => self.core.parked.retain(|rail| rail.id != id),
            Action::Withdraw(region) => self.rails.visit_all(|index, rail| {
                if !rail.withdraw(region) {
                    rail.has_failed = true;
                    session.handle_rail_failed(index, Fault::still_using_region());
                }
            }),
            Action::ForgetKey(region) => self.rails.visit_all(|_, rail| rail.forget_key(region)),
            Action::RefuseWrites => self.rails.visit_all(|_, rail| rail.intake.refuse_write()),

            Action::Find { query, name } => self.find(query, name),
            Action::List { query, after } => {
                let regions = lock(&node.regions);
                let names = regions.after(&after).take(NAMES_PER_ANSWER).map(|it| it.name.clone());
                session.handle_listed(query, names.collect());
            }
            Action::Describe(region) => self.describe(&region),
            Action::Extend(region, ports) => {
                let id = region.id;
                self.extend(region, ports, move |session| session.handle_extended(id));
            }
            Action::Widen(region) => self.widen(region),
            Action::Map(description) => self.map(description),
            Action::Unmap(remote) => self.unmap(remote),
            Action::MakeBuffer { query, beside, len } => self.make_buffer(query, beside, len),
            Action::TakeBufferBack(buffer) => self.take_buffer_back(buffer),
            Action::ServeFile(request) => self.serve_file(request),

            Action::Claim(request) => self.claim(request),
            Action::ClaimTurn(request) => self.claim_turn(request),
            Action::LeaseEnded(lease) => self.wake_later(lease.take_wakers()),

            Action::StartCopy(transfer) => self.start_copy(transfer),
            Action::StopCopy(id, why) => {
                if self.core.mapped.get(&id).is_some_and(|copy| copy.stop(&why)) {
                    self.mapped_copy_ended(id, Err(Interruption::Failed(why)));
                }
            }
            Action::Signal { operation, remote, offset, atomic } => {
                let is_applied = remote.apply_mapped(offset, atomic).is_some();
                let unapplied =
                    (!is_applied).then_some(FollowUp::Signal { remote, offset, atomic });
                session.handle_signalled(operation, unapplied);
            }
            Action::FetchAdd(index, addition) => self.fetch_add(index, addition),
            Action::TakeFetched(index, id) => {
                let old = self.rails.with(index, |rail| rail.link.take_fetched());
                session.handle_fetched(id, old.unwrap_or_default());
            }
            Action::Deliver(id, bytes) => self.deliver(id, &bytes),

            Action::Dial { rail, to, reach_within } => {
                node.mailboxes[0].send(Mail::Dial(Dial {
                    name: to.to_string(),
                    addresses: vec![to],
                    token: connection.identity.token.clone(),
                    limit: node.config.timeout.min(LONGEST_JOIN),
                    purpose: Purpose::Join { connection: connection.clone(), rail, reach_within },
                }));
            }
            Action::Offer(linking) => {
                self.link(linking, Input::Offered, |it, linking| it.offer(&linking.route))
            }
            Action::Answer(linking, offer) => {
                self.link(linking, Input::Answered, move |it, linking| {
                    it.answer(&linking.route, &offer)
                });
            }
            Action::Complete(linking, answer) => {
                if let Some(half) = self.core.offers.remove(&linking.rail) {
                    self.link(linking, Input::Completed, move |_, _| half.complete(&answer));
                }
            }
            Action::Confirm(index, confirmation) => {
                self.rails.with(index, |rail| rail.link.confirm(&confirmation));
            }
            Action::ReadPorts(transport) => {
                let node = node.clone();
                self.call_provider(transport, Queue::Survey, move |provider| {
                    Input::Ports(transport, provider.read_ports(node.clock.now()))
                });
            }

            Action::Established(transport) => self.established(transport),
            Action::Ended(why) => self.ended(why),
        }
    }

    /// A refused key ends both queue pairs, and only this end's knows which post was at fault.
    fn fence(&mut self, index: RailIndex, blameless: bool) {
        let polled = self.rails.with(index, |rail| {
            (0..2).for_each(|_| rail.poll(false));
            (std::mem::take(&mut rail.completed), rail.failure.take())
        });
        let (completed, failure) = polled.unwrap_or_default();
        let session = &mut self.core.session;
        session.handle_posts_completed(index, completed);
        if let Some(failure) =
            failure.filter(|it| matches!(it.kind(), transport::ErrorKind::Refused { .. }))
        {
            session.handle_rail_failed(index, failure.into());
        }
        session.handle_fence(index, blameless);
    }

    fn fetch_add(&mut self, index: RailIndex, addition: Addition) {
        let Addition { remote, offset, value, .. } = &addition;
        let posted = self.rails.with(index, |rail| {
            (rail.fetch_add(&remote.description, *offset, *value), rail.failure.take())
        });
        let (is_posted, failure) = posted.unwrap_or_default();
        self.core.session.handle_addition_offered(index, addition, is_posted);
        if let Some(cause) = failure {
            self.core.session.handle_rail_failed(index, cause.into());
        }
        if is_posted {
            self.note_work();
        }
    }

    fn drop_rail(&mut self, index: RailIndex, disposal: Disposal) {
        let Some(mut rail) = self.rails.visit(index, Option::take) else { return };
        if disposal != Disposal::Close {
            rail.link.discard_on_drop();
        }
        if disposal == Disposal::Park {
            rail.outbox = Default::default();
            rail.intake = Default::default();
            self.core.parked.push(*rail);
        } else {
            self.close_link(rail);
        }
    }

    fn claim(&mut self, ClaimRequest { claim, lease, regions, bypass }: ClaimRequest) {
        let connection = self.connection;
        let mut views = Vec::new();
        let lease = connection.node.leases.claim(&lease, |lease| {
            views.extend(regions.iter().flatten().map(|region| region.leased_view(lease.serial)));
            Holder {
                connection: Arc::downgrade(connection),
                connection_id: connection.identity.id,
                claim,
                mapped: views
                    .iter()
                    .filter(|_| bypass.by_mapping)
                    .map(|it| it.whole().id)
                    .collect(),
                views: views.iter().map(Arc::downgrade).collect(),
            }
        });
        self.core.session.handle_claimed(claim, bypass, lease, regions.map(|_| views));
    }

    fn claim_turn(&mut self, request: TurnClaim) {
        let TurnClaim { claim, lease, set, aliases, bypass, write } = request;
        let connection = self.connection;
        let node = &connection.node;
        let keeper = node.keepers.find(set).filter(|_| self.core.session.serves(set));
        let regions = keeper.as_ref().and_then(|keeper| keeper.aliased(write.is_some()));
        let regions = regions.filter(|regions| regions.len() == aliases as usize);
        let own_lease = || random().ok().inspect(|&it| drop(node.leases.open(it, node.next_id())));
        let Some(name) = lease.or_else(own_lease) else {
            return self.core.session.handle_claimed(claim, bypass, None, None);
        };
        let leased = node.leases.find(&name);
        self.claim(ClaimRequest { claim, lease: name, regions, bypass });
        let is_ours =
            |it: &Holder<_>| it.connection_id == connection.identity.id && it.claim == claim;
        let leased = leased.filter(|leased| leased.holder.get().is_some_and(is_ours));
        if let Some((keeper, leased)) = keeper.zip(leased) {
            let (connection, is_invited) = (connection.clone(), lease.is_some());
            let turn = PeersTurn { connection, claim, name, leased, write, is_invited };
            self.defer(move || keeper.ask(turn));
        }
    }

    fn find(&mut self, query: OperationId, name: String) {
        let region = lock(&self.connection.node.regions).find(&name).cloned();
        let knows_files = self.connection.identity.features.has(Features::FILES);
        let region = region.filter(|region| knows_files || region.file.is_none());
        if let Some(region) = &region {
            let ports = self.untried_ports(region);
            if !ports.is_empty() && !self.connection.identity.features.has(Features::PARTIAL_KEYS) {
                let again = move |session: &mut Session| session.find(query, name);
                return self.extend(region.clone(), ports, again);
            }
            self.describe(region);
        }
        self.core.session.handle_found(query, region.map(|region| region.id));
    }

    fn untried_ports(&self, region: &RegionCore) -> Vec<usize> {
        let transport = self.core.session.selected_transport();
        let coverage = transport.and_then(|choice| region.coverage(choice.provider));
        coverage.map(Coverage::untried_ports).unwrap_or_default()
    }

    fn extend(
        &mut self,
        region: Arc<RegionCore>,
        ports: Vec<usize>,
        then: impl FnOnce(&mut Session) + Send + Sync + 'static,
    ) {
        let Some(&Choice { provider, .. }) = self.core.session.selected_transport() else { return };
        let connection = self.connection.clone();
        self.defer(move || {
            let node = connection.node.clone();
            node.extend_region(&region, provider, &ports, move || {
                connection.with(then);
            });
        });
    }

    fn widen(&mut self, region: Arc<RegionCore>) {
        let ports = self.untried_ports(&region);
        self.extend(region.clone(), ports, move |session| {
            let transport = session.selected_transport();
            let key = transport.and_then(|choice| current_key(&region, choice.provider));
            session.handle_widened(region.id, key);
        });
    }

    /// Opens a region to the peer, unless it is already.
    pub fn describe(&mut self, region: &Arc<RegionCore>) {
        if self.core.session.serves(region.id) {
            return;
        }
        let provider = self.core.session.selected_transport().map(|choice| choice.provider);
        let takes_partial = self.connection.identity.features.has(Features::PARTIAL_KEYS);
        let is_usable = |&provider: &usize| {
            takes_partial || region.coverage(provider).is_some_and(Coverage::covers_all)
        };
        let key = provider.filter(is_usable).and_then(|provider| current_key(region, provider));
        let (key, distances) = key.map(|it| (Some(it.key), it.distances)).unwrap_or_default();
        let registrations = read(&region.registrations);
        let registration = provider.and_then(|provider| registrations.get(provider)?.as_ref());
        let description = Description {
            id: region.id,
            name: region.name.clone(),
            len: region.memory.len,
            writable: region.memory.writable,
            misalignment: (region.memory.address % 8) as u8,
            key,
            distances,
            ticket: self.lend(region),
            gpu: region
                .memory
                .device
                .as_ref()
                .map(|device| device.ordinal() as u16)
                .filter(|_| self.connection.identity.features.has(Features::DEVICE_REGIONS)),
            atomic_ports: (region.memory.nic_atomics
                && self.connection.identity.features.has(Features::NIC_ATOMICS))
            .then(|| registration.map(|it| it.atomic_ports()).unwrap_or_default()),
            file: region.file_shape(),
            wider: OnceLock::new(),
        };
        self.core.session.handle_described(region.clone(), description);
    }

    /// Lets a same-host peer map a region. Without a mapping, transfers take the stream.
    fn lend(&mut self, region: &Arc<RegionCore>) -> Option<(RailId, Vec<u8>)> {
        let node = &self.connection.node;
        let identity = &self.connection.identity;
        let is_partial = region
            .memory
            .segment
            .as_ref()
            .is_some_and(|whole| whole.range().len() as u64 != region.memory.len);
        let may_lend = region.is_published
            && !region.memory.nic_atomics
            && region.file.is_none()
            && (region.memory.device.is_none() || identity.features.has(Features::DEVICE_REGIONS))
            && (!is_partial || identity.features.has(Features::PARTIAL_MAPPINGS))
            && node.allocations.may_lend(region, &lock(&node.regions));
        let index = self.core.session.sharing_rail().filter(|_| may_lend)?;
        let (rail, shared) =
            self.rails.with(index, |rail| (rail.id, rail.link.share(&region.memory)))?;
        let shared = shared.inspect_err(|cause| {
            tracing::warn!("the region {:?} cannot be mapped by peers: {cause}", region.name);
        });
        let (ticket, grant) = shared.ok()??;
        let peer_address = identity.address.clone();
        node.loans.add(Loan {
            region: region.clone(),
            connection: identity.id,
            peer_address,
            grant,
        });
        Some((rail, ticket))
    }

    fn map(&mut self, description: Description) {
        let mapped = description.ticket.as_ref().and_then(|(rail, ticket)| {
            self.rails.with(self.core.session.find_rail(*rail)?, |rail| rail.link.map(ticket))
        });
        let window = mapped.transpose().unwrap_or_else(|cause| {
            tracing::warn!(
                "the region {:?} cannot be mapped, so it is slower: {cause}",
                description.name
            );
            None
        });
        // Copies rely on the description, so the mapping must bear it out.
        let window = window
            .filter(|it| it.len() >= description.len && it.is_writable() >= description.writable);
        self.core.session.handle_mapped(RemoteCore::new(
            self.connection.identity.id,
            description,
            window,
        ));
    }

    fn unmap(&mut self, remote: Arc<RemoteCore>) {
        let unmapping = Unmapping(remote.window.iter().cloned().collect());
        let connection = self.connection.clone();
        self.defer(move || {
            connection.node.clone().blocking.start(Queue::Mappings, move || {
                drop(unmapping);
                connection.with(|session| session.handle_unmapped(&remote));
            })
        });
    }

    /// Copies a message into its receive.
    #[inline]
    pub fn deliver(&mut self, id: OperationId, bytes: &[u8]) {
        let Some((region, offset, len)) = self.core.session.destination(id) else { return };
        let landed = if region.needs_staging() {
            let region = region.clone();
            match self.connection.node.copier.staging.take(&region, len as usize) {
                Ok(stage) => {
                    let job = Job::Scatter(vec![(offset, len)], stage.filled(bytes));
                    let input = move |outcome| Input::Delivered(id, outcome);
                    // SAFETY: the destination is a writable range, and the stage is as long.
                    let order =
                        unsafe { self.order(copier::Queue::Inbound, Some(region), job, input) };
                    return self.start_job(order);
                }
                Err(cause) => Err(cause.into()),
            }
        } else {
            // A closing region waits for this lock only while the connection is open.
            match self.core.session.error().map(|_| region.gate().enter()) {
                Some(None) => Err(CopyFailure::Closed),
                // SAFETY: the destination is a writable range, no longer than the message.
                _inside => unsafe { region.scatter([(offset, len)].into_iter(), bytes.as_ptr()) }
                    .map_err(CopyFailure::Failed),
            }
        };
        self.core.session.handle_landed(id, landed.err());
    }

    /// Takes one of the steps that make a link between two ports.
    fn link<T: 'static>(
        &mut self,
        linking: Linking,
        input: fn(Linking, Result<T, Declined>) -> Input,
        call: impl FnOnce(&dyn Transport, &Linking) -> transport::Result<T> + Send + 'static,
    ) {
        let port = Queue::Port(linking.route.local_port.try_into().unwrap_or(u8::MAX));
        let queue = if linking.is_first { Queue::FirstRail } else { port };
        self.call_provider(linking.transport, queue, move |provider| {
            let made = call(&*provider.transport, &linking).map_err(|cause| Declined {
                is_expected: cause.kind() == transport::ErrorKind::Absent,
                reason: cause.to_string(),
            });
            input(linking, made)
        });
    }

    /// Makes a call outside the locks, and on another thread if it may block.
    fn call_provider(
        &mut self,
        transport: usize,
        queue: Queue,
        call: impl FnOnce(&crate::runtime::providers::Provider) -> Input + Send + 'static,
    ) {
        let node = self.connection.node.clone();
        let index = self.core.session.transport(transport).map(|choice| choice.provider);
        let Some(provider) = index.and_then(|index| node.providers().usable.get(index).cloned())
        else {
            return;
        };
        let may_block = provider.transport.may_block();
        let connection = self.connection.clone();
        let task = move || {
            if connection.ended.get().is_none() {
                connection.post(call(&provider));
            }
        };
        self.defer(move || if may_block { node.blocking.start(queue, task) } else { task() });
    }

    fn established(&mut self, transport: &'static str) {
        let connection = self.connection.clone();
        let _ = connection.transport.set(transport);
        self.wake_later(connection.node.subscribers.publish(&connection, &Change::Connected));
        if let Some(attempt) = self.core.attempt.take() {
            self.defer(move || {
                if !attempt.resolve(Ok(connection.clone())) {
                    connection.give_up();
                }
            });
        }
    }

    /// Before any operation's outcome is published, so that whoever sees one fail also sees why.
    fn ended(&mut self, why: Error) {
        let connection = self.connection;
        if connection.ended.set(why.clone()).is_err() {
            return;
        }
        connection.node.loans.revoke(Scope::Connection(connection.identity.id));
        let owned = connection.clone();
        self.defer(move || {
            owned.packing.clear();
            owned.file_buffers.clear();
        });
        self.core.offers.clear();
        self.core.parked.clear();
        self.wake_later(connection.end_wakers.take());
        if connection.transport.get().is_some() {
            self.wake_later(
                connection.node.subscribers.publish(connection, &Change::Ended(why.clone())),
            );
        }
        if let Some(attempt) = self.core.attempt.take() {
            self.defer(move || {
                attempt.resolve(Err(why));
            });
        }
    }
}

fn current_key(region: &RegionCore, provider: usize) -> Option<WiderKey> {
    let distances = region.coverage(provider)?.as_told();
    let key = read(&region.registrations).get(provider)?.as_ref()?.key();
    Some(WiderKey { key, distances })
}
