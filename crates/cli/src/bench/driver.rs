//! The end that times a case, round by round.

use std::io::{IsTerminal, Write, stderr};
use std::time::{Duration, Instant};

use ferrywire::{Engine, Peer};

use super::case::{Case, Op};
use super::cipher;
use super::control::{self, Order};
use super::end::{End, Role};
use super::limits::Limits;
use super::report::Row;
use super::timing::Stopwatch;
use super::traffic;
use crate::{Failure, output};

/// How a row's time is cut into rounds, and how far the run has come.
pub struct Schedule {
    round: Duration,
    rounds: u32,
    limits: bool,
    done: u64,
    total: u64,
    /// When a line of progress last went to a log, or a row was finished.
    last_news: Instant,
}

impl Schedule {
    pub fn new(row: Duration, rows: usize, limits: bool) -> Self {
        // Up to five rounds, for a median; more where each would last over two seconds.
        let seconds = row.as_secs_f64();
        let rounds = (seconds / 0.2).clamp(1.0, 5.0).max(seconds / 2.0).round() as u32;
        let total = u64::from(rounds) * rows as u64;
        Self { round: row / rounds, rounds, limits, done: 0, total, last_news: Instant::now() }
    }

    /// A line that is rewritten on a terminal; a line every few seconds in a log.
    fn show(&mut self, case: &Case) {
        let text = format!("{:3}%  {case}", 100 * self.done / self.total);
        self.done += 1;
        if stderr().is_terminal() {
            let _ = write!(stderr(), "\r\x1b[K{text}");
        } else if self.last_news.elapsed() > Duration::from_secs(3) {
            output::note(text);
            self.last_news = Instant::now();
        }
    }

    fn clear(&mut self) {
        if stderr().is_terminal() {
            let _ = write!(stderr(), "\r\x1b[K");
        }
        self.last_news = Instant::now();
    }
}

pub fn measure(
    engine: &Engine,
    peer: &Peer,
    case: &Case,
    schedule: &mut Schedule,
) -> Result<Row, Failure> {
    let row = run_rounds(engine, peer, *case, schedule);
    schedule.clear();
    row
}

fn run_rounds(
    engine: &Engine,
    peer: &Peer,
    case: Case,
    schedule: &mut Schedule,
) -> Result<Row, Failure> {
    let seed = u64::from_le_bytes(ferrywire_sys::random().map_err(Failure::failed)?);
    let end = End::new(engine, peer, case, seed, Role::Driver)?;
    control::ask(engine, peer, &Order::Prepare { case, seed })?;
    let mut limits = schedule.limits.then(|| Limits::new(&end, schedule.round)).transpose()?;
    let mut watch = Stopwatch::new(schedule.round, case.depth);
    let mut mismatch = None;
    let mut flows = 0;
    for _ in 0..schedule.rounds {
        schedule.show(&case);
        if case.ping_pong || case.op == Op::Send {
            control::say(peer, &Order::Respond)?;
        }
        let round = traffic::drive(&end, &mut watch)?;
        flows = flows.max(peer.stats().flows());
        let there = control::ask(engine, peer, &Order::Verify { requests: round.requests })?;
        mismatch = mismatch.or(round.mismatch).or(there).or(end.verify(round.requests));
        if let Some(limits) = &mut limits {
            limits.run_round(&end)?;
        }
    }
    let encrypted = peer.stats().is_encrypted();
    Ok(Row {
        transport: peer.transport().into(),
        flows,
        encrypted,
        cipher_gb_per_s: encrypted.then(cipher::gb_per_s),
        case,
        figures: watch.figures(case.size, case.batch, case.ping_pong),
        verified: mismatch.is_none(),
        mismatch,
        limits: limits.map_or(Vec::new(), |limits| limits.results(&case)),
    })
}
