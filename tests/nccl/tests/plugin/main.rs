//! Runs the C host against the built library. The cases themselves are in `host/`.

mod contract;
mod environment;
mod faults;
mod gpu;
mod in_vm;
mod rma;

use std::process::Command;

use ferrywire_nccl_tests::{HOST, library};
use ferrywire_test_gpu::{Count, Driver};

const NET_TABLES: &str = "v6,v7,v8,v9,v10,v11,v12,flagcx";
const NET_CASES: &str = "tables,connections,messages";
const PROTOCOLS: [&str; 2] = ["sendrecv", "rdma"];
/// The driver calls that a transfer might make.
const DRIVER_WORK: &[Count] = &[
    Count::Copies,
    Count::Launches,
    Count::Waits,
    Count::PinnedAllocations,
    Count::ModuleLoads,
    Count::PointerQueries,
];

/// A run of the host, on loopback and with none of the caller's settings.
struct Job {
    command: Command,
    library: &'static str,
}

/// What a job that succeeded printed.
struct Report {
    out: String,
    log: String,
}

impl Job {
    fn over(transport: &str) -> Self {
        Self::by(Command::new(HOST), transport)
    }

    fn by(mut command: Command, transport: &str) -> Self {
        for (name, _) in std::env::vars_os() {
            let text = name.to_string_lossy();
            if ["NCCL_", "FLAGCX_", "FERRYWIRE_"].iter().any(|prefix| text.starts_with(prefix)) {
                command.env_remove(name);
            }
        }
        let job = Self { command, library: "libnccl-net.so" };
        job.env("NCCL_SOCKET_IFNAME", "=lo")
            .env("FERRYWIRE_TRANSPORTS", transport)
            .env("FERRYWIRE_TIMEOUT", "120")
    }

    fn env(mut self, name: &str, value: impl AsRef<std::ffi::OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    fn option(mut self, flag: &str, value: impl ToString) -> Self {
        self.command.arg(flag).arg(value.to_string());
        self
    }

    fn protocol(self, protocol: &str) -> Self {
        self.env("FERRYWIRE_NCCL_PROTOCOL", protocol)
    }

    fn ranks(self, count: usize) -> Self {
        self.option("-n", count)
    }

    /// Keeps messages short, and repeats less.
    fn small(self) -> Self {
        self.option("-s", 64 << 10)
    }

    /// Puts buffers on the test driver's GPU, registered as `gpu` or as `dmabuf`.
    fn on_test_gpu(mut self, memory: &str) -> Self {
        Driver::Cuda.install(&mut self.command);
        self.option("-m", memory)
    }

    /// The test driver's counters that a case is to read.
    fn counting(self, counts: &[Count]) -> Self {
        let numbers: Vec<_> = counts.iter().map(|&count| (count as i32).to_string()).collect();
        self.env("DRIVER_COUNTS", numbers.join(" "))
    }

    #[track_caller]
    fn run(mut self, tables: &str, cases: &str) -> Report {
        let command = self.command.arg(library(self.library)).args([tables, cases]);
        let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
        let [out, log] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
        let tail: Vec<_> = log.lines().skip(log.lines().count().saturating_sub(60)).collect();
        assert!(output.status.success(), "{command:?}\n{out}\n{}", tail.join("\n"));
        Report { out, log }
    }
}

impl Report {
    #[track_caller]
    fn logged(&self, text: &str) -> &Self {
        assert!(self.log.contains(text), "{text:?} is not in:\n{}", self.log);
        self
    }

    /// How many of RCCL's cases ran: those that it repeats at each size, and the others.
    fn rccl_cases(&self) -> (usize, usize) {
        let cases = || self.out.lines().filter(|line| line.starts_with("rccl "));
        let fixed = cases().filter(|line| line.ends_with(" 256 bytes")).count();
        (cases().count() - fixed, fixed)
    }
}
