//! `ferrywire paths`: where the libraries and tools are, in a cargo build or an installed prefix.

use std::path::PathBuf;

use clap::ValueEnum;

use crate::{Failure, Outcome, cc, output};

#[derive(clap::Args)]
pub struct Args {
    /// Print only this part's path
    #[arg(ignore_case = true)]
    part: Option<Part>,
    /// Print one JSON document, with null for a part that is missing
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, ValueEnum)]
#[value(rename_all = "snake_case")]
enum Part {
    NcclPlugin,
    RcclPlugin,
    FlagcxPlugin,
    CLibrary,
    PkgConfig,
    ShmemInclude,
    ShmemLibrary,
    Oshcc,
    Oshrun,
}

impl Part {
    fn name(self) -> String {
        self.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
    }

    fn locate(self) -> Result<PathBuf, Failure> {
        match self {
            Self::NcclPlugin => library("libnccl-net-ferrywire.so"),
            Self::RcclPlugin => library("librccl-net-ferrywire.so"),
            Self::FlagcxPlugin => library("libflagcx-net-ferrywire.so"),
            Self::CLibrary => library("libferrywire_c.so"),
            Self::PkgConfig => Ok(cc::parts()?.pkg_config),
            Self::ShmemInclude => Ok(cc::parts()?.include),
            Self::ShmemLibrary => Ok(cc::parts()?.library),
            Self::Oshcc => Ok(cc::parts()?.oshcc),
            Self::Oshrun => Ok(cc::parts()?.oshrun),
        }
    }
}

/// Cargo leaves libraries beside the command, and a prefix has them in `lib` beside `bin`.
fn library(file: &str) -> Result<PathBuf, Failure> {
    let command = std::env::current_exe()?;
    let beside = command.with_file_name(file);
    let in_prefix = command.ancestors().nth(2).map(|prefix| prefix.join("lib").join(file));
    [Some(beside), in_prefix].into_iter().flatten().find(|path| path.exists()).ok_or_else(|| {
        Failure::failed(format_args!(
            "{file} is not installed with {}: build the whole workspace, or install the wheel",
            command.display()
        ))
    })
}

pub fn run(args: Args) -> Result<Outcome, Failure> {
    let parts = if args.part.is_some() { args.part.as_slice() } else { Part::value_variants() };
    let mut document = serde_json::Map::new();
    for part in parts {
        let name = part.name();
        let path = part.locate().inspect_err(|cause| output::note(format_args!("{name}: {cause}")));
        let path = path.ok().map(|path| path.display().to_string());
        match &path {
            Some(path) if !args.json && args.part.is_some() => output::verbatim(path)?,
            Some(path) if !args.json => output::line(format_args!("{name:<14} {path}"))?,
            _ => {}
        }
        document.insert(name, path.into());
    }
    if args.json {
        output::json(&document)?;
    }
    Ok(if document.values().any(|path| path.is_null()) { Outcome::Failed } else { Outcome::Fine })
}
