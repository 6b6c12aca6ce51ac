//! The engine: regions, connections and notifications.

use std::fmt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::task::Poll;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use ferrywire_host::DeviceList;
use ferrywire_sys::sync::lock;
use ferrywire_transport::shm::Segment;
use ferrywire_transport::{self as transport, Memory};

use crate::connecting::Attempt;
use crate::driver::Effort;
use crate::inbox::Sleeper;
use crate::introduction::{MAX_LABEL, Request};
use crate::loans::Scope;
use crate::memory::{Keeper, RegionCore, host_memory};
use crate::node::{Clock, Node, engine_closed};
use crate::providers::Providers;
use crate::reactor::{self, Dial, Purpose};
use crate::text::resolve;
use crate::wait::{IDLE_SPIN, drive, park, thread_waker};
use crate::{
    Access, ConnectOptions, Connecting, Counters, Error, ErrorKind, Notification, Peer, PeerStats,
    RawMemory, Region, Result, Settings, split_address,
};

/// With no more peers than this, a waiting thread polls the quiet ones too.
const FEW_PEERS: usize = 4;

/// One process's end of any number of connections. Share it between threads by reference.
///
/// Dropping it closes it. In a forked child its handles give [`Closed`](ErrorKind::Closed) and
/// tear nothing down; the child may start an engine of its own.
pub struct Engine {
    pub(crate) node: Arc<Node>,
    pub(crate) thread: Mutex<Option<JoinHandle<()>>>,
}

impl Engine {
    /// Checks the settings, opens the transports and starts listening.
    pub fn new(settings: Settings) -> Result<Self> {
        let mut config = settings.check()?;
        ferrywire_sys::fork::watch();
        let listening = crate::listen::listen(&config)?;
        config.options.interface = listening.interface;
        config.options.own_user_only = config.token.is_none() && !config.insecure;
        let names = config.transports.as_deref().unwrap_or(&transport::AUTOMATIC);
        let providers = Providers::open(names, &config.options, transport::open)?;
        let node = Node::new(
            config,
            listening.address,
            listening.addresses,
            providers,
            Clock::Real(Instant::now()),
        )?;
        let thread = Mutex::new(Some(reactor::spawn(&node, listening.listeners)?));
        Ok(Self { node, thread })
    }

    /// What peers connect to: `host:port` or `[v6]:port`, and never a wildcard.
    pub fn address(&self) -> &str {
        &self.node.address
    }

    /// Makes a zeroed, page-aligned region. This is the fastest kind: peers on this host map it.
    pub fn allocate(&self, name: &str, len: u64, access: Access) -> Result<Region> {
        self.node.check_name(name)?;
        let segment = Segment::allocate(len, access == Access::ReadWrite).map_err(|cause| {
            Error::system(&format!("cannot allocate the region {name:?}"), cause)
        })?;
        let segment = Arc::new(segment);
        let memory =
            Memory { segment: Some(segment.clone()), ..host_memory(segment.address(), len) };
        let keeper = Keeper::Engine(Box::new(segment.clone()));
        let region =
            self.publish(RegionCore::new(self.node.next_id(), name, memory, keeper), access)?;
        self.node.allocations.add(&segment, name);
        Ok(region)
    }

    /// Makes a region of `bytes`, where they are.
    pub fn register(&self, name: &str, mut bytes: Vec<u8>, access: Access) -> Result<Region> {
        self.node.check_name(name)?;
        let memory = host_memory(bytes.as_mut_ptr(), bytes.len() as u64);
        let keeper = Keeper::Engine(Box::new(bytes));
        self.publish(RegionCore::new(self.node.next_id(), name, memory, keeper), access)
    }

    fn publish(&self, mut region: RegionCore, access: Access) -> Result<Region> {
        region.memory.writable = access == Access::ReadWrite;
        if region.memory.writable && !region.memory.locally_writable {
            return Err(Error::invalid(format!(
                "the memory of {:?} is read-only, so peers cannot write it; register it as not writable",
                region.name
            )));
        }
        Ok(Region { core: self.node.publish(region)?, node: self.node.clone() })
    }

