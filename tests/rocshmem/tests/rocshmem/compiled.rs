//! The device code compiles for both vendors, and its fences reach the whole system.

use std::sync::OnceLock;

use crate::harness::{Run, in_repository, script};

/// Sets `$NVCC` and `$HIPCC`. The second is clang with as much of ROCm as PyPI has: no runtime to
/// link with, and only the device library that gives thread ids, which must be told the ABI's version.
const COMPILERS: &str = r#"set -e
    export LIBRARY_PATH=$GPU/cuda/lib
    NVCC="$GPU/cuda/bin/nvcc -arch=sm_90 -Werror all-warnings"
    CLANG="clang++-22 -x hip --offload-arch=gfx942 -nogpuinc -Wall -Wextra -Werror"
    BARE_HIP="$CLANG -nogpulib"
    HIPCC="$CLANG -Qunused-arguments -include __clang_hip_runtime_wrapper.h -isystem $GPU/hip/include
           -isystem $(clang++-22 -print-resource-dir)/include/cuda_wrappers
           --hip-device-lib-path=$GPU/hip/lib --hip-device-lib=ockl.bc
           --hip-device-lib-path=. --hip-device-lib=abi.bc -no-hip-rt
           -Wl,--unresolved-symbols=ignore-in-object-files"
    echo '@__oclc_ABI_version = linkonce_odr hidden addrspace(4) constant i32 600' |
        clang-22 --target=amdgcn-amd-amdhsa -nogpulib -w -O0 -x ir -emit-llvm -c - -o abi.bc
    INCLUDE=$REPOSITORY/crates/openshmem/device/include
    TESTS=$REPOSITORY/tests/rocshmem
"#;

fn compile(commands: &str) -> Run {
    static FOLDER: OnceLock<String> = OnceLock::new();
    let compilers = FOLDER.get_or_init(|| {
        let install = script("tools/gpu-compilers").within(&in_repository(""));
        install.run().ended(0).output.lines().next().unwrap().into()
    });
    let folder = tempfile::tempdir().unwrap();
    let script = script(&format!("{COMPILERS}{commands}")).within(folder.path());
    script.env("GPU", compilers).env("REPOSITORY", in_repository("")).run().ended(0)
}

/// The instructions of the function whose name has `name` in it, from an assembly listing.
fn function<'a>(assembly: &'a str, name: &str) -> Vec<&'a str> {
    let is_ptx_head = |line: &str| line.contains(".entry ") || line.contains(".func ");
    let is_head = |line: &str| is_ptx_head(line) || line.contains(",@function");
    let mut functions: Vec<Vec<&str>> = Vec::new();
    for line in assembly.lines().map(str::trim) {
        match functions.last_mut() {
            Some(lines) if !is_head(line) => lines.push(line),
            _ => functions.push(vec![line]),
        }
    }
    // PTX declares a function before it defines it.
    let found = functions.into_iter().rfind(|lines| lines[0].contains(name));
    found.unwrap_or_else(|| panic!("no function {name}"))
}

/// A function, and instructions that it must have in this order. `*` in one stands for any text.
type Expected<'a> = (&'a str, &'a [&'a str]);

fn require(assembly: &str, expected: &[Expected]) {
    for (name, instructions) in expected {
        let lines = function(assembly, name);
        let mut rest = lines.iter();
        for instruction in *instructions {
            let (start, end) = instruction.split_once('*').unwrap_or((instruction, ""));
            let is_there = rest.any(|line| line.starts_with(start) && line.ends_with(end));
            assert!(
                is_there,
                "{name} lacks {instruction:?} of {instructions:?}:\n{}",
                lines.join("\n")
            );
        }
    }
}

