//! Showing a rail's frames to the session, and moving the bytes that they ask for.
//!
//! Requests are answered in order. So while the copier has some of a rail's frames, later answers
//! queue behind those.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use ferrywire_transport::{self as transport, Standing};

use super::locked::Locked;
use super::state::{Input, LONGEST_GAP, Resume};
use crate::copier::{self, Job, Outcome, Output, Staging};
use crate::memory::{CopyFailure, RegionCore, try_copy};
use crate::rail::{Landing, Origin};
use crate::session::{MAX_WINDOW, RailIndex, Step};
use crate::wire::control::RailId;
use crate::wire::frame::{
    DELAYED_ACK, Header, Kind, Refusal, Repacking, Table, Verdict, Violation, Word,
};

/// Only a peer that ignores its window, and does not read the answers, makes this much wait.
const MOST_UNSENT: usize = 2 * MAX_WINDOW as usize;
/// Bounds the reading of what a dying link still holds.
const LAST_READS: usize = 4096;

/// The rail on which a frame came. It may be gone by the time that a copy ends.
#[derive(Clone, Copy)]
struct Via {
    index: Option<RailIndex>,
    id: RailId,
}

/// What is left to do for a frame, or `None` while the copier has it.
type Next<'a> = Option<Step<'a>>;

impl Locked<'_> {
    /// Tells the session all that a rail has to report.
    #[inline(always)]
    pub fn take_in(&mut self, index: RailIndex) {
        let Some(rail) = self.rails.hold(index) else { return };
        if rail.completed > 0 || rail.failure.is_some() {
            let completed = std::mem::take(&mut rail.completed);
            let failure = rail.failure.take();
            if completed > 0 {
                self.note_work();
                self.core.session.handle_posts_completed(index, completed);
                self.run_actions();
            }
            if let Some(cause) = failure {
                self.found.activity = true;
                return self.core.session.handle_rail_failed(index, cause.into());
            }
        }
        if self.connection.is_tick_overdue() {
            self.hold_after_pause();
        }
        if !self.core.session.is_holding()
            && let Err(violation) = self.handle_frames(index)
        {
            self.core.session.handle_violation(violation);
            // The rails must be gone before another of them is read.
            self.run_actions();
        }
    }

    /// This process was stopped, and runs again.
    #[cold]
    pub fn hold_after_pause(&mut self) {
        let connection = self.connection;
        let late = connection
            .node
            .clock
            .coarse_nanoseconds()
            .saturating_sub(connection.tick_due.load(Relaxed));
        // Other threads read no rail from now on, though the tick no longer seems overdue.
        connection.is_holding.store(true, Relaxed);
        connection.expect_tick();
        let standings = self.standings();
        self.core.session.set_time(connection.node.clock.now());
        self.core.session.handle_pause(Duration::from_nanos(late) + LONGEST_GAP, standings);
        connection.is_holding.store(self.core.session.is_holding(), Relaxed);
        self.found.activity = true;
    }

    pub fn standings(&mut self) -> Vec<(RailId, Standing)> {
        let mut standings = Vec::new();
        self.rails
            .visit_all(|_, rail| standings.extend(rail.link.standing().map(|it| (rail.id, it))));
        standings
    }

    /// Reads every rail to its end, as the peer is leaving.
    #[cold]
    pub fn read_to_the_end(&mut self) {
        for index in self.connection.slots.indices() {
            self.rails.hold(index).into_iter().for_each(|rail| rail.allow_last_reads());
            for _ in 0..LAST_READS {
                let Some(rail) = self.rails.hold(index).filter(|_| !self.core.session.is_holding())
                else {
                    break;
                };
                rail.poll(false);
                if rail.read() == 0 && !rail.has_news() {
                    break;
                }
                self.take_in(index);
            }
        }
    }

    #[inline]
    fn handle_frames(&mut self, index: RailIndex) -> Result<(), Violation> {
        // Handling a frame may end the connection, and with it the rail.
        while let Some(rail) = self.rails.hold(index).filter(|rail| rail.has_frames()) {
            let via = Via { index: Some(index), id: rail.id };
            self.found.activity = true;
            if rail.intake.is_in_bulk() {
                let Some((origin, landing)) = rail.intake.finish_bulk() else { break };
                self.found.work = true;
                self.bulk_ended(via, origin, landing);
                self.run_actions();
                continue;
            }
            let Some((header, inline)) = rail.intake.next_frame()? else { break };
            if rail.answers_at_once(header.kind) {
                self.connection.expect_send();
            }
            if rail.outbox.bytes() > MOST_UNSENT {
                return Err("requests without reading the answers");
            }
            // Only a link that borrows can have sent a frame without having said so.
            let is_exact = rail.outbox.bytes() == 0 || !rail.link.borrows();
            let session = &mut self.core.session;
            session
                .handle_stream_sent(index, if is_exact { rail.outbox.taken() } else { u64::MAX });
            self.found.work |= !matches!(header.kind, Kind::Ack | Kind::Ping)
                || (header.acks > 0 && session.running() > 0);

            let buffer = rail.intake.swap_buffer(Vec::new());
            let step = session.handle_frame(index, header, &buffer[inline]);
            let handled = step.and_then(|step| self.perform(via, header, step));
            if let Some(rail) = self.rails.hold(index) {
                rail.intake.swap_buffer(buffer);
                rail.intake.place_read_ahead();
            }
            handled?;
        }
        Ok(())
    }

    #[inline(always)]
    fn perform(&mut self, via: Via, header: Header, mut step: Step<'_>) -> Result<(), Violation> {
        loop {
            // A fence must hold before it is acknowledged.
            let dropping = self.core.dropping.len();
            self.run_actions();
            let next = match step {
                Step::Done => return Ok(()),
                Step::Reply(verdict) if self.core.dropping.len() > dropping => {
                    self.reply_after_drop(via, Resume::Decided(header, verdict));
                    return Ok(());
                }
                Step::Reply(verdict) => {
                    self.reply_in_turn(via, header, verdict);
                    return Ok(());
                }
                Step::Wait => {
                    self.with_rail(via, |rail| {
                        rail.intake.put_back(header);
                        rail.is_suspended = true;
                    });
                    self.note_suspended(via);
                    return Ok(());
                }
                Step::Write { table, payload: None, .. } => self.expect_write(via, table),
                Step::Write { table, payload: Some(payload), rest } => {
                    self.write(via, header, table, payload, rest)?
                }
                Step::Read(table) => self.read(via, header, table),
                Step::Data(payload) => self.land_data(via, header, payload),
                Step::Atomic(word) => self.apply(via, header, word),
                Step::Repack(request) => self.repack(via, header, &request),
                Step::Notify(data) => Some(Step::Reply(self.notify(data))),
                Step::Deliver(id, bytes) => {
                    self.deliver(id, bytes);
                    Some(Step::Reply(Ok(0)))
                }
            };
            let Some(next) = next else { return Ok(()) };
            step = next;
        }
    }

    #[inline]
    fn with_rail<T>(
        &mut self,
        via: Via,
        action: impl FnOnce(&mut crate::rail::Rail) -> T,
    ) -> Option<T> {
        self.rails.with(via.index?, action)
    }

    /// An ordered frame is taken only when no copy is ahead of it.
    #[inline(always)]
    fn reply_in_turn(&mut self, via: Via, header: Header, verdict: Verdict) {
        if header.kind.is_ordered() || self.with_rail(via, |rail| rail.copying == 0) != Some(false)
        {
            return self.reply(via, header, verdict);
        }
        // SAFETY: it touches no memory.
        unsafe { self.hand_to_copier(via, None, Job::Nothing, Resume::Decided(header, verdict)) };
    }

    /// Holds an answer back until the link that has just left its rail has been dropped.
    #[cold]
    fn reply_after_drop(&mut self, via: Via, reply: Resume) {
        let weight = self.pause_for(via, 0, true);
        if let Some(link) = self.core.dropping.last_mut() {
            link.answer = Some((via.id, weight, reply));
        }
    }

    /// Another thread has a frame of this rail. Gives the weight for [`Self::resume`].
    fn pause_for(&mut self, via: Via, bytes: u64, is_ordered: bool) -> u64 {
        self.core.session.handle_copy_started(via.id);
        let paused =
            self.with_rail(via, |it| (it.copy_started(bytes, is_ordered), it.is_suspended));
        let (weight, is_suspended) = paused.unwrap_or_default();
        if is_suspended {
            self.note_suspended(via);
        }
        weight
    }

    fn note_suspended(&mut self, via: Via) {
        let suspended = &mut self.core.suspended;
        suspended.extend(via.index.filter(|index| !suspended.contains(index)));
    }

    #[inline]
    fn reply(&mut self, via: Via, header: Header, verdict: Verdict) {
        self.with_rail(via, |rail| {
            rail.reply(verdict);
            if header.kind.is_ordered() && header.code & DELAYED_ACK != 0 {
                rail.outbox.delay_ack();
            }
        });
    }

    fn expect_write<'a>(&mut self, via: Via, table: Table<'_>) -> Next<'a> {
        let landing = landing(
            &self.connection.node.copier.staging,
            self.core.session.admit(&table, true),
            table.total,
        );
        // SAFETY: `admit` checked the range and the right, and a stage is as long as the table.
        self.with_rail(via, |rail| unsafe {
            rail.intake.expect(Origin::PeersWrite, table.total, landing, table.pieces())
        });
        Some(Step::Done)
    }

    #[inline(always)]
    fn write<'a>(
        &mut self,
        via: Via,
        header: Header,
        table: Table<'_>,
        payload: &[u8],
        rest: Option<&'a [u8]>,
    ) -> Result<Next<'a>, Violation> {
        let written = match self.core.session.admit(&table, true) {
            Ok(region) if region.needs_staging() => {
                let region = region.clone();
                match self.connection.node.copier.staging.take(&region, payload.len()) {
                    Ok(stage) => {
                        let job = Job::Scatter(table.pieces().collect(), stage.filled(payload));
                        let resume = rest.map_or(Resume::Reply(header), |rest| {
                            Resume::Written(header, rest.to_vec())
                        });
                        // SAFETY: `admit` checked the range and the right, and the stage is as long.
                        return Ok(unsafe { self.hand_to_copier(via, Some(region), job, resume) });
                    }
                    Err(cause) => Err(refusal(cause)),
                }
            }
            Ok(region) => {
                // SAFETY: `admit` checked the range and the right, and the payload is as long.
                unsafe { region.scatter(table.pieces(), payload.as_ptr()) }.map_err(refusal)
            }
            Err(why) => Err(why),
        };
        let written = written.map(|()| 0);
        rest.map_or(Ok(Step::Reply(written)), |rest| {
            self.core.session.handle_written(header.kind, rest, written)
        })
        .map(Some)
    }

    #[inline(always)]
    fn read<'a>(&mut self, via: Via, header: Header, table: Table<'_>) -> Next<'a> {
        let region = match self.core.session.admit(&table, false) {
            Ok(region) => region,
            Err(why) => return Some(Step::Reply(Err(why))),
        };
        if region.needs_staging() {
            let region = region.clone();
            // SAFETY: `admit` checked the range.
            return unsafe {
                self.hand_to_copier(
                    via,
                    Some(region),
                    Job::Gather(table.pieces().collect()),
                    Resume::Reply(header),
                )
            };
        }
        let sent = via.index.and_then(|index| {
            // SAFETY: `admit` checked the range, and that the region is open.
            self.rails.with(index, |rail| unsafe { rail.reply_with_data(region, table) })
        });
        Some(match sent {
            Some(Err(cause)) => Step::Reply(Err(refusal(cause))),
            _ => Step::Done,
        })
    }

    #[inline(always)]
    fn land_data<'a>(&mut self, via: Via, header: Header, payload: Option<&[u8]>) -> Next<'a> {
        let Some(index) = via.index else { return Some(Step::Done) };
        let staging = &self.connection.node.copier.staging;
        let (region, slices) = self.core.session.read_target(index).unzip();
        let region = region.ok_or(Refusal::Closed);
        let pieces = slices.into_iter().flatten().map(|block| (block.local, block.len));
        let Some(payload) = payload else {
            let total = header.bulk.into();
            let landing = landing(staging, region, total);
            // SAFETY: the blocks were checked against the region, which is open, and are as long.
            self.rails.with(index, |rail| unsafe {
                rail.intake.expect(Origin::OwnRead, total, landing, pieces)
            });
            return Some(Step::Done);
        };
        let landed = match region {
            Ok(region) if region.needs_staging() => match staging.take(region, payload.len()) {
                Ok(stage) => {
                    let landing =
                        Landing::Stage(region.clone(), stage.filled(payload), pieces.collect());
                    return self.bulk_ended(via, Origin::OwnRead, landing);
                }
                Err(cause) => Err(cause.into()),
            },
            Ok(region) => {
                // SAFETY: as above.
                unsafe { region.scatter(pieces, payload.as_ptr()) }.map_err(CopyFailure::Failed)
            }
            Err(_) => Err(CopyFailure::Closed),
        };
        if let Some(id) = self.core.session.handle_data_received(index) {
            self.core.session.handle_landed(id, landed.err());
        }
        Some(Step::Done)
    }

    /// All of a frame's payload has come.
    fn bulk_ended<'a>(&mut self, via: Via, origin: Origin, landing: Landing) -> Next<'a> {
        let resume = match origin {
            Origin::PeersWrite => Resume::Reply(Header::new(Kind::Write)),
            Origin::OwnRead => Resume::Landed(self.core.session.handle_data_received(via.index?)?),
        };
        let why = match landing {
            Landing::Region(_) => None,
            Landing::Nowhere(why) => Some(why),
            Landing::Stage(region, stage, pieces) => {
                // SAFETY: the pieces were checked when the landing was chosen, and fill the stage.
                return unsafe {
                    self.hand_to_copier(via, Some(region), Job::Scatter(pieces, stage), resume)
                };
            }
        };
        match resume {
            Resume::Landed(id) => {
                let failure = why.map(|why| match why {
                    Refusal::Closed => CopyFailure::Closed,
                    _ => transport::Error::failed("there is no room to stage it").into(),
                });
                self.core.session.handle_landed(id, failure);
            }
            _ => self.reply_in_turn(via, Header::new(Kind::Write), why.map_or(Ok(0), Err)),
        }
        Some(Step::Done)
    }

    #[inline(always)]
    fn apply<'a>(&mut self, via: Via, header: Header, word: Word) -> Next<'a> {
        let Word { offset, atomic, .. } = word;
        let verdict = match self.core.session.admit_word(&word) {
            Ok(region) if region.needs_staging() => {
                let region = region.clone();
                // SAFETY: `admit_word` checked the range, the alignment and the right.
                return unsafe {
                    self.hand_to_copier(
                        via,
                        Some(region),
                        Job::Atomic { offset, atomic },
                        Resume::Applied(header),
                    )
                };
            }
            // SAFETY: as above.
            Ok(region) => unsafe { region.apply(offset, atomic) }.map_err(refusal),
            Err(why) => Err(why),
        };
        self.core.session.handle_applied(verdict);
        Some(Step::Reply(verdict))
    }

    fn repack<'a>(&mut self, via: Via, header: Header, request: &Repacking<'_>) -> Next<'a> {
        let writes = header.kind == Kind::Unpack;
        match self.core.session.admit_repacking(request, writes) {
            Ok((buffer, parts)) => {
                let job = if writes { Job::Unpack(parts) } else { Job::Pack(parts) };
                // SAFETY: the ranges and the rights are checked, and the buffer holds them all.
                unsafe { self.hand_to_copier(via, Some(buffer), job, Resume::Applied(header)) }
            }
            Err(why) => {
                self.core.session.handle_applied(Err(why));
                Some(Step::Reply(Err(why)))
            }
        }
    }

    #[inline]
    fn notify(&mut self, data: &[u8]) -> Verdict {
        let kept = try_copy(data)
            .ok()
            .and_then(|data| self.connection.node.inbox.push(self.connection, data).ok());
        let verdict =
            kept.map(|wakers| self.wake_later(wakers)).map_or(Err(Refusal::INBOX_FULL), |()| Ok(0));
        self.core.session.handle_notified(data.len(), verdict)
    }

    /// # Safety
    /// As for [`copier::Order::new`].
    #[cold]
    unsafe fn hand_to_copier<'a>(
        &mut self,
        via: Via,
        region: Option<Arc<RegionCore>>,
        job: Job,
        resume: Resume,
    ) -> Next<'a> {
        let is_ordered = matches!(resume, Resume::Written(..) | Resume::Applied(_));
        let is_peers_write = !matches!(resume, Resume::Landed(_)) && job.writes();
        let weight = self.pause_for(via, job.bytes(), is_ordered);
        let input = move |outcome| Input::Copied(via.id, weight, resume, outcome);
        // SAFETY: the caller's contract.
        let order = unsafe { self.order(copier::Queue::Inbound, region, job, input) };
        let connection = self.connection.clone();
        self.start_job(if is_peers_write {
            order.only_if(move || connection.may_apply())
        } else {
            order
        });
        None
    }

    /// Goes on with a frame whose copy has ended.
    pub fn resume(&mut self, rail: RailId, weight: u64, resume: Resume, outcome: Outcome) {
        if let Resume::Dropped = resume {
            if let Some((via, weight, reply)) = self.link_dropped(rail) {
                self.resume(via, weight, reply, outcome);
            }
            return self.read_on(rail);
        }
        let via = Via { index: self.core.session.find_rail(rail), id: rail };
        self.with_rail(via, |rail| rail.copying = rail.copying.saturating_sub(weight));
        if let Resume::Landed(id) = resume {
            self.core.session.handle_landed(id, outcome.err());
            return self.read_on(rail);
        }
        let verdict = match outcome {
            Ok(Output::Gathered(stage)) => {
                self.with_rail(via, |rail| {
                    rail.outbox.begin(Header::new(Kind::Data)).finish_staged(stage)
                });
                return self.read_on(rail);
            }
            Ok(Output::Value(value)) => Ok(value),
            Err(failure) => Err(failure.into_refusal()),
        };
        let session = &mut self.core.session;
        match resume {
            Resume::Landed(_) | Resume::Dropped => {}
            _ if session.error().is_some() => {}
            Resume::Reply(header) => self.reply(via, header, verdict),
            Resume::Decided(header, verdict) => self.reply(via, header, verdict),
            Resume::Applied(header) => {
                session.handle_applied(verdict);
                self.reply(via, header, verdict);
            }
            Resume::Written(header, rest) => {
                let step = session.handle_written(header.kind, &rest, verdict);
                if let Err(violation) = step.and_then(|step| self.perform(via, header, step)) {
                    self.core.session.handle_violation(violation);
                }
            }
        }
        self.read_on(rail);
    }

    /// Other rails may have been waiting for this one's copy.
    fn read_on(&mut self, rail: RailId) {
        let Self { core, rails, connection, .. } = self;
        core.session.handle_copy_ended(rail);
        core.suspended.retain(|&index| {
            connection.slots.get(index).set_polled(true);
            rails.visit(index, |rail| rail.as_mut().is_some_and(|rail| rail.review_suspension()))
        });
    }
}

fn landing(
    staging: &Arc<Staging>,
    region: Result<&Arc<RegionCore>, Refusal>,
    total: u64,
) -> Landing {
    let landing = region.and_then(|region| match region.needs_staging() {
        true => Ok(Landing::Stage(
            region.clone(),
            staging.take(region, total as usize).map_err(refusal)?,
            Vec::new(),
        )),
        false => Ok(Landing::Region(region.clone())),
    });
    landing.unwrap_or_else(Landing::Nowhere)
}

#[cold]
fn refusal(cause: transport::Error) -> Refusal {
    CopyFailure::Failed(cause).into_refusal()
}
