//! One parser for each kind of value that people type. Each drops space and one pair of quotes.

use std::net::Ipv6Addr;
use std::time::Duration;

/// The most bytes in a DNS name, with its last dot.
const MAX_HOST: usize = 254;
/// The most bytes in the name of a Linux interface.
const MAX_ZONE: usize = 15;

/// Strips blanks and one pair of quotes, which env files and YAML leave in a value.
pub fn unquote(text: &str) -> &str {
    let text = text.trim();
    let inside = |quote| text.strip_prefix(quote)?.strip_suffix(quote);
    inside('"').or_else(|| inside('\'')).map_or(text, str::trim)
}

/// The items of a comma list, without the empty ones.
pub fn items(list: &str) -> impl Iterator<Item = &str> {
    // In `"a","b"` the first and the last quote are no pair.
    let bare = Some(unquote(list)).filter(|inside| !inside.contains(['"', '\''])).unwrap_or(list);
    bare.split(',').map(unquote).filter(|item| !item.is_empty())
}

/// `text` with whatever could move a cursor, start a line or reorder one written as an escape.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        match is_unprintable(character) {
            true => shown.extend(character.escape_default()),
            false => shown.push(character),
        }
    }
    shown
}

/// Control characters, Unicode's line separators, and the marks that set the direction of text.
pub fn is_unprintable(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

pub fn flag(text: &str) -> Option<bool> {
    match unquote(text).to_lowercase().as_str() {
        "1" | "true" | "yes" | "on" => Some(true),
        "0" | "false" | "no" | "off" => Some(false),
        _ => None,
    }
}

/// The one of `names` that `text` is, in either case.
pub fn choice<'a>(text: &str, names: &[&'a str]) -> Option<&'a str> {
    names.iter().copied().find(|name| name.eq_ignore_ascii_case(unquote(text)))
}

/// How a project reads whole numbers. `0x` starts a hexadecimal one in each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    /// The whole text is the number.
    Own,
    /// As NCCL does: a leading 0 means octal, and what follows the number is ignored.
    Strtoll,
    /// As Mooncake, MORI and UCX do: what follows the number is ignored.
    Atoi,
}

/// C would read `five` as 0 and `1O6` as 1. Nobody means that, so every dialect refuses them.
pub fn number(text: &str, dialect: Dialect) -> Option<i64> {
    let text = unquote(text).to_lowercase();
    let unsigned = text.strip_prefix(['-', '+']).unwrap_or(&text);
    let end = unsigned.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap_or(unsigned.len());
    let (word, rest) = unsigned.split_at(end);
    if dialect == Dialect::Own && !rest.is_empty() {
        return None;
    }
    let (digits, radix) = match word.strip_prefix("0x") {
        Some(hexadecimal) => (hexadecimal, 16),
        None if dialect == Dialect::Strtoll && word.starts_with('0') => (word, 8),
        None => (word, 10),
    };
    let magnitude = i64::from_str_radix(digits, radix).ok()?;
    Some(if text.starts_with('-') { -magnitude } else { magnitude })
}

fn split_unit(text: &str) -> (&str, String) {
    let text = unquote(text);
    let number = text.trim_end_matches(|c: char| c.is_alphabetic());
    (number.trim(), text[number.len()..].to_lowercase())
}

/// A count of bytes such as `8`, `4K`, `1MiB` or `1.5G`. Every unit is a power of 1024.
pub fn size(text: &str) -> Option<u64> {
    let (number, unit) = split_unit(text);
    let scale: u64 = match unit.as_str() {
        "" | "b" => 1,
        "k" | "kb" | "kib" => 1 << 10,
        "m" | "mb" | "mib" => 1 << 20,
        "g" | "gb" | "gib" => 1 << 30,
        "t" | "tb" | "tib" => 1 << 40,
        _ => return None,
    };
    if let Ok(whole) = number.parse::<u64>() {
        return whole.checked_mul(scale);
    }
    let bytes = number.parse::<f64>().ok()? * scale as f64;
    (scale > 1 && (0.0..u64::MAX as f64).contains(&bytes)).then_some(bytes as u64)
}

/// Seconds, with an optional unit.
pub fn duration(text: &str) -> Option<Duration> {
    let (number, unit) = split_unit(text);
    let scale = match unit.as_str() {
        "ms" => 1e-3,
        "" | "s" | "sec" => 1.0,
        "m" | "min" => 60.0,
        "h" => 3600.0,
        _ => return None,
    };
    Duration::try_from_secs_f64(number.parse::<f64>().ok()? * scale).ok()
}

fn is_name(text: &str, most_bytes: usize) -> bool {
    (1..=most_bytes).contains(&text.len())
        && text.chars().all(|c| c.is_alphanumeric() || "-._".contains(c))
}

/// With or without a zone, which is an interface's name or number.
fn is_ipv6(host: &str) -> bool {
    let (address, zone) = host.split_once('%').map_or((host, None), |(a, zone)| (a, Some(zone)));
    address.parse::<Ipv6Addr>().is_ok() && zone.is_none_or(|zone| is_name(zone, MAX_ZONE))
}

/// Splits `host`, `host:port`, `[v6]:port` or a bare IPv6 address into host and port.
pub fn address(text: &str) -> Option<(String, Option<u16>)> {
    let text = unquote(text);
    let (host, port) = if let Some(bracketed) = text.strip_prefix('[') {
        match bracketed.split_once(']').filter(|(host, _)| is_ipv6(host))? {
            (host, "") => (host, None),
            (host, rest) => (host, Some(rest.strip_prefix(':')?)),
        }
    } else if is_ipv6(text) {
        (text, None)
    } else {
        text.rsplit_once(':').map_or((text, None), |(host, port)| (host, Some(port)))
    };
    let port = port.map(str::parse).transpose().ok()?;
    (is_ipv6(host) || is_name(host, MAX_HOST)).then(|| (host.to_owned(), port))
}

pub fn join_address(host: &str, port: u16) -> String {
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}
