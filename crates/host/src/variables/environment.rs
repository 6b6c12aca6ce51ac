//! Reads variables by their rows.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{Ecosystem, Grammar, Value, Variable, find};
use crate::lists::Resolved;
use crate::text::unquote;
use crate::{Error, Host, Result};

/// Where variables are read from. Each method takes the first name of a row.
#[derive(Clone, Debug, Default)]
pub struct Environment {
    has_process: bool,
    /// Read where the process does not have the name.
    entries: BTreeMap<String, Typed>,
    is_flagcx: bool,
}

/// A variable as the user set it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Typed {
    /// What an error calls it: the name that was set, and the file if it is in one.
    pub source: String,
    pub text: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reading {
    pub source: String,
    pub value: Value,
}

/// An engine setting that another project's variable asks for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fallback {
    pub setting: &'static str,
    pub value: String,
    pub source: String,
}

impl Environment {
    /// The process's own, as it is at each call.
    pub fn of_process() -> Self {
        Self { has_process: true, ..Self::default() }
    }

    pub(super) fn of_process_over(entries: BTreeMap<String, Typed>) -> Self {
        Self { entries, ..Self::of_process() }
    }

    /// These names and values alone.
    pub fn of<N: ToString, T: ToString>(pairs: impl IntoIterator<Item = (N, T)>) -> Self {
        let entries = pairs.into_iter().map(|(name, text)| {
            (name.to_string(), Typed { source: name.to_string(), text: text.to_string() })
        });
        Self { entries: entries.collect(), ..Self::default() }
    }

    /// The same for FlagCX, to which `FLAGCX_X` outranks `NCCL_X`.
    pub fn for_flagcx(self) -> Self {
        Self { is_flagcx: true, ..self }
    }

    fn named(&self, name: &str) -> Option<Typed> {
        match self.has_process.then(|| std::env::var_os(name)).flatten() {
            Some(text) => Some(Typed { source: name.into(), text: text.to_string_lossy().into() }),
            None => self.entries.get(name).cloned(),
        }
    }

    fn first_set(&self, variable: &Variable) -> Option<Typed> {
        self.first_set_with_row(variable).map(|(typed, _)| typed)
    }

    fn first_set_with_row<'a>(&self, variable: &'a Variable) -> Option<(Typed, &'a Variable)> {
        let flagcx = variable.name.strip_prefix("NCCL_").filter(|_| self.is_flagcx);
        let flagcx = flagcx.map(|rest| format!("FLAGCX_{rest}"));
        let mut names =
            flagcx.as_deref().into_iter().chain(variable.names().map(|name| name as &str));
        names.find_map(|name| {
            let typed = self.named(name)?;
            let row = find(name).unwrap_or(variable);
            (!row.grammar.means_unset(&typed.text)).then_some((typed, row))
        })
    }

    fn read(&self, variable: &Variable) -> Result<Option<Reading>> {
        let Some((Typed { source, text }, variable)) = self.first_set_with_row(variable) else {
            return Ok(None);
        };
        match variable.grammar.parse(&text) {
            Some(value) => Ok(Some(Reading { source, value })),
            None => Err(Error(format!("{source} is {text:?}; it takes {}", variable.takes()))),
        }
    }

    /// The variable unchecked, if it is set and not blank.
    pub fn typed(&self, name: &str) -> Option<Typed> {
        let variable = find(name);
        debug_assert!(variable.is_some(), "the table of variables has no row {name}");
        self.first_set(variable?)
    }

    /// The variable's text without space and quotes, unchecked.
    pub fn text(&self, name: &str) -> Option<String> {
        self.typed(name).map(|typed| unquote(&typed.text).to_owned())
    }

    /// The variable's value. An error names the variable that was set, and what it takes.
    pub fn get(&self, name: &str) -> Result<Option<Reading>> {
        let no_row = || Error(format!("the table of variables has no row {name}"));
        self.read(find(name).ok_or_else(no_row)?)
    }

    fn get_as<T>(&self, name: &str, kind: fn(Value) -> Option<T>) -> Result<Option<T>> {
        let other_grammar = || Error(format!("the row of {name} has another grammar"));
        self.get(name)?.map(|reading| kind(reading.value).ok_or_else(other_grammar)).transpose()
    }

    pub fn flag(&self, name: &str) -> Result<Option<bool>> {
        self.get_as(name, Value::flag)
    }

    pub fn number(&self, name: &str) -> Result<Option<i64>> {
        self.get_as(name, Value::number)
    }

    pub fn size(&self, name: &str) -> Result<Option<u64>> {
        self.get_as(name, Value::size)
    }

    pub fn duration(&self, name: &str) -> Result<Option<Duration>> {
        self.get_as(name, Value::duration)
    }

    pub fn list(&self, name: &str) -> Result<Option<Vec<String>>> {
        self.get_as(name, Value::list)
    }

    pub fn address(&self, name: &str) -> Result<Option<(String, Option<u16>)>> {
        self.get_as(name, Value::address)
    }

    pub fn choice(&self, name: &str) -> Result<Option<&'static str>> {
        self.get_as(name, Value::choice)
    }

    /// Every setting that an ecosystem's variables ask for, but its [devices](Self::devices).
    /// Of two rows that feed one setting, the first wins.
    pub fn settings(&self, ecosystem: &Ecosystem) -> Result<Vec<Fallback>> {
        let mut asked = Vec::<Fallback>::new();
        for variable in ecosystem.variables {
            let Some(fallback) = self.setting(variable)? else { continue };
            if asked.iter().all(|earlier| earlier.setting != fallback.setting) {
                asked.push(fallback);
            }
        }
        Ok(asked)
    }

    /// The setting that one row asks for, unless that is a list of devices.
    pub fn setting(&self, variable: &Variable) -> Result<Option<Fallback>> {
        let setting = variable.setting.filter(|_| !matches!(variable.grammar, Grammar::Devices(_)));
        let Some(setting) = setting else { return Ok(None) };
        let Some(Reading { source, value }) = self.read(variable)? else { return Ok(None) };
        Ok((variable.convert)(value).map(|value| Fallback { setting, value, source }))
    }

    /// The source of the first of an ecosystem's device lists that is set, and what it means here.
    /// An error names the source.
    pub fn devices(
        &self,
        ecosystem: &Ecosystem,
        host: &Host,
    ) -> Result<Option<(String, Resolved)>> {
        for variable in ecosystem.variables {
            if let Grammar::Devices(resolve) = variable.grammar
                && let Some(Typed { source, text }) = self.first_set(variable)
            {
                let resolved = resolve(&text, host).map_err(|e| Error(format!("{source}: {e}")))?;
                return Ok(Some((source, resolved)));
            }
        }
        Ok(None)
    }
}
