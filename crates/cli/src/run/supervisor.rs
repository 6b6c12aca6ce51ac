//! Serves the running ranks, and ends the job.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use ferrywire_job::pmi::{Line, Server};
use libc::{SIGCHLD, SIGKILL, SIGTERM, SIGUSR1, SIGUSR2};

use super::guard::Guard;
use super::processes::{self, Process};
use super::verdict::{Ending, Verdict};

const TERM_TO_KILL: Duration = Duration::from_secs(2);
/// How long a job lingers before it says what for.
const SILENCE: Duration = Duration::from_secs(2);

pub enum Event {
    Request(usize, Line),
    /// A terminal signals the whole process group, so the ranks have had it already.
    Signal {
        number: i32,
        from_terminal: bool,
    },
}

pub struct Rank {
    /// Until it is reaped.
    pub pid: Option<i32>,
    pub socket: UnixStream,
}

#[derive(Clone, Copy)]
pub struct Limits {
    /// For the other ranks, after the first failure.
    pub grace: Duration,
    /// For whatever is still running when the job has succeeded.
    pub linger: Duration,
}

pub struct Supervisor {
    ranks: Vec<Rank>,
    guard: Guard,
    events: Receiver<Event>,
    store: Server,
    verdict: Verdict,
    limits: Limits,
    /// When to send the ranks which signal.
    alarm: Option<(Instant, i32)>,
    /// What was still running when the launcher stepped in.
    killed: Vec<Process>,
}

impl Supervisor {
    pub fn new(ranks: Vec<Rank>, guard: Guard, events: Receiver<Event>, limits: Limits) -> Self {
        Self {
            store: Server::new(ranks.len()),
            verdict: Verdict::default(),
            ranks,
            guard,
            events,
            limits,
            alarm: None,
            killed: Vec::new(),
        }
    }

    /// The caller kills whatever is left.
    pub fn run(mut self) -> Ending {
        while self.ranks.iter().any(|rank| rank.pid.is_some()) && !self.guard.is_gone() {
            let left = self.alarm.map(|(time, _)| time.saturating_duration_since(Instant::now()));
            match self.events.recv_timeout(left.unwrap_or(Duration::MAX)) {
                Ok(Event::Request(rank, request)) => self.serve(rank, &request),
                Ok(Event::Signal { number: SIGCHLD, .. }) => self.reap(),
                Ok(Event::Signal { from_terminal: true, .. }) => {}
                Ok(Event::Signal { number, .. }) => self.signal_ranks(number),
                Err(_) => self.on_alarm(),
            }
        }
        let ending = self.verdict.ending();
        if ending.status == 0 && self.killed.is_empty() {
            self.linger();
        }
        if self.guard.is_gone() {
            return Ending::of_the_launcher(128 + SIGKILL as u8, "the launcher was killed".into());
        }
        if ending.status != 0 || self.killed.is_empty() {
            return ending;
        }
        let message = format!(
            "killed what was still running at the job's end, so results may be incomplete: {}. End \
             it before the ranks exit, or give it longer with FERRYWIRE_EXIT_TIMEOUT",
            processes::list(&self.killed)
        );
        Ending::of_the_launcher(1, message)
    }

    /// Waits for what the ranks have left running, which may be saving their results.
    fn linger(&mut self) {
        let linger = self.limits.linger;
        let mut interrupted = !self.await_leftovers(linger.min(SILENCE));
        if !interrupted && linger > SILENCE && processes::has_children() {
            crate::output::note(format_args!(
                "ferrywire: the ranks have ended; waiting up to {} s for {}",
                linger.as_secs_f64(),
                processes::list(&processes::descendants())
            ));
            interrupted = !self.await_leftovers(linger - SILENCE);
        }
        self.killed = processes::descendants();
        self.killed.iter().for_each(|process| processes::signal(process.pid, SIGTERM));
        if !interrupted {
            self.await_leftovers(TERM_TO_KILL);
        }
    }

    /// False if the launcher itself is told to end.
    fn await_leftovers(&self, limit: Duration) -> bool {
        let start = Instant::now();
        while !self.guard.is_gone() {
            while processes::reap().is_some() {}
            if !processes::has_children() {
                return true;
            }
            match self.events.recv_timeout(limit.saturating_sub(start.elapsed())) {
                Ok(Event::Signal { number: SIGCHLD | SIGUSR1 | SIGUSR2, .. }) => {}
                Ok(Event::Signal { .. }) => return false,
                Ok(Event::Request(..)) => {}
                Err(_) => return true,
            }
        }
        false
    }

    fn serve(&mut self, rank: usize, request: &Line) {
        if let (Some("blame"), Some(culprit)) = (request.field("cmd"), request.number("rank")) {
            let status = request.number("exitcode");
            self.verdict.blamed(rank, culprit, status);
            // After `shmem_global_exit(0)`, exit handlers may be saving results.
            self.end_within(if status == Some(0) { self.limits.linger } else { self.limits.grace });
        }
        let answers = self.store.serve(rank, request);
        self.answer(answers);
    }

    fn answer(&mut self, answers: Vec<(usize, String)>) {
        for (rank, answer) in answers {
            if let Some(culprit) = Line(answer.clone()).number("gone") {
                self.verdict.blamed(rank, culprit, None);
            }
            // A rank that no longer listens is reaped soon.
            let _ = self.ranks[rank].socket.write_all(format!("{answer}\n").as_bytes());
        }
    }

    fn reap(&mut self) {
        while let Some((pid, status)) = processes::reap() {
            let Some(rank) = self.ranks.iter().position(|rank| rank.pid == Some(pid)) else {
                continue;
            };
            self.ranks[rank].pid = None;
            self.verdict.exited(rank, status);
            if !status.success() {
                self.end_within(self.limits.grace);
            }
            let answers = self.store.exited(rank);
            self.answer(answers);
        }
    }

    /// Brings the alarm forward, and never puts it off.
    fn end_within(&mut self, limit: Duration) {
        let Some(time) = Instant::now().checked_add(limit) else { return };
        if self.alarm.is_none_or(|(earlier, signal)| signal == SIGTERM && time < earlier) {
            self.alarm = Some((time, SIGTERM));
        }
    }

    fn on_alarm(&mut self) {
        let Some((_, signal)) = self.alarm else { return };
        if signal == SIGTERM {
            self.killed = processes::descendants();
        }
        self.verdict.cut_short();
        self.signal_ranks(signal);
        self.alarm = Some((Instant::now() + TERM_TO_KILL, SIGKILL));
    }

    fn signal_ranks(&self, signal: i32) {
        let running = self.ranks.iter().filter_map(|rank| rank.pid);
        running.for_each(|pid| processes::signal(pid, signal));
    }
}
