//! The reads that bring each piece from one feeder.

use std::collections::HashMap;

use ferrywire_transport::Direction;

use super::pieces::Window;
use super::share::Share;
use crate::api::tensors::{Entry, Layout, Moves};
use crate::api::{LeaseId, Peer, RemoteTensors, Tensors, Transfer};
use crate::error::{Error, Result};
use crate::memory::Batch;
use crate::session::{Part, Whole};

/// Each is made when its piece is first read, and kept.
pub(super) struct Plans {
    remote: RemoteTensors,
    places: HashMap<String, usize>,
    by_piece: HashMap<usize, Moves>,
}

impl Plans {
    pub fn new(remote: RemoteTensors) -> Self {
        let places = remote.names().map(str::to_owned).zip(0..).collect();
        Self { remote, places, by_piece: HashMap::new() }
    }

    pub fn layout(&self) -> &Layout {
        self.remote.layout()
    }

    /// It takes no turn on either set: the local one is being updated, and the lease guards the other.
    pub fn read(
        &mut self,
        feeder: &Peer,
        local: &Tensors,
        share: &Share,
        (piece, windows): (usize, &[Window]),
        lease: LeaseId,
    ) -> Result<Transfer> {
        if !self.by_piece.contains_key(&piece) {
            self.by_piece.insert(piece, self.plan(local.layout(), share, windows)?);
        }
        let mut parts = Vec::new();
        for part in &self.by_piece[&piece].parts {
            parts.push(Part {
                direction: Direction::Read,
                local: Some(feeder.check_local(&local.regions()[part.local])?.core.clone()),
                bytes: Vec::new(),
                remote: self.remote.regions()[part.remote].core.clone(),
                blocks: Batch::Runs(part.runs.clone()),
                total: part.runs.bytes(),
            });
        }
        if parts.is_empty() {
            return Ok(Transfer::done(0));
        }
        let events = feeder.record(parts.iter().filter_map(|part| part.local.as_deref()))?;
        let holds = u8::from(!events.is_empty());
        let whole = Whole { direction: Direction::Read, parts, copied: 0, follow_up: None, holds };
        let connection = &feeder.connection;
        let ((id, completion), _) = connection.submit(|session| {
            session.leased_transfer(connection.node.clock.now(), *lease.as_bytes(), whole)
        })?;
        connection.release_after(id, events);
        Ok(Transfer::submitted(connection.clone(), id, completion))
    }

    fn plan(&self, local: &Layout, share: &Share, windows: &[Window]) -> Result<Moves> {
        let (mut here, mut there) = (Layout::default(), Layout::default());
        for window in windows {
            let destination = share.destination(window.tensor).map(|place| &local.tensors[place]);
            if let Some(entry) = destination.and_then(|entry| clip(entry, window)) {
                let place = self.places.get(&entry.name);
                there.tensors.extend(place.map(|&place| self.layout().tensors[place].clone()));
                here.tensors.push(entry);
            }
        }
        let moves = Moves::between(&here, &there, Direction::Read)?;
        if !moves.is_whole {
            return Err(Error::invalid("the relay does not hold all that this receiver needs"));
        }
        Ok(moves)
    }
}

/// The part of a tensor that lies in the window.
fn clip(entry: &Entry, window: &Window) -> Option<Entry> {
    let mut entry = entry.clone();
    for (axis, range) in entry.axes.iter_mut().zip(&window.ranges) {
        let (start, end) = (axis.start.max(range.start), (axis.start + axis.len).min(range.end));
        axis.len = end.checked_sub(start).filter(|&len| len > 0)?;
        entry.offset = entry.offset.wrapping_add_signed((start - axis.start) as i64 * axis.stride);
        axis.start = start;
    }
    Some(entry)
}
