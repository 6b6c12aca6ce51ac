//! The links between two ports, which share their rate.

use ferrywire_transport::Direction::Read;
use ferrywire_transport::{Block, Options, Position, Slices};

use crate::harness::*;
use crate::model::{Lab, Traits};

fn all_lanes(lab: &Lab, options: &Options) -> Vec<Ends> {
    let [near, far] =
        [(0, options), (1, &Options::default())].map(|(nic, it)| lab.provider("rc", nic, it));
    (0..near.lanes()).map(|lane| Ends::new(near.clone(), far.clone(), lane)).collect()
}

/// In GB/s, by the model's clock, with the first lane left to messages.
fn rate_of_small_reads(traits: Traits, options: &Options) -> f64 {
    const MICROSECONDS: u64 = 6;
    const ROUND_TRIPS: u64 = 100;
    let lab = Lab::pair(traits);
    let mut lanes = all_lanes(&lab, options);
    let [local, remote] =
        [&lanes[0].near_side, &lanes[0].far_side].map(|side| Buffer::new(side, vec![0; 1 << 20]));
    let blocks: Vec<_> = (0..64).map(|at| Block::new(at * 8192, at * 8192, 4096)).collect();
    let keys: Vec<_> = lanes.iter_mut().map(|lane| lane.key(&remote)).collect();
    lab.fabric().paused = true;
    lab.fabric().dry = true;
    let mut moved = 0;
    for _ in 0..ROUND_TRIPS {
        for (lane, key) in lanes.iter_mut().zip(&keys).skip(1) {
            lane.near.poll().unwrap();
            let chunk = || Slices::new(&blocks, Position::default(), u64::MAX);
            while lane.start(local.post(Read, key), &mut chunk()) {}
        }
        moved += lab.fabric().round_trip(0, MICROSECONDS);
    }
    moved as f64 / (1000 * MICROSECONDS * ROUND_TRIPS) as f64
}

#[test]
fn small_reads_fill_a_port_of_any_speed() {
    for gigabits in [100, 200, 400, 800] {
        let rate =
            rate_of_small_reads(Traits { gigabits, ..Traits::default() }, &Options::default());
        println!("{gigabits} Gb/s: {rate:.1} GB/s");
        assert!(rate >= 0.94 * f64::from(gigabits) / 8.0, "{rate} GB/s at {gigabits} Gb/s");
    }
    let two_for_data = Options { queue_pairs: Some(3), ..Options::default() };
    assert!(rate_of_small_reads(Traits::default(), &two_for_data) < 22.0);
}

#[test]
fn lanes_follow_speed_and_read_depth() {
    let usual = Traits::default;
    for (traits, lanes) in [
        (Traits { gigabits: 25, ..usual() }, 3),
        (Traits { gigabits: 200, ..usual() }, 4),
        (usual(), 6),
        (Traits { gigabits: 800, ..usual() }, 11),
        (Traits { reads: 126, ..usual() }, 3),
        (Traits { reads: 1, ..usual() }, 16),
        (Traits { driver: None, ..usual() }, 2),
    ] {
        assert_eq!(Lab::new(&[traits]).provider("rc", 0, &Options::default()).lanes(), lanes);
    }
}

#[test]
fn the_lanes_of_the_end_that_offers_share_one_backlog() {
    for (queue_pairs, data_lanes) in [(None, 5), (Some(2), 2), (Some(3), 2), (Some(9), 8)] {
        let lab = Lab::pair(Traits::default());
        for lane in all_lanes(&lab, &Options { queue_pairs, ..Options::default() }) {
            let window = lane.near.capabilities().window;
            assert_eq!(window, lane.far.capabilities().window);
            // 400 µs at 50 GB/s.
            assert!((20_000_000..22_000_000).contains(&(window * data_lanes)), "{window}");
            assert!((window / 16).is_multiple_of(4096));
        }
    }
}

#[test]
fn a_lane_for_data_locks_one_page_and_a_short_queue() {
    let lab = Lab::pair(Traits::default());
    let first = lab.ends("rc", &Options::default());
    let before = lab.fabric().nics[0].locked;
    let _second = first.again(1);
    let fabric = lab.fabric();
    assert_eq!(fabric.nics[0].locked - before, 4096);
    let newest = fabric.pairs.values().rfind(|pair| pair.nic == 0).unwrap().capacity;
    assert_eq!((newest.max_send_wr, newest.max_recv_wr), (256, 1));
}
