//! `srun --mpi=pmi2`, with a stand-in for the server of Slurm's `pmi2` plugin.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicU32, Ordering};

use crate::harness::{Run, script};

/// Slurm takes `init` only as a task's first message, and leaves what it does not know unanswered.
/// `finalize` closes the socket. True after `abort`, on which it kills the step whatever the status.
fn serve(mut task: &UnixStream) -> bool {
    for (index, request) in BufReader::new(task).lines().map_while(Result::ok).enumerate() {
        match request.split(' ').next().unwrap() {
            _ if index == 0 => {
                writeln!(task, "cmd=response_to_init rc=0 pmi_version=1 pmi_subversion=1").unwrap();
            }
            "cmd=finalize" => {
                writeln!(task, "cmd=finalize_ack rc=0").unwrap();
                break;
            }
            "cmd=abort" => return true,
            _ => {}
        }
    }
    false
}

/// What each task of a step on one node did.
fn srun(command: &str) -> [Run; 3] {
    static STEPS: AtomicU32 = AtomicU32::new(0);
    let job = std::process::id();
    let step = STEPS.fetch_add(1, Ordering::Relaxed);
    let task = |rank| {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let server = std::thread::spawn(move || serve(&ours));
        let text = format!(
            "export SLURM_JOB_ID={job} SLURM_STEP_ID={step} SLURM_STEP_NODELIST=node1 \
             SLURM_STEP_NUM_TASKS=3 SLURM_PROCID={rank} PMI_FD=0 PMI_RANK={rank} PMI_SIZE=3; {command}"
        );
        let run = script(&text).env("FERRYWIRE_JOIN_TIMEOUT", "60").input(theirs.into()).run();
        assert!(!server.join().unwrap(), "Slurm would have killed the step: {run:?}");
        run
    };
    std::thread::scope(|scope| {
        [0, 1, 2].map(|rank| scope.spawn(move || task(rank))).map(|task| task.join().unwrap())
    })
}

#[test]
fn mpi_may_start_before_or_after_openshmem() {
    for command in [r#"MPI_FIRST=1 "$SUITE" rma"#, r#""$SUITE" mpi_init rma"#] {
        for (rank, run) in srun(command).into_iter().enumerate() {
            assert!(run.ended(0).out.contains(&format!("ok {rank}")));
        }
    }
}

#[test]
fn every_task_exits_with_the_status_of_global_exit_and_none_reports_a_lost_peer() {
    for transport in ["shm", "tcp"] {
        let command = format!(r#"FERRYWIRE_TRANSPORTS={transport} "$SUITE" global_exit=7"#);
        let said = srun(&command).map(|run| run.ended(7).err);
        assert_eq!(said, ["", "", "ferrywire: rank 2: shmem_global_exit(7)\n"]);
    }
}
