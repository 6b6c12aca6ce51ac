//! Errors as the hosts take them: a result code, and a message for their log.

use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};

use ferrywire::ErrorKind;

pub type Result<T> = std::result::Result<T, Failure>;

/// `ncclResult_t`. FlagCX gives these the same numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub enum Code {
    Success = 0,
    SystemError = 2,
    InternalError = 3,
    InvalidArgument = 4,
    InvalidUsage = 5,
    RemoteError = 6,
}

#[derive(Clone, Debug)]
pub struct Failure {
    pub code: Code,
    /// Empty once it has been logged.
    pub message: Box<str>,
}

impl Failure {
    #[cold]
    pub fn new(code: Code, message: impl Display) -> Self {
        Self { code, message: message.to_string().into() }
    }

    /// The user's configuration is wrong.
    pub fn usage(message: impl Display) -> Self {
        Self::new(Code::InvalidUsage, message)
    }

    /// An argument's value is wrong.
    pub fn argument(message: impl Display) -> Self {
        Self::new(Code::InvalidArgument, message)
    }

    /// The host broke the interface's rules.
    pub fn misuse(message: impl Display) -> Self {
        Self::new(Code::InternalError, message)
    }

    /// Says what was being done.
    pub fn during(self, doing: impl Display) -> Self {
        Self::new(self.code, format_args!("{doing}: {}", self.message))
    }

    /// A copy to return. Only the first has the message, as FlagCX polls a failed request for ever.
    pub fn report(&mut self) -> Self {
        Self { code: self.code, message: std::mem::take(&mut self.message) }
    }
}

impl From<ferrywire::Error> for Failure {
    fn from(error: ferrywire::Error) -> Self {
        let code = match error.kind() {
            ErrorKind::Invalid => Code::InvalidArgument,
            ErrorKind::Unsupported => Code::InvalidUsage,
            ErrorKind::System => Code::SystemError,
            _ => Code::RemoteError,
        };
        Self::new(code, error)
    }
}

/// Runs a table's slot: no panic gets past, and a failure is logged.
#[inline]
pub fn guard(slot: &str, body: impl FnOnce() -> Result<()>) -> Code {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => Code::Success,
        Ok(Err(failure)) => logged(slot, &failure),
        Err(panic) => {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
            logged(slot, &Failure::misuse(format_args!("a bug in ferrywire: {text}")))
        }
    }
}

#[cold]
fn logged(slot: &str, failure: &Failure) -> Code {
    if !failure.message.is_empty() {
        tracing::warn!("{slot}: {}", failure.message);
    }
    failure.code
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_an_internal_error() {
        assert_eq!(guard("test", || panic!("on purpose")), Code::InternalError);
    }
}
