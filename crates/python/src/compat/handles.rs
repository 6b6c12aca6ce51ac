//! Links and requests as the drop-ins' Python code holds them.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ferrywire::{ConnectOptions, MAX_NOTIFICATION};
use ferrywire_sys::sync::{lock, read};
use pyo3::prelude::*;

use super::directory::is_open;
use super::lingering::{LINGER, Lingering};
use super::link::{self, Planned, Target, is_transient};
use super::local::LocalSpace;
use super::names;
use super::request::{self, Spec};
use super::runs::{Pairing, Runs, Selection};
use super::work::{Cutoff, Work};
use crate::errors::{OrRaise, invalid};
use crate::integers::Batch;
use crate::peer::{Direction, payload};
use crate::polling::Polls;
use crate::region::Region;
use crate::streams::Marks;
use crate::transfer::still_running;
use crate::waiting::{self, sized, sized_on};

/// Batches up to this size are planned with the GIL held: some tens of microseconds.
const FEW_BLOCKS: usize = 8192;

type Any<'a, 'py> = &'a Bound<'py, PyAny>;

/// A peer of a drop-in. It is dialled in the background whenever it is needed and not connected.
#[pyclass(frozen, module = "ferrywire._native")]
pub struct Link {
    link: Arc<link::Link>,
    lingering: Mutex<Lingering>,
    _space: Py<LocalSpace>,
}

fn spec(work: Arc<Work>, read: bool, notification: Option<Any>) -> PyResult<Spec> {
    let posted = Instant::now();
    let notification = notification.map(payload).transpose()?;
    if let Some(len) = notification.as_ref().map(|notification| notification.len())
        && len > MAX_NOTIFICATION
    {
        let message = format!("a notification has at most {MAX_NOTIFICATION} bytes, not {len}");
        return Err(invalid(message));
    }
    let direction = if read { Direction::Read } else { Direction::Write };
    let notification = notification.map(Into::into);
    Ok(Spec { work, direction, notification, posted, behind: Mutex::default() })
}

impl Link {
    /// `None` if the plan must wait for the peer.
    fn plan(&self, py: Python<'_>, work: &Work) -> PyResult<Option<Planned>> {
        self.link.check_open().or_raise()?;
        let plan = || match self.link.plan(work, Cutoff::UNLIMITED) {
            Err(error) if is_transient(&error) => Ok(None),
            planned => planned.map(Some),
        };
        if work.len() <= FEW_BLOCKS { plan() } else { py.detach(plan) }.or_raise()
    }

    /// `planned` is a plan made earlier, if there is one.
    fn post(this: &Bound<'_, Self>, spec: Spec, planned: Option<Planned>) -> PyResult<Request> {
        let (py, link) = (this.py(), &this.get().link);
        link.check_open().or_raise()?;
        let planned = match planned {
            Some(planned) if !planned.is_stale() => Some(planned),
            _ => this.get().plan(py, &spec.work)?,
        };
        let bytes = planned.as_ref().map_or(u64::MAX, Planned::bytes);
        let uses_gpu = match &*spec.work {
            Work::Offsets { local, .. } => local.is_on_device(),
            _ => link.local.has_gpu_memory(),
        };
        let request = sized_on(py, (bytes, uses_gpu), || link.post(spec, planned)).or_raise()?;
        this.get().linger(py, &request, bytes);
        Ok(Request::new(this, request))
    }

    fn linger(&self, py: Python<'_>, request: &request::Request, bytes: u64) {
        if lock(&self.lingering).should_stay(request.spec.posted, bytes)
            && let Some(transfer) = request.transfer()
        {
            if transfer.outcome().is_none() {
                let _ = py.detach(|| transfer.wait_timeout(LINGER));
            }
            // Getting the core or the GIL back may have cost more than a server's step.
            let now = Instant::now();
            let has_paid = transfer.outcome().is_some() && now - request.spec.posted < 2 * LINGER;
            lock(&self.lingering).stayed(now, has_paid);
        }
    }
}

