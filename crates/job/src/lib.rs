//! A process's place in a launched job: its rank, and connections to the other ranks' engines.
//!
//! [`Job::join`] finds the other ranks under `ferrywire run`, `mpirun`, `srun` or `torchrun`, and
//! gives each an [`Engine`] that the others can reach. Without a launcher the ranks meet by a
//! [`UniqueId`], or else the job has one rank.
//!
//! ```
//! use ferrywire::Access;
//! use ferrywire_job::{Job, JobOptions};
//!
//! let job = Job::join(JobOptions::new())?;
//! let inbox = job.engine().allocate("inbox", 8, Access::ReadWrite)?;
//! job.barrier(None)?;
//!
//! // Each rank writes its number to the next.
//! let next = job.peer((job.rank() + 1) % job.size())?;
//! next.put(&(job.rank() as u64).to_ne_bytes(), &next.region("inbox")?, 0)?.wait()?;
//! job.barrier(None)?;
//!
//! assert_eq!(inbox.load(0)? as usize, (job.rank() + job.size() - 1) % job.size());
//! job.leave(None)?;
//! # Ok::<(), ferrywire::Error>(())
//! ```
//!
//! The launcher's store carries only what it takes to build a tree of connections. The tree then
//! carries the addresses, barriers and the news of a lost rank. Once a rank has died, collectives
//! on the others fail with [`PeerLost`](ErrorKind::PeerLost) and name it.

#![warn(missing_docs)]

mod admission;
mod key;
mod launcher;
#[doc(hidden)]
pub mod pmi;
mod secret_socket;
mod store;
mod tree;
mod unique_id;
mod watch;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ferrywire_host::variables::Environment;
use ferrywire_sys::sync::lock;

use ferrywire::{ConnectOptions, Engine, Error, ErrorKind, Peer, Result, Settings};
use launcher::Launcher;
use store::{Server, Store};
use tree::Tree;
pub use unique_id::UniqueId;
pub use watch::Loss;
use watch::Watch;

