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

/// A failure, with its cause in words.
#[derive(Clone, Debug)]
pub struct Error {
    kind: ErrorKind,
    message: Arc<str>,
    os_error: Option<Errno>,
}

impl Error {
    #[doc(hidden)]
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into().into(), os_error: None }
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The system's `errno`, where a system call was the cause.
    pub fn raw_os_error(&self) -> Option<i32> {
        self.os_error.map(Errno::raw_os_error)
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    pub(crate) fn closed(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Closed, message)
    }

    #[doc(hidden)]
    pub fn system(doing: &str, cause: impl fmt::Display + Any) -> Self {
        let error = Self::new(ErrorKind::System, format!("{doing}: {cause}"));
        Self { os_error: os_error_of(&cause), ..error }
    }

    pub(crate) fn lost(cause: impl fmt::Display + Any) -> Self {
        Self { os_error: os_error_of(&cause), ..Self::new(ErrorKind::PeerLost, cause.to_string()) }
    }

    /// The same failure, with `context` before its words.
    pub(crate) fn within(self, context: impl fmt::Display) -> Self {
        Self { message: format!("{context}: {self}").into(), ..self }
    }

    /// An allocation whose size the caller chose has failed.
    #[doc(hidden)]
    pub fn out_of_memory(what: impl fmt::Display) -> Self {
        Self::system(&format!("there is no room for {what}"), Errno::NOMEM)
    }
}

fn os_error_of(cause: &dyn Any) -> Option<Errno> {
    if let Some(cause) = cause.downcast_ref::<io::Error>() {
        return Errno::from_io_error(cause);
    }
    if let Some(cause) = cause.downcast_ref::<transport::Error>() {
        return cause.raw_os_error().map(Errno::from_raw_os_error);
    }
    cause.downcast_ref().copied()
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}
