//! One link, with the frames on their way into it and out of it.
//!
//! A rail moves bytes and decides nothing. It has a lock of its own, so the system calls and posts
//! that carry bulk run while the connection's session, and its other rails, are free.

mod intake;
mod outbox;
mod posts;
mod spans;

use std::sync::Arc;
use std::time::Duration;

use ferrywire_transport::{self as transport, Direction, Link, Sleep, Slices};
pub(crate) use intake::{Landing, Origin};
pub(crate) use posts::Source;

use self::intake::Intake;
use self::outbox::Outbox;
use self::posts::Posts;
use crate::limits::STAGED_BATCH;
use crate::memory::RegionCore;
use crate::wire::control::{Description, RailId};
use crate::wire::frame::{Header, Kind, MAX_PIECES, Table, Verdict};

/// After this many requests in a row that the caller answered at once, acknowledgements wait to
/// ride on its next frame.
const PROMPT_STREAK: u8 = 8;
/// The bytes of a few small frames.
const FEW_FRAMES: usize = 1024;
const WORTH_A_CALL: usize = 64 << 10;
const MOST_COPYING: u64 = 3 * STAGED_BATCH;
/// How often a link that is not being read gets to do its own work.
const SUSPENDED_POLL: Duration = Duration::from_millis(2);

/// How much a turn looks at.
#[derive(Clone, Copy)]
pub(crate) struct Turn {
    /// Also polls the rails that carry no data, and makes the links' slow checks.
    pub sweep: bool,
    /// The caller may be about to send something itself.
    pub foreground: bool,
}

/// What has moved since the last tick.
#[derive(Default)]
pub(crate) struct Traffic {
    pub received: usize,
    /// Whether any of it, in either direction, was bulk that the peer has surely seen or sent.
    pub has_moved_bulk: bool,
}

pub(crate) struct Rail {
    /// Declared first, so that its keys are dropped before the link.
    pub posts: Posts,
    /// Declared before the buffers that it may still be using.
    pub link: Box<dyn Link>,
    pub id: RailId,
    pub outbox: Outbox,
    pub intake: Intake,
    /// Posts that have completed, and that the session has yet to hear of.
    pub completed: usize,
    /// A failure that the session has yet to hear of.
    pub failure: Option<transport::Error>,
    /// Once set, the link is not touched again.
    pub has_failed: bool,
    has_hung_up: bool,
    /// Its stream is not read until a copy has ended.
    pub is_suspended: bool,
    /// The weight of its frames that the copier has.
    pub copying: u64,
    /// Chunks wait until the outbox holds fewer bytes than this. 0 if none do.
    pub awaited_below: usize,
    /// Chunks wait until `posts` has room.
    pub awaits_posts: bool,
    pub traffic: Traffic,
    /// A worker has watched its link's descriptors.
    has_slept: bool,
    has_stream: bool,
    is_socket: bool,
    copy_below: u64,
    /// The count of bytes that the last read gave.
    last_read: usize,
    prompt_streak: u8,
    /// The last turn took requests, and nothing has been submitted since.
    awaits_reply: bool,
}

impl Rail {
    pub fn new(id: RailId, link: Box<dyn Link>, is_socket: bool) -> Self {
        let can = link.capabilities();
        Self {
            posts: Posts::default(),
            link,
            id,
            outbox: Outbox::default(),
            intake: Intake::default(),
            completed: 0,
            failure: None,
            has_failed: false,
            has_hung_up: false,
            is_suspended: false,
            copying: 0,
            awaited_below: 0,
            awaits_posts: false,
            traffic: Traffic::default(),
            has_slept: false,
            has_stream: can.stream,
            is_socket,
            copy_below: can.copy_below,
            last_read: 0,
            prompt_streak: 0,
            awaits_reply: false,
        }
    }

    #[cold]
    fn fail(&mut self, cause: transport::Error) {
        self.has_failed = true;
        self.has_hung_up = cause.kind() == transport::ErrorKind::HungUp;
        self.failure.get_or_insert(self.posts.explain(cause));
    }

