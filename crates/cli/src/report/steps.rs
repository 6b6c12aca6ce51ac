//! The command lines of the steps.

use std::net::TcpListener;
use std::process::Command;

use ferrywire_host::text::join_address;
use ferrywire_host::variables::JOBS;
use serde::{Deserialize, Serialize};

use super::perftest::Trial;
use super::ports::Port;
use super::process::Process;
use crate::Failure;

/// The half of a step that waits for the other. A host is never told to run anything else.
#[derive(Serialize, Deserialize)]
pub enum Server {
    Doctor,
    /// `host` is the listener's as the connector knows it.
    Verify {
        filter: String,
        host: String,
    },
    Bench {
        port: Option<Port>,
    },
    Perftest {
        port: Port,
        trial: Trial,
    },
}

impl Server {
    /// Starts it on a free TCP port of `host`, and gives that port.
    pub fn start(&self, host: &str) -> Result<(Process, u16), Failure> {
        let free_port = || Ok::<_, Failure>(TcpListener::bind((host, 0))?.local_addr()?.port());
        let listening = |mut command: Command, announcement| {
            command.arg("--listen").arg(join_address(host, 0));
            let mut process = Process::start(command)?;
            process.announced_port(announcement).map(|port| (process, port))
        };
        match self {
            Self::Doctor => listening(doctor()?, "Waiting for `ferrywire doctor --connect "),
            Self::Bench { port } => listening(bench(port.as_ref())?, "listening on "),
            Self::Verify { filter, host: known_as } => {
                let port = free_port()?;
                let root = join_address(if is_wildcard(host) { known_as } else { host }, port);
                Ok((Process::start(verify_as_rank(filter, 0, &root)?)?, port))
            }
            Self::Perftest { port: nic, trial } => {
                let port = free_port()?;
                let bound = Some(host).filter(|host| !is_wildcard(host));
                Ok((Process::start(trial.server(nic, bound, port)?)?, port))
            }
        }
    }
}

fn is_wildcard(host: &str) -> bool {
    host.parse().is_ok_and(|address: std::net::IpAddr| address.is_unspecified())
}

fn ferrywire(subcommand: &str) -> Result<Command, Failure> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args([subcommand, "--json"]);
    Ok(command)
}

pub fn doctor() -> Result<Command, Failure> {
    ferrywire("doctor")
}

pub fn bench(port: Option<&Port>) -> Result<Command, Failure> {
    let mut command = ferrywire("bench")?;
    command.args(port.map(|port| format!("--devices={}", port.name())));
    Ok(command)
}

/// It starts its own ranks, though a launcher may have started the report.
pub fn verify(filter: &str) -> Result<Command, Failure> {
    let mut command = ferrywire("verify")?;
    command.arg(format!("--filter={filter}"));
    for variable in JOBS.variables.iter().filter(|it| !it.name.ends_with("_TIMEOUT")) {
        command.env_remove(variable.name);
    }
    Ok(command)
}

/// One of two ranks that meet at `root`.
pub fn verify_as_rank(filter: &str, rank: usize, root: &str) -> Result<Command, Failure> {
    let mut command = verify(filter)?;
    command.env("RANK", rank.to_string()).env("WORLD_SIZE", "2").env("FERRYWIRE_JOB_ROOT", root);
    command.env("FERRYWIRE_JOIN_TIMEOUT", "60");
    Ok(command)
}
