//! Other launchers, and jobs across hosts (network namespaces).

use crate::harness::isolated;

const CASES: &str = "setup rma restarts collectives";
const OPEN_MPI: &str = "mpirun.openmpi --allow-run-as-root --oversubscribe";

/// Starts `ranks` copies of `command` with `$n` as the rank, and fails if any does.
fn by_hand(ranks: usize, command: &str) -> String {
    format!(
        "for n in $(seq 0 {}); do {command} & pids=\"$pids $!\"; done
         status=0; for pid in $pids; do wait $pid || status=$?; done; exit $status",
        ranks - 1
    )
}

fn under_mpirun(mpirun: &str, name: &str) {
    let program = [mpirun.split(' ').next().unwrap()];
    let job = |cases| isolated(&program, &format!(r#"{mpirun} -n 3 "$SUITE" {cases}"#));
    let Some(healthy) = job(CASES) else { return };
    healthy.env("SHMEM_DEBUG", "1").run().passed(3).said(&format!("({name}) listens on 127.0.0.1"));
    let aborted = job("global_exit=7").unwrap().run().ended(7).left_nothing_of(1);
    assert!(!aborted.said("rank 2: shmem_global_exit(7)").err.contains("lost peer"));
    job("global_exit=0").unwrap().run().ended(0).left_nothing_of(3);
}

#[test]
fn a_job_runs_under_open_mpi() {
    under_mpirun(OPEN_MPI, "PMIx");
}

#[test]
fn a_job_runs_under_mpich() {
    under_mpirun("mpirun.mpich", "PMI");
}

#[test]
fn a_job_runs_under_hydra_s_port_mode() {
    let text = r#"mpirun.mpich -pmi-port -iface lo -hosts 127.0.0.1 -n 2 "$SUITE" setup"#;
    let Some(job) = isolated(&["mpirun.mpich"], text) else { return };
    job.run().passed(2);
}

#[test]
fn open_mpi_s_variables_serve_when_libpmix_is_missing() {
    let text = format!(r#"{OPEN_MPI} -n 2 "$SUITE" setup"#);
    let Some(job) = isolated(&["mpirun.openmpi"], &text) else { return };
    let job = job.env("FERRYWIRE_PMIX_LIBRARY", "/nonexistent").env("SHMEM_DEBUG", "1");
    job.run().passed(2).said("(Open MPI)");
}

#[test]
fn exchanges_are_exact_across_hosts() {
    // Two ranks on each of two hosts, so that one call uses both shm and tcp.
    let rank = format!(
        r#"exec ip netns exec host$((FERRYWIRE_RANK / 2)) "$SUITE" memory shared_ranks=2 alltoall={0} alltoallv={0}"#,
        64 << 20
    );
    let text = format!(r#"hosts 2; "$FERRYWIRE" run -n 4 sh -c '{rank}'"#);
    let Some(job) = isolated(&[], &text) else { return };
    let run = job.env("SHMEM_SYMMETRIC_SIZE", "129M").env("SHMEM_DEBUG", "1").run().passed(4);
    run.said("rank 0 reaches rank 1 over shm").said("rank 1 reaches rank 2 over tcp");
}

#[test]
fn variables_alone_keep_a_job_on_one_host_on_loopback() {
    for variables in [
        "RANK=$n WORLD_SIZE=3 LOCAL_WORLD_SIZE=3 MASTER_ADDR=192.0.2.1 MASTER_PORT=29500",
        "SLURM_PROCID=$n SLURM_NTASKS=3 SLURM_STEP_NODELIST=node1 SLURM_JOB_ID=5 SLURM_STEP_ID=0",
    ] {
        let Some(job) = isolated(&[], &by_hand(3, &format!(r#"{variables} "$SUITE" setup"#)))
        else {
            return;
        };
        assert_eq!(job.run().passed(3).err, "");
    }
}

fn across_hosts(variables: &str, cases: &str) -> String {
    format!(
        "hosts 3; {}",
        by_hand(3, &format!(r#"{variables} ip netns exec host$n "$SUITE" {cases}"#))
    )
}

const TORCH: &str = "RANK=$n WORLD_SIZE=3 MASTER_ADDR=192.0.2.1 MASTER_PORT=29500";

#[test]
fn variables_alone_across_hosts_need_only_a_shared_home() {
    let slurm = "SLURM_PROCID=$n SLURM_NTASKS=3 SLURM_STEP_NODELIST=192.0.2.[1-3] SLURM_JOB_ID=5 SLURM_STEP_ID=0";
    for variables in [TORCH, slurm] {
        let Some(job) = isolated(&[], &across_hosts(variables, "setup restarts")) else { return };
        assert_eq!(job.run().passed(3).err, "");
    }
}

#[test]
fn hosts_meet_though_they_count_different_restarts_and_the_first_is_given_localhost() {
    let variables = format!(
        "{TORCH} LOCAL_WORLD_SIZE=1 TORCHELASTIC_RUN_ID=run TORCHELASTIC_RESTART_COUNT=$n \
         MASTER_ADDR=$([ $n = 0 ] && echo localhost || echo 192.0.2.1) FERRYWIRE_JOIN_TIMEOUT=1min"
    );
    let Some(job) = isolated(&[], &across_hosts(&variables, "setup")) else { return };
    job.run().passed(3);
}

#[test]
fn a_rank_with_the_wrong_token_cannot_join() {
    let variables = format!("{TORCH} FERRYWIRE_JOIN_TIMEOUT=3 FERRYWIRE_TOKEN=secret-$((n / 2))");
    let Some(job) = isolated(&[], &across_hosts(&variables, "setup")) else { return };
    job.run().ended(1).said("token").said("to join the job");
}

#[test]
fn with_no_launcher_to_end_them_the_survivors_end_themselves() {
    let Some(job) = isolated(&[], &across_hosts(TORCH, "raises=9")) else { return };
    job.run()
        .ended(137)
        .left_nothing_of(3)
        .said("rank 0: rank 2 was lost")
        .said("rank 1: rank 2 was lost");
}
