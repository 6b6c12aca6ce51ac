//! The frames that arrive on a rail's stream.

use std::sync::Arc;

use ferrywire_transport::{Direction, Slices};

use super::ids::RailIndex;
use super::messages::Early;
use super::ordered::Class;
use super::rails::{Chunk, Request};
use super::state::{Phase, Session};
use crate::limits::MAX_NOTIFICATION;
use crate::memory::{CopyFailure, RegionCore};
use crate::wire::control::{self, Control, OperationId, RailId};
use crate::wire::frame::{
    AFTER_WRITE, Header, Kind, Refusal, Repacking, Table, Verdict, Violation, Word, charge,
    take_u64,
};

/// What the driver is to do about a frame.
pub enum Step<'a> {
    Done,
    Reply(Verdict),
    /// Offer the frame again once a copy has ended.
    Wait,
    /// Store the payload, or the bulk if there is none, where [`Session::admit`] allows. Then reply,
    /// unless the frame has a `rest` for [`Session::handle_written`].
    Write {
        table: Table<'a>,
        payload: Option<&'a [u8]>,
        rest: Option<&'a [u8]>,
    },
    /// Reply with the data, where [`Session::admit`] allows.
    Read(Table<'a>),
    /// Store the payload, or the bulk if there is none, at [`Session::read_target`].
    Data(Option<&'a [u8]>),
    /// Apply it where [`Session::admit_word`] allows, call [`Session::handle_applied`] and reply.
    Atomic(Word),
    /// Copy where [`Session::admit_repacking`] allows, call [`Session::handle_applied`] and reply.
    Repack(Repacking<'a>),
    /// Put it in the inbox, and reply with what [`Session::handle_notified`] gives.
    Notify(&'a [u8]),
    /// Copy it to [`Session::destination`], call [`Session::handle_landed`] and acknowledge.
    Deliver(OperationId, &'a [u8]),
}

impl Session {
    /// Call before a rail's frames, with how much of its stream has left.
    #[inline]
    pub fn handle_stream_sent(&mut self, index: RailIndex, sent: u64) {
        self.rails[index].sent = sent;
    }

    /// An error is for [`Self::handle_violation`].
    #[inline(always)]
    pub fn handle_frame<'a>(
        &mut self,
        index: RailIndex,
        header: Header,
        mut inline: &'a [u8],
    ) -> Result<Step<'a>, Violation> {
        if self.failover.has_copies() && self.must_wait(index, header, inline) {
            return Ok(Step::Wait);
        }
        self.take_late_acks(index)?;
        match self.rails.get_mut(index) {
            Some(rail) if header.kind == Kind::Message => {
                rail.late_acks = header.acks;
                self.has_late_acks |= header.acks > 0;
            }
            _ => (0..header.acks).try_for_each(|_| self.answered(index, Ok(0)))?,
        }
        let Some(rail) = self.rails.get_mut(index) else { return Ok(Step::Done) };
        match header.kind {
            Kind::Ack => rail.liveness.has_replied = true,
            Kind::Value => self.answered(index, Ok(take_u64(&mut inline)?))?,
            Kind::Refuse => self.answered(
                index,
                Err(Refusal::from_byte(header.code).ok_or("an unknown refusal")?),
            )?,
            Kind::Goodbye if matches!(self.phase, Phase::Draining(_)) => {}
            Kind::Goodbye => self.phase = Phase::Draining(control::decode(inline)?),
            Kind::Ping => return Ok(Step::Reply(Ok(0))),
            Kind::Data => return self.data_arrived(index, header.bulk.into(), inline),
            Kind::Read => return Ok(Step::Read(Table::take(&mut inline)?)),
            Kind::Write if header.bulk == 0 => {
                let (table, payload, _) = split_write(inline)?;
                return Ok(Step::Write { table, payload: Some(payload), rest: None });
            }
            Kind::Write => {
                let table = Table::take(&mut inline)?;
                if table.total != u64::from(header.bulk) {
                    return Err("a payload that does not match its blocks");
                }
                return Ok(Step::Write { table, payload: None, rest: None });
            }
            Kind::Notify
            | Kind::Atomic
            | Kind::Message
            | Kind::Control
            | Kind::Pack
            | Kind::Unpack => {
                return self.ordered_arrived(header, inline);
            }
        }
        Ok(Step::Done)
    }

    /// An ordered frame may be a repeat of the one being applied, or a fence that a copy from the
    /// fenced rail would break. And behind a rail's copies, only those frames are taken whose
    /// answer can queue behind them, or that have none.
    #[cold]
    fn must_wait(&self, index: RailIndex, header: Header, inline: &[u8]) -> bool {
        if self.rails.get(index).is_some_and(|rail| self.failover.is_landing(rail.info.id)) {
            let source = || self.regions.served(Table::take(&mut &*inline).ok()?.region);
            return match header.kind {
                Kind::Ack | Kind::Refuse | Kind::Value | Kind::Data | Kind::Write => false,
                Kind::Read => !source().is_some_and(|region| region.needs_staging()),
                _ => true,
            };
        }
        let is_early_fence = || matches!(control::decode(inline), Ok(Control::Fence { rail, .. }) if self.failover.is_landing(rail));
        (header.kind.is_ordered() && self.ordered.is_applying)
            || (header.kind == Kind::Control && is_early_fence())
    }

    #[inline(always)]
    fn ordered_arrived<'a>(
        &mut self,
        header: Header,
        mut inline: &'a [u8],
    ) -> Result<Step<'a>, Violation> {
        if let Some(verdict) = self.ordered.recall(header.sequence)? {
            return Ok(Step::Reply(verdict));
        }
        match header.kind {
            Kind::Message => {
                let tag = take_u64(&mut inline)?;
                let early = || Early::Whole(inline.to_vec());
                let receive =
                    self.messages.arrived((tag, inline.len()), early, &mut self.ordered)?;
                self.ordered.applied(Ok(0));
                let Some(index) = receive else { return Ok(Step::Reply(Ok(0))) };
                self.begin_delivery(index, inline.len());
                Ok(Step::Deliver(self.operations.id(index), inline))
            }
            Kind::Control if self.ordered.is_flooded() => {
                Err("requests without reading the answers")
            }
            Kind::Control => {
                let verdict = self.control_arrived(control::decode(inline)?)?;
                Ok(self.conclude(verdict))
            }
            _ if self.pause.is_abandoned() => Ok(self.conclude(Err(Refusal::Closed))),
            Kind::Pack | Kind::Unpack => {
                self.ordered.is_applying = true;
                Ok(Step::Repack(Repacking::decode(inline)?))
            }
            _ if header.code & AFTER_WRITE != 0 => {
                let (table, payload, rest) = split_write(inline)?;
                self.ordered.is_applying = true;
                Ok(Step::Write { table, payload: Some(payload), rest: Some(rest) })
            }
            kind => self.handle_written(kind, inline, Ok(0)),
        }
    }

    /// The write at the front of an ordered frame has this verdict.
    #[inline(always)]
    pub fn handle_written<'a>(
        &mut self,
        kind: Kind,
        rest: &'a [u8],
        written: Verdict,
    ) -> Result<Step<'a>, Violation> {
        if kind == Kind::Atomic {
            self.ordered.is_applying = true;
            return Ok(if written.is_ok() {
                Step::Atomic(Word::decode(rest)?)
            } else {
                self.conclude(written)
            });
        }
        if !self.takes_notifications || rest.len() > MAX_NOTIFICATION {
            return Err("a notification that this engine does not take");
        }
        self.ordered.use_credit(Class::Notifications, charge(rest.len()))?;
        Ok(if written.is_ok() {
            Step::Notify(rest)
        } else {
            Step::Reply(self.handle_notified(rest.len(), written))
        })
    }

    #[inline]
    pub fn handle_notified(&mut self, len: usize, verdict: Verdict) -> Verdict {
        match verdict {
            Ok(_) => self.operations.counters.notifications_received += 1,
            Err(_) => self.ordered.return_credit(Class::Notifications, charge(len)),
        }
        self.ordered.applied(verdict);
        verdict
    }

    #[inline]
    pub fn handle_applied(&mut self, verdict: Verdict) {
        self.ordered.applied(verdict);
    }

    #[inline]
    fn conclude<'a>(&mut self, verdict: Verdict) -> Step<'a> {
        self.ordered.applied(verdict);
        Step::Reply(verdict)
    }

    /// The open region within which a table lies, if the peer may use it so.
    #[inline]
    pub fn admit(&mut self, table: &Table<'_>, writes: bool) -> Result<&Arc<RegionCore>, Refusal> {
        if self.pause.is_abandoned() {
            return Err(Refusal::Closed);
        }
        let region = self.regions.admit(table.region, table.extent, writes)?;
        self.operations.counters.bytes_served += table.total;
        Ok(region)
    }

    /// The open region in which a word lies aligned, if the peer may use it so.
    #[inline]
    pub fn admit_word(&self, word: &Word) -> Result<&Arc<RegionCore>, Refusal> {
        let region = self.regions.admit(word.region, 0, word.atomic.writes())?;
        // Only a peer too old to know of NIC atomics asks, and it knows no better refusal.
        if region.memory.nic_atomics && word.atomic.writes() {
            return Err(Refusal::ReadOnly);
        }
        if region.holds_word(word.offset, word.atomic) {
            Ok(region)
        } else {
            Err(Refusal::OutOfRange)
        }
    }

    #[inline]
    fn data_arrived<'a>(
        &mut self,
        index: RailIndex,
        bulk: u64,
        inline: &'a [u8],
    ) -> Result<Step<'a>, Violation> {
        self.rails[index].liveness.has_replied = true;
        let chunk = self.oldest_chunk(index).ok_or("data for nothing")?;
        let is_read = self.operations[chunk.operation].direction() == Some(Direction::Read);
        match (bulk, inline.len() as u64) {
            (0, len) if is_read && len == chunk.bytes => Ok(Step::Data(Some(inline))),
            (len, 0) if is_read && len == chunk.bytes => Ok(Step::Data(None)),
            _ => Err("data that was not asked for"),
        }
    }

    #[inline]
    fn oldest_chunk(&self, index: RailIndex) -> Option<Chunk> {
        self.rails.get(index)?.requests.front().and_then(Request::chunk)
    }

    /// Where the data of a rail's oldest request goes: an open region, and slices within it.
    #[inline]
    pub fn read_target(&self, index: RailIndex) -> Option<(&Arc<RegionCore>, Slices<'_>)> {
        let chunk = self.oldest_chunk(index)?;
        let operation = &self.operations[chunk.operation];
        let local = operation.local.as_ref().filter(|local| !local.gate().is_closed())?;
        Some((local, operation.data.as_ref()?.blocks.slices(chunk.at, chunk.bytes)))
    }

    /// All of that data has come. Gives the operation for [`Self::handle_landed`].
    #[inline]
    pub fn handle_data_received(&mut self, index: RailIndex) -> Option<OperationId> {
        let chunk = self.oldest_chunk(index)?;
        self.rails.pop(index, false);
        self.chunk_left(index, &chunk);
        self.operations[chunk.operation].copies += 1;
        Some(self.operations.id(chunk.operation))
    }

    /// A read's data, or a message, is in the local region or never will be.
    #[inline]
    pub fn handle_landed(&mut self, id: OperationId, failure: Option<CopyFailure>) {
        if let Some(index) = self.operations.find(id) {
            let failure = failure.map(|failure| self.operations.copy_failed(index, failure));
            self.operations.resolve_copy(index, failure);
        }
    }

    /// The copier has a frame of this rail. Its jobs end in order.
    pub fn handle_copy_started(&mut self, rail: RailId) {
        self.failover.copy_started(rail);
    }

    pub fn handle_copy_ended(&mut self, rail: RailId) {
        self.failover.copy_ended(rail, &mut self.ordered);
    }
}

/// A table, its payload, and what comes after them.
#[inline(always)]
fn split_write(mut bytes: &[u8]) -> Result<(Table<'_>, &[u8], &[u8]), Violation> {
    let table = Table::take(&mut bytes)?;
    let (payload, rest) = bytes.split_at_checked(table.total as usize).ok_or("a short payload")?;
    Ok((table, payload, rest))
}
