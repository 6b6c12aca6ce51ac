//! A set of contexts: independent orders of operations over a group's connections.

use std::collections::HashMap;
use std::ffi::c_void;
use std::sync::{Arc, Mutex};

use ferrywire::{Block, Peer, RemoteRegion, Then, Transfer};

use super::lane::{Addition, Lane};
use super::{Group, Window, from_rank};
use crate::failure::{Failure, Result};
use crate::lock;
use crate::pool::Pool;

/// The bytes that a put or a get moves.
pub struct Extent<'a> {
    pub local: &'a Window,
    pub remote: &'a Window,
    pub block: Block,
}

pub struct Signal<'a> {
    pub window: &'a Window,
    pub offset: u64,
    pub value: u64,
    /// It follows every earlier put and signal to its rank, not only its own put.
    pub is_strong: bool,
}

/// A context's index, and a rank.
type LaneId = (usize, usize);

/// What requests need of their context.
struct Lanes {
    peers: Vec<Peer>,
    by_id: Mutex<HashMap<LaneId, Lane>>,
}

#[derive(Default)]
enum Awaited {
    #[default]
    Nothing,
    Turn(Arc<Lanes>, LaneId, u64),
    Transfer(usize, Transfer),
    Failed(Failure),
}

#[derive(Default)]
pub struct Request(Awaited);

impl Request {
    pub fn poll(&mut self) -> Result<bool> {
        let polled = match &mut self.0 {
            Awaited::Nothing => Ok(true),
            Awaited::Failed(failure) => return Err(failure.report()),
            Awaited::Transfer(rank, transfer) => {
                transfer.try_wait().transpose().map(|it| it.is_some()).map_err(from_rank(*rank))
            }
            Awaited::Turn(lanes, lane_id, ticket) => lanes.has_finished(*lane_id, *ticket),
        };
        match polled {
            Ok(false) => Ok(false),
            Ok(true) => {
                self.0 = Awaited::Nothing;
                Ok(true)
            }
            Err(failure) => {
                self.0 = Awaited::Failed(failure);
                self.poll()
            }
        }
    }
}

impl Lanes {
    fn has_finished(&self, lane_id: LaneId, ticket: u64) -> Result<bool> {
        let mut by_id = lock(&self.by_id);
        let lane = by_id.entry(lane_id).or_default();
        let peer = &self.peers[lane_id.1];
        if lane.has_finished(ticket) {
            return Ok(true);
        }
        peer.progress();
        let advanced = lane.advance(peer);
        if lane.has_finished(ticket) {
            return Ok(true);
        }
        advanced.map(|()| false).map_err(from_rank(lane_id.1))
    }
}

pub struct Context {
    count: usize,
    lanes: Arc<Lanes>,
    /// Unbounded, as these tables have no back-pressure.
    requests: Mutex<Pool<Request>>,
}

impl Context {
    pub fn new(group: &Group, count: usize) -> Self {
        let lanes = Lanes { peers: group.peers().cloned().collect(), by_id: Mutex::default() };
        Self { count, lanes: Arc::new(lanes), requests: Mutex::new(Pool::new(usize::MAX)) }
    }

    /// Starts a put, a signal, or a put and then a signal.
    pub fn put(
        &self,
        lane_id: LaneId,
        extent: Option<Extent<'_>>,
        signal: Option<Signal<'_>>,
    ) -> Result<*mut c_void> {
        let peer = self.peer(lane_id)?;
        let rank = lane_id.1;
        let is_strong = signal.as_ref().is_some_and(|signal| signal.is_strong);
        let addition = signal.map(|signal| signal.addition(rank)).transpose()?;
        let write = |extent: &Extent<'_>, then| {
            let local = &extent.local.local.region;
            let remote = extent.remote.on(rank)?;
            peer.write_then(local, remote, &[extent.block], then).map_err(from_rank(rank))
        };

