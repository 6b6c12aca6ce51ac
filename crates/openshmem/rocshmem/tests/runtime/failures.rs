//! A failure ends kernels' waits, and names its cause on the host.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use ferrywire::ErrorKind;
use ferrywire_rocshmem::layout::{AtomicOp, Cause};
use ferrywire_rocshmem::stand_in::{Kernel, Stopped};
use ferrywire_test_support::process::eventually;

use crate::harness::{Job, SHM, TCP, assert_says};

fn lose_rank_1(wait: impl FnOnce(&Kernel<'_>, u64) -> Result<(), Stopped>) {
    Job::new(2, TCP).start(|start| {
        let joined = start.join(|rank| {
            let kernel = rank.kernel(0);
            if rank.me == 1 {
                eventually("rank 0's kernel runs", || rank.load(rank.block) != 0);
                start.pass();
                // SAFETY: it only ends this process.
                unsafe { libc::_exit(0) };
            }
            kernel.atomic(1, rank.block, 8, AtomicOp::Add, 1).unwrap();
            assert_eq!(wait(&kernel, rank.block), Err(Stopped));
            let failure = rank.failure();
            assert_eq!(failure.rank, Some(1));
            assert_says(&failure.error, "rank 1");
            assert!(rank.runtime.drain().is_err());
        });
        joined.unwrap();
    });
}

#[test]
fn a_lost_peer_ends_a_wait_for_its_answer() {
    lose_rank_1(|kernel, word| {
        loop {
            kernel.fetch_atomic(1, word, 8, AtomicOp::Load, [0, 0])?;
        }
    });
}

#[test]
fn a_lost_peer_ends_a_wait_for_a_word() {
    lose_rank_1(|kernel, _| kernel.wait(|| false));
}

#[test]
fn a_kernel_has_a_clock_and_its_report_reaches_the_handler() {
    Job::new(1, &[("FERRYWIRE_HEAP", "pinned"), ("FERRYWIRE_KERNEL_TIMEOUT", "7")]).start(
        |start| {
            let joined = start.join(|rank| {
                let kernel = rank.kernel(0);
                let status = kernel.status();
                let then = status.now_ms.load(Acquire);
                eventually("the clock ticks", || status.now_ms.load(Acquire) > then);
                status.report.pe.store(3, Relaxed);
                status.report.cause.store(Cause::Timeout as u32, Release);
                assert_eq!(kernel.wait(|| false), Err(Stopped));
                let failure = rank.failure();
                assert_eq!((failure.rank, failure.error.kind()), (Some(3), ErrorKind::Timeout));
                assert_says(&failure.error, "7s (FERRYWIRE_KERNEL_TIMEOUT) for rank 3");
            });
            joined.unwrap();
        },
    );
}

/// Each rank posts another kind.
#[test]
fn a_command_that_cannot_be_is_refused() {
    Job::new(7, SHM).start(|start| {
        let joined = start.join(|rank| {
            let (kernel, end) = (rank.kernel(0), rank.pe().heap().size() as u64);
            let posted = match rank.me {
                0 => kernel.put(7, 0, 0, 8),
                1 => kernel.put(0, end - 4, 0, 8),
                2 => kernel.get(0, 0, end - 4, 8),
                3 => kernel.put(0, 8, 8, u64::MAX),
                4 => kernel.put_value(0, 0, 0, 9),
                5 => kernel.atomic(0, 4, 8, AtomicOp::Add, 1),
                _ => kernel.atomic(0, 0, 0, AtomicOp::Add, 1),
            };
            assert_eq!(posted.and_then(|()| kernel.quiet()), Err(Stopped));
            assert_says(&rank.failure().error, "posted a command that cannot be");
            rank.pe().sync(rank.pe().world()).unwrap();
        });
        joined.unwrap().leave().unwrap();
    });
}
