//! Starts jobs and judges their output.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

pub use ferrywire_shmem_tests::SUITE;
use ferrywire_test_support::{has_programs, skip};

pub const FAMILIES: &str = "setup memory profiling threads rma signals atomics counter=200 locks \
                            waits collectives teams deprecated quiet_of_some_ranks sessions \
                            active_set_on_the_heap";

pub fn built(name: &str) -> PathBuf {
    let path = std::env::current_exe().unwrap().ancestors().nth(2).unwrap().join(name);
    assert!(path.exists(), "{path:?} is missing: run `cargo build --workspace` first");
    path
}

/// A shell script, in which `$FERRYWIRE` is the command and `$SUITE` the C tests.
pub struct Script(Command);

pub fn script(text: &str) -> Script {
    Script::under(&[], text)
}

/// `cases` of the C suite under `ferrywire run`.
pub fn suite(ranks: usize, cases: &str) -> Script {
    script(&format!(r#""$FERRYWIRE" run -n {ranks} "$SUITE" {cases}"#))
}

/// A script with only a loopback interface, since launchers listen on every one that they find.
/// `hosts N` in it makes the namespaces `host0`, ... at 192.0.2.1, ... `None`: skipped.
pub fn isolated(programs: &[&str], text: &str) -> Option<Script> {
    const PRELUDE: &str = r#"
        set -e; ip link set lo up
        hosts() {
            export FERRYWIRE_SOCKET_DIR=off # Real hosts share no /dev/shm.
            mount -t tmpfs none /run
            ip link add switch type bridge; ip link set switch up
            for n in $(seq 0 $(($1 - 1))); do
                ip netns add host$n
                ip link add port$n type veth peer name eth0 netns host$n
                ip link set port$n master switch up
                ip -n host$n address add 192.0.2.$((n + 1))/24 dev eth0
                ip -n host$n link set lo up; ip -n host$n link set eth0 up
            done
        }
    "#;
    let unshare = ["unshare", "--map-root-user", "--net", "--mount"];
    if !Script::under(&unshare, PRELUDE).run().succeeded() {
        skip("network namespaces and iproute2");
        return None;
    }
    has_programs(programs).then(|| Script::under(&unshare, &format!("{PRELUDE}\n{text}")))
}

/// A script with only a loopback interface, which can run programs as another user. `None`: skipped.
pub fn with_other_users(text: &str) -> Option<Script> {
    let under =
        |text| Script::under(&["unshare", "--net"], &format!("set -e; ip link set lo up; {text}"));
    if !under("setpriv --reuid 65534 true").run().succeeded() {
        skip("root, to be two users");
        return None;
    }
    Some(under(text))
}

impl Script {
    fn under(wrapper: &[&str], text: &str) -> Self {
        let library = built("libferrywire_openshmem.so");
        let mut command = Command::new("timeout");
        command.args(["--kill-after=5", "300"]).args(wrapper).args(["sh", "-c", text]);
        command.env("FERRYWIRE", built("ferrywire")).env("SUITE", SUITE).stdin(Stdio::null());
        command.env("LD_LIBRARY_PATH", library.parent().unwrap()).env("SHMEM_SYMMETRIC_SIZE", "5M");
        // Jobs across hosts make a key there.
        command.env("HOME", env!("CARGO_TARGET_TMPDIR"));
        Self(command)
    }

    pub fn env(mut self, name: &str, value: impl AsRef<std::ffi::OsStr>) -> Self {
        self.0.env(name, value);
        self
    }

    pub fn input(mut self, descriptor: OwnedFd) -> Self {
        self.0.stdin(descriptor);
        self
    }

    pub fn over(self, transport: &str) -> Self {
        self.env("FERRYWIRE_TRANSPORTS", transport)
    }

    pub fn within(mut self, folder: &Path) -> Self {
        self.0.current_dir(folder);
        self
    }

    pub fn run(mut self) -> Run {
        let output = self.0.output().unwrap();
        let [out, err] =
            [output.stdout, output.stderr].map(|text| String::from_utf8_lossy(&text).into());
        Run { status: output.status.code(), out, err }
    }
}

#[derive(Debug)]
pub struct Run {
    pub status: Option<i32>,
    pub out: String,
    pub err: String,
}

impl Run {
    fn succeeded(&self) -> bool {
        self.status == Some(0)
    }

    /// The C suite ran to its end on each of `ranks` ranks.
    #[track_caller]
    pub fn passed(self, ranks: usize) -> Self {
        let finished = |rank| self.out.lines().any(|line| line == format!("ok {rank}"));
        assert!(self.succeeded() && (0..ranks).all(finished), "{self:?}");
        self
    }

    #[track_caller]
    pub fn ended(self, status: i32) -> Self {
        assert_eq!(self.status, Some(status), "{self:?}");
        self
    }

    #[track_caller]
    pub fn said(self, words: &str) -> Self {
        assert!(self.err.contains(words), "no {words:?} in {self:?}");
        self
    }

    /// At least `count` processes printed "pid N", and all have gone.
    #[track_caller]
    pub fn left_nothing_of(self, count: usize) -> Self {
        let pids: Vec<_> = self.out.lines().filter_map(|line| line.strip_prefix("pid ")).collect();
        assert!(pids.len() >= count, "{self:?}");
        let alive = |pid| {
            std::fs::read_to_string(format!("/proc/{pid}/stat"))
                .is_ok_and(|stat| !stat.contains(") Z "))
        };
        let start = Instant::now();
        while pids.iter().any(alive) {
            assert!(start.elapsed() < Duration::from_secs(30), "one of {pids:?} is left");
            std::thread::sleep(Duration::from_millis(20));
        }
        self
    }
}
