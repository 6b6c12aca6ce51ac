//! Each injected fault reaches the report, the XML and the exit status.

use ferrywire_verify::report::{Report, Status};

use crate::{assert_has, only_failure, report_of, verify};

const OWN_FAILURE: [&str; 3] =
    ["] crates/verify/src/matrix/fault.rs:", "injected fault", "\nbefore a <barrier> & on purpose"];

/// Two cases on three ranks; the first gets the fault.
fn injecting(fault: &str, timeout: u32) -> Report {
    let filter = "registered/put/4K/";
    report_of(verify(&format!("--ranks 3 --filter {filter} --inject {fault} --timeout {timeout}")))
}

#[test]
fn each_kind_of_damage_on_rank_1_is_described() {
    for (fault, looks, first) in [
        ("never-landed", "2048 of 4096 bytes are wrong: never landed", "offset 2048 "),
        ("late", "100 of 4096 bytes are wrong: landed late", "offset 0 "),
        ("shifted", "wrong: shifted by +8 bytes", "offset 8 "),
        ("stale", "wrong: stale from the previous round", "offset 0 "),
        ("corrupt", "16 of 4096 bytes are wrong: corrupt", "offset 2048 "),
        ("overrun", "3 guard bytes around 4096 bytes are wrong: overrun", "offset 4096 "),
    ] {
        let report = injecting(fault, 60);
        let failure = only_failure(&report);
        assert_eq!((failure.rank, report.cases[1].status), (Some(1), Status::Passed));
        let origin = ["[rank 1] crates/verify/src/matrix/exchange.rs:", "on rank 1", "1 context"];
        assert_has(&failure.message, &origin);
        assert_has(&failure.message, &[looks, first, "seed 0x", "memory: registered host memory"]);
        for label in ["expected ", "found    "] {
            let bytes = failure.message.lines().find_map(|line| line.strip_prefix(label)).unwrap();
            assert_eq!(bytes.split(' ').count(), 16);
        }
    }
}

#[test]
fn a_failure_before_a_barrier_is_reported_and_the_run_goes_on() {
    for rank in [0, 2] {
        let report = injecting(&format!("fail@{rank}"), 600);
        let failure = only_failure(&report);
        assert_eq!((failure.rank, report.cases[1].status), (Some(rank), Status::Passed));
        assert_eq!(failure.message.matches("[rank ").count(), 1);
        assert_has(&failure.message, &OWN_FAILURE);
    }
}

#[track_caller]
fn assert_ends_the_job(fault: &str, rank: usize, timeout: u32, verdict: &str) {
    let report = injecting(&format!("{fault}@{rank}"), timeout);
    let failure = only_failure(&report);
    assert_eq!((failure.rank, report.cases[1].status), (Some(rank), Status::Skipped));
    assert_has(&failure.message, &[&format!("[rank {rank}] {verdict}")]);
    assert_has(&failure.message, &OWN_FAILURE);
}

#[test]
fn a_hung_rank_is_named_with_its_own_failure() {
    assert_ends_the_job("hang", 1, 2, "hung after the barrier at ");
}

#[test]
fn a_hung_rank_0_still_reports() {
    assert_ends_the_job("hang", 0, 2, "hung after the barrier at ");
}

#[test]
fn a_frozen_rank_is_named_with_its_own_failure() {
    assert_ends_the_job("freeze", 2, 2, "hung");
}

#[test]
fn a_killed_rank_is_named_with_its_own_failure() {
    assert_ends_the_job("die", 1, 600, "was lost");
}

#[test]
fn when_rank_0_is_killed_rank_1_reports() {
    assert_ends_the_job("die", 0, 600, "was lost");
}

#[test]
fn the_console_says_what_the_json_does() {
    let arguments = "--transport shm --filter /get/4K/ --inject stale";
    let report = report_of(verify(arguments));
    let output = verify(arguments).output().unwrap();
    let console = String::from_utf8(output.stdout).unwrap();
    assert_eq!(output.status.code(), Some(1));
    let failure = only_failure(&report);
    assert_has(&console, &failure.message.lines().collect::<Vec<_>>());
    assert_has(&console, &["1 FAILED\n", "\nFAILED registered/get/4K/1-context over shm\n"]);
    let [passed, skipped] = [Status::Passed, Status::Skipped].map(|status| report.count(status));
    assert!(console.ends_with(&format!(
        "\n{passed} passed, 1 failed, {skipped} skipped on 2 ranks, over shm\n"
    )));
}
