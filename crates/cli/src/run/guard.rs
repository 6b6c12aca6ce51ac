//! Makes the job end with its launcher, even if that gets SIGKILL.
//!
//! A killed process cleans nothing up, and the kernel's own parent-death signal reaches only its
//! children. So the launcher is two processes. The one that the user started stays behind as a
//! guard, and its child supervises the ranks. Whichever outlives the other kills what is left.

use std::io;
use std::os::unix::process::ExitStatusExt;

use libc::SIGCHLD;
use rustix::process::{self, Pid, Signal};

use super::processes::{self, Descendants};

pub struct Guard(Pid);

impl Guard {
    /// Returns in a child, which goes on as the program. The caller's process passes signals to it,
    /// and exits with its status. There must be no other thread yet.
    pub fn split_off() -> io::Result<Self> {
        let guard = process::getpid();
        let descendants = Descendants::adopt()?;
        // SAFETY: the process has one thread, so the child finds no lock held.
        match unsafe { libc::fork() } {
            -1 => Err(io::Error::last_os_error()),
            0 => {
                std::mem::forget(descendants);
                // The supervisor listens for this signal anyway, and then asks `is_gone`.
                process::set_parent_process_death_signal(Some(Signal::CHILD))?;
                // So that `killall ferrywire` leaves one of the two.
                rustix::thread::set_name(c"fw-supervisor")?;
                Ok(Self(guard))
            }
            supervisor => {
                let status = stand_by(supervisor);
                drop(descendants);
                let status = status?;
                // SAFETY: it only ends the process, and leaves the clean-up to the child's copy.
                unsafe { libc::_exit(status) }
            }
        }
    }

    pub fn is_gone(&self) -> bool {
        process::getppid() != Some(self.0)
    }
}

/// The status to exit with.
fn stand_by(supervisor: i32) -> io::Result<i32> {
    let mut signals = processes::listen_for_signals()?;
    loop {
        while let Some((pid, status)) = processes::reap() {
            if pid == supervisor {
                return Ok(status
                    .code()
                    .or(status.signal().map(|signal| 128 + signal))
                    .unwrap_or(1));
            }
        }
        for info in signals.wait() {
            if info.si_signo != SIGCHLD && !processes::is_from_terminal(&info) {
                processes::signal(supervisor, info.si_signo);
            }
        }
    }
}
