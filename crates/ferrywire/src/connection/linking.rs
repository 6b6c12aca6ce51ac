//! The exchange that makes one rail: an offer, an answer, and then a probe.

use std::sync::Arc;

use ferrywire_transport::{self as transport, Link, Offer, Route};

use super::Connection;
use super::control::{Control, Declined};
use super::rail::Rail;
use crate::errands::Queue;
use crate::providers::{Provider, TCP};

pub const MOST_RAILS: usize = 1024;

type Sequel = Box<dyn FnOnce(&mut Connection)>;

/// A provider's call, to be made outside the connection's lock.
pub struct Errand {
    /// `None` if the call never blocks.
    pub queue: Option<Queue>,
    /// Gives what is then to be done under the lock.
    pub call: Box<dyn FnOnce() -> Sequel + Send>,
}

/// An offer that the peer has yet to answer.
pub struct Offered {
    half: Box<dyn Offer>,
    provider: Arc<Provider>,
    route: Route,
}

impl Connection {
    fn send_errand<T: 'static>(
        &mut self,
        provider: &Arc<Provider>,
        local_port: usize,
        call: impl FnOnce(&Provider) -> transport::Result<T> + Send + 'static,
        sequel: impl FnOnce(&mut Self, Arc<Provider>, Result<T, Declined>) + Send + 'static,
    ) {
        let provider = provider.clone();
        let queue = provider.transport.may_block().then(|| match self.selected {
            None => Queue::First,
            Some(_) => Queue::Port(local_port.try_into().unwrap_or(u8::MAX)),
        });
        let call = move || -> Sequel {
            let outcome = call(&provider).map_err(|cause| declined(&cause));
            Box::new(move |connection| {
                if connection.ended.is_none() {
                    sequel(connection, provider, outcome);
                    connection.activity += 1;
                    connection.transmit(false);
                }
            })
        };
        self.effects().errands.push(Errand { queue, call: Box::new(call) });
    }

    pub(super) fn offer_rail(&mut self, rail: u32, provider: &Arc<Provider>, route: Route) {
        let Route { local_port, local, remote_port, remote, lane } = route.clone();
        let theirs = Route {
            local_port: remote_port,
            local: remote,
            remote_port: local_port,
            remote: local,
            lane,
        };
        let make = move |provider: &Provider| Ok((provider.transport.offer(&route)?, route));
        self.send_errand(
            provider,
            local_port,
            make,
            move |connection, provider, made| match made {
                Ok(((half, offer), route)) => {
                    let transport = provider.name.to_owned();
                    if let Some(place) = connection.offer_for(rail) {
                        *place = Some(Offered { half, provider, route });
                        connection.tell(&Control::Offer { rail, transport, route: theirs, offer });
                    }
                }
                Err(failure) => connection.dial_failed(rail, failure),
            },
        );
    }

    pub(super) fn offer_arrived(&mut self, rail: u32, name: &str, route: Route, offer: Vec<u8>) {
        let choice = self.common.iter().find(|choice| choice.name == name);
        let has_room = self.rails.len() + self.answering < MOST_RAILS;
        let Some(provider) = choice.and_then(|choice| choice.provider.clone()).filter(|_| has_room)
        else {
            let refusal =
                Declined { by_nature: false, reason: "the peer takes no such rail".into() };
            return self.tell(&Control::Answer { rail, answer: Err(refusal) });
        };
        self.answering += 1;
        let local_port = route.local_port;
        let make =
            move |provider: &Provider| Ok((provider.transport.answer(&route, &offer)?, route));
        self.send_errand(&provider, local_port, make, move |connection, provider, made| {
            connection.answering -= 1;
            let answer = made.map(|((link, answer), route)| {
                connection.add_rail(rail, provider.name, Some(route), link);
                answer
            });
            connection.tell(&Control::Answer { rail, answer });
        });
    }

    pub(super) fn answer_arrived(&mut self, rail: u32, answer: Result<Vec<u8>, Declined>) {
        let (Offered { half, provider, route }, answer) =
            match (self.offer_for(rail).and_then(Option::take), answer) {
                (Some(offered), Ok(answer)) => (offered, answer),
                (_, answer) => return self.abandon(rail, answer.err()),
            };
        self.send_errand(
            &provider,
            route.local_port,
            move |_| half.complete(&answer),
            move |connection, provider, made| match made {
                Ok(link) if connection.offer_for(rail).is_some() => {
                    connection.add_rail(rail, provider.name, Some(route), link)
                }
                made => connection.abandon(rail, made.err()),
            },
        );
    }

    /// Tells the peer to drop its half of a rail that has failed, or is no longer wanted.
    fn abandon(&mut self, rail: u32, failure: Option<Declined>) {
        self.tell(&Control::Fence { rail, blameless: true });
        failure.into_iter().for_each(|failure| self.dial_failed(rail, failure));
    }

    /// A further socket has been authenticated, at either end, or could not be.
    pub fn socket_joined(&mut self, rail: u32, link: Result<Box<dyn Link>, String>) {
        match link {
            _ if self.ended.is_some() || self.rails.len() >= MOST_RAILS => return,
            Ok(_) if self.dialler.as_ref().is_some_and(|dialler| !dialler.expects(rail)) => return,
            Ok(link) => {
                self.pause.peer_is_there();
                self.add_rail(rail, TCP, None, link);
            }
            Err(reason) => self.dial_failed(rail, Declined { by_nature: false, reason }),
        }
        self.activity += 1;
        self.transmit(false);
    }

    /// The dialler probes a new rail. The other end says nothing on it until it has heard.
    fn add_rail(&mut self, id: u32, name: &'static str, route: Option<Route>, link: Box<dyn Link>) {
        if self.rail_index(id).is_some() {
            return;
        }
        let choice = self.common.iter().find(|choice| choice.name == name);
        let speed = choice.zip(route.as_ref()).and_then(|(choice, route)| {
            let local = choice.provider.as_ref()?.ports(self.node.clock.now());
            Some(
                local
                    .get(route.local_port)?
                    .speed
                    .min(choice.remote_ports.get(route.remote_port)?.speed),
            )
        });
        let rail = self.rails.push_mut(Rail::new(id, name, route, link, speed.unwrap_or(0)));
        if self.dialler.is_some() {
            rail.probe();
        }
    }
}

fn declined(cause: &transport::Error) -> Declined {
    Declined { by_nature: cause.kind() == transport::ErrorKind::Absent, reason: cause.to_string() }
}
