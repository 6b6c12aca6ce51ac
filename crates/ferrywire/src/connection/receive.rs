//! Handling what arrives on a rail: the peer's requests, and the answers to this end's.

use std::sync::Arc;

use ferrywire_transport::{self as transport, Direction, Slices};

use super::Connection;
use super::control::Control;
use super::intake::{Purpose, copy_refusal};
use super::ordered::{Lane, charge};
use super::rail::{Chunk, MAX_WINDOW, Request};
use super::wire::{
    AFTER_WRITE, Header, Kind, Refusal, Table, UNHURRIED, Verdict, Violation, Word, take_u64,
};
use crate::memory::{RegionCore, try_copy};
use crate::{Error, MAX_NOTIFICATION, Notification, Peer};

/// Only a peer that ignores its window, and does not read the answers, makes this much wait.
const MOST_UNSENT: usize = 2 * MAX_WINDOW as usize;

type Handled = Result<(), Violation>;

impl Connection {
    /// Polls a rail and reads it once. True if anything came.
    #[inline]
    pub(super) fn receive(&mut self, index: usize, sweep: bool) -> bool {
        if self.rails[index].fault.is_some() {
            return false;
        }
        let before = self.activity;
        match self.take_in(index, sweep) {
            Ok(Ok(())) => {}
            Ok(Err(violation)) => {
                self.lose(&format!("it broke the protocol by sending {violation}"))
            }
            Err(cause) => self.link_failed(index, cause),
        }
        self.activity != before
    }

    #[inline]
    fn take_in(&mut self, index: usize, sweep: bool) -> transport::Result<Handled> {
        if let Err(violation) = self.take_late_acks(index) {
            return Ok(Err(violation));
        }
        let Some(rail) = self.rails.get_mut(index) else { return Ok(Ok(())) };
        let completed = rail.link.poll()?;
        if completed > 0 {
            self.posts_completed(index, completed);
        }
        let Some(rail) = self.rails.get_mut(index) else { return Ok(Ok(())) };
        if sweep {
            rail.is_full = false;
            rail.link.check()?;
        }
        if !rail.can.stream {
            return Ok(Ok(()));
        }
        // A second read follows at once when the first has only opened a frame.
        for _ in 0..2 {
            let was_in_bulk = self.rails[index].intake.is_in_bulk();
            // Bulk lands as it is read, and a frame once it is handled.
            if self.pause.is_holding() || (was_in_bulk && self.notice_pause()) {
                break;
            }
            let rail = &mut self.rails[index];
            let count = rail.intake.fill(&mut *rail.link)?;
            if count == 0 {
                break;
            }
            self.activity += 1;
            rail.pulse.hear(count);
            if was_in_bulk {
                rail.pulse.moved = true;
                self.work += 1;
            }
            if self.notice_pause() {
                break;
            }
            if let Err(violation) = self.handle_frames(index) {
                return Ok(Err(violation));
            }
            if !self
                .rails
                .get(index)
                .is_some_and(|rail| rail.fault.is_none() && rail.intake.is_in_bulk())
            {
                break;
            }
        }
        Ok(Ok(()))
    }

    pub(super) fn posts_completed(&mut self, index: usize, count: usize) {
        self.activity += 1;
        for _ in 0..count {
            let Some(rail) = self.rails.get_mut(index) else { return };
            (rail.is_full, rail.pulse.moved) = (false, true);
            match rail.posts.pop_front() {
                Some(Request::Chunk(chunk)) => self.chunk_ended(index, chunk, None),
                Some(_) => self.probe_answered(index),
                None => {}
            }
        }
    }

    #[inline]
    fn take_late_acks(&mut self, index: usize) -> Handled {
        let late = self.rails.get_mut(index).map_or(0, |rail| std::mem::take(&mut rail.late_acks));
        (0..late).try_for_each(|_| self.answered(index, Ok(0)))
    }

    /// Before a rail goes, so that what it has acknowledged succeeds.
    pub fn take_all_late_acks(&mut self) {
        for index in 0..self.rails.len() {
            // An acknowledgement of nothing changes nothing.
            let _ = self.take_late_acks(index);
        }
    }

