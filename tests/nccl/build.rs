//! Builds the C host ahead of the tests, as the RDMA virtual machine has no compiler.

use std::path::PathBuf;
use std::{env, fs};

fn main() {
    println!("cargo::rerun-if-changed=host");
    let files = fs::read_dir("host").unwrap().map(|entry| entry.unwrap().path());
    let mut compiler = cc::Build::new().opt_level(1).get_compiler().to_command();
    compiler
        .args(["-std=gnu11", "-D_GNU_SOURCE", "-g", "-Wall"])
        .args(files.filter(|file| file.extension().is_some_and(|it| it == "c")))
        .args(["-pthread", "-ldl", "-o"])
        .arg(PathBuf::from(env::var_os("OUT_DIR").unwrap()).join("nccl-host"));
    assert!(compiler.status().unwrap().success(), "{compiler:?} failed");
}
