//! Trying every pair of ports between two hosts.
//!
//! The hosts talk over one TCP connection. The listener runs an engine on each of its ports, and
//! the connector dials each of those from each of its own, so every trial is the engine's own path.

mod talk;
mod trial;

use ferrywire::{Engine, Peer, Settings, split_address};
use serde::{Deserialize, Serialize};

use super::survey::Survey;
use crate::{Failure, meeting, output};
use talk::Message;

const MAX_PORTS: usize = 256;

#[derive(Clone, Serialize, Deserialize)]
pub struct Pair {
    pub local: String,
    pub remote: String,
    pub reachable: bool,
    pub reason: String,
}

/// A port that takes part.
#[derive(Clone, Serialize, Deserialize)]
pub struct Offered {
    pub name: String,
    pub selected: bool,
    transport: String,
}

pub struct Matrix {
    pub local: Vec<Offered>,
    pub remote: Vec<Offered>,
    /// Over TCP, and only one, if either host has no port.
    pub pairs: Vec<Pair>,
    pub sockets: Sockets,
}

/// Those of the connection over which the two hosts talked.
#[derive(Clone, Copy, Default, Serialize)]
pub struct Sockets {
    pub flows: usize,
    pub encrypted: bool,
}

impl Sockets {
    fn of(peer: &Peer) -> Self {
        let stats = peer.stats();
        Self { flows: stats.flows(), encrypted: stats.is_encrypted() }
    }
}

pub fn listen(survey: &Survey, address: &str) -> Result<Matrix, Failure> {
    let (host, _) = split_address(address)?;
    let control = Engine::new(control_settings(survey).listen(address))?;
    trial::offer_target(&control, 1)?;
    output::note(format_args!("Waiting for `ferrywire doctor --connect {}`", control.address()));
    let (peer, remote) = loop {
        let note = control.notification(None)?;
        match Message::decode(note.data()) {
            Some(Message::Hello(ports)) if ports.len() <= MAX_PORTS => {
                break (note.peer().clone(), ports);
            }
            _ => output::note("Ignoring a caller that is not this version's `doctor --connect`"),
        }
    };
    let sockets = Sockets::of(&peer);
    let local = offered(survey);
    let start = |port: &Offered| {
        let engine = Engine::new(port_settings(survey, port).listen(&join(&host, 0)))?;
        trial::offer_target(&engine, remote.len()).map(|()| engine)
    };
    let engines: Vec<_> = local.iter().map(start).collect();
    let listener = |engine: &ferrywire::Result<Engine>| {
        let address = engine.as_ref().map_err(ToString::to_string)?.address();
        split_address(address).ok().and_then(|(_, port)| port).ok_or_else(|| address.to_owned())
    };
    talk::say(
        &peer,
        &Message::Listeners(local.iter().cloned().zip(engines.iter().map(listener)).collect()),
    )?;
    let Message::Pairs(theirs) = talk::hear(&control, &peer)? else { return Err(talk::confused()) };
    // The connector leaves once it has this end's acknowledgement, which closing first could lose.
    let _ = talk::hear(&control, &peer);
    let turned = |pair: Pair| Pair { local: pair.remote, remote: pair.local, ..pair };
    let mut pairs: Vec<_> = theirs.into_iter().map(turned).collect();
    pairs.sort_by_key(|pair| local.iter().position(|port| port.name == pair.local));
    Ok(Matrix { local, remote, pairs, sockets })
}

pub fn connect(survey: &Survey, address: &str) -> Result<Matrix, Failure> {
    let (host, _) = split_address(address)?;
    let control = Engine::new(control_settings(survey).listen("127.0.0.1:0"))?;
    let peer = meeting::connect(&control, address)?;
    // Any other engine would take the greeting and never answer.
    peer.region(trial::TARGET).map_err(|_| talk::confused())?;
    let local = offered(survey);
    talk::say(&peer, &Message::Hello(local.clone()))?;
    let Message::Listeners(listeners) = talk::hear(&control, &peer)? else {
        return Err(talk::confused());
    };
    let remote: Vec<_> = listeners.iter().map(|(port, _)| port.clone()).collect();
    let pairs = if local.is_empty() || remote.is_empty() {
        vec![trial::over_tcp(&control, &peer)]
    } else {
        output::note(format_args!("Trying {} by {} ports", local.len(), remote.len()));
        let listeners: Vec<_> = (listeners.into_iter().take(MAX_PORTS))
            .map(|(port, listener)| (port.name, listener.map(|number| join(&host, number))))
            .collect();
        let row = |(index, port): (usize, &Offered)| {
            let settings = port_settings(survey, port).listen("127.0.0.1:0");
            trial::row(settings, &port.name, index, &listeners)
        };
        let rows = trial::each_at_once(local.iter().enumerate(), row);
        rows.into_iter().flatten().collect()
    };
    let sockets = Sockets::of(&peer);
    talk::say(&peer, &Message::Pairs(pairs.clone()))?;
    Ok(Matrix { local, remote, pairs, sockets })
}

/// Every usable port that the device list allows, not only the fastest.
fn offered(survey: &Survey) -> Vec<Offered> {
    let mut named = survey.transports.tried().filter(|_| survey.options.named).map(|it| it.name);
    let named = named.find(|name| !matches!(*name, "shm" | "tcp"));
    let opens = |choice| survey.inspection(choice).is_some_and(Result::is_ok);
    let usable = survey.listed().filter(|choice| choice.gid().is_some() && opens(choice));
    let offer = |choice: &ferrywire_host::Choice| {
        let usual = if choice.port.fabric.suits_verbs() { "rc" } else { "libfabric" };
        let transport = named.unwrap_or(usual).into();
        Offered { name: choice.port.name(), selected: choice.is_selected(), transport }
    };
    usable.filter(|_| survey.transports.wants_rdma()).map(offer).collect()
}

fn control_settings(survey: &Survey) -> Settings {
    survey.settings.clone().transports("tcp").notifications(true)
}

fn port_settings(survey: &Survey, port: &Offered) -> Settings {
    survey.settings.clone().transports(&port.transport).devices(&port.name)
}

fn join(host: &str, port: u16) -> String {
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}
