//! What a provider reports when it fails.

use std::fmt;

pub type Result<T> = std::result::Result<T, Error>;

/// How the engine should react to a provider's error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// This host has no such hardware, or the peer is out of this transport's reach by nature.
    /// The automatic choice passes over it without a warning.
    Absent,
    /// A setting is wrong for this host. Always reaches the user.
    Setting,
    /// The other end closed or reset the link, as it does when its process exits.
    HungUp,
    /// The owner's side refused a key. The link is dead.
    Refused {
        /// The post at fault, counted from the oldest that `Link::poll` has not reported.
        post: usize,
    },
    /// Anything else.
    Failed,
}

/// A failure in words: the device, the cause and, where one is known, the remedy.
#[derive(Clone, Debug)]
pub struct Error {
    kind: ErrorKind,
    message: Box<str>,
    os_error: Option<i32>,
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into().into(), os_error: None }
    }

    pub fn failed(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Failed, message)
    }

    /// A failed system call, with what it was for.
    pub fn os(doing: &str, cause: impl Into<std::io::Error>) -> Self {
        let cause = cause.into();
        Self { os_error: cause.raw_os_error(), ..Self::failed(format!("{doing}: {cause}")) }
    }

    pub fn raw_os_error(&self) -> Option<i32> {
        self.os_error
    }

    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}
