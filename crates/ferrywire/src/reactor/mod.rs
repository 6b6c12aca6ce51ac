//! The engine's one background thread: it shakes hands, keeps time, and drives the connections
//! that no caller is driving. It spins briefly after work, and then sleeps on descriptors.

mod busy;
mod greeting;
mod mailbox;
mod placement;
mod poller;

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use ferrywire_sys::{Fd, block_signals};
pub(crate) use greeting::{Dial, Purpose};
pub(crate) use mailbox::Mailbox;

use self::busy::{Busy, Need};
use self::greeting::Lobby;
use self::placement::Placement;
use self::poller::{Poller, Token};
use crate::connection::Connection;
use crate::node::{Node, engine_closed};
use crate::wait::{SPIN, Spinner, shares_core};
use crate::{Error, Result};

const TICK: Duration = Duration::from_millis(100);
/// While spinning, descriptors are looked at this often.
const POLL_EVERY: Duration = Duration::from_micros(100);

pub(crate) fn spawn(node: &Arc<Node>, listeners: Vec<Fd>) -> Result<JoinHandle<()>> {
    let cannot = |cause| Error::system("cannot start the engine's thread", cause);
    let poller = Poller::new(&node.mailbox).map_err(cannot)?;
    let mut reactor = Reactor {
        lobby: Lobby::new(node.clone(), listeners, &poller),
        node: node.clone(),
        poller,
        busy: Vec::new(),
        alarms: BinaryHeap::new(),
        next_tick: Instant::now(),
    };
    let serve = move || {
        block_signals();
        let why = match catch_unwind(AssertUnwindSafe(|| reactor.run())) {
            Ok(()) => engine_closed(),
            Err(_) => {
                let why = Error::closed("the engine's thread failed; this is a bug in ferrywire");
                tracing::error!("{why}");
                reactor.node.close(&why);
                why
            }
        };
        reactor.lobby.close(&why);
    };
    std::thread::Builder::new().name("ferrywire".into()).spawn(serve).map_err(cannot)
}

struct Reactor {
    node: Arc<Node>,
    poller: Poller,
    lobby: Lobby,
    busy: Vec<Busy>,
    /// When cold connections' links want a turn, by the connection's serial.
    alarms: BinaryHeap<Reverse<(Instant, u64)>>,
    next_tick: Instant,
}

impl Reactor {
    fn run(&mut self) {
        let (mut spinner, mut next_poll) = (Spinner::new(SPIN), Instant::now());
        let (mut placement, mut is_tired) = (Placement::default(), false);
        while !self.node.mailbox.is_stopping() {
            let now = Instant::now();
            self.read_mail(now);
            self.keep_time(now);
            let need = self.drive(now, is_tired);
            is_tired = false;
            match need {
                Need::Work => spinner.reset(),
                Need::Spin => {
                    is_tired = !spinner.pause();
                    if shares_core() {
                        placement.step_aside(now);
                    }
                }
                Need::Sleep(until) => {
                    let alarm = self.alarms.peek().map(|Reverse((at, _))| *at);
                    let until = until.into_iter().chain(alarm).fold(self.next_tick, Instant::min);
                    self.poll(until.saturating_duration_since(now));
                    spinner.reset();
                    continue;
                }
            }
            if now >= next_poll {
                next_poll = now + POLL_EVERY;
                self.poll(Duration::ZERO);
            }
        }
    }

    fn read_mail(&mut self, now: Instant) {
        let Some(mail) = self.node.mailbox.collect() else { return };
        self.busy.extend(mail.stirred.into_iter().map(|driver| Busy::new(driver, now)));
        mail.dials.into_iter().for_each(|dial| self.lobby.dial(dial, &self.poller));
    }

    fn keep_time(&mut self, now: Instant) {
        while let Some(&Reverse((at, serial))) = self.alarms.peek()
            && at <= now
        {
            self.alarms.pop();
            self.stir(serial);
        }
        if now >= self.next_tick {
            let peers = self.node.peers();
            let timeouts = peers.iter().filter_map(|peer| peer.identity.timeout);
            let shortest = timeouts.fold(self.node.config.timeout, Duration::min);
            self.next_tick = now + (shortest / 10).clamp(TICK / 10, TICK);
            peers.iter().for_each(|peer| peer.tick());
            self.lobby.tick(now, &self.poller);
            self.node.loans.prune();
        }
    }

    fn stir(&self, serial: u64) {
        let peers = self.node.peers();
        if let Ok(index) = peers.binary_search_by_key(&serial, |peer| peer.serial) {
            peers[index].signals.wants_sweep.store(true, std::sync::atomic::Ordering::Relaxed);
            peers[index].stir();
        }
    }

    /// Gives each hot connection its due, and says what the most pressing one needs next.
    fn drive(&mut self, now: Instant, is_tired: bool) -> Need {
        let mut most = Need::Sleep(None);
        self.busy.retain_mut(|busy| {
            let need = busy.attend(now, is_tired, &self.poller).unwrap_or_else(|alarm| {
                self.alarms.extend(alarm.map(|limit| Reverse((now + limit, busy.driver.serial))));
                Need::Sleep(None)
            });
            most = most.or(need);
            need != Need::Sleep(None)
        });
        most
    }

    fn poll(&mut self, limit: Duration) {
        let limit =
            if limit.is_zero() || self.node.mailbox.begin_sleep() { limit } else { Duration::ZERO };
        let ready = self.poller.wait(limit);
        self.node.mailbox.end_sleep();
        for token in ready {
            match token {
                Token::Mailbox => self.node.mailbox.silence(),
                Token::Resumed => {
                    self.node.peers().iter().for_each(|peer| peer.with(Connection::resumed));
                }
                Token::Listener(index) => self.lobby.accept(index, &self.poller),
                Token::Greeting(key) => self.lobby.advance(key, &self.poller),
                Token::Peer(serial) => self.stir(serial),
            }
        }
    }
}
