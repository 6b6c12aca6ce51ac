//! `ferrywire doctor`: what this host will use, what is wrong with it, and how to fix that.

mod findings;
mod gpus;
mod pairs;
mod report;
mod survey;
mod text;
mod transports;
mod variables;

use std::path::PathBuf;

use ferrywire::Settings;
use ferrywire_host::DeviceList;

use crate::{Failure, Outcome, output};
use report::Report;
use survey::Survey;

#[derive(clap::Args)]
#[command(after_help = "The exit status is 1 if any finding is an error.\n\
    Beyond loopback, --listen and --connect need the same FERRYWIRE_TOKEN on both hosts.")]
pub struct Args {
    /// Read a copy of /sys, and open no device
    #[arg(long, value_name = "DIR", conflicts_with_all = ["listen", "connect"])]
    sysfs: Option<PathBuf>,
    /// The devices to use, such as mlx5_0,mlx5_1:1 or ^mlx5_2
    #[arg(long, value_name = "LIST", value_parser = DeviceList::parse)]
    devices: Option<DeviceList>,
    /// Wait for another host's --connect, and try every pair of ports with it
    #[arg(long, value_name = "ADDR", conflicts_with = "connect")]
    listen: Option<String>,
    /// Try every pair of ports with the host that listens at this address
    #[arg(long, value_name = "ADDR")]
    connect: Option<String>,
    /// Print one JSON document
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<Outcome, Failure> {
    let mut settings = Settings::new();
    if let Some(folder) = &args.sysfs {
        check_tree(folder)?;
        settings = settings.set_from("sysfs", folder.display(), "--sysfs");
    }
    if let Some(devices) = &args.devices {
        settings = settings.set_from("devices", devices, "--devices");
    }
    let (survey, matrix) = {
        let _diverted = transports::DivertedOutput::new();
        let survey = Survey::take(settings);
        let matrix = match (&args.listen, &args.connect) {
            (Some(address), _) => Some(pairs::listen(&survey, address)),
            (_, Some(address)) => Some(pairs::connect(&survey, address)),
            _ => None,
        };
        (survey, matrix)
    };
    if let Some(Err(failure)) = &matrix
        && failure.is_usage()
    {
        return Err(failure.clone());
    }
    let report = Report::new(&survey, matrix);
    if args.json {
        output::json(&report)?;
    } else {
        text::render(&report).iter().try_for_each(output::line)?;
    }
    Ok(if report.has_errors() { Outcome::Failed } else { Outcome::Fine })
}

/// A wrong folder would pass for a healthy host with no RDMA.
fn check_tree(folder: &std::path::Path) -> Result<(), Failure> {
    let wrong = |why: String| Failure::usage(format!("--sysfs {}: {why}", folder.display()));
    let mut entries = folder.read_dir().map_err(|cause| wrong(cause.to_string()))?;
    if entries.next().is_some() && !folder.join("class").is_dir() {
        return Err(wrong("it stands for /sys, so it must hold a folder named class".into()));
    }
    Ok(())
}
