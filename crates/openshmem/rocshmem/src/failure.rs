//! Ending kernels' waits, and saying why.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use ferrywire::{Error, ErrorKind, Result};
use ferrywire_shmem::raw::lock;

use crate::layout::{Cause, Report, Status};
use crate::nic::{self, Nic};
use crate::{Block, Memory};

/// How often the kernels' clock advances, and their reports are looked for.
const TICK: Duration = Duration::from_millis(20);

#[derive(Clone, Debug)]
pub struct Failure {
    /// The other rank that it concerns.
    pub rank: Option<usize>,
    pub error: Error,
}

impl Failure {
    /// A kernel has made a call that cannot be.
    pub(crate) fn of_kernel(rank: Option<usize>, what: &str) -> Self {
        Self { rank, error: Error::new(ErrorKind::Invalid, format!("a kernel {what}")) }
    }

    /// The proxy's transfer or connection has failed.
    pub(crate) fn of_peer(rank: usize, error: Error) -> Self {
        Self { rank: Some(rank), error: error.context(format_args!("rank {rank}")) }
    }

    fn of_nic(rank: Option<usize>, cause: &str) -> Self {
        let error = Error::new(ErrorKind::PeerLost, format!("the NIC failed a request: {cause}"));
        match rank {
            Some(rank) => Self::of_peer(rank, error),
            None => Self { rank, error },
        }
    }
}

/// The first failure of a rank, after which its kernels wait for nothing.
pub struct Alarm {
    status: Block,
    timeout: Duration,
    failure: OnceLock<Failure>,
    has_told: OnceLock<()>,
    handler: Box<dyn Fn(&Failure) + Send + Sync>,
}

impl Alarm {
    pub(crate) fn new(
        memory: Memory,
        timeout: Duration,
        handler: impl Fn(&Failure) + Send + Sync + 'static,
    ) -> Result<Self> {
        let status = memory.pinned(size_of::<Status>())?;
        Ok(Self {
            status,
            timeout,
            failure: OnceLock::new(),
            has_told: OnceLock::new(),
            handler: Box::new(handler),
        })
    }

    /// Where kernels find the [`Status`].
    pub fn address(&self) -> usize {
        self.status.address()
    }

    fn status(&self) -> &Status {
        // SAFETY: the block is pages of host memory, and any bytes are a valid status.
        unsafe { &*(self.address() as *const Status) }
    }

    /// Kernels go on only once the handler has returned, so it can end the job before they use
    /// data that never came.
    pub fn raise(&self, failure: Failure) {
        let first = self.failure.get_or_init(|| failure);
        self.has_told.get_or_init(|| (self.handler)(first));
        self.status().stop.store(1, Release);
    }

    pub fn failure(&self) -> Option<&Failure> {
        self.failure.get()
    }

    /// Keeps the kernels' clock, and passes their reports on.
    pub(crate) fn watch(self: &Arc<Self>, nic: Option<Arc<Nic>>) -> Result<Worker> {
        let (alarm, start) = (self.clone(), Instant::now());
        Worker::start("ferrywire-watch", move |is_ending| {
            while !is_ending.load(Acquire) {
                let status = alarm.status();
                status.now_ms.store(start.elapsed().as_millis() as u64, Relaxed);
                if let Some(failure) = describe(&status.report, alarm.timeout) {
                    return alarm.raise(failure);
                }
                if let Some((rank, cause)) = nic.as_ref().and_then(|nic| nic.check()) {
                    return alarm.raise(Failure::of_nic(Some(rank), &cause));
                }
                thread::park_timeout(TICK);
            }
        })
    }
}

fn describe(report: &Report, timeout: Duration) -> Option<Failure> {
    let cause = Cause::of(report.cause.load(Acquire));
    let pe = report.pe.load(Relaxed) as i32;
    let [first, second] = report.detail.each_ref().map(|word| word.load(Relaxed));
    let rank = usize::try_from(pe).ok();
    let wrong_call = |what: String| Failure::of_kernel(rank, &what);
    Some(match cause {
        Some(Cause::None) => return None,
        Some(Cause::Timeout) => {
            let awaited = match rank {
                Some(rank) => format!("rank {rank}"),
                None if first != 0 => format!("the word at {first:#x}"),
                None => "its puts, gets and atomics to complete".into(),
            };
            let message =
                format!("a kernel has waited {timeout:?} (FERRYWIRE_KERNEL_TIMEOUT) for {awaited}");
            Failure { rank, error: Error::new(ErrorKind::Timeout, message) }
        }
        Some(Cause::NoSuchPe) => {
            Failure::of_kernel(None, &format!("named PE {pe}, which is not in its team"))
        }
        Some(Cause::NotSymmetric) => wrong_call(format!(
            "named address {first:#x} ({second} bytes), which is not in the symmetric heap"
        )),
        Some(Cause::Misaligned) => {
            wrong_call(format!("named address {first:#x}, which is not aligned to {second} bytes"))
        }
        Some(Cause::Counts) => wrong_call(format!(
            "called alltoallv with counts that disagree: rank {pe} sends {first} bytes, but this \
             rank expects {second}"
        )),
        Some(Cause::Nic) => Failure::of_nic(rank, &nic::explain([first, second])),
        Some(Cause::BadHandle) => wrong_call("used an invalid context or team".into()),
        Some(Cause::BadArgument) => wrong_call(format!(
            "gave {} as a comparison, signal operation, root or count, which cannot be",
            first as i64
        )),
        None => wrong_call("overwrote the library's memory".into()),
    })
}

/// A thread that is told to end, and is waited for, when this is dropped.
pub struct Worker {
    is_ending: Arc<AtomicBool>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Worker {
    pub fn start(name: &str, body: impl FnOnce(&AtomicBool) + Send + 'static) -> Result<Self> {
        let is_ending = Arc::new(AtomicBool::new(false));
        let flag = is_ending.clone();
        let thread = thread::Builder::new().name(name.into()).spawn(move || body(&flag));
        let thread = thread.map_err(|cause| Error::system("cannot start a thread", cause))?;
        Ok(Self { is_ending, thread: Mutex::new(Some(thread)) })
    }

    pub fn stop(&self) {
        self.is_ending.store(true, Release);
        if let Some(thread) = lock(&self.thread).take() {
            thread.thread().unpark();
            let _ = thread.join();
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.stop();
    }
}