    /// Makes a new connection to the engine at `address`.
    pub fn connect(&self, address: &str) -> Result<Peer> {
        self.connect_with(address, ConnectOptions::new())
    }

    /// As [`connect`](Self::connect), with another token or timeout.
    pub fn connect_with(&self, address: &str, options: ConnectOptions) -> Result<Peer> {
        self.start_connect(address, options)?.wait(None)
    }

    /// The open connections, oldest first, whichever end made them.
    pub fn peers(&self) -> Vec<Peer> {
        let peers = self.node.peers();
        let open = peers
            .iter()
            .filter(|driver| driver.transport.get().is_some() && driver.ended.get().is_none());
        open.map(|driver| Peer { driver: driver.clone() }).collect()
    }

    /// Waits for the next notification from any peer. `None` waits for ever.
    pub fn notification(&self, timeout: Option<Duration>) -> Result<Notification> {
        let mut sleeper = Sleeper::new(&self.node.inbox);
        let sleep = |left| {
            if sleeper.register(&thread_waker()) {
                self.hand_back();
                park(left);
            }
        };
        let effort =
            if timeout == Some(Duration::ZERO) { Effort::Polling } else { Effort::Waiting };
        let (ready, turn) = (|| self.take_notification().transpose(), || self.drive_peers(effort));
        drive(timeout, IDLE_SPIN, ready, turn, sleep).unwrap_or_else(|| {
            Err(Error::new(
                ErrorKind::Timeout,
                format!("no notification came within {:?}", timeout.unwrap_or_default()),
            ))
        })
    }

    /// The next notification, if one has come.
    pub fn try_notification(&self) -> Result<Option<Notification>> {
        if let Some(notification) = self.take_notification()? {
            return Ok(Some(notification));
        }
        self.progress();
        self.take_notification()
    }

    /// The next notification, on any executor. Dropping the future loses none.
    pub fn next_notification(
        &self,
    ) -> impl Future<Output = Result<Notification>> + Send + Unpin + '_ {
        let mut sleeper = Sleeper::new(&self.node.inbox);
        std::future::poll_fn(move |context| {
            loop {
                if let Some(outcome) = self.take_notification().transpose() {
                    return Poll::Ready(outcome);
                }
                if sleeper.register(context.waker()) {
                    self.hand_back();
                    return Poll::Pending;
                }
            }
        })
    }

    /// Whether it has been closed, or belongs to the parent process.
    pub fn is_closed(&self) -> bool {
        self.node.check_open().is_err()
    }

    /// The counters and rails of each open connection.
    pub fn stats(&self) -> Vec<PeerStats> {
        self.peers().iter().map(Peer::stats).collect()
    }

    /// Closes every peer and region, and stops listening. Closing twice is harmless.
    ///
    /// Running transfers end, and a warning is logged. [`drain`](Self::drain) waits for them.
    ///
    /// # Errors
    /// As for [`Peer::close`].
    pub fn close(&self) -> Result<()> {
        if self.node.is_inherited() {
            return Ok(());
        }
        self.node.mailbox.stop();
        let thread = lock(&self.thread).take();
        // A waker may drop the engine on its own thread.
        if let Some(thread) =
            thread.filter(|thread| thread.thread().id() != std::thread::current().id())
        {
            let _ = thread.join();
        }
        self.node.close(&engine_closed());
        self.node.loans.recall(Scope::All)
    }

    #[inline]
    fn take_notification(&self) -> Result<Option<Notification>> {
        self.node.check_open()?;
        if !self.node.config.options.notifications {
            return Err(Error::new(
                ErrorKind::Unsupported,
                "this engine has notifications switched off",
            ));
        }
        Ok(self.node.inbox.pop())
    }

    fn drive_peers(&self, effort: Effort) -> bool {
        let peers = self.node.peers();
        let busy = peers
            .iter()
            .filter(|peer| peers.len() <= FEW_PEERS || peer.signals.is_hot.load(Relaxed));
        busy.fold(false, |worked, peer| peer.progress(effort) | worked)
    }

    fn hand_back(&self) {
        self.node.peers().iter().for_each(|peer| peer.hand_back());
    }
}

