//! Mooncake's `device_name`: a plain list, Mooncake's matrix by memory location, or SGLang's map by
//! GPU. Either map may be in a `.json` file.

use std::collections::BTreeMap;
use std::io::Read;

use jsonc_parser::ParseOptions;
use serde_json::Value;

use super::own::Item;
use super::{DeviceList, Resolved, items, resolve, unquote};
use crate::{Error, Host, Result};

const MAP: &str = r#"a map by GPU looks like {"0": "mlx5_0,mlx5_1", "1": "mlx5_2"}"#;
const MATRIX: &str = r#"a NIC matrix looks like {"cpu:0": [["mlx5_0"], ["mlx5_1"]]}"#;
const MAX_FILE: u64 = 1 << 20;

/// An engine has one set of devices, so the rows of a map are merged, with a warning if they differ.
pub fn device_name(text: &str, host: &Host) -> Result<Resolved> {
    let text = unquote(text);
    if text.to_ascii_lowercase().ends_with(".json") {
        device_map_file(text, host)
    } else if text.starts_with('{') {
        device_map(&format!("{text:?}"), text, host)
    } else {
        resolve(DeviceList::parse(text)?, host)
    }
}

/// A file with either map, whatever it is called.
pub fn device_map_file(path: &str, host: &Host) -> Result<Resolved> {
    let path = unquote(path);
    device_map(&format!("the device map {path:?}"), &read(path)?, host)
}

/// `subject` is what errors call the map.
fn device_map(subject: &str, json: &str, host: &Host) -> Result<Resolved> {
    let wrong = |cause: String| Error(format!("{subject}: {cause}"));
    let rows = parse(json).map_err(|cause| {
        // Only a matrix has brackets.
        wrong(format!("{cause}; {}", if json.contains('[') { MATRIX } else { MAP }))
    })?;

    let by_gpu = rows.keys().any(|key| is_gpu(key)) || rows.values().all(Value::is_string);
    let mut lists = Vec::new();
    for (key, row) in rows {
        let names = if by_gpu { of_gpu(&key, row) } else { of_location(&key, row, host) };
        lists.push(names.map_err(wrong)?);
    }
    let all = lists.iter().flatten().map(|name| Item::parse(name.trim()));
    let all = DeviceList::new(false, all.collect::<Result<Vec<_>>>()?);
    if all.is_empty() {
        return Err(wrong("it names no device".into()));
    }
    let mut resolved = resolve(all, host)?;
    if lists.iter().any(|list| *list != lists[0]) {
        resolved.warnings.push(format!(
            "the rows of the map are merged: this engine uses {}, and takes those nearest to each \
             buffer",
            resolved.devices
        ));
    }
    Ok(resolved)
}

fn read(path: &str) -> Result<String> {
    let unreadable = |cause| Error(format!("cannot read the device map {path:?}: {cause}"));
    let mut json = String::new();
    let file = std::fs::File::open(path).map_err(unreadable)?;
    if file.take(MAX_FILE).read_to_string(&mut json).map_err(unreadable)? as u64 == MAX_FILE {
        return Err(Error(format!("the device map {path:?} must be shorter than 1 MiB")));
    }
    // Some editors start a file with a byte-order mark.
    Ok(json.trim_start_matches('\u{feff}').to_owned())
}

/// Takes JSON5, and the bare numbers that are keys in a Python dictionary.
fn parse(json: &str) -> std::result::Result<BTreeMap<String, Value>, String> {
    let options = ParseOptions { allow_missing_commas: false, ..ParseOptions::default() };
    jsonc_parser::parse_to_serde_value(json, &options).map_err(|cause| cause.to_string())
}

fn is_gpu(key: &str) -> bool {
    key.trim().parse::<u32>().is_ok()
}

fn of_gpu(key: &str, row: Value) -> std::result::Result<Vec<String>, String> {
    match row {
        _ if !is_gpu(key) => Err(format!("the key {key:?} is no GPU's number; {MAP}")),
        Value::String(list) => Ok(items(&list).map(str::to_owned).collect()),
        _ => Err(format!("GPU {key} has {row} where a string should be; {MAP}")),
    }
}

/// The preferred NICs and, if none of them works, the others.
fn of_location(key: &str, row: Value, host: &Host) -> std::result::Result<Vec<String>, String> {
    let (mut preferred, others): (Vec<String>, Vec<String>) = serde_json::from_value(row)
        .map_err(|_| format!("{key:?} must have two lists of names; {MATRIX}"))?;
    let works = |name: &String| {
        let mut ports = host.ports.iter().filter(|port| port.device.name == name.trim());
        ports.any(|port| !port.ranked_gids(None).is_empty())
    };
    if !preferred.iter().any(works) {
        preferred.extend(others);
    }
    Ok(preferred)
}
