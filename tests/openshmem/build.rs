//! Builds the C tests ahead of time, as the virtual machine is too slow to compile them.

use std::path::PathBuf;
use std::process::Command;
use std::{fs, io};

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=c");
    let out = PathBuf::from(std::env::var_os("OUT_DIR").unwrap_or_default());
    fs::create_dir_all(out.join("mpp"))?;
    for (name, text) in ferrywire_shmem_table::headers() {
        fs::write(out.join(name), text)?;
    }
    let compiler = || Command::new(cc::Build::new().get_compiler().path());

    // Cargo cannot build the real library first, so the program links against its names alone.
    let define = |name: &String| format!(".globl {name}\n.type {name}, %function\n{name}: nop\n");
    let names: String = ferrywire_shmem_table::symbols().iter().map(define).collect();
    fs::write(out.join("names.s"), names)?;
    run(compiler()
        .args(["-shared", "-Wa,--noexecstack", "-Wl,-soname,libferrywire_openshmem.so"])
        .args(["names.s", "-o", "names.so"])
        .current_dir(&out))?;

    let files = fs::read_dir("c")?.flatten().map(|entry| entry.path());
    run(compiler()
        .args(["-std=c11", "-D_GNU_SOURCE", "-Og", "-Wall", "-Wextra", "-pthread", "-I"])
        .arg(&out)
        .args(files.filter(|path| path.extension().is_some_and(|kind| kind == "c")))
        .arg(out.join("names.so"))
        .arg("-ldl")
        .arg("-o")
        .arg(out.join("suite")))
}

fn run(command: &mut Command) -> io::Result<()> {
    let succeeded = command.status()?.success();
    succeeded.then_some(()).ok_or_else(|| io::Error::other(format!("{command:?} failed")))
}
