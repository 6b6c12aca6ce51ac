//! Which libraries the drop-ins replace: `FERRYWIRE_COMPAT` and `ferrywire run --compat`.

use super::Environment;
use crate::{Error, Result, text};

const DROP_INS: [&str; 3] = ["mooncake", "mori", "nixl"];

/// Reads a word for true, which means all of them, a word for false, or a list of their names.
/// An error names `source`.
pub fn drop_ins(source: &str, typed: &str) -> Result<Vec<&'static str>> {
    let all_or_none = text::choice(typed, &["all", "none"]).map(|word| word == "all");
    if let Some(all) = text::flag(typed).or(all_or_none) {
        return Ok(if all { DROP_INS.to_vec() } else { Vec::new() });
    }
    let names = text::items(text::unquote(typed)).flat_map(str::split_whitespace);
    let chosen = names.map(|name| match text::choice(name, &["mori-io", "moriio"]) {
        Some(_) => Some("mori"),
        None => text::choice(name, &DROP_INS),
    });
    chosen.collect::<Option<_>>().ok_or_else(|| {
        Error(format!("{source} is {typed:?}; it takes 1, 0, or a list of mooncake, mori and nixl"))
    })
}

impl Environment {
    /// The libraries that `FERRYWIRE_COMPAT` names.
    pub fn drop_ins(&self) -> Result<Vec<&'static str>> {
        let typed = self.typed("FERRYWIRE_COMPAT");
        typed.map_or(Ok(Vec::new()), |typed| drop_ins(&typed.source, &typed.text))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_reads_what_people_type() {
        let read = |typed| drop_ins("X", typed).map_err(|error| error.to_string());
        for all in ["1", "true", " \"1\" ", "ON", "Yes", "all"] {
            assert_eq!(read(all).unwrap(), DROP_INS, "{all}");
        }
        for none in ["", "0", "off", "'false'", "None"] {
            assert!(read(none).unwrap().is_empty(), "{none}");
        }
        for two in ["nixl,mori", "NIXL, MORI-IO,", "\"nixl mori\""] {
            assert_eq!(read(two).unwrap(), ["nixl", "mori"], "{two}");
        }
        assert!(read("nixl,moon").unwrap_err().starts_with("X is \"nixl,moon\"; it takes"));
    }
}
