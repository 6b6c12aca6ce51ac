//! The ways into a connection: a caller's request, a turn of progress, and a tick.
//!
//! A panic in any of them ends this connection and no other.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, MutexGuard};
use std::task::Waker;
use std::time::Duration;

use ferrywire_sys::sync::lock;
use ferrywire_transport::Sleep;

use super::copies::contain;
use super::duty::Helper;
use super::handover::pending;
use super::locked::{Found, Locked, RailAccess};
use super::outbound::Occasion;
use super::slots::RailGuard;
use super::state::{Connection, Cooling, Core};
use crate::copier;
use crate::error::{Cause, Error, ErrorKind, Result};
use crate::rail::Turn;
use crate::runtime::wait::{SPIN, drive, park, thread_waker};
use crate::session::{CREDIT_STEP, RailIndex, Session};
use crate::stats::{Counters, PeerStats};
use crate::wire::control::OperationId;
use crate::wire::frame::charge;

/// This much effort between two looks tells a worker that another thread drives the connection.
pub(crate) const DRIVEN: u32 = 8;
/// Threads that only submit could keep every poller off the locks, so one submission in this many
/// takes a turn itself while half as many are running. More often would keep a backlog from
/// forming, and so from sharing system calls.
const SUBMISSIONS_PER_TURN: u32 = 2048;
/// Behind this many ordered frames, further ones are sent several at a time. A peer may delay its
/// answers to 64.
const MANY_UNANSWERED: usize = 96;
/// No descriptor announces what ends a hold.
const HOLD_POLL: Duration = Duration::from_millis(2);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Effort {
    /// The caller will be back at once.
    Waiting,
    /// The caller may not be back for a long time.
    Polling,
}

impl Connection {
    /// Runs `action` on the session, and then does what that has left to be done. `None` after a
    /// panic.
    pub fn with<T>(self: &Arc<Self>, action: impl FnOnce(&mut Session) -> T) -> Option<T> {
        let entered = self.enter(|found| {
            let mut locked = self.lock(found);
            let value = action(&mut locked.core.session);
            locked.finish(Occasion::Other);
            value
        });
        entered.0
    }

    /// Starts an operation. Also says whether every frame has left.
    #[inline(always)]
    pub fn submit<T>(
        self: &Arc<Self>,
        action: impl FnOnce(&mut Session) -> Result<T>,
    ) -> Result<(T, bool)> {
        let (submitted, found) = self.enter(|found| {
            let mut locked = self.locked(lock(&self.core), None, found);
            locked.prepare();
            let core = &mut *locked.core;
            let submitted = action(&mut core.session);
            core.submissions = core.submissions.wrapping_add(1);
            let is_backed_up = core.session.unanswered_frames() >= MANY_UNANSWERED;
            let takes_turn = core.submissions.is_multiple_of(SUBMISSIONS_PER_TURN)
                && core.session.running() >= u64::from(SUBMISSIONS_PER_TURN / 2);
            locked.finish(if is_backed_up { Occasion::Backlog } else { Occasion::Submission });
            if takes_turn {
                // One read may not hold the answers to so many.
                (0..8).for_each(|_| self.take_turn(true, true, found));
            }
            submitted
        });
        match submitted.unwrap_or_else(|| Err(self.bug())) {
            Ok(value) => Ok((value, !found.has_unsent)),
            Err(error) => Err(error.about(&self.identity.address)),
        }
    }

    /// Asks the session something that changes nothing.
    pub fn inspect<T>(&self, question: impl FnOnce(&Session) -> T) -> T {
        question(&lock(&self.core).session)
    }

    pub fn is_copying(&self) -> bool {
        lock(&self.core).copies > 0
    }

    pub fn counters(&self) -> Counters {
        let mut counters = self.inspect(Session::counters);
        self.add_direct(&mut counters);
        counters
    }

    pub fn stats(&self) -> PeerStats {
        let mut stats = match self.node.is_inherited() {
            false => self.inspect(|session| session.stats(self.node.clock.now())),
            true => PeerStats {
                address: self.identity.address.clone(),
                transport: self.transport.get().map_or("", |name| name),
                counters: Default::default(),
                latency: Default::default(),
                oldest: Duration::ZERO,
                rails: Vec::new(),
            },
        };
        self.add_direct(&mut stats.counters);
        stats
    }

