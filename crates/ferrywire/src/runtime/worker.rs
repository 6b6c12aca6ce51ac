//! The threads that drive the connections that no caller is driving.
//!
//! The main worker also shakes hands, keeps time and watches the cold connections. A worker that
//! several peers keep busy passes one to another worker, which starts if need be and hands the
//! connection back when it cools. One whose single peer is too much has others help with that peer's
//! rails. Each spins briefly after work, and then sleeps.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use ferrywire_sys::sync::{lock, read};
use ferrywire_sys::{Fd, block_signals};

use super::acceptor::Acceptor;
use super::closing::close_engine;
use super::connection::{Connection, Cooling, Helper, Node};
use super::helping::Helping;
use super::hot::{Hot, Need};
use super::mailbox::{Mail, Mailbox};
use super::node::engine_closed;
use super::placement::Placement;
use super::poller::{Poller, Token};
use super::wait::{SPIN, Spinner, is_crowded, shares_core};
use crate::error::{Cause, Error, Result};

const TICK: Duration = Duration::from_millis(100);
/// While spinning, descriptors are looked at this often.
const POLL_EVERY: Duration = Duration::from_micros(100);
/// A request that comes after this much sleep is unlikely to have another right behind it.
const LONG_SLEEP: Duration = Duration::from_micros(100);
/// A worker weighs its load this often, and is overloaded if it worked for three quarters of it.
const WEIGH_EVERY: Duration = Duration::from_millis(2);

pub(crate) fn start_main_worker(node: &Arc<Node>, listeners: Vec<Fd>) -> Result<()> {
    start(node, 0, Some(listeners))
        .map_err(|cause| Error::system("cannot start the engine's thread", cause))
}

/// Does nothing if that worker runs already.
fn start(node: &Arc<Node>, number: usize, listeners: Option<Vec<Fd>>) -> io::Result<()> {
    let mut threads = lock(&node.threads);
    let mailbox = &node.mailboxes[number];
    if read(&mailbox.event).is_some() || mailbox.is_stopping() {
        return Ok(());
    }
    mailbox.open_event()?;
    let spawned = Poller::new(mailbox).and_then(|poller| {
        let now = Instant::now();
        let acceptor = listeners.map(|listeners| Acceptor::new(node.clone(), listeners, &poller));
        let worker = Worker {
            node: node.clone(),
            number,
            poller,
            acceptor,
            hot: Vec::new(),
            helping: Vec::new(),
            alarms: BinaryHeap::new(),
            next_tick: now,
            weighed_at: now,
            worked: Duration::ZERO,
        };
        let name = if number == 0 { "ferrywire".to_owned() } else { format!("ferrywire-{number}") };
        std::thread::Builder::new().name(name).spawn(move || worker.run_to_end())
    });
    threads.push(spawned.inspect_err(|_| mailbox.close_event())?);
    Ok(())
}

/// Starts the least loaded worker that neither holds a connection nor helps with it yet.
fn recruit(node: &Arc<Node>, holder: usize, taken: &[Helper]) -> Option<Helper> {
    let others = (0..node.mailboxes.len()).filter(|&number| number != holder);
    let free = others.filter_map(Helper::new).filter(|helper| !taken.contains(helper));
    let helper = free.min_by_key(|helper| node.mailboxes[helper.number()].load.load(Relaxed))?;
    start(node, helper.number(), None).ok().map(|()| helper)
}

struct Worker {
    node: Arc<Node>,
    number: usize,
    poller: Poller,
    /// Only the main worker has one.
    acceptor: Option<Acceptor>,
    hot: Vec<Hot>,
    helping: Vec<Helping>,
    /// When cold connections' links want a turn, by the connection's serial.
    alarms: BinaryHeap<Reverse<(Instant, u64)>>,
    next_tick: Instant,
    weighed_at: Instant,
    /// The time since then that went into work.
    worked: Duration,
}

