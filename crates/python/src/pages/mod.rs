//! Paged KV caches, moved by block id.

mod layout;
mod local;
pub mod names;
mod remote;

use ferrywire::Block;
pub use local::Pages;
use pyo3::prelude::*;
pub use remote::{RemotePages, may_name_cache};

use self::layout::Layout;
use crate::errors::{OrRaise, invalid, room_for};
use crate::integers::Column;
use crate::plan::{Builder, Direction};
use crate::region::Region;

fn ids_in(layout: &Layout, ids: &Bound<'_, PyAny>, what: &str) -> PyResult<Vec<u64>> {
    let ids = Column::new(ids, what)?.into_vec();
    let pages = layout.pages();
    match ids.iter().position(|&id| id >= pages) {
        None => Ok(ids),
        Some(at) => {
            Err(invalid(format!("{what}[{at}] is {}, but the cache has {pages} pages", ids[at])))
        }
    }
}

/// Blocks land in any order, so a page that two of them go to would hold a mixture.
fn check_distinct(ids: &[u64], what: &str) -> PyResult<()> {
    if ids.is_sorted_by(|one, next| one < next) {
        return Ok(());
    }
    let mut sorted = room_for(ids.len(), what)?;
    sorted.extend_from_slice(ids);
    sorted.sort_unstable();
    match sorted.windows(2).find(|pair| pair[0] == pair[1]) {
        None => Ok(()),
        Some(pair) => Err(invalid(format!(
            "{what} has {} more than once, and the pages for it would land in any order; give \
             each destination once",
            pair[0]
        ))),
    }
}

pub fn plan(
    direction: Direction,
    (local, local_ids): (&Pages, &Bound<'_, PyAny>),
    (remote, remote_ids): (&RemotePages, &Bound<'_, PyAny>),
) -> PyResult<Builder> {
    let py = local_ids.py();
    local.layout.check_against(&remote.layout).map_err(invalid)?;
    let local_ids = ids_in(&local.layout, local_ids, "local_ids")?;
    let remote_ids = ids_in(&remote.layout, remote_ids, "remote_ids")?;
    if local_ids.len() != remote_ids.len() {
        let (here, there) = (local_ids.len(), remote_ids.len());
        return Err(invalid(format!("local_ids has {here} items, but remote_ids has {there}")));
    }
    let regions: Vec<_> = local.arrays.iter().map(Region::inner).collect::<PyResult<_>>()?;
    let planes = local.layout.planes().zip(remote.layout.planes());
    py.detach(|| {
        match direction {
            Direction::Write => check_distinct(&remote_ids, "remote_ids")?,
            Direction::Read => check_distinct(&local_ids, "local_ids")?,
        }
        let mut builder = Builder::default();
        for (here, there) in planes {
            let (local, remote) = (&regions[here.array], &remote.arrays[there.array]);
            let len = here.page_bytes;
            for (from, to) in local_ids.iter().zip(&remote_ids) {
                let block = Block::new(here.start + from * len, there.start + to * len, len);
                builder.push((here.array, local), (there.array, remote), block).or_raise()?;
            }
        }
        Ok(builder)
    })
}
