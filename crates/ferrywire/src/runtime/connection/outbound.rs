//! Putting what the session has to send on its rails, and releasing the locks.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use ferrywire_transport::Slices;

use super::handover::pending;
use super::locked::{Deferred, Found, Locked};
use super::state::{Connection, Input};
use crate::copier::{self, Job};
use crate::error::Error;
use crate::limits::STAGED_BATCH;
use crate::rail::{Rail, Source, Turn};
use crate::session::{Assignment, Ended, RailIndex, Route, SMALL, Started};
use crate::wire::frame::{MAX_PIECES, Table};

/// Chunks started in one go, which bounds how long the lock is held.
const BURST: usize = 256;

/// Why the session was locked.
#[derive(Clone, Copy)]
pub enum Occasion {
    /// A caller has started an operation.
    Submission,
    /// The same, behind many that have no answer yet. Those answers will bring a turn soon.
    Backlog,
    /// A turn has found something on this rail.
    Poll(RailIndex, Turn),
    Other,
}

impl Locked<'_> {
    /// Does all that the session has to do, and then unlocks it and sends.
    #[inline(always)]
    pub fn finish(mut self, occasion: Occasion) {
        self.run_session(occasion);
        let Self { connection, core, rails, found, deferred } = self;
        drop(core);
        if let Some((index, mut rail)) = rails.held {
            rail.iter_mut().for_each(|rail| connection.flush(index, rail, occasion, found));
        }
        if !rails.touched.is_empty() || deferred.is_some() {
            connection.follow_up(&rails.touched, deferred, occasion, found);
        }
    }

    /// Sends a turn's few answers before the session's own work, as the peer is waiting for them.
    /// Gives the occasion for [`Self::finish`].
    #[inline(always)]
    pub fn answer_ahead(&mut self, index: RailIndex, turn: Turn) -> Occasion {
        let occasion = Occasion::Poll(index, turn);
        // A fence must hold before it is acknowledged.
        let is_settled = !self.core.session.has_faults() && !self.core.session.has_actions();
        let Some(rail) =
            self.rails.hold(index).filter(|rail| is_settled && rail.is_quick_to_flush())
        else {
            return occasion;
        };
        self.connection.flush(index, rail, occasion, self.found);
        if rail.outbox.owes_urgent_acks() {
            // They wait for the caller's answer.
            self.connection.expect_send();
        }
        Occasion::Other
    }

    fn run_session(&mut self, occasion: Occasion) {
        loop {
            self.run_actions();
            if self.core.session.has_faults() {
                self.drop_faulty_rails();
                continue;
            }
            if self.core.session.has_ordered() {
                self.send_ordered();
            }
            if self.core.session.has_chunks() {
                self.send_chunks(occasion);
            }
            if !self.core.session.has_actions() && !self.core.session.has_faults() {
                break;
            }
        }
        if !self.core.orders.is_empty() {
            // Under the lock, which keeps them in order.
            self.connection.node.copier.start(std::mem::take(&mut self.core.orders));
        }
        self.publish();
        self.found.has_unsent |= !self.core.session.has_sent_all_ordered();
        if self.core.session.has_late_acks() {
            self.connection.request(pending::SESSION);
        }
    }

    #[cold]
    fn drop_faulty_rails(&mut self) {
        self.found.activity = true;
        self.review_pause();
        if self.core.session.is_peer_leaving() {
            self.read_to_the_end();
        }
        self.core.session.set_time(self.connection.node.clock.now());
        self.core.session.drop_faulty_rails();
    }

    /// Ends the hold after a pause, if the sockets have shown whether the peer is still there.
    pub fn review_pause(&mut self) {
        if self.connection.is_tick_overdue() {
            self.hold_after_pause();
        }
        if self.core.session.is_holding() {
            let standings = self.standings();
            self.core.session.set_time(self.connection.node.clock.now());
            self.core.session.handle_standings(standings);
            self.run_actions();
        }
        let is_holding = self.core.session.is_holding();
        self.found.activity |= self.connection.is_holding.swap(is_holding, Relaxed) != is_holding;
    }

    #[inline(never)]
    fn send_ordered(&mut self) {
        while let Some((index, header, body)) = self.core.session.poll_ordered() {
            self.found.activity = true;
            self.rails.hold(index).into_iter().for_each(|rail| rail.outbox.push(header, body));
        }
        let settling = self.core.session.take_settling_rail().and_then(|it| self.rails.hold(it));
        if let Some(rail) = settling.filter(|rail| !rail.has_bulk_to_send()) {
            rail.flush();
            self.connection.note_sent(rail);
        }
    }

    #[inline(never)]
    fn send_chunks(&mut self, occasion: Occasion) {
        self.core.session.begin_chunks();
        for _ in 0..BURST {
            let Some(assignment) = self.core.session.poll_chunk() else { return };
            self.send_chunk(&assignment, occasion);
        }
        self.connection.request(pending::SESSION);
    }

    #[inline]
    fn send_chunk(&mut self, assignment: &Assignment, occasion: Occasion) {
        let session = &mut self.core.session;
        let &Assignment { rail: index, route, is_small, at, budget, .. } = assignment;
        // Waiting for one busy rail would keep the others idle.
        let is_spread = self.connection.is_spread();
        let waits = (is_small && !is_spread) || !session.may_stripe();
        let Some(rail) = (if waits { self.rails.hold(index) } else { self.rails.try_hold(index) })
        else {
            self.connection.ask_for_chunks(index);
            return session.handle_rail_busy(index);
        };
        // The next batch is gathered while the last one is sent.
        let most_queued = if route == Route::Staged { STAGED_BATCH } else { SMALL } as usize;
        if !is_small && route != Route::Native && rail.outbox.bytes() >= most_queued {
            rail.awaited_below = most_queued;
            return session.handle_rail_congested(index);
        }
        if !is_small && route == Route::Native && !rail.posts.has_room() {
            rail.awaits_posts = true;
            return session.handle_rail_congested(index);
        }
        let Some((local, data)) = session.source(assignment) else { return };
        let source = local.map_or(Source::Bytes(&data.bytes), Source::Region);
        let remote = &data.remote.description;
        let mut slices = data.blocks.slices(at, budget);
        let started = |slices: &Slices<'_>, pieces, frame_end| Started {
            bytes: budget - slices.budget(),
            next: slices.position(),
            pieces,
            frame_end,
        };
        let started = match (route, local) {
            (Route::Native, _) => {
                let provider = session.selected_transport().map_or(0, |choice| choice.provider);
                // An idle NIC starts at once, unless that would keep other threads waiting.
                let can_wait = !is_small && (is_spread || rail.posts.is_link_busy());
                // SAFETY: the blocks are in range, and a closing region waits for its posts or
                // drops the rail.
                unsafe {
                    match local.filter(|_| can_wait) {
                        Some(local) => {
                            let local = (local, provider);
                            rail.posts.push(data.direction, local, &data.remote, &mut slices)
                        }
                        None => rail.post(data.direction, (source, provider), remote, &mut slices),
                    }
                }
                started(&slices, 0, 0)
            }
            (Route::Staged, Some(region)) => {
                let region = region.clone();
                let pieces: Vec<_> =
                    slices.clone().take(MAX_PIECES).map(|it| (it.local, it.len)).collect();
                let mut table = Vec::new();
                Table::of_slices(data.addressed, &mut slices, &mut table);
                let started = started(&slices, pieces.len(), 0);
                let ticket = session.handle_chunk_gathering(assignment, &started);
                let input = move |outcome| Input::Gathered(ticket, table, outcome);
                // SAFETY: the blocks are in range.
                let order = unsafe {
                    self.order(copier::Queue::Outbound, Some(region), Job::Gather(pieces), input)
                };
                self.start_job(order);
                return self.note_work();
            }
            // SAFETY: the blocks are in range, a write that needs staging has another route, and an
            // operation on a closing region is stopped.
            _ => match unsafe { rail.request(data.direction, source, data.addressed, &mut slices) }
            {
                Ok(pieces) => started(&slices, pieces, rail.outbox.end()),
                Err(cause) => {
                    let failure = Error::system("cannot read the local region", cause);
                    return session.handle_chunk_failed(assignment, failure);
                }
            },
        };
        // The frame is on its way while the session records it.
        if matches!(occasion, Occasion::Submission | Occasion::Backlog) && rail.is_quick_to_flush()
        {
            rail.flush();
            self.connection.note_sent(rail);
        }
        session.handle_chunk_sent(assignment, &started);
        if let Some(cause) = rail.failure.take() {
            session.handle_rail_failed(index, cause.into());
        }
        if started.bytes > 0 {
            self.note_work();
        }
    }

    /// Shows callers what has ended, and pollers which rails matter.
    #[inline]
    fn publish(&mut self) {
        let Self { connection, core, deferred, found, .. } = self;
        if core.session.wants_stamp() {
            core.session.handle_stamp(connection.node.clock.now());
        }
        found.work |= !core.withholds_outcomes()
            && core.session.drain_ended(|Ended { completion, outcome, is_timed, wakers }| {
                let now = if is_timed { connection.node.clock.now() } else { Duration::ZERO };
                completion
                    .end(outcome.map_err(|error| error.about(&connection.identity.address)), now);
                if !wakers.is_empty() {
                    deferred.get_or_insert_default().wakers.append(wakers);
                }
            });
        if core.generation != core.session.rail_generation() {
            self.mark_polled();
        }
        if self.core.session.error().is_some() && self.core.copies == 0 {
            self.retire();
        }
    }

    /// A rail with bytes still to move is marked again when it is flushed.
    pub fn mark_polled(&mut self) {
        self.core.generation = self.core.session.rail_generation();
        let mut polled = 0;
        for index in self.connection.slots.indices() {
            let is_polled = self.core.session.wants_polling(index);
            self.connection.slots.get(index).set_polled(is_polled);
            polled += usize::from(is_polled);
        }
        self.connection.note_polled_rails(polled);
    }

    /// Until its last copy has ended, closing the engine has to wait for it.
    #[cold]
    fn retire(&mut self) {
        let connection = self.connection;
        let deferred = self.deferred.get_or_insert_default();
        for (completion, wakers) in self.core.abandoned.iter_mut().flat_map(std::mem::take) {
            if let (None, Some(why)) = (completion.outcome(), connection.ended.get()) {
                completion.end(Err(why.clone()), Duration::ZERO);
            }
            deferred.wakers.extend(wakers);
        }
        if !std::mem::replace(&mut self.core.is_retired, true) {
            let mut counters = self.core.session.counters();
            connection.add_direct(&mut counters);
            let connection = connection.clone();
            deferred
                .tasks
                .insert(0, Box::new(move || connection.node.retire_peer(&connection, &counters)));
        }
    }
}