impl Worker {
    fn mailbox(&self) -> &Mailbox<Connection> {
        &self.node.mailboxes[self.number]
    }

    /// A connection contains its own panics, so one that gets here is in what all peers share.
    fn run_to_end(mut self) {
        block_signals();
        let mut why = engine_closed();
        if catch_unwind(AssertUnwindSafe(|| self.run())).is_err() {
            why = Error::closed("the engine's thread failed; this is a bug in ferrywire")
                .because(Cause::Bug);
            tracing::error!("{why}");
            self.node.mailboxes.iter().for_each(Mailbox::stop);
            let _ = catch_unwind(AssertUnwindSafe(|| close_engine(&self.node, &why)));
        }
        match &mut self.acceptor {
            Some(acceptor) => acceptor.close(&why),
            None => drop(self.mailbox().close()),
        }
    }

    fn run(&mut self) {
        let mut spinner = Spinner::new(SPIN);
        let mut placement = Placement::default();
        let mut next_poll = Instant::now();
        let mut working_since = None;
        let mut has_spun = false;
        let mut had_long_sleep = false;
        while !self.mailbox().is_stopping() {
            let now = Instant::now();
            self.worked += working_since.take().map_or(Duration::ZERO, |since| now - since);
            self.read_mail(now);
            self.keep_time(now);
            match self.serve(now, std::mem::take(&mut has_spun)) {
                Need::Work => {
                    working_since = Some(now);
                    spinner.reset();
                }
                Need::Spin => {
                    has_spun = !spinner.pause();
                    if is_crowded(now) {
                        self.node.crowding.report(self.node.clock.now());
                        // The thread that waits for its answer may need this core.
                        has_spun |= had_long_sleep;
                    }
                    if shares_core() {
                        placement.leave_shared_core(now);
                    }
                }
                need => {
                    self.poll(self.wake_time(need, now).saturating_duration_since(now));
                    had_long_sleep = now.elapsed() >= LONG_SLEEP;
                    spinner.reset();
                    continue;
                }
            }
            if now >= next_poll {
                next_poll = now + POLL_EVERY;
                self.poll(Duration::ZERO);
                self.share_load(now);
            }
        }
    }

    fn wake_time(&self, need: Need, now: Instant) -> Instant {
        let backoff = if let Need::Sleep(until) = need { Some(until) } else { None };
        let alarm = self.alarms.peek().map(|Reverse((at, _))| *at);
        let latest =
            if self.acceptor.is_some() { self.next_tick } else { now + Duration::from_secs(3600) };
        backoff.into_iter().chain(alarm).fold(latest, Instant::min)
    }

    fn read_mail(&mut self, now: Instant) {
        let Some(mail) = self.mailbox().collect() else { return };
        for mail in mail {
            match (mail, &mut self.acceptor) {
                (Mail::Hot(connection), _) => self.hot.push(Hot::new(connection, now)),
                (Mail::Help(connection), _) => self.start_helping(connection, now),
                (Mail::Dial(dial), Some(acceptor)) => acceptor.dial(dial, &self.poller),
                (Mail::Surveyed(key), Some(acceptor)) => acceptor.advance(key, &self.poller),
                (_, None) => {}
            }
        }
    }

    fn start_helping(&mut self, connection: Arc<Connection>, now: Instant) {
        if !self.helping.iter().any(|known| Arc::ptr_eq(&known.connection, &connection)) {
            let helper = Helper::new(self.number);
            self.helping.extend(helper.map(|helper| Helping::new(connection, helper, now)));
        }
    }

    fn load(&self) -> usize {
        self.hot.len() + self.helping.len()
    }

