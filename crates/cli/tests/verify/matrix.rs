//! Whole runs, and wrong calls.

use std::process::Command;

use ferrywire_verify::report::Status;

use crate::{FERRYWIRE, assert_has, only_failure, report_of, verify};

#[track_caller]
fn assert_host_memory_passes(command: Command, ranks: usize, at_least: usize) {
    let report = report_of(command);
    assert_eq!(report.ranks, ranks);
    assert!(report.is_fine() && report.count(Status::Passed) >= at_least);
    for case in report.cases.iter().filter(|case| case.status == Status::Skipped) {
        assert!(case.name.starts_with("gpu") && !case.message.is_empty(), "{case:?}");
    }
}

#[test]
fn every_case_passes_on_two_and_four_ranks_over_shm_and_tcp() {
    for (ranks, transport) in [(2, "shm"), (2, "tcp"), (4, "shm"), (4, "tcp")] {
        let command = verify(&format!("--ranks {ranks} --transport {transport} --timeout 60"));
        assert_host_memory_passes(command, ranks, 300);
    }
}

#[test]
#[ignore = "needs the RDMA virtual machine"]
fn every_operation_passes_over_rc_and_uc_in_vm() {
    for transport in ["rc", "uc"] {
        let command = verify(&format!("--transport {transport} --filter /100003/3 --timeout 60"));
        assert_host_memory_passes(command, 2, 24);
    }
}

#[test]
fn by_default_each_transport_that_works_is_run_and_named() {
    let empty = tempfile::tempdir().unwrap();
    let mut command = verify("--filter registered/put/4K/");
    command.env("FERRYWIRE_SYSFS", empty.path());
    let report = report_of(command);
    assert_eq!(report.transports(), ["shm", "tcp"]);
    assert_eq!(report.count(Status::Passed), 4);
}

#[test]
fn a_run_that_checked_nothing_fails() {
    let mut command = verify("--filter gpu-dmabuf/put/4K/");
    command.env("CUDA_VISIBLE_DEVICES", "-1").env("HIP_VISIBLE_DEVICES", "-1");
    assert_has(&only_failure(&report_of(command)).message, &["nothing was checked"]);
}

#[test]
fn one_rank_checks_itself() {
    assert_host_memory_passes(verify("--ranks 1 --filter /257/"), 1, 48);
}

#[test]
fn under_a_launcher_each_process_is_a_rank_and_one_reports() {
    let launched = |arguments: &[&str]| {
        let mut command = Command::new(FERRYWIRE);
        command
            .args(["run", "-n", "3", "--", FERRYWIRE, "verify", "--filter", "/mixed/4K"])
            .args(arguments);
        command
    };
    assert_host_memory_passes(launched(&[]), 3, 4);
    assert_eq!(only_failure(&report_of(launched(&["--inject", "corrupt@2"]))).rank, Some(2));
    assert_eq!(launched(&["--ranks", "2"]).output().unwrap().status.code(), Some(2));
}

#[test]
fn a_transport_that_cannot_start_is_one_failure_with_its_cause() {
    let empty = tempfile::tempdir().unwrap();
    let mut command = verify("--transport rc");
    command.env("FERRYWIRE_SYSFS", empty.path());
    let report = report_of(command);
    assert_has(&only_failure(&report).message, &["[rank 0]", "[rank 1]", "rc"]);
    assert_eq!(report.count(Status::Passed), 0);
}

#[test]
fn a_wrong_call_exits_with_2_and_says_why() {
    for (arguments, cause) in [
        ("--ranks 0", "--ranks"),
        ("--transport rdma", "shm, tcp"),
        ("--filter nothing", "--list"),
        ("--timeout 0", "seconds"),
        ("--timeout nan", "seconds"),
        ("--inject smoke", "never-landed"),
        ("--inject die@2", "below 2"),
        ("--inject stale --filter /0/", "257 bytes"),
        ("--junit /dev/null/report.xml", "/dev/null/report.xml"),
    ] {
        let output = verify(arguments).output().unwrap();
        assert_eq!((output.status.code(), &*output.stdout), (Some(2), &[][..]), "{arguments}");
        assert_has(&String::from_utf8_lossy(&output.stderr), &[cause]);
    }
}
