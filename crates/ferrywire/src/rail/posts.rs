//! Native writes, reads and additions on their way into a rail's link.
//!
//! A large chunk waits here, so that it is posted while the session is free. The link may take it
//! in several posts. The session counts it as one, so only the last of those is reported.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use ferrywire_sys::sync::read;
use ferrywire_transport::{
    Block, Direction, Error, ErrorKind, Link, Local, Position, Post, RemoteKey, Result, Slices,
};

use crate::memory::{RegionCore, RemoteCore};
use crate::wire::control::Description;

/// The most in one waiting chunk, and enough to wait at once. Small transfers queue behind them.
const MOST_BLOCKS: usize = 256;

/// The local side of a chunk.
#[derive(Clone, Copy)]
pub enum Source<'a> {
    Region(&'a Arc<RegionCore>),
    Bytes(&'a [u8]),
}

/// A chunk, some of which the link has yet to take.
struct Waiting {
    direction: Direction,
    local: Arc<RegionCore>,
    provider: usize,
    remote: Arc<RemoteCore>,
    /// Where its rest starts in the list of blocks, and the bytes of that.
    at: Position,
    left: u64,
}

#[derive(Default)]
pub struct Posts {
    keys: Keys,
    waiting: VecDeque<Waiting>,
    blocks: Vec<Block>,
    /// The link has had no room for some of what waits. Nothing joins until all of that has gone.
    is_held_up: bool,
    /// And nothing has happened since that could have made room.
    is_link_full: bool,
    ledger: Ledger,
}

impl Posts {
    #[inline]
    pub fn is_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// Whether [`Self::flush`] is likely to post something.
    #[inline]
    pub fn is_due(&self) -> bool {
        self.is_waiting() && !self.is_link_full
    }

    #[inline]
    pub fn has_room(&self) -> bool {
        !self.is_held_up && self.blocks.len() < MOST_BLOCKS
    }

    /// Whether the link has a post that it has yet to report.
    #[inline]
    pub fn is_link_busy(&self) -> bool {
        self.ledger.started > self.ledger.ended
    }

    /// Takes some of `slices` as a chunk that [`Self::flush`] posts.
    ///
    /// # Safety
    /// The slices are in range, and the region stays registered until the chunk has been reported
    /// or the link is dropped.
    pub unsafe fn push(
        &mut self,
        direction: Direction,
        (local, provider): (&Arc<RegionCore>, usize),
        remote: &Arc<RemoteCore>,
        slices: &mut Slices<'_>,
    ) {
        let (at, budget) = (Position { block: self.blocks.len(), offset: 0 }, slices.budget());
        self.blocks.extend(slices.take(MOST_BLOCKS));
        let (local, remote, left) = (local.clone(), remote.clone(), budget - slices.budget());
        self.waiting.push_back(Waiting { direction, local, provider, remote, at, left });
    }

    /// Gives the link all that it will take of what waits, and returns the count of bytes.
    pub fn flush(&mut self, link: &mut dyn Link) -> Result<u64> {
        let mut posted = 0;
        while let Some(chunk) = self.waiting.front_mut().filter(|_| !self.is_link_full) {
            let mut slices = Slices::new(&self.blocks, chunk.at, chunk.left);
            let key = self.keys.of(&chunk.remote.description, link)?;
            let source = (Source::Region(&chunk.local), chunk.provider);
            // SAFETY: the contract of `push`.
            unsafe { post(link, chunk.direction, source, key, &mut slices)? };
            let taken = chunk.left - slices.budget();
            (chunk.at, chunk.left) = (slices.position(), slices.budget());
            posted += taken;
            if taken == 0 {
                (self.is_held_up, self.is_link_full) = (true, true);
            } else if chunk.left > 0 {
                self.ledger.start_part();
            } else {
                self.ledger.start();
                self.waiting.pop_front();
            }
        }
        if self.waiting.is_empty() {
            self.blocks.clear();
            self.is_held_up = false;
        }
        Ok(posted)
    }

    /// Posts what waits, as nothing may pass it. False if some is left.
    #[inline]
    fn clear_the_way(&mut self, link: &mut dyn Link) -> Result<bool> {
        if self.is_waiting() {
            self.flush(link)?;
        }
        Ok(!self.is_waiting())
    }

    /// Posts, as one chunk, as many of `slices` as the link has room for.
    ///
    /// # Safety
    /// As for [`Self::push`].
    #[inline]
    pub unsafe fn post_now(
        &mut self,
        link: &mut dyn Link,
        direction: Direction,
        source: (Source<'_>, usize),
        remote: &Description,
        slices: &mut Slices<'_>,
    ) -> Result<()> {
        if self.clear_the_way(link)? {
            let (key, budget) = (self.keys.of(remote, link)?, slices.budget());
            // SAFETY: the caller's contract.
            unsafe { post(link, direction, source, key, slices)? };
            self.ledger.start_if(slices.budget() < budget);
        }
        Ok(())
    }

    /// False is back-pressure.
    pub fn fetch_add(
        &mut self,
        link: &mut dyn Link,
        (remote, offset): (&Description, u64),
        value: u64,
    ) -> Result<bool> {
        let is_posted = self.clear_the_way(link)? && {
            let key = self.keys.of(remote, link)?;
            link.fetch_add(key, offset, value)?
        };
        Ok(self.ledger.start_if(is_posted))
    }

    /// False is back-pressure.
    pub fn probe(&mut self, link: &mut dyn Link) -> Result<bool> {
        let is_posted = self.clear_the_way(link)? && link.probe()?;
        Ok(self.ledger.start_if(is_posted))
    }

    /// The link has reported `count` posts. Gives how many that is to the session.
    #[inline]
    pub fn completed(&mut self, count: usize) -> usize {
        self.retry();
        self.ledger.end(count)
    }

    /// Lets the next flush ask a full link again.
    #[inline]
    pub fn retry(&mut self) {
        self.is_link_full = false;
    }

    /// A link's error, with the post at fault counted as the session counts.
    pub fn explain(&self, cause: Error) -> Error {
        let ErrorKind::Refused { post } = cause.kind() else { return cause };
        Error::new(ErrorKind::Refused { post: self.ledger.wholes_among(post) }, cause.to_string())
    }

    pub fn forget_key(&mut self, region: u64) {
        self.keys.0.remove(&region);
    }
}

/// # Safety
/// As for [`Link::post`].
#[inline]
unsafe fn post(
    link: &mut dyn Link,
    direction: Direction,
    (source, provider): (Source<'_>, usize),
    remote: &RemoteKey,
    slices: &mut Slices<'_>,
) -> Result<()> {
    let registrations;
    let local = match source {
        Source::Bytes(bytes) => Local::Inline(bytes),
        Source::Region(region) => {
            registrations = read(&region.registrations);
            let missing = || Error::failed("the local region is not registered");
            let found = registrations.get(provider).and_then(Option::as_deref);
            Local::Registered(found.ok_or_else(missing)?)
        }
    };
    // SAFETY: the caller's contract.
    unsafe { link.post(Post { direction, local, remote }, slices) }
}

/// The peer's keys, by region.
#[derive(Default)]
struct Keys(BTreeMap<u64, RemoteKey>);

impl Keys {
    /// A key is imported on its first use.
    #[inline]
    fn of(&mut self, region: &Description, link: &mut dyn Link) -> Result<&RemoteKey> {
        Ok(match self.0.entry(region.id) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(link.import_key(region.newest_key())?),
        })
    }
}

/// Counts a link's posts, and knows which of them leave some of their chunk to a later one.
#[derive(Default)]
struct Ledger {
    started: u64,
    ended: u64,
    /// Their numbers, rising.
    parts: VecDeque<u64>,
}

impl Ledger {
    #[inline]
    fn start(&mut self) {
        self.started += 1;
    }

    #[inline]
    fn start_if(&mut self, is_posted: bool) -> bool {
        self.started += u64::from(is_posted);
        is_posted
    }

    fn start_part(&mut self) {
        self.parts.push_back(self.started);
        self.start();
    }

    /// How many of the oldest `count` posts are not such parts.
    fn wholes_among(&self, count: usize) -> usize {
        count - self.parts.partition_point(|&part| part - self.ended < count as u64)
    }

    /// Ends the oldest `count` posts, and gives how many of them were not such parts.
    #[inline]
    fn end(&mut self, count: usize) -> usize {
        let mut wholes = count;
        if !self.parts.is_empty() {
            wholes = self.wholes_among(count);
            self.parts.drain(..count - wholes);
        }
        self.ended += count as u64;
        wholes
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_chunk_ends_with_its_last_post_and_takes_the_blame_for_any(
            steps in prop::collection::vec((any::<bool>(), 0..3usize), 0..60),
        ) {
            let mut ledger = Ledger::default();
            // For each running post, whether it is the last of its chunk.
            let mut model = VecDeque::new();
            for (is_last, ending) in steps {
                if is_last { ledger.start() } else { ledger.start_part() }
                model.push_back(is_last);
                for post in 0..model.len() {
                    let chunk = model.iter().take(post).filter(|&&is_last| is_last).count();
                    prop_assert_eq!(ledger.wholes_among(post), chunk);
                }
                let ending = ending.min(model.len());
                let ended = model.drain(..ending).filter(|&is_last| is_last).count();
                prop_assert_eq!(ledger.end(ending), ended);
            }
        }
    }
}
