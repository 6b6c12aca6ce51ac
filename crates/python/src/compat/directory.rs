//! The regions that a peer is known to have. Their names outlast the connection.

use std::collections::HashMap;

use ferrywire::{Error, Peer, RemoteRegion};

use super::names;
use super::table::{Span, Table};

/// Closed regions are swept out no more often than once in this many new ones.
const MIN_SWEEP_INTERVAL: usize = 64;

/// A region as a connection knows it, or `None` if it has not been looked up.
pub type Found = Option<RemoteRegion>;

pub fn is_open(found: &Found) -> bool {
    found.as_ref().is_some_and(|region| !region.is_closed())
}

struct Entry {
    id: usize,
    /// `None` if its name holds no address.
    span: Option<Span>,
    found: Found,
}

#[derive(Default)]
pub struct Directory {
    /// The connection on which the regions were looked up.
    peer: Option<Peer>,
    /// Rises when another process may have taken the peer's address.
    pub incarnation: u64,
    /// The last entry of the peer's journal that was read on this connection.
    pub journal_read_to: String,
    pub table: Table<Found>,
    entries: HashMap<String, Entry>,
    unresolved: Vec<String>,
    last_id: usize,
    /// The id at which closed regions are next swept out.
    next_sweep: usize,
}

impl Directory {
    /// The connection, unless there is none or it has ended.
    #[inline]
    pub fn peer(&self) -> Option<&Peer> {
        self.peer.as_ref().filter(|peer| !peer.is_closed())
    }

    pub fn has_connected(&self) -> bool {
        self.peer.is_some()
    }

    /// `None` if the name is not known.
    pub fn get(&self, name: &str) -> Option<&Found> {
        self.entries.get(name).map(|entry| &entry.found)
    }

    /// Why the last connection ended, if it has.
    pub fn ending(&self) -> Option<Error> {
        self.peer.as_ref()?.error()
    }

    pub fn open_names(&self) -> impl Iterator<Item = &String> {
        self.entries.iter().filter(|(_, entry)| is_open(&entry.found)).map(|(name, _)| name)
    }

    /// Notes a name, to be looked up.
    pub fn learn(&mut self, name: &str) {
        if self.entries.contains_key(name) {
            return;
        }
        self.last_id += 1;
        let id = self.last_id;
        // Until it has been looked up, a region of unknown length may hold any later address.
        let span =
            names::parse(name).map(|(start, len)| Span::new(start, len.unwrap_or(u64::MAX), id));
        if let Some(span) = span {
            self.table.insert(span, None);
        }
        self.entries.insert(name.to_owned(), Entry { id, span, found: None });
        self.unresolved.push(name.to_owned());
        if id >= self.next_sweep {
            self.sweep();
        }
    }

    /// A region also looks closed when only its connection has ended, so the peer is asked again.
    fn sweep(&mut self) {
        let mut open = 0;
        for (name, entry) in &self.entries {
            match &entry.found {
                Some(region) if region.is_closed() => self.unresolved.push(name.clone()),
                _ => open += 1,
            }
        }
        self.next_sweep = self.last_id + open.max(MIN_SWEEP_INTERVAL);
    }

    pub fn has_unresolved(&self) -> bool {
        !self.unresolved.is_empty()
    }

    pub fn take_unresolved(&mut self) -> Vec<String> {
        std::mem::take(&mut self.unresolved)
    }

    pub fn ask_again(&mut self, names: Vec<String>) {
        self.unresolved.extend(names);
    }

    /// Every name, for a new connection to look up.
    pub fn take_all(&mut self) -> Vec<String> {
        self.unresolved.clear();
        self.entries.keys().cloned().collect()
    }

    /// Moves to a new connection, given its answers about every name.
    pub fn connect(&mut self, peer: Peer, answers: Vec<(String, Found)>) {
        if answers.iter().all(|(_, found)| found.is_none()) {
            self.incarnation += 1;
        }
        self.peer = Some(peer);
        self.journal_read_to.clear();
        self.record(answers);
    }

    /// Takes the peer's answers, and forgets the regions that it does not have.
    pub fn record(&mut self, answers: Vec<(String, Found)>) {
        for (name, found) in answers {
            let Some(Entry { id, span, .. }) = self.entries.remove(&name) else { continue };
            if let Some(span) = span {
                self.table.remove(span);
            }
            let Some(region) = &found else { continue };
            let span = span.map(|span| Span::new(span.start, region.len(), id));
            if let Some(span) = span {
                self.table.insert(span, found.clone());
            }
            self.entries.insert(name, Entry { id, span, found });
        }
    }
}
