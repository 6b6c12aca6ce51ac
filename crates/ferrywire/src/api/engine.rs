//! The engine: starting it, closing it, and driving all of its peers.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ferrywire_transport as transport;

use super::Peer;
use crate::error::{Error, ErrorKind, Result};
use crate::runtime::wait::{IDLE_SPIN, drive};
use crate::runtime::{
    Clock, Connection, Effort, Node, PeerList, Providers, close_engine, engine_closed, listen,
    start_main_worker, stop_workers,
};
use crate::settings::Settings;
use crate::stats::{Counters, PeerStats};

/// With no more peers than this, a waiting thread polls the quiet ones too.
const FEW_PEERS: usize = 4;
const LONGEST_HELP: Duration = Duration::from_millis(1);

/// One process's end of any number of connections. Share it between threads by reference.
///
/// Dropping it closes it. In a forked child its handles give [`Closed`](ErrorKind::Closed) and
/// tear nothing down; the child may start an engine of its own.
pub struct Engine {
    pub(crate) node: Arc<Node>,
}

impl Engine {
    /// Checks the settings, opens the transports and starts listening.
    pub fn new(settings: Settings) -> Result<Self> {
        let mut config = settings.check()?;
        ferrywire_sys::fork::watch();
        let listening = listen(&config)?;
        config.options.interface = listening.interface;
        config.options.own_user_only = config.token.is_none() && !config.insecure;
        let names = config.transports.as_deref().unwrap_or(&transport::AUTOMATIC);
        let providers = Providers::open(names, &config.options, transport::open)?;
        let clock = Clock::Real(Instant::now());
        let node = Node::new(config, listening.address, listening.addresses, providers, clock);
        start_main_worker(&node, listening.listeners)?;
        Ok(Self { node })
    }

    /// What peers connect to: `host:port` or `[v6]:port`, and never a wildcard.
    pub fn address(&self) -> &str {
        &self.node.address
    }

    /// The transports that have opened, in order of preference.
    #[doc(hidden)]
    pub fn transports(&self) -> Vec<&'static str> {
        self.node.providers().usable.iter().map(|provider| provider.name).collect()
    }

    /// The open connections, oldest first, whichever end made them.
    pub fn peers(&self) -> Vec<Peer> {
        open_peers(&self.node)
    }

    /// Whether it has been closed, or belongs to the parent process.
    pub fn is_closed(&self) -> bool {
        self.node.check_open().is_err()
    }

    /// The counters, latencies and rails of each open connection.
    pub fn stats(&self) -> Vec<PeerStats> {
        self.peers().iter().map(Peer::stats).collect()
    }

    /// The counters of all peers, closed ones too.
    pub fn totals(&self) -> Counters {
        if self.node.is_inherited() {
            return Counters::default();
        }
        let (live, mut totals) = self.node.peers_and_retired();
        live.iter().for_each(|peer| totals.add(&peer.counters()));
        totals
    }

    /// Closes every peer and region, and stops listening. Closing twice is harmless.
    ///
    /// Running transfers end, and a warning is logged. [`drain`](Self::drain) waits for them.
    ///
    /// # Errors
    /// As for [`Peer::close`].
    pub fn close(&self) -> Result<()> {
        if self.node.is_inherited() {
            return Ok(());
        }
        stop_workers(&self.node);
        let closed = close_engine(&self.node, &engine_closed());
        ferrywire_gpu::await_releases();
        closed
    }

    /// Takes one turn of progress on every busy peer. True if it found work.
    ///
    /// The engine's threads make progress without this. A loop that polls anyway is quicker with it.
    pub fn progress(&self) -> bool {
        drive_peers(&self.node, &mut self.node.peer_list(), Effort::Polling)
    }

    /// For a program that polls between steps of its own work. While the engine's threads have to
    /// share their cores, it moves their bulk for about a millisecond. Otherwise it returns at once.
    pub fn help(&self) {
        let node = &self.node;
        if !node.crowding.wants_help(node.clock.now()) {
            return;
        }
        let deadline = Instant::now() + LONGEST_HELP;
        let mut peers = node.peer_list();
        let busy = node.refresh(&mut peers).iter().filter(|peer| peer.is_hot());
        let in_time = busy.take_while(|_| Instant::now() < deadline);
        if in_time.fold(false, |helped, peer| peer.stand_in(deadline) | helped) {
            node.crowding.helped(node.clock.now());
        }
    }

    /// Drives progress until `ready`, which watches something that no event announces, such as a
    /// signal word. `None` waits for ever.
    pub fn wait_until(
        &self,
        timeout: Option<Duration>,
        mut ready: impl FnMut() -> bool,
    ) -> Result<()> {
        let mut pause = Duration::from_micros(20);
        let sleep = |left: Option<Duration>| {
            hand_back(&self.node);
            std::thread::sleep(left.map_or(pause, |left| left.min(pause)));
            pause = (pause + pause / 4).min(Duration::from_millis(2));
        };
        let outcome = || if ready() { Some(Ok(())) } else { self.node.check_open().err().map(Err) };
        let mut peers = self.node.peer_list();
        let turn = || drive_peers(&self.node, &mut peers, Effort::Waiting);
        drive(timeout, IDLE_SPIN, outcome, turn, sleep).unwrap_or_else(|| {
            Err(Error::new(
                ErrorKind::Timeout,
                format!("still waiting after {:?}", timeout.unwrap_or_default()),
            ))
        })
    }
}

pub(super) fn open_peers(node: &Node) -> Vec<Peer> {
    let peers = node.peers();
    let open = peers.iter().filter(|it| it.transport.get().is_some() && it.ended.get().is_none());
    open.map(|connection| Peer::new(connection.clone())).collect()
}

/// Takes a turn on each connection that may have work. True if any had.
#[inline]
pub(super) fn drive_peers(node: &Node, list: &mut PeerList<Connection>, effort: Effort) -> bool {
    let peers = node.refresh(list);
    let busy = peers.iter().filter(|peer| peers.len() <= FEW_PEERS || peer.is_hot());
    busy.fold(false, |worked, peer| peer.progress(effort) | worked)
}

/// Leaves the connections to the workers, as this thread is going to sleep.
pub(super) fn hand_back(node: &Node) {
    node.peers().iter().for_each(|peer| peer.hand_back());
}

impl Drop for Engine {
    fn drop(&mut self) {
        if self.node.is_inherited() {
            // The threads and the devices are the parent's.
            std::mem::forget(self.node.clone());
        } else if let Err(error) = self.close() {
            tracing::warn!("{error}");
        }
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Engine").field("address", &self.address()).finish()
    }
}
