//! `ferrywire run`: starts ranks on this host.

mod guard;
mod launch;
mod output;
mod processes;
mod supervisor;
mod verdict;

use std::ffi::OsString;
use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;

use ferrywire_host::variables::{Environment, drop_ins};
pub use launch::Launch;

use crate::{Failure, Outcome};

#[derive(clap::Args)]
#[command(after_help = "The exit status is that of the first rank to fail.")]
pub struct Args {
    /// Number of ranks (also -np N). Without it, COMMAND simply replaces this process
    #[arg(short = 'n', long = "np", value_name = "N", value_parser = parse_ranks)]
    ranks: Option<usize>,
    /// Make imports of mooncake, nixl and mori resolve to ferrywire's drop-ins, or only of those
    /// listed, as in --compat=nixl,mooncake
    #[arg(long, value_name = "LIST", num_args = 0..=1, require_equals = true, value_parser = parse_compat)]
    compat: Option<Option<String>>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

fn parse_ranks(text: &str) -> Result<usize, &'static str> {
    text.parse().ok().filter(|ranks| (1..=4096).contains(ranks)).ok_or("it takes 1 to 4096")
}

fn parse_compat(text: &str) -> Result<String, String> {
    match drop_ins("the list", text) {
        Ok(_) if text.trim().is_empty() => Err("it takes a list of mooncake, mori and nixl".into()),
        Ok(libraries) if libraries.is_empty() => Ok("0".into()),
        Ok(libraries) => Ok(libraries.join(",")),
        Err(error) => Err(error.to_string()),
    }
}

fn is_compat(word: &OsString) -> bool {
    word == "--compat" || word.as_encoded_bytes().starts_with(b"--compat=")
}

/// Respells `-np`, which clap would read as `-n p`, among `run`'s own options.
pub(crate) fn respell(mut words: Vec<OsString>) -> Vec<OsString> {
    if words.get(1).is_some_and(|word| word == "run")
        && let Some(word) = words[2..].iter_mut().find(|word| !is_compat(word))
        && word == "-np"
    {
        *word = "--np".into();
    }
    words
}

pub fn run(args: Args) -> Result<Outcome, Failure> {
    let program = &args.command[0];
    let arguments = &args.command[1..];
    let variables = match &args.compat {
        Some(list) => compat_variables(list.as_deref())?,
        None => Vec::new(),
    };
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
    if args.compat == Some(None) && program.to_str().is_some_and(|it| parse_compat(it).is_ok()) {
        let list = program.display();
        crate::output::note(format_args!("ferrywire: to choose libraries, write --compat={list}"));
    }
    // As a shell would.
    Ok(Outcome::Status(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 }))
}

/// The wheel's start-up hook acts on the variable; the path serves other environments' interpreters.
fn compat_variables(list: Option<&str>) -> Result<Vec<(&'static str, OsString)>, Failure> {
    let chosen = match list {
        Some(list) => list.to_owned(),
        // A bare flag keeps to the libraries that the variable names.
        None => match Environment::of_process().drop_ins().map_err(Failure::usage)? {
            libraries if libraries.is_empty() => "1".into(),
            libraries => libraries.join(","),
        },
    };
    let mut variables = vec![("FERRYWIRE_COMPAT", chosen.into())];
    let hook = std::env::current_exe()?.ancestors().nth(2).map(|prefix| prefix.join("compat"));
    if let Some(hook) = hook.filter(|hook| hook.join("sitecustomize.py").is_file()) {
        let mut path = hook.into_os_string();
        if let Some(rest) = std::env::var_os("PYTHONPATH").filter(|rest| !rest.is_empty()) {
            path.push(":");
            path.push(rest);
        }
        variables.push(("PYTHONPATH", path));
    } else {
        crate::output::note(format_args!(
            "ferrywire: this command was built without the Python package, so --compat acts only \
             where that is installed. Any other Python keeps the original libraries; \
             `pip install` ferrywire there"
        ));
    }
    Ok(variables)
}
