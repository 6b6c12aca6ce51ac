//! Telling the session what other threads have finished, and that time has passed.

use std::time::Duration;

use ferrywire_sys::sync::lock;
use ferrywire_transport::Link;

use super::locked::Locked;
use super::state::Input;
use crate::copier::Output;
use crate::error::Error;
use crate::rail::{Rail, Traffic};
use crate::runtime::addresses::further_sockets;
use crate::runtime::node::Queue;
use crate::runtime::providers::describe_rail;
use crate::session::{Linking, RailReport};
use crate::wire::control::RailId;
use crate::wire::frame::{Header, Kind};
use crate::wire::hello::Features;

/// How often a connection over sockets looks for links that have come up.
const WATCH_EVERY: Duration = Duration::from_millis(500);

impl Locked<'_> {
    pub fn take_inputs(&mut self) {
        let inputs = std::mem::take(&mut *lock(&self.connection.inputs));
        // Counted first, so that a panic leaves none of them running for ever.
        let is_job = |input: &&Input| {
            matches!(
                input,
                Input::Copied(..)
                    | Input::Delivered(..)
                    | Input::Gathered(..)
                    | Input::FileServed(..)
            )
        };
        self.core.copies -= inputs.iter().filter(is_job).count();
        self.core.session.set_time(self.connection.node.clock.now());
        for input in inputs {
            self.note_work();
            self.take_input(input);
            self.run_actions();
        }
    }

    fn take_input(&mut self, input: Input) {
        let session = &mut self.core.session;
        match input {
            Input::Copied(rail, weight, resume, outcome) => {
                self.resume(rail, weight, resume, outcome)
            }
            Input::Delivered(id, outcome) => session.handle_landed(id, outcome.err()),
            Input::Gathered(ticket, table, outcome) => {
                let rail = session.handle_chunk_gathered(ticket, outcome.as_ref().err().cloned());
                if let (Some(rail), Ok(Output::Gathered(stage))) =
                    (rail.and_then(|it| self.rails.hold(it)), outcome)
                {
                    let mut draft = rail.outbox.begin(Header::new(Kind::Write));
                    draft.buffer().extend_from_slice(&table);
                    draft.finish_staged(stage);
                }
            }
            Input::MappedCopies(ended) => {
                ended.into_iter().for_each(|(id, copied)| self.mapped_copy_ended(id, copied))
            }
            Input::FileServed(query, fault) => session.handle_file_served(query, fault),
            Input::Buffer(query, buffer) => self.lend_buffer(query, buffer),
            Input::Socket(rail, Ok(link)) => self.add_rail(rail, link, None),
            Input::Socket(rail, Err(why)) | Input::Offered(Linking { rail, .. }, Err(why)) => {
                session.handle_rail_declined(rail, false, Some(why));
            }
            Input::Offered(linking, Ok((half, offer))) => {
                if session.expects_rail(linking.rail) {
                    self.core.offers.insert(linking.rail, half);
                    self.core.session.handle_offered(linking, offer);
                }
            }
            Input::Answered(linking, made) => {
                let rail = linking.rail;
                let answer = made.map(|(link, answer)| {
                    self.add_rail(rail, link, Some(linking));
                    answer
                });
                self.core.session.handle_answered(rail, answer);
            }
            Input::Completed(linking, Ok(link)) => {
                if let Some(confirmation) = link.confirmation() {
                    session.handle_confirmation(linking.rail, confirmation);
                }
                self.add_rail(linking.rail, link, Some(linking))
            }
            Input::Completed(linking, Err(why)) => {
                session.handle_rail_declined(linking.rail, true, Some(why))
            }
            Input::Ports(transport, ports) => session.handle_ports(transport, ports),
            Input::Unwanted => {
                session.close(Error::closed("the connection was given up before it was made"));
            }
        }
    }

    fn add_rail(&mut self, id: RailId, link: Box<dyn Link>, linking: Option<Linking>) {
        let session = &mut self.core.session;
        let is_socket = linking.is_none();
        let ports = linking.and_then(|it| Some((session.transport(it.transport)?.name, it.route)));
        if let Some(index) = session.handle_rail_added(describe_rail(id, &*link, ports)) {
            self.rails.visit(index, |slot| *slot = Some(Box::new(Rail::new(id, link, is_socket))));
            self.connection.slots.mark_used(index);
        }
    }

    pub fn tick(&mut self) {
        self.review_pause();
        self.connection.expect_tick();
        let now = self.connection.node.clock.now();
        self.return_idle_buffers(now);
        self.return_idle_file_buffers(now);
        let core = &mut *self.core;
        core.session.set_time(now);
        self.rails.visit_all(|index, rail| {
            let Traffic { received, has_moved_bulk } = std::mem::take(&mut rail.traffic);
            let report = RailReport {
                received: received + rail.link.take_held_back(),
                has_moved_bulk,
                stream_end: rail.outbox.end(),
                has_unsent: rail.outbox.bytes() > 0,
                is_suspended: rail.is_suspended || rail.copying > 0,
            };
            core.session.handle_rail_report(index, report);
        });
        core.session.handle_tick();
        core.offers.retain(|&rail, _| core.session.expects_rail(rail));
        if core.session.is_on_sockets() && now >= core.addresses.1 {
            core.addresses.1 = now + WATCH_EVERY;
            self.watch_addresses(now);
        }
    }

    /// Gives the connection a socket on each link that both hosts have, whenever that comes up.
    fn watch_addresses(&mut self, now: Duration) {
        let node = &self.connection.node;
        let core = &mut *self.core;
        let may_tell = node.addresses.has_wildcard()
            && self.connection.identity.features.has(Features::ADDRESS_UPDATES);
        let addresses = match core.session.peer_addresses() {
            Some((in_use, offered @ [_, _, ..])) => {
                further_sockets(in_use, offered, &node.addresses.interfaces())
            }
            None if may_tell => node.addresses.sockets(),
            _ => return,
        };
        if addresses != core.addresses.0 {
            match self.connection.identity.is_inbound {
                true => core.session.handle_own_addresses(&addresses),
                false => core.session.handle_further_addresses(&addresses),
            }
            core.addresses.0 = addresses;
        }
        if node.addresses.is_older(WATCH_EVERY, now) {
            let shared = node.clone();
            node.blocking.start(Queue::Survey, move || {
                if shared.addresses.is_older(WATCH_EVERY, now) {
                    shared.addresses.read_interfaces(now);
                }
            });
        }
    }
}
