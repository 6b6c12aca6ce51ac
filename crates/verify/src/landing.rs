//! Checks a destination against its payload, and works out what went wrong.

use std::ops::Range;
use std::time::Duration;

use crate::{Damage, FILL, Mismatch, Pattern};

/// The usual number of guard bytes on each side of a destination.
pub const GUARD: u64 = 64;

const STEP: u64 = 64 << 10;
const SHOWN: u64 = 16;
/// How long a late write gets before the destination is read again.
const LATE: Duration = Duration::from_millis(100);
/// How far away misplaced bytes are looked for.
const FURTHEST_SHIFT: u64 = 8 << 20;

/// Memory that is read by copying, since a peer may be writing it.
pub trait Readable {
    fn copy_out(&self, offset: u64, into: &mut [u8]);
}

impl Readable for [u8] {
    fn copy_out(&self, offset: u64, into: &mut [u8]) {
        into.copy_from_slice(&self[offset as usize..][..into.len()]);
    }
}

/// What one destination should hold.
#[derive(Clone, Copy, Debug)]
pub struct Landing {
    pattern: Pattern,
    position: u64,
    at: u64,
    len: u64,
    guard: u64,
}

impl Landing {
    /// The `len` bytes at offset `at` are `pattern` from `position` on (the source's offset).
    pub fn new(pattern: Pattern, position: u64, at: u64, len: u64) -> Self {
        Self { pattern, position, at, len, guard: 0 }
    }

    /// Also, `guard` bytes on each side are still [`FILL`].
    pub fn guarded(self, guard: u64) -> Self {
        assert!(guard <= self.at, "no room for {guard} guard bytes before offset {}", self.at);
        Self { guard, ..self }
    }

    pub fn check(&self, memory: &(impl Readable + ?Sized)) -> Result<(), Mismatch> {
        let mut wrong = self.survey(memory);
        if wrong.count == 0 {
            return self.check_guards(memory);
        }
        let damage = self.classify(memory, &wrong);
        wrong.found.truncate(SHOWN as usize);
        let expected = self.pattern.bytes(self.position + wrong.first, wrong.found.len() as u64);
        Err(self.mismatch(damage, wrong.count, wrong.first as i64, expected, wrong.found))
    }

    /// Reads each byte once, as a second look may find what landed late.
    fn survey(&self, memory: &(impl Readable + ?Sized)) -> Wrong {
        let mut wrong = Wrong::default();
        let previous = self.pattern.round().checked_sub(1).map(|r| self.pattern.in_round(r));
        for_each_step(memory, self.at..self.at + self.len, |start, bytes| {
            let start = start - self.at;
            if wrong.count > 0 {
                wrong.keep(bytes);
            }
            if self.pattern.matches(self.position + start, bytes) {
                return;
            }
            for (index, &byte) in bytes.iter().enumerate() {
                let offset = start + index as u64;
                if byte == self.pattern.byte(self.position + offset) {
                    continue;
                }
                if wrong.count == 0 {
                    wrong.first = offset;
                    wrong.keep(&bytes[index..]);
                }
                wrong.count += 1;
                wrong.fill += u64::from(byte == FILL);
                wrong.stale +=
                    u64::from(previous.is_some_and(|p| byte == p.byte(self.position + offset)));
            }
        });
        wrong
    }

    fn classify(&self, memory: &(impl Readable + ?Sized), wrong: &Wrong) -> Damage {
        std::thread::sleep(LATE);
        if self.survey(memory).count == 0 {
            Damage::LandedLate
        } else if wrong.fill == wrong.count {
            Damage::NeverLanded
        } else if wrong.stale == wrong.count {
            Damage::Stale
        } else {
            self.shift(wrong).map_or(Damage::Corrupt, Damage::Shifted)
        }
    }

    /// Looks for the first misplaced bytes elsewhere in the payload.
    fn shift(&self, wrong: &Wrong) -> Option<i64> {
        let gap = wrong.found.iter().position(|&byte| byte != FILL)?;
        // Eight bytes match by chance about once in 2^40 searches.
        let sample = wrong.found.get(gap..gap + 8)?;
        let belongs = self.position + wrong.first + gap as u64;
        let from = belongs.saturating_sub(FURTHEST_SHIFT);
        let nearby = self.pattern.bytes(from, belongs - from + FURTHEST_SHIFT);
        let came_from = from + nearby.windows(8).position(|window| window == sample)? as u64;
        (came_from != belongs).then(|| belongs.wrapping_sub(came_from) as i64)
    }

    fn check_guards(&self, memory: &(impl Readable + ?Sized)) -> Result<(), Mismatch> {
        let end = self.at + self.len;
        let (mut count, mut first) = (0, None);
        for guard in [self.at - self.guard..self.at, end..end + self.guard] {
            for_each_step(memory, guard, |start, bytes| {
                if let Some(index) = bytes.iter().position(|&byte| byte != FILL) {
                    count += bytes.iter().filter(|&&byte| byte != FILL).count() as u64;
                    let found = bytes[index..].iter().take(SHOWN as usize).copied();
                    first.get_or_insert((start + index as u64, found.collect::<Vec<_>>()));
                }
            });
        }
        let Some((offset, found)) = first else { return Ok(()) };
        let first = offset.wrapping_sub(self.at) as i64;
        Err(self.mismatch(Damage::Overrun, count, first, vec![FILL; found.len()], found))
    }