    #[inline]
    pub(super) fn handle_frames(&mut self, index: usize) -> Handled {
        // Handling a frame may end the connection, and with it the rails.
        while let Some(rail) = self.rails.get_mut(index).filter(|rail| rail.fault.is_none()) {
            if rail.intake.is_in_bulk() {
                let Some((purpose, landed)) = rail.intake.advance_bulk() else { break };
                match purpose {
                    Purpose::PeersWrite => self.reply(index, landed.map(|()| 0)),
                    Purpose::OwnRead => self.read_ended(index, landed),
                }
                continue;
            }
            let Some((header, inline)) = rail.intake.next_frame()? else { break };
            if rail.outbox.bytes() > MOST_UNSENT || self.ordered.is_flooded() {
                return Err("requests without reading the answers");
            }
            let buffer = rail.intake.swap_buffer(Vec::new());
            let handled = self.handle(index, header, &buffer[inline]);
            if let Some(rail) = self.rails.get_mut(index) {
                rail.intake.swap_buffer(buffer);
            }
            handled?;
        }
        Ok(())
    }

    #[inline]
    fn handle(&mut self, index: usize, header: Header, mut inline: &[u8]) -> Handled {
        self.take_late_acks(index)?;
        match self.rails.get_mut(index) {
            Some(rail) if header.kind == Kind::Message => rail.late_acks = header.acks,
            _ => (0..header.acks).try_for_each(|_| self.answered(index, Ok(0)))?,
        }
        if self.ended.is_some() {
            return Ok(());
        }
        self.work += u64::from(!matches!(header.kind, Kind::Ack | Kind::Ping));
        match header.kind {
            Kind::Ack => self.rails[index].pulse.replied = true,
            Kind::Ping => self.reply(index, Ok(0)),
            Kind::Value => self.answered(index, Ok(take_u64(&mut inline)?))?,
            Kind::Refuse => {
                self.answered(
                    index,
                    Err(Refusal::from_byte(header.code).ok_or("an unknown refusal")?),
                )?;
            }
            Kind::Data => self.data_arrived(index, header.bulk.into(), inline)?,
            Kind::Goodbye => self.goodbye_arrived(decode(inline)?),
            Kind::Write => self.serve_write(index, header.bulk.into(), inline)?,
            Kind::Read => self.serve_read(index, Table::take(&mut inline)?),
            Kind::Notify | Kind::Atomic | Kind::Message | Kind::Control => {
                let verdict = match self.ordered.recall(header.sequence)? {
                    Some(verdict) => verdict,
                    None => {
                        let verdict = self.apply_ordered(header, inline)?;
                        self.ordered.applied(verdict);
                        verdict
                    }
                };
                self.reply(index, verdict);
                if header.code & UNHURRIED != 0
                    && let Some(rail) = self.rails.get_mut(index)
                {
                    rail.outbox.do_not_hurry();
                }
            }
        }
        Ok(())
    }

    #[inline]
    fn reply(&mut self, index: usize, verdict: Verdict) {
        let Some(rail) = self.rails.get_mut(index) else { return };
        match verdict {
            Ok(0) => rail.outbox.acknowledge(),
            Ok(value) => rail.outbox.push(Header::new(Kind::Value), &value.to_le_bytes()),
            Err(why) => {
                rail.outbox.push(Header { code: why as u8, ..Header::new(Kind::Refuse) }, &[])
            }
        }
    }

    /// The oldest request on a rail has an answer that is not data.
    #[inline]
    fn answered(&mut self, index: usize, verdict: Verdict) -> Handled {
        let Some(rail) = self.rails.get_mut(index) else { return Ok(()) };
        rail.pulse.replied = true;
        match *rail.requests.front().ok_or("an answer to nothing")? {
            Request::Chunk(chunk) => {
                let data = self.operations[chunk.operation].data.as_ref();
                if verdict.is_ok() && data.is_some_and(|data| data.direction == Direction::Read) {
                    return Err("no data for a read");
                }
                // The caller may free its memory once this ends, so the outbox must be done with it.
                // Only a link that borrows can have sent a frame without having said so.
                if !rail.outbox.has_sent(chunk.frame_end)
                    && !rail.link.borrows()
                    && let Some(local) = &self.operations[chunk.operation].local
                {
                    rail.outbox.withdraw(local.id);
                }
                rail.requests.pop_front();
                let failure = verdict.err().map(|refusal| self.refused(chunk.operation, refusal));
                self.chunk_ended(index, chunk, failure);
            }
            Request::Ordered => {
                rail.requests.pop_front();
                self.ordered_answered(verdict);
            }
            Request::Probe => {
                rail.requests.pop_front();
                self.probe_answered(index);
            }
        }
        Ok(())
    }

