//! The second process, when the command starts its own.

use std::io::{self, BufRead, BufReader, PipeReader, PipeWriter, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};

use ferrywire::{Engine, Settings};
use rustix::process::{self, Pid, Signal, WaitOptions};

use super::responder;
use crate::{Failure, output};

/// A responder that dies when this is dropped or this process dies.
pub struct Partner {
    pid: Pid,
    news: PipeReader,
}

impl Partner {
    /// Forks, so call it before any thread is started.
    pub fn start(settings: &Settings) -> Result<Self, Failure> {
        let (news, announce) = io::pipe()?;
        let parent = process::getpid();
        // SAFETY: no other thread holds a lock yet, and the child never returns from here.
        let pid = unsafe { libc::fork() };
        if pid < 0 {
            let cause = io::Error::last_os_error();
            return Err(Failure::failed(format!("starting the second process: {cause}")));
        }
        if let Some(pid) = Pid::from_raw(pid) {
            return Ok(Self { pid, news });
        }
        let _ = process::set_parent_process_death_signal(Some(Signal::KILL));
        if process::getppid() == Some(parent) {
            let _ = catch_unwind(AssertUnwindSafe(|| respond(settings.clone(), announce)));
        }
        // SAFETY: it ends the process, without the parent's exit handlers.
        unsafe { libc::_exit(0) }
    }

    /// Where it listens, once it does.
    pub fn address(&mut self) -> Result<String, Failure> {
        let mut line = String::new();
        BufReader::new(&self.news).read_line(&mut line)?;
        let news: Result<String, String> =
            serde_json::from_str(&line).unwrap_or_else(|_| Err("it died".into()));
        news.map_err(|cause| Failure::failed(format!("starting the second process: {cause}")))
    }
}

fn respond(settings: Settings, mut announce: PipeWriter) {
    let engine = Engine::new(settings).map_err(|error| error.to_string());
    let news = serde_json::to_string(&engine.as_ref().map(Engine::address)).unwrap_or_default();
    let _ = writeln!(announce, "{news}");
    if let Ok(engine) = engine
        && let Err(failure) = responder::serve(&engine)
        // A driver that has gone reports its own failure.
        && !engine.peers().is_empty()
    {
        output::note(format_args!("ferrywire: in the second process: {failure}"));
    }
}

impl Drop for Partner {
    fn drop(&mut self) {
        let _ = process::kill_process(self.pid, Signal::KILL);
        let _ = process::waitpid(Some(self.pid), WaitOptions::empty());
    }
}
