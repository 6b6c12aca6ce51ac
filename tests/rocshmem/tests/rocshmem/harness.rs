//! Builds the kernels for fibres, starts jobs of them and judges their output.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::OnceLock;

pub const FAMILIES: &str = "puts gets values signals order flood=2600 atomics waits teams barriers \
                            collectives reductions alltoallv streams";

pub fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)
}

pub fn built(name: &str) -> PathBuf {
    let path = std::env::current_exe().unwrap().ancestors().nth(2).unwrap().join(name);
    assert!(path.exists(), "{path:?} is missing: run `cargo build --workspace` first");
    path
}

fn library_folder() -> PathBuf {
    built("libferrywire_openshmem.so").parent().unwrap().into()
}

/// Runs the Makefile with these targets and variables.
fn make(arguments: &[&str]) {
    let mut make = Command::new("make");
    make.args(["-s", "-j2", "-C", env!("CARGO_MANIFEST_DIR")]).env_remove("MAKEFLAGS");
    Run::of(make.arg(format!("BUILT={}", library_folder().display())).args(arguments)).ended(0);
}

/// Builds a `suite` of its own, with other settings of the Makefile.
pub fn make_suite_in(folder: &Path, variables: &[&str]) {
    make(&[&["suite", &format!("OUT={}", folder.display())], variables].concat());
}

/// The folder of `suite` and `moe`.
fn programs() -> &'static Path {
    static FOLDER: OnceLock<PathBuf> = OnceLock::new();
    FOLDER.get_or_init(|| {
        make(&[]);
        built("rocshmem-tests")
    })
}

/// A shell script, in which `$FERRYWIRE` is the command.
pub struct Script(Command);

pub fn script(text: &str) -> Script {
    let mut command = Command::new("timeout");
    // This ThreadSanitizer cannot start where addresses are randomised as widely as new kernels do.
    command.args(["--kill-after=5", "900", "setarch", "-R", "sh", "-c", text]).stdin(Stdio::null());
    let suppressions = in_repository("tests/rocshmem/fibres/suppressions");
    let sanitizer = format!(
        "halt_on_error=1 atexit_sleep_ms=0 report_thread_leaks=0 suppressions='{}'",
        suppressions.display()
    );
    Script(command)
        .env("FERRYWIRE", built("ferrywire"))
        .env("LD_LIBRARY_PATH", library_folder())
        .env("TSAN_OPTIONS", sanitizer)
        .env("FERRYWIRE_HEAP", "host")
        .env("ROCSHMEM_HEAP_SIZE", "4M")
        .env("ROCSHMEM_MAX_NUM_CONTEXTS", "2")
}

/// `command` on each rank. In it, `$SUITE` is the test kernels and `$MOE` the example.
pub fn job(ranks: usize, command: &str) -> Script {
    with_programs(&format!(r#""$FERRYWIRE" run -n {ranks} sh -c '{command}'"#))
}

/// A script that may use `$SUITE` and `$MOE`.
pub fn with_programs(text: &str) -> Script {
    script(text)
        .env("HOME", env!("CARGO_TARGET_TMPDIR"))
        .env("SUITE", programs().join("suite"))
        .env("MOE", programs().join("moe"))
}

pub fn suite(ranks: usize, cases: &str) -> Script {
    job(ranks, &format!(r#"exec "$SUITE" {cases}"#))
}

/// The example, small enough for fibres.
pub fn example(ranks: usize) -> Script {
    job(ranks, r#"exec "$MOE" 10 80"#)
}

impl Script {
    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.0.env(name, value);
        self
    }

    /// Every other rank is reached through the command ring, and this transport.
    pub fn by_proxy_over(self, transport: &str) -> Self {
        self.env("ROCSHMEM_BACKEND", "ro").env("FERRYWIRE_TRANSPORTS", transport)
    }

    /// Libraries are also looked for in `folder`.
    pub fn also_libraries(self, folder: &Path) -> Self {
        self.env("LD_LIBRARY_PATH", std::env::join_paths([&library_folder(), folder]).unwrap())
    }

    pub fn within(mut self, folder: &Path) -> Self {
        self.0.current_dir(folder);
        self
    }

    pub fn run(mut self) -> Run {
        Run::of(&mut self.0)
    }
}

pub struct Run {
    status: Option<i32>,
    /// Both streams.
    pub output: String,
}

impl Run {
    fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into();
        Self { status: output.status.code(), output: text }
    }

    pub fn succeeded(&self) -> bool {
        self.status == Some(0)
    }

    #[track_caller]
    pub fn ended(self, status: i32) -> Self {
        assert_eq!(self.status, Some(status), "{}", self.output);
        self
    }

    /// It ended by itself, and not well.
    #[track_caller]
    pub fn failed(self) -> Self {
        assert!(!matches!(self.status, Some(0 | 124) | None), "{:?}: {}", self.status, self.output);
        self
    }

    #[track_caller]
    pub fn said(self, words: &str) -> Self {
        assert!(self.output.contains(words), "no {words:?} in:\n{}", self.output);
        self
    }

    /// The suite ran to its end on each rank.
    #[track_caller]
    pub fn passed(self, ranks: usize) -> Self {
        (0..ranks).fold(self.ended(0), |run, rank| run.said(&format!("ok {rank}\n")))
    }

    /// The example checked its outputs on each rank.
    #[track_caller]
    pub fn gave_right_values(self, ranks: usize) -> Self {
        assert_eq!(self.output.matches("; 0 wrong values").count(), ranks, "{}", self.output);
        self.ended(0)
    }
}
