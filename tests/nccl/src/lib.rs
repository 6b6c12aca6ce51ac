//! Where the plugin and its C test host are. Internal to ferrywire: for tests only.

use std::path::PathBuf;

/// The C host. `host/main.c` gives its arguments.
pub const HOST: &str = concat!(env!("OUT_DIR"), "/nccl-host");

/// The plugin under one of its file names, in the profile of the running test or example.
pub fn library(name: &str) -> PathBuf {
    let program = std::env::current_exe().expect("a test has a path");
    let path = program.ancestors().nth(2).expect("tests lie within the profile").join(name);
    assert!(path.exists(), "{path:?} is missing: run `cargo build -p ferrywire-nccl` first");
    path
}
