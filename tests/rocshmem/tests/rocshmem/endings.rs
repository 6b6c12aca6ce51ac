//! No kernel waits for ever, and the host says why it stopped.

use ferrywire_test_support::skip;

use crate::harness::{script, suite, with_programs};

#[test]
fn a_lost_peer_ends_every_wait_and_is_named() {
    if !script("unshare --map-root-user --net ip link set lo up").run().succeeded() {
        return skip("network namespaces and iproute2");
    }
    // With no launcher, which would end the job. The namespace keeps the port free.
    let ranks = r#"unshare --map-root-user --net sh -c 'ip link set lo up
        export WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=29500
        RANK=1 "$SUITE" lose_peer & RANK=0 "$SUITE" lose_peer; wait'"#;
    let lose = || with_programs(ranks);
    for job in [lose(), lose().by_proxy_over("tcp")] {
        job.run().said("told of 1: ").said("the kernel of rank 0 ended\n");
    }
}

#[test]
fn the_timeout_ends_every_wait() {
    (suite(2, "wait_too_long").env("FERRYWIRE_KERNEL_TIMEOUT", "1").run())
        .said("(FERRYWIRE_KERNEL_TIMEOUT) for the word at 0x")
        .said("the kernel of rank 0 ended\n");
}

#[test]
fn with_no_handler_a_timeout_ends_the_job_and_names_who_is_late() {
    let job = suite(2, "miss_barrier").env("FERRYWIRE_KERNEL_TIMEOUT", "1");
    job.run().failed().said("(FERRYWIRE_KERNEL_TIMEOUT) for rank 1");
}

#[test]
fn alltoallv_reports_counts_that_disagree() {
    let run = suite(2, "counts_disagree").run();
    run.failed().said("rank 1 sends 2 bytes, but this rank expects 3");
}

#[test]
fn a_wrong_call_ends_the_job_with_its_cause() {
    let causes = [
        "named PE 2, which is not in its team",
        "(4 bytes), which is not in the symmetric heap",
        "(18446744073709551615 bytes), which is not in the symmetric heap",
        "which is not aligned to 8 bytes",
        "used an invalid context or team",
        "gave 17 as a comparison",
        "gave 17 as a comparison, signal operation, root",
    ];
    for (number, cause) in causes.iter().enumerate() {
        suite(2, &format!("call_wrongly={number}")).run().failed().said(cause);
    }
}

#[test]
fn exiting_with_status_0_finalizes() {
    suite(2, "exit_early").by_proxy_over("tcp").run().passed(2);
}

#[test]
fn a_hosts_wait_that_only_a_rank_that_left_could_end_names_it() {
    let run = suite(2, "wait_for_a_leaver").by_proxy_over("tcp").run();
    run.failed().said("rank 1 has finalized or exited");
}
