//! Native writes, reads and additions: making requests of them, and knowing when they are in memory.

use std::collections::VecDeque;
use std::time::Duration;

use super::flush::{Flush, FlushBytes};
use super::loopback::Loopback;
use crate::verbs::endpoint::Endpoint;
use crate::verbs::keys::{Keys, Locate, RemoteRegion};
use crate::verbs::pinning::Pinned;
use crate::verbs::queues::{CHAIN, Operation, Queues, Target};
use crate::verbs::setup::{Terms, Unconnected};
use crate::verbs::sys::Sge;
use crate::{Direction, Error, ErrorKind, Result, Sleep, Slices};

/// How often a link looks whether its loopback queue pair has been made.
const LOOPBACK_NAP: Duration = Duration::from_micros(200);

pub(super) enum Source<'a> {
    Registered { pinned: &'a Pinned, host_address: Option<usize> },
    Inline(&'a [u8]),
}

/// A post that has not been reported.
struct Pending {
    /// Its own last request.
    last: u64,
    /// The request whose completion confirms delivery; `u64::MAX` until that is posted.
    confirmed_by: u64,
    /// For a read into a GPU, which the completion may overtake.
    local_flush: Option<Flush>,
}

pub(super) struct Posts<Q: Queues> {
    pending: VecDeque<Pending>,
    /// Complete, and not yet reported.
    finished: usize,
    /// The flush that the newest writes still need.
    unflushed: Option<Flush>,
    /// The last flush. While it is outstanding, later writes wait to share the next.
    last_flush: u64,
    /// The last flush of GPU memory, which the stream must not pass.
    last_device_flush: u64,
    loopback: Option<Loopback<Q>>,
    flush_bytes: FlushBytes,
    /// Send-queue entries reserved for the byte stream.
    reserve: u32,
    /// Requests between completions: a part of the queue, so that it refills before it runs dry.
    chain: u32,
    max_message: u64,
    inline: u64,
    write_segments: u32,
    read_segments: u32,
}

impl<Q: Queues> Posts<Q> {
    pub fn new(half: &Unconnected, terms: Terms, has_stream: bool) -> Self {
        let capacity = half.pair.capacity();
        let depth = capacity.max_send_wr;
        let read_segments = half.pair.device().limits.max_sge_rd.max(1) as u32;
        Self {
            pending: VecDeque::with_capacity(depth as usize),
            finished: 0,
            unflushed: None,
            last_flush: 0,
            last_device_flush: 0,
            loopback: None,
            flush_bytes: FlushBytes::of(
                &half.origin.ports.adapters[usize::from(half.hello.device)],
            ),
            reserve: if has_stream { (depth / 4).min(32) } else { 0 },
            // A flush may have to follow.
            chain: (depth / 4).clamp(1, CHAIN as u32 - Flush::MOST_REQUESTS),
            max_message: crate::whole_lines(terms.max_message.into()),
            inline: terms.inline.into(),
            write_segments: capacity.max_send_sge,
            read_segments: capacity.max_send_sge.min(read_segments),
        }
    }

    fn room(&self, endpoint: &Endpoint<Q>) -> u32 {
        let full = self.pending.len() >= endpoint.pair.capacity().max_send_wr as usize;
        if full { 0 } else { endpoint.room().saturating_sub(self.reserve) }
    }

    /// # Safety
    /// As for [`crate::Link::post`].
    #[inline]
    pub unsafe fn post(
        &mut self,
        endpoint: &mut Endpoint<Q>,
        direction: Direction,
        source: Source<'_>,
        remote: &RemoteRegion,
        slices: &mut Slices<'_>,
    ) -> Result<()> {
        let Some(first) = slices.peek() else { return Ok(()) };
        let writing = direction == Direction::Write;
        let local_flush = match source {
            Source::Inline(bytes) if !writing || bytes.len() as u64 > self.inline => {
                return Err(Error::failed("only a small write can be inline"));
            }
            Source::Registered { pinned, host_address: None } if !writing => {
                self.loopback.get_or_insert_with(|| Loopback::beside(endpoint));
                Some(Flush::new(&pinned.remote, first.local))
            }
            _ => None,
        };
        let flush = (writing && remote.needs_flush).then(|| Flush::new(remote, first.remote));
        let mut room = self.make_room(endpoint, flush);
        if room == 0 {
            return Ok(());
        }
        loop {
            let before = endpoint.issued;
            let most = room.min(self.chain);
            // SAFETY: the caller keeps the memory registered; inline bytes outlive this call.
            unsafe {
                match source {
                    Source::Inline(bytes) => {
                        self.push_inline(endpoint, bytes.as_ptr(), &remote.keys, slices, most);
                    }
                    // Inlining saves the NIC a fetch, which helps only when nothing is queued ahead.
                    Source::Registered { host_address: Some(address), .. }
                        if writing
                            && endpoint.completed == before
                            && self.is_lone_and_small(slices) =>
                    {
                        self.push_inline(endpoint, address as *const u8, &remote.keys, slices, 1);
                    }
                    Source::Registered { pinned: Pinned { local, .. }, .. } => match local
                        .whole()
                        .zip(remote.keys.whole())
                    {
                        Some((local, remote)) => {
                            self.push_blocks(endpoint, writing, local, remote, slices, most)
                        }
                        None => {
                            self.push_blocks(endpoint, writing, local, &remote.keys, slices, most)
                        }
                    },
                }
            }
            room -= (endpoint.issued - before) as u32;
            if room == 0 || slices.peek().is_none() || endpoint.failure.is_some() {
                break;
            }
            endpoint.submit();
        }
        self.submit(endpoint, flush, local_flush);
        Ok(())
    }

    /// False is back-pressure.
    ///
    /// # Safety
    /// `old` is 8 registered bytes, which outlive the queue pair.
    pub unsafe fn fetch_add(
        &mut self,
        endpoint: &mut Endpoint<Q>,
        (remote, offset): (&RemoteRegion, u64),
        value: u64,
        old: Sge,
    ) -> bool {
        // The NIC stores the sum with a PCI write like any other.
        let flush = remote.needs_flush.then(|| Flush::new(remote, offset));
        if self.make_room(endpoint, flush) == 0 {
            return false;
        }
        let (address, key, _) = remote.keys.locate(offset);
        let number = endpoint.next_number();
        // SAFETY: the caller's promise.
        unsafe { endpoint.queues.push_fetch_add(number, old, Target { address, key }, value) };
        self.submit(endpoint, flush, None);
        true
    }

    /// How many requests a new post may have, if `flush` is to follow it.
    #[inline]
    fn make_room(&mut self, endpoint: &mut Endpoint<Q>, flush: Option<Flush>) -> u32 {
        if !self.flush_unless_shared(endpoint, flush) {
            return 0;
        }
        self.room(endpoint).saturating_sub(flush.map_or(0, Flush::requests))
    }

    /// Ends a post with the requests added so far, and starts them.
    #[inline]
    fn submit(
        &mut self,
        endpoint: &mut Endpoint<Q>,
        flush: Option<Flush>,
        local_flush: Option<Flush>,
    ) {
        let last = endpoint.issued;
        let confirmed_by = if flush.is_some() { u64::MAX } else { last };
        self.pending.push_back(Pending { last, confirmed_by, local_flush });
        self.unflushed = flush;
        if self.last_flush <= endpoint.completed {
            self.push_flush(endpoint);
        }
        endpoint.submit();
    }

    fn is_lone_and_small(&self, slices: &Slices<'_>) -> bool {
        let mut rest = slices.clone();
        rest.next().is_some_and(|block| block.len <= self.inline) && rest.peek().is_none()
    }

    /// Adds at most `most` requests. Blocks that follow each other remotely share one.
    ///
    /// # Safety
    /// The local memory stays registered until they complete.
    #[inline(never)]
    unsafe fn push_blocks(
        &self,
        endpoint: &mut Endpoint<Q>,
        writing: bool,
        local: impl Locate,
        remote: impl Locate,
        slices: &mut Slices<'_>,
        most: u32,
    ) {
        let (operation, segments) = match writing {
            true => (Operation::Write, self.write_segments),
            false => (Operation::Read, self.read_segments),
        };
        let mut cursor = slices.clone();
        let mut number = endpoint.issued;
        let final_number = number + u64::from(most);
        // Where the last request ends, and how many more bytes and segments it can take.
        let mut end = 0;
        let mut spare_bytes = 0;
        let mut spare_segments = 0u32;
        // The arithmetic cannot wrap: each length is cut to fit first.
        while let Some(block) = cursor.peek() {
            let (addr, lkey, local_room) = local.locate(block.local);
            let mut len = if block.len < local_room { block.len } else { local_room };
            if block.remote == end && len <= spare_bytes && spare_segments > 0 {
                // SAFETY: the caller's promise.
                unsafe { endpoint.queues.gather(Sge { addr, length: len as u32, lkey }) };
            } else if number < final_number {
                let (address, key, remote_room) = remote.locate(block.remote);
                spare_bytes =
                    if remote_room < self.max_message { remote_room } else { self.max_message };
                len = if len < spare_bytes { len } else { spare_bytes };
                number = number.wrapping_add(1);
                spare_segments = segments;
                let segment = Sge { addr, length: len as u32, lkey };
                // SAFETY: the caller's promise.
                unsafe {
                    endpoint.queues.push(number, operation, segment, Target { address, key })
                };
            } else {
                break;
            }
            end = block.remote.wrapping_add(len);
            spare_bytes = spare_bytes.wrapping_sub(len);
            spare_segments = spare_segments.wrapping_sub(1);
            cursor.advance(len);
        }
        *slices = cursor;
        endpoint.issued = number;
    }

    /// # Safety
    /// The slices, each within the inline limit, are readable at `start` until the next submit.
    unsafe fn push_inline(
        &self,
        endpoint: &mut Endpoint<Q>,
        start: *const u8,
        remote: &Keys,
        slices: &mut Slices<'_>,
        most: u32,
    ) {
        for _ in 0..most {
            let Some(block) = slices.peek() else { return };
            let (address, key, room) = remote.locate(block.remote);
            let len = block.len.min(room).min(self.max_message);
            let number = endpoint.next_number();
            let target = Target { address, key };
            // SAFETY: the caller's promise.
            unsafe {
                let bytes = start.add(block.local as usize);
                endpoint.queues.push_inline(number, Operation::Write, bytes, len as u32, target);
            }
            slices.advance(len);
        }
    }

    /// A write of no bytes, which the peer's NIC acknowledges without looking at a key.
    pub fn probe(&mut self, endpoint: &mut Endpoint<Q>) -> bool {
        if self.make_room(endpoint, None) == 0 {
            return false;
        }
        let last = endpoint.next_number();
        // SAFETY: no bytes are read.
        unsafe {
            endpoint.queues.push_inline(last, Operation::Write, [].as_ptr(), 0, Target::default())
        };
        endpoint.submit();
        self.pending.push_back(Pending { last, confirmed_by: last, local_flush: None });
        true
    }

    /// Posts the pending flush, unless the next post's will cover the same writes. False if the
    /// send queue is full.
    #[inline]
    fn flush_unless_shared(&mut self, endpoint: &mut Endpoint<Q>, next: Option<Flush>) -> bool {
        let is_apart = |flush: &Flush| next.is_none_or(|next| next.scope != flush.scope);
        let Some(flush) = self.unflushed.filter(is_apart) else { return true };
        let has_room = endpoint.room() >= flush.requests();
        if has_room {
            self.push_flush(endpoint);
            endpoint.submit();
        }
        has_room
    }

    #[inline]
    fn push_flush(&mut self, endpoint: &mut Endpoint<Q>) {
        let Some(flush) = self.unflushed.take() else { return };
        self.last_flush = flush.push(endpoint, &self.flush_bytes);
        if flush.is_on_device {
            self.last_device_flush = self.last_flush;
        }
        for post in self.pending.iter_mut().rev().take_while(|post| post.confirmed_by == u64::MAX) {
            post.confirmed_by = self.last_flush;
        }
    }

    /// Posts the flush that writes to a GPU still lack, so that a message can follow it. False if
    /// the send queue is full.
    #[inline]
    pub fn flush_for_stream(&mut self, endpoint: &mut Endpoint<Q>) -> bool {
        self.unflushed.is_none_or(|flush| !flush.is_on_device)
            || self.flush_unless_shared(endpoint, None)
    }

    /// Whether that flush would fit.
    pub fn has_room_for_stream(&self, endpoint: &Endpoint<Q>) -> bool {
        self.unflushed.is_none_or(|it| !it.is_on_device || endpoint.room() >= it.requests())
    }

    #[inline]
    pub fn awaits_device_flush(&self, endpoint: &Endpoint<Q>) -> bool {
        self.last_device_flush > endpoint.completed
    }

    /// Acts on what the endpoint has harvested.
    #[inline]
    pub fn advance(&mut self, endpoint: &mut Endpoint<Q>) {
        if self.last_flush <= endpoint.completed {
            self.flush_unless_shared(endpoint, None);
        }
        while let Some(post) =
            self.pending.front().filter(|post| post.confirmed_by <= endpoint.completed)
        {
            if let Some(flush) = post.local_flush
                && !self.is_settled(endpoint, flush)
            {
                return;
            }
            self.pending.pop_front();
            self.finished += 1;
        }
    }

    /// Whether the oldest post, a completed read into a GPU, is in memory. If not, flushes it.
    fn is_settled(&mut self, endpoint: &mut Endpoint<Q>, flush: Flush) -> bool {
        let loopback = self.loopback.as_mut().expect("made before such a read is posted");
        let served = self.pending.iter().take_while(|post| {
            post.confirmed_by <= endpoint.completed
                && post.local_flush.is_some_and(|other| other.scope == flush.scope)
        });
        let oldest = self.pending[0].last;
        loopback
            .settle(oldest, flush, &self.flush_bytes, || {
                served.last().map_or(oldest, |post| post.last)
            })
            .unwrap_or_else(|error| {
                endpoint.fail(&format!("confirming a read into GPU memory: {error}"));
                false
            })
    }

    /// Cuts a sleep short if a post is complete, or will complete without raising an event.
    pub fn describe_sleep(&self, endpoint: &Endpoint<Q>, sleep: &mut Sleep) {
        if self.finished > 0 {
            sleep.at_most(Duration::ZERO);
        } else if self.pending.front().is_some_and(|post| post.confirmed_by <= endpoint.completed) {
            let is_flushing = self.loopback.as_ref().is_none_or(Loopback::is_ready);
            sleep.at_most(if is_flushing { Duration::ZERO } else { LOOPBACK_NAP });
        }
    }

    #[inline]
    pub fn report(&mut self, endpoint: &Endpoint<Q>) -> Result<usize> {
        let Some(failure) = endpoint.failure.as_ref().filter(|_| self.finished == 0) else {
            return Ok(std::mem::take(&mut self.finished));
        };
        let at_fault = failure.refused.and_then(|number| {
            let proved_by_it = self.pending.iter().position(|post| post.confirmed_by == number);
            proved_by_it.or_else(|| self.pending.iter().position(|post| post.last >= number))
        });
        Err(match at_fault {
            Some(post) => Error::new(ErrorKind::Refused { post }, failure.error.to_string()),
            None => failure.error.clone(),
        })
    }
}
