//! The engine's errors as the exceptions of `ferrywire._errors`.

use ferrywire::{Cause, Error, ErrorKind};
use pyo3::exceptions::{PySystemExit, PyValueError};
use pyo3::prelude::*;

use crate::text;

mod class {
    pyo3::import_exception!(ferrywire._errors, AccessDenied);
    pyo3::import_exception!(ferrywire._errors, Cancelled);
    pyo3::import_exception!(ferrywire._errors, Closed);
    pyo3::import_exception!(ferrywire._errors, Error);
    pyo3::import_exception!(ferrywire._errors, MemoryBusy);
    pyo3::import_exception!(ferrywire._errors, NotFound);
    pyo3::import_exception!(ferrywire._errors, PeerLost);
    pyo3::import_exception!(ferrywire._errors, Timeout);
    pyo3::import_exception!(ferrywire._errors, QueueFull);
    pyo3::import_exception!(ferrywire._errors, Truncated);
    pyo3::import_exception!(ferrywire._errors, Unsupported);
}

/// Imports the classes now, as that is no longer possible late in interpreter exit.
pub fn load_classes(py: Python<'_>) {
    py.get_type::<class::AccessDenied>();
    py.get_type::<class::Cancelled>();
    py.get_type::<class::Closed>();
    py.get_type::<class::Error>();
    py.get_type::<class::MemoryBusy>();
    py.get_type::<class::NotFound>();
    py.get_type::<class::PeerLost>();
    py.get_type::<class::Timeout>();
    py.get_type::<class::QueueFull>();
    py.get_type::<class::Truncated>();
    py.get_type::<class::Unsupported>();
}

#[cold]
pub fn exception(kind: ErrorKind, message: impl Into<String>) -> PyErr {
    let message = text::message(&message.into());
    match kind {
        // A traceback from a daemon thread can abort an interpreter that is shutting down.
        // SystemExit ends the thread in silence.
        ErrorKind::Closed | ErrorKind::Cancelled | ErrorKind::PeerLost
            if crate::process::another_thread_is_exiting() =>
        {
            PySystemExit::new_err(())
        }
        ErrorKind::Invalid => PyValueError::new_err(message),
        ErrorKind::AccessDenied => class::AccessDenied::new_err(message),
        ErrorKind::Cancelled => class::Cancelled::new_err(message),
        ErrorKind::Closed => class::Closed::new_err(message),
        ErrorKind::NotFound => class::NotFound::new_err(message),
        ErrorKind::PeerLost => class::PeerLost::new_err(message),
        ErrorKind::Timeout => class::Timeout::new_err(message),
        ErrorKind::QueueFull => class::QueueFull::new_err(message),
        ErrorKind::Truncated => class::Truncated::new_err(message),
        ErrorKind::Unsupported => class::Unsupported::new_err(message),
        _ => class::Error::new_err(message),
    }
}

#[cold]
pub fn invalid(message: impl Into<String>) -> PyErr {
    exception(ErrorKind::Invalid, message)
}

#[cold]
pub fn system(doing: &str, cause: impl Into<std::io::Error>) -> PyErr {
    raise(Error::system(doing, cause.into()))
}

#[cold]
pub fn raise(error: Error) -> PyErr {
    raise_as(&error, error.to_string())
}

/// The exception for `error`, with its attributes, in other words.
#[cold]
pub fn raise_as(error: &Error, message: String) -> PyErr {
    let raised = match error.cause() {
        Some(Cause::MemoryBusy) => class::MemoryBusy::new_err(text::message(&message)),
        _ => exception(error.kind(), message),
    };
    // Fails only for want of memory, and the exception still says what happened.
    let _ = Python::attach(|py| {
        let value = raised.value(py);
        error.raw_os_error().map_or(Ok(()), |errno| value.setattr("errno", errno))?;
        error.peer().map_or(Ok(()), |peer| value.setattr("peer", peer))?;
        error.cause().map_or(Ok(()), |cause| value.setattr("cause", cause_name(cause)))
    });
    raised
}

fn cause_name(cause: Cause) -> Option<&'static str> {
    Some(match cause {
        Cause::PeerClosed => "peer_closed",
        Cause::PeerGaveUp => "peer_gave_up",
        Cause::HungUp => "hung_up",
        Cause::Silent => "silent",
        Cause::NoPath => "no_path",
        Cause::Protocol => "protocol",
        Cause::Unresolved => "unresolved",
        Cause::Unreachable => "unreachable",
        Cause::MemoryBusy => "memory_busy",
        Cause::Bug => "bug",
        _ => return None,
    })
}

/// Room for a number of items that the caller chose, which may be more than memory holds.
pub fn room_for<T>(count: usize, what: &str) -> PyResult<Vec<T>> {
    let mut items = Vec::new();
    match items.try_reserve_exact(count) {
        Ok(()) => Ok(items),
        Err(_) => Err(invalid(format!("{what} has too many items for the memory left: {count}"))),
    }
}

pub trait OrRaise<T> {
    fn or_raise(self) -> PyResult<T>;
}

impl<T> OrRaise<T> for Result<T, Error> {
    #[inline]
    fn or_raise(self) -> PyResult<T> {
        self.map_err(raise)
    }
}

pub fn type_name(object: &Bound<'_, PyAny>) -> String {
    object.get_type().name().map_or_else(|_| "object".into(), |name| name.to_string())
}
