//! The C suite over directly posted mlx5 queues, on the software NIC.

use crate::harness::{Script, built, suite};

fn on_the_nic(ranks: usize, cases: &str) -> Script {
    let [(_, driver), (sysfs, tree)] = ferrywire_test_mlx5::environment();
    let libraries = format!("{}:{driver}", built("").display());
    suite(ranks, cases).over("mlx5").env("LD_LIBRARY_PATH", libraries).env(sysfs, tree)
}

#[test]
fn the_get_based_alltoallv_works_over_mlx5() {
    let job = on_the_nic(3, "alltoallv=2000000 alltoallv_calls=200 alltoall=2000000 signals");
    let job = job.env("FERRYWIRE_DEVICES", "mlx5_0").env("FERRYWIRE_ALLTOALLV", "get");
    job.env("SHMEM_DEBUG", "1").run().passed(3).said("rank 0 reaches rank 1 over mlx5");
}

#[test]
fn each_rank_takes_its_part_of_rocshmem_s_device_list() {
    let job = |list| on_the_nic(2, "setup").env("ROCSHMEM_HCA_LIST", list).run();
    job("mlx5_0;mlx5_0").passed(2);
    job("mlx5_0;mlx5_77").ended(1).said("mlx5_77").said("rank 1 exited");
}
