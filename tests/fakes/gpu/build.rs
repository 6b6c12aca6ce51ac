//! Builds the stand-in libraries, under the file names of the real ones.

use std::path::{Path, PathBuf};
use std::{env, fs};

fn main() {
    println!("cargo::rerun-if-changed=driver");
    let out = PathBuf::from(env::var_os("OUT_DIR").unwrap());
    build(&out, "cuda", "libcuda.so.1", &["model.c", "dma.c", "cuda.c"]);
    build(&out, "hip", "libamdhip64.so", &["model.c", "dma.c", "hip.c"]);
    build(&out, "nic", "libtest-gpu-nic.so", &["nic.c"]);
}

fn build(out: &Path, folder: &str, name: &str, sources: &[&str]) {
    fs::create_dir_all(out.join(folder)).unwrap();
    let mut compiler = cc::Build::new().get_compiler().to_command();
    compiler
        .args(["-shared", "-D_GNU_SOURCE", "-Wall", "-Wl,-Bsymbolic"])
        .arg(format!("-Wl,-soname,{name}"))
        .args(sources.iter().map(|source| Path::new("driver").join(source)))
        .args(["-pthread", "-ldl", "-o"])
        .arg(out.join(folder).join(name));
    assert!(compiler.status().unwrap().success(), "{compiler:?} failed");
}
