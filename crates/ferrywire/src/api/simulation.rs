//! Engines with no thread, socket or real clock, for a simulated network to drive.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use ferrywire_transport::{self as transport, Link, Transport};

use super::{Connecting, Engine, Peer};
use crate::error::Result;
use crate::runtime::{
    Addresses, Admitted, Attempt, Clock, Dial, Mail, Node, Providers, Purpose, Request, Terms,
    introduce, start_dialled,
};
use crate::settings::Settings;
use crate::wire::handshake::{Event, Fresh, Handshake, Place, Privacy, Side, VERSIONS};
use crate::wire::hello::{self, Hello, Welcome};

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
    let clock = Clock::Virtual(nanoseconds);
    Ok(Engine {
        node: Node::new(config, address.to_owned(), Addresses::default(), providers, clock),
    })
}

/// Starts a connection as if a handshake had just ended on this pair of links. `sockets` name its
/// TCP rails, this one first. Gives the attempt, then the dialler's and the listener's peers.
pub fn connect(
    [dialler, listener]: [&Engine; 2],
    [dialled, accepted]: [Box<dyn Link>; 2],
    sockets: Vec<SocketAddr>,
) -> Result<(Connecting, [Peer; 2])> {
    let [(ours, our_terms), (theirs, their_terms)] = [dialler, listener].map(|engine| {
        let now = engine.node.clock.now();
        engine.node.providers().usable.iter().for_each(|provider| drop(provider.read_ports(now)));
        let (introduction, appendix) = introduce(&engine.node);
        (
            introduction,
            Terms { version: *VERSIONS.end(), appendix: Some(appendix), is_relayed: false },
        )
    });
    let admitted = Admitted::new(&listener.node, &ours, our_terms, Vec::new())?;
    let attempt = Attempt::new();
    let request =
        Request { attempt: attempt.clone(), label: Vec::new(), devices: None, token: None };
    let agreed = (admitted.id(), &theirs, their_terms);
    let outbound = start_dialled(&dialler.node, request, agreed, dialled, sockets)?;
    let peers = [outbound, admitted.start(&listener.node, accepted)?].map(Peer::new);
    Ok((Connecting::new(&dialler.node, attempt), peers))
}

/// One turn over every rail. True if anything moved.
pub fn turn(peer: &Peer) -> bool {
    peer.connection.request_sweep();
    peer.connection.turn(false).activity | peer.connection.has_pending()
}

pub fn tick(peer: &Peer) {
    peer.connection.tick_now();
}

/// Takes one step of a mapped copy, as a worker would. False if there is none.
pub fn copy_step(peer: &Peer) -> bool {
    peer.connection.copy_step()
}

/// Runs one job of the copier, or one call that may block. False if none waits.
pub fn run_task(engine: &Engine) -> bool {
    engine.node.blocking.run_one() || engine.node.copier.pool.run_one()
}

/// The sockets that an engine wants dialled, each with its rail's id.
pub fn dials(engine: &Engine) -> Vec<(u32, SocketAddr)> {
    let join = |mail| match mail {
        Mail::Dial(Dial { purpose: Purpose::Join { rail, .. }, addresses, .. }) => {
            Some((rail, *addresses.first()?))
        }
        _ => None,
    };
    engine.node.mailboxes[0].collect().into_iter().flatten().filter_map(join).collect()
}

/// Gives one end the outcome of such a dial.
pub fn socket_joined(peer: &Peer, rail: u32, link: std::result::Result<Box<dyn Link>, String>) {
    peer.connection.socket_joined(rail, link);
    turn(peer);
}

/// Gives `bytes` to one side of a handshake as the other side's. Says whether that side was
/// trusted, and gives its message if all of it came. This side's random bytes and place are zeros.
pub fn shake_hands(
    is_listener: bool,
    token: Option<&str>,
    (encrypts, is_local): (bool, bool),
    mut bytes: &[u8],
) -> (bool, Option<Vec<u8>>) {
    let side = if is_listener { Side::Listener } else { Side::Dialler };
    let privacy = Privacy { encrypts, place: is_local.then_some(Place([0; 16])) };
    let fresh = Fresh { nonce: [0; 32], secret: [0; 32] };
    let mut handshake = Handshake::new(side, token.map(str::to_owned), VERSIONS, privacy, fresh);
    let mut is_trusted = false;
    while handshake.wanted() > 0 && !bytes.is_empty() {
        let (now, later) = bytes.split_at(handshake.wanted().min(bytes.len()));
        bytes = later;
        match handshake.feed(now) {
            Ok(Some(Event::Trusted)) => is_trusted = true,
            Ok(Some(Event::Message(message))) => return (is_trusted, Some(message)),
            Ok(_) => {}
            Err(_) => break,
        }
    }
    (is_trusted, None)
}

/// Starts one end of a connection from the other end's hello or welcome, if that is accepted.
pub fn read_introduction(
    engine: &Engine,
    is_listener: bool,
    message: &[u8],
    socket: Box<dyn Link>,
) -> Option<Peer> {
    let ends = hello::Ends { here: [192, 0, 2, 1].into(), there: ([192, 0, 2, 2], 1).into() };
    let terms = |appendix| Terms { version: *VERSIONS.end(), appendix, is_relayed: false };
    let started = if is_listener {
        let (Hello::New { mut introduction, label }, appendix) = hello::decode(message).ok()?
        else {
            return None;
        };
        introduction.sanitise(ends).ok()?;
        let admitted = Admitted::new(&engine.node, &introduction, terms(appendix), label);
        admitted.ok()?.start(&engine.node, socket)
    } else {
        let (Welcome::New { mut introduction, connection }, appendix) =
            hello::decode(message).ok()?
        else {
            return None;
        };
        introduction.sanitise(ends).ok()?;
        let request =
            Request { attempt: Attempt::new(), label: Vec::new(), devices: None, token: None };
        let agreed = (connection, &introduction, terms(appendix));
        start_dialled(&engine.node, request, agreed, socket, vec![ends.there])
    };
    started.ok().map(Peer::new)
}