    /// Leaves the driving to a worker, which wakes `waker` when the operation ends. False if it has.
    pub fn wake_at_end(self: &Arc<Self>, id: OperationId, waker: &Waker) -> bool {
        let entered = self.enter(|found| {
            let mut locked = self.lock(found);
            let core = &mut *locked.core;
            // After a panic, every operation ends with the last copy.
            let abandoned = core.abandoned.iter_mut().flatten().next();
            let is_running = abandoned.map(|(_, wakers)| wakers.push(waker.clone())).is_some()
                || core.session.wake_at_end(id, waker)
                || core.wake_after_drops(waker);
            locked.finish(Occasion::Other);
            is_running
        });
        let is_running = entered.0.unwrap_or(false);
        if is_running {
            self.hand_back();
        }
        is_running
    }

    /// Drives the connection until `outcome` gives that of operation `id`, or `limit` has passed.
    #[inline]
    pub fn wait_for<T>(
        self: &Arc<Self>,
        id: OperationId,
        limit: Option<Duration>,
        outcome: impl FnMut() -> Option<T>,
    ) -> Option<T> {
        let sleep = |left| {
            if self.wake_at_end(id, &thread_waker()) {
                park(left);
            }
        };
        drive(limit, SPIN, outcome, || self.progress(Effort::Waiting), sleep)
    }

    pub fn notification_taken(self: &Arc<Self>, len: usize) {
        if self.taken.fetch_add(charge(len), Relaxed) + charge(len) >= CREDIT_STEP {
            let amount = self.taken.swap(0, Relaxed);
            self.with(|session| session.return_notification_credit(amount));
        }
    }

    /// A caller's share of the work. True if it found any.
    #[inline]
    pub fn progress(self: &Arc<Self>, effort: Effort) -> bool {
        let worked = self.turn(true).work | self.copy_step();
        let weight = if effort == Effort::Waiting { DRIVEN } else { 1 + 2 * u32::from(worked) };
        self.signals.effort.store(self.signals.effort.load(Relaxed).wrapping_add(weight), Relaxed);
        worked
    }

    /// Does the pending work, and polls the rails that no other thread has.
    #[inline]
    pub fn turn(self: &Arc<Self>, foreground: bool) -> Found {
        self.enter(|found| self.take_turn(foreground, false, found)).1
    }

    /// A turn that sees what has arrived, though another thread is polling.
    pub fn catch_up(self: &Arc<Self>) {
        self.enter(|found| self.take_turn(false, true, found));
    }

    /// If it `insists`, it waits for rails that another thread has.
    #[inline(always)]
    fn take_turn(self: &Arc<Self>, foreground: bool, insists: bool, found: &mut Found) {
        let flags =
            self.handover.take(pending::SESSION | pending::INPUTS | pending::SWEEP | pending::TICK);
        if flags != 0 || self.is_holding.load(Relaxed) {
            self.do_pending(flags, found);
        }
        let turn = Turn { sweep: flags & pending::SWEEP != 0, foreground };
        if turn.sweep && !foreground {
            // A worker that has just woken answers first, as a sweep's system calls are slow.
            self.serve_rails(Turn { sweep: false, ..turn }, insists, found);
        }
        self.serve_rails(turn, insists, found);
        if turn.sweep {
            // It has drained the doorbells, and a worker may have let go of them meanwhile.
            self.heat();
        }
    }

    #[inline(always)]
    fn serve_rails(self: &Arc<Self>, turn: Turn, insists: bool, found: &mut Found) {
        for index in self.slots.indices() {
            let slot = self.slots.get(index);
            if (turn.sweep || slot.is_polled()) && slot.duty.helper().is_none() {
                self.serve_rail(index, turn, insists, found);
            }
        }
    }

    /// A helper's turn over its own rails. `None` if it has none left.
    pub fn help(self: &Arc<Self>, helper: Helper, sweep: bool) -> Option<Found> {
        let (has_rails, found) = self.enter(|found| {
            found.helper = Some(helper);
            let mut has_rails = false;
            for index in self.slots.indices() {
                let duty = &self.slots.get(index).duty;
                if duty.helper() != Some(helper) {
                    continue;
                }
                has_rails = true;
                self.serve_rail(index, Turn { sweep, foreground: false }, false, found);
                if duty.take_request(helper) {
                    self.lock(found).finish(Occasion::Other);
                }
            }
            has_rails
        });
        (has_rails != Some(false)).then_some(found)
    }

    #[inline(always)]
    fn serve_rail(
        self: &Arc<Self>,
        index: RailIndex,
        turn: Turn,
        insists: bool,
        found: &mut Found,
    ) {
        // A second read follows at once when the first has only opened a frame.
        for sweep in [turn.sweep, false] {
            if !self.poll_rail(index, Turn { sweep, ..turn }, insists, found) {
                break;
            }
        }
    }

