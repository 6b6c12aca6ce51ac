//! Rank 0's view of one case. It takes events and the time, and does no I/O.

use std::time::{Duration, Instant};

use super::{Event, Order};
use crate::report::{CaseResult, Status};

/// How long the others get to report once a rank is lost: launchers soon kill what is left.
const LAST_WORDS: Duration = Duration::from_secs(1);
/// Beyond this many failures in a case, the rest are only counted.
const MOST_FAILURES: usize = 16;

#[derive(Clone, Debug, PartialEq)]
enum State {
    Running,
    Waiting { call_site: String, text: String },
    Ended,
    Gone,
}

pub(super) struct Coordinator {
    states: Vec<State>,
    /// The last barrier that all ranks passed.
    passed: Option<String>,
    /// By rank, with those of lost and hung ranks first.
    failures: Vec<(usize, String)>,
    gone: usize,
    skip: Option<String>,
    abandoned: bool,
    fatal: bool,
    timeout: Duration,
    started: Instant,
    heard: Instant,
}

impl Coordinator {
    pub fn new(ranks: usize, timeout: Duration, now: Instant) -> Self {
        Self {
            states: vec![State::Running; ranks],
            passed: None,
            failures: Vec::new(),
            gone: 0,
            skip: None,
            abandoned: false,
            fatal: false,
            timeout,
            started: now,
            heard: now,
        }
    }

    /// Gives what to tell every rank.
    pub fn hear(&mut self, rank: usize, event: Event, now: Instant) -> Option<Order> {
        self.heard = now;
        match event {
            Event::Failed { text, fatal } => {
                self.failures.push((rank, text));
                self.fatal |= fatal;
            }
            _ if self.states[rank] == State::Gone => {}
            Event::Arrived { .. } if self.abandoned => {}
            Event::Arrived { call_site, text } => {
                self.states[rank] = State::Waiting { call_site, text }
            }
            Event::Ended { skip } => {
                self.states[rank] = State::Ended;
                self.skip = self.skip.take().or(skip);
            }
        }
        self.decide()
    }

    pub fn lose(&mut self, rank: usize, cause: &str, now: Instant) -> Option<Order> {
        if self.states[rank] != State::Gone {
            self.heard = now;
            self.give_up_on(rank, &format!("was lost {}: {cause}", self.whereabouts()));
        }
        self.decide()
    }

    pub fn tick(&mut self, now: Instant) -> Option<Order> {
        // Longer than a rank's own waits, whose failures say more.
        let patience =
            if self.gone > 0 { LAST_WORDS } else { self.timeout.mul_f32(1.25) + LAST_WORDS };
        if now.duration_since(self.heard) < patience {
            return None;
        }
        let first_loss = self.gone == 0;
        self.heard = now;
        for rank in 0..self.states.len() {
            if self.states[rank] == State::Running && first_loss {
                let (limit, call_site) = (patience.as_secs_f64(), self.whereabouts());
                self.give_up_on(rank, &format!("hung {call_site}: nothing heard for {limit:.1} s"));
            } else if self.states[rank] == State::Running {
                self.states[rank] = State::Gone;
            }
        }
        self.decide()
    }

    pub fn is_over(&self) -> bool {
        self.states.iter().all(|state| matches!(state, State::Ended | State::Gone))
    }

    /// Whether no further case can run.
    pub fn ends_the_job(&self) -> bool {
        self.fatal || self.gone > 0
    }

    pub fn result(&self, name: &str, now: Instant) -> CaseResult {
        let texts = self.failures.iter().take(MOST_FAILURES).map(|(_, text)| text.as_str());
        let mut message = texts.collect::<Vec<_>>().join("\n");
        if let Some(rest) = self.failures.get(MOST_FAILURES..).filter(|rest| !rest.is_empty()) {
            let ranks: Vec<_> = rest.iter().map(|(rank, _)| rank.to_string()).collect();
            message += &format!("\nand {} more, on ranks {}", rest.len(), ranks.join(", "));
        }
        let rank = self.failures.first().map(|(rank, _)| *rank);
        let (status, message) = match (rank, &self.skip) {
            (Some(_), _) => (Status::Failed, message),
            (None, Some(reason)) => (Status::Skipped, reason.clone()),
            (None, None) => (Status::Passed, message),
        };
        let seconds = now.duration_since(self.started).as_secs_f64();
        CaseResult { name: name.into(), transport: String::new(), status, rank, message, seconds }
    }

