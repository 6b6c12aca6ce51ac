//! Every family of calls and the example, on each route that needs no NIC.

use crate::harness::{FAMILIES, example, job, make_suite_in, script, suite};

#[test]
fn every_family_works_through_mapped_heaps() {
    suite(4, &format!("{FAMILIES} signals_to_self host")).run().passed(4);
}

#[test]
fn every_family_works_through_the_proxy_over_shm() {
    suite(4, FAMILIES).by_proxy_over("shm").env("FIBRES_SEED", "2").run().passed(4);
}

#[test]
fn every_family_works_through_the_proxy_over_tcp() {
    suite(4, &format!("{FAMILIES} host"))
        .by_proxy_over("tcp")
        .env("FIBRES_SEED", "3")
        .run()
        .passed(4);
}

/// Ranks 0 and 1 map each other's heaps, and rank 2 reaches them only through the proxy.
#[test]
fn order_and_atomics_hold_when_peers_come_by_different_routes() {
    let rank = r#"set -- shm,tcp shm,tcp tcp; shift $FERRYWIRE_RANK
                  FERRYWIRE_TRANSPORTS=$1 exec "$SUITE" atomics order signals barriers reductions alltoallv"#;
    job(3, rank).run().passed(3);
}

#[test]
fn waves_may_have_64_lanes() {
    suite(2, "values flood=2600").by_proxy_over("shm").env("FIBRES_WAVE", "64").run().passed(2);
}

/// rocSHMEM once kept the call's number in 16 bits.
#[test]
fn alltoallv_works_past_65536_calls() {
    let folder = tempfile::tempdir().unwrap();
    make_suite_in(folder.path(), &["CASES=main alltoallv", "LOCK_STEP=-O2", "SANITIZER="]);
    let job = script(r#""$FERRYWIRE" run -n 2 ./suite alltoallv_calls=70000"#);
    job.within(folder.path()).run().passed(2);
}

#[test]
fn the_example_gives_right_values_through_mapped_heaps_and_the_proxy() {
    example(3).run().gave_right_values(3);
    example(3).by_proxy_over("tcp").run().gave_right_values(3);
}
