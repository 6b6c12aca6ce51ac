//! Asking a peer about its regions. A question that gets no answer fails after `timeout`.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use super::{Peer, RemoteRegion, Transfer};
use crate::completion::Answer;
use crate::error::{Error, ErrorKind, Result};
use crate::limits::MAX_NAME;
use crate::runtime::Queue;

impl Peer {
    /// Asks the peer for a region.
    ///
    /// # Errors
    /// [`NotFound`](ErrorKind::NotFound) at once if it has none of that name, and
    /// [`PeerLost`](ErrorKind::PeerLost) if no answer comes within the engine's `timeout`.
    pub fn region(&self, name: &str) -> Result<RemoteRegion> {
        self.start_lookup(name)?.wait(None)
    }

    /// As [`region`](Self::region), but it returns at once.
    pub fn start_lookup(&self, name: &str) -> Result<Lookup> {
        self.check_open()?;
        // No region has a longer name, and the peer need not read one to say so.
        let asked = if name.len() > MAX_NAME { "" } else { name };
        let query = self.submit(|session| session.lookup(asked))?;
        Ok(Lookup { query, peer: self.clone(), name: name.to_owned() })
    }

    /// Asks for the next names, in order, that sort after `after`. An empty page is the last.
    pub fn start_listing(&self, after: &str) -> Result<Listing> {
        self.check_open()?;
        let after = &after[..after.floor_char_boundary(MAX_NAME)];
        Ok(Listing(self.submit(|session| session.list(after))?))
    }

    /// The names that start with `prefix` and are longer, in order.
    pub fn list_regions(&self, prefix: &str) -> Result<Vec<String>> {
        let mut names: Vec<String> = Vec::new();
        loop {
            let after = names.last().map_or(prefix, String::as_str);
            let mut page = self.start_listing(after)?.wait(None)?;
            let goes_on =
                page.last().is_some_and(|last| last.starts_with(prefix) && **last > *after);
            page.retain(|name| name.starts_with(prefix));
            names.append(&mut page);
            if !goes_on {
                return Ok(names);
            }
        }
    }
}

/// A question about a region, on its way. Poll it, wait for it, or `.await` it on any executor.
#[derive(Debug)]
#[must_use]
pub struct Lookup {
    query: Transfer,
    peer: Peer,
    name: String,
}

impl Lookup {
    /// Makes some progress, and gives the answer if it has come.
    pub fn try_wait(&self) -> Option<Result<RemoteRegion>> {
        Some(self.query.try_wait()?.and_then(|_| self.region_at_once()))
    }

    /// `None` waits until the question is answered or fails.
    pub fn wait(&self, timeout: Option<Duration>) -> Result<RemoteRegion> {
        self.query.wait_for(timeout)?;
        self.region().inspect(|region| region.core.prefault())
    }

    /// Filling a large mapping's page tables takes long, so another thread does it.
    fn region_at_once(&self) -> Result<RemoteRegion> {
        let region = self.region()?;
        if region.is_mapped() && !region.core.prefaulted.is_completed() {
            let core = region.core.clone();
            self.peer.connection.node.blocking.start(Queue::Mappings, move || core.prefault());
        }
        Ok(region)
    }

    fn region(&self) -> Result<RemoteRegion> {
        if let Some(Answer::Region(core)) = self.query.answer() {
            return Ok(RemoteRegion { core: core.clone() });
        }
        let peer = self.peer.address();
        let mut message = format!("peer {peer} has no region called {:?}", self.name);
        if self.name.strip_prefix("unnamed-").is_some_and(|rest| rest.parse::<u32>().is_ok()) {
            message += "; a region without a name gets a random one, which its owner must tell";
        }
        Err(Error::new(ErrorKind::NotFound, message).about(peer))
    }
}

impl Future for Lookup {
    type Output = Result<RemoteRegion>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let answered = Pin::new(&mut &self.query).poll(context);
        answered.map(|outcome| outcome.and_then(|_| self.region_at_once()))
    }
}

/// A request for one page of names, on its way. Poll it, wait for it, or `.await` it.
#[derive(Debug)]
#[must_use]
pub struct Listing(Transfer);

impl Listing {
    /// Makes some progress, and gives the names if they have come.
    pub fn try_wait(&self) -> Option<Result<Vec<String>>> {
        Some(self.0.try_wait()?.map(|_| self.names()))
    }

    /// `None` waits until the request is answered or fails.
    pub fn wait(&self, timeout: Option<Duration>) -> Result<Vec<String>> {
        self.0.wait_for(timeout).map(|_| self.names())
    }

    fn names(&self) -> Vec<String> {
        match self.0.answer() {
            Some(Answer::Names(names)) => names.clone(),
            _ => Vec::new(),
        }
    }
}

impl Future for Listing {
    type Output = Result<Vec<String>>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut &self.0).poll(context).map(|outcome| outcome.map(|_| self.names()))
    }
}