    #[inline(never)]
    fn do_pending(self: &Arc<Self>, flags: u32, found: &mut Found) {
        let mut locked = self.lock(found);
        locked.core.session.handle_late_acks();
        if flags & pending::INPUTS != 0 {
            locked.run_actions();
            locked.take_inputs();
        }
        if flags & pending::SWEEP != 0 {
            locked.core.session.handle_sweep();
            locked.mark_polled();
        }
        if flags & pending::TICK != 0 {
            locked.tick();
        } else if self.is_holding.load(Relaxed) {
            locked.review_pause();
        }
        locked.finish(Occasion::Other);
    }

    /// True if it has read the start of a frame's bulk.
    #[inline(always)]
    fn poll_rail(
        self: &Arc<Self>,
        index: RailIndex,
        turn: Turn,
        insists: bool,
        found: &mut Found,
    ) -> bool {
        let slot = self.slots.get(index);
        let Some(mut guard) = (if insists { Some(slot.lock()) } else { slot.try_lock_to_poll() })
        else {
            found.is_contended = true;
            return false;
        };
        let Some(rail) = guard.as_deref_mut() else { return false };
        rail.poll(turn.sweep);
        let was_in_bulk = rail.intake.is_in_bulk();
        // Bulk lands as it is read, and a frame only once it is handled.
        let has_paused = was_in_bulk && self.is_tick_overdue();
        let is_holding = self.is_holding.load(Relaxed);
        let started = self.start_timing(rail.expects_bulk());
        let count = if has_paused || is_holding { 0 } else { rail.read() };
        self.end_timing(index, started, count);
        found.activity |= count > 0;
        found.work |= count > 0 && was_in_bulk;
        let has_news =
            if is_holding { rail.completed > 0 || rail.failure.is_some() } else { rail.has_news() };
        if !has_news && !has_paused {
            self.flush(index, rail, Occasion::Poll(index, turn), found);
            return false;
        }
        self.handle_news(index, guard, turn, found)
    }

    #[inline(never)]
    fn handle_news(
        self: &Arc<Self>,
        index: RailIndex,
        rail: RailGuard<'_>,
        turn: Turn,
        found: &mut Found,
    ) -> bool {
        // The rail stays locked if the session is free. Otherwise the locks are taken in their order.
        let mut held = Some((index, rail));
        let core = self.core.try_lock().unwrap_or_else(|busy| {
            drop(busy);
            held = None;
            lock(&self.core)
        });
        let mut locked = self.locked(core, held, found);
        locked.prepare();
        locked.take_in(index);
        let is_in_bulk = locked.rails.hold(index).is_some_and(|rail| rail.intake.is_in_bulk());
        let occasion = locked.answer_ahead(index, turn);
        locked.finish(occasion);
        is_in_bulk
    }

    /// Copies one step of a mapped transfer. True if there was one.
    #[inline]
    pub fn copy_step(self: &Arc<Self>) -> bool {
        self.has_cpu_copies() && self.copy_next()
    }

    fn copy_next(self: &Arc<Self>) -> bool {
        let entered = self.enter(|found| {
            let claims = self.cpu_copies.claim(copier::step_size);
            if claims.is_empty() {
                self.handover.take(pending::COPIES);
                if !self.cpu_copies.is_empty() {
                    self.request(pending::COPIES);
                }
                return false;
            }
            let outcomes = contain(&claims, || copier::copy_claims(&claims));
            for (id, copied) in
                claims.into_iter().zip(outcomes).filter_map(|(claim, it)| claim.finish(it))
            {
                let mut locked = self.lock(found);
                locked.mapped_copy_ended(id, copied);
                locked.finish(Occasion::Other);
            }
            true
        });
        entered.0.unwrap_or(false)
    }

    /// Keeps a cold connection's time. A hot one's is kept by its next turn.
    pub fn tick(self: &Arc<Self>) {
        if self.is_hot() { self.request(pending::TICK) } else { self.tick_now() }
    }

    pub fn tick_now(self: &Arc<Self>) {
        self.enter(|found| self.do_pending(pending::TICK, found));
    }

    /// This process was stopped, and runs again.
    pub fn resumed(self: &Arc<Self>) {
        self.enter(|found| {
            let mut locked = self.lock(found);
            locked.hold_after_pause();
            locked.finish(Occasion::Other);
        });
    }

