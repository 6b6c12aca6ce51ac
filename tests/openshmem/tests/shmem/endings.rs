//! Jobs that cannot start, or end early.

use crate::harness::{script, suite};

#[test]
fn a_killed_rank_is_named_and_fails_the_others_barriers() {
    for transport in ["shm", "tcp"] {
        (suite(7, "raises=9").over(transport).run().ended(137).left_nothing_of(7))
            .said("rank 6 was killed by SIGKILL")
            .said("rank 0: rank 6 was lost")
            .said("rank 5: rank 6 was lost");
    }
}

#[test]
fn a_job_that_has_started_again_still_ends_as_one() {
    // The victim's shell outlives the others, so only their word tells the launcher who was first.
    let rank =
        r#""$SUITE" restarts raises=9; status=$?; [ $status = 1 ] || sleep 0.1; exit $status"#;
    let killed = script(&format!(r#""$FERRYWIRE" run -n 3 sh -c '{rank}'"#)).run();
    killed.ended(137).left_nothing_of(3).said("rank 2 was lost");
    suite(3, "restarts global_exit=7").run().ended(7).left_nothing_of(3);
}

#[test]
fn a_frozen_rank_is_named_after_the_timeout() {
    let job = suite(2, "raises=19").env("FERRYWIRE_TIMEOUT", "3");
    job.run().ended(1).left_nothing_of(2).said("rank 1 stopped answering");
}

#[test]
fn global_exit_ends_every_rank_with_its_status_and_flushes_their_output() {
    for status in [0, 7] {
        let run = suite(3, &format!("global_exit={status}")).run().ended(status).left_nothing_of(3);
        run.said(&format!("rank 2 ended the job with status {status}"));
    }
}

#[test]
fn a_rank_that_exits_early_does_not_strand_the_others() {
    suite(3, "exits=5").run().ended(5).left_nothing_of(3).said("rank 2 ended the job");
    suite(3, "exits=0").run().ended(1).left_nothing_of(3).said("rank 2 has finalized or exited");
    suite(2, "exits_with_a_lock").run().ended(1).said("shmem_set_lock: rank 1 has finalized");
}

#[test]
fn a_wait_that_only_a_rank_that_left_could_end_names_it() {
    for (ranks, kind, transport) in [(2, 0, "tcp"), (4, 1, "tcp"), (3, 2, "shm"), (3, 3, "shm")] {
        let run = suite(ranks, &format!("waits_for_a_leaver={kind}")).over(transport).run();
        run.ended(1).said(&format!("rank {} has finalized or exited", ranks - 1));
    }
}

#[test]
fn a_wait_that_another_rank_or_thread_can_still_end_goes_on() {
    assert!(suite(3, "waits_beside_a_leaver").run().ended(0).out.contains("satisfied"));
}

#[test]
fn an_exit_handler_gets_time_after_global_exit_with_zero_and_is_not_killed_unseen() {
    assert!(suite(2, "saves_at_exit=2").run().ended(0).out.contains("saved"));
    let slow = suite(2, "saves_at_exit=600").env("FERRYWIRE_EXIT_TIMEOUT", "500ms");
    slow.run().ended(1).left_nothing_of(2).said("suite (pid").said("FERRYWIRE_EXIT_TIMEOUT");
}

#[test]
fn a_put_just_past_the_heap_is_reported() {
    let job = suite(2, "overruns_the_heap").env("SHMEM_SYMMETRIC_SIZE", "4k");
    job.run().ended(1).said("rank 1: shmem_char_p: address").said("is not symmetric");
}

#[test]
fn ranks_may_all_exit_without_finalizing() {
    assert_eq!(suite(3, "all_exit_without_finalizing").run().ended(0).err, "");
}

#[test]
fn a_rank_that_never_joins_is_named() {
    let job = r#""$FERRYWIRE" run -n 3 sh -c '[ $FERRYWIRE_RANK = 1 ] || exec "$SUITE"'"#;
    script(job).run().ended(1).said("rank 1 exited without joining");
}

#[test]
fn an_address_that_is_not_symmetric_is_reported_with_the_call_and_the_ranks() {
    let run = suite(2, "misuse=0").run().ended(1);
    let address = run.err.lines().find_map(|line| line.strip_prefix("stack ")).unwrap().to_owned();
    run.said(&format!(
        "rank 1: shmem_long_p: address {address} (8 bytes) for rank 0 is not symmetric"
    ));
}

#[test]
fn other_misuse_ends_the_job_with_its_cause() {
    for (case, words) in [
        ("misuse=1", "shmem_getmem: address"),
        ("misuse=2", "shmem_long_atomic_inc: there is no rank 2 in a job of 2"),
        ("misuse=3", "is not aligned to 8 bytes"),
        ("misuse=4", "is not an allocated block"),
        ("misuse=5", "SHMEM_CTX_INVALID"),
        ("misuse=6", "99 is not one of the SHMEM_CMP_"),
        ("misuse=7", "does not hold the lock"),
        ("misuse=8", "sends 2 bytes to rank 0, which expects 1"),
        ("misuse=9", "shmem_pe_quiet: there is no rank 2 in a job of 2"),
        ("misuse=10", "elements at a stride of 1 overflow"),
        ("misuse=11", "the team is a predefined one"),
        ("before_init", "shmem_barrier_all: called before shmem_init"),
    ] {
        suite(2, case).run().ended(1).said(words);
    }
}

#[test]
fn a_bad_setting_stops_the_start_and_is_named() {
    for (name, value) in [
        ("SHMEM_SYMMETRIC_SIZE", "lots"),
        ("SHMEM_SYMMETRIC_SIZE", "900t"),
        ("FERRYWIRE_SHMEM_HEAP", "disk"),
        ("FERRYWIRE_ALLTOALLV", "both"),
        ("FERRYWIRE_JOIN_TIMEOUT", "-1"),
    ] {
        suite(2, "").env(name, value).run().ended(1).said(name);
    }
    let job =
        r#""$FERRYWIRE" run -n 2 sh -c 'SHMEM_SYMMETRIC_SIZE=1${FERRYWIRE_RANK}k exec "$SUITE"'"#;
    script(job).run().ended(1).said("SHMEM_SYMMETRIC_SIZE is 1");
}

#[test]
fn without_a_nic_the_automatic_choice_moves_on_and_a_forced_one_gives_its_reason() {
    let empty = tempfile::tempdir().unwrap();
    let job = || suite(2, "setup").env("FERRYWIRE_SYSFS", empty.path());
    job().run().passed(2);
    for transport in ["rc", "mlx5"] {
        job().over(transport).run().ended(1).said("shmem_init: ").said(transport);
    }
}
