//! Generates the exported functions, and compiles the few that Rust has no types for.

use std::path::PathBuf;

fn main() -> std::io::Result<()> {
    let out = PathBuf::from(std::env::var_os("OUT_DIR").unwrap_or_default());
    std::fs::write(out.join("exports.rs"), ferrywire_shmem_table::exports())?;
    cc::Build::new().file("src/long_double.c").compile("long_double");
    println!("cargo::rerun-if-changed=src/long_double.c");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libferrywire_openshmem.so");
    // Threads and exit handlers point into the library, so it must survive dlclose.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    Ok(())
}
