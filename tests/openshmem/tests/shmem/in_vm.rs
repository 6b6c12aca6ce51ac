//! The C suite over Soft-RoCE.

use crate::harness::{FAMILIES, Script, script, suite};

/// Under emulation every rail is slow to make, and a rank may go unscheduled for long.
fn emulated(job: Script) -> Script {
    job.env("FERRYWIRE_DEVICES", "rxe0").env("FERRYWIRE_TIMEOUT", "120").env("SHMEM_DEBUG", "1")
}

#[test]
#[ignore = "needs the RDMA virtual machine"]
fn every_family_works_over_rc() {
    let job = suite(2, &format!("{FAMILIES} alltoall=200000 alltoallv=200000 fence_orders_puts=8"));
    let job = emulated(job).over("rc").env("FERRYWIRE_ALLTOALLV", "get");
    job.run().passed(2).said("rank 0 reaches rank 1 over rc");
}

#[test]
#[ignore = "needs the RDMA virtual machine"]
fn one_counter_is_atomic_across_shm_tcp_and_rc_at_once() {
    let rank = r#"set -- shm,rc,tcp shm,tcp tcp rc,tcp; shift $FERRYWIRE_RANK
                  FERRYWIRE_TRANSPORTS=$1 exec "$SUITE" counter=100"#;
    let job = script(&format!(r#""$FERRYWIRE" run -n 4 sh -c '{rank}'"#));
    (emulated(job).env("SHMEM_SYMMETRIC_SIZE", "1M").run().passed(4))
        .said("rank 1 reaches rank 0 over shm")
        .said("rank 2 reaches rank 0 over tcp")
        .said("rank 3 reaches rank 0 over rc");
}
