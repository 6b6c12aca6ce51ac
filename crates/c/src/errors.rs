//! Failures as data, and the guard that no panic gets past.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;

use ferrywire::{Cause, Error, ErrorKind};

use self::ferrywire_cause::*;
use self::ferrywire_status::*;

/// What went wrong, for a program to act on.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ferrywire_status {
    FERRYWIRE_OK = 0,
    /// An argument or setting is wrong in itself. Nothing was moved.
    FERRYWIRE_INVALID = 1,
    /// The peer exited, fell silent, closed the connection or could not be reached.
    FERRYWIRE_PEER_LOST = 2,
    /// The token does not match, or the region does not allow this.
    FERRYWIRE_ACCESS_DENIED = 3,
    /// The transfer was cancelled, and nothing more of it lands on either side.
    FERRYWIRE_CANCELLED = 4,
    /// The engine, the peer, the lease or a region is closed, or belongs to the parent process.
    FERRYWIRE_CLOSED = 5,
    /// The peer has no region of that name.
    FERRYWIRE_NOT_FOUND = 6,
    /// The two ends share no transport or version, or the feature is switched off.
    FERRYWIRE_UNSUPPORTED = 7,
    /// The call stopped waiting. What it waited for is still running, or a close is not complete.
    FERRYWIRE_TIMEOUT = 8,
    /// The system refused something: memory, locked memory, a port, a device.
    FERRYWIRE_SYSTEM = 9,
    /// The engine's queues are at their limit. Wait for earlier transfers, and submit again.
    FERRYWIRE_QUEUE_FULL = 10,
    /// A bug in ferrywire.
    FERRYWIRE_INTERNAL = 11,
}

/// Why a call failed, where its status leaves that open.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ferrywire_cause {
    FERRYWIRE_CAUSE_NONE = 0,
    /// The peer's program closed the connection or its engine.
    FERRYWIRE_CAUSE_PEER_CLOSED = 1,
    /// The peer's engine gave this one up.
    FERRYWIRE_CAUSE_PEER_GAVE_UP = 2,
    /// The peer's sockets closed without a goodbye, as when its process is killed.
    FERRYWIRE_CAUSE_HUNG_UP = 3,
    /// The peer has not answered for the engine's timeout: it is frozen or cut off.
    FERRYWIRE_CAUSE_SILENT = 4,
    /// Every path to the peer has failed.
    FERRYWIRE_CAUSE_NO_PATH = 5,
    /// The peer sent something that the protocol forbids.
    FERRYWIRE_CAUSE_PROTOCOL = 6,
    /// The host's name could not be resolved.
    FERRYWIRE_CAUSE_UNRESOLVED = 7,
    /// No connection could be made to the address.
    FERRYWIRE_CAUSE_UNREACHABLE = 8,
    /// A peer is stopped inside a copy. Do not reuse the memory until a close has succeeded.
    FERRYWIRE_CAUSE_MEMORY_BUSY = 9,
    /// A bug in ferrywire.
    FERRYWIRE_CAUSE_BUG = 10,
}

/// A failure, in words and as data.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ferrywire_error {
    pub status: ferrywire_status,
    pub cause: ferrywire_cause,
    /// The system's errno, or 0.
    pub os_error: c_int,
    /// Never NULL.
    pub message: *const c_char,
    /// The address of the peer that it concerns, or NULL.
    pub peer: *const c_char,
}

impl ferrywire_error {
    const NONE: Self = Self {
        status: FERRYWIRE_OK,
        cause: FERRYWIRE_CAUSE_NONE,
        os_error: 0,
        message: c"".as_ptr(),
        peer: ptr::null(),
    };
}

pub(crate) enum Failure {
    Error(Error),
    /// A poll has found nothing. Loops meet this often, so it allocates nothing.
    NotYet,
    Panic(String),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Error(error)
    }
}

pub(crate) type Outcome<T = ()> = Result<T, Failure>;

pub(crate) fn invalid(message: impl Into<String>) -> Failure {
    Error::new(ErrorKind::Invalid, message).into()
}

/// An error, and the strings that it points to.
struct Last {
    error: ferrywire_error,
    _strings: [Option<CString>; 2],
}

thread_local! {
    static LAST: RefCell<Last> =
        const { RefCell::new(Last { error: ferrywire_error::NONE, _strings: [None, None] }) };
}

/// This thread's last failure. Its strings last until the thread's next one.
#[unsafe(no_mangle)]
pub extern "C" fn ferrywire_last_error() -> ferrywire_error {
    // A destructor may call while the thread is ending.
    LAST.try_with(|last| last.borrow().error).unwrap_or(ferrywire_error::NONE)
}

