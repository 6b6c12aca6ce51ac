//! The names of regions that are registered by address, which tell peers where each one lies.
//!
//! A region is called `0xADDRESS/SERIAL/LENGTH`. No name recurs, even in a restarted process, so an
//! old one never reaches new memory.
//!
//! Peers list names in sorted order. For them to find the new ones without reading all the others,
//! a Mooncake engine also keeps a journal: for each region an empty one called `~SEQUENCE/NAME`.

/// Sorts after every region's name, and before every entry of the journal.
pub const JOURNAL: &str = "~";

pub fn region(address: u64, serial: u64, len: u64) -> String {
    format!("{address:#x}/{serial:x}/{len:x}")
}

pub fn journal_entry(sequence: u64, name: &str) -> String {
    format!("{JOURNAL}{sequence:016x}/{name}")
}

/// The name of the region that a listed name stands for.
pub fn listed(name: &str) -> &str {
    let entry = name.strip_prefix(JOURNAL).and_then(|entry| entry.split_once('/'));
    entry.map_or(name, |(_, name)| name)
}

/// The address in a region's name, and its length, which the first release leaves out.
pub fn parse(name: &str) -> Option<(u64, Option<u64>)> {
    let number = |digits| u64::from_str_radix(digits, 16).ok();
    let mut fields = name.strip_prefix("0x")?.split('/');
    Some((number(fields.next()?)?, fields.nth(1).and_then(number)))
}
