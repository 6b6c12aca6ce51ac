//! The guarantees on a simulated network. `SEEDS=7` replays one schedule, and `SEEDS=0..200000` runs many.

mod copies;
mod flows;
mod lanes;
mod leases;
mod nic_atomics;
mod panics;
mod patience;
mod placement;
mod rails;
mod speed;

use std::ops::Range;
use std::panic::catch_unwind;

use ferrywire_sim::{Tally, run_schedule};

fn seeds() -> Range<u64> {
    let Ok(text) = std::env::var("SEEDS") else { return 0..2000 };
    let number = |text: &str| text.trim().parse::<u64>().expect("SEEDS is a number, or FIRST..END");
    text.split_once("..")
        .map_or_else(|| number(&text)..number(&text) + 1, |(first, end)| number(first)..number(end))
}

#[test]
fn the_guarantees_hold_on_every_schedule() {
    let mut tally = Tally::default();
    let mut failed = Vec::new();
    for seed in seeds() {
        match catch_unwind(|| run_schedule(seed)) {
            Ok(its) => tally += its,
            Err(_) => {
                eprintln!("replay this with SEEDS={seed}");
                failed.push(seed);
                assert!(failed.len() < 20, "stopping early");
            }
        }
    }
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
    let count = seeds().count() as u64;
    println!("{tally:?} in {count} schedules");
    // A few schedules need not reach everything.
    let hundreds = count / 100;
    assert!(tally.failovers >= 50 * hundreds, "the schedules hardly fail over");
    assert!(tally.direct_copies >= 10 * hundreds, "callers hardly copy through mappings");
    assert!(tally.copy_steps >= 10 * hundreds, "there are hardly any long mapped copies");
    assert!(tally.interrupted_copies >= hundreds / 2, "those are hardly ever interrupted");
    assert!(tally.staged_copies >= 50 * hundreds, "hardly anything is staged");
    assert!(tally.recalled_leases >= 50 * hundreds, "leases are hardly ever closed in time");
}

#[test]
fn a_schedule_replays_from_its_seed() {
    let run = || (0..30).map(run_schedule).collect::<Vec<_>>();
    assert_eq!(run(), run());
}
