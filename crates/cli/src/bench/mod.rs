//! `ferrywire bench`: moves data between two processes, verifies it, and says how fast it went.

mod case;
mod cipher;
mod control;
mod driver;
mod end;
mod layout;
mod limits;
mod partner;
mod plot;
mod pool;
mod report;
mod responder;
mod timing;
mod traffic;

use std::fs::OpenOptions;
use std::path::{Path, PathBuf};
use std::time::Duration;

use ferrywire::{Engine, Settings};

use self::case::{Case, MemoryKind, Op};
pub use self::case::{parse_block_size, parse_seconds, size_text};
use self::driver::Schedule;
use self::partner::Partner;
pub use self::report::number;
use self::report::{Report, Row, Table};
use crate::{Failure, Outcome, meeting, output};

#[derive(clap::Args)]
#[command(after_help = "\
There is one row for each combination of --memory, --op, --size and --batch. A request is one batch \
of scattered blocks. Latency is from submitting a request to knowing \
that it is complete. GB/s is 10^9 bytes a second; Mops counts blocks. After each round of requests \
the receiver checks every block and the bytes around it, and wipes it.")]
pub struct Args {
    /// shm, tcp, rc, uc, mlx5, libfabric or ucx [default: the automatic choice]
    #[arg(long, value_name = "T")]
    transport: Option<String>,
    /// What to do with each block
    #[arg(long, value_delimiter = ',', default_value = "write", ignore_case = true)]
    op: Vec<Op>,
    /// Bytes a block [default: 8,4K,32K,1M,64M; 8 for fetch-add or --ping-pong]
    #[arg(long, value_delimiter = ',', value_parser = case::parse_block_size)]
    size: Vec<u64>,
    /// Blocks a request [default: 1 below 1K or with --ping-pong, else 16M worth, up to 4096]
    #[arg(long, value_name = "N", value_delimiter = ',', value_parser = case::parse_batch)]
    batch: Vec<u64>,
    /// Whose memory it is, at both ends
    #[arg(long, value_delimiter = ',', default_value = "registered", ignore_case = true)]
    memory: Vec<MemoryKind>,
    /// RDMA devices: exact names, with ^ and :port
    #[arg(long, value_name = "LIST")]
    devices: Option<String>,
    /// Time to measure each row
    #[arg(long, value_name = "S", default_value = "1.2", value_parser = case::parse_seconds)]
    seconds: Duration,
    /// Take turns, each side waiting to see the other's data; latency is half a round trip
    #[arg(long)]
    ping_pong: bool,
    /// The memory that requests cycle through; 0 repeats one request, which stays in the cache
    #[arg(long, value_name = "SIZE", default_value = "256M", value_parser = case::parse_size)]
    pool: u64,
    /// Write or read requests in flight at once
    #[arg(long, value_name = "N", default_value = "1", conflicts_with_all = ["ping_pong", "beside"])]
    #[arg(value_parser = clap::value_parser!(u16).range(1..))]
    depth: u16,
    /// Keep a write of this size running to the same peer meanwhile
    #[arg(long, value_name = "SIZE", value_parser = case::parse_block_size)]
    #[arg(conflicts_with = "ping_pong")]
    beside: Option<u64>,
    /// Also measure this host's limits, in alternate rounds: memcpy, a cache line, a raw socket
    #[arg(long, conflicts_with_all = ["listen", "connect"])]
    limits: bool,
    /// Serve one `bench --connect`, which chooses the work; beyond loopback, set FERRYWIRE_TOKEN
    #[arg(long, value_name = "ADDR", conflicts_with = "connect")]
    listen: Option<String>,
    /// Measure against a `bench --listen`, and start no second process
    #[arg(long, value_name = "ADDR")]
    connect: Option<String>,
    /// Draw bandwidth and latency against block size
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,
    /// Print one JSON document
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<Outcome, Failure> {
    let cases = case::list(&args)?;
    if let Some(path) = &args.plot {
        check_plot_path(path)?;
    }
    let mut table = Table::new(!args.json);
    let results = match &args.listen {
        Some(address) => {
            let engine = Engine::new(settings(&args).listen(address))?;
            output::note(format_args!("listening on {}", engine.address()));
            let rows = responder::serve(&engine)?;
            rows.iter().try_for_each(|row| table.print(row))?;
            rows
        }
        None => drive(&args, &cases, &mut table)?,
    };
    let report = Report { results };
    if args.json {
        output::json(&report)?;
    }
    if let Some(path) = &args.plot {
        std::fs::write(path, plot::svg(&report.results))
            .map_err(|cause| Failure::failed(format!("writing {}: {cause}", path.display())))?;
    }
    Ok(if report.results.iter().all(Row::is_sound) { Outcome::Fine } else { Outcome::Failed })
}

fn drive(args: &Args, cases: &[Case], table: &mut Table) -> Result<Vec<Row>, Failure> {
    let mut settings = settings(args);
    let mut partner = None;
    if args.connect.is_none() {
        settings = settings.listen("127.0.0.1:0").token(&ferrywire::random_token()?);
        partner = Some(Partner::start(&settings)?);
    }
    let engine = Engine::new(settings)?;
    let peer = match &mut partner {
        Some(partner) => engine.connect(&partner.address()?)?,
        None => meeting::connect(&engine, args.connect.as_deref().unwrap_or_default())?,
    };
    let mut schedule = Schedule::new(args.seconds, cases.len(), args.limits);
    let mut rows = Vec::new();
    for case in cases {
        let row = driver::measure(&engine, &peer, case, &mut schedule)
            .map_err(|failure| Failure::failed(format!("{case}: {failure}")))?;
        table.print(&row)?;
        rows.push(row);
    }
    control::finish(&peer, &rows);
    Ok(rows)
}

fn settings(args: &Args) -> Settings {
    // The two ends talk by notifications, whatever the environment says.
    let mut settings = Settings::new().notifications(true);
    if let Some(transport) = &args.transport {
        settings = settings.set_from("transports", transport, "--transport");
    }
    if let Some(devices) = &args.devices {
        settings = settings.set_from("devices", devices, "--devices");
    }
    settings
}

/// Fails before the run and not after it, and leaves the folder as it was.
fn check_plot_path(path: &Path) -> Result<(), Failure> {
    let refuse = |why: &str| Failure::usage(format!("--plot {}: {why}", path.display()));
    let existed = path.symlink_metadata().is_ok();
    let is_svg = path.extension().is_none_or(|extension| extension.eq_ignore_ascii_case("svg"));
    if !is_svg {
        return Err(refuse("the plot is SVG, so its name should end in .svg"));
    }
    let opened = OpenOptions::new().append(true).create(true).open(path);
    opened.map_err(|cause| refuse(&cause.to_string()))?;
    if !existed {
        std::fs::remove_file(path)?;
    }
    Ok(())
}
