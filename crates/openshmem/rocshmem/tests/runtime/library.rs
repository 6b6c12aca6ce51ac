//! The C library, through the host's header.

use std::path::Path;
use std::process::Command;

use ferrywire_test_gpu::Driver;

use crate::harness::assert_says;

#[test]
fn a_program_starts_by_id_outlives_a_loss_and_starts_again() {
    let built = std::env::current_exe().unwrap().ancestors().nth(2).unwrap().to_owned();
    let library = built.join("libferrywire_openshmem.so");
    assert!(library.exists(), "{library:?} is missing: run `cargo build --workspace` first");
    let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join("rocshmem-library");
    let compiled = Command::new("c++")
        .args(["-std=c++17", "-Wall", "-Werror", "-I../device/include", "tests/runtime/library.cc"])
        .args([&library, Path::new("-o"), &program])
        .arg(format!("-Wl,-rpath,{}", built.display()))
        .output()
        .unwrap();
    assert!(compiled.status.success(), "{}", String::from_utf8_lossy(&compiled.stderr));

    // A heap on the GPU, and then a pinned one, which kernels find at another address than the CPU.
    for (driver, transport) in [(Driver::Cuda, "shm"), (Driver::Hip, "tcp")] {
        let output = (driver.install(&mut Command::new(&program)))
            .env("FERRYWIRE_TRANSPORTS", transport)
            .env("ROCSHMEM_BOOTSTRAP_SOCKET_IFNAME", "=lo")
            .env("ROCSHMEM_HEAP_SIZE", "5M")
            .output()
            .unwrap();
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success() && output.stdout == b"passed\n", "{transport}: {errors}");
        assert_says(&errors, "only ROCSHMEM_INIT_WITH_UNIQUEID is supported");
        assert_says(&errors, "there is no rank 2 in a job of 2");
        assert_says(&errors, "(ROCSHMEM_HEAP_SIZE)");
    }
}
