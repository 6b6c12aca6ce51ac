//! `ferrywire run`: starts ranks on this host.

mod guard;
mod launch;
mod output;
mod processes;
mod store;
mod supervisor;
mod verdict;

use std::ffi::OsString;
use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;

pub use launch::Launch;
pub use verdict::Ending;

use crate::{Failure, Outcome};

#[derive(clap::Args)]
#[command(after_help = "The exit status is that of the first rank to fail.")]
pub struct Args {
    /// Number of ranks (also -np N). Without it, COMMAND simply replaces this process
    #[arg(short = 'n', long = "np", value_name = "N", value_parser = parse_ranks)]
    ranks: Option<usize>,
    /// Make imports of mooncake, nixl and mori resolve to ferrywire's drop-ins
    #[arg(long)]
    compat: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

fn parse_ranks(text: &str) -> Result<usize, &'static str> {
    text.parse().ok().filter(|ranks| (1..=4096).contains(ranks)).ok_or("it takes 1 to 4096")
}

/// Respells `-np`, which clap would read as `-n p`, among `run`'s own options.
pub(crate) fn respell(mut words: Vec<OsString>) -> Vec<OsString> {
    if words.get(1).is_some_and(|word| word == "run")
        && let Some(word) = words[2..].iter_mut().find(|word| *word != "--compat")
        && word == "-np"
    {
        *word = "--np".into();
    }
    words
}

pub fn run(args: Args) -> Result<Outcome, Failure> {
    let (program, arguments) = (&args.command[0], &args.command[1..]);
    let variables = if args.compat { compat_variables()? } else { Vec::new() };
    let error = match args.ranks {
        None => Command::new(program).args(arguments).envs(variables).exec(),
        Some(ranks) => {
            let mut launch = Launch::new(ranks, program).args(arguments);
            for (name, value) in variables {
                launch = launch.env(name, value);
            }
            match launch.run() {
                Ok(ending) => return Ok(Outcome::Status(ending.status)),
                Err(error) => error,
            }
        }
    };
    crate::output::note(format_args!("ferrywire: cannot start {}: {error}", program.display()));
    // As a shell would.
    Ok(Outcome::Status(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 }))
}

/// The wheel's start-up hook acts on the variable; the path serves other environments' interpreters.
fn compat_variables() -> Result<Vec<(&'static str, OsString)>, Failure> {
    let mut variables = vec![("FERRYWIRE_COMPAT", "1".into())];
    let hook = std::env::current_exe()?.ancestors().nth(2).map(|prefix| prefix.join("compat"));
    if let Some(hook) = hook.filter(|hook| hook.join("sitecustomize.py").is_file()) {
        let mut path = hook.into_os_string();
        if let Some(rest) = std::env::var_os("PYTHONPATH").filter(|rest| !rest.is_empty()) {
            path.push(":");
            path.push(rest);
        }
        variables.push(("PYTHONPATH", path));
    }
    Ok(variables)
}
