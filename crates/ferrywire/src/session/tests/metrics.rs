//! Latencies and ages, on a clock that the test sets.

use std::time::Duration;

use ferrywire_transport::Block;

use super::driver::{Driver, FIRST};
use crate::session::{FollowUp, RailIndex};

const WORD: [Block; 1] = [Block::new(0, 0, 8)];

fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

#[test]
fn a_transfer_is_timed_from_its_submission_to_its_end() {
    let mut driver = Driver::open(1);
    driver.answer_all();
    for (now, oldest) in [(10, 0), (13, 3)] {
        driver.now = ms(now);
        driver.write(&WORD, None);
        let stats = driver.session.stats(driver.now);
        assert_eq!((stats.oldest, stats.rails[0].oldest), (ms(oldest), ms(oldest)));
    }
    driver.now = ms(20);
    driver.answer(FIRST);
    assert_eq!(driver.session.stats(ms(21)).oldest, ms(8));
    driver.now = ms(43);
    driver.answer(FIRST);

    let stats = driver.session.stats(ms(50));
    assert_eq!((stats.latency.count(), stats.latency.sum()), (2, ms(10 + 30)));
    assert_eq!((stats.rails[0].latency.count(), stats.rails[0].latency.sum()), (1, ms(10)));
    assert_eq!((stats.oldest, stats.rails[0].oldest), (ms(0), ms(0)));
}

#[test]
fn the_slow_rail_stands_out() {
    let mut driver = Driver::open(2);
    driver.answer_all();
    driver.write(&[Block::new(0, 0, 256 << 10)], None);
    driver.now = ms(1);
    while driver.answer(FIRST) {}
    let ages: Vec<_> = driver.session.stats(ms(30)).rails.iter().map(|it| it.oldest).collect();
    assert_eq!(ages, [ms(0), ms(30)]);

    driver.now = ms(31);
    while driver.answer(RailIndex(1)) {}
    let stats = driver.session.stats(driver.now);
    let sums: Vec<_> = stats.rails.iter().map(|rail| rail.latency.sum()).collect();
    assert_eq!((sums, stats.latency.sum()), (vec![ms(1), ms(31)], ms(31)));
}

#[test]
fn a_notification_that_has_no_answer_ages_on_its_rail() {
    let mut driver = Driver::open(1);
    driver.answer_all();
    driver.session.follow_up(0, FollowUp::Notify(vec![1]), Vec::new()).unwrap();
    driver.run();
    assert_eq!(driver.session.stats(ms(5)).rails[0].oldest, ms(5));
}

#[test]
fn a_flood_reads_the_clock_seldom_and_still_counts_in_full() {
    let mut driver = Driver::open(1);
    driver.answer_all();
    let count = 1024 + 61 * 100;
    for _ in 0..count {
        driver.write(&WORD, None);
        driver.now += Duration::from_micros(3);
        driver.answer(FIRST);
    }
    assert_eq!(driver.stamps, 2 * (1024 + 100));
    let stats = driver.session.stats(driver.now);
    for latency in [stats.latency, stats.rails[0].latency] {
        assert_eq!((latency.count(), latency.sum()), (count, Duration::from_micros(3 * count)));
    }

    driver.tick();
    driver.write(&WORD, None);
    assert_eq!(driver.stamps, 2 * (1024 + 100) + 1, "after a tick each one is timed again");
}
