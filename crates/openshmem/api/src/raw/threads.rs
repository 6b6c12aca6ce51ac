//! What the kernel says of this process's threads.

use std::collections::BTreeSet;
use std::fs;

/// Thread ids, each with how often it has gone to sleep.
pub(super) type Sleepers = Vec<(i32, u64)>;

pub(super) fn current() -> i32 {
    rustix::thread::gettid().as_raw_pid()
}

pub(super) fn all() -> Option<BTreeSet<i32>> {
    let threads = fs::read_dir("/proc/self/task").ok()?;
    threads.map(|thread| thread.ok()?.file_name().to_str()?.parse().ok()).collect()
}

/// Whether a library has named the thread with this prefix. Other threads have the program's name.
pub(super) fn is_named(id: i32, prefix: &str) -> bool {
    let name = |folder: &str| fs::read_to_string(format!("/proc/self/{folder}/comm")).ok();
    let own = name(&format!("task/{id}"));
    own.as_ref().is_some_and(|own| own.starts_with(prefix)) && own != name(".")
}

/// The threads that `counts`, if each sleeps until another thread wakes it, as one does that joins
/// a thread or idles in a pool. `None` if any may run by itself.
pub(super) fn sleepers(counts: impl Fn(&i32) -> bool) -> Option<Sleepers> {
    all()?.into_iter().filter(counts).map(|id| Some((id, sleeps_of(id)?))).collect()
}

fn sleeps_of(id: i32) -> Option<u64> {
    let read = |name| fs::read_to_string(format!("/proc/self/task/{id}/{name}")).ok();
    // The call's number and then its arguments. A futex's fourth is its timeout.
    let call = read("syscall")?;
    let words: Vec<_> = call.split(' ').collect();
    if words[0].parse() != Ok(libc::SYS_futex) || words.get(4) != Some(&"0x0") {
        return None;
    }
    let status = read("status")?;
    let sleeps = status.lines().find_map(|line| line.strip_prefix("voluntary_ctxt_switches:"))?;
    sleeps.trim().parse().ok()
}