    #[inline]
    fn chunk_ended(&mut self, index: usize, chunk: Chunk, failure: Option<Error>) {
        let rail = &mut self.rails[index];
        rail.backlog -= chunk.cost;
        if let Some(started) = chunk.started {
            rail.pace.record(chunk.cost, started, self.node.clock.now());
        }
        self.work += 1;
        self.resolve(chunk.operation, failure);
        self.release_drained_keys();
    }

    fn data_arrived(&mut self, index: usize, bulk: u64, inline: &[u8]) -> Handled {
        let rail = &mut self.rails[index];
        rail.pulse.replied = true;
        let chunk = rail.requests.front().and_then(Request::chunk).ok_or("data for nothing")?;
        let operation = &self.operations[chunk.operation];
        let (Some(local), Some(data)) = (&operation.local, &operation.data) else {
            return Err("data for a write");
        };
        let is_whole =
            [[bulk, inline.len() as u64], [inline.len() as u64, bulk]].contains(&[chunk.bytes, 0]);
        if data.direction != Direction::Read || !is_whole {
            return Err("data that was not asked for");
        }
        let pieces = Slices::new(&data.blocks, chunk.at, chunk.bytes).map(|b| (b.local, b.len));
        let local = if local.gate.is_closed() { Err(Refusal::Closed) } else { Ok(local) };
        if bulk > 0 {
            // SAFETY: the blocks were checked against the region, which is open.
            unsafe { rail.intake.expect(Purpose::OwnRead, bulk, local.cloned(), pieces) };
            return Ok(());
        }
        let landed = local.and_then(|local| {
            // SAFETY: as above, and `inline` is as long as the pieces.
            unsafe { local.scatter(pieces, inline.as_ptr()) }.map_err(|cause| copy_refusal(&cause))
        });
        self.read_ended(index, landed);
        Ok(())
    }

    fn read_ended(&mut self, index: usize, landed: Result<(), Refusal>) {
        let Some(Request::Chunk(chunk)) = self.rails[index].requests.pop_front() else { return };
        let failure = landed.err().map(|refusal| match &self.operations[chunk.operation].local {
            Some(local) if refusal == Refusal::Closed => local.closed_error(),
            _ => Error::system(
                "cannot write the local region",
                "its GPU or its mapped file has failed, and the log has the cause",
            ),
        });
        self.chunk_ended(index, chunk, failure);
    }

    /// The region that a table may reach. The initiator is never trusted.
    #[inline]
    fn admit(&self, table: &Table<'_>, writes: bool) -> Result<&Arc<RegionCore>, Refusal> {
        if self.pause.is_abandoned {
            return Err(Refusal::Closed);
        }
        let region = self.regions.served(table.region, writes)?;
        if table.extent > region.memory.len { Err(Refusal::OutOfRange) } else { Ok(region) }
    }

    #[inline]
    fn serve_write(&mut self, index: usize, bulk: u64, mut inline: &[u8]) -> Handled {
        if bulk == 0 {
            let verdict = self.write_inline(&mut inline)?;
            self.reply(index, verdict);
            return Ok(());
        }
        let table = Table::take(&mut inline)?;
        if table.total != bulk {
            return Err("a payload that does not match its blocks");
        }
        let region = self.admit(&table, true).cloned();
        self.counters.bytes_served += if region.is_ok() { bulk } else { 0 };
        // SAFETY: `admit` checked the range and the right.
        unsafe {
            self.rails[index].intake.expect(Purpose::PeersWrite, bulk, region, table.pieces())
        };
        Ok(())
    }

    /// Applies the table and payload at the front of `bytes`.
    #[inline]
    fn write_inline(&mut self, bytes: &mut &[u8]) -> Result<Verdict, Violation> {
        let table = Table::take(bytes)?;
        let (payload, rest) =
            bytes.split_at_checked(table.total as usize).ok_or("a short payload")?;
        *bytes = rest;
        let written = self.admit(&table, true).and_then(|region| {
            // SAFETY: `admit` checked the range and the right, and the payload is as long.
            unsafe { region.scatter(table.pieces(), payload.as_ptr()) }
                .map_err(|cause| copy_refusal(&cause))
        });
        self.counters.bytes_served += if written.is_ok() { table.total } else { 0 };
        Ok(written.map(|()| 0))
    }

    fn serve_read(&mut self, index: usize, table: Table<'_>) {
        let sent = self.admit(&table, false).cloned().and_then(|region| {
            let rail = &mut self.rails[index];
            let (draft, size) =
                (rail.outbox.begin(Header::new(Kind::Data)), (table.count(), table.total));
            // SAFETY: `admit` checked the range.
            unsafe { draft.finish_with(&region, table.pieces(), size, rail.can.copy_below) }
                .map_err(|cause| copy_refusal(&cause))
        });
        match sent {
            Ok(()) => self.counters.bytes_served += table.total,
            Err(refusal) => self.reply(index, Err(refusal)),
        }
    }

