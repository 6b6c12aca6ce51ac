//! Reading pieces from one feeder.

use std::collections::VecDeque;

use super::channel::{Channel, Message, poll};
use super::feed::MOST_LEASES;
use crate::api::{LeaseId, Transfer};
use crate::error::Result;
use crate::wire::control::LeaseName;

/// Enough to keep a link busy. More would only delay each piece on its way to the next receiver.
const MOST_READS: usize = 4;
const CONFIRM_EVERY: usize = MOST_LEASES / 2;

/// The pieces that have landed, which are always the first ones.
#[derive(Clone, Copy, Default)]
pub(super) struct Landed {
    pub pieces: usize,
    pub bytes: u64,
}

/// Once it is dropped, nothing more lands.
pub(super) struct Intake {
    round: u64,
    confirmed: usize,
    /// For the pieces after those being read.
    leases: VecDeque<LeaseName>,
    reads: VecDeque<Transfer>,
}

impl Intake {
    pub fn start(feeder: &Channel, round: u64, from: usize) -> Result<Self> {
        feeder.send(round, Message::Want { from: from as u64 })?;
        Ok(Self { round, confirmed: from, leases: VecDeque::new(), reads: VecDeque::new() })
    }

    pub fn granted(&mut self, feeder: &Channel, leases: Vec<LeaseName>) -> Result<()> {
        self.leases.extend(leases);
        if self.leases.len() > MOST_LEASES { Err(feeder.violation()) } else { Ok(()) }
    }

    /// Counts the reads that have ended, and starts more with `read`.
    pub fn advance(
        &mut self,
        feeder: &Channel,
        landed: &mut Landed,
        mut read: impl FnMut(usize, LeaseId) -> Result<Transfer>,
    ) -> Result<()> {
        loop {
            while self.reads.len() < MOST_READS
                && let Some(lease) = self.leases.pop_front()
            {
                self.reads.push_back(read(landed.pieces + self.reads.len(), LeaseId(lease))?);
            }
            let Some(outcome) = self.reads.front().and_then(poll) else { break };
            landed.bytes += outcome?;
            landed.pieces += 1;
            self.reads.pop_front();
        }
        if landed.pieces - self.confirmed >= CONFIRM_EVERY {
            self.confirmed = landed.pieces;
            feeder.send(self.round, Message::Want { from: landed.pieces as u64 })?;
        }
        Ok(())
    }
}

impl Drop for Intake {
    fn drop(&mut self) {
        self.reads.iter().for_each(Transfer::cancel);
        self.reads.iter().for_each(|read| drop(read.wait()));
    }
}
