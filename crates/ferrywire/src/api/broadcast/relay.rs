//! The connections between receivers: to the relay that feeds this one, and from those that it feeds.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use super::channel::{Channel, Message, Relay, poll};
use super::feed::Feed;
use super::plans::Plans;
use crate::api::engine::open_peers;
use crate::api::{ConnectOptions, Connecting, Peer, RemoteTensors};
use crate::error::Result;
use crate::runtime::Node;

/// How long a receiver may keep another waiting, before the source takes over.
pub(super) const PATIENCE: Duration = Duration::from_secs(2);

pub(super) type Finding = Pin<Box<dyn Future<Output = Result<RemoteTensors>> + Send>>;

pub(super) fn find(peer: &Peer, name: &str) -> Finding {
    let (peer, name) = (peer.clone(), name.to_owned());
    Box::pin(async move { peer.find_tensors(&name).await })
}

/// A connection to a relay. It is kept for the next round, and ends when it is dropped.
pub(super) struct Upstream {
    pub relay: Relay,
    stream: Option<usize>,
    stage: Stage,
}

enum Stage {
    Dialling(Connecting),
    Finding(Peer, Finding),
    Open(Channel, Plans),
}

impl Upstream {
    /// Reads will follow the same GPU stream as those from `source`.
    pub fn dial(source: &Peer, relay: Relay) -> Result<Self> {
        let options = ConnectOptions::new().label(&relay.tag.to_le_bytes()).timeout(PATIENCE);
        let dialling = Connecting::start(&source.connection.node, &relay.address, options)?;
        Ok(Self { relay, stream: source.stream, stage: Stage::Dialling(dialling) })
    }

    /// `None` until it is open.
    pub fn poll(&mut self) -> Result<Option<(&mut Channel, &mut Plans)>> {
        if let Stage::Dialling(dialling) = &mut self.stage
            && let Some(peer) = poll(dialling)
        {
            let peer = Peer { stream: self.stream, ..peer? };
            let finding = find(&peer, &self.relay.tensors);
            self.stage = Stage::Finding(peer, finding);
        }
        if let Stage::Finding(peer, finding) = &mut self.stage
            && let Some(remote) = poll(finding)
        {
            let channel = Channel::new(peer.clone(), self.relay.tag)?;
            self.stage = Stage::Open(channel, Plans::new(remote?));
        }
        match &mut self.stage {
            Stage::Open(channel, plans) => Ok(Some((channel, plans))),
            _ => Ok(None),
        }
    }

    pub fn is_open(&self) -> bool {
        matches!(&self.stage, Stage::Open(channel, _) if !channel.peer.is_closed())
    }

    pub fn rest(&self) {
        if let Stage::Open(channel, _) = &self.stage {
            channel.rest();
        }
    }
}

impl Drop for Upstream {
    fn drop(&mut self) {
        if let Stage::Finding(peer, _) | Stage::Open(Channel { peer, .. }, _) = &self.stage {
            peer.disconnect();
        }
    }
}

/// The receivers that have dialled this one, which know its tag from the source.
pub(super) struct Downstream {
    tag: u64,
    readers: HashMap<Peer, Reader>,
}

struct Reader {
    channel: Channel,
    feed: Option<Feed>,
}

impl Downstream {
    pub fn new(tag: u64) -> Self {
        Self { tag, readers: HashMap::new() }
    }

    /// Offers the first `landed` pieces to all who ask. One that fails is dropped.
    pub fn serve(
        &mut self,
        node: &Arc<Node>,
        round: u64,
        landed: usize,
        beats: bool,
    ) -> Result<()> {
        for peer in open_peers(node) {
            if peer.is_inbound()
                && peer.label() == self.tag.to_le_bytes()
                && let Entry::Vacant(place) = self.readers.entry(peer.clone())
            {
                place.insert(Reader { channel: Channel::new(peer, self.tag)?, feed: None });
            }
        }
        self.readers.retain(|peer, reader| {
            reader.serve(round, landed, beats).inspect_err(|_| peer.disconnect()).is_ok()
        });
        Ok(())
    }

    /// Takes the memory back from every reader.
    pub fn stop(&mut self) {
        for reader in self.readers.values_mut() {
            reader.feed = None;
            reader.channel.rest();
        }
    }
}

impl Drop for Downstream {
    fn drop(&mut self) {
        self.readers.keys().for_each(Peer::disconnect);
    }
}

impl Reader {
    fn serve(&mut self, round: u64, landed: usize, beats: bool) -> Result<()> {
        while let Some((of_round, message)) = self.channel.next()? {
            match message {
                Message::Want { from } if of_round == round => Feed::want(&mut self.feed, from),
                Message::Want { .. } => {}
                _ => return Err(self.channel.violation()),
            }
        }
        let Some(feed) = &mut self.feed else { return Ok(()) };
        if beats {
            self.channel.send(round, Message::Have { leases: Vec::new() })?;
        }
        feed.grant(&self.channel, round, landed)
    }
}
