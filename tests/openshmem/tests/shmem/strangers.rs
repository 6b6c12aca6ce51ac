//! Who can join a job that has no `FERRYWIRE_TOKEN`.

use crate::harness::{Run, isolated, with_other_users};

const TORCH: &str = "export WORLD_SIZE=2 MASTER_ADDR=192.0.2.1 MASTER_PORT=29500";

/// Runs `text` beside two hosts, in a folder with the homes `0` and `1`.
fn with_two_homes(programs: &[&str], text: &str) -> Option<Run> {
    let folder = tempfile::tempdir().unwrap();
    Some(isolated(programs, &format!("hosts 2; mkdir 0 1; {text}"))?.within(folder.path()).run())
}

#[test]
fn a_process_without_the_key_is_refused_with_the_remedy_and_the_job_still_starts() {
    let text = format!(
        r#"{TORCH}
        HOME=$PWD/0 RANK=0 ip netns exec host0 "$SUITE" setup &
        for home in $PWD/1 /nonexistent; do
            HOME=$home RANK=1 ip netns exec host1 "$SUITE" 2>said && exit 9
            grep 'FERRYWIRE_TOKEN.*FERRYWIRE_INSECURE' said
        done
        HOME=$PWD/0 RANK=1 ip netns exec host1 "$SUITE" setup; wait $!"#
    );
    let Some(run) = with_two_homes(&[], &text) else { return };
    run.passed(2);
}

#[test]
fn a_token_or_insecure_serves_without_a_home() {
    for remedy in ["FERRYWIRE_TOKEN=secret", "FERRYWIRE_INSECURE=1"] {
        let text = format!(
            r#"{TORCH} HOME=/nonexistent {remedy}
            RANK=0 ip netns exec host0 "$SUITE" setup &
            RANK=1 ip netns exec host1 "$SUITE" setup; wait $!"#
        );
        let Some(run) = with_two_homes(&[], &text) else { return };
        run.passed(2);
    }
}

#[test]
fn a_job_on_one_host_needs_no_home_wherever_it_meets() {
    for root in ["", "FERRYWIRE_JOB_ROOT=127.0.0.1:7000"] {
        let text = format!(
            r#"{TORCH} HOME=/nonexistent {root}
            RANK=0 ip netns exec host0 "$SUITE" setup &
            RANK=1 ip netns exec host0 "$SUITE" setup; wait $!"#
        );
        let Some(run) = with_two_homes(&[], &text) else { return };
        run.passed(2);
    }
}

#[test]
fn under_a_launcher_hosts_with_different_keys_are_refused_at_once() {
    let job = |home| {
        let rank = format!(r#"HOME=$PWD/{home} exec ip netns exec host$PMI_RANK "$SUITE" setup"#);
        with_two_homes(&["mpirun.mpich"], &format!("mpirun.mpich -n 2 sh -c '{rank}'"))
    };
    let Some(shared) = job("0") else { return };
    shared.passed(2);
    let apart = job("$PMI_RANK").unwrap().said("ranks 0 and 1 have different keys");
    assert_ne!(apart.said("FERRYWIRE_TOKEN").said("FERRYWIRE_INSECURE").status, Some(0));
}

#[test]
fn another_user_of_the_host_is_taken_neither_for_a_rank_nor_for_rank_0() {
    // The other user may not be able to reach the build, so it gets a copy.
    let text = r#"
        cp "$SUITE" "$LD_LIBRARY_PATH/libferrywire_openshmem.so" .; chmod -R a+rX .
        export WORLD_SIZE=2 FERRYWIRE_JOB_ROOT=127.0.0.1:7000 HOME=/nonexistent LD_LIBRARY_PATH=$PWD
        other="setpriv --reuid 65534 --regid 65534 --clear-groups"

        RANK=0 $other ./suite setup &
        RANK=1 ./suite && exit 9
        RANK=1 $other ./suite setup; wait $!

        RANK=0 ./suite setup &
        RANK=1 $other ./suite && exit 9
        RANK=1 ./suite setup; wait $!"#;
    let folder = tempfile::tempdir().unwrap();
    let Some(job) = with_other_users(text) else { return };
    let run = job.within(folder.path()).run().passed(2);
    assert_eq!(run.err.matches("shmem_init: meeting at 127.0.0.1:7000").count(), 2, "{run:?}");
}
