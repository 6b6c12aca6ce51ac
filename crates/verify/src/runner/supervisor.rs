//! A rank's main thread: it passes orders to the worker and, on rank 0, gives them.

use std::sync::atomic::Ordering;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use ferrywire::{Error, ErrorKind, Notification, Peer, Result};
use ferrywire_job::Job;

use super::coordinator::Coordinator;
use super::rank::SharedState;
use super::{Case, Observer, Order, Rank, lock, send, worker};
use crate::report::{CaseResult, Report, Status};

const GLANCE: Duration = Duration::from_millis(20);
/// How long the last order, and the worker's tidying, may take when something is already wrong.
const PARTING: Duration = Duration::from_secs(1);

struct Supervisor {
    job: Arc<Job>,
    /// Each case's name and transport.
    names: Vec<(String, String)>,
    shared: Arc<SharedState>,
    orders: mpsc::Sender<Order>,
    timeout: Duration,
}

pub(super) fn supervise<State: Default + 'static>(
    job: Arc<Job>,
    cases: Vec<Case<State>>,
    timeout: Duration,
    observer: &mut dyn Observer,
) -> Result<bool> {
    let leader = job.peer(0)?;
    let shared = Arc::default();
    let (orders, inbox) = mpsc::channel();
    let names = cases.iter().map(|case| (case.name.clone(), case.transport.clone())).collect();
    let rank = Rank {
        job: job.clone(),
        leader: leader.clone(),
        orders: inbox,
        shared: Arc::clone(&shared),
        timeout,
    };
    let (alive, gone) = mpsc::channel::<()>();
    let work = move || {
        worker::work(&rank, &cases);
        drop(alive);
    };
    (thread::Builder::new().name("cases".into()).spawn(work))
        .map_err(|error| Error::new(ErrorKind::System, format!("starting a thread: {error}")))?;

    let supervisor = Supervisor { job: job.clone(), names, shared, orders, timeout };
    let (fine, whole) = if job.rank() == 0 {
        supervisor.lead(observer)?
    } else {
        supervisor.follow(&leader, observer)?
    };
    drop(supervisor);
    let _ = gone.recv_timeout(if whole { timeout } else { PARTING });
    if whole {
        job.leave(Some(timeout))?;
    }
    Ok(fine)
}

impl Supervisor {
    /// Gives whether nothing failed, and whether every rank is still there.
    fn lead(&self, observer: &mut dyn Observer) -> Result<(bool, bool)> {
        let size = self.job.size();
        let unfinished =
            CaseResult::failed("job", None, "the job was ended before it could report");
        observer.begin(&Report { ranks: size, cases: vec![unfinished] });
        let inbound = |rank| self.job.inbound(rank, Some(self.timeout));
        let ranks = (0..size).map(inbound).collect::<Result<Vec<_>>>()?;

        let mut results = Vec::<CaseResult>::new();
        let mut whole = true;
        for (case, (name, transport)) in self.names.iter().enumerate() {
            self.tell_all(&ranks, Order::Start { case, previous: results.last().cloned() });
            let coordinator = self.coordinate_case(&ranks)?;
            results.push(coordinator.result(name, Instant::now()).over(transport));
            observer.case_ended(&results[case]);
            if coordinator.ends_the_job() {
                whole = false;
                break;
            }
        }
        let report = self.report(results);
        observer.end(&report);
        let fine = report.is_fine();
        self.tell_all(&ranks, Order::Finish { fine, whole });
        let deadline = Instant::now() + PARTING;
        for flush in ranks.iter().flat_map(Peer::flush).collect::<Vec<_>>() {
            let _ = flush.wait_timeout(deadline.saturating_duration_since(Instant::now()));
        }
        Ok((fine, whole))
    }

