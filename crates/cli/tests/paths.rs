//! `ferrywire paths`, from a cargo build and from a prefix such as the wheel's.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::Value;

const COMMAND: &str = env!("CARGO_BIN_EXE_ferrywire");

/// The exit status, standard output and standard error.
fn paths(command: impl AsRef<Path>, arguments: &[&str]) -> (i32, String, String) {
    let output = Command::new(command.as_ref()).arg("paths").args(arguments).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.code().unwrap(), text(output.stdout), text(output.stderr))
}

#[test]
fn a_cargo_build_has_every_part() {
    let (status, json, errors) = paths(COMMAND, &["--json"]);
    assert_eq!(status, 0, "run `cargo build --workspace` first: {errors}");
    let document = serde_json::from_str::<Value>(&json).unwrap();
    let table = paths(COMMAND, &[]).1;
    let names = "nccl_plugin rccl_plugin flagcx_plugin c_library pkg_config \
                 shmem_include shmem_library oshcc oshrun";
    for name in names.split(' ') {
        let path = document[name].as_str().unwrap();
        assert!(Path::new(path).is_absolute() && Path::new(path).exists(), "{name}: {path}");
        assert!(table.lines().any(|line| line.starts_with(name) && line.ends_with(path)));
        assert_eq!(paths(COMMAND, &[name]).1, format!("{path}\n"));
    }
    assert_eq!(paths(COMMAND, &["plugin"]).0, 2);
}

#[test]
fn a_prefix_is_searched_and_a_missing_part_is_named() {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let prefix = folder.path().canonicalize().unwrap();
    let command = prefix.join("bin/ferrywire");
    let plugin = prefix.join("lib/libnccl-net-ferrywire.so");
    ["bin", "lib"].into_iter().for_each(|name| fs::create_dir(prefix.join(name)).unwrap());
    fs::hard_link(COMMAND, &command).unwrap();
    fs::write(&plugin, "").unwrap();

    let (status, json, errors) = paths(&command, &["--json"]);
    let document: Value = serde_json::from_str(&json).unwrap();
    assert_eq!((status, document["nccl_plugin"].as_str()), (1, plugin.to_str()));
    assert!(document["rccl_plugin"].is_null());
    assert!(errors.contains("rccl_plugin: librccl-net-ferrywire.so is not installed"), "{errors}");
    let (status, printed, _) = paths(&command, &["rccl_plugin"]);
    assert_eq!((status, printed.as_str()), (1, ""));
}
