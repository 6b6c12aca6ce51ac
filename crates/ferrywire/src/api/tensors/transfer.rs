//! Reads and writes of whole sets of tensors.

use std::sync::Arc;

use ferrywire_transport::Direction;

use super::local::Tensors;
use super::moves::MovesPart;
use super::remote::RemoteTensors;
use super::turnstile::{Landing, Party};
use crate::api::{Peer, Region, RemoteRegion, Then, Transfer};
use crate::error::Result;
use crate::memory::Batch;
use crate::session::{Part, TurnRequest, Whole, no_turn};

impl Peer {
    /// Copies, for each local name, the part of that tensor which both sides hold, followed by
    /// `then`. The transfer moves one [`version`](Transfer::version) of the peer's set, or fails.
    ///
    /// It waits while that set is being changed, and while the local one is being read. Tensors
    /// that are tied at the destination move once, from the last of their names.
    ///
    /// # Errors
    /// [`Invalid`](crate::ErrorKind::Invalid), which names the tensor, if the peer lacks it, if its
    /// dtype or whole shape differs, or if it would give some bytes two sources. Nothing moves then.
    pub fn read_tensors(
        &self,
        local: &Tensors,
        remote: &RemoteTensors,
        then: Then<'_>,
    ) -> Result<Transfer> {
        self.transfer_tensors(Direction::Read, local, remote, then)
    }

    /// As [`read_tensors`](Self::read_tensors), from the local set into the peer's.
    pub fn write_tensors(
        &self,
        local: &Tensors,
        remote: &RemoteTensors,
        then: Then<'_>,
    ) -> Result<Transfer> {
        self.transfer_tensors(Direction::Write, local, remote, then)
    }

    fn transfer_tensors(
        &self,
        direction: Direction,
        local: &Tensors,
        remote: &RemoteTensors,
        then: Then<'_>,
    ) -> Result<Transfer> {
        local.check_open()?;
        self.check_then(then)?;
        let set = self.check_remote(remote.description())?.description.id;
        self.check_local(local.description())?;
        let moves = remote.moves(local.layout(), direction)?;
        let mut parts = Vec::with_capacity(moves.parts.len() + 1);
        for MovesPart { local: here, remote: there, runs } in &moves.parts {
            let (here, there) = (&local.regions()[*here], &remote.regions()[*there]);
            here.check((0, 0), direction == Direction::Read)?;
            there.core.check_right(direction == Direction::Write)?;
            self.check_local(here)?;
            parts.push(part(direction, here, there, Batch::Runs(runs.clone()), runs.bytes()));
        }
        let events = self.record(parts.iter().filter_map(|part| part.local.as_deref()))?;
        let (follow_up, holds) = (then.to_follow_up()?, u8::from(!events.is_empty()));
        let whole = Whole { direction, parts, copied: 0, follow_up, holds };
        let nothing = Batch::Many(Vec::new());
        let wait = part(Direction::Read, local.description(), remote.description(), nothing, 0);
        let (((id, completion), bypass), _) = self.connection.submit(|session| {
            let held = session.hold_for_turn(whole, wait)?;
            session.time(held.0.0);
            Ok(held)
        })?;
        self.connection.release_after(id, events);

        let is_whole = moves.is_whole;
        let request = TurnRequest {
            lease: then.lease.map(|lease| *lease.as_bytes()),
            set,
            direction,
            is_whole,
            regions: remote.regions().len() as u32,
            places: moves.parts.iter().map(|part| part.remote as u32).collect(),
        };
        let connection = Arc::downgrade(&self.connection);
        let party =
            Party::Own { connection: connection.clone(), id, completion: completion.clone() };
        let answer = move |verdict| {
            let Some(connection) = connection.upgrade() else { return };
            connection.with(|session| match verdict {
                Ok(version) => session.claim_turn(id, &request, bypass, version),
                Err(why) => session.end_turn(id, &no_turn(why, "the local tensors")),
            });
        };
        let landing = Landing { is_whole, version: None, is_invited: true };
        let landing = (direction == Direction::Read).then_some(landing);
        local.turnstile().enter(local.node(), party, landing, Box::new(answer));
        Ok(Transfer::submitted(self.connection.clone(), id, completion))
    }
}

fn part(
    direction: Direction,
    local: &Region,
    remote: &RemoteRegion,
    blocks: Batch,
    total: u64,
) -> Part {
    let (local, remote) = (Some(local.core.clone()), remote.core.clone());
    Part { direction, local, bytes: Vec::new(), remote, blocks, total }
}
