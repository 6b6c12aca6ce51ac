//! The engine's errors as the exceptions of `ferrywire._errors`.

use ferrywire::{Cause, Error, ErrorKind};
use pyo3::exceptions::{PySystemExit, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyType;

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
    raise(Error::new(kind, message))
}

fn class_of<'py>(py: Python<'py>, error: &Error) -> Bound<'py, PyType> {
    match error.kind() {
        _ if error.cause() == Some(Cause::MemoryBusy) => py.get_type::<class::MemoryBusy>(),
        ErrorKind::Invalid => py.get_type::<PyValueError>(),
        ErrorKind::AccessDenied => py.get_type::<class::AccessDenied>(),
        ErrorKind::Cancelled => py.get_type::<class::Cancelled>(),
        ErrorKind::Closed => py.get_type::<class::Closed>(),
        ErrorKind::NotFound => py.get_type::<class::NotFound>(),
        ErrorKind::PeerLost => py.get_type::<class::PeerLost>(),
        ErrorKind::Timeout => py.get_type::<class::Timeout>(),
        ErrorKind::QueueFull => py.get_type::<class::QueueFull>(),
        ErrorKind::Truncated => py.get_type::<class::Truncated>(),
        ErrorKind::Unsupported => py.get_type::<class::Unsupported>(),
        _ => py.get_type::<class::Error>(),
    }
}

#[cold]
pub fn invalid(message: impl Into<String>) -> PyErr {
    PyValueError::new_err(text::message(&message.into()))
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
    // A traceback from a daemon thread can abort an interpreter that is shutting down. SystemExit
    // ends the thread in silence.
    let is_ending =
        matches!(error.kind(), ErrorKind::Closed | ErrorKind::Cancelled | ErrorKind::PeerLost);
    if is_ending && crate::process::another_thread_is_exiting() {
        return PySystemExit::new_err(());
    }
    let message = text::message(&message);
    // The instance is made by hand, as `PyErr::value` panics late in interpreter exit.
    let made = Python::try_attach(|py| {
        let value = class_of(py, error).call1((&message,))?;
        error.raw_os_error().map_or(Ok(()), |errno| value.setattr("errno", errno))?;
        error.peer().map_or(Ok(()), |peer| value.setattr("peer", peer))?;
        error.cause().map_or(Ok(()), |cause| value.setattr("cause", cause_name(cause)))?;
        Ok(PyErr::from_value(value))
    });
    made.map_or_else(|| class::Error::new_err(message), |made| made.unwrap_or_else(|other| other))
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
