//! The launchers' key-value stores, through which ranks first meet.

mod pmi;
mod pmix;
mod star;

use std::collections::HashMap;

pub use pmi::Pmi;
pub use pmix::Pmix;
pub use star::Star;

use super::{Deadline, Loss};
use ferrywire::Result;

const ARRIVALS: &str = "the other ranks to join (FERRYWIRE_JOIN_TIMEOUT)";

/// Who can read what passes through a store.
#[derive(Clone)]
pub enum Channel {
    /// Only the job's ranks.
    Private,
    /// Anyone on the network, but the ranks have proved to each other that they know this secret.
    Proved(String),
    /// Anyone on the network.
    Open,
}

/// Whose PMI or PMIx server a rank talks to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Server {
    /// `ferrywire run`, which also takes `blame`.
    Own,
    /// It answers an abort by killing the step, and the status is lost.
    Slurm,
    Other,
}

pub trait Store: Send {
    fn name(&self) -> &'static str;

    /// The rank and the size.
    fn place(&self) -> (usize, usize);

    fn channel(&self) -> Channel;

    /// Collective: returns once every rank's value for `key` can be read.
    fn publish(&mut self, key: &str, value: &str, deadline: Deadline) -> Result<()>;

    fn get(&mut self, rank: usize, key: &str, deadline: Deadline) -> Result<String>;

    /// Where to listen so that other hosts can connect.
    fn reachable_address(&self) -> String {
        "0.0.0.0:0".into()
    }

    /// Every rank has read all that it needs.
    fn joined(&mut self) {}

    /// Says who ended the job, to a launcher that only takes note.
    fn blame(&mut self, _loss: &Loss) {}

    /// Whether the launcher must be told a failing status with `abort`. Others take it from the
    /// ranks' exits.
    fn takes_abort(&self) -> bool {
        false
    }

    /// Asks the launcher to end the job, which it may do at once.
    fn abort(&mut self, _status: i32, _reason: &str) {}

    /// Tells the launcher that this rank's exit is expected.
    fn finish(&mut self) {}
}

/// A job of one rank.
pub struct Alone {
    name: &'static str,
    values: HashMap<String, String>,
}

impl Alone {
    pub fn new(name: &'static str) -> Self {
        Self { name, values: HashMap::new() }
    }
}

impl Store for Alone {
    fn name(&self) -> &'static str {
        self.name
    }

    fn place(&self) -> (usize, usize) {
        (0, 1)
    }

    fn channel(&self) -> Channel {
        Channel::Private
    }

    fn publish(&mut self, key: &str, value: &str, _: Deadline) -> Result<()> {
        self.values.insert(key.into(), value.into());
        Ok(())
    }

    fn get(&mut self, rank: usize, key: &str, _: Deadline) -> Result<String> {
        self.values.get(key).cloned().ok_or_else(|| unpublished(rank, key))
    }
}

fn unpublished(rank: usize, key: &str) -> crate::Error {
    crate::invalid(format!("the launcher has no {key} for rank {rank}"))
}