    fn decide(&mut self) -> Option<Order> {
        if self.abandoned {
            return None;
        }
        if self.failures.is_empty() && self.skip.is_none() {
            let call_site = self.states.iter().find_map(|state| match state {
                State::Waiting { call_site, .. } => Some(call_site.clone()),
                _ => None,
            })?;
            let Some(rank) = self.states.iter().position(|state| *state == State::Ended) else {
                return self.release(call_site);
            };
            let text =
                format!("[rank {rank}] ended the case without reaching the barrier at {call_site}");
            self.failures.push((rank, text));
        }
        self.abandoned = true;
        for state in &mut self.states {
            if matches!(state, State::Waiting { .. }) {
                *state = State::Running;
            }
        }
        Some(Order::Abandon)
    }

    fn release(&mut self, call_site: String) -> Option<Order> {
        let texts = self.states.iter().map(|state| match state {
            State::Waiting { text, .. } => Some(text.clone()),
            _ => None,
        });
        let texts = texts.collect::<Option<_>>()?;
        self.states.fill(State::Running);
        self.passed = Some(call_site);
        Some(Order::Release(texts))
    }

    fn give_up_on(&mut self, rank: usize, what: &str) {
        self.states[rank] = State::Gone;
        self.failures.insert(self.gone, (rank, format!("[rank {rank}] {what}")));
        self.gone += 1;
    }

    fn whereabouts(&self) -> String {
        match &self.passed {
            Some(call_site) => format!("after the barrier at {call_site}"),
            None => "before the case's first barrier".into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Pattern;

    /// Ranks pass barriers, fail, skip, leave early, hang and die in a random order.
    #[test]
    fn every_schedule_ends_and_loses_no_failure() {
        for seed in 0..3000 {
            let mut dice = (0..).map(|index| Pattern::new(seed).word(index) as usize >> 8);
            let mut roll = |sides: usize| dice.next().unwrap() % sides;
            let ranks = 1 + roll(4);
            let mut now = Instant::now();
            let mut coordinator = Coordinator::new(ranks, Duration::from_secs(10), now);
            let (mut awake, mut waiting): (Vec<usize>, Vec<usize>) = ((0..ranks).collect(), vec![]);
            let mut said = Vec::new();
            let mut abandoned = false;
            let mut broken = false;
            for step in 0.. {
                assert!(step < 1000, "seed {seed} never ends");
                if coordinator.is_over() {
                    break;
                }
                let order = if awake.is_empty() {
                    now += Duration::from_secs(5);
                    coordinator.tick(now)
                } else {
                    let rank = awake.swap_remove(roll(awake.len()));
                    match roll(12) {
                        0 => {
                            said.push(format!("failure {step}."));
                            awake.push(rank);
                            let text = said.last().unwrap().clone();
                            coordinator.hear(rank, Event::Failed { text, fatal: false }, now)
                        }
                        1 => {
                            broken = true;
                            coordinator.lose(rank, "killed", now)
                        }
                        2 => {
                            broken = true;
                            None
                        }
                        3 => coordinator.hear(rank, Event::Ended { skip: Some("no".into()) }, now),
                        n if n == 4 || abandoned => {
                            coordinator.hear(rank, Event::Ended { skip: None }, now)
                        }
                        _ => {
                            waiting.push(rank);
                            let call_site = "here".into();
                            let text = rank.to_string();
                            coordinator.hear(rank, Event::Arrived { call_site, text }, now)
                        }
                    }
                };
                if let Some(order) = order {
                    abandoned |= matches!(order, Order::Abandon);
                    assert!(abandoned || waiting.len() == ranks, "seed {seed}: released early");
                    awake.append(&mut waiting);
                }
            }
            let result = coordinator.result("case", now);
            assert!(said.iter().all(|text| result.message.contains(text)), "seed {seed}");
            assert_eq!(coordinator.ends_the_job(), broken, "seed {seed}");
            assert!(!broken || result.status == Status::Failed, "seed {seed}");
        }
    }
}