#[pymethods]
impl Link {
    /// `label` introduces this side. The rest is as in [`Target`], with times in seconds.
    #[new]
    #[pyo3(signature = (
        space, address, *, limit, dial_limit, token=None, label="", identity_region=None,
        lists=false, expects_shm=false
    ))]
    #[allow(clippy::too_many_arguments)]
    fn new(
        space: Py<LocalSpace>,
        address: String,
        limit: f64,
        dial_limit: f64,
        token: Option<&str>,
        label: &str,
        identity_region: Option<String>,
        lists: bool,
        expects_shm: bool,
    ) -> PyResult<Self> {
        ferrywire::split_address(&address).or_raise()?;
        let mut options = ConnectOptions::new().label(label.as_bytes());
        if let Some(token) = token {
            options = options.token(token);
        }
        let limit = waiting::seconds(Some(limit))?.unwrap_or(Duration::MAX);
        let dial_limit = waiting::seconds(Some(dial_limit))?.unwrap_or(Duration::MAX);
        let target =
            Target { address, options, identity_region, lists, expects_shm, limit, dial_limit };
        let link = link::Link::new(space.get().local.clone(), target);
        Ok(Self { link, lingering: Mutex::default(), _space: space })
    }

    /// The transport of the open connection, if there is one.
    #[getter]
    fn transport(&self) -> Option<&'static str> {
        self.link.check_open().ok()?;
        self.link.peer().map(|peer| peer.transport())
    }

    /// Whether it has no connection, and is making none.
    #[getter]
    fn idle(&self) -> bool {
        self.link.check_open().is_err()
            || (!lock(&self.link.queue).has_thread && self.link.peer().is_none())
    }

    /// Whether a request has failed for want of the peer, which has not answered since.
    #[getter]
    fn lost(&self) -> bool {
        self.link.is_lost.load(Relaxed)
    }

    /// How many of its requests wait or run.
    #[getter]
    fn unfinished(&self) -> PyResult<u64> {
        self.link.check_open().or_raise()?;
        let waiting = lock(&self.link.queue).waiting.len() as u64;
        Ok(waiting + self.link.peer().map_or(0, |peer| peer.stats().counters.in_flight))
    }

    /// Why the peer was lost, once for each time that it was.
    fn take_failure(&self) -> Option<String> {
        self.link.check_open().ok()?;
        self.link.note_lost_connection().unreported.take().map(|error| error.to_string())
    }

    /// The names of the peer's regions that are known to be open.
    fn open_regions(&self) -> PyResult<Vec<String>> {
        self.link.check_open().or_raise()?;
        Ok(read(&self.link.directory).open_names().cloned().collect())
    }

    /// Dials if there is no connection, and looks up new regions, both in the background.
    fn contact(&self) -> PyResult<()> {
        self.link.contact().or_raise()
    }

    /// Notes the regions of an agent's metadata. From `start` to `end` are their names in quotes,
    /// oldest first. `has_gaps` says that this or some earlier metadata has left regions out.
    fn load(&self, metadata: &[u8], start: usize, end: usize, has_gaps: bool) -> PyResult<()> {
        self.link.check_open().or_raise()?;
        let listing = metadata.get(start..end).unwrap_or_default();
        let quoted = listing.rsplit(|&byte| byte == b'"').skip(1).step_by(2);
        let directory = read(&self.link.directory);
        let mut fresh = Vec::new();
        for name in quoted.filter_map(|name| str::from_utf8(name).ok()) {
            match names::parse(name) {
                // The metadata that brought this one brought every older one too.
                Some((_, Some(_))) if !has_gaps && directory.get(name).is_some() => break,
                Some(_) => fresh.push(name),
                None => {}
            }
        }
        drop(directory);
        self.link.learn(fresh.into_iter().rev());
        Ok(())
    }

    /// Notes one region by its name.
    fn learn(&self, name: &str) -> PyResult<()> {
        self.link.check_open().or_raise()?;
        if read(&self.link.directory).get(name).is_none() {
            self.link.learn([name]);
        }
        Ok(())
    }

    /// Whether a region has been noted, and is not known to be closed.
    fn has(&self, name: &str) -> PyResult<bool> {
        self.link.check_open().or_raise()?;
        let directory = read(&self.link.directory);
        let is_unsure = directory.peer().is_none();
        Ok(directory.get(name).is_some_and(|found| is_unsure || found.is_none() || is_open(found)))
    }

    /// Raises `NotFound` unless every block is in a region that has been noted.
    fn check(&self, runs: &Runs) -> PyResult<()> {
        self.link.check_open().or_raise()?;
        runs.check(&read(&self.link.directory).table, &self.link.target.address).or_raise()
    }

    /// Pairs the blocks that the indices choose; `None` chooses them all.
    fn prepare(
        this: &Bound<'_, Self>,
        local: &Runs,
        local_indices: Option<Any>,
        remote: &Runs,
        remote_indices: Option<Any>,
    ) -> PyResult<Prepared> {
        let local = Selection::new(local, local_indices, "local_indices")?;
        let remote = Selection::new(remote, remote_indices, "remote_indices")?;
        let work = Arc::new(Work::Chosen(Pairing::new(local, remote)?));
        let (py, link) = (this.py(), this.get());
        let planned = link.plan(py, &work)?;
        if planned.is_none() {
            py.detach(|| link.link.check(&work)).or_raise()?;
        }
        Ok(Prepared { link: this.clone().unbind(), work, planned: Mutex::new(planned) })
    }

    /// Starts moving blocks that are given by address. If `ordered`, they follow the work on the
    /// default streams of their GPUs, for which this call waits only if it `may_wait`.
    #[pyo3(signature = (
        read, local, remote, lengths, ordered=false, may_wait=true, notification=None
    ))]
    #[allow(clippy::too_many_arguments)]
    fn move_addresses(
        this: &Bound<'_, Self>,
        read: bool,
        local: Any,
        remote: Any,
        lengths: Any,
        ordered: bool,
        may_wait: bool,
        notification: Option<Any>,
    ) -> PyResult<Request> {
        let blocks = Batch::new([
            (local, "local addresses"),
            (remote, "remote addresses"),
            (lengths, "lengths"),
        ])?;
        let link = &this.get().link;
        link.check_open().or_raise()?;
        // One stream is this thread's own, and the request may start on the dialler's thread.
        let mut behind = Marks::default();
        if ordered && link.local.has_gpu_memory() {
            let mark = || match link.local.mark_default_streams(&blocks)? {
                marks if may_wait => marks.wait().map(|()| Marks::default()),
                marks => Ok(marks),
            };
            behind = this.py().detach(mark).or_raise()?;
        }
        // The peer may just have replaced a region. A request that starts on the old one fails.
        if let Some(peer) = link.peer() {
            this.py().detach(|| peer.progress());
        }
        let spec = spec(Arc::new(Work::Addresses(blocks)), read, notification)?;
        if behind.is_empty() {
            return Self::post(this, spec, None);
        }
        let spec = Spec { behind: Mutex::new(behind), ..spec };
        Ok(Request::new(this, this.py().detach(|| link.post(spec, None)).or_raise()?))
    }

    /// Starts moving blocks between `local` and the region of that name and length.
    fn move_offsets(
        this: &Bound<'_, Self>,
        read: bool,
        local: &Region,
        remote: (String, u64),
        blocks: (Bound<'_, PyAny>, Bound<'_, PyAny>, Bound<'_, PyAny>),
        notification: Option<Any>,
    ) -> PyResult<Request> {
        let (remote, remote_len) = remote;
        let blocks = Batch::new([
            (&blocks.0, "local_offsets"),
            (&blocks.1, "remote_offsets"),
            (&blocks.2, "sizes"),
        ])?;
        this.get().learn(&remote)?;
        let work = Work::Offsets { local: local.inner()?, remote, remote_len, blocks };
        Self::post(this, spec(Arc::new(work), read, notification)?, None)
    }

    /// Sends a notification, behind the earlier ones. Raises if the last dial was turned down.
    fn notify(&self, py: Python<'_>, data: Any) -> PyResult<()> {
        self.link.check_open().or_raise()?;
        let spec = spec(Arc::new(Work::Notification), false, Some(data))?;
        let bytes = spec.notification.as_ref().map_or(0, Vec::len) as u64;
        sized(py, bytes, || self.link.post_notification(spec)).or_raise()
    }

    /// A request that succeeds once the peer has listed its new regions.
    fn probe(this: &Bound<'_, Self>) -> PyResult<Request> {
        let link = &this.get().link;
        link.check_open().or_raise()?;
        let spec = spec(Arc::new(Work::Probe), true, None)?;
        let request = request::Request::waiting(spec, 0, Cutoff::UNLIMITED);
        link.enqueue(&request).or_raise()?;
        Ok(Request::new(this, request))
    }

    /// Ends every transfer, for good. Standalone notifications go on in the background.
    fn close(&self, py: Python<'_>) {
        py.detach(|| self.link.close());
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.link.close();
    }
}

