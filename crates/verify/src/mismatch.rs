//! The report of bytes that are not what was sent.

use std::fmt;

use crate::{FILL, Pattern};

/// What the wrong bytes look like.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Damage {
    /// Every wrong byte is still the fill.
    NeverLanded,
    /// They were right when read again.
    LandedLate,
    /// They are the payload, this many bytes further on than it belongs.
    Shifted(i64),
    /// They are the previous round's.
    Stale,
    /// None of the above.
    Corrupt,
    /// The payload is right, but a guard beside it was written.
    Overrun,
}

impl fmt::Display for Damage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NeverLanded => write!(f, "never landed (all still the fill value {FILL:02x})"),
            Self::LandedLate => f.write_str("landed late (right when read again)"),
            Self::Shifted(by) => write!(f, "shifted by {by:+} bytes"),
            Self::Stale => f.write_str("stale from the previous round"),
            Self::Corrupt => f.write_str("corrupt"),
            Self::Overrun => f.write_str("overrun (guard bytes were written)"),
        }
    }
}

/// A destination that does not hold its payload. `Display` and `Debug` give the report.
#[derive(Clone)]
pub struct Mismatch {
    pub damage: Damage,
    pub pattern: Pattern,
    /// Where the destination starts in its region, and its length.
    pub at: u64,
    pub len: u64,
    /// How many bytes are wrong: of the guards for an overrun, else of the payload.
    pub wrong: u64,
    /// The first of them, counted from the destination's start; negative in the guard before it.
    pub first: i64,
    /// Up to 16 bytes from there.
    pub expected: Vec<u8>,
    pub found: Vec<u8>,
}

impl fmt::Display for Mismatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { damage, pattern, at, len, wrong, first, .. } = self;
        let relation = if *damage == Damage::Overrun { "guard bytes around" } else { "of" };
        writeln!(f, "{wrong} {relation} {len} bytes are wrong: {damage}")?;
        let in_region = at.wrapping_add_signed(*first);
        write!(f, "first at offset {first} ({in_region} in the region), ")?;
        writeln!(f, "seed {:#x}, round {}", pattern.seed(), pattern.round())?;
        writeln!(f, "expected {}", hex(&self.expected))?;
        write!(f, "found    {}", hex(&self.found))
    }
}

// So that `unwrap` prints the report.
impl fmt::Debug for Mismatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Mismatch {}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect::<Vec<_>>().join(" ")
}