/// On gfx942, `sc0 sc1` is system scope. An atomic has only `sc1` for it, as `sc0` asks for the old value.
#[test]
fn fences_on_gfx942_have_system_scope() {
    const RELEASE: &str = "buffer_wbl2 sc0 sc1";
    const ACQUIRE: &str = "buffer_inv sc0 sc1";
    let run = compile(
        r#"$BARE_HIP --offload-device-only -O2 -S -I"$INCLUDE" "$TESTS/compiled/scopes.cu" -o -"#,
    );
    require(
        &run.output,
        &[
            ("atomic_add_kernel", &[RELEASE, "flat_atomic_add_x2*sc1"]),
            ("fetch_add_kernel", &[RELEASE, "flat_atomic_add_x2*sc0 sc1", ACQUIRE]),
            ("wait_kernel", &["global_load_dwordx2*sc0 sc1", ACQUIRE]),
            ("quiet_kernel", &[RELEASE, ACQUIRE]),
            (
                "put_signal_kernel",
                &["flat_store_dwordx4", "s_barrier", RELEASE, "flat_atomic_add_x2*sc1"],
            ),
            ("4ring4post", &[RELEASE, "flat_store_dwordx2*sc0 sc1"]),
            // The doorbell's record, and then the doorbell.
            (
                "11post_atomic",
                &[RELEASE, "flat_store_dword *sc0 sc1", RELEASE, "flat_store_dwordx2*sc0 sc1"],
            ),
        ],
    );
    run.said("\nROCSHMEM_CTX_DEFAULT:");
}

#[test]
fn fences_on_sm_90_have_system_scope() {
    let run = compile(
        r#"$NVCC -ptx -I"$INCLUDE" "$TESTS/compiled/scopes.cu" -o scopes.ptx; cat scopes.ptx"#,
    );
    require(
        &run.output,
        &[
            ("atomic_add_kernel", &["atom.release.sys.add.u64"]),
            ("fetch_add_kernel", &["atom.acq_rel.sys.add.u64"]),
            ("wait_kernel", &["ld.acquire.sys.u64"]),
            ("quiet_kernel", &["fence.acq_rel.sys"]),
            ("put_signal_kernel", &["st.v4.u32", "bar.sync", "atom.release.sys.add.u64"]),
            ("4ring4post", &["st.release.sys.u64", "ld.acquire.sys.u64"]),
            ("11post_atomic", &["st.release.sys.u32", "fence.acq_rel.sys", "st.relaxed.sys.u64"]),
        ],
    );
    run.said(" ROCSHMEM_CTX_DEFAULT[");
}

/// The vendors' compilers check the names below.
#[test]
fn every_name_is_a_function_of_the_right_type_with_no_standard_library() {
    compile(
        r#"c++ -x c++ -std=c++17 -ffreestanding -nostdinc++ -Wall -Wextra -Werror -fsyntax-only \
               -I"$INCLUDE" "$TESTS/compiled/names.cu""#,
    );
}

/// The example by its documented command; then programs of two translation units, with relocatable
/// device code as DeepEP has it, and without. The test kernels share one unit, as most of the time
/// goes to parsing the headers, and are built by `quick_compiler`.
fn programs_build(compiler: &str, relocatable: &str, quick_compiler: &str) {
    compile(&format!(
        r#"export FERRYWIRE_CC="{compiler}"
           "$FERRYWIRE" cc -O2 "$REPOSITORY/examples/moe_kernels.cu" -o moe
           "$FERRYWIRE" cc -O2 {relocatable} "$REPOSITORY/bench/gpu/put_bandwidth.cu" "$TESTS/compiled/scopes.cu"
           printf '#include "%s"\n' "$TESTS"/kernels/*.cu > kernels.cu
           FERRYWIRE_CC="{quick_compiler}" "$FERRYWIRE" cc -O1 kernels.cu "$TESTS/compiled/names.cu""#
    ));
}

#[test]
fn the_example_and_the_test_kernels_build_for_amd() {
    programs_build("$HIPCC", "-fgpu-rdc", "$HIPCC");
}

#[test]
fn the_example_and_the_test_kernels_build_for_nvidia() {
    // It stops at PTX, as the assembler would take longer than all the rest.
    let quick = "$GPU/cuda/bin/nvcc -arch=compute_90 -Werror all-warnings -I$TESTS/cuda";
    programs_build("$NVCC -I$TESTS/cuda", "-rdc=true", quick);
}