/// Checked blocks, ready to be moved any number of times.
#[pyclass(frozen, module = "ferrywire._native")]
pub struct Prepared {
    link: Py<Link>,
    work: Arc<Work>,
    /// Used by the first start only, as keeping a plan would keep its regions' memory alive.
    planned: Mutex<Option<Planned>>,
}

#[pymethods]
impl Prepared {
    fn start(&self, py: Python<'_>, read: bool, notification: Option<Any>) -> PyResult<Request> {
        let spec = spec(self.work.clone(), read, notification)?;
        let planned = lock(&self.planned).take();
        Link::post(self.link.bind(py), spec, planned)
    }
}

/// A transfer that waits for its peer or is under way. Dropping it lets it run on.
#[pyclass(frozen, module = "ferrywire._native")]
pub struct Request {
    request: Arc<request::Request>,
    link: Py<Link>,
    polls: Polls,
}

impl Request {
    fn new(link: &Bound<'_, Link>, request: Arc<request::Request>) -> Self {
        Self { request, link: link.clone().unbind(), polls: Polls::default() }
    }

    fn link(&self) -> PyResult<&Arc<link::Link>> {
        let link = &self.link.get().link;
        link.local.check_process().or_raise().map(|()| link)
    }
}

#[pymethods]
impl Request {
    #[getter]
    fn nbytes(&self) -> PyResult<u64> {
        self.link().map(|_| self.request.bytes())
    }

