//! The engine's log, which goes nowhere unless the program or its user asks for it.

use std::ffi::{c_char, c_int, c_void};
use std::io::{self, Write};

use tracing::level_filters::LevelFilter;
use tracing::{Level, Metadata};
use tracing_subscriber::fmt::MakeWriter;

use crate::arguments::required;
use crate::errors::{Outcome, c_string, ferrywire_status, guard, invalid};

/// Takes one line of the log, with its syslog level: 3 error, 4 warning, 6 info or 7 debug. Any
/// thread may call it, also under the engine's locks, so it must not call ferrywire or throw.
pub type ferrywire_logger =
    Option<unsafe extern "C" fn(context: *mut c_void, level: c_int, line: *const c_char)>;

#[derive(Clone, Copy)]
struct Sink {
    logger: unsafe extern "C" fn(*mut c_void, c_int, *const c_char),
    context: usize,
    level: c_int,
}

impl MakeWriter<'_> for Sink {
    type Writer = Self;

    fn make_writer(&self) -> Self {
        *self
    }

    fn make_writer_for(&self, event: &Metadata<'_>) -> Self {
        let level = match *event.level() {
            Level::ERROR => 3,
            Level::WARN => 4,
            Level::INFO => 6,
            _ => 7,
        };
        Self { level, ..*self }
    }
}

impl Write for Sink {
    /// Each event comes in one piece.
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        let line = c_string(String::from_utf8_lossy(event).trim());
        // SAFETY: the header's contract.
        unsafe { (self.logger)(self.context as *mut c_void, self.level, line.as_ptr()) };
        Ok(event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Sends the log to `logger`, from FERRYWIRE_LOG's level or else from info. Call it once, before
/// the first engine. Without it the log goes to standard error, and only if that variable is set.
#[unsafe(no_mangle)]
pub extern "C" fn ferrywire_set_logger(
    logger: ferrywire_logger,
    context: *mut c_void,
) -> ferrywire_status {
    guard(|| {
        let sink =
            Sink { logger: required(logger, "logger")?, context: context as usize, level: 6 };
        let level = ferrywire::log_level()?.unwrap_or(LevelFilter::INFO);
        let log = tracing_subscriber::fmt().with_max_level(level).with_writer(sink);
        let log = log.without_time().with_level(false).with_target(false);
        log.try_init().map_err(|_| invalid("the logger is set once, before the first engine"))
    })
}

pub(crate) fn follow_variable() -> Outcome {
    if let Some(level) = ferrywire::log_level()? {
        let log = tracing_subscriber::fmt().with_max_level(level).with_writer(io::stderr);
        // The program's own logger stays.
        let _ = log.log_internal_errors(false).try_init();
    }
    Ok(())
}

/// For a failure that no caller can be given.
pub(crate) fn warn_of(outcome: ferrywire::Result<()>) {
    if let Err(error) = outcome {
        tracing::warn!("{error}");
    }
}
