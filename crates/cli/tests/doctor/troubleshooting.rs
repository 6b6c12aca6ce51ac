//! Keeps docs/troubleshooting.md to errors that the code really gives.

use std::fs;
use std::path::Path;

/// The Rust source under `folder`, with continued string literals joined.
fn source(folder: &Path) -> String {
    let entries = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let read = |path: std::path::PathBuf| match path.extension() {
        Some(extension) if extension == "rs" => {
            fs::read_to_string(path).unwrap().split("\\\n").map(str::trim_start).collect()
        }
        _ if path.is_dir() && !path.ends_with("tests") => source(&path),
        _ => String::new(),
    };
    entries.map(read).collect()
}

#[test]
fn every_error_on_the_page_is_in_the_source() {
    let crates = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let source = source(&crates);
    let page = crates.join("../docs/troubleshooting.md");
    let page = fs::read_to_string(page).unwrap();
    let errors = page.lines().filter_map(|row| row.strip_prefix("| `")?.split('`').next());
    let parts: Vec<_> = errors.flat_map(|error| error.split('…')).collect();
    assert!(parts.len() > 40);
    let missing: Vec<_> = parts.into_iter().filter(|part| !source.contains(part)).collect();
    assert!(missing.is_empty(), "the page quotes what no longer exists: {missing:?}");
}
