//! Sends the plugin's and the engine's events to the host's logger.

use std::ffi::{CString, c_char, c_int, c_ulong};
use std::fmt::{self, Write as _};
use std::io::Write as _;
use std::sync::Mutex;

use ferrywire_host::text::printable;
use tracing::field::{Field, Visit};
use tracing::level_filters::LevelFilter;
use tracing::subscriber::Interest;
use tracing::{Event, Level, Metadata, Subscriber, span};

use crate::failure::{Failure, Result};
use crate::lock;

/// `ncclDebugLogger_t`: level, subsystems, file, line, then as `printf`.
pub type Logger = unsafe extern "C" fn(c_int, c_ulong, *const c_char, c_int, *const c_char, ...);

const WARN: c_int = 2;
const INFO: c_int = 3;
const INIT_AND_NET: c_ulong = 1 | 16;

#[derive(Clone, Copy)]
struct Sink {
    logger: Option<Logger>,
    /// What `FERRYWIRE_LOG` asks for.
    asked: Option<LevelFilter>,
}

static SINK: Mutex<Sink> = Mutex::new(Sink { logger: None, asked: None });

impl Sink {
    /// A host's logger filters for itself. Without one, nothing is printed unasked.
    fn level(self) -> LevelFilter {
        let usual = if self.logger.is_some() { LevelFilter::INFO } else { LevelFilter::OFF };
        self.asked.unwrap_or(usual)
    }
}

/// Starts logging, to `logger` if the host has one.
pub fn start(logger: Option<Logger>) -> Result<()> {
    let asked = ferrywire::log_level();
    {
        let mut sink = lock(&SINK);
        sink.logger = logger.or(sink.logger);
        sink.asked = asked.clone().unwrap_or(None);
    }
    // This library has its own copy of `tracing`, so only an earlier call can have set one.
    let _ = tracing::subscriber::set_global_default(Forwarder);
    tracing::callsite::rebuild_interest_cache();
    asked.map(drop).map_err(Failure::usage)
}

/// Forgets the host's logger, whose code may be unloaded next.
pub fn stop() {
    lock(&SINK).logger = None;
}

struct Forwarder;

impl Subscriber for Forwarder {
    fn register_callsite(&self, _: &'static Metadata<'static>) -> Interest {
        Interest::sometimes()
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(lock(&SINK).level())
    }

    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && *metadata.level() <= lock(&SINK).level()
    }

    fn event(&self, event: &Event<'_>) {
        let mut line = Line("NET/ferrywire:".to_owned());
        event.record(&mut line);
        let line = printable(&line.0);
        let Some(logger) = lock(&SINK).logger else {
            let _ = writeln!(std::io::stderr(), "{line}");
            return;
        };
        let metadata = event.metadata();
        let (level, subsystems) = match *metadata.level() {
            Level::ERROR | Level::WARN => (WARN, !0),
            _ => (INFO, INIT_AND_NET),
        };
        let c_text = |text: &str| CString::new(text).unwrap_or_default();
        let file = c_text(metadata.file().unwrap_or(""));
        let text = c_text(&line);
        let number = metadata.line().unwrap_or(0) as c_int;
        // SAFETY: the host passed this logger to `init`, and the format takes one string.
        unsafe { logger(level, subsystems, file.as_ptr(), number, c"%s".as_ptr(), text.as_ptr()) };
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}

    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}

    fn enter(&self, _: &span::Id) {}

    fn exit(&self, _: &span::Id) {}
}

struct Line(String);

impl Visit for Line {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        let _ = match field.name() {
            "message" => write!(self.0, " {value:?}"),
            name => write!(self.0, " {name}={value:?}"),
        };
    }
}
