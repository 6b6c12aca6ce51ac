//! Signals, reaping, and making sure that nothing a rank started outlives the job.

use std::collections::HashMap;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use libc::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use rustix::process::{self, Pid, Resource, Rlimit, Signal, WaitId, WaitIdOptions, WaitOptions};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;

/// A message names no more processes than this.
const MAX_LISTED: usize = 16;

/// While this lives, orphaned descendants become this process's children. Dropping it kills them.
pub struct Descendants {
    /// Children from before the job, which are left alone.
    earlier: Vec<Pid>,
}

impl Descendants {
    pub fn adopt() -> io::Result<Self> {
        process::set_child_subreaper(Some(process::getpid()))?;
        // Each rank takes a few descriptors here, and a few for each peer in the rank.
        let maximum = process::getrlimit(Resource::Nofile).maximum;
        let current = Some(maximum.unwrap_or(u64::MAX).min(1 << 16));
        if process::getrlimit(Resource::Nofile).current < current {
            process::setrlimit(Resource::Nofile, Rlimit { current, maximum })?;
        }
        Ok(Self { earlier: children() })
    }
}

impl Drop for Descendants {
    fn drop(&mut self) {
        // Each generation is adopted as the one before it dies.
        loop {
            let mut left = children();
            left.retain(|&pid| {
                !self.earlier.contains(&pid) && process::kill_process(pid, Signal::KILL).is_ok()
            });
            if left.is_empty() {
                break;
            }
            for pid in left {
                let _ = process::waitpid(Some(pid), WaitOptions::empty());
            }
        }
        let _ = process::set_child_subreaper(None);
    }
}

pub struct Process {
    pub pid: i32,
    parent: i32,
    name: String,
    /// It is only waiting to be reaped.
    has_exited: bool,
}

fn all() -> impl Iterator<Item = Process> {
    let read = |entry: std::fs::DirEntry| {
        let pid = entry.file_name().to_str()?.parse().ok()?;
        let stat = std::fs::read(entry.path().join("stat")).ok()?;
        // "pid (name) state parent ...", where the name may hold anything.
        let stat = String::from_utf8_lossy(&stat);
        let (name, rest) = stat.split_once('(')?.1.rsplit_once(')')?;
        let fields: Vec<_> = rest.split_whitespace().collect();
        // The state is the first thread's alone; the 18th field counts them all.
        let has_exited = *fields.first()? == "Z" && *fields.get(17)? == "1";
        Some(Process { pid, parent: fields[1].parse().ok()?, name: name.into(), has_exited })
    };
    std::fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(read)
}

fn children() -> Vec<Pid> {
    let me = process::getpid().as_raw_pid();
    all().filter(|it| it.parent == me).filter_map(|it| Pid::from_raw(it.pid)).collect()
}

pub fn has_children() -> bool {
    let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    process::waitid(WaitId::All, options).is_ok()
}

/// Those that still run.
pub fn descendants() -> Vec<Process> {
    let mut by_parent = HashMap::<i32, Vec<Process>>::new();
    for process in all().filter(|process| !process.has_exited) {
        by_parent.entry(process.parent).or_default().push(process);
    }
    let mut found = by_parent.remove(&process::getpid().as_raw_pid()).unwrap_or_default();
    let mut next = 0;
    while let Some(parent) = found.get(next) {
        found.extend(by_parent.remove(&parent.pid).unwrap_or_default());
        next += 1;
    }
    found
}

/// Such as `gzip (pid 7), tee (pid 9)`.
pub fn list(processes: &[Process]) -> String {
    let name = |it: &Process| format!("{} (pid {})", it.name.escape_debug(), it.pid);
    let mut names: Vec<_> = processes.iter().take(MAX_LISTED).map(name).collect();
    if processes.len() > MAX_LISTED {
        names.push(format!("and {} more", processes.len() - MAX_LISTED));
    }
    names.join(", ")
}

/// Called in a new rank, so that it ends even if the launcher is killed outright.
pub fn die_with(launcher: Pid) -> io::Result<()> {
    process::set_parent_process_death_signal(Some(Signal::KILL))?;
    if process::getppid() == Some(launcher) {
        Ok(())
    } else {
        Err(io::ErrorKind::BrokenPipe.into())
    }
}

pub fn reap() -> Option<(i32, ExitStatus)> {
    let (pid, status) = process::wait(WaitOptions::NOHANG).ok()??;
    Some((pid.as_raw_pid(), ExitStatus::from_raw(status.as_raw())))
}

/// `pid` must be an unreaped child, or have been seen just now, so that the number is still its own.
pub fn signal(pid: i32, number: i32) {
    if let Some((pid, signal)) = Pid::from_raw(pid).zip(Signal::from_named_raw(number)) {
        let _ = process::kill_process(pid, signal);
    }
}

/// SIGCHLD, and the signals that are passed on to the ranks.
pub fn listen_for_signals() -> io::Result<SignalsInfo<WithRawSiginfo>> {
    let mut numbers = vec![SIGCHLD, SIGINT, SIGTERM, SIGQUIT, SIGUSR1, SIGUSR2];
    // Under nohup, the ranks must inherit that too.
    numbers.extend((!is_ignored(SIGHUP)).then_some(SIGHUP));
    SignalsInfo::new(numbers)
}

/// A terminal signals the whole process group.
pub fn is_from_terminal(info: &libc::siginfo_t) -> bool {
    info.si_code == libc::SI_KERNEL && info.si_signo != SIGHUP
}

fn is_ignored(number: i32) -> bool {
    // SAFETY: all zeroes is a valid `sigaction`, and with no new action the call only reads.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(number, std::ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}
