//! `ferrywire report`: `doctor`, `verify` and `bench` on one host or two, in one document.
//!
//! Each step is a process of its own, so that a driver that crashes costs only that step. The
//! connecting host leads. It has the other start its half of each step, and sends it the result.

mod channel;
mod document;
mod partner;
mod perftest;
mod ports;
mod process;
mod steps;
mod survey;
mod text;

use ferrywire_verify::matrix;

use crate::{Failure, Outcome, output};
use partner::Partner;
use survey::Plan;

#[derive(clap::Args)]
#[command(after_help = "With no address, it tests this host alone. The report holds no token.\n\
    Beyond loopback, --listen and --connect need the same FERRYWIRE_TOKEN on both hosts.")]
pub struct Args {
    /// Wait for another host's --connect, which chooses the work
    #[arg(long, value_name = "ADDR", conflicts_with_all = ["connect", "size", "seconds", "filter"])]
    listen: Option<String>,
    /// Test against the host that listens at this address
    #[arg(long, value_name = "ADDR")]
    connect: Option<String>,
    /// The block sizes to measure
    #[arg(long, value_delimiter = ',', default_value = "8,4K,64K,1M,16M")]
    #[arg(value_parser = crate::bench::parse_block_size)]
    size: Vec<u64>,
    /// Time to measure each row
    #[arg(long, value_name = "S", default_value = "0.6")]
    #[arg(value_parser = crate::bench::parse_seconds)]
    seconds: std::time::Duration,
    /// Run only the cases of `verify` whose names contain TEXT
    #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
    filter: String,
    /// Print one JSON document
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<Outcome, Failure> {
    let Args { listen, connect, size, seconds, filter, json } = args;
    if matrix::names(&filter).next().is_none() {
        let message = format!("no case has {filter:?} in its name; see `ferrywire verify --list`");
        return Err(Failure::usage(message));
    }
    let report = match listen {
        Some(address) => partner::serve(&address)?,
        None => {
            let partner = connect.as_deref().map_or(Ok(Partner::here()), Partner::at)?;
            survey::take(partner, &Plan { sizes: size, seconds, filter })
        }
    };
    if json {
        output::json(&report)?;
    } else {
        text::render(&report).iter().try_for_each(output::line)?;
    }
    Ok(if report.failures.is_empty() { Outcome::Fine } else { Outcome::Failed })
}
