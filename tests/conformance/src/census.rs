//! What a process holds and has spent, read from outside it.

use std::fs;
use std::time::{Duration, Instant};

use ferrywire_test_support::process::PATIENCE;

#[derive(Clone, Copy, Debug)]
pub struct Census {
    pub descriptors: usize,
    pub threads: usize,
    /// Shared ones only: the allocator's private mappings come and go as it likes.
    pub mappings: usize,
    pub resident_bytes: u64,
    pub cpu_time: Duration,
}

impl Census {
    pub fn of(process: u32) -> Self {
        let read = |file: &str| fs::read_to_string(format!("/proc/{process}/{file}")).unwrap();
        let count =
            |folder: &str| fs::read_dir(format!("/proc/{process}/{folder}")).unwrap().count();
        let is_shared =
            |line: &&str| line.split(' ').nth(1).is_some_and(|mode| mode.ends_with('s'));
        let status = read("status");
        let resident = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
        Self {
            descriptors: count("fd"),
            threads: count("task"),
            mappings: read("maps").lines().filter(is_shared).count(),
            resident_bytes: resident.trim_end_matches("kB").trim().parse::<u64>().unwrap() << 10,
            cpu_time: cpu_time(process),
        }
    }

    /// Waits until the process holds no more descriptors, threads or mappings than it did.
    #[track_caller]
    pub fn assert_returns(&self, process: u32) {
        let start = Instant::now();
        loop {
            let now = Self::of(process);
            if now.descriptors <= self.descriptors
                && now.threads <= self.threads
                && now.mappings <= self.mappings
            {
                return;
            }
            assert!(start.elapsed() < PATIENCE / 3, "leaked: from {self:?} to {now:?}");
            std::thread::sleep(Duration::from_millis(20));
        }
    }
}

fn cpu_time(process: u32) -> Duration {
    let mut clock = 0;
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: both calls write only to the places given.
    let failed = unsafe {
        libc::clock_getcpuclockid(process as i32, &mut clock) != 0
            || libc::clock_gettime(clock, &mut time) != 0
    };
    assert!(!failed, "process {process} has no CPU clock");
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}