    fn coordinate_case(&self, ranks: &[Peer]) -> Result<Coordinator> {
        let mut coordinator = Coordinator::new(ranks.len(), self.timeout, Instant::now());
        while !coordinator.is_over() {
            // Noted first, so that a lost rank's last events are handled before its loss.
            let lost =
                ranks.iter().enumerate().filter_map(|(rank, peer)| Some((rank, peer.error()?)));
            let lost: Vec<_> = lost.collect();
            let note = self.next_notification()?;
            let now = Instant::now();
            let orders = match note {
                Some(note) => {
                    let rank =
                        self.job.rank_of(note.peer()).ok_or_else(|| garbled("no rank sent it"))?;
                    vec![coordinator.hear(
                        rank,
                        serde_json::from_slice(note.data()).map_err(garbled)?,
                        now,
                    )]
                }
                None => (lost
                    .iter()
                    .map(|(rank, cause)| coordinator.lose(*rank, &cause.to_string(), now)))
                .collect::<Vec<_>>()
                .into_iter()
                .chain([coordinator.tick(now)])
                .collect(),
            };
            orders.into_iter().flatten().for_each(|order| self.tell_all(ranks, order));
        }
        Ok(coordinator)
    }

    fn tell_all(&self, ranks: &[Peer], order: Order) {
        for peer in &ranks[1..] {
            // A rank that cannot be told is found lost at the next look.
            let _ = send(peer, &order);
        }
        self.pass_on(order);
    }

    fn follow(&self, leader: &Peer, observer: &mut dyn Observer) -> Result<(bool, bool)> {
        loop {
            let lost = leader.error();
            match (self.next_notification()?, lost) {
                (Some(note), _) => match serde_json::from_slice(note.data()).map_err(garbled)? {
                    Order::Finish { fine, whole } => return Ok((fine, whole)),
                    order => self.pass_on(order),
                },
                (None, Some(cause)) => return self.go_on_without_leader(&cause, observer),
                (None, None) => {}
            }
        }
    }

    /// Rank 1 writes the report. The others can only return what they know.
    fn go_on_without_leader(
        &self,
        cause: &Error,
        observer: &mut dyn Observer,
    ) -> Result<(bool, bool)> {
        self.pass_on(Order::Abandon);
        let mut lines = vec![format!("[rank 0] was lost: {cause}")];
        lines.append(&mut lock(&self.shared.failures));
        if self.job.rank() == 1 {
            let mut results = lock(&self.shared.results).clone();
            let current = self.names.get(results.len());
            let (name, transport) = current.map_or(("job", ""), |(name, over)| (name, over));
            results.push(CaseResult::failed(name, Some(0), lines.join("\n")).over(transport));
            observer.end(&self.report(results));
        } else if lines.len() > 1 {
            return Err(Error::new(ErrorKind::PeerLost, lines.join("\n")));
        }
        Ok((false, false))
    }

    fn pass_on(&self, mut order: Order) {
        match &mut order {
            Order::Start { previous, .. } => {
                let shared = &self.shared;
                lock(&shared.results).extend(previous.take());
                lock(&shared.failures).clear();
                shared.abandoned.store(false, Ordering::Release);
            }
            Order::Abandon => self.shared.abandoned.store(true, Ordering::Release),
            Order::Remember(text) => {
                return lock(&self.shared.failures).push(text.clone());
            }
            Order::Release(_) | Order::Finish { .. } => {}
        }
        // A worker that has died is found hung.
        let _ = self.orders.send(order);
    }

    /// Lists the cases that were never reached as skipped. A run that checked nothing fails.
    fn report(&self, mut cases: Vec<CaseResult>) -> Report {
        let last = cases.last().map_or("", |case| &case.name);
        let reason = format!("not run: the job ended in {last}");
        let unreached = self.names.iter().skip(cases.len());
        cases.extend(unreached.map(|(name, over)| CaseResult::skipped(name, &reason).over(over)));
        if cases.iter().all(|case| case.status == Status::Skipped) {
            let message = "nothing was checked: every case was skipped";
            cases.push(CaseResult::failed("job", None, message));
        }
        Report { ranks: self.job.size(), cases }
    }

    fn next_notification(&self) -> Result<Option<Notification>> {
        match self.job.engine().notification(Some(GLANCE)) {
            Err(error) if error.kind() == ErrorKind::Timeout => Ok(None),
            other => other.map(Some),
        }
    }
}

fn garbled(cause: impl std::fmt::Display) -> Error {
    let message = format!("a rank's message makes no sense ({cause}); do all run one version?");
    Error::new(ErrorKind::Unsupported, message)
}