    /// Its number of blocks after merging, once it has started.
    #[getter]
    fn blocks(&self) -> PyResult<usize> {
        self.link().map(|_| self.request.blocks())
    }

    /// Whether it has ended, well or badly; `wait` tells which.
    fn done(&self, py: Python<'_>) -> bool {
        let Ok(link) = self.link() else { return true };
        if self.request.outcome(link).is_some() {
            return true;
        }
        if let Some(transfer) = self.request.transfer() {
            self.polls.drive(py, &link.local.engine, &transfer);
        }
        self.request.outcome(link).is_some()
    }

    /// Gives the seconds from its posting to its success, or raises its failure. After `Timeout`
    /// or `KeyboardInterrupt` it is still under way.
    #[pyo3(signature = (timeout=None))]
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<f64> {
        let (link, timeout) = (self.link()?, waiting::seconds(timeout)?);
        let ended = match self.request.outcome(link) {
            Some(outcome) => outcome.or_raise(),
            None => waiting::wait_timeout(
                py,
                timeout,
                |slice| self.request.wait(link, slice),
                |_, limit| still_running(&link.target.address, limit),
            ),
        };
        Ok(ended?.saturating_duration_since(self.request.spec.posted).as_secs_f64())
    }

    /// Starts no more of it, and returns at once.
    fn cancel(&self, py: Python<'_>) -> PyResult<()> {
        self.link().map(|link| py.detach(|| self.request.cancel(link)))
    }

    /// Ends it so that nothing more of it leaves or lands here.
    fn abandon(&self, py: Python<'_>) {
        if let Ok(link) = self.link() {
            py.detach(|| self.request.abandon(link));
        }
    }
}