    #[inline]
    fn apply_ordered(&mut self, header: Header, mut inline: &[u8]) -> Result<Verdict, Violation> {
        if self.pause.is_abandoned && matches!(header.kind, Kind::Notify | Kind::Atomic) {
            return Ok(Err(Refusal::Closed));
        }
        let written =
            if header.code & AFTER_WRITE != 0 { self.write_inline(&mut inline)? } else { Ok(0) };
        match (header.kind, written) {
            (Kind::Notify, _) => return self.notification_arrived(inline, written),
            (Kind::Atomic, Ok(_)) => return Ok(self.serve_atomic(Word::decode(inline)?)),
            (Kind::Message, Ok(_)) => {
                let tag = take_u64(&mut inline)?;
                self.message_arrived(tag, inline)?;
            }
            (Kind::Control, Ok(_)) => self.control_arrived(decode(inline)?)?,
            _ => {}
        }
        Ok(written)
    }

    fn serve_atomic(&mut self, Word { region, offset, atomic }: Word) -> Verdict {
        let region = self.regions.served(region, atomic.writes())?;
        if !region.holds_word(offset, atomic) {
            return Err(Refusal::OutOfRange);
        }
        // SAFETY: the range, the alignment and the right are checked.
        unsafe { region.apply(offset, atomic) }.map_err(|cause| copy_refusal(&cause))
    }

    /// `written` is the verdict on the data in the same frame, if there was any.
    fn notification_arrived(
        &mut self,
        data: &[u8],
        written: Verdict,
    ) -> Result<Verdict, Violation> {
        if !self.node.config.options.notifications || data.len() > MAX_NOTIFICATION {
            return Err("a notification that this engine does not take");
        }
        self.ordered.hold(Lane::Notifications, charge(data.len()))?;
        let verdict = written.and_then(|_| self.keep_notification(data));
        if verdict.is_err() {
            self.return_credit(Lane::Notifications, charge(data.len()));
        }
        Ok(verdict)
    }

    fn keep_notification(&mut self, data: &[u8]) -> Verdict {
        let peer = Peer { driver: self.driver.upgrade().ok_or(Refusal::Closed)? };
        let data = try_copy(data).or(Err(Refusal::INBOX_FULL))?;
        let wakers =
            self.node.inbox.push(Notification { peer, data }).or(Err(Refusal::INBOX_FULL))?;
        self.counters.notifications_received += 1;
        if !wakers.is_empty() {
            self.effects().wakers.extend(wakers);
        }
        Ok(0)
    }

    fn control_arrived(&mut self, message: Control) -> Handled {
        match message {
            Control::Region(description) => self.region_described(description)?,
            Control::Revoke { region } => self.region_revoked(region),
            Control::Released { region } => self.regions.released(region),
            Control::Lookup { query, name } => self.serve_lookup(query, &name),
            Control::Found { query, region } => self.lookup_answered(query, region),
            Control::List { query, after } => self.serve_list(query, &after),
            Control::Names { query, names } => self.list_answered(query, names),
            Control::Announce { send, tag, region, offset, len } => {
                self.message_announced(
                    tag,
                    super::messages::Announcement { send, region, offset, len },
                )?;
            }
            Control::Retract { send } => self.message_retracted(send),
            Control::Finish { send, received } => self.message_finished(send, received),
            Control::Credit { notifications, messages } => {
                self.ordered.add_credit(Lane::Notifications, notifications);
                self.ordered.add_credit(Lane::Messages, messages);
            }
            Control::Offer { rail, transport, route, offer } => {
                self.offer_arrived(rail, &transport, route, offer)
            }
            Control::Answer { rail, answer } => self.answer_arrived(rail, answer),
            Control::Joined { rail, slot } => {
                self.rail_index(rail).into_iter().for_each(|index| self.bring_up(index, slot))
            }
            Control::Fence { rail, blameless } => self.fence_arrived(rail, blameless),
            Control::Selected { transport } => self.selection_arrived(&transport)?,
            Control::AskPorts => self.serve_ports(),
            Control::Ports(ports) => self.ports_arrived(ports),
        }
        Ok(())
    }
}

fn decode<T: serde::de::DeserializeOwned>(bytes: &[u8]) -> Result<T, Violation> {
    postcard::from_bytes(bytes).map_err(|_| "a malformed control message")
}