/// What only faces need.
#[doc(hidden)]
impl Engine {
    /// Makes a region of memory that is given by address.
    ///
    /// Where that lies in memory from [`allocate`](Self::allocate), peers on this host map it if
    /// they could reach the whole allocation anyway: because the allocated region is open under a
    /// name that is not secret, or because this region and its siblings (`base#...`) cover it.
    ///
    /// # Safety
    /// The memory stays valid until the region is closed or, if it has an owner, while that lives.
    pub unsafe fn register_raw(
        &self,
        name: &str,
        memory: RawMemory,
        access: Access,
    ) -> Result<Region> {
        self.node.check_name(name)?;
        let mut region = memory.locate(self.node.next_id(), name)?;
        region.memory.segment = self.node.allocations.holding(&region.memory);
        self.publish(region, access)
    }

    /// Host memory for the local side of transfers. No peer finds it, no NIC is told of it, and it
    /// needs no `close`.
    ///
    /// # Safety
    /// The memory stays valid until every transfer that uses it has ended.
    pub unsafe fn borrow(&self, address: *mut u8, len: u64) -> Region {
        let core =
            RegionCore::new(self.node.next_id(), "", host_memory(address, len), Keeper::Caller);
        Region { core: Arc::new(core), node: self.node.clone() }
    }

    /// Blocks only to resolve a host name.
    pub fn start_connect(&self, address: &str, options: ConnectOptions) -> Result<Connecting> {
        self.node.check_open()?;
        let (host, Some(port)) = split_address(address)? else {
            return Err(Error::invalid(format!(
                "the address {address:?} has no port; write host:port or [v6]:port"
            )));
        };
        if options.label.len() > MAX_LABEL {
            return Err(Error::invalid(format!("a label has at most {MAX_LABEL} bytes")));
        }
        let devices = options.devices.as_deref().map(DeviceList::parse).transpose();
        let devices = devices.map_err(|cause| Error::invalid(cause.to_string()))?;
        let name = crate::text::join_address(&host, port);
        let addresses = resolve(&host, port).map_err(|cause| {
            Error::new(ErrorKind::PeerLost, format!("cannot connect to {name}: {cause}"))
        })?;
        let token = options
            .token
            .or_else(|| self.node.config.token.clone())
            .filter(|token| !token.is_empty());
        let limit =
            options.timeout.unwrap_or(self.node.config.timeout).min(crate::settings::FOR_EVER);
        let attempt = Arc::<Attempt>::default();
        let request = Request {
            attempt: attempt.clone(),
            label: options.label,
            devices,
            token: token.clone(),
        };
        self.node.mailbox.dial(Dial {
            name,
            addresses,
            token,
            limit,
            purpose: Purpose::Connect(request),
        });
        Ok(Connecting { node: self.node.clone(), attempt })
    }

    /// The counters of all peers, closed ones too.
    pub fn totals(&self) -> Counters {
        self.node.totals()
    }

    /// One turn of progress on every busy peer. True if it found work.
    pub fn progress(&self) -> bool {
        self.drive_peers(Effort::Polling)
    }

    /// Drives progress until `ready`, which watches something that no event announces.
    pub fn wait_until(
        &self,
        timeout: Option<Duration>,
        mut ready: impl FnMut() -> bool,
    ) -> Result<()> {
        let mut nap = Duration::from_micros(20);
        let sleep = |left: Option<Duration>| {
            self.hand_back();
            std::thread::sleep(left.map_or(nap, |left| left.min(nap)));
            nap = (nap + nap / 4).min(Duration::from_millis(2));
        };
        let outcome = || if ready() { Some(Ok(())) } else { self.node.check_open().err().map(Err) };
        let turn = || self.drive_peers(Effort::Waiting);
        drive(timeout, IDLE_SPIN, outcome, turn, sleep).unwrap_or_else(|| {
            Err(Error::new(
                ErrorKind::Timeout,
                format!("still waiting after {:?}", timeout.unwrap_or_default()),
            ))
        })
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        if self.node.is_inherited() {
            // The thread and the devices are the parent's.
            std::mem::forget((self.node.clone(), self.thread.get_mut().map(Option::take).ok()));
        } else if let Err(error) = self.close() {
            tracing::warn!("{error}");
        }
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Engine").field("address", &self.address()).finish()
    }
}
