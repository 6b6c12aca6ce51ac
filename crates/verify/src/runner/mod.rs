//! Runs a list of cases on every rank of a job, and gathers their results on rank 0.
//!
//! Each rank tells rank 0 when it fails, reaches a barrier or ends a case. Barriers and failures
//! share that one ordered path, so a failure before a barrier cannot be lost or leave others
//! waiting. The path is TCP, whichever transport the cases test.

mod coordinator;
mod rank;
mod supervisor;
mod worker;

use std::sync::Arc;
use std::time::Duration;

use ferrywire::{Peer, Settings, Transfer};
use ferrywire_job::{Job, JobOptions};
use ferrywire_sys::sync::lock;
use serde::{Deserialize, Serialize};

pub use rank::{Rank, Stop};

use crate::report::{CaseResult, Report};

/// The most of one failure's text that is kept, so that a case's failures fit a notification.
const LONGEST_MESSAGE: usize = 8 << 10;

type Body<State> = Box<dyn Fn(&Rank, &mut State) -> Result<(), Stop> + Send>;

/// Something that all ranks do together. A rank's `State` lasts from case to case.
pub struct Case<State> {
    pub name: String,
    pub transport: String,
    run: Body<State>,
}

impl<State> Case<State> {
    pub fn new(
        name: impl Into<String>,
        transport: &str,
        run: impl Fn(&Rank, &mut State) -> Result<(), Stop> + Send + 'static,
    ) -> Self {
        Self { name: name.into(), transport: transport.into(), run: Box::new(run) }
    }
}

/// Receives the results: on rank 0 or, once that is lost, on rank 1.
pub trait Observer {
    /// Before the first case, with the report that holds if the job is killed outright.
    fn begin(&mut self, _unfinished: &Report) {}

    fn case_ended(&mut self, _result: &CaseResult) {}

    /// Before any rank may exit, since launchers then kill the rest.
    fn end(&mut self, report: &Report);
}

/// Joins the job, runs the cases that `plan` gives every rank, and tells on each whether all is well.
///
/// `timeout` limits each wait. The process should exit soon afterwards: a case may still hang.
pub fn run<State: Default + 'static>(
    plan: impl FnOnce(&Job) -> ferrywire::Result<Vec<Case<State>>>,
    timeout: Duration,
    observer: &mut dyn Observer,
) -> ferrywire::Result<bool> {
    // Long enough that the coordinator names a frozen rank before the engine drops it.
    let silence = timeout * 2 + Duration::from_secs(2);
    let settings = Settings::new().transports("tcp").notifications(true).timeout(silence);
    let job = Arc::new(Job::join(JobOptions::new().settings(settings))?);
    let cases = plan(&job)?;
    supervisor::supervise(job, cases, timeout, observer)
}

/// From a rank to rank 0.
#[derive(Serialize, Deserialize)]
enum Event {
    Arrived { call_site: String, text: String },
    Failed { text: String, fatal: bool },
    Ended { skip: Option<String> },
}

/// From rank 0 to every rank.
#[derive(Serialize, Deserialize)]
enum Order {
    Start {
        case: usize,
        previous: Option<CaseResult>,
    },
    Release(Vec<String>),
    Abandon,
    /// A failure of rank 0, for rank 1 to report should rank 0 be lost.
    Remember(String),
    /// `whole`: every rank is there to leave the job in good order.
    Finish {
        fine: bool,
        whole: bool,
    },
}

fn send(peer: &Peer, message: &impl Serialize) -> ferrywire::Result<Transfer> {
    peer.notify(&serde_json::to_vec(message).expect("plain data always serialises"))
}

fn shorten(mut message: String) -> String {
    if message.len() > LONGEST_MESSAGE {
        message.truncate(message.floor_char_boundary(LONGEST_MESSAGE));
        message += " [cut short]";
    }
    message
}