        let mut by_id = lock(&self.lanes.by_id);
        let lane = by_id.entry(lane_id).or_default();
        lane.advance(peer).map_err(from_rank(rank))?;
        let must_wait = is_strong && !lane.is_idle();
        let (held, ready) = if must_wait { (addition, None) } else { (None, addition) };
        let transfer = match (&extent, &ready) {
            (Some(extent), None) => Some(write(extent, Then::nothing())?),
            (Some(extent), Some(it)) => {
                Some(write(extent, Then::signal(&it.region, it.offset, it.atomic()))?)
            }
            (None, Some(it)) => {
                Some(peer.atomic(&it.region, it.offset, it.atomic()).map_err(from_rank(rank))?)
            }
            (None, None) => None,
        };
        let ticket = lane.push(transfer, held);
        drop(by_id);
        Ok(self.request(Awaited::Turn(Arc::clone(&self.lanes), lane_id, ticket)))
    }

    pub fn get(&self, lane_id: LaneId, extent: Option<Extent<'_>>) -> Result<*mut c_void> {
        let peer = self.peer(lane_id)?;
        let rank = lane_id.1;
        let Some(Extent { local, remote, block }) = extent else {
            return Ok(self.request(Awaited::Nothing));
        };
        let read = peer.read(&local.local.region, remote.on(rank)?, &[block]);
        Ok(self.request(Awaited::Transfer(rank, read.map_err(from_rank(rank))?)))
    }

    /// Ends once every get so far from the rank is visible here.
    pub fn flush(&self, lane_id: LaneId) -> Result<*mut c_void> {
        let flush = self.peer(lane_id)?.flush().map_err(from_rank(lane_id.1))?;
        Ok(self.request(Awaited::Transfer(lane_id.1, flush)))
    }

    /// Sends the signals whose turn has come. A failure is left for `test` to report.
    pub fn progress(&self) {
        let mut by_id = lock(&self.lanes.by_id);
        for (&(_, rank), lane) in by_id.iter_mut().filter(|(_, lane)| !lane.is_idle()) {
            self.lanes.peers[rank].progress();
            let _ = lane.advance(&self.lanes.peers[rank]);
        }
    }

    /// Whether a put or a signal has failed.
    pub fn has_error(&self) -> bool {
        let mut by_id = lock(&self.lanes.by_id);
        by_id.iter_mut().any(|(&(_, rank), lane)| lane.advance(&self.lanes.peers[rank]).is_err())
    }

    fn peer(&self, (context, rank): LaneId) -> Result<&Peer> {
        let count = self.count;
        let peers = &self.lanes.peers;
        if context >= count {
            return Err(Failure::argument(format_args!("there are only {count} contexts")));
        }
        peers.get(rank).ok_or_else(|| no_rank(rank, peers.len()))
    }

    fn request(&self, awaited: Awaited) -> *mut c_void {
        let mut requests = lock(&self.requests);
        let slot = requests.vacant().expect("the pool has no limit");
        slot.occupy().0 = awaited;
        slot.as_ptr()
    }
}

impl Window {
    fn on(&self, rank: usize) -> Result<&RemoteRegion> {
        self.remotes.get(rank).ok_or_else(|| no_rank(rank, self.remotes.len()))
    }
}

impl Signal<'_> {
    /// Checked now, as the engine may only see it after its put has moved.
    fn addition(&self, rank: usize) -> Result<Addition> {
        let Self { window, offset, value, .. } = *self;
        let region = window.on(rank)?.clone();
        if offset % 8 != 0 || offset.saturating_add(8) > region.len() {
            return Err(Failure::argument(format_args!(
                "a signal at offset {offset} is not an aligned word of rank {rank}'s {} bytes",
                region.len()
            )));
        }
        Ok(Addition { region, window: window.local.number, offset, value })
    }
}

fn no_rank(rank: usize, ranks: usize) -> Failure {
    Failure::argument(format_args!("there is no rank {rank} in a group of {ranks}"))
}
