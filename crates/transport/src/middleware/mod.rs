//! Links over a library that moves tagged messages in no particular order: what `libfabric` and
//! `ucx` share.
//!
//! Every link has an [`Endpoint`] of its own, so closing that is the fence. The byte stream is
//! numbered messages under credits (`outbound`, `inbound`); native writes and reads are `posts`.

mod cursor;
mod inbound;
mod link;
pub mod listeners;
pub mod location;
#[cfg(test)]
pub mod loopback_test;
mod outbound;
mod pool;
mod posts;
mod provider;
mod region;
pub mod signals;
#[cfg(test)]
mod tests;
mod wire;

use std::sync::Arc;

pub use pool::Pool;
pub use provider::Provider;
pub use wire::MAX_PIECE;

use crate::coverage::Reach;
use crate::{Direction, Memory, Port, Result, Sleep, Span};

/// Numbered messages that may be on their way unread.
const WINDOW: usize = 32;
/// Two more than the window, for messages that only return credit.
pub const RECEIVE_SLOTS: usize = WINDOW + 2;
const SEND_SLOTS: usize = WINDOW;
/// The most uncopied pieces that one message announces.
const PIECES: usize = 32;
/// The longest native write from unregistered memory.
const INLINE: usize = 256;

/// What an operation is for. No two under way are alike, so a library can keep state by index.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum TokenKind {
    ReceiveSlot(usize),
    SendSlot(usize),
    ReceivePiece(usize),
    SendPiece(usize),
    Transfer(usize),
    /// The flush or read that confirms that earlier writes are in memory.
    Confirmation,
    /// An endpoint's own, which it does not report.
    Doorbell,
}

/// A [`TokenKind`] as a number below [`Token::count`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Token(pub usize);

impl Token {
    const SEND_SLOT: usize = RECEIVE_SLOTS;
    const RECEIVE_PIECE: usize = Self::SEND_SLOT + SEND_SLOTS;
    const SEND_PIECE: usize = Self::RECEIVE_PIECE + PIECES;
    const CONFIRMATION: usize = Self::SEND_PIECE + PIECES;
    pub const DOORBELL: Self = Self(Self::CONFIRMATION + 1);
    const TRANSFER: usize = Self::DOORBELL.0 + 1;

    /// How many there are on a link with room for `depth` native writes and reads.
    pub const fn count(depth: usize) -> usize {
        Self::TRANSFER + depth
    }

    fn of(purpose: TokenKind) -> Self {
        Self(match purpose {
            TokenKind::ReceiveSlot(index) => index,
            TokenKind::SendSlot(index) => Self::SEND_SLOT + index,
            TokenKind::ReceivePiece(index) => Self::RECEIVE_PIECE + index,
            TokenKind::SendPiece(index) => Self::SEND_PIECE + index,
            TokenKind::Transfer(index) => Self::TRANSFER + index,
            TokenKind::Confirmation => Self::CONFIRMATION,
            TokenKind::Doorbell => Self::DOORBELL.0,
        })
    }

    fn purpose(self) -> TokenKind {
        match self.0 {
            n @ ..Self::SEND_SLOT => TokenKind::ReceiveSlot(n),
            n @ ..Self::RECEIVE_PIECE => TokenKind::SendSlot(n - Self::SEND_SLOT),
            n @ ..Self::SEND_PIECE => TokenKind::ReceivePiece(n - Self::RECEIVE_PIECE),
            n @ ..Self::CONFIRMATION => TokenKind::SendPiece(n - Self::SEND_PIECE),
            Self::CONFIRMATION => TokenKind::Confirmation,
            n @ Self::TRANSFER.. => TokenKind::Transfer(n - Self::TRANSFER),
            _ => TokenKind::Doorbell,
        }
    }

    pub fn is_receive(self) -> bool {
        matches!(self.purpose(), TokenKind::ReceiveSlot(_) | TokenKind::ReceivePiece(_))
    }
}

/// How an attempt to start an operation went.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Started {
    /// Nothing happened; try again after a poll.
    Busy,
    /// A [`Completion`] will follow.
    Pending,
    /// It finished at once, and no completion follows. A receive never does.
    Done,
}

#[derive(Clone, Copy, Debug)]
pub struct Completion {
    pub token: Token,
    /// For a receive, the length of the message.
    pub len: usize,
}

