//! Runs part of a test in a child process.
//!
//! The child is this test binary, started again on a `#[test]` that [`role!`](crate::role)
//! declares. Parent and child exchange lines of text, and every wait has a deadline.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

/// How long a test waits for what should take a moment. Long, as machines may be emulated or busy.
pub const PATIENCE: Duration = Duration::from_secs(60);

const ROLE_VARIABLE: &str = "TESTKIT_ROLE";
/// Tells a child's lines from the test harness's.
const MARK: &str = "\u{1}testkit ";

/// Declares `const NAME: Role`, whose body runs in a child process.
///
/// ```ignore
/// role!(ECHO, |parent| while let Some(line) = parent.hear() { parent.say(line) });
/// let mut child = ECHO.spawn();
/// assert_eq!(child.ask("hello"), "hello");
/// ```
#[macro_export]
macro_rules! role {
    ($visibility:vis $name:ident, $body:expr) => {
        $visibility const $name: $crate::process::Role =
            $crate::process::Role::new(concat!(module_path!(), "::", stringify!($name), "::child"));

        #[allow(non_snake_case)]
        mod $name {
            #[allow(unused_imports)]
            use super::*;

            #[test]
            #[ignore = "the child process of other tests"]
            fn child() {
                $name.play($body);
            }
        }
    };
}

/// Waits until `ready()`, and panics with `what` if [`PATIENCE`] runs out first.
#[track_caller]
pub fn eventually(what: &str, mut ready: impl FnMut() -> bool) {
    let start = Instant::now();
    while !ready() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        std::thread::sleep((start.elapsed() / 8).min(Duration::from_millis(20)));
    }
}

/// A test function that a child process runs.
#[derive(Clone, Copy, Debug)]
pub struct Role {
    path: &'static str,
}

impl Role {
    /// `path` is the test's full path, crate name first.
    pub const fn new(path: &'static str) -> Self {
        Self { path }
    }

    /// The command that plays this role, to adjust and give to [`Child::spawn`].
    pub fn command(self) -> Command {
        self.command_under(&[])
    }

    /// The same under a program that `exec`s its arguments, such as `["ip", "netns", "exec", "a"]`.
    pub fn command_under(self, wrapper: &[&str]) -> Command {
        let binary = std::env::current_exe().expect("the test binary has a path");
        let mut words = wrapper.iter().map(Into::into).chain([binary.into_os_string()]);
        let mut command = Command::new(words.next().expect("the binary is one word"));
        let test = self.path.split_once("::").map_or(self.path, |(_, test)| test);
        command.args(words).args([test, "--exact", "--include-ignored", "--nocapture", "--quiet"]);
        command.env(ROLE_VARIABLE, self.path);
        command
    }

    pub fn spawn(self) -> Child {
        Child::spawn(self.command())
    }

    /// Whether this process was started to play this role.
    pub fn is_playing(self) -> bool {
        std::env::var(ROLE_VARIABLE).is_ok_and(|role| role == self.path)
    }

    /// Runs `body` if this process was started for it.
    pub fn play(self, body: impl FnOnce(&Parent)) {
        if self.is_playing() {
            body(&Parent(()));
        }
    }
}

/// A child's line to the test that started it.
pub struct Parent(());

impl Parent {
    pub fn say(&self, line: impl std::fmt::Display) {
        let line = line.to_string().replace('\n', " ");
        // If the parent has gone, `hear` says so.
        let _ = writeln!(io::stdout(), "{MARK}{line}");
    }

    /// The next line, or `None` once the parent has finished with this child.
    pub fn hear(&self) -> Option<String> {
        io::stdin().lines().next()?.ok()
    }
}

/// A child process, killed when this is dropped or the thread that started it ends.
pub struct Child {
    process: std::process::Child,
    lines: Receiver<String>,
}

impl Child {
    pub fn spawn(mut command: Command) -> Self {
        // SAFETY: prctl is a bare system call, so it is safe between fork and exec.
        unsafe {
            command.pre_exec(|| {
                libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
                Ok(())
            })
        };
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut process =
            command.spawn().unwrap_or_else(|error| panic!("starting {command:?}: {error}"));
        let id = process.id();
        let (sender, lines) = mpsc::channel();
        for_each_line(process.stdout.take().expect("piped"), move |line| {
            if let Some((_, said)) = line.split_once(MARK) {
                let _ = sender.send(said.to_owned());
            }
        });
        // Through `eprintln`, so that the harness shows it with the test that failed.
        for_each_line(process.stderr.take().expect("piped"), move |line| {
            eprintln!("[child {id}] {line}");
        });
        Self { process, lines }
    }

