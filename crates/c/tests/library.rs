//! The header, the library and the pkg-config file, as C and C++ programs use them.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use ferrywire_test_gpu::Driver;
use ferrywire_test_support::has_programs;

const CRATE: &str = env!("CARGO_MANIFEST_DIR");

fn built(name: &str) -> PathBuf {
    let path = std::env::current_exe().unwrap().ancestors().nth(2).unwrap().join(name);
    assert!(path.exists(), "{path:?} is missing: run `cargo build --workspace` first");
    path
}

/// Runs a script in a new folder, and gives its output. It must print nothing else.
fn shell(script: &str) -> String {
    let folder = tempfile::tempdir().unwrap();
    let output = Command::new("sh")
        .args(["-ec", script])
        .current_dir(folder.path())
        .env_remove("LD_LIBRARY_PATH")
        .env("CRATE", CRATE)
        .env("FERRYWIRE", built("ferrywire"))
        .env("STRICT", "-pedantic -Wall -Wextra -Werror")
        .env("DRIVER", Driver::Cuda.library())
        .output()
        .unwrap();
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && errors.is_empty(), "{}: {errors}", output.status);
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn the_header_is_current() {
    if !has_programs(&["cbindgen"]) {
        return;
    }
    let made = Command::new("cbindgen")
        .args(["--config", "cbindgen.toml", "src/lib.rs"])
        .current_dir(CRATE)
        .output()
        .unwrap();
    assert!(made.status.success(), "{}", String::from_utf8_lossy(&made.stderr));
    let header = Path::new(CRATE).join("include/ferrywire.h");
    if std::env::var_os("UPDATE_DOCS").is_some() {
        fs::write(&header, &made.stdout).unwrap();
    }
    // Releases of cbindgen may break lines differently.
    let words = |mut text: Vec<u8>| {
        text.retain(|byte| !byte.is_ascii_whitespace());
        text
    };
    let is_current = words(made.stdout) == words(fs::read(header).unwrap());
    assert!(is_current, "run `UPDATE_DOCS=1 cargo test -p ferrywire-c header`");
}

#[test]
fn the_example_builds_as_c_and_cpp_from_a_prefix_that_has_been_moved() {
    if !has_programs(&["c++", "pkg-config"]) {
        return;
    }
    let output = shell(
        r#""$FERRYWIRE" cc --install first; cp "$("$FERRYWIRE" paths c_library)" first/lib
           mv first moved
           flags=$(PKG_CONFIG_PATH=$PWD/moved/lib/pkgconfig pkg-config --cflags --libs ferrywire)
           cc -std=c99 $STRICT "$CRATE/../../examples/transfer.c" $flags; ./a.out
           c++ -std=c++11 $STRICT -x c++ "$CRATE/../../examples/transfer.c" $flags; ./a.out"#,
    );
    assert_eq!(output, "request 7: 8192 bytes, 42 42\n".repeat(2));
}

#[test]
fn the_cases_pass_on_shm_and_tcp() {
    if !has_programs(&["pkg-config"]) {
        return;
    }
    shell(
        r#"export PKG_CONFIG_PATH="$("$FERRYWIRE" paths pkg_config)"
           cc $STRICT "$CRATE/tests/cases.c" "$DRIVER" $(pkg-config --cflags --libs ferrywire)
           export LD_LIBRARY_PATH="${DRIVER%/*}"
           ./a.out shm; ./a.out tcp"#,
    );
}

/// Any other symbol could take the place of one of NCCL's, rocSHMEM's or OpenSSL's in the program.
#[test]
fn the_library_exports_only_its_own_names() {
    let names = shell(r#"nm -D --defined-only -j "$("$FERRYWIRE" paths c_library)""#);
    assert!(names.contains("ferrywire_write"));
    assert!(names.lines().all(|name| name.starts_with("ferrywire_")), "{names}");
}
