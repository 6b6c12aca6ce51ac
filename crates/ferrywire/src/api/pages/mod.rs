//! Paged KV caches, moved by block id.

mod layout;
mod local;
mod names;
mod remote;

use ferrywire_transport::Block;
pub use local::{PageArray, Pages};
pub use remote::{PagesLookup, RemotePages};

use super::{Peer, Plan, Then, Transfer};
use crate::error::{Error, Result};
use layout::Layout;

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
        check_request(local.layout(), local_ids, remote.layout(), remote_ids)?;
        check_distinct(remote_ids, "remote_ids")?;
        self.write_plan(&plan(local, local_ids, remote, remote_ids)?, then)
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
        check_request(local.layout(), local_ids, remote.layout(), remote_ids)?;
        check_distinct(local_ids, "local_ids")?;
        self.read_plan(&plan(local, local_ids, remote, remote_ids)?, then)
    }
}

fn check_request(
    local: &Layout,
    local_ids: &[u64],
    remote: &Layout,
    remote_ids: &[u64],
) -> Result<()> {
    local.check_against(remote).map_err(Error::invalid)?;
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

/// The request has passed [`check_request`].
fn plan(
    local: &Pages,
    local_ids: &[u64],
    remote: &RemotePages,
    remote_ids: &[u64],
) -> Result<Plan> {
    let mut plan = Plan::new();
    for (here, there) in local.layout().planes().zip(remote.layout().planes()) {
        let (local, remote) = (&local.arrays()[here.array], &remote.arrays()[there.array]);
        let len = here.page_bytes;
        for (from, to) in local_ids.iter().zip(remote_ids) {
            let block = Block::new(here.start + from * len, there.start + to * len, len);
            plan.push(local, remote, block)?;
        }
    }
    Ok(plan)
}
