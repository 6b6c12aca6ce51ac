//! A heap on the stand-in drivers' GPUs, whose memory the CPU cannot touch.

use ferrywire_test_gpu::Driver;

use crate::harness::{FAMILIES, Script, built, script, suite};

const DRIVERS: [Driver; 2] = [Driver::Cuda, Driver::Hip];

fn on_gpu(driver: Driver, job: Script) -> Script {
    let libraries = [built("libferrywire_openshmem.so"), driver.library()];
    let folders = libraries.iter().flat_map(|library| library.parent());
    job.env("LD_LIBRARY_PATH", std::env::join_paths(folders).unwrap())
        .env("FERRYWIRE_SHMEM_HEAP", "gpu")
}

fn every_family(driver: Driver, ranks: usize, transport: &str) {
    let large = "many_blocks alltoall=300000 alltoallv=300000 fence_orders_puts=8";
    let job = suite(ranks, &format!("{FAMILIES} {large} restarts"));
    on_gpu(driver, job).over(transport).run().passed(ranks);
}

#[test]
fn every_family_works_between_gpus_of_one_host() {
    every_family(Driver::Cuda, 3, "shm");
    every_family(Driver::Hip, 2, "shm");
}

#[test]
fn every_family_works_over_tcp() {
    every_family(Driver::Hip, 3, "tcp");
}

#[test]
fn a_heap_that_peers_cannot_map_is_still_reached() {
    let job = on_gpu(Driver::Cuda, suite(2, "rma signals locks collectives"));
    job.env("TEST_GPU_IPC", "0").run().passed(2);
}

#[test]
fn the_heap_is_on_the_program_s_gpu_or_else_on_the_rank_s() {
    for driver in DRIVERS {
        on_gpu(driver, suite(3, "gpu_by_rank")).run().passed(3);
        for transport in ["shm", "tcp"] {
            let job = on_gpu(driver, suite(2, "gpu_buffers=2")).env("SUITE_GPU", "2");
            job.over(transport).run().passed(2);
        }
    }
}

#[test]
fn memory_of_another_gpu_is_refused() {
    let job = on_gpu(Driver::Cuda, suite(2, "buffer_on_another_gpu=1")).env("SUITE_GPU", "2");
    job.run().ended(1).said("is on CUDA GPU 1").said("but the heap is on CUDA GPU 2");
}

#[test]
fn misuse_and_a_lost_rank_end_the_job_with_their_cause() {
    let job = |cases| on_gpu(Driver::Cuda, suite(2, cases)).env("SHMEM_SYMMETRIC_SIZE", "4k").run();
    job("overruns_the_heap").ended(1).said("is not symmetric");
    job("raises=9").ended(137).said("rank 1 was lost");
    job("exits=0").ended(1).said("rank 1 has finalized or exited");
}

#[test]
fn a_wait_beside_a_rank_that_left_ends_only_when_no_kernel_can_end_it() {
    let run = on_gpu(Driver::Cuda, suite(3, "waits_for_a_kernel_beside_a_leaver")).run();
    assert!(run.ended(1).said("rank 2 has finalized or exited").out.contains("satisfied"));
}

#[test]
fn a_start_that_cannot_have_its_heap_says_why() {
    let job = || on_gpu(Driver::Cuda, suite(2, ""));
    job().env("TEST_GPU_START", "0").run().ended(1).said("FERRYWIRE_SHMEM_HEAP");
    job().env("SHMEM_SYMMETRIC_SIZE", "900t").run().ended(1).said("SHMEM_SYMMETRIC_SIZE");
    let rank = r#"[ $FERRYWIRE_RANK = 0 ] && unset FERRYWIRE_SHMEM_HEAP; exec "$SUITE""#;
    let mixed = script(&format!(r#""$FERRYWIRE" run -n 2 sh -c '{rank}'"#));
    on_gpu(Driver::Cuda, mixed).run().ended(1).said("has its heap on a GPU");
}
