//! ferrywire's grammar: `[^]name[:port],...` with exact names.

use std::collections::HashSet;
use std::fmt;

use super::{items, matches_nothing, unquote};
use crate::{Error, Host, Result};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Item {
    pub name: String,
    pub port: Option<u8>,
}

impl Item {
    pub fn parse(text: &str) -> Result<Self> {
        let (name, port) = text.split_once(':').map_or((text, None), |(n, p)| (n, Some(p)));
        let is_stray = |c: char| c.is_whitespace() || c.is_control() || "^=,;\"'{}[]".contains(c);
        if name.is_empty() || name.contains(is_stray) {
            return Err(Error(format!(
                "{text:?} is no device name; a list looks like mlx5_0,mlx5_1:1 or, to exclude, \
                 ^mlx5_2,mlx5_3"
            )));
        }
        Ok(Self { name: name.to_owned(), port: port.map(|p| parse_port(p, text)).transpose()? })
    }

    fn matches(&self, device: &str, port: u8) -> bool {
        self.name == device && self.port.is_none_or(|number| number == port)
    }

    pub fn is_on(&self, host: &Host) -> bool {
        host.ports.iter().any(|port| self.matches(&port.device.name, port.number))
    }
}

impl fmt::Display for Item {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)?;
        self.port.map_or(Ok(()), |port| write!(f, ":{port}"))
    }
}

pub(super) fn parse_port(port: &str, item: &str) -> Result<u8> {
    let number = port.parse().ok().filter(|&number| number > 0);
    number.ok_or_else(|| Error(format!("the port in {item:?} must be a number from 1 to 255")))
}

/// The devices to use, or to leave out. The empty list leaves the choice open.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DeviceList {
    pub(super) excludes: bool,
    pub(super) items: Vec<Item>,
}

impl DeviceList {
    pub fn parse(text: &str) -> Result<Self> {
        let text = unquote(text);
        let excludes = text.starts_with('^');
        let names = items(text).map(|item| {
            // A repeated `^`, and NCCL's `=` for "exactly", can only mean what holds anyway.
            let item = item.strip_prefix('^').filter(|_| excludes).unwrap_or(item).trim_start();
            item.strip_prefix('=').unwrap_or(item)
        });
        let parsed: Result<Vec<_>> = names.filter(|n| !n.is_empty()).map(Item::parse).collect();
        Ok(Self::new(excludes, parsed?))
    }

    pub(super) fn new(excludes: bool, repeating: impl IntoIterator<Item = Item>) -> Self {
        let mut seen = HashSet::new();
        let items: Vec<_> = repeating.into_iter().filter(|it| seen.insert(it.clone())).collect();
        Self { excludes: excludes && !items.is_empty(), items }
    }

    pub fn is_empty(&self) -> bool {
        self.items.is_empty()
    }

    /// Whether it names the devices to use, rather than those to leave out.
    pub fn is_explicit(&self) -> bool {
        !self.excludes && !self.is_empty()
    }

    /// The names in it, in the order typed.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.items.iter().map(|item| item.name.as_str())
    }

    pub fn allows(&self, device: &str, port: u8) -> bool {
        self.is_empty() || self.items.iter().any(|i| i.matches(device, port)) != self.excludes
    }

    /// The items that match no port of `host`.
    pub fn absent(&self, host: &Host) -> Vec<String> {
        self.items.iter().filter(|item| !item.is_on(host)).map(Item::to_string).collect()
    }

    /// Fails if it asks for a port that `host` lacks, or leaves out every one that it has.
    pub fn check(&self, host: &Host) -> Result<()> {
        let absent = self.absent(host);
        if self.is_explicit() && !absent.is_empty() {
            return Err(matches_nothing(&absent.join(","), host));
        }
        let allows_some = host.ports.iter().any(|p| self.allows(&p.device.name, p.number));
        if !allows_some && !host.ports.is_empty() {
            return Err(Error(format!("\"{self}\" leaves out every device; {}", host.inventory())));
        }
        Ok(())
    }
}

impl fmt::Display for DeviceList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let items: Vec<_> = self.items.iter().map(Item::to_string).collect();
        write!(f, "{}{}", if self.excludes { "^" } else { "" }, items.join(","))
    }
}