    /// Makes the connection cold, once `arm` has had each link's descriptors.
    pub fn cool(self: &Arc<Self>, mut arm: impl FnMut(&Sleep)) -> Cooling {
        let mut all = Sleep::default();
        let arm_rails = |_: &mut Found| {
            if self.is_holding.load(Relaxed) {
                all.at_most(HOLD_POLL);
                return true;
            }
            self.slots.indices().all(|index| {
                let Some(mut rail) = self.slots.get(index).try_lock() else { return false };
                rail.iter_mut().for_each(|rail| rail.prepare_sleep(&mut all));
                let is_idle = all.limit != Some(Duration::ZERO);
                // Under the rail's lock, as that keeps the descriptors open.
                if is_idle {
                    arm(&all);
                }
                all.readable.clear();
                all.writable.clear();
                is_idle
            })
        };
        match self.handover.cool(|| self.enter(arm_rails).0.unwrap_or(false)) {
            true => Cooling::Done(all.limit.filter(|limit| !limit.is_zero())),
            false => Cooling::HasWork,
        }
    }

    /// Runs `work`, contains its panic, and tells the workers what it found.
    #[inline(always)]
    fn enter<T>(self: &Arc<Self>, work: impl FnOnce(&mut Found) -> T) -> (Option<T>, Found) {
        let mut found = Found::default();
        let value = catch_unwind(AssertUnwindSafe(|| work(&mut found))).ok();
        if value.is_none() {
            self.end_after_panic();
        }
        if found.work {
            self.signals.work.store(self.signals.work.load(Relaxed).wrapping_add(1), Relaxed);
        }
        if found.activity && !self.is_hot() && !self.may_stay_cold() {
            self.heat();
        }
        (value, found)
    }

    /// Whether all that is to come will wake a worker anyway. Waking it now would take longer than
    /// the answer to a small request, and might take the core of the caller who waits for that.
    #[cold]
    pub(super) fn may_stay_cold(&self) -> bool {
        let is_watched = |index| {
            let slot = self.slots.get(index);
            slot.try_lock().is_some_and(|rail| {
                rail.as_ref().is_some_and(|rail| rail.keeps_its_wake_up(slot.is_polled()))
            })
        };
        !self.is_holding.load(Relaxed) && self.slots.indices().all(is_watched)
    }

    #[inline(always)]
    fn lock<'a>(self: &'a Arc<Self>, found: &'a mut Found) -> Locked<'a> {
        let mut locked = self.locked(lock(&self.core), None, found);
        locked.prepare();
        locked
    }

    #[inline(always)]
    fn locked<'a>(
        self: &'a Arc<Self>,
        core: MutexGuard<'a, Core>,
        held: Option<(RailIndex, RailGuard<'a>)>,
        found: &'a mut Found,
    ) -> Locked<'a> {
        let rails = RailAccess::new(&self.slots, held);
        Locked { connection: self, core, rails, found, deferred: None }
    }

    #[cold]
    fn end_after_panic(self: &Arc<Self>) {
        tracing::error!("{}", self.bug());
        let _ = catch_unwind(AssertUnwindSafe(|| {
            let mut found = Found::default();
            let mut locked = self.lock(&mut found);
            self.abandon(&mut locked);
            locked.finish(Occasion::Other);
        }));
    }

    /// Drops every link, which is the fence, and leaves every operation to fail.
    #[cold]
    fn abandon(&self, locked: &mut Locked<'_>) {
        self.core.clear_poison();
        if locked.core.abandoned.is_some() {
            return;
        }
        let why = self.bug();
        for index in self.slots.indices() {
            let rail = locked.rails.visit(index, Option::take);
            let _ = catch_unwind(AssertUnwindSafe(|| {
                rail.into_iter().for_each(|mut it| it.link.discard_on_drop())
            }));
        }
        let core = &mut *locked.core;
        core.abandoned = Some(core.session.handle_panic(&why));
        core.copies -= core.mapped.extract_if(|_, copy| copy.stop(&why)).count();
        locked.found.activity = true;
    }

    fn bug(&self) -> Error {
        let peer = &self.identity.address;
        let message = format!("the connection to peer {peer} failed; this is a bug in ferrywire");
        Error::new(ErrorKind::PeerLost, message).because(Cause::Bug).about(peer)
    }
}

impl Locked<'_> {
    /// The first step under the lock. It is apart from `locked`, as moving a guard costs nanoseconds.
    #[inline(always)]
    fn prepare(&mut self) {
        let connection = self.connection;
        if connection.core.is_poisoned() {
            connection.abandon(self);
        }
        if self.core.session.needs_time() {
            self.core.session.set_time(connection.node.clock.now());
        }
    }
}