/// Variables by which an outer launcher would be taken for the one that started a rank.
#[doc(hidden)]
pub const LAUNCHER_MARKS: [&str; 5] =
    ["TORCHELASTIC_RUN_ID", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_FD", "PMI_PORT"];

/// How long exit handlers and child processes get to save their results after a job succeeds,
/// unless `FERRYWIRE_EXIT_TIMEOUT` is set.
pub const DEFAULT_EXIT_TIMEOUT: Duration = Duration::from_secs(30);

const DEFAULT_JOIN_TIMEOUT: Duration = Duration::from_secs(300);
const PEER_LABEL: &str = "rank";

/// How to join a job.
#[derive(Clone, Default)]
#[must_use]
pub struct JobOptions {
    settings: Settings,
    join_timeout: Option<Duration>,
    invitation: Option<(UniqueId, usize, usize)>,
    is_reunion: bool,
}

impl JobOptions {
    /// Default settings and time limit.
    pub fn new() -> Self {
        Self::default()
    }

    /// For the job's engine. The job fills in `listen` and `token` unless they are set.
    pub fn settings(self, settings: Settings) -> Self {
        Self { settings, ..self }
    }

    /// How long the other ranks may take to arrive. The default is `FERRYWIRE_JOIN_TIMEOUT`, or
    /// five minutes.
    pub fn join_timeout(self, limit: Duration) -> Self {
        Self { join_timeout: Some(limit), ..self }
    }

    /// Joins as `rank` of `size` ranks that all have `id`, whatever launcher there is. A process may
    /// join any number of such jobs, and an id serves again once its job has left.
    pub fn unique_id(self, id: UniqueId, rank: usize, size: usize) -> Self {
        Self { invitation: Some((id, rank, size)), ..self }
    }

    /// As [`unique_id`](Self::unique_id), for a launcher's ranks that meet again by
    /// [`Job::next_id`]. `ferrywire run` is then still told which rank failed first.
    pub fn reunion(self, id: UniqueId, rank: usize, size: usize) -> Self {
        Self { is_reunion: true, ..self.unique_id(id, rank, size) }
    }

    fn open_store(&self, deadline: Deadline) -> Result<Box<dyn Store>> {
        static JOINED: AtomicBool = AtomicBool::new(false);
        if let Some((id, rank, size)) = self.invitation {
            return launcher::open_invited(id, rank, size, &self.settings, deadline);
        }
        let launcher = Launcher::detect(&Environment::of_process())?;
        if JOINED.swap(true, Ordering::Relaxed) {
            return Err(invalid("a process joins its job only once"));
        }
        launcher.open(&self.settings, deadline)
    }

    fn deadline(&self) -> Result<Deadline> {
        let limit = match self.join_timeout {
            Some(limit) => limit,
            None => (Environment::of_process()
                .duration("FERRYWIRE_JOIN_TIMEOUT")
                .map_err(bad_variable)?)
            .unwrap_or(DEFAULT_JOIN_TIMEOUT),
        };
        Ok(Deadline::after(Some(limit)))
    }
}

/// One rank of a job. Share it between threads by reference.
///
/// End it with [`leave`](Self::leave): the other ranks count one that is only dropped as lost.
/// A `timeout` of `None` waits for ever.
pub struct Job {
    rank: usize,
    launcher: &'static str,
    engine: Arc<Engine>,
    settings: Settings,
    token: String,
    members: Vec<Member>,
    tree: Arc<Tree>,
    watch: Watch,
}

struct Member {
    address: String,
    host: String,
    peer: Mutex<Option<Peer>>,
}

impl Job {
    /// The rank and size that the environment states, without joining.
    pub fn launched() -> Result<Option<(usize, usize)>> {
        Launcher::detect(&Environment::of_process())?.place()
    }

    /// Meets the other ranks. Without a launcher the job has one rank.
    ///
    /// # Errors
    /// [`Timeout`](ErrorKind::Timeout) if some do not arrive in time, and
    /// [`Invalid`](ErrorKind::Invalid) if this process has joined its launcher's job before.
    pub fn join(options: JobOptions) -> Result<Self> {
        let deadline = options.deadline()?;
        options.settings.options()?;
        let mut store = options.open_store(deadline)?;
        let (rank, size) = store.place();
        let host = host_identity();
        let (settings, token) = admission::agree(&mut *store, options.settings, &host, deadline)?;
        let engine = Arc::new(Engine::new(settings.clone())?);
        store.publish("address", engine.address(), deadline)?;
        let parent = match tree::parent_of(rank) {
            Some(parent) => Some(store.get(parent, "address", deadline)?),
            None => None,
        };
        let tree = Arc::new(Tree::connect(&engine, rank, size, parent.as_deref(), deadline)?);
        let card = format!("{} {host}", engine.address());
        let members = (tree.all_gather(card.as_bytes(), deadline)?.iter())
            .map(|card| {
                let card = String::from_utf8_lossy(card);
                let (address, host) = card.split_once(' ').unwrap_or((&card, ""));
                Member { address: address.into(), host: host.into(), peer: Mutex::default() }
            })
            .collect();
        store.joined();
        if options.is_reunion
            && let own @ Launcher::Pmi { server: Server::Own, .. } =
                Launcher::detect(&Environment::of_process())?
        {
            store = own.open(&settings, deadline)?;
        }
        let launcher = store.name();
        let watch = Watch::start(tree.clone(), store)?;
        tracing::debug!("rank {rank} of {size} ({launcher}) listens on {}", engine.address());
        Ok(Self { rank, launcher, engine, settings, token, members, tree, watch })
    }

    /// This process's number, from 0.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.members.len()
    }

    /// The name of the launcher that started it, such as `"ferrywire run"`.
    pub fn launcher(&self) -> &'static str {
        self.launcher
    }

    /// This rank's engine, which the other ranks can reach.
    pub fn engine(&self) -> &Arc<Engine> {
        &self.engine
    }

    /// The secret that admits the job's ranks to each other's engines.
    pub fn token(&self) -> Option<&str> {
        Some(&self.token)
    }

    /// The settings of its engine, with what the job filled in.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// The address of `rank`'s engine.
    pub fn address(&self, rank: usize) -> Result<&str> {
        Ok(&self.member(rank)?.address)
    }

    /// Whether `rank` shares this rank's kernel and network namespace.
    pub fn shares_host(&self, rank: usize) -> bool {
        self.members.get(rank).is_some_and(|member| member.host == self.members[self.rank].host)
    }

    /// This rank's outbound connection to `rank`, dialled on first use.
    pub fn peer(&self, rank: usize) -> Result<Peer> {
        let member = self.member(rank)?;
        let mut slot = lock(&member.peer);
        if let Some(peer) = &*slot {
            return Ok(peer.clone());
        }
        let options = ConnectOptions::new().label(&label(PEER_LABEL, self.rank));
        let peer = (self.engine.connect_with(&member.address, options))
            .map_err(|error| self.explain(about(rank, &error)))?;
        tracing::debug!("rank {} reaches rank {rank} over {}", self.rank, peer.transport());
        Ok(slot.insert(peer).clone())
    }

    /// As [`peer`](Self::peer), but reuses the connection that `rank` made if there is one, which
    /// saves memory. The two ranks may end up on different connections, so use it for reads,
    /// writes and atomics, not for messages.
    pub fn any_peer(&self, rank: usize) -> Result<Peer> {
        let Some(peer) = accepted(&self.engine, PEER_LABEL, rank) else { return self.peer(rank) };
        tracing::debug!("rank {} reaches rank {rank} over {}", self.rank, peer.transport());
        Ok(peer)
    }

    /// Waits for the connection that `rank` makes to this one with [`Job::peer`].
    pub fn inbound(&self, rank: usize, timeout: Option<Duration>) -> Result<Peer> {
        self.member(rank)?;
        let deadline = Deadline::after(timeout);
        loop {
            if let Some(peer) = accepted(&self.engine, PEER_LABEL, rank) {
                return Ok(peer);
            }
            self.check()?;
            deadline.nap(|| format!("rank {rank} to connect"))?;
        }
    }

    /// The rank at the other end of a connection that [`Job::peer`] made, in either direction.
    pub fn rank_of(&self, peer: &Peer) -> Option<usize> {
        let dialler = labelled_rank(peer, PEER_LABEL)?;
        if peer.is_inbound() {
            return Some(dialler);
        }
        self.members.iter().position(|member| lock(&member.peer).as_ref() == Some(peer))
    }

    /// Waits until every rank has called it.
    pub fn barrier(&self, timeout: Option<Duration>) -> Result<()> {
        self.all_gather(&[], timeout).map(drop)
    }

    /// Every rank's bytes, by rank. Collectives run one at a time, in one order on all ranks.
    pub fn all_gather(&self, bytes: &[u8], timeout: Option<Duration>) -> Result<Vec<Vec<u8>>> {
        self.check()?;
        self.tree.all_gather(bytes, Deadline::after(timeout)).map_err(|error| self.stopped(error))
    }

    /// Collective. An id by which the ranks can meet again once they have left, as a launcher
    /// serves only once. `None` if rank 0 advertises an address that is not its host's.
    pub fn next_id(&self) -> Result<Option<UniqueId>> {
        let root = (self.rank == 0).then(|| unique_id::reserve_port_beside(self.engine.address()));
        let offer = match root {
            Some(Ok(root)) => format!("{root} {}", ferrywire::random_token()?),
            _ => String::new(),
        };
        let offer =
            String::from_utf8_lossy(&self.all_gather(offer.as_bytes(), None)?[0]).into_owned();
        let Some(Ok(root)) = offer.split(' ').next().map(str::parse) else { return Ok(None) };
        // The secret is derived, as a transport may carry the offer in clear.
        UniqueId::of(root, &key::derive(&self.token, &offer)?).map(Some)
    }

    /// The first rank known to have died or aborted.
    pub fn lost(&self) -> Option<Loss> {
        self.tree.loss.get().cloned()
    }

    /// Fails once a rank is lost.
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.tree.check()
    }

    /// Calls `action` once a rank is lost and the news has been passed on.
    pub fn on_loss(&self, action: impl FnOnce(&Loss) + Send + 'static) {
        self.watch.on_loss(Box::new(action));
    }

    /// Replaces a lost connection's error by its root cause: the peer may only have followed
    /// another rank out, and that news takes a moment to arrive.
    pub fn explain(&self, error: Error) -> Error {
        if !matches!(error.kind(), ErrorKind::PeerLost | ErrorKind::Closed) {
            return error;
        }
        self.watch.await_loss(Duration::from_secs(2));
        self.check().err().unwrap_or(error)
    }

    /// Tells the other ranks and the launcher that this rank ends the job. The caller then exits.
    pub fn abort(&self, status: i32, reason: &str) {
        self.watch.abort(Loss { rank: self.rank, status: Some(status), reason: reason.into() });
    }

    /// Tells the other ranks that the job cannot go on without `rank`, which has left.
    pub fn report_leaver(&self, rank: usize) {
        let reason = "it left the job while others waited for it".into();
        self.watch.report(Loss { rank, status: None, reason });
    }

    /// Closes every connection in an orderly way, so that no rank takes this one's exit for a
    /// network fault. It waits for nothing.
    pub fn hang_up(&self) {
        self.tree.hang_up();
    }

    /// A last barrier, after which a rank may exit without being reported lost. Closes the engine.
    pub fn leave(&self, timeout: Option<Duration>) -> Result<()> {
        self.check()?;
        self.watch.leave(Deadline::after(timeout)).map_err(|error| self.stopped(error))?;
        self.engine.close()
    }

    /// Why a collective failed. Only two neighbours see that one of them is leaving, so they say so.
    fn stopped(&self, error: Error) -> Error {
        if let Some(&rank) = self.tree.leaver.get() {
            self.report_leaver(rank);
        }
        self.explain(error)
    }

    fn member(&self, rank: usize) -> Result<&Member> {
        let size = self.size();
        (self.members.get(rank))
            .ok_or_else(|| invalid(format!("there is no rank {rank} in a job of {size}")))
    }
}

