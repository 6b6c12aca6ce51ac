//! Printing that, unlike `println!`, survives a reader that has gone, as `head` does.
//!
//! Text may come from sysfs, a file, a variable or a peer, so control characters are escaped here.

use std::fmt::Display;
use std::io::{self, Write};

use ferrywire_host::text::{is_unprintable, printable};

use crate::Failure;

/// Prints one line on standard output.
pub fn line(text: impl Display) -> Result<(), Failure> {
    verbatim(printable(&text.to_string()))
}

/// For text that a program reads back. A closed pipe is no failure; a full disk is.
pub fn verbatim(text: impl Display) -> Result<(), Failure> {
    match io::stdout().lock().write_all(format!("{text}\n").as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Failure::failed(format!("writing to standard output: {error}")))
        }
        _ => Ok(()),
    }
}

/// Prints the one JSON document of a `--json` run.
pub fn json(document: &impl serde::Serialize) -> Result<(), Failure> {
    let json = serde_json::to_string_pretty(document).map_err(Failure::failed)?;
    // JSON itself escapes only ASCII's control characters. The others can only be in its strings.
    let mut escaped = String::with_capacity(json.len());
    for character in json.chars() {
        match character != '\n' && is_unprintable(character) {
            true => escaped += &format!("\\u{:04x}", u32::from(character)),
            false => escaped.push(character),
        }
    }
    verbatim(escaped)
}

/// Prints one line on standard error.
pub fn note(text: impl Display) {
    write_error(printable(&text.to_string()));
}

/// Prints text of several lines on standard error. The later ones are indented, so that none can
/// pass for a line of its own.
pub fn long_note(text: impl Display) {
    write_error(text.to_string().split('\n').map(printable).collect::<Vec<_>>().join("\n    "));
}

/// In one write, so that ranks' lines do not mix.
fn write_error(text: String) {
    // There is nowhere left to report a failure of this.
    let _ = io::stderr().write_all((text + "\n").as_bytes());
}

/// Where the log goes. Each event is one write, and becomes one [`note`].
pub struct Log;

impl Write for Log {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        note(String::from_utf8_lossy(event).trim_end_matches('\n'));
        Ok(event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
