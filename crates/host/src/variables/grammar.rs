//! What a variable may hold, and the value that it then has.

use std::fmt;
use std::time::Duration;

use crate::lists::Resolved;
use crate::text::{self, Dialect};
use crate::{Host, Result};

#[derive(Clone, Copy)]
pub enum Grammar {
    /// `true` or `false`, or a word for either.
    Flag,
    /// On whatever it holds, as its owner only asks whether it is set; but a word for `false` is off.
    Switch,
    /// A switch that is on even when blank, as in the OpenSHMEM specification.
    Presence,
    /// A whole number from the first bound to the second.
    Number(Dialect, i64, i64),
    /// At least this many bytes.
    Size(u64),
    /// A size in the grammar of the OpenSHMEM specification.
    HeapSize,
    /// Above zero.
    Duration,
    /// Items with commas between.
    List,
    /// A host, with or without a port.
    Address,
    Choice(&'static [&'static str]),
    /// A list of devices, which only a host can give meaning to.
    Devices(fn(&str, &Host) -> Result<Resolved>),
    Text,
}

impl Grammar {
    /// Whether `typed` is how the variable's owner spells "not set".
    pub(super) fn means_unset(&self, typed: &str) -> bool {
        match *self {
            Self::Presence => false,
            _ if text::unquote(typed).is_empty() => true,
            Self::Number(dialect @ Dialect::Strtoll, ..) => {
                text::number(typed, dialect) == Some(-1)
            }
            Self::Number(dialect @ Dialect::Atoi, ..) => {
                text::choice(typed, &["auto"]).is_some()
                    || text::number(typed, dialect).is_some_and(i64::is_negative)
            }
            _ => false,
        }
    }

    pub fn parse(&self, typed: &str) -> Option<Value> {
        Some(match *self {
            Self::Flag => Value::Flag(text::flag(typed)?),
            Self::Switch | Self::Presence => Value::Flag(text::flag(typed).unwrap_or(true)),
            Self::Number(dialect, least, most) => {
                Value::Number(text::number(typed, dialect).filter(|n| (least..=most).contains(n))?)
            }
            Self::Size(least) => Value::Size(text::size(typed).filter(|&size| size >= least)?),
            Self::HeapSize => Value::Size(super::openshmem::heap_size(typed)?),
            Self::Duration => Value::Duration(text::duration(typed).filter(|it| !it.is_zero())?),
            Self::List => Value::List(text::items(typed).map(str::to_owned).collect()),
            Self::Address => {
                let (host, port) = text::address(typed)?;
                Value::Address(host, port)
            }
            Self::Choice(names) => Value::Choice(text::choice(typed, names)?),
            Self::Devices(_) | Self::Text => Value::Text(text::unquote(typed).to_owned()),
        })
    }

    pub(super) fn takes(&self) -> String {
        match *self {
            Self::Flag => "true or false (or 1 or 0)".into(),
            Self::Switch | Self::Presence => "any value but 0 or false".into(),
            Self::Number(_, least, i64::MAX) => format!("a whole number from {least}"),
            Self::Number(_, least, most) => format!("a whole number from {least} to {most}"),
            Self::HeapSize => "a size such as 512M or 1.5G".into(),
            Self::Size(least) => format!("a size of at least {}K, such as 1M", least >> 10),
            Self::Duration => "a number of seconds above 0, such as 10 or 5min".into(),
            Self::List => "a list with commas between".into(),
            Self::Address => "an address such as host, host:9000 or [::1]:9000".into(),
            Self::Choice([others @ .., last]) => format!("{} or {last}", others.join(", ")),
            Self::Devices(_) => "a list of devices".into(),
            Self::Choice([]) | Self::Text => "text".into(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Value {
    Flag(bool),
    Number(i64),
    Size(u64),
    Duration(Duration),
    List(Vec<String>),
    Address(String, Option<u16>),
    Choice(&'static str),
    Text(String),
}

impl Value {
    pub fn flag(self) -> Option<bool> {
        if let Self::Flag(on) = self { Some(on) } else { None }
    }

    pub fn number(self) -> Option<i64> {
        if let Self::Number(number) = self { Some(number) } else { None }
    }

    pub fn size(self) -> Option<u64> {
        if let Self::Size(bytes) = self { Some(bytes) } else { None }
    }

    pub fn duration(self) -> Option<Duration> {
        if let Self::Duration(duration) = self { Some(duration) } else { None }
    }

    pub fn list(self) -> Option<Vec<String>> {
        if let Self::List(items) = self { Some(items) } else { None }
    }

    pub fn address(self) -> Option<(String, Option<u16>)> {
        if let Self::Address(host, port) = self { Some((host, port)) } else { None }
    }

    pub fn choice(self) -> Option<&'static str> {
        if let Self::Choice(name) = self { Some(name) } else { None }
    }
}

/// As an engine setting takes it.
impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Flag(on) => write!(f, "{on}"),
            Self::Number(number) => write!(f, "{number}"),
            Self::Size(bytes) => write!(f, "{bytes}"),
            Self::Duration(duration) => write!(f, "{}", duration.as_secs_f64()),
            Self::List(items) => f.write_str(&items.join(",")),
            Self::Address(host, Some(port)) => f.write_str(&text::join_address(host, *port)),
            Self::Address(text, None) | Self::Text(text) => f.write_str(text),
            Self::Choice(name) => f.write_str(name),
        }
    }
}
