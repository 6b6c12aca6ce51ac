//! A peer's caches, and looking them up.

use std::collections::BTreeMap;
use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use super::layout::{Array, Format, Layout};
use super::names::{self, ArrayName};
use crate::api::{Peer, RemoteRegion};
use crate::error::{Error, ErrorKind, Result};
use crate::runtime::wait::block_on;

/// A peer's paged KV cache, from [`Peer::pages`]. It is good for that peer alone.
#[derive(Clone)]
pub struct RemotePages(Arc<Cache>);

struct Cache {
    name: String,
    layout: Layout,
    arrays: Vec<RemoteRegion>,
}

impl RemotePages {
    /// The name that its owner gave it.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// How many block ids it has.
    pub fn count(&self) -> u64 {
        self.0.layout.pages()
    }

    /// The bytes that one block id stands for, over all layers.
    pub fn block_bytes(&self) -> u64 {
        self.0.layout.bytes_per_id()
    }

    /// The region of each array, in the order of registration.
    pub fn arrays(&self) -> &[RemoteRegion] {
        &self.0.arrays
    }

    pub(super) fn layout(&self) -> &Layout {
        &self.0.layout
    }
}

impl fmt::Debug for RemotePages {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RemotePages")
            .field("name", &self.name())
            .field("count", &self.count())
            .finish()
    }
}

impl Peer {
    /// Asks the peer for a paged cache. See [`Pages`](crate::Pages) for an example.
    ///
    /// # Errors
    /// As for [`region`](Self::region).
    pub fn pages(&self, name: &str) -> Result<RemotePages> {
        self.start_pages_lookup(name).wait(None)
    }

    /// As [`pages`](Self::pages), without blocking.
    pub fn start_pages_lookup(&self, name: &str) -> PagesLookup {
        let steps = Box::pin(find(self.clone(), name.into()));
        let mut lookup = PagesLookup(State::Running(steps));
        lookup.try_wait();
        lookup
    }
}

/// A look-up of a paged cache. Poll it, wait for it, or `.await` it on any executor.
///
/// It takes a few round trips, each of which starts when it is polled. Dropping it gives it up.
#[must_use]
pub struct PagesLookup(State);

enum State {
    Running(Pin<Box<dyn Future<Output = Result<RemotePages>> + Send>>),
    Ended(Result<RemotePages>),
}

impl PagesLookup {
    /// The outcome, if it has ended.
    pub fn try_wait(&mut self) -> Option<Result<RemotePages>> {
        self.advance(Waker::noop())
    }

    /// Waits for the outcome. [`ErrorKind::Timeout`] means that it is still running.
    pub fn wait(&mut self, timeout: Option<Duration>) -> Result<RemotePages> {
        let poll = |waker: &Waker| self.advance(waker).map_or(Poll::Pending, Poll::Ready);
        let Some(outcome) = block_on(timeout, poll) else {
            return Err(Error::new(ErrorKind::Timeout, "the look-up is still running"));
        };
        // As `Lookup::wait` does, so that the first transfer is as fast as the later ones.
        outcome.inspect(|pages| pages.arrays().iter().for_each(|array| array.core.prefault()))
    }

    fn advance(&mut self, waker: &Waker) -> Option<Result<RemotePages>> {
        if let State::Running(steps) = &mut self.0
            && let Poll::Ready(outcome) = steps.as_mut().poll(&mut Context::from_waker(waker))
        {
            self.0 = State::Ended(outcome);
        }
        match &self.0 {
            State::Running(_) => None,
            State::Ended(outcome) => Some(outcome.clone()),
        }
    }
}

impl Future for PagesLookup {
    type Output = Result<RemotePages>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.advance(context.waker()).map_or(Poll::Pending, Poll::Ready)
    }
}

impl fmt::Debug for PagesLookup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PagesLookup").finish_non_exhaustive()
    }
}

async fn find(peer: Peer, name: String) -> Result<RemotePages> {
    let listed = Listed::ask(&peer, &name).await?;
    // Asking for the formats too, and last, shows that they are those of these arrays, and not of
    // a cache that had the name before.
    if let Some(mut arrays) = find_regions(&peer, &listed.names).await?
        && let Some(layout) = listed.layout(&arrays)
    {
        arrays.truncate(layout.0.len());
        return Ok(RemotePages(Arc::new(Cache { name, layout, arrays })));
    }
    let mut message = format!("{} has no paged cache called {name:?}", peer.address());
    let same_name = find_regions(&peer, &[name]).await?.unwrap_or_default();
    if same_name.iter().any(|region| !region.is_empty() || region.is_writable()) {
        message += ", but a plain region: ask for that with peer.region()";
    }
    Err(Error::new(ErrorKind::NotFound, message).about(peer.address()))
}

/// Looks the names up in one round trip. `None` if the peer lacks any of them.
async fn find_regions(peer: &Peer, names: &[String]) -> Result<Option<Vec<RemoteRegion>>> {
    let lookups: Result<Vec<_>> = names.iter().map(|name| peer.start_lookup(name)).collect();
    let mut regions = Vec::new();
    for lookup in lookups? {
        match lookup.await {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            found => regions.push(found?),
        }
    }
    Ok(Some(regions))
}

/// The peer's region names that start with `prefix`, in order.
async fn list(peer: &Peer, prefix: &str) -> Result<Vec<String>> {
    let mut names: Vec<String> = Vec::new();
    loop {
        let after = names.last().map_or(prefix, String::as_str);
        let page = peer.start_listing(after)?.await?;
        let has_more = page.last().is_some_and(|last| last.starts_with(prefix) && **last > *after);
        names.extend(page.into_iter().filter(|name| name.starts_with(prefix)));
        if !has_more {
            return Ok(names);
        }
    }
}

/// What the names of a peer's regions say of one cache.
struct Listed {
    arrays: Vec<ArrayName>,
    /// By the index of the first array that has each.
    formats: BTreeMap<u64, Format>,
    /// The names of the arrays, in order, and then those of the formats.
    names: Vec<String>,
}

impl Listed {
    async fn ask(peer: &Peer, cache: &str) -> Result<Self> {
        let prefix = names::array_prefix(cache);
        let mut found = list(peer, &prefix).await?;
        let mut arrays: Vec<_> =
            found.iter().filter_map(|name| ArrayName::parse(&name[prefix.len()..])).collect();
        arrays.sort();
        let mut names: Vec<_> = arrays.iter().map(|array| array.within(cache)).collect();

        let format_prefix = names::format_prefix(cache);
        if format_prefix != prefix {
            found = list(peer, &format_prefix).await?;
        }
        let mut formats = BTreeMap::new();
        for name in found {
            if let Some((index, format)) = names::parse_format(&name[format_prefix.len()..]) {
                formats.insert(index, format);
                names.push(name);
            }
        }
        Ok(Self { arrays, formats, names })
    }

    /// `None` if arrays are missing, as they are while a cache is being registered or closed.
    fn layout(&self, regions: &[RemoteRegion]) -> Option<Layout> {
        let count = self.arrays.len() as u64;
        let mut arrays = Vec::new();
        for ((name, region), index) in self.arrays.iter().zip(regions).zip(0..) {
            if name.index != index || name.arrays != count {
                return None;
            }
            let format = self.formats.range(..=index).next_back().map(|(_, format)| format.clone());
            arrays.push(Array::new(name.planes, name.pages, region.len(), format)?);
        }
        (count > 0).then_some(Layout(arrays))
    }
}
