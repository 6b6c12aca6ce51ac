//! Faults made on purpose, to prove that each is caught and reaches the report.

use std::cell::Cell;
use std::fmt;
use std::str::FromStr;

use ferrywire::Region;

use super::Work;
use crate::runner::{Rank, Stop};
use crate::{FILL, Pattern, Readable};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    NeverLanded,
    Late,
    Shifted,
    Stale,
    Corrupt,
    Overrun,
    Fail,
    Hang,
    Freeze,
    Die,
}

const KINDS: [(&str, Kind); 10] = [
    ("never-landed", Kind::NeverLanded),
    ("late", Kind::Late),
    ("shifted", Kind::Shifted),
    ("stale", Kind::Stale),
    ("corrupt", Kind::Corrupt),
    ("overrun", Kind::Overrun),
    ("fail", Kind::Fail),
    ("hang", Kind::Hang),
    ("freeze", Kind::Freeze),
    ("die", Kind::Die),
];

/// Written `KIND` or `KIND@RANK`; the rank is 1 unless given.
#[derive(Clone, Copy, Debug)]
pub struct Fault {
    kind: Kind,
    rank: usize,
}

impl FromStr for Fault {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, rank) = text.split_once('@').unwrap_or((text, "1"));
        match (KINDS.iter().find(|(known, _)| *known == name), rank.parse()) {
            (Some(&(_, kind)), Ok(rank)) => Ok(Self { kind, rank }),
            _ => Err(format!(
                "it takes KIND or KIND@RANK; the kinds: {}",
                KINDS.map(|k| k.0).join(", ")
            )),
        }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = KINDS.iter().find(|(_, kind)| *kind == self.kind).map_or("", |(name, _)| name);
        write!(f, "{name}@{}", self.rank)
    }
}

impl Fault {
    pub fn rank(self) -> usize {
        self.rank
    }

    /// Damage needs a payload long enough to recognise it in.
    pub(super) fn suits(self, work: Work) -> bool {
        matches!(work, Work::Exchange(_, 256..))
    }

    /// The faults of a whole rank, which come before the case's first barrier.
    pub(super) fn strike(self, rank: &Rank) -> Result<(), Stop> {
        if !matches!(self.kind, Kind::Fail | Kind::Hang | Kind::Freeze | Kind::Die) {
            return Ok(());
        }
        let failure =
            Stop::failed(format!("injected fault {self}\nbefore a <barrier> & on purpose"));
        if self.kind == Kind::Fail {
            return Err(failure);
        }
        rank.record(failure);
        if self.kind != Kind::Hang {
            // SAFETY: no memory is involved.
            unsafe {
                libc::raise(if self.kind == Kind::Die { libc::SIGKILL } else { libc::SIGSTOP })
            };
        }
        loop {
            std::thread::park();
        }
    }

    /// Spoils the `len` bytes at `at`, which hold `pattern` from `position` on.
    pub(super) fn damage(
        self,
        region: &Region,
        pattern: Pattern,
        position: u64,
        at: u64,
        len: u64,
    ) -> ferrywire::Result<Damaged<'_>> {
        let half = len / 2;
        let (offset, bytes) = match self.kind {
            Kind::NeverLanded => (half, vec![FILL; (len - half) as usize]),
            Kind::Late => (0, vec![FILL; 100]),
            Kind::Shifted => (8, pattern.bytes(position, len - 8)),
            Kind::Stale => (0, pattern.in_round(pattern.round() - 1).bytes(position, len)),
            Kind::Corrupt => (half, Pattern::new(!pattern.seed()).bytes(0, 16)),
            Kind::Overrun => (len, pattern.bytes(position + len, 3)),
            Kind::Fail | Kind::Hang | Kind::Freeze | Kind::Die => (0, Vec::new()),
        };
        region.write_at(at + offset, &bytes)?;
        let late = (self.kind == Kind::Late).then(|| (at, pattern.bytes(position, 100)));
        Ok(Damaged { region, late: Cell::new(late) })
    }
}

/// A region in which some bytes may land only after the first look.
pub(super) struct Damaged<'a> {
    region: &'a Region,
    late: Cell<Option<(u64, Vec<u8>)>>,
}

impl Readable for Damaged<'_> {
    fn copy_out(&self, offset: u64, into: &mut [u8]) {
        self.region.copy_out(offset, into);
        if let Some((at, bytes)) = self.late.take() {
            self.region.write_at(at, &bytes).expect("this range was just written");
        }
    }
}
