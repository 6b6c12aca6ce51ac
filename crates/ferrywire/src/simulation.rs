//! Engines with no thread, socket or real clock, for a simulated network to drive.

use std::net::SocketAddr;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex};

use ferrywire_transport::{self as transport, Link, Transport};

use crate::addresses::Addresses;
use crate::connecting::Attempt;
use crate::connection::Turn;
use crate::introduction::{Admitted, Introduction, Request};
use crate::node::{Clock, Node};
use crate::providers::Providers;
use crate::reactor::Purpose;
use crate::{Connecting, Engine, Peer, Result, Settings};

/// An engine whose time is `nanoseconds`, and whose providers come from `open`.
pub fn engine(
    settings: &Settings,
    address: &str,
    nanoseconds: Arc<AtomicU64>,
    open: impl Fn(&str) -> transport::Result<Arc<dyn Transport>>,
) -> Result<Engine> {
    let config = settings.check()?;
    let names = config.transports.as_deref().unwrap_or(&transport::AUTOMATIC);
    let providers = Providers::open(names, &config.options, |name, _| open(name))?;
    let node = Node::new(
        config,
        address.to_owned(),
        Addresses::default(),
        providers,
        Clock::Virtual(nanoseconds),
    )?;
    Ok(Engine { node, thread: Mutex::default() })
}

/// Starts a connection as if a handshake had just ended on this pair of links. `sockets` name its
/// TCP rails, this one first. Gives the attempt, then the dialler's and the listener's peers.
pub fn connect(
    [dialler, listener]: [&Engine; 2],
    [dialled, accepted]: [Box<dyn Link>; 2],
    sockets: Vec<SocketAddr>,
) -> Result<(Connecting, [Peer; 2])> {
    let (here, there) = (&dialler.node, &listener.node);
    let admitted = Admitted::new(there, &Introduction::of(here), Vec::new())?;
    let attempt = Arc::<Attempt>::default();
    let request =
        Request { attempt: attempt.clone(), label: Vec::new(), devices: None, token: None };
    let outbound =
        request.start(here, (admitted.id(), &Introduction::of(there)), dialled, sockets)?;
    let peers = [outbound, admitted.start(there, accepted)?].map(|driver| Peer { driver });
    Ok((Connecting { node: here.clone(), attempt }, peers))
}

/// One turn over every rail. True if anything moved.
pub fn turn(peer: &Peer) -> bool {
    peer.driver.with(|connection| {
        let before = connection.activity;
        connection.turn(Turn { sweep: true, foreground: false });
        connection.activity != before
    })
}

pub fn tick(peer: &Peer) {
    peer.driver.with(|connection| connection.tick());
}

/// The sockets that an engine wants dialled, each with its rail's id.
pub fn dials(engine: &Engine) -> Vec<(u32, SocketAddr)> {
    let dials = engine.node.mailbox.collect().into_iter().flat_map(|mail| mail.dials);
    let join = |dial: crate::reactor::Dial| match dial.purpose {
        Purpose::Join { rail, .. } => Some((rail, *dial.addresses.first()?)),
        Purpose::Connect(_) => None,
    };
    dials.filter_map(join).collect()
}

/// Gives one end the outcome of such a dial.
pub fn socket_joined(peer: &Peer, rail: u32, link: std::result::Result<Box<dyn Link>, String>) {
    peer.driver.with(|connection| connection.socket_joined(rail, link));
}