impl Drop for Job {
    /// Without `leave`, the others see this rank as lost.
    fn drop(&mut self) {
        self.watch.stop();
        self.tree.close();
    }
}

/// Alike in processes that reach each other on loopback.
fn host_identity() -> String {
    use std::os::unix::fs::MetadataExt;
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id")
        .or_else(|_| std::fs::read_to_string("/etc/hostname"))
        .unwrap_or_default();
    let network = std::fs::metadata("/proc/self/ns/net").map_or(0, |namespace| namespace.ino());
    format!("{}/{network}", boot.trim())
}

fn label(purpose: &str, rank: usize) -> Vec<u8> {
    format!("job {purpose} {rank}").into_bytes()
}

fn labelled_rank(peer: &Peer, purpose: &str) -> Option<usize> {
    let label = std::str::from_utf8(peer.label()).ok()?;
    label.strip_prefix("job ")?.strip_prefix(purpose)?.trim_start().parse().ok()
}

fn accepted(engine: &Engine, purpose: &str, rank: usize) -> Option<Peer> {
    let mut peers = engine.peers().into_iter();
    peers.find(|peer| peer.is_inbound() && labelled_rank(peer, purpose) == Some(rank))
}

fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Invalid, message)
}

fn bad_variable(error: ferrywire_host::Error) -> Error {
    invalid(error.to_string())
}

