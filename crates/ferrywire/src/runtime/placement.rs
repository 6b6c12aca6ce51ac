//! Moving a worker off a core that it shares with the thread that it serves.
//!
//! Some schedulers wake a thread on its waker's core, and leave both there for tens of milliseconds
//! beside an idle one. That is longer than most transfers.

use std::time::{Duration, Instant};

use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};

/// The pause after a move doubles while moving does not help, as on a host with no idle core.
const PAUSES: [Duration; 2] = [Duration::from_millis(1), Duration::from_secs(1)];

#[derive(Default)]
pub struct Placement {
    /// When the last pause ends, and how long it is.
    pause: Option<(Instant, Duration)>,
}

impl Placement {
    /// Call while the core is shared.
    pub fn leave_shared_core(&mut self, now: Instant) {
        if self.may_move(now) {
            move_to_a_neighbour();
        }
    }

    fn may_move(&mut self, now: Instant) -> bool {
        let length = match self.pause {
            Some((end, _)) if now < end => return false,
            Some((end, length)) if now < end + length => (2 * length).min(PAUSES[1]),
            _ => PAUSES[0],
        };
        self.pause = Some((now + length, length));
        true
    }
}

/// The thread's affinity ends as it began.
fn move_to_a_neighbour() {
    let (Ok(allowed), here) = (sched_getaffinity(None), sched_getcpu()) else { return };
    // Nearest by number, which is likeliest to be nearest the memory too.
    let others = (0..CpuSet::MAX_CPU).filter(|&cpu| cpu != here && allowed.is_set(cpu));
    let Some(neighbour) = others.min_by_key(|cpu| cpu.abs_diff(here)) else { return };
    let mut only = CpuSet::new();
    only.set(neighbour);
    if sched_setaffinity(None, &only).is_ok() {
        let _ = sched_setaffinity(None, &allowed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn moves_that_do_not_help_grow_rare_and_a_quiet_spell_restores_them() {
        let (mut placement, start) = (Placement::default(), Instant::now());
        let mut moves_at = |milliseconds: std::ops::Range<u64>| -> Vec<u64> {
            milliseconds
                .filter(|&at| placement.may_move(start + Duration::from_millis(at)))
                .collect()
        };
        assert_eq!(moves_at(0..100), [0, 1, 3, 7, 15, 31, 63]);
        assert_eq!(moves_at(500..505), [500, 501, 503]);
    }

    #[test]
    fn a_move_leaves_the_affinity_as_it_was() {
        let before = sched_getaffinity(None).unwrap();
        move_to_a_neighbour();
        assert_eq!(sched_getaffinity(None).unwrap(), before);
    }
}
