//! The `ferrywire` command.

mod bench;
mod cc;
mod doctor;
mod meeting;
mod outcome;
mod output;
mod paths;
mod report;
mod run;
mod verify;

use std::process::ExitCode;

use clap::Parser;
use tracing::level_filters::LevelFilter;

use outcome::{Failure, Outcome};

/// Safe, fast remote reads and writes over shared memory, TCP and RDMA.
#[derive(Parser)]
#[command(name = "ferrywire", bin_name = "ferrywire", version, max_term_width = 100)]
#[command(after_help = "Exit status: 0 fine, 1 a failure found, 2 a wrong call.")]
enum Command {
    /// Move and verify data, and report bandwidth and latency
    Bench(bench::Args),
    /// Say what will be used on this host, what is wrong and how to fix it
    Doctor(doctor::Args),
    /// Run the correctness matrix across ranks
    Verify(verify::Args),
    /// Run doctor, verify and bench on one host or two, for a report to attach to a bug
    Report(report::Args),
    /// Start ranks of a command on this host
    Run(run::Args),
    /// Run the C compiler with OpenSHMEM's flags
    Cc(cc::Args),
    /// Print where the installed parts are
    Paths(paths::Args),
}

fn main() -> ExitCode {
    let words = run::respell(std::env::args_os().collect());
    let command = match Command::try_parse_from(words) {
        Ok(command) => command,
        Err(error) => {
            // With nowhere to print, the status still tells.
            let _ = error.print();
            return if error.use_stderr() { 2.into() } else { 0.into() };
        }
    };
    match dispatch(command) {
        Ok(outcome) => outcome.status().into(),
        Err(failure) => {
            output::long_note(format_args!("ferrywire: {failure}"));
            failure.status().into()
        }
    }
}

fn dispatch(command: Command) -> Result<Outcome, Failure> {
    start_logging()?;
    match command {
        Command::Bench(args) => bench::run(args),
        Command::Doctor(args) => doctor::run(args),
        Command::Verify(args) => verify::run(args),
        Command::Report(args) => report::run(args),
        Command::Run(args) => run::run(args),
        Command::Cc(args) => cc::run(args),
        Command::Paths(args) => paths::run(args),
    }
}

/// Sends the engine's events to standard error: warnings, or what `FERRYWIRE_LOG` asks for.
fn start_logging() -> Result<(), Failure> {
    let level = ferrywire::log_level()?.unwrap_or(LevelFilter::WARN);
    let logger = tracing_subscriber::fmt()
        .with_ansi(false)
        .with_max_level(level)
        .with_writer(|| output::Log);
    logger.with_target(false).init();
    Ok(())
}
