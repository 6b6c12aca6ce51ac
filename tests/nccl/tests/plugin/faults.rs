//! Lost peers end in errors that name them.

use crate::{Job, PROTOCOLS};

#[test]
fn test_fails_and_names_a_killed_peer() {
    for transport in ["shm", "tcp"] {
        for protocol in PROTOCOLS {
            Job::over(transport).protocol(protocol).run("v12", "a_killed_peer_fails_test");
        }
    }
}

#[test]
fn test_fails_once_a_frozen_peer_has_been_silent_too_long() {
    let job = Job::over("tcp").protocol("rdma").env("FERRYWIRE_TIMEOUT", "3");
    job.run("v12", "a_frozen_peer_fails_test");
}

#[test]
fn closing_never_waits_for_a_peer() {
    for (transport, protocol) in [("shm", "rdma"), ("tcp", "sendrecv")] {
        let job = Job::over(transport).protocol(protocol).env("FERRYWIRE_TIMEOUT", "3600");
        job.run("v12", "closing_never_waits_for_a_frozen_peer");
    }
}

#[test]
fn flagcx_logs_a_failure_once_and_only_when_asked() {
    let run = |job: Job| job.run("flagcx", "a_killed_peer_fails_test").log;
    assert_eq!(run(Job::over("shm")), "");
    // The case fails four requests, and tests one of them twice.
    let log = run(Job::over("shm").env("FERRYWIRE_LOG", "warn"));
    assert_eq!(log.matches("NET/ferrywire: test: ").count(), 4, "{log}");
}
