//! Paged KV caches, moved by block id.

mod layout;
mod local;
mod names;
mod part;
mod remote;

use ferrywire_transport::Block;
pub use local::{PageArray, Pages};
pub use part::PagePart;
pub use remote::{PagesLookup, RemotePages};

use super::{Peer, Plan, Then, Transfer};
use crate::error::{Error, Result};
use layout::{Layout, difference};
use part::Runs;

impl Peer {
    /// Copies page `local_ids[i]` of every layer to page `remote_ids[i]` of the peer's cache, as
    /// one transfer that `then` follows. See [`Pages`] for an example.
    ///
    /// # Errors
    /// [`Invalid`](crate::ErrorKind::Invalid), with nothing moved, if the caches differ in dtype or
    /// layout, an id is out of range, or a destination is given twice. A source may repeat.
    pub fn write_pages(
        &self,
        local: &Pages,
        local_ids: &[u64],
        remote: &RemotePages,
        remote_ids: &[u64],
        then: Then<'_>,
    ) -> Result<Transfer> {
        self.write_pages_in_part((local, local_ids), (remote, remote_ids), &PagePart::whole(), then)
    }

    /// As [`write_pages`](Self::write_pages), from the peer's pages into the local ones.
    pub fn read_pages(
        &self,
        local: &Pages,
        local_ids: &[u64],
        remote: &RemotePages,
        remote_ids: &[u64],
        then: Then<'_>,
    ) -> Result<Transfer> {
        self.read_pages_in_part((local, local_ids), (remote, remote_ids), &PagePart::whole(), then)
    }

    /// As [`write_pages`](Self::write_pages), for some layers or heads of each cache's pages.
    pub fn write_pages_in_part(
        &self,
        local: (&Pages, &[u64]),
        remote: (&RemotePages, &[u64]),
        part: &PagePart,
        then: Then<'_>,
    ) -> Result<Transfer> {
        check_distinct(remote.1, "remote_ids")?;
        self.write_plan(&plan(local, remote, part)?, then)
    }

    /// As [`read_pages`](Self::read_pages), for some layers or heads of each cache's pages.
    pub fn read_pages_in_part(
        &self,
        local: (&Pages, &[u64]),
        remote: (&RemotePages, &[u64]),
        part: &PagePart,
        then: Then<'_>,
    ) -> Result<Transfer> {
        check_distinct(local.1, "local_ids")?;
        self.read_plan(&plan(local, remote, part)?, then)
    }
}

fn check_request(
    local: &Layout,
    local_ids: &[u64],
    remote: &Layout,
    remote_ids: &[u64],
) -> Result<()> {
    check_ids(local, local_ids, "local_ids")?;
    check_ids(remote, remote_ids, "remote_ids")?;
    if local_ids.len() != remote_ids.len() {
        let (here, there) = (local_ids.len(), remote_ids.len());
        let message = format!("local_ids has {here} items, but remote_ids has {there}");
        return Err(Error::invalid(message));
    }
    Ok(())
}

fn check_ids(layout: &Layout, ids: &[u64], what: &str) -> Result<()> {
    let pages = layout.pages();
    let Some(at) = ids.iter().position(|&id| id >= pages) else { return Ok(()) };
    Err(Error::invalid(format!("{what}[{at}] is {}, but the cache has {pages} pages", ids[at])))
}

/// Blocks land in any order, so a page that two of them go to would hold a mixture.
fn check_distinct(ids: &[u64], what: &str) -> Result<()> {
    if ids.is_sorted_by(|one, next| one < next) {
        return Ok(());
    }
    let mut sorted = Vec::new();
    if sorted.try_reserve_exact(ids.len()).is_err() {
        let message = format!("{what} has too many items for the memory left: {}", ids.len());
        return Err(Error::invalid(message));
    }
    sorted.extend_from_slice(ids);
    sorted.sort_unstable();
    match sorted.windows(2).find(|pair| pair[0] == pair[1]) {
        None => Ok(()),
        Some(pair) => Err(Error::invalid(format!(
            "{what} has {} more than once, and the pages for it would land in any order; give \
             each destination once",
            pair[0]
        ))),
    }
}

fn plan(
    (local, local_ids): (&Pages, &[u64]),
    (remote, remote_ids): (&RemotePages, &[u64]),
    part: &PagePart,
) -> Result<Plan> {
    let (ours, theirs) = (local.layout(), remote.layout());
    let [our_planes, their_planes] = part.planes(ours, theirs).map_err(Error::invalid)?;
    ours.check_order(theirs).map_err(Error::invalid)?;
    check_request(ours, local_ids, theirs, remote_ids)?;
    let mut plan = Plan::new();
    let mut last: Option<((usize, usize), Runs)> = None;
    for (here, there) in ours.planes(our_planes).zip(theirs.planes(their_planes)) {
        let arrays = (here.array, there.array);
        let runs = match last {
            Some((known, runs)) if known == arrays => runs,
            _ => last.insert((arrays, runs_between(local, theirs, arrays, part)?)).1,
        };
        let (local, remote) = (&local.arrays()[here.array], &remote.arrays()[there.array]);
        for (from, to) in local_ids.iter().zip(remote_ids) {
            let from = here.start + from * here.page_bytes + runs.local.0;
            let to = there.start + to * there.page_bytes + runs.remote.0;
            for run in 0..runs.count {
                let block =
                    Block::new(from + run * runs.local.1, to + run * runs.remote.1, runs.len);
                plan.push(local, remote, block)?;
            }
        }
    }
    Ok(plan)
}

fn runs_between(
    local: &Pages,
    remote: &Layout,
    arrays @ (here, there): (usize, usize),
    part: &PagePart,
) -> Result<Runs> {
    let (ours, theirs) = (local.layout(), &remote.0[there]);
    let (runs, alike) =
        part.runs(&ours.0[here], local.shape(here), theirs).map_err(Error::invalid)?;
    match difference(&alike, theirs) {
        Some(fault) => Err(Error::invalid(ours.refusal(remote, &fault, arrays))),
        None => Ok(runs),
    }
}