/// Runs the body of a call.
#[inline]
pub(crate) fn guard(body: impl FnOnce() -> Outcome) -> ferrywire_status {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => FERRYWIRE_OK,
        Ok(Err(failure)) => remember(failure),
        Err(panic) => {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
            remember(Failure::Panic(format!("this is a bug in ferrywire: {text}")))
        }
    }
}

/// Runs a call that has no status to give.
pub(crate) fn contain(body: impl FnOnce()) {
    let _ = catch_unwind(AssertUnwindSafe(body));
}

/// Makes it this thread's last failure.
pub(crate) fn remember(failure: Failure) -> ferrywire_status {
    let mut error = ferrywire_error::NONE;
    let (mut message, mut peer) = (None, None);
    match failure {
        Failure::NotYet => {
            error.status = FERRYWIRE_TIMEOUT;
            error.message = c"nothing has come or ended yet".as_ptr();
        }
        Failure::Panic(text) => {
            (error.status, error.cause) = (FERRYWIRE_INTERNAL, FERRYWIRE_CAUSE_BUG);
            message = Some(c_string(&text));
        }
        Failure::Error(source) => {
            error.status = status_of(source.kind());
            error.cause = source.cause().map_or(FERRYWIRE_CAUSE_NONE, cause_of);
            error.os_error = source.raw_os_error().unwrap_or(0);
            message = Some(c_string(&source.to_string()));
            peer = source.peer().map(c_string);
        }
    }
    error.message = message.as_ref().map_or(error.message, |text| text.as_ptr());
    error.peer = peer.as_ref().map_or(error.peer, |text| text.as_ptr());
    let _ = LAST.try_with(|last| last.replace(Last { error, _strings: [message, peer] }));
    error.status
}

/// Programs print these, and a peer may have chosen some of the text, so controls are escaped.
pub(crate) fn c_string(text: &str) -> CString {
    let mut plain = String::with_capacity(text.len());
    for letter in text.chars() {
        if letter.is_control() { plain.extend(letter.escape_default()) } else { plain.push(letter) }
    }
    CString::new(plain).unwrap_or_default()
}

fn status_of(kind: ErrorKind) -> ferrywire_status {
    match kind {
        ErrorKind::Invalid => FERRYWIRE_INVALID,
        ErrorKind::PeerLost => FERRYWIRE_PEER_LOST,
        ErrorKind::AccessDenied => FERRYWIRE_ACCESS_DENIED,
        ErrorKind::Cancelled => FERRYWIRE_CANCELLED,
        ErrorKind::Closed => FERRYWIRE_CLOSED,
        ErrorKind::NotFound => FERRYWIRE_NOT_FOUND,
        ErrorKind::Unsupported => FERRYWIRE_UNSUPPORTED,
        ErrorKind::Timeout => FERRYWIRE_TIMEOUT,
        ErrorKind::System => FERRYWIRE_SYSTEM,
        ErrorKind::QueueFull => FERRYWIRE_QUEUE_FULL,
        _ => FERRYWIRE_INTERNAL,
    }
}

fn cause_of(cause: Cause) -> ferrywire_cause {
    match cause {
        Cause::PeerClosed => FERRYWIRE_CAUSE_PEER_CLOSED,
        Cause::PeerGaveUp => FERRYWIRE_CAUSE_PEER_GAVE_UP,
        Cause::HungUp => FERRYWIRE_CAUSE_HUNG_UP,
        Cause::Silent => FERRYWIRE_CAUSE_SILENT,
        Cause::NoPath => FERRYWIRE_CAUSE_NO_PATH,
        Cause::Protocol => FERRYWIRE_CAUSE_PROTOCOL,
        Cause::Unresolved => FERRYWIRE_CAUSE_UNRESOLVED,
        Cause::Unreachable => FERRYWIRE_CAUSE_UNREACHABLE,
        Cause::MemoryBusy => FERRYWIRE_CAUSE_MEMORY_BUSY,
        Cause::Bug => FERRYWIRE_CAUSE_BUG,
        _ => FERRYWIRE_CAUSE_NONE,
    }
}

#[cfg(test)]
mod tests {
    use std::ffi::CStr;

    use super::*;

    #[test]
    fn a_panic_becomes_an_error_whose_text_is_plain() {
        assert_eq!(guard(|| panic!("on\0\npurpose")), FERRYWIRE_INTERNAL);
        // SAFETY: this thread has had no failure since.
        let message = unsafe { CStr::from_ptr(ferrywire_last_error().message) };
        assert_eq!(message, cr"this is a bug in ferrywire: on\u{0}\npurpose");
    }
}
