//! The fibres catch faults that are planted in a copy of the headers.

use crate::harness::{in_repository, make_suite_in, script};

fn race_is_caught_with(header: &str, right: &str, wrong: &str) {
    let folder = tempfile::tempdir().unwrap();
    let include = folder.path().join("include");
    let original = in_repository("crates/openshmem/device/include");
    script(r#"cp -r "$FROM" "$TO""#).env("FROM", original).env("TO", &include).run().ended(0);
    let header = include.join("rocshmem/device").join(header);
    let text = std::fs::read_to_string(&header).unwrap();
    assert_eq!(text.matches(right).count(), 1, "{header:?} has changed");
    std::fs::write(&header, text.replace(right, wrong)).unwrap();

    make_suite_in(folder.path(), &["CASES=main rma", &format!("INCLUDE={}", include.display())]);
    let job = script(r#""$FERRYWIRE" run -n 2 ./suite signals_to_self"#).within(folder.path());
    job.run().failed().said("ThreadSanitizer: data race").said("signalled_blocks");
}

#[test]
fn a_missing_release_is_caught() {
    race_is_caught_with("routes.hpp", "mapped_atomic<Release>", "mapped_atomic<Relaxed>");
}

#[test]
fn a_missing_barrier_is_caught() {
    race_is_caught_with("operations.hpp", "group.barrier();  // The signal follows", "//");
}