    /// Gives the weight of a frame that goes to the copier. The stream is read on, up to a limit,
    /// so that the wire and the copies overlap. Nothing may pass an ordered frame.
    pub fn copy_started(&mut self, bytes: u64, is_ordered: bool) -> u64 {
        let weight = if is_ordered { MOST_COPYING } else { bytes.max(4096) };
        self.copying += weight;
        self.is_suspended = self.copying >= MOST_COPYING;
        weight
    }

    /// Call when any copy of the connection has ended. False if the stream is read again.
    pub fn review_suspension(&mut self) -> bool {
        self.is_suspended = self.copying >= MOST_COPYING;
        self.is_suspended
    }

    /// A link that has hung up may still hold what the peer sent before.
    pub fn allow_last_reads(&mut self) {
        self.has_failed &= !std::mem::take(&mut self.has_hung_up);
    }

    /// Calls the link, unless it has failed. An error ends it.
    #[inline(always)]
    fn call<T>(&mut self, call: impl FnOnce(&mut Self) -> transport::Result<T>) -> Option<T> {
        if self.has_failed {
            return None;
        }
        call(self).map_err(|cause| self.fail(cause)).ok()
    }

    /// Lets the link do its own work, and counts the posts that have completed.
    #[inline]
    pub fn poll(&mut self, sweep: bool) {
        let count = self.call(|rail| rail.link.poll()).unwrap_or(0);
        if count > 0 {
            let chunks = self.posts.completed(count);
            self.completed += chunks;
            self.traffic.has_moved_bulk |= chunks < count;
        }
        if sweep {
            self.posts.retry();
            self.call(|rail| rail.link.check());
        }
    }

    /// Reads the stream once, and gives the count of bytes.
    #[inline(always)]
    pub fn read(&mut self) -> usize {
        if !self.has_stream || self.is_suspended || self.intake.has_news() {
            return 0;
        }
        let count = self.call(|rail| rail.intake.fill(&mut *rail.link)).unwrap_or(0);
        self.traffic.received += count;
        self.last_read = count;
        if count > 0 && self.intake.is_in_bulk() {
            self.traffic.has_moved_bulk = true;
            self.intake.place_read_ahead();
        }
        count
    }

    /// Whether the next read is likely to give more than a few small frames.
    #[inline]
    pub fn expects_bulk(&self) -> bool {
        self.intake.is_in_bulk() || self.last_read > FEW_FRAMES
    }

    /// Whether the session has something to hear.
    #[inline]
    pub fn has_news(&self) -> bool {
        self.completed > 0 || self.failure.is_some() || self.has_frames()
    }

    #[inline]
    pub fn has_frames(&self) -> bool {
        self.intake.has_news() && !self.is_suspended && !self.has_failed
    }

    /// Gives the link all that it will take, and returns the count of bytes.
    #[inline]
    pub fn flush(&mut self) -> usize {
        let posted = if self.posts.is_due() { self.flush_posts() } else { 0 };
        if !self.has_frames_to_send() {
            return posted;
        }
        let sent = self.call(|rail| rail.outbox.flush(&mut *rail.link)).unwrap_or(0);
        // A socket takes bytes whether or not they can be delivered.
        self.traffic.has_moved_bulk |= !self.is_socket && self.was_bulk(sent);
        posted + sent
    }

    fn flush_posts(&mut self) -> usize {
        self.call(|rail| rail.posts.flush(&mut *rail.link)).unwrap_or(0) as usize
    }

    /// A frame may rely on following the writes that were cut before it.
    #[inline]
    fn has_frames_to_send(&self) -> bool {
        self.outbox.bytes() > 0 && !(self.posts.is_waiting() && self.link.stream_follows_writes())
    }

    /// Whether a flush is likely to move more than a few small frames.
    #[inline]
    pub fn has_bulk_to_send(&self) -> bool {
        self.outbox.bytes() > FEW_FRAMES || self.posts.is_due()
    }

