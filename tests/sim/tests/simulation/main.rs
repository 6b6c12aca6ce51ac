//! The guarantees on a simulated network. `SEEDS=7` replays one schedule, and `SEEDS=0..200000` runs many.

mod patience;
mod rails;
mod speed;

use std::ops::Range;
use std::panic::catch_unwind;

use ferrywire_sim::run_schedule;

fn seeds() -> Range<u64> {
    let Ok(text) = std::env::var("SEEDS") else { return 0..2000 };
    let number = |text: &str| text.trim().parse::<u64>().expect("SEEDS is a number, or FIRST..END");
    text.split_once("..")
        .map_or_else(|| number(&text)..number(&text) + 1, |(first, end)| number(first)..number(end))
}

#[test]
fn the_guarantees_hold_on_every_schedule() {
    let (mut failovers, mut failed) = (0, Vec::new());
    for seed in seeds() {
        match catch_unwind(|| run_schedule(seed)) {
            Ok(count) => failovers += count,
            Err(_) => {
                eprintln!("replay this with SEEDS={seed}");
                failed.push(seed);
                assert!(failed.len() < 20, "stopping early");
            }
        }
    }
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
    println!("{failovers} failovers in {} schedules", seeds().count());
    assert!(failovers >= seeds().count() as u64 / 2, "the schedules hardly fail over");
}

#[test]
fn a_schedule_replays_from_its_seed() {
    let run = || (0..30).map(run_schedule).collect::<Vec<_>>();
    assert_eq!(run(), run());
}
