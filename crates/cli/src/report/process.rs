//! A step's process, which never outlives the report.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Signal, set_parent_process_death_signal};
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use crate::Failure;

const LOOK_EVERY: Duration = Duration::from_millis(10);
/// How many of a log's last lines are kept.
const LOG_LINES: usize = 12;

pub struct Process {
    child: Child,
    /// Files, which unlike pipes cannot fill while nobody reads.
    output: NamedTempFile,
    log: NamedTempFile,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Ending {
    pub output: String,
    pub log: Vec<String>,
    /// How it ended, unless it succeeded.
    pub fault: Option<String>,
}

impl Process {
    pub fn start(mut command: Command) -> Result<Self, Failure> {
        let (output, log) = (NamedTempFile::new()?, NamedTempFile::new()?);
        command.stdin(Stdio::null()).stdout(output.reopen()?).stderr(log.reopen()?);
        // SAFETY: the hook makes one system call.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
        let child = command.spawn().map_err(|cause| {
            Failure::failed(format!("starting {}: {cause}", command.get_program().display()))
        })?;
        Ok(Self { child, output, log })
    }

    /// Waits for the line of its log that says where it listens, and gives the port.
    pub fn announced_port(&mut self, before_address: &str) -> Result<u16, Failure> {
        loop {
            let has_ended = self.child.try_wait()?.is_some();
            let log = text(&self.log);
            let mut whole_lines = log.split_inclusive('\n').filter(|line| line.ends_with('\n'));
            let port = whole_lines.find_map(|line| {
                let address = line.strip_prefix(before_address)?.trim_end_matches(['`', '\n']);
                ferrywire::split_address(address).ok()?.1
            });
            match port {
                Some(port) => return Ok(port),
                None if has_ended => {
                    return Err(Failure::failed(format!("it did not listen: {}", log.trim())));
                }
                None => std::thread::sleep(LOOK_EVERY),
            }
        }
    }

    /// Waits for its end, and ends it after `limit`.
    pub fn finish(mut self, limit: Option<Duration>) -> Ending {
        let start = Instant::now();
        let fault = loop {
            match self.child.try_wait() {
                Ok(Some(status)) => break (!status.success()).then(|| status.to_string()),
                Ok(None) if limit.is_some_and(|limit| start.elapsed() >= limit) => {
                    break Some("it did not end".into());
                }
                Ok(None) => std::thread::sleep(LOOK_EVERY),
                Err(cause) => break Some(cause.to_string()),
            }
        };
        let mut log: Vec<_> = text(&self.log).lines().map(str::to_owned).collect();
        log.drain(..log.len().saturating_sub(LOG_LINES));
        Ending { output: text(&self.output), log, fault }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // It has usually ended already.
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

fn text(file: &NamedTempFile) -> String {
    String::from_utf8_lossy(&fs::read(file).unwrap_or_default()).into_owned()
}
