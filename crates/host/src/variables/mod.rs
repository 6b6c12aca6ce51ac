//! The table of every variable that ferrywire reads, its own and other projects'.
//!
//! Each [`Ecosystem`] has a file of rows. A row gives a variable's [`Grammar`] and the engine setting
//! that it feeds, and [`Environment`] reads by it:
//!
//! ```
//! use ferrywire_host::variables::{Environment, NCCL};
//!
//! let environment = Environment::of([("NCCL_IB_TC", "106 # lossless")]);
//! assert_eq!(environment.number("NCCL_IB_TC")?, Some(106));
//!
//! let asked = &environment.settings(&NCCL)?[0];
//! assert_eq!((asked.setting, &*asked.value, &*asked.source), ("traffic_class", "106", "NCCL_IB_TC"));
//! # Ok::<(), ferrywire_host::Error>(())
//! ```

mod drop_ins;
mod environment;
mod grammar;
mod jobs;
mod libraries;
mod mooncake;
mod mori;
mod nccl;
mod nccl_conf;
mod nixl;
mod openshmem;
mod own;
mod rocshmem;

use std::collections::BTreeMap;

pub use drop_ins::drop_ins;
pub use environment::{Environment, Fallback, Reading, Typed};
pub use grammar::{Grammar, Value};
pub use jobs::JOBS;
pub use libraries::LIBRARIES;
pub use mooncake::MOONCAKE;
pub use mori::MORI;
pub use nccl::NCCL;
pub use nccl_conf::NcclConf;
pub use nixl::NIXL;
pub use openshmem::OPENSHMEM;
pub use own::{ENGINE, PROCESS};
pub use rocshmem::ROCSHMEM;

pub static ECOSYSTEMS: [&Ecosystem; 10] =
    [&ENGINE, &PROCESS, &NCCL, &MOONCAKE, &NIXL, &MORI, &JOBS, &OPENSHMEM, &ROCSHMEM, &LIBRARIES];

/// The variables that one part of ferrywire reads.
pub struct Ecosystem {
    /// That part, as the middle of a sentence names it.
    pub reader: &'static str,
    pub variables: &'static [Variable],
}

impl Ecosystem {
    /// The engine settings that its variables feed.
    pub fn settings(&self) -> impl Iterator<Item = &'static str> {
        self.variables.iter().filter_map(|variable| variable.setting)
    }

    /// The first of its variables that feeds `setting`.
    pub fn feeding(&self, setting: &str) -> Option<&'static Variable> {
        self.variables.iter().find(|variable| variable.setting == Some(setting))
    }
}

/// A row of the table.
pub struct Variable {
    pub name: &'static str,
    /// Read in this order if `name` is not set. One that has a row of its own is read by that.
    pub other_names: &'static [&'static str],
    pub grammar: Grammar,
    /// For the manual, in Markdown.
    pub meaning: &'static str,
    pub setting: Option<&'static str>,
    /// The setting's text for a value, or `None` if that value leaves the setting alone.
    convert: fn(Value) -> Option<String>,
    takes: Option<&'static str>,
}

impl Variable {
    const fn new(name: &'static str, grammar: Grammar, meaning: &'static str) -> Self {
        let convert = |value: Value| Some(value.to_string());
        Self { name, other_names: &[], grammar, meaning, setting: None, convert, takes: None }
    }

    const fn or(self, other_names: &'static [&'static str]) -> Self {
        Self { other_names, ..self }
    }

    const fn feeds(self, setting: &'static str) -> Self {
        Self { setting: Some(setting), ..self }
    }

    /// For a value that is not the setting's as it stands.
    const fn feeds_as(self, setting: &'static str, convert: fn(Value) -> Option<String>) -> Self {
        Self { setting: Some(setting), convert, ..self }
    }

    /// For a variable whose reader asks more of it than its grammar does.
    const fn taking(self, takes: &'static str) -> Self {
        Self { takes: Some(takes), ..self }
    }

    pub fn names(&self) -> impl Iterator<Item = &'static str> + use<> {
        std::iter::once(self.name).chain(self.other_names.iter().copied())
    }

    /// What follows "it takes" in an error.
    pub fn takes(&self) -> String {
        self.takes.map_or_else(|| self.grammar.takes(), str::to_owned)
    }
}

pub fn all() -> impl Iterator<Item = &'static Variable> {
    ECOSYSTEMS.iter().flat_map(|ecosystem| ecosystem.variables)
}

/// The row whose first name is `name`.
pub fn find(name: &str) -> Option<&'static Variable> {
    all().find(|variable| variable.name == name)
}

/// The variable or flag that each setting came from. An argument has none.
#[derive(Clone, Debug, Default)]
pub struct Sources(BTreeMap<&'static str, String>);

impl Sources {
    /// A setting as an error names it, such as `devices (NCCL_IB_HCA)`.
    pub fn name(&self, setting: &str) -> String {
        match self.0.get(setting) {
            Some(source) => format!("{setting} ({source})"),
            None => setting.to_owned(),
        }
    }
}

impl FromIterator<(&'static str, String)> for Sources {
    fn from_iter<I: IntoIterator<Item = (&'static str, String)>>(pairs: I) -> Self {
        Self(pairs.into_iter().collect())
    }
}
