//! The one error type.

use std::any::Any;
use std::sync::Arc;
use std::{fmt, io};

use ferrywire_transport as transport;
use rustix::io::Errno;

/// A result whose error is an [`Error`].
pub type Result<T> = std::result::Result<T, Error>;

/// What went wrong, for a program to act on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The request or setting is wrong in itself. Nothing was moved.
    Invalid,
    /// The peer exited, fell silent, closed the connection or could not be reached.
    PeerLost,
    /// The token does not match, or the region does not allow this.
    AccessDenied,
    /// The transfer was cancelled, and nothing more of it lands on either side.
    Cancelled,
    /// The engine, the peer or one of the regions is closed, or belongs to the parent process.
    Closed,
    /// The peer has no region of that name.
    NotFound,
    /// The two ends share no transport or version, or the feature is switched off.
    Unsupported,
    /// This call stopped waiting. What it waited for is still running.
    Timeout,
    /// The message is longer than its receive, which holds the part that fits.
    Truncated,
    /// The system refused something: memory, locked memory, a port, a device.
    System,
    /// The engine's queues are at their limit. Wait for earlier transfers, and then submit again.
    QueueFull,
}

/// Why a call failed, where its [`ErrorKind`] leaves that open.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Cause {
    /// The peer's program closed the connection or its engine.
    PeerClosed,
    /// The peer's engine gave this one up.
    PeerGaveUp,
    /// The peer's sockets closed without a goodbye, as when its process is killed.
    HungUp,
    /// The peer has not answered for `timeout`: it is frozen or cut off.
    Silent,
    /// Every path to the peer has failed.
    NoPath,
    /// The peer sent something that the protocol forbids.
    Protocol,
    /// The host's name could not be resolved.
    Unresolved,
    /// No connection could be made to the address.
    Unreachable,
    /// A peer is stopped inside a copy. **Do not reuse the memory** until `close` has succeeded.
    MemoryBusy,
    /// A bug in ferrywire ended the connection.
    Bug,
}

/// A failure, in words and as data.
#[derive(Clone)]
pub struct Error(Arc<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    message: String,
    cause: Option<Cause>,
    peer: Option<String>,
    source: Option<Arc<io::Error>>,
}

impl Error {
    /// An error of a program's own, for code that gives this crate's [`Result`].
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        let message = message.into();
        Self(Arc::new(Details { kind, message, cause: None, peer: None, source: None }))
    }

    /// A [`System`](ErrorKind::System) error. If `cause` is an [`io::Error`], it keeps its number.
    #[cold]
    pub fn system(doing: &str, cause: impl fmt::Display + Any) -> Self {
        Self::new(ErrorKind::System, format!("{doing}: {cause}")).with_source(&cause)
    }

    /// An allocation whose size the caller chose has failed.
    pub fn out_of_memory(what: impl fmt::Display) -> Self {
        Self::system(&format!("there is no room for {what}"), Errno::NOMEM)
    }

    /// The same failure, with `context` before its words.
    #[must_use]
    pub fn context(self, context: impl fmt::Display) -> Self {
        self.edit(|details| details.message = format!("{context}: {}", details.message))
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Why, where the kind has several causes that a program may treat differently.
    pub fn cause(&self) -> Option<Cause> {
        self.0.cause
    }

    /// The address of the peer that it concerns.
    pub fn peer(&self) -> Option<&str> {
        self.0.peer.as_deref()
    }

    /// The system's `errno`, where a system call was the cause.
    pub fn raw_os_error(&self) -> Option<i32> {
        self.0.source.as_ref()?.raw_os_error()
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    pub(crate) fn closed(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Closed, message)
    }

    pub(crate) fn lost(cause: impl fmt::Display + Any) -> Self {
        Self::new(ErrorKind::PeerLost, cause.to_string()).with_source(&cause)
    }

    pub(crate) fn because(self, cause: Cause) -> Self {
        self.edit(|details| details.cause = Some(cause))
    }

    /// Names the peer, unless it names one already.
    #[cold]
    pub(crate) fn about(self, peer: &str) -> Self {
        if self.0.peer.is_some() {
            return self;
        }
        self.edit(|details| details.peer = Some(peer.to_owned()))
    }

    /// Gives it the number of a system call that failed elsewhere.
    pub(crate) fn with_errno(self, errno: Option<i32>) -> Self {
        self.edit(|details| details.source = errno.map(io::Error::from_raw_os_error).map(Arc::new))
    }

    fn with_source(self, cause: &dyn Any) -> Self {
        self.with_errno(os_error_of(cause))
    }

    fn edit(mut self, change: impl FnOnce(&mut Details)) -> Self {
        change(Arc::make_mut(&mut self.0));
        self
    }
}

fn os_error_of(cause: &dyn Any) -> Option<i32> {
    if let Some(cause) = cause.downcast_ref::<io::Error>() {
        return cause.raw_os_error();
    }
    if let Some(cause) = cause.downcast_ref::<transport::Error>() {
        return cause.raw_os_error();
    }
    cause.downcast_ref::<Errno>().map(|cause| cause.raw_os_error())
}

// An `io::Error` made from a number has no interior state for a panic to break.
impl std::panic::UnwindSafe for Error {}
impl std::panic::RefUnwindSafe for Error {}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Details { kind, message, cause, .. } = &*self.0;
        let mut shown = f.debug_struct("Error");
        shown.field("kind", kind).field("cause", cause).field("message", message).finish()
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(self.0.source.as_deref()?)
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match error.kind() {
            ErrorKind::Invalid => io::ErrorKind::InvalidInput,
            ErrorKind::PeerLost => io::ErrorKind::ConnectionAborted,
            ErrorKind::AccessDenied => io::ErrorKind::PermissionDenied,
            ErrorKind::Closed => io::ErrorKind::NotConnected,
            ErrorKind::NotFound => io::ErrorKind::NotFound,
            ErrorKind::Unsupported => io::ErrorKind::Unsupported,
            ErrorKind::Timeout => io::ErrorKind::TimedOut,
            ErrorKind::Truncated => io::ErrorKind::InvalidData,
            ErrorKind::QueueFull => io::ErrorKind::WouldBlock,
            ErrorKind::Cancelled | ErrorKind::System => {
                error.0.source.as_ref().map_or(io::ErrorKind::Other, |source| source.kind())
            }
        };
        Self::new(kind, error)
    }
}
