//! How much memory this process can still take before the kernel kills something.

use std::fs::{File, read_to_string};
use std::io;
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use rustix::fs::{FlockOperation, flock};
use rustix::io::Errno;

use super::Fd;

/// Reading the figures costs more than a small allocation does, so this much goes unchecked.
const UNCHECKED: u64 = 2 << 20;
/// Left free for what goes unchecked, and for page tables.
const MARGIN: u64 = 2 * UNCHECKED;
/// With this much to spare, dozens of allocations can take one more step at once.
const ROOMY: u64 = 1 << 30;
/// A process that is stopped during its turn holds up the others no longer than this.
const LONGEST_WAIT: Duration = Duration::from_secs(5);

/// What this process has taken since it last found room.
static TAKEN: AtomicU64 = AtomicU64::new(0);

/// One allocation's right to go on. Where memory is short, allocations take turns, so that several
/// cannot count on the same free bytes.
#[derive(Default)]
pub(super) struct Claim {
    has_waited: bool,
    turn: Option<Fd>,
}

impl Claim {
    /// Call before each step of some megabytes, with all that is still to be taken.
    pub fn check(&mut self, wanted: u64) -> io::Result<()> {
        if wanted < UNCHECKED && TAKEN.fetch_add(wanted, Relaxed) + wanted < UNCHECKED {
            return Ok(());
        }
        let Some(free) = free_bytes() else { return Ok(()) };
        if !self.has_waited && (wanted..wanted + ROOMY).contains(&free) {
            self.has_waited = true;
            self.turn = wait_for_turn();
            return self.check(wanted);
        }
        if free < wanted + MARGIN {
            return Err(io::Error::other(format!("only {free} bytes are free")));
        }
        TAKEN.store(0, Relaxed);
        Ok(())
    }
}

/// Locks a folder that every thread and process of a container shares, and that any may open.
fn wait_for_turn() -> Option<Fd> {
    let folder = Fd::open(|| Ok(File::open("/proc")?.into())).ok()?;
    let start = Instant::now();
    while flock(&folder, FlockOperation::NonBlockingLockExclusive) == Err(Errno::WOULDBLOCK)
        && start.elapsed() < LONGEST_WAIT
    {
        std::thread::sleep(Duration::from_millis(1));
    }
    Some(folder)
}

/// The least that the host and this process's control groups have free, if any of them says.
pub fn free_bytes() -> Option<u64> {
    free_bytes_under(Path::new("/"))
}

fn free_bytes_under(root: &Path) -> Option<u64> {
    let host = read_to_string(root.join("proc/meminfo")).ok().and_then(|text| {
        Some((field(&text, "MemAvailable:")? + field(&text, "SwapFree:").unwrap_or(0)) * 1024)
    });
    let groups = read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
    let limits = groups.lines().filter_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let layout = match controllers {
            "" => &VERSION_2,
            "memory" => &VERSION_1,
            _ => return None,
        };
        // A container sees its own group at the mount's root, whatever the path says.
        let folders = Path::new(path.trim_start_matches('/')).ancestors();
        folders.filter_map(|folder| layout.free(&root.join(layout.mount).join(folder))).min()
    });
    limits.chain(host).min()
}

/// Where one version of control groups keeps its figures.
struct Layout {
    mount: &'static str,
    limit: &'static str,
    usage: &'static str,
    /// The fields of `memory.stat` that the kernel can reclaim.
    cache: [&'static str; 2],
}

const VERSION_1: Layout = Layout {
    mount: "sys/fs/cgroup/memory",
    limit: "memory.limit_in_bytes",
    usage: "memory.usage_in_bytes",
    cache: ["total_inactive_file", "total_active_file"],
};

const VERSION_2: Layout = Layout {
    mount: "sys/fs/cgroup",
    limit: "memory.max",
    usage: "memory.current",
    cache: ["inactive_file", "active_file"],
};

impl Layout {
    fn free(&self, group: &Path) -> Option<u64> {
        let number = |file| read_to_string(group.join(file)).ok()?.trim().parse::<u64>().ok();
        let (limit, usage) = (number(self.limit)?, number(self.usage)?);
        let stat = read_to_string(group.join("memory.stat")).unwrap_or_default();
        let cache = self.cache.iter().filter_map(|name| field(&stat, name)).sum();
        Some(limit.saturating_sub(usage.saturating_sub(cache)))
    }
}

fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        (words.next()? == name).then(|| words.next()?.parse().ok())?
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_containers_limit_counts_and_its_file_cache_is_free() {
        let root = tempfile::tempdir().unwrap();
        let write = |path: &str, text: &str| {
            let path = root.path().join(path);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        };
        assert_eq!(free_bytes_under(root.path()), None);
        write("proc/meminfo", "MemTotal: 99 kB\nMemAvailable:   8 kB\nSwapFree: 2 kB\n");
        write("proc/self/cgroup", "0::/pod/app\n");
        write("sys/fs/cgroup/pod/app/memory.max", "max\n");
        assert_eq!(free_bytes_under(root.path()), Some(10_240));
        write("sys/fs/cgroup/pod/memory.max", "5000\n");
        write("sys/fs/cgroup/pod/memory.current", "4500\n");
        write("sys/fs/cgroup/pod/memory.stat", "anon 1\ninactive_file 300\nactive_file 200\n");
        assert_eq!(free_bytes_under(root.path()), Some(1000));
    }
}