    fn mismatch(
        &self,
        damage: Damage,
        wrong: u64,
        first: i64,
        expected: Vec<u8>,
        found: Vec<u8>,
    ) -> Mismatch {
        let Self { pattern, at, len, .. } = *self;
        Mismatch { damage, pattern, at, len, wrong, first, expected, found }
    }
}

/// The wrong bytes of one reading.
#[derive(Default)]
struct Wrong {
    count: u64,
    fill: u64,
    stale: u64,
    first: u64,
    /// What was read from `first` on: enough to see past the gap that a shift leaves.
    found: Vec<u8>,
}

impl Wrong {
    fn keep(&mut self, bytes: &[u8]) {
        let room = FURTHEST_SHIFT as usize - self.found.len();
        self.found.extend_from_slice(&bytes[..bytes.len().min(room)]);
    }
}

fn for_each_step(
    memory: &(impl Readable + ?Sized),
    range: Range<u64>,
    mut visit: impl FnMut(u64, &[u8]),
) {
    let mut buffer = vec![0; (range.end - range.start).min(STEP) as usize];
    for start in range.clone().step_by(STEP as usize) {
        let bytes = &mut buffer[..(range.end - start).min(STEP) as usize];
        memory.copy_out(start, bytes);
        visit(start, bytes);
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    const LEN: usize = 200_000;
    const AT: usize = 4099;

    fn pattern() -> Pattern {
        Pattern::new(0xBEEF).in_round(3)
    }

    fn landing() -> Landing {
        Landing::new(pattern(), 1000, AT as u64, LEN as u64).guarded(GUARD)
    }

    fn landed_at(at: usize) -> Vec<u8> {
        let mut memory = vec![FILL; LEN + 2 * AT];
        pattern().fill(1000, &mut memory[at..at + LEN]);
        memory
    }

    fn report(damage: impl FnOnce(&mut [u8])) -> Mismatch {
        let mut memory = landed_at(AT);
        damage(&mut memory[AT..]);
        landing().check(&memory[..]).unwrap_err()
    }

    #[test]
    fn a_right_payload_passes() {
        landing().check(&landed_at(AT)[..]).unwrap();
    }

    #[test]
    fn a_hole_never_landed() {
        let report = report(|memory| memory[65_530..70_000].fill(FILL));
        assert_eq!(
            (report.damage, report.wrong, report.first),
            (Damage::NeverLanded, 4470, 65_530)
        );
        assert_eq!(report.expected, pattern().bytes(66_530, 16));
        assert_eq!(report.found, [FILL; 16]);
    }

    #[test]
    fn bytes_that_are_right_on_a_second_look_landed_late() {
        struct Slow(Cell<bool>, Vec<u8>);
        impl Readable for Slow {
            fn copy_out(&self, offset: u64, into: &mut [u8]) {
                if self.0.replace(true) { self.1.copy_out(offset, into) } else { into.fill(FILL) }
            }
        }
        let report = landing().check(&Slow(Cell::new(false), landed_at(AT))).unwrap_err();
        assert_eq!((report.damage, report.wrong), (Damage::LandedLate, STEP));
    }

    #[test]
    fn a_misplaced_payload_is_shifted() {
        for by in [-4096, -1, 1, 8, 4096] {
            let memory = landed_at(AT.wrapping_add_signed(by));
            assert_eq!(
                landing().check(&memory[..]).unwrap_err().damage,
                Damage::Shifted(by as i64)
            );
        }
    }

    #[test]
    fn the_previous_round_is_stale() {
        let report = report(|memory| pattern().in_round(2).fill(1500, &mut memory[500..900]));
        assert_eq!(report.damage, Damage::Stale);
    }

    #[test]
    fn a_flipped_bit_is_corrupt_and_the_report_shows_it() {
        let report = report(|memory| memory[LEN - 2] ^= 1);
        let [a, b] = [0, 1].map(|n| pattern().byte(1000 + LEN as u64 - 2 + n));
        let expected = format!(
            "1 of 200000 bytes are wrong: corrupt\n\
             first at offset 199998 (204097 in the region), seed 0xbeef, round 3\n\
             expected {a:02x} {b:02x}\n\
             found    {:02x} {b:02x}",
            a ^ 1
        );
        assert_eq!(report.to_string(), expected);
    }

    #[test]
    fn a_written_guard_is_an_overrun() {
        for first in [-64, -1, LEN as i64, LEN as i64 + 63] {
            let mut memory = landed_at(AT);
            memory[AT.wrapping_add_signed(first as isize)] = 0;
            let report = landing().check(&memory[..]).unwrap_err();
            assert_eq!((report.damage, report.wrong, report.first), (Damage::Overrun, 1, first));
        }
    }
}
