//! The engine's `tracing` events as records of the `ferrywire` logger.

use std::fmt::{Debug, Write};
use std::sync::atomic::{AtomicU8, Ordering};

use pyo3::exceptions::PyKeyboardInterrupt;
use pyo3::prelude::*;
use tracing::field::{Field, Visit};
use tracing::subscriber::Interest;
use tracing::{Event, Level, Metadata, Subscriber, span};

use crate::errors::OrRaise;
use crate::{deferred, modules, text};

const INFO: u8 = 20;
const OFF: u8 = 60;

/// The lowest level passed on. It is `INFO` at most, so that `logging` may be set up at any time.
static THRESHOLD: AtomicU8 = AtomicU8::new(INFO);

fn python_level(level: Level) -> u8 {
    match level {
        Level::ERROR => 40,
        Level::WARN => 30,
        Level::INFO => INFO,
        Level::DEBUG => 10,
        Level::TRACE => 5,
    }
}

pub fn install() {
    // Fails only if the module is initialised twice, and then the first subscriber stays.
    let _ = tracing::subscriber::set_global_default(Bridge);
}

/// Applies `FERRYWIRE_LOG`, and learns whether anyone wants debug records.
pub fn refresh(py: Python<'_>) -> PyResult<()> {
    let asked = ferrywire::log_level().or_raise()?;
    let asked = asked.map(|filter| filter.into_level().map_or(OFF, python_level));
    let level: u8 = modules::LOG.get(py)?.call_method1("configure", (asked,))?.extract()?;
    THRESHOLD.store(level.min(INFO), Ordering::Relaxed);
    Ok(())
}

pub struct Record {
    level: u8,
    message: String,
}

impl Record {
    /// A warning in place of the records that a full queue dropped.
    pub fn of_dropped(count: u64) -> Self {
        let message =
            format!("{count} log records were dropped, as Python did not take them in time");
        Self { level: python_level(Level::WARN), message }
    }

    pub fn emit(self, py: Python<'_>) {
        let module = modules::LOG.get(py);
        match module.and_then(|module| module.call_method1("emit", (self.level, self.message))) {
            Ok(_) => {}
            // Ctrl-C struck inside a handler: it is meant for the caller.
            Err(error) if error.is_instance_of::<PyKeyboardInterrupt>(py) => {
                // SAFETY: it has no preconditions.
                unsafe { pyo3::ffi::PyErr_SetInterrupt() }
            }
            Err(error) => error.write_unraisable(py, None),
        }
    }
}

impl Visit for Record {
    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        if field.name() == "message" {
            self.message.insert_str(0, &format!("{value:?}"));
        } else {
            let _ = write!(self.message, " {field}={value:?}");
        }
    }
}

struct Bridge;

impl Subscriber for Bridge {
    fn register_callsite(&self, _: &'static Metadata<'static>) -> Interest {
        Interest::sometimes()
    }

    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && python_level(*metadata.level()) >= THRESHOLD.load(Ordering::Relaxed)
    }

    fn event(&self, event: &Event<'_>) {
        let level = python_level(*event.metadata().level());
        let mut record = Record { level, message: String::new() };
        event.record(&mut record);
        record.message = text::message(&record.message);
        deferred::log(record);
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}