    /// Whether the room that chunks were waiting for has come. It says so once.
    #[inline]
    pub fn has_made_room(&mut self) -> bool {
        let has_room = self.outbox.bytes() < self.awaited_below
            || (self.awaits_posts && self.posts.has_room());
        if has_room {
            (self.awaited_below, self.awaits_posts) = (0, false);
        }
        has_room
    }

    /// Whether a flush is so short that the session may stay locked for it.
    #[inline]
    pub fn is_quick_to_flush(&self) -> bool {
        !self.is_socket && !self.has_bulk_to_send()
    }

    /// Whether its frames are so few that the call to send them would cost more than their bytes.
    #[inline]
    pub fn gains_by_waiting(&self) -> bool {
        (1..WORTH_A_CALL).contains(&self.outbox.bytes()) && !self.posts.is_waiting()
    }

    /// Whether it has nothing to send, to finish receiving or to report.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.outbox.bytes() == 0
            && !self.intake.is_in_bulk()
            && !self.posts.is_waiting()
            && self.awaited_below == 0
            && !self.awaits_posts
            && self.failure.is_none()
    }

    /// Whether what was just sent is more than a few small frames.
    #[inline]
    pub fn was_bulk(&self, sent: usize) -> bool {
        sent > FEW_FRAMES || (sent > 0 && self.outbox.bytes() > 0)
    }

    /// Call once a turn, before [`Self::flush`]. A caller that answers each request at once saves
    /// a frame if the acknowledgement rides on its answer.
    #[inline]
    pub fn queue_acks(&mut self, turn: Turn) {
        if self.awaits_reply {
            self.prompt_streak = 0;
        }
        self.awaits_reply = turn.foreground && self.outbox.owes_urgent_acks();
        let is_due = match self.awaits_reply {
            true => self.prompt_streak < PROMPT_STREAK,
            // Delayed acknowledgements go with a sweep, or when a worker takes over.
            false => turn.sweep || !turn.foreground,
        };
        if is_due {
            self.outbox.push_acks();
        }
    }

    /// Whether a frame of this kind is likely to be answered in the turn that reads it.
    #[inline]
    pub fn answers_at_once(&self, kind: Kind) -> bool {
        match kind {
            Kind::Read | Kind::Atomic => true,
            Kind::Write | Kind::Notify | Kind::Message => self.prompt_streak < PROMPT_STREAK,
            _ => false,
        }
    }

    /// Call when a caller's frame is queued.
    #[inline]
    pub fn note_submission(&mut self) {
        if std::mem::take(&mut self.awaits_reply) {
            self.prompt_streak = self.prompt_streak.saturating_add(1);
        }
    }

    /// Answers the oldest request that has no answer yet.
    #[inline(always)]
    pub fn reply(&mut self, verdict: Verdict) {
        match verdict {
            Ok(0) => self.outbox.acknowledge(),
            Ok(value) => self.outbox.push(Header::new(Kind::Value), &value.to_le_bytes()),
            Err(why) => {
                self.outbox.push(Header { code: why as u8, ..Header::new(Kind::Refuse) }, &[])
            }
        }
    }

    /// Answers a read with pieces of a region.
    ///
    /// # Safety
    /// The table is in range, and the region needs no staging and has not been withdrawn.
    pub unsafe fn reply_with_data(
        &mut self,
        region: &Arc<RegionCore>,
        table: Table<'_>,
    ) -> transport::Result<()> {
        let draft = self.outbox.begin(Header::new(Kind::Data));
        let size = (table.count(), table.total);
        // SAFETY: the caller's contract.
        unsafe { draft.finish_with(region, table.pieces(), size, self.copy_below) }
    }

    /// Asks the other end for a sign of life. False is back-pressure.
    pub fn probe(&mut self) -> bool {
        if self.has_stream {
            self.outbox.push(Header::new(Kind::Ping), &[]);
            return true;
        }
        self.call(|rail| rail.posts.probe(&mut *rail.link)).unwrap_or(false)
    }

    /// Starts as many of `slices` natively as the link has room for.
    ///
    /// # Safety
    /// The slices are in range, and a region stays registered until the post completes or the
    /// rail is dropped.
    #[inline]
    pub unsafe fn post(
        &mut self,
        direction: Direction,
        source: (Source<'_>, usize),
        remote: &Description,
        slices: &mut Slices<'_>,
    ) {
        self.call(|Self { posts, link, .. }| {
            // SAFETY: the caller's contract.
            unsafe { posts.post_now(&mut **link, direction, source, remote, slices) }
        });
    }

    /// Starts an addition by the peer's NIC. False is back-pressure.
    pub fn fetch_add(&mut self, remote: &Description, offset: u64, value: u64) -> bool {
        self.call(|rail| rail.posts.fetch_add(&mut *rail.link, (remote, offset), value))
            .unwrap_or(false)
    }

    /// Queues a write or a read of some of `slices`, and gives the count of its pieces.
    ///
    /// # Safety
    /// The slices are in range. A region that is written from needs no staging, and has not been
    /// withdrawn.
    #[inline(always)]
    pub unsafe fn request(
        &mut self,
        direction: Direction,
        source: Source<'_>,
        remote: u64,
        slices: &mut Slices<'_>,
    ) -> transport::Result<usize> {
        let kind = if direction == Direction::Write { Kind::Write } else { Kind::Read };
        let mut draft = self.outbox.begin(Header::new(kind));
        let here = slices.clone().take(MAX_PIECES).map(|block| (block.local, block.len));
        let size = Table::of_slices(remote, slices, draft.buffer());
        match (direction, source) {
            (Direction::Write, Source::Region(region)) => {
                // SAFETY: the caller's contract.
                unsafe { draft.finish_with(region, here, size, self.copy_below)? }
            }
            (Direction::Write, Source::Bytes(bytes)) => {
                for (offset, len) in here {
                    draft.buffer().extend_from_slice(&bytes[offset as usize..][..len as usize]);
                }
                draft.finish();
            }
            (Direction::Read, _) => draft.finish(),
        }
        Ok(size.0)
    }

    pub fn forget_key(&mut self, region: u64) {
        self.posts.forget_key(region);
    }

    /// Stops reading and writing a region. False if the link still holds some of it, which only
    /// dropping the rail takes back.
    pub fn withdraw(&mut self, region: u64) -> bool {
        if self.link.borrows() {
            // A send may have finished without the link having said so yet.
            self.flush();
        }
        let is_using = self.outbox.is_sending_from(region) || self.intake.is_landing_in(region);
        if is_using && self.link.borrows() {
            return false;
        }
        self.outbox.withdraw(region);
        self.intake.withdraw(region);
        true
    }

    /// Whether the wake-up that it last asked for is still all that it needs. `is_used` says that
    /// it may have moved frames since.
    pub fn keeps_its_wake_up(&self, is_used: bool) -> bool {
        self.has_slept
            && self.is_idle()
            && !self.is_suspended
            && !self.outbox.owes_acks()
            && !self.has_news()
            && (!is_used || self.link.has_doorbell())
    }

    /// Asks the link for a wake-up. The sleep's limit is zero if there is work already.
    pub fn prepare_sleep(&mut self, sleep: &mut Sleep) {
        self.has_slept = true;
        if self.is_suspended {
            // Its descriptors would report the unread bytes at once.
            sleep.at_most(SUSPENDED_POLL);
        } else {
            self.call(|rail| rail.link.prepare_sleep(rail.has_frames_to_send(), sleep));
        }
        if self.posts.is_waiting() && !self.posts.is_link_busy() {
            // No completion will tell that the link has room again.
            sleep.at_most(SUSPENDED_POLL);
        }
        if self.outbox.owes_acks() || self.has_news() || (self.posts.is_due() && !self.has_failed) {
            sleep.at_most(Duration::ZERO);
        }
    }
}
