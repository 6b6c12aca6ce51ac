//! `ferrywire verify`: runs testkit's matrix, as one rank of a launched job or on its own ranks.

mod progress;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use ferrywire::{ErrorKind, Settings};
use ferrywire_job::Job;
use ferrywire_verify::matrix::{self, Fault};
use ferrywire_verify::report::{CaseResult, Report};
use ferrywire_verify::runner::{self, Observer};

use crate::run::Launch;
use crate::{Failure, Outcome, output};
use progress::Progress;

/// How long ranks get to report after one has died, before they are ended.
const GRACE: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
#[command(
    after_help = "Under mpirun, srun, torchrun or `ferrywire run`, each process is one rank."
)]
pub struct Args {
    /// Ranks to start on this host [default: 2, or the launcher's]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=4096))]
    ranks: Option<u16>,
    /// Transport to test [default: each one that works]
    #[arg(long, value_name = "T")]
    transport: Option<String>,
    /// Run only the cases whose names contain TEXT
    #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
    filter: String,
    /// Also write the report as JUnit XML
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
    /// Seconds that any one wait may take
    #[arg(long, value_name = "S", default_value = "20", value_parser = parse_timeout)]
    timeout: Duration,
    /// Print one JSON document
    #[arg(long)]
    json: bool,
    /// Print the cases' names and run nothing
    #[arg(long, conflicts_with = "json")]
    list: bool,
    /// Cause a fault on one rank, to see it reported: never-landed, late, shifted, stale, corrupt,
    /// overrun, fail, hang, freeze or die
    #[arg(long, value_name = "KIND[@RANK]")]
    inject: Option<Fault>,
    /// Where our own ranks leave the report for the process that started them.
    #[arg(long, hide = true)]
    report_to: Option<PathBuf>,
}

fn parse_timeout(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.001..=86_400.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("it takes seconds, from 0.001 to 86400")
}

pub fn run(args: Args) -> Result<Outcome, Failure> {
    let mut settings = Settings::new().notifications(true);
    if let Some(transport) = &args.transport {
        settings = settings.set_from("transports", transport, "--transport");
    }
    settings.options().map_err(Failure::usage)?;
    if matrix::names(&args.filter).next().is_none() {
        return Err(Failure::usage(format!(
            "no case has {:?} in its name; see --list",
            args.filter
        )));
    }
    if args.list {
        matrix::names(&args.filter).try_for_each(output::line)?;
        return Ok(Outcome::Fine);
    }

    let asked = args.ranks.map(usize::from);
    // A shell inside a one-task allocation is not a job to join.
    let launched = Job::launched().map_err(Failure::usage)?;
    let launched = launched.filter(|&(_, size)| size > 1 || args.report_to.is_some());
    let size = launched.map_or(asked.unwrap_or(2), |(_, size)| size);
    if asked.is_some_and(|asked| asked != size) {
        return Err(Failure::usage(format!(
            "the launcher started {size} ranks; leave --ranks out"
        )));
    }
    if args
        .inject
        .is_some_and(|fault| fault.rank() >= size || !matrix::can_inject(&args.filter, fault))
    {
        let message = format!("--inject needs a rank below {size} and a case of 257 bytes or more");
        return Err(Failure::usage(message));
    }
    let Some((rank, _)) = launched else { return on_own_ranks(&args, size) };

    let mut observer = Reporter { args: &args, progress: Progress::default(), published: None };
    let plan = |job: &Job| {
        let transports = matrix::transports_to_test(job, &settings, args.timeout)?;
        Ok(matrix::cases(&settings, &transports, &args.filter, args.inject))
    };
    match (runner::run(plan, args.timeout, &mut observer), observer.published) {
        (_, Some(published)) => published,
        (Ok(fine), None) => Ok(if fine { Outcome::Fine } else { Outcome::Failed }),
        (Err(error), None) if error.kind() == ErrorKind::Invalid => Err(Failure::usage(error)),
        (Err(error), None) if rank == 0 => {
            let case = CaseResult::failed("job", None, format!("[rank 0] {error}"));
            publish(&args, &Report { ranks: size, cases: vec![case] })
        }
        (Err(error), None) => Err(Failure::failed(format!("[rank {rank}] {error}"))),
    }
}

/// Starts the ranks and publishes their report, or one of its own if they left none.
fn on_own_ranks(args: &Args, size: usize) -> Result<Outcome, Failure> {
    let unfinished = |rank, message: String| CaseResult::failed("job", rank, message);
    let mut report = Report {
        ranks: size,
        cases: vec![unfinished(None, "the job was ended before it could report".into())],
    };
    write_junit(args, &report).map_err(Failure::usage)?;

    let folder = tempfile::tempdir()?;
    let left = folder.path().join("report.json");
    let launch = Launch::new(size, std::env::current_exe()?).args(rank_arguments(args, &left));
    let ending = launch.grace(GRACE).quiet().run()?;
    let found = std::fs::read(&left).ok().and_then(|json| serde_json::from_slice(&json).ok());
    let has_report = found.is_some();
    report = found.unwrap_or(Report { ranks: size, cases: Vec::new() });
    if report.is_fine() && (ending.status != 0 || !has_report) {
        let message = ending.message.unwrap_or_else(|| "the ranks left no report".into());
        report.cases.push(unfinished(ending.failed_rank, message));
    }
    publish(args, &report)
}

fn rank_arguments(args: &Args, report_to: &Path) -> Vec<OsString> {
    let flags = [
        Some(format!("--filter={}", args.filter)),
        Some(format!("--timeout={}", args.timeout.as_secs_f64())),
        args.transport.as_ref().map(|transport| format!("--transport={transport}")),
        args.inject.map(|fault| format!("--inject={fault}")),
        args.json.then(|| "--json".into()),
    ];
    let start = ["verify".into(), "--report-to".into(), report_to.into()];
    start.into_iter().chain(flags.into_iter().flatten().map(Into::into)).collect()
}

fn publish(args: &Args, report: &Report) -> Result<Outcome, Failure> {
    if let Some(path) = &args.report_to {
        std::fs::write(path, report.json().to_string())?;
    } else {
        // The console first, so that a full disk loses nothing.
        if args.json {
            output::json(&report.json())?
        } else {
            report.summary().lines().try_for_each(output::line)?
        }
        write_junit(args, report).map_err(Failure::failed)?;
    }
    Ok(if report.is_fine() { Outcome::Fine } else { Outcome::Failed })
}

fn write_junit(args: &Args, report: &Report) -> Result<(), String> {
    let Some(path) = &args.junit else { return Ok(()) };
    std::fs::write(path, report.junit("ferrywire verify"))
        .map_err(|error| format!("writing {}: {error}", path.display()))
}

struct Reporter<'a> {
    args: &'a Args,
    progress: Progress,
    published: Option<Result<Outcome, Failure>>,
}

impl Reporter<'_> {
    fn show(&self, line: Option<String>) {
        if let Some(line) = line.filter(|_| !self.args.json) {
            // The summary meets the same error, and reports it.
            let _ = output::line(line);
        }
    }
}

impl Observer for Reporter<'_> {
    /// So that a job killed outright never leaves an earlier run's XML behind.
    fn begin(&mut self, unfinished: &Report) {
        if let Err(error) = write_junit(self.args, unfinished) {
            output::note(format_args!("ferrywire: {error}"));
        }
    }

    fn case_ended(&mut self, result: &CaseResult) {
        let line = self.progress.add(result);
        self.show(line);
    }

    fn end(&mut self, report: &Report) {
        let line = self.progress.take();
        self.show(line);
        self.published = Some(publish(self.args, report));
    }
}