    pub fn id(&self) -> u32 {
        self.process.id()
    }

    #[track_caller]
    pub fn say(&mut self, line: impl std::fmt::Display) {
        let input = self.process.stdin.as_mut().expect("the child is not finished");
        input.write_all(format!("{line}\n").as_bytes()).expect("the child is listening");
    }

    #[track_caller]
    pub fn hear(&mut self) -> String {
        self.hear_within(PATIENCE)
    }

    #[track_caller]
    pub fn hear_within(&mut self, limit: Duration) -> String {
        match self.lines.recv_timeout(limit) {
            Ok(line) => line,
            Err(RecvTimeoutError::Timeout) => panic!("child {} is silent for {limit:?}", self.id()),
            Err(RecvTimeoutError::Disconnected) => {
                let status = self.wait(PATIENCE);
                panic!("child {} ended without an answer: {status}", self.id())
            }
        }
    }

    #[track_caller]
    pub fn ask(&mut self, line: impl std::fmt::Display) -> String {
        self.say(line);
        self.hear()
    }

    /// Freezes the child, and returns once every thread of it has stopped.
    pub fn stop(&mut self) {
        self.signal(libc::SIGSTOP);
        let tasks = format!("/proc/{}/task", self.id());
        eventually("the child has stopped", || {
            std::fs::read_dir(&tasks).expect("the child has threads").flatten().all(|task| {
                let stat = std::fs::read_to_string(task.path().join("stat")).unwrap_or_default();
                stat.rsplit_once(") ").is_none_or(|(_, rest)| rest.starts_with(['T', 'Z']))
            })
        });
    }

    pub fn resume(&mut self) {
        self.signal(libc::SIGCONT);
    }

    /// Kills the child, and returns once it is gone.
    pub fn kill(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }

    /// Ends the child's input, and waits for it to exit.
    #[track_caller]
    pub fn wait(&mut self, limit: Duration) -> ExitStatus {
        drop(self.process.stdin.take());
        let start = Instant::now();
        loop {
            if let Some(status) = self.process.try_wait().expect("the child is ours") {
                return status;
            }
            assert!(start.elapsed() < limit, "child {} still runs after {limit:?}", self.id());
            std::thread::sleep((start.elapsed() / 8).min(Duration::from_millis(20)));
        }
    }

    /// Ends the child's input, and checks that it exits well.
    #[track_caller]
    pub fn finish(mut self) {
        let status = self.wait(PATIENCE);
        assert!(status.success(), "child {} failed: {status}", self.id());
    }

    fn signal(&mut self, signal: i32) {
        assert!(matches!(self.process.try_wait(), Ok(None)), "child {} has exited", self.id());
        // SAFETY: no memory is involved, and the id is still this child's as it is not reaped.
        unsafe { libc::kill(self.id() as i32, signal) };
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.kill();
    }
}

fn for_each_line(
    pipe: impl io::Read + Send + 'static,
    mut take: impl FnMut(&str) + Send + 'static,
) {
    std::thread::spawn(move || {
        for line in BufReader::new(pipe).split(b'\n').map_while(Result::ok) {
            take(&String::from_utf8_lossy(&line));
        }
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    role!(ECHO, |parent| {
        while let Some(line) = parent.hear() {
            assert_ne!(line, "fail");
            parent.say(line);
        }
    });

    #[test]
    fn a_stopped_child_answers_only_once_resumed() {
        let mut child = ECHO.spawn();
        assert_eq!(child.ask("one"), "one");
        child.stop();
        child.say("two");
        assert!(child.lines.recv_timeout(Duration::from_millis(50)).is_err());
        child.resume();
        assert_eq!(child.hear(), "two");
        child.finish();
    }

    #[test]
    #[should_panic(expected = "ended without an answer")]
    fn a_child_that_fails_fails_the_test() {
        ECHO.spawn().ask("fail");
    }
}
