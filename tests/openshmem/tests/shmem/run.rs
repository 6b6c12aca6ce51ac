//! `ferrywire run`, with ranks that know nothing of ferrywire.

use crate::harness::{Run, script};

fn run(options: &str, rank: &str) -> Run {
    script(&format!(r#""$FERRYWIRE" run {options} sh -c '{rank}'"#)).run()
}

#[test]
fn each_spelling_starts_the_ranks() {
    for options in ["-n 2", "-np 2", "-n2 --", "--compat -np 2", "--np=2"] {
        let run = run(options, "echo $FERRYWIRE_RANK/$FERRYWIRE_SIZE -np").ended(0);
        let mut lines: Vec<_> = run.out.lines().collect();
        lines.sort();
        assert_eq!(lines, ["0/2 -np", "1/2 -np"], "{options}");
    }
    assert_eq!(run("--compat --", "echo $FERRYWIRE_COMPAT; exit 4").ended(4).out, "1\n");
}

#[test]
fn a_wrong_call_or_a_missing_program_is_explained() {
    for options in ["-n 0", "-n two", "-np -1"] {
        run(options, "true").ended(2);
    }
    script(r#""$FERRYWIRE" run -n 2 ./absent"#).run().ended(127).said("cannot start ./absent");
}

#[test]
fn lines_of_different_ranks_do_not_mix() {
    let run = run(
        "-n 3",
        r#"for n in $(seq 300); do printf $FERRYWIRE_RANK; printf "$FERRYWIRE_RANK\n"; done; printf end >&2"#,
    );
    assert_eq!(run.out.lines().filter(|line| ["00", "11", "22"].contains(line)).count(), 900);
    assert_eq!(run.ended(0).err, "endendend");
}

#[test]
fn only_rank_0_reads_standard_input() {
    let job = r#"echo word | "$FERRYWIRE" run -n 3 sh -c 'sed s/^/$FERRYWIRE_RANK/'"#;
    assert_eq!(script(job).run().ended(0).out, "0word\n");
}

#[test]
fn the_first_failure_ends_the_job_and_nothing_is_left() {
    let rank = r#"trap "" TERM; setsid sleep 600 & echo pid $!; echo pid $$; [ $FERRYWIRE_RANK = 1 ] && exit 3; wait"#;
    run("-n 3", rank).ended(3).said("rank 1 exited with status 3").left_nothing_of(2);
}

/// Sends the launcher `signal` once both ranks are ready.
fn signalled(signal: &str, rank: &str) -> Run {
    let folder = tempfile::tempdir().unwrap();
    let job = format!(
        r#""$FERRYWIRE" run -n 2 sh -c '{rank}' &
           until [ -s 0 ] && [ -s 1 ]; do sleep 0.05; done
           cat 0 1; kill -{signal} $!; wait $!"#
    );
    script(&job).within(folder.path()).run().left_nothing_of(2)
}

#[test]
fn signals_reach_the_ranks() {
    let rank = r#"trap "echo caught; exit 0" USR1; echo pid $$ >$FERRYWIRE_RANK; while :; do sleep 0.05; done"#;
    assert_eq!(signalled("USR1", rank).ended(0).out.matches("caught").count(), 2);
    signalled("TERM", rank).ended(143);
}

#[test]
fn ranks_do_not_outlive_a_killed_launcher() {
    let wrapper = "setsid sleep 600 & echo pid $! >$FERRYWIRE_RANK; wait";
    for rank in ["echo pid $$ >$FERRYWIRE_RANK; exec sleep 600", wrapper] {
        signalled("KILL", rank).ended(137);
    }
    run("-n 1", "sleep 600 & echo pid $!; kill -KILL $PPID; wait").ended(137).left_nothing_of(1);
}

#[test]
fn what_the_ranks_leave_running_may_finish() {
    let run = run("-n 2", "(sleep 0.5; echo saved) &").ended(0);
    assert_eq!(run.out, "saved\nsaved\n");
}

#[test]
fn what_outlasts_a_successful_job_is_named_and_killed_and_fails_it() {
    let job = script(r#""$FERRYWIRE" run -n 2 sh -c 'sleep 600 & echo pid $!'"#);
    let run = job.env("FERRYWIRE_EXIT_TIMEOUT", "500ms").run().ended(1).left_nothing_of(2);
    let pid = run.out.lines().next().unwrap().to_owned();
    run.said(&format!("({pid})")).said("FERRYWIRE_EXIT_TIMEOUT");
}

#[test]
fn a_rank_may_run_one_job_after_another() {
    let run = run("-n 2", r#""$SUITE" setup && "$SUITE" setup"#).passed(2);
    assert_eq!(run.out.matches("ok ").count(), 4);
}
