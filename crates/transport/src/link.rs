//! One path between two engines.

use std::any::Any;
use std::os::fd::RawFd;
use std::time::Duration;

use crate::{Error, Grant, Memory, Registration, Result, Slices, Span, Window};

/// What a link does natively. Fixed for the link's life, and alike at both ends.
#[derive(Clone, Copy, Debug)]
pub struct Capabilities {
    /// It has [`Link::send`] and [`Link::receive`].
    pub stream: bool,
    /// It has [`Link::post`] for writes and reads, and the owner's side checks and revokes keys.
    pub rma: bool,
    /// It has [`Link::fetch_add`].
    pub atomics: bool,
    /// The most that [`Local::Inline`] may hold.
    pub inline: usize,
    /// The most payload to put in one frame or one post.
    pub chunk: u64,
    /// The most payload to have unacknowledged.
    pub window: u64,
    /// Blocks shorter than this are cheaper to copy into `head` than to list in `body`.
    pub copy_below: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Write,
    Read,
}

/// The local side of a post.
#[derive(Clone, Copy)]
pub enum Local<'a> {
    /// Memory registered with the transport that made this link.
    Registered(&'a dyn Registration),
    /// Bytes to write, which the link copies before it returns.
    Inline(&'a [u8]),
}

/// A peer's [`Registration::key`], as [`Link::import_key`] unpacked it. It dies before its link.
pub type RemoteKey = Box<dyn Any + Send>;

/// What a post moves between; the blocks come beside it.
#[derive(Clone, Copy)]
pub struct Post<'a> {
    pub direction: Direction,
    pub local: Local<'a>,
    pub remote: &'a RemoteKey,
}

/// What has to happen before an idle link needs attention again.
#[derive(Debug, Default)]
pub struct Sleep {
    /// Descriptors to watch, shared with no other link.
    pub readable: Vec<RawFd>,
    pub writable: Vec<RawFd>,
    /// The longest to sleep. Zero means that there is work now.
    pub limit: Option<Duration>,
}

impl Sleep {
    /// Shortens the sleep to `limit`.
    pub fn at_most(&mut self, limit: Duration) {
        self.limit = Some(self.limit.map_or(limit, |known| known.min(limit)));
    }
}

/// What the kernel knows of a socket's other end, whatever is still unread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    HungUp,
    /// It has acknowledged this many bytes. A closed socket acknowledges no more.
    Acknowledged(u64),
    /// It has not hung up, and there is no more to learn by sending.
    Open,
}

/// One rail of a connection. No call blocks, and only one thread calls at a time.
///
/// Any error ends the link. **Dropping it is the fence:** once `drop` returns, nothing sent over
/// it touches this process's memory, and `drop` needs no answer from the peer.
///
/// Each turn of the engine calls `poll`, then `receive`, then `send` and `post` if it has work.
///
/// # Safety
/// The engine does pointer arithmetic on the counts that `send`, `receive` and `poll` return, and
/// frees memory once a link is dropped. Both must be as described here.
pub unsafe trait Link: Send {
    fn capabilities(&self) -> Capabilities;

    /// Both ends, for errors: devices and GIDs, or socket addresses.
    fn describe(&self) -> String;

    /// For a link fresh from [`Offer::complete`](crate::Offer::complete): what the end that
    /// answered still waits for, if anything. It travels to that end's [`Link::confirm`].
    fn confirmation(&self) -> Option<Vec<u8>> {
        None
    }

    fn confirm(&mut self, _confirmation: &[u8]) {}

    /// Whether its stream is encrypted and signed.
    fn is_encrypted(&self) -> bool {
        false
    }

    /// Whether it is a socket to another host. The engine then adds flows beside it while that
    /// helps, and sizes their windows to the path.
    fn crosses_network(&self) -> bool {
        false
    }

    /// Appends a prefix of `head`, then of `body`, to a reliable, ordered byte stream, and returns
    /// its length: 0 when the stream is full. The engine passes the rest again on its next call.
    ///
    /// # Safety
    /// `body` is readable during the call, and for as long as [`Link::borrows`] holds.
    unsafe fn send(&mut self, head: &[u8], body: &[Span]) -> Result<usize>;

