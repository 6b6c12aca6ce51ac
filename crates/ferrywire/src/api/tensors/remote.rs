//! A peer's sets of tensors, and looking them up.

use std::fmt;
use std::sync::{Arc, Mutex, Weak};
use std::task::Context;

use ferrywire_sys::sync::lock;
use ferrywire_transport::{Block, Direction};

use super::layout::{Layout, check_description_size, description_name};
use super::moves::Moves;
use crate::api::{Peer, Region, RemoteRegion};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::RegionCore;
use crate::runtime::wait::block_on;

/// How many regions are asked for at a time.
const LOOKUPS_AT_ONCE: usize = 1024;

/// A peer's set of tensors, from [`Peer::tensors`]. It is good for that peer alone.
///
/// It keeps the plan of its transfers with each local set, so keep it from one version to the next.
#[derive(Clone)]
pub struct RemoteTensors(Arc<Set>);

struct Set {
    name: String,
    layout: Layout,
    description: RemoteRegion,
    regions: Vec<RemoteRegion>,
    plans: Mutex<Vec<Planned>>,
}

struct Planned {
    local: Weak<Layout>,
    direction: Direction,
    moves: Arc<Moves>,
}

impl RemoteTensors {
    /// The name that its owner gave it.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The names of its tensors, in the order of registration.
    pub fn names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.0.layout.names()
    }

    /// The bytes of all its tensors, with tied ones counted under each name.
    pub fn bytes(&self) -> u64 {
        self.0.layout.bytes()
    }

    /// The regions that hold its tensors. Plain transfers of them know nothing of versions.
    pub fn regions(&self) -> &[RemoteRegion] {
        &self.0.regions
    }

    pub(in crate::api) fn layout(&self) -> &Layout {
        &self.0.layout
    }

    pub(super) fn description(&self) -> &RemoteRegion {
        &self.0.description
    }

    /// Plans on the first call for a local set and a direction.
    pub(super) fn moves(&self, local: &Arc<Layout>, direction: Direction) -> Result<Arc<Moves>> {
        let local_set = Arc::downgrade(local);
        let mut plans = lock(&self.0.plans);
        plans.retain(|plan| plan.local.strong_count() > 0);
        let is_it = |plan: &&Planned| plan.local.ptr_eq(&local_set) && plan.direction == direction;
        if let Some(plan) = plans.iter().find(is_it) {
            return Ok(plan.moves.clone());
        }
        let moves = Arc::new(Moves::between(local, self.layout(), direction)?);
        plans.push(Planned { local: local_set, direction, moves: moves.clone() });
        Ok(moves)
    }
}

impl fmt::Debug for RemoteTensors {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let count = self.names().len();
        f.debug_struct("RemoteTensors").field("name", &self.name()).field("count", &count).finish()
    }
}

impl Peer {
    /// Asks the peer for a set of tensors. See [`Tensors`](crate::Tensors) for an example.
    ///
    /// # Errors
    /// As for [`region`](Self::region), and [`Invalid`](ErrorKind::Invalid) if the peer's
    /// description is malformed.
    pub fn tensors(&self, name: &str) -> Result<RemoteTensors> {
        let mut steps = std::pin::pin!(self.find_tensors(name));
        let found = block_on(None, |waker| steps.as_mut().poll(&mut Context::from_waker(waker)));
        let found = found.expect("a wait with no limit ends only with a value")?;
        // As `Lookup::wait` does, so that the first transfer is as fast as the later ones.
        found.regions().iter().for_each(|region| region.core.prefault());
        Ok(found)
    }

    /// As [`tensors`](Self::tensors), for any executor. Dropping it gives the look-up up.
    pub async fn find_tensors(&self, name: &str) -> Result<RemoteTensors> {
        let peer = self.address();
        self.fetch_tensors(name).await.map_err(|error| {
            let (kind, message) = match error.kind() {
                // The set may be closed at any step.
                ErrorKind::NotFound | ErrorKind::Closed if !self.is_closed() => {
                    (ErrorKind::NotFound, format!("peer {peer} has no tensors called {name:?}"))
                }
                ErrorKind::Invalid => {
                    (error.kind(), format!("peer {peer} describes {name:?} wrongly: {error}"))
                }
                _ => return error,
            };
            Error::new(kind, message).about(peer)
        })
    }

    async fn fetch_tensors(&self, name: &str) -> Result<RemoteTensors> {
        let description = self.start_lookup(&description_name(name))?.await?;
        let layout = Layout::decode(&self.fetch_description(&description).await?)?;
        let mut regions = Vec::new();
        for sizes in layout.regions.chunks(LOOKUPS_AT_ONCE) {
            let places = (regions.len()..).take(sizes.len());
            let lookups = places.map(|place| self.start_lookup(&layout.region_name(name, place)));
            for (lookup, &size) in lookups.collect::<Result<Vec<_>>>()?.into_iter().zip(sizes) {
                let region = lookup.await?;
                if region.len() != size {
                    return Err(Error::invalid(format!("{region:?} should have {size} bytes")));
                }
                regions.push(region);
            }
        }
        let (name, plans) = (name.into(), Mutex::default());
        Ok(RemoteTensors(Arc::new(Set { name, layout, description, regions, plans })))
    }

    async fn fetch_description(&self, description: &RemoteRegion) -> Result<Vec<u8>> {
        let len = description.len();
        check_description_size(len)?;
        let mut bytes = vec![0; len as usize];
        let node = self.connection.node.clone();
        let landing = Region { core: RegionCore::copy_of(node.next_id(), &bytes)?, node };
        self.read(&landing, description, &[Block::new(0, 0, len)])?.await?;
        landing.read_at(0, &mut bytes).map(|()| bytes)
    }
}
