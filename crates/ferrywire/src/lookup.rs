//! Asking a peer about its regions. A question that gets no answer fails after `timeout`.

use std::time::Duration;

use crate::transfer::Answer;
use crate::{Error, ErrorKind, MAX_NAME, Peer, RemoteRegion, Result, Transfer};

#[doc(hidden)]
impl Peer {
    pub fn start_lookup(&self, name: &str) -> Result<Lookup> {
        self.check_open()?;
        // No region has a longer name, and the peer need not read one to say so.
        let asked = if name.len() > MAX_NAME { "" } else { name };
        let query = self.submit(|connection| connection.lookup(asked))?;
        Ok(Lookup { query, peer: self.clone(), name: name.to_owned() })
    }

    /// Asks for the next names, in order, that sort after `after`. An empty page is the last.
    pub fn start_listing(&self, after: &str) -> Result<Listing> {
        self.check_open()?;
        let after = &after[..after.floor_char_boundary(MAX_NAME)];
        Ok(Listing(self.submit(|connection| connection.list(after))?))
    }

    /// The names that start with `prefix` and are longer, in order.
    pub fn region_names(&self, prefix: &str) -> Result<Vec<String>> {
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

/// A question about a region, on its way.
#[doc(hidden)]
pub struct Lookup {
    query: Transfer,
    peer: Peer,
    name: String,
}

impl Lookup {
    pub fn poll(&self) -> Option<Result<RemoteRegion>> {
        Some(self.query.try_wait()?.and_then(|_| self.region()))
    }

    pub fn wait(&self, timeout: Option<Duration>) -> Result<RemoteRegion> {
        self.query.wait_for(timeout)?;
        self.region()
    }

    fn region(&self) -> Result<RemoteRegion> {
        let Some(Answer::Region(region)) = self.query.answer() else {
            let mut message =
                format!("peer {} has no region called {:?}", self.peer.address(), self.name);
            if self.name.strip_prefix("unnamed-").is_some_and(|rest| rest.parse::<u32>().is_ok()) {
                message += "; a region without a name gets a random one, which its owner must tell";
            }
            return Err(Error::new(ErrorKind::NotFound, message));
        };
        // Here, as it takes long for a large region and no lock is held.
        region
            .core
            .prefaulted
            .call_once(|| region.window().into_iter().for_each(|window| window.prefault()));
        Ok(region.clone())
    }
}

/// A request for one page of names, on its way.
#[doc(hidden)]
pub struct Listing(Transfer);

impl Listing {
    pub fn poll(&self) -> Option<Result<Vec<String>>> {
        Some(self.0.try_wait()?.map(|_| self.names()))
    }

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
