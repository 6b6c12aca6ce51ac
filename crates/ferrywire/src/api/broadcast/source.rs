//! The source's handle.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::channel::{BETWEEN_ROUNDS, Channel, Message, door, see_off};
use super::member::Member;
use super::pieces::Pieces;
use super::round::{Delivery, Round};
use super::share::Share;
use super::watch::{Progress, TICK};
use crate::api::engine::open_peers;
use crate::api::{Engine, Peer, Tensors};
use crate::error::{Error, ErrorKind, Result};
use crate::runtime::Node;

/// Further subscriptions of that peer are closed.
const MOST_ON_A_CONNECTION: usize = 1024;

/// Sends versions of some tensors to all who [`subscribe`](Peer::subscribe), in about the time that
/// one would take. Dropping it ends their subscriptions.
///
/// ```
/// use ferrywire::{Access, Engine, Relaying, Settings, Tensor};
///
/// let model = |engine: &Engine, byte| {
///     let region = engine.register("memory", vec![byte; 64], Access::ReadWrite)?;
///     let tensor = Tensor::in_region(&region, 0, "float32", 4, &[4, 4])?;
///     engine.register_tensors("weights", [("w", tensor)], Access::ReadOnly)
/// };
/// let (trainer, server) = (Engine::new(Settings::new())?, Engine::new(Settings::new())?);
/// let mut broadcast = trainer.broadcast(&model(&trainer, 7)?)?;
///
/// let peer = server.connect(trainer.address())?;
/// let mut subscription = peer.subscribe("weights", &model(&server, 0)?, Relaying::On)?;
/// let serving = std::thread::spawn(move || subscription.receive(None));
///
/// let delivery = broadcast.send(None)?;
/// assert!(delivery.failed.is_empty());
/// assert_eq!(serving.join().unwrap()?, delivery.version);
/// # Ok::<(), ferrywire::Error>(())
/// ```
pub struct Broadcast {
    node: Arc<Node>,
    tensors: Tensors,
    pieces: Pieces,
    doors: HashMap<Peer, Channel>,
    members: Vec<Member>,
    shares: Vec<Arc<Share>>,
    rounds: u64,
}

impl Engine {
    /// Opens the broadcast of `tensors`, to which peers subscribe by their name. Open one at a time.
    pub fn broadcast(&self, tensors: &Tensors) -> Result<Broadcast> {
        self.node.check_open()?;
        let name = tensors.name();
        if tensors.regions().iter().any(|region| !Arc::ptr_eq(&region.node, &self.node)) {
            return Err(Error::invalid(format!("the tensors {name:?} belong to another engine")));
        }
        if !tensors.is_shared() {
            return Err(Error::invalid(
                "tensors that are not shared with peers cannot be broadcast",
            ));
        }
        Ok(Broadcast {
            node: self.node.clone(),
            tensors: tensors.clone(),
            pieces: Pieces::of(tensors.layout())?,
            doors: HashMap::new(),
            members: Vec::new(),
            shares: Vec::new(),
            rounds: 0,
        })
    }
}

impl Broadcast {
    /// Waits until there are at least this many receivers. `None` waits for ever.
    pub fn wait_for(&mut self, receivers: usize, timeout: Option<Duration>) -> Result<()> {
        let started = Instant::now();
        loop {
            let count = self.receivers()?.len();
            if count >= receivers {
                return Ok(());
            }
            if let Some(limit) = timeout.filter(|&limit| started.elapsed() >= limit) {
                let message =
                    format!("{count} of {receivers} receivers subscribed within {limit:?}");
                return Err(Error::new(ErrorKind::Timeout, message));
            }
            std::thread::sleep(TICK);
        }
    }

    /// The peers that are subscribed now.
    pub fn receivers(&mut self) -> Result<Vec<Peer>> {
        self.update_members()?;
        let peers = self.members.iter().map(|member| &member.channel.peer);
        Ok(peers.filter(|peer| !peer.is_closed()).cloned().collect())
    }

    /// Sends the tensors' present version to every receiver, and waits until each has it or has
    /// failed. Work that a GPU has queued on them must have ended.
    ///
    /// A receiver fails if its program does not call `receive` within `timeout`, which is the
    /// engine's if `None`. It is then not waited for again until it has called.
    ///
    /// # Errors
    /// Only for the source's own faults: the tensors are closed, have no version, or are updated
    /// meanwhile. Failed receivers are in the [`Delivery`].
    pub fn send(&mut self, timeout: Option<Duration>) -> Result<Delivery> {
        self.send_watching(timeout, |_| Ok(()))
    }

    /// As [`send`](Self::send). `watch` is called ten times a second, and at the end. Its error ends
    /// the call, and fails the receivers that are not done.
    pub fn send_watching(
        &mut self,
        timeout: Option<Duration>,
        mut watch: impl FnMut(Progress) -> Result<()>,
    ) -> Result<Delivery> {
        self.update_members()?;
        let hold = self.tensors.hold()?;
        self.rounds += 1;
        let own_timeout = self.node.config.timeout;
        let timeout = timeout.unwrap_or(own_timeout);
        let round = Round {
            number: self.rounds,
            hold,
            layout: self.tensors.layout(),
            pieces: &self.pieces,
            shares: &mut self.shares,
            answer_within: timeout,
            longest_silence: timeout.max(own_timeout),
        };
        round.run(&mut self.members, &mut watch)
    }

    /// Takes in what has been said since the last round. A member whose connection has ended stays
    /// for the next round, which reports it.
    fn update_members(&mut self) -> Result<()> {
        self.node.check_open()?;
        self.doors.retain(|peer, _| !peer.is_closed());
        for peer in open_peers(&self.node) {
            let door = match self.doors.entry(peer.clone()) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => new.insert(Channel::new(peer, door(self.tensors.name()))?),
            };
            while let Ok(Some((_, Message::Join { tag, bytes, relay }))) = door.next() {
                let own = self.members.iter().filter(|member| member.channel.peer == door.peer);
                if own.count() < MOST_ON_A_CONNECTION {
                    self.members.push(Member::new(door.peer.clone(), tag, bytes, relay)?);
                } else {
                    Channel::new(door.peer.clone(), tag)?.send(BETWEEN_ROUNDS, Message::Bye).ok();
                }
            }
            door.rest();
        }
        for member in &mut self.members {
            while let Ok(Some((_, message))) = member.channel.next() {
                member.is_absent = false;
                member.is_gone |= message == Message::Bye;
            }
            member.channel.rest();
        }
        self.members.retain(|member| !member.is_gone);
        Ok(())
    }
}

impl Drop for Broadcast {
    fn drop(&mut self) {
        if self.update_members().is_ok() {
            see_off(self.members.iter().map(|it| it.channel.send(BETWEEN_ROUNDS, Message::Bye)));
        }
    }
}

impl fmt::Debug for Broadcast {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Broadcast").field("name", &self.tensors.name()).finish_non_exhaustive()
    }
}
