//! Each family of routines, over each transport that needs no hardware.

use crate::harness::{FAMILIES, isolated, script, suite};

#[test]
fn every_family_works_over_shared_memory() {
    for ranks in [2, 5] {
        suite(ranks, &format!("{FAMILIES} many_blocks shared_ranks={ranks}")).run().passed(ranks);
    }
}

#[test]
fn every_family_works_over_tcp() {
    suite(3, &format!("{FAMILIES} many_blocks shared_ranks=1")).over("tcp").run().passed(3);
}

#[test]
fn a_program_without_a_launcher_is_one_rank() {
    script(&format!(r#""$SUITE" {FAMILIES} alltoall=100 alltoallv=100"#)).run().passed(1);
}

#[test]
fn the_library_counts_its_starts_and_starts_again_after_the_last_finalize() {
    for (ranks, transport) in [(1, "shm"), (3, "shm"), (3, "tcp")] {
        suite(ranks, "restarts memory locks").over(transport).run().passed(ranks);
    }
}

#[test]
fn collectives_work_on_more_ranks_than_cores() {
    suite(13, "collectives deprecated locks").run().passed(13);
}

#[test]
fn teams_run_out_and_come_back() {
    suite(2, "teams_run_out_and_come_back").run().passed(2).said("at most 254 teams");
}

#[test]
fn exchanges_are_exact_up_to_64_mib() {
    for (ranks, transport) in [(2, "shm"), (3, "tcp"), (4, "shm"), (16, "shm")] {
        let job = suite(ranks, &format!("alltoall={0} alltoallv={0}", 64 << 20));
        job.over(transport).env("SHMEM_SYMMETRIC_SIZE", "129M").run().passed(ranks);
    }
}

#[test]
fn both_alltoallv_algorithms_work_at_every_size() {
    for algorithm in ["get", "put"] {
        for transport in ["shm", "tcp"] {
            let job = suite(4, "alltoallv=2000000").over(transport);
            job.env("FERRYWIRE_ALLTOALLV", algorithm).run().passed(4);
        }
    }
}

#[test]
fn alltoallv_survives_more_than_65536_calls() {
    for algorithm in ["get", "put"] {
        suite(2, "alltoallv_calls=66000").env("FERRYWIRE_ALLTOALLV", algorithm).run().passed(2);
    }
}

#[test]
fn barriers_complete_puts_and_fences_order_them_across_rails() {
    const CASES: &str = "barrier_completes_puts=300 fence_orders_puts=60";
    suite(2, "barrier_completes_puts=10000 fence_orders_puts=200").run().passed(2);
    // Two hosts with a second link, and each link must carry data.
    let text = format!(
        r#"hosts 2
        ip link add eth1 netns host0 type veth peer name eth1 netns host1
        for n in 0 1; do
            ip -n host$n address add 198.51.100.$((n + 1))/24 dev eth1; ip -n host$n link set eth1 up
        done
        for n in 0 1; do for link in eth0 eth1; do
            until ip -n host$n link show $link | grep -q "state UP"; do sleep 0.05; done
        done; done
        "$FERRYWIRE" run -n 2 sh -c 'exec ip netns exec host$FERRYWIRE_RANK "$SUITE" {CASES}'
        for link in eth0 eth1; do
            ip netns exec host0 awk "/$link:/ {{ exit \$2 + \$10 < 1e5 }}" /proc/net/dev
        done"#
    );
    let Some(job) = isolated(&[], &text) else { return };
    job.run().passed(2);
}

#[test]
fn one_counter_is_atomic_across_shared_memory_and_tcp() {
    let rank = r#"[ $FERRYWIRE_RANK = 2 ] && export FERRYWIRE_TRANSPORTS=tcp; exec "$SUITE" counter=2000 memory"#;
    (script(&format!(r#""$FERRYWIRE" run -n 3 sh -c '{rank}'"#)).env("SHMEM_DEBUG", "1").run())
        .passed(3)
        .said("rank 1 reaches rank 0 over shm")
        .said("rank 2 reaches rank 0 over tcp");
}

#[test]
fn the_heap_has_the_size_asked_for() {
    let job = suite(2, "heap_holds=3250586").env("SHMEM_SYMMETRIC_SIZE", "3.1m");
    job.env("SHMEM_INFO", "").run().passed(2).said("OpenSHMEM 1.6").said("now 3250586 bytes");
}

#[test]
fn any_alignment_that_the_heap_can_hold_is_the_same_on_every_rank() {
    for transport in ["shm", "tcp"] {
        let job = suite(3, &format!("alignments={}", 32 << 20)).env("SHMEM_SYMMETRIC_SIZE", "32M");
        job.over(transport).run().passed(3);
    }
}

#[test]
fn a_null_block_comes_with_its_own_cause_and_the_heap_s_size() {
    (suite(2, "refusals").run().passed(2))
        .said("shmem_malloc returns NULL: no room for 1073741824 bytes: the heap has 5242880 bytes")
        .said("shmem_calloc returns NULL: 18446744073709551615 times 2 bytes overflow")
        .said("shmem_realloc returns NULL: no room for 536870912 bytes")
        .said("shmem_align returns NULL: the alignment 24 is not a power of two");
}

#[test]
fn variables_are_read_as_typed() {
    let job = suite(2, "heap_holds=8192").env("SHMEM_SYMMETRIC_SIZE", " ").env("SHMEM_DEBUG", "0");
    let job = job.env("SMA_SYMMETRIC_SIZE", "'8 KiB'").env("FERRYWIRE_ALLTOALLV", "\"PUT\"");
    assert!(!job.env("FERRYWIRE_JOIN_TIMEOUT", "\"5min\"").run().passed(2).err.contains("DEBUG"));
}
