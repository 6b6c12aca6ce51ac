//! A worker's view of a connection that another worker holds, and some of whose rails it polls.

use std::sync::Arc;
use std::time::Instant;

use super::connection::{Connection, Helper};
use super::hot::{Need, SWEEP_EVERY};

pub struct Helping {
    pub connection: Arc<Connection>,
    helper: Helper,
    next_sweep: Instant,
}

impl Helping {
    pub fn new(connection: Arc<Connection>, helper: Helper, now: Instant) -> Self {
        Self { connection, helper, next_sweep: now }
    }

    /// Polls its rails, and gives them back once the worker `has_spun` in vain for long.
    pub fn serve(&mut self, now: Instant, has_spun: bool) -> Need {
        let sweep = now >= self.next_sweep;
        if sweep {
            self.next_sweep = now + SWEEP_EVERY;
        }
        match self.connection.help(self.helper, sweep) {
            None => Need::Nothing,
            Some(found) if found.activity => Need::Work,
            Some(_) if !has_spun => Need::Spin,
            Some(_) => {
                self.connection.resign(self.helper);
                Need::Nothing
            }
        }
    }
}
