//! Starts the ranks.

use std::ffi::{OsStr, OsString};
use std::io::{self, BufRead, BufReader};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, Sender};
use std::thread;
use std::time::Duration;

use ferrywire_host::variables::Environment;
use ferrywire_job::DEFAULT_EXIT_TIMEOUT;
use ferrywire_job::pmi::Line;

use super::guard::Guard;
use super::output::Forwarders;
use super::processes::{self, Descendants};
use super::supervisor::{Event, Limits, Rank, Supervisor};
use super::verdict::Ending;

/// A job to run on this host.
pub struct Launch {
    ranks: usize,
    program: OsString,
    args: Vec<OsString>,
    variables: Vec<(OsString, OsString)>,
    grace: Duration,
    quiet: bool,
}

impl Launch {
    pub fn new(ranks: usize, program: impl AsRef<OsStr>) -> Self {
        Self {
            ranks,
            program: program.as_ref().into(),
            args: Vec::new(),
            variables: Vec::new(),
            grace: Duration::from_secs(1),
            quiet: false,
        }
    }

    pub fn args(mut self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.args.extend(args.into_iter().map(|arg| arg.as_ref().into()));
        self
    }

    pub fn env(mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> Self {
        self.variables.push((name.as_ref().into(), value.as_ref().into()));
        self
    }

    /// How long the other ranks may go on after the first failure.
    pub fn grace(self, grace: Duration) -> Self {
        Self { grace, ..self }
    }

    /// Leaves reporting the failure to the caller.
    pub fn quiet(self) -> Self {
        Self { quiet: true, ..self }
    }

    /// Returns in a new process (see [`Guard`]), so there must be no other thread yet.
    pub fn run(self) -> io::Result<Ending> {
        let linger = Environment::of_process().duration("FERRYWIRE_EXIT_TIMEOUT");
        let linger = linger.map_err(io::Error::other)?.unwrap_or(DEFAULT_EXIT_TIMEOUT);
        let limits = Limits { grace: self.grace, linger };
        let guard = Guard::split_off()?;
        let (sender, events) = mpsc::channel();
        let signals = relay_signals(sender.clone())?;
        let mut forwarders = Forwarders::default();
        let ending = Descendants::adopt().and_then(|_killed_when_dropped| {
            let ranks = (0..self.ranks).map(|rank| self.start(rank, &sender, &mut forwarders));
            let ranks = ranks.collect::<io::Result<_>>()?;
            Ok(Supervisor::new(ranks, guard, events, limits).run())
        });
        signals.close();
        forwarders.finish();
        if let Ok(Ending { message: Some(message), .. }) = &ending
            && !self.quiet
        {
            crate::output::note(format_args!("ferrywire: {message}"));
        }
        ending
    }

    fn start(&self, rank: usize, events: &Sender<Event>, out: &mut Forwarders) -> io::Result<Rank> {
        let (socket, inherited) = UnixStream::pair()?;
        let mut command = Command::new(&self.program);
        for name in ferrywire_job::LAUNCHER_MARKS {
            command.env_remove(name);
        }
        command
            .args(&self.args)
            .envs(self.variables.iter().map(|(name, value)| (name, value)))
            .env("FERRYWIRE_RANK", rank.to_string())
            .env("FERRYWIRE_SIZE", self.ranks.to_string())
            .env("FERRYWIRE_PMI_FD", inherited.as_raw_fd().to_string());
        if rank > 0 {
            command.stdin(Stdio::null());
        }
        if self.ranks > 1 {
            command.stdout(Stdio::piped()).stderr(Stdio::piped());
        }
        let launcher = rustix::process::getpid();
        // SAFETY: the closure makes only system calls, which are safe between fork and exec.
        unsafe {
            command.pre_exec(move || {
                rustix::io::fcntl_setfd(&inherited, rustix::io::FdFlags::empty())?;
                processes::die_with(launcher)
            })
        };
        let mut child = command.spawn()?;
        out.forward(&mut child)?;

        let requests = BufReader::new(socket.try_clone()?);
        let events = events.clone();
        thread::Builder::new().spawn(move || {
            let mut lines = requests.lines().map_while(Result::ok);
            lines.try_for_each(|line| events.send(Event::Request(rank, Line(line))).ok())
        })?;
        Ok(Rank { pid: Some(child.id() as i32), socket })
    }
}

fn relay_signals(events: Sender<Event>) -> io::Result<signal_hook::iterator::Handle> {
    let mut signals = processes::listen_for_signals()?;
    let handle = signals.handle();
    thread::Builder::new().spawn(move || {
        signals.forever().try_for_each(|info| {
            let from_terminal = processes::is_from_terminal(&info);
            events.send(Event::Signal { number: info.si_signo, from_terminal }).ok()
        })
    })?;
    Ok(handle)
}