/// What one NIC's endpoints can do.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The longest message that is copied through the pool.
    pub slot: usize,
    /// The longest operation of any kind.
    pub message: usize,
    /// Messages may start and end in unregistered memory.
    pub direct: bool,
    /// The library pushes even a long message at once, and copies it if no receive is waiting. So
    /// a piece goes only when the peer has asked for it.
    pub eager: bool,
    /// That copy costs less than a round trip, so one message's pieces may go unasked.
    pub runs_ahead: bool,
    /// A receiver may read a message from its sender's memory after the sender has closed.
    pub reads_after_close: bool,
    /// The NIC checks and revokes keys, so native writes and reads are safe to use.
    pub rma: bool,
    /// A write's completion says only that its source is free; [`Endpoint::flush`] says more.
    pub needs_flush: bool,
}

/// One native write or read.
pub struct Transfer<'a, E: Endpoint + ?Sized> {
    pub direction: Direction,
    pub local: Span,
    /// `None` for memory of the endpoint's pool.
    pub registered: Option<&'a E::Registered>,
    pub key: &'a E::Key,
    /// From the start of what `key` opens.
    pub offset: u64,
    /// Another is about to follow, so the NIC need not be told of this one yet. If none does, the
    /// endpoint tells it when it is next polled.
    pub has_successor: bool,
}

/// Which of the two messages that set up a link an address came in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Offer,
    /// The peer has already connected its end.
    Answer,
}

/// A library's handle on one NIC, shared by the links through it.
pub trait Nic: Send + Sync + 'static {
    type Endpoint: Endpoint;

    fn port(&self) -> Port;

    /// The NIC that serves this class of the port's addresses.
    fn for_class(self: &Arc<Self>, _class: &str) -> &Arc<Self> {
        self
    }

    fn limits(&self) -> Limits;

    fn reach(&self, memory: &Memory) -> Reach;

    /// Registers `len` bytes at `offset`, and gives the key to them. The error is `Absent` when the
    /// library cannot do so safely. The key's first 8 bytes are the address, little-endian, by which
    /// a peer names the first byte.
    fn register(self: &Arc<Self>, memory: &Memory, offset: u64, len: usize) -> Result<Keyed<Self>>;

    /// `depth` is how many native writes and reads the user wants under way.
    fn endpoint(self: &Arc<Self>, depth: Option<usize>) -> Result<Self::Endpoint>;
}

pub type Registered<N> = <<N as Nic>::Endpoint as Endpoint>::Registered;
pub type Keyed<N> = (Registered<N>, Vec<u8>);

/// One end of one link. Once it is dropped, the library touches no memory on its behalf.
pub trait Endpoint: Send + 'static {
    type Registered: Send + Sync + 'static;
    /// A peer's key. It is dropped before the endpoint, and after its last operation or `abort`.
    type Key: Send;

    fn pool(&self) -> &Pool;

    fn describe(&self) -> String;

    fn address(&self) -> &[u8];

    /// `address` comes from the peer.
    fn connect(&mut self, address: &[u8], step: Step) -> Result<()>;

    /// See [`Link::confirmation`](crate::Link::confirmation).
    fn confirmation(&self) -> Option<Vec<u8>> {
        None
    }

    fn confirm(&mut self, _confirmation: &[u8]) {}

    /// Whether native writes and reads to the connected peer really are the NIC's own.
    fn reaches_natively(&self) -> bool {
        true
    }

    /// # Safety
    /// `from` is readable until the operation ends, and in the pool unless [`Limits::direct`].
    unsafe fn send(&mut self, tag: u64, from: Span, token: Token) -> Result<Started>;

    /// # Safety
    /// `into` is writable until the operation ends, and in the pool unless [`Limits::direct`].
    unsafe fn receive(&mut self, tag: u64, into: Span, token: Token) -> Result<Started>;

    fn import(&mut self, key: &[u8]) -> Result<Self::Key>;

    /// Unpacks a key of this endpoint's own NIC. Transfers with it go through that NIC and back.
    fn import_own(&mut self, key: &[u8]) -> Result<Self::Key>;

    /// # Safety
    /// The local memory stays registered until the operation ends.
    unsafe fn transfer(&mut self, transfer: Transfer<'_, Self>, token: Token) -> Result<Started>;

    /// Completes once every earlier write has reached the peer.
    fn flush(&mut self, _token: Token) -> Result<Started> {
        Ok(Started::Done)
    }

    /// Makes progress, and appends what completed even if it then fails. The `post` of a refusal
    /// is the number of a [`Token`].
    fn poll(&mut self, completions: &mut Vec<Completion>) -> Result<()>;

    fn prepare_sleep(&mut self, sleep: &mut Sleep) -> Result<()>;

    /// Ends every operation. Only `drop` follows.
    fn abort(&mut self) {}
}
