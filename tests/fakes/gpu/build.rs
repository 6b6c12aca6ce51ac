//! Builds the stand-in libraries, under the file names of the real ones.

use std::path::{Path, PathBuf};
use std::{env, fs};

/// Where the kernel's source is, which the drivers run.
const KERNEL: &str = "../../../crates/gpu/kernel";
/// What both drivers are made of.
const MODEL: [&str; 10] = [
    "copies.c",
    "dma.c",
    "host.c",
    "ipc.c",
    "kernel.c",
    "memory.c",
    "model.c",
    "module.c",
    "stream.c",
    "virtual.c",
];

fn main() {
    println!("cargo::rerun-if-changed=driver");
    println!("cargo::rerun-if-changed={KERNEL}/copy.c");
    let out = PathBuf::from(env::var_os("OUT_DIR").unwrap());
    build(&out, "cuda", "libcuda.so.1", &[&MODEL[..], &["cuda.c"]].concat());
    build(&out, "hip", "libamdhip64.so", &[&MODEL[..], &["hip.c"]].concat());
    build(&out, "nic", "libtest-gpu-nic.so", &["nic.c"]);
}

fn build(out: &Path, folder: &str, name: &str, sources: &[&str]) {
    fs::create_dir_all(out.join(folder)).unwrap();
    let mut compiler = cc::Build::new().get_compiler().to_command();
    compiler
        .args(["-shared", "-D_GNU_SOURCE", "-Wall", "-Wl,-Bsymbolic"])
        // Tests move gigabytes through the kernel, which reads memory as words of several widths.
        .args(["-O2", "-fno-strict-aliasing", "-I", KERNEL])
        .arg(format!("-Wl,-soname,{name}"))
        .args(sources.iter().map(|source| Path::new("driver").join(source)))
        .args(["-pthread", "-ldl", "-o"])
        .arg(out.join(folder).join(name));
    assert!(compiler.status().unwrap().success(), "{compiler:?} failed");
}