fn about(rank: usize, error: &Error) -> Error {
    Error::new(error.kind(), format!("rank {rank}: {error}"))
}

#[derive(Clone, Copy)]
struct Deadline {
    start: Instant,
    limit: Option<Duration>,
}

impl Deadline {
    fn after(limit: Option<Duration>) -> Self {
        Self { start: Instant::now(), limit }
    }

    fn left(self) -> Option<Duration> {
        self.limit.map(|limit| limit.saturating_sub(self.start.elapsed()))
    }

    fn missed(self, awaited: &str) -> Error {
        let limit = self.limit.unwrap_or_default().as_secs_f64();
        Error::new(ErrorKind::Timeout, format!("waited {limit} s for {awaited}"))
    }

    fn check(self, awaited: impl FnOnce() -> String) -> Result<()> {
        if self.left() == Some(Duration::ZERO) { Err(self.missed(&awaited())) } else { Ok(()) }
    }

    /// One pause in a polling loop; pauses grow with the time already spent.
    fn nap(self, awaited: impl FnOnce() -> String) -> Result<()> {
        self.check(awaited)?;
        let pause = self.start.elapsed() / 32;
        std::thread::sleep(pause.clamp(Duration::from_micros(500), Duration::from_millis(100)));
        Ok(())
    }
}