    /// Fills `body`, then `spill`, from the stream, and returns the count: 0 when nothing waits.
    /// It may stop early, and should stop where `spill` would take what the peer sent as `body`,
    /// unless it would then return 0. What it put in `body` is visible to every thread.
    ///
    /// # Safety
    /// `body` is writable during the call, and for as long as [`Link::borrows`] holds.
    unsafe fn receive(&mut self, body: &[Span], spill: &mut [u8]) -> Result<usize>;

    /// How many bytes have arrived since the last call that `receive` holds back until the rest of
    /// their record comes. They show that a slow peer is alive.
    fn take_held_back(&mut self) -> usize {
        0
    }

    /// Whether the link still works on `body` spans whose bytes it has yet to report. The engine
    /// passes the unreported rest again on each call, and drops the link to take that memory back.
    fn borrows(&self) -> bool {
        false
    }

    /// The address that the next `send` stores to, if the peer polls it. The engine prefetches it.
    fn next_store(&self) -> Option<usize> {
        None
    }

    /// Whether the first bytes to come after `prepare_sleep` make a descriptor readable until the
    /// next `check`, though they are received before that.
    fn has_doorbell(&self) -> bool {
        false
    }

    /// Unpacks the key of a region that the peer registered with its end's transport.
    fn import_key(&mut self, _key: &[u8]) -> Result<RemoteKey> {
        Err(no_rma())
    }

    /// Starts as many of `slices` as there is room for, advancing the cursor past them. A call
    /// that takes any bytes is one post; one that takes none is back-pressure. Offsets count from
    /// the start of each region.
    ///
    /// # Safety
    /// The slices lie within the local memory, which stays registered until `poll` has reported
    /// the post or the link is dropped.
    unsafe fn post(&mut self, _post: Post<'_>, _slices: &mut Slices<'_>) -> Result<()> {
        Err(no_rma())
    }

    /// Whether bytes that are sent after a write was posted reach the peer only once that write is
    /// visible there, in GPU memory too, and never if it fails.
    fn stream_follows_writes(&self) -> bool {
        false
    }

    /// Starts a post by which the peer's NIC adds `value` to the aligned 64-bit word at `offset`.
    /// That NIC's port is one of the region's [`Registration::atomic_ports`]. False is
    /// back-pressure.
    fn fetch_add(&mut self, _remote: &RemoteKey, _offset: u64, _value: u64) -> Result<bool> {
        Err(Error::failed("this link has no atomics"))
    }

    /// What the word held before an addition. Call once for each that `poll` has reported, in order.
    fn take_fetched(&mut self) -> u64 {
        0
    }

    /// On a link with no stream: starts a post that moves nothing but needs the other end to
    /// answer. False is back-pressure.
    fn probe(&mut self) -> Result<bool> {
        Err(no_rma())
    }

    /// Does the link's own work, and returns how many more posts are complete, oldest first.
    /// Complete means that every byte is in the destination's memory, visible to a reader there.
    fn poll(&mut self) -> Result<usize> {
        Ok(0)
    }

    /// The checks too slow for every turn: drains wake-up descriptors, looks for a hang-up or a
    /// port event. Called after each sleep, and about every millisecond while the link is busy.
    fn check(&mut self) -> Result<()> {
        Ok(())
    }

    /// Asks to be woken for arriving bytes, completions and, if `sending`, room in the stream.
    /// The engine may go on calling the link meanwhile.
    fn prepare_sleep(&mut self, sending: bool, sleep: &mut Sleep) -> Result<()>;

    /// `None` unless the link is a socket.
    fn standing(&self) -> Option<Standing> {
        None
    }

    /// Whether dropping it may take more than a moment. The engine then does that on another thread.
    fn closes_slowly(&self) -> bool {
        self.capabilities().rma
    }

    /// Makes dropping the link discard what has not been delivered, so that it cannot arrive late.
    fn discard_on_drop(&mut self) {}

    /// Lets the peer map `memory`, where this link and that memory allow it. The ticket travels
    /// to the peer's [`Link::map`]. The peer can then reach the whole of the memory's segment, with
    /// that segment's rights.
    fn share(&mut self, _memory: &Memory) -> Result<Option<(Vec<u8>, Grant)>> {
        Ok(None)
    }

    /// Maps what the peer shared. An error here does not end the link.
    fn map(&mut self, _ticket: &[u8]) -> Result<Window> {
        Err(Error::failed("this link cannot map memory"))
    }
}

fn no_rma() -> Error {
    Error::failed("this link has no native remote memory access")
}