impl Connection {
    /// Flushes the other rails that a guard has touched, and does what it has deferred.
    #[inline(never)]
    fn follow_up(
        self: &Arc<Self>,
        touched: &[RailIndex],
        deferred: Option<Box<Deferred>>,
        occasion: Occasion,
        found: &mut Found,
    ) {
        for &index in touched {
            match self.slots.get(index).try_lock() {
                Some(mut rail) => {
                    rail.iter_mut().for_each(|rail| self.flush(index, rail, occasion, found))
                }
                // It is marked as polled, so the next turn sends.
                None => found.has_unsent = true,
            }
        }
        if let Some(deferred) = deferred {
            deferred.tasks.into_iter().for_each(|task| task());
            self.wake(deferred.wakers);
        }
    }

    /// Sends what a rail holds. Only that rail's lock is needed.
    #[inline(always)]
    pub(super) fn flush(
        self: &Arc<Self>,
        index: RailIndex,
        rail: &mut Rail,
        occasion: Occasion,
        found: &mut Found,
    ) {
        match occasion {
            Occasion::Backlog if rail.gains_by_waiting() => return found.has_unsent = true,
            Occasion::Submission | Occasion::Backlog => rail.note_submission(),
            Occasion::Poll(polled, turn) if polled == index => rail.queue_acks(turn),
            _ => {}
        }
        if !rail.is_idle() {
            self.flush_busy(index, rail, found);
        }
    }

    fn flush_busy(self: &Arc<Self>, index: RailIndex, rail: &mut Rail, found: &mut Found) {
        let (slot, is_bulk) = (self.slots.get(index), rail.has_bulk_to_send());
        if is_bulk && slot.duty.helper() != found.helper {
            // That is work for the thread that polls this rail.
            slot.set_polled(true);
            found.activity = true;
            return found.has_unsent = true;
        }
        let started = self.start_timing(is_bulk);
        let sent = rail.flush();
        self.end_timing(index, started, sent);
        self.note_sent(rail);
        let has_unsent = rail.outbox.bytes() > 0;
        found.activity |= sent > 0 || rail.failure.is_some();
        found.work |= rail.was_bulk(sent);
        found.has_unsent |= has_unsent;
        if has_unsent || rail.intake.is_in_bulk() || rail.failure.is_some() {
            found.is_mid_frame = true;
            slot.set_polled(true);
        }
        if rail.has_made_room() {
            self.ask_for_chunks(index);
        }
    }
}
