//! How many links join two ports, and what share of the ports' work each takes.

use crate::verbs::ports::Ports;

/// A queue pair has only so many reads in flight. There are enough lanes for reads of this size to
/// fill a port over this round trip.
const SMALL_READ: u64 = 4096;
const ROUND_TRIP_MICROSECONDS: u64 = 6;
/// One queue pair does not fill a fast port, whatever it carries.
const LEAST_DATA_LANES: u64 = 2;
const MOST_DATA_LANES: u64 = 15;

/// The backlog of all of a port's lanes together, at its speed, and their requests.
const BACKLOG_MICROSECONDS: u64 = 400;
const REQUESTS: u32 = 1024;
const FULL_DEPTH: u32 = 512;

pub fn count(ports: &Ports) -> u8 {
    let needs = ports.speeds().filter(|(adapter, _)| !adapter.is_software()).map(|(nic, speed)| {
        let in_flight = u64::from(nic.device.reads_started()).max(1) * SMALL_READ;
        bytes_in(ROUND_TRIP_MICROSECONDS, speed).div_ceil(in_flight)
    });
    // A software device is bound by its CPU, which more lanes would only burden.
    let Some(needed) = needs.max() else { return LEAST_DATA_LANES as u8 };
    // A bond spreads queue pairs over its members.
    let data = needed.max(LEAST_DATA_LANES).next_multiple_of(ports.bond_width.max(1) as u64);
    1 + data.min(MOST_DATA_LANES) as u8
}

/// One lane's send queue. The first also holds messages, and single small transfers.
pub fn depth(lane: u8, lanes: u8) -> u32 {
    let share = (REQUESTS / sharing(lanes)).next_power_of_two();
    if lane == 0 { FULL_DEPTH } else { share.clamp(FULL_DEPTH / 4, FULL_DEPTH) }
}

/// One lane's window. The engine cuts chunks at a sixteenth of it, which stays whole pages.
pub fn window(megabits: u64, lanes: u8) -> u64 {
    let share = bytes_in(BACKLOG_MICROSECONDS, megabits) / u64::from(sharing(lanes));
    share.clamp(1 << 20, 16 << 20).next_multiple_of(256 << 10)
}

/// How many of the lanes share a port's bulk data: see [`crate::Transport::lanes`].
fn sharing(lanes: u8) -> u32 {
    u32::from(lanes.saturating_sub(1)).max(LEAST_DATA_LANES as u32)
}

fn bytes_in(microseconds: u64, megabits: u64) -> u64 {
    megabits.saturating_mul(microseconds) / 8
}
