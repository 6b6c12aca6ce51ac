//! Reads the crate's source, and checks that its modules keep to the order in `lib.rs`.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

/// A file's code, without its comments and its tests.
struct Source {
    /// From `src`.
    path: PathBuf,
    code: String,
}

impl Source {
    fn new(path: impl Into<PathBuf>, text: &str) -> Self {
        let product = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
        let lines = product.lines().filter(|line| !line.trim_start().starts_with("//"));
        Self { path: path.into(), code: lines.collect::<Vec<_>>().join("\n") }
    }

    /// Its module's path in the crate, such as `["session", "dialler"]`.
    fn module(&self) -> Vec<&str> {
        let parts = self.path.iter().map(|part| part.to_str().unwrap().trim_end_matches(".rs"));
        parts.filter(|&part| part != "mod").collect()
    }

    /// What it takes from the crate's root. A list in braces or a `*` gives an empty name.
    fn imports(&self) -> BTreeSet<&str> {
        let up_to_root = "super::".repeat(self.module().len());
        let paths = self.code.split("crate::").skip(1).chain(self.code.split(&up_to_root).skip(1));
        paths.map(|path| words(path).next().unwrap()).collect()
    }
}

fn words(code: &str) -> impl Iterator<Item = &str> {
    code.split(|letter: char| !letter.is_alphanumeric() && letter != '_')
}

fn src() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("src")
}

/// Every file but `lib.rs` and those in folders of tests.
fn sources() -> Vec<Source> {
    let mut sources = Vec::new();
    let mut folders = vec![src()];
    while let Some(folder) = folders.pop() {
        for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
            if path.is_dir() && !path.ends_with("tests") {
                folders.push(path);
            } else if path.extension().is_some_and(|it| it == "rs") && !path.ends_with("lib.rs") {
                let text = fs::read_to_string(&path).unwrap();
                sources.push(Source::new(path.strip_prefix(src()).unwrap(), &text));
            }
        }
    }
    sources
}

/// Each top module's layer, which rises down the file. Blank lines part the layers.
fn layers() -> BTreeMap<String, usize> {
    let text = fs::read_to_string(src().join("lib.rs")).unwrap();
    let mut layers = BTreeMap::new();
    for (layer, group) in text.split("\n\n").enumerate() {
        let names = group.lines().filter_map(|line| line.strip_prefix("mod ")?.strip_suffix(';'));
        layers.extend(names.map(|name| (name.to_owned(), layer)));
    }
    layers
}

/// Every other top module that `module` uses, directly or through others.
fn reached_from<'a>(module: &'a str, sources: &'a [Source]) -> BTreeSet<&'a str> {
    let mut reached = BTreeSet::new();
    let mut pending = vec![module];
    while let Some(user) = pending.pop() {
        let files = sources.iter().filter(|source| source.module()[0] == user);
        let imports = files.flat_map(Source::imports);
        pending.extend(imports.filter(|&used| used != user && reached.insert(used)));
    }
    reached
}

#[test]
fn no_module_imports_from_a_layer_above_it() {
    let layers = layers();
    let mut faults = Vec::new();
    for source in sources() {
        let path = source.path.display();
        let own = layers[source.module()[0]];
        for used in source.imports() {
            match layers.get(used) {
                Some(&layer) if layer >= own => {}
                Some(_) => faults.push(format!("{path} uses `{used}`, which is above it")),
                None => faults.push(format!("{path} uses `crate::{used}`; name its module")),
            }
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
}

#[test]
fn no_modules_import_each_other_in_a_circle() {
    let sources = sources();
    for module in layers().keys() {
        assert!(!reached_from(module, &sources).contains(&**module), "`{module}` is in a circle");
    }
}

#[test]
fn only_the_runtime_joins_rail_and_session() {
    let sources = sources();
    assert!(!reached_from("rail", &sources).contains("session"));
    assert!(!reached_from("session", &sources).contains("rail"));
    assert!(reached_from("runtime", &sources).is_superset(&["rail", "session"].into()));
}

#[test]
fn the_session_names_no_link_lock_or_clock() {
    let forbidden = [
        "Link",
        "Mutex",
        "MutexGuard",
        "RwLock",
        "lock",
        "Instant",
        "SystemTime",
        "Clock",
        "clock",
    ];
    let mut sources = sources();
    sources.retain(|source| source.module()[0] == "session");
    assert!(!sources.is_empty());
    for source in sources {
        let found = words(&source.code).find(|word| forbidden.contains(word));
        assert_eq!(found, None, "in {}", source.path.display());
    }
}

#[test]
fn imports_are_found_by_either_path_but_not_in_comments_or_tests() {
    let text = "/// [`crate::Engine`]\nuse crate::wire::frame;\nuse super::sibling;\n\
                use super::super::api::Peer;\nuse crate::{a, b};\n\
                #[cfg(test)]\nmod tests {\nuse crate::seeded;\n}";
    assert_eq!(Source::new("rail/outbox.rs", text).imports(), ["", "api", "wire"].into());
}
