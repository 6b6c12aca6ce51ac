//! The cipher's own speed, which bounds one encrypted flow.

use std::hint::black_box;
use std::time::Instant;

use ferrywire_transport::tcp::{Key, MAX_PAYLOAD, MAX_RECORD};

const RECORDS: usize = 64;
const TRIES: usize = 16;

/// One core sealing full records that are in its cache, in the best of a few short tries.
pub fn gb_per_s() -> f64 {
    let (mut key, mut record) = (Key::new(&[0; 32]), vec![0; MAX_RECORD]);
    let once = |_| {
        let start = Instant::now();
        (0..RECORDS).for_each(|_| key.seal(black_box(&mut record)));
        (RECORDS * MAX_PAYLOAD) as f64 / start.elapsed().as_secs_f64() / 1e9
    };
    (0..TRIES).map(once).fold(0.0, f64::max)
}
