//! Building programs as users do.

use crate::harness::{built, script};

const HELLO: &str = r#"#include <mpp/shmem.h>
#include <pshmem.h>
#include <shmemx.h>
#include <stdio.h>
int main(void) { shmem_init(); printf("ok %d\n", shmem_my_pe()); shmem_finalize(); return 0; }
"#;

#[test]
fn the_experts_example_builds_and_checks_itself() {
    let folder = tempfile::tempdir().unwrap();
    let job = script(
        r#"unset LD_LIBRARY_PATH; "$FERRYWIRE" cc -Wall -Werror "$EXAMPLE" -o moe && "$FERRYWIRE" run -n 3 ./moe"#,
    );
    let job = job.env("EXAMPLE", concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/moe.c"));
    let run = job.within(folder.path()).run().ended(0);
    assert_eq!(run.out.matches("; 0 wrong values").count(), 3, "{run:?}");
}

#[test]
fn an_installed_prefix_builds_c_and_cpp_wherever_it_is_moved() {
    if !ferrywire_test_support::has_programs(&["c++", "pkg-config"]) {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("hello.c"), HELLO).unwrap();
    let job = script(
        r#"set -e; unset LD_LIBRARY_PATH
           "$FERRYWIRE" cc --install first; cp "$FERRYWIRE" first/bin; cp "$LIBRARY" first/lib
           mv first moved
           cc hello.c $(PKG_CONFIG_PATH=$PWD/moved/lib/pkgconfig pkg-config --cflags --libs ferrywire-shmem)
           ./a.out
           mv moved "a b,c"; bin="$PWD/a b,c/bin"
           "$bin/oshcc" -std=c99 -pedantic -Wall -Werror -c hello.c; "$bin/ferrywire" cc hello.o -o c
           "$bin/oshc++" -pedantic -Wall -Werror -x c++ hello.c -o cpp
           "$bin/oshrun" -np 2 ./c; "$bin/oshrun" -np 3 ./cpp"#,
    );
    let run = job.env("LIBRARY", built("libferrywire_openshmem.so")).within(folder.path()).run();
    assert_eq!(run.passed(3).out.lines().count(), 6);
}

#[test]
fn a_generic_call_with_an_unsupported_type_does_not_compile() {
    let compile = |kind: &str| {
        let source = format!(
            "#include <shmem.h>\nvoid f({kind} *p) {{ shmem_atomic_inc(SHMEM_CTX_DEFAULT, p, 0); }}"
        );
        script(r#"echo "$SOURCE" | "$FERRYWIRE" cc -fsyntax-only -x c -"#)
            .env("SOURCE", source)
            .run()
    };
    compile("long").ended(0);
    compile("char").ended(1);
}