    fn keep_time(&mut self, now: Instant) {
        while let Some(&Reverse((at, serial))) = self.alarms.peek()
            && at <= now
        {
            self.alarms.pop();
            self.heat(serial);
        }
        if let Some(acceptor) = self.acceptor.as_mut().filter(|_| now >= self.next_tick) {
            let peers = self.node.peers();
            let timeouts = peers.iter().filter_map(|peer| peer.identity.timeout);
            let shortest = timeouts.fold(self.node.config.timeout, Duration::min);
            self.next_tick = now + (shortest / 10).clamp(TICK / 10, TICK);
            peers.iter().for_each(Connection::tick);
            acceptor.tick(now, &self.poller);
            self.node.loans.prune();
        }
    }

    fn heat(&self, serial: u64) {
        let peers = self.node.peers();
        if let Ok(index) = peers.binary_search_by_key(&serial, |peer| peer.serial) {
            peers[index].request_sweep();
        }
    }

    /// Gives each hot connection its due, and says what the most pressing one needs next.
    fn serve(&mut self, now: Instant, has_spun: bool) -> Need {
        let mut most = Need::Nothing;
        let load = self.load();
        self.helping.retain_mut(|helping| {
            let need = helping.serve(now, has_spun);
            most = most.or(need);
            need != Need::Nothing
        });
        self.hot.retain_mut(|hot| {
            hot.connection.review_spread(now, |taken| recruit(&self.node, self.number, taken));
            let need = hot.serve(now, has_spun);
            most = most.or(need);
            if need != Need::Nothing {
                return true;
            }
            let connection = &hot.connection;
            connection.recall_rails();
            if self.number != 0 {
                connection.move_to(0);
                return false;
            }
            match connection
                .cool(|sleep| self.poller.arm_all(sleep, Token::Peer(connection.serial)))
            {
                Cooling::Done(limit) => {
                    self.alarms
                        .extend(limit.map(|limit| Reverse((now + limit, connection.serial))));
                    false
                }
                Cooling::HasWork => {
                    most = most.or(Need::Spin);
                    true
                }
            }
        });
        if self.load() != load {
            self.mailbox().load.store(self.load(), Relaxed);
        }
        most
    }

    /// Passes a connection to the least loaded worker, if several keep this one busy.
    fn share_load(&mut self, now: Instant) {
        let period = now - self.weighed_at;
        if period < WEIGH_EVERY {
            return;
        }
        self.weighed_at = now;
        let is_overloaded = std::mem::take(&mut self.worked) >= period * 3 / 4;
        let last_busy = self.hot.iter().rposition(|hot| hot.has_worked);
        let busy = self
            .hot
            .iter_mut()
            .filter_map(|hot| std::mem::take(&mut hot.has_worked).then_some(()))
            .count();
        self.mailbox().load.store(self.load(), Relaxed);
        let loads = self.node.mailboxes.iter().map(|mailbox| mailbox.load.load(Relaxed)).zip(0..);
        let least = loads.min().filter(|&(load, _)| is_overloaded && load + 1 < busy);
        if let (Some((_, other)), Some(index)) = (least, last_busy)
            && start(&self.node, other, None).is_ok()
        {
            self.node.mailboxes[other].load.fetch_add(1, Relaxed);
            let connection = self.hot.swap_remove(index).connection;
            connection.recall_rails();
            connection.move_to(other);
        }
    }

    fn poll(&mut self, limit: Duration) {
        let may_sleep = !limit.is_zero() && self.mailbox().begin_sleep();
        let ready = self.poller.wait(if may_sleep { limit } else { Duration::ZERO });
        self.mailbox().end_sleep();
        for token in ready {
            match (token, &mut self.acceptor) {
                (Token::Mailbox, _) => self.mailbox().clear_event(),
                (Token::Peer(serial), _) => self.heat(serial),
                (Token::Resumed, _) => self.node.peers().iter().for_each(Connection::resumed),
                (Token::Listener(index), Some(acceptor)) => acceptor.accept(index, &self.poller),
                (Token::Handshake(key), Some(acceptor)) => acceptor.advance(key, &self.poller),
                (_, None) => {}
            }
        }
    }
}
