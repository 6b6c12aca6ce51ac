//! Sets `cfg(loom)` for this package alone, so that an included file can leave out its unit tests.

fn main() {
    println!("cargo::rustc-cfg=loom");
    println!("cargo::rerun-if-changed=build.rs");
}
