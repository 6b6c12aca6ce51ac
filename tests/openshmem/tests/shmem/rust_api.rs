//! The safe Rust API.

use ferrywire_shmem::{AtomicOp, ErrorKind, Reduction, Result, World};

use crate::harness::script;

/// Runs `body` on each rank of a job, made of copies of this test binary that run only `test`.
fn on_ranks(test: &str, body: fn(World) -> Result<()>) {
    if std::env::var_os("FERRYWIRE_RANK").is_some() {
        return body(World::join().unwrap()).unwrap();
    }
    for transport in ["shm", "tcp"] {
        // With one thread, since a harness that waits beside the test might end a wait.
        let tests = format!(r#""$TESTS" --test-threads 1 --exact rust_api::{test}"#);
        let job = script(&format!(r#""$FERRYWIRE" run -n 3 {tests}"#));
        let run = job.env("TESTS", std::env::current_exe().unwrap()).over(transport).run().ended(0);
        assert_eq!(run.out.matches("1 passed").count(), 3, "{run:?}");
    }
}

#[test]
fn data_moves_between_ranks() {
    on_ranks("data_moves_between_ranks", |world| {
        let (me, all) = (world.rank(), world.team());
        let (next, previous) = ((me + 1) % 3, (me + 2) % 3);
        let (source, dest) = (world.allocate::<u32>(6)?, world.allocate::<u32>(6)?);
        let words = world.allocate::<u64>(2)?;

        dest.put_signal(next, 1, &[me as u32, 9], (&words, 0), AtomicOp::Add(4))?;
        assert_eq!(words.wait_until(0, |word| word != 0)?, 4);
        assert_eq!(dest.to_vec(), [0, previous as u32, 9, 0, 0, 0]);
        assert!(words.atomic(0, 1, AtomicOp::Add(1))? < 3);
        source.put(me, 0, &[0, 1, 2, 3, 4, 5].map(|at| me as u32 * 10 + at))?;
        all.barrier()?;
        let mut got = [0; 2];
        words.get(0, 0, &mut got)?;
        assert_eq!(got, [4, 3]);

        all.all_to_all(&dest, &source)?;
        assert_eq!(dest.to_vec(), [0, 1, 10, 11, 20, 21].map(|at| at + 2 * me as u32));
        all.reduce(&dest, &source, Reduction::Max)?;
        assert_eq!(dest.to_vec(), [20, 21, 22, 23, 24, 25]);
        let receives = [0, 2, 4].map(|start| start..start + me);
        all.all_to_all_v(&dest, &receives, &source, &[0..0, 0..1, 1..3])?;
        let expected = [[20, 21, 22, 23, 24, 25], [0, 21, 10, 23, 20, 25], [1, 2, 11, 12, 21, 22]];
        assert_eq!(dest.to_vec(), expected[me]);
        let (apart, piled) = ([0..1, 1..2, 2..3], [3..4, 3..4, 5..6]);
        assert!(all.all_to_all_v(&dest, &piled, &source, &apart).is_err());
        assert!(all.all_to_all_v(&dest, &[2..3, 3..4, 4..5], &dest, &apart).is_err());
        assert_eq!(all.all_gather(&dest, &vec![me as u32; me])?, 3);
        assert_eq!(dest.to_vec()[..3], [1, 2, 2]);

        if let Some(ends) = all.split(0, 2, 2)? {
            assert_eq!((ends.rank(), ends.size(), ends.world_rank(1)), (me / 2, 2, Some(2)));
            ends.broadcast(&source, 1)?;
        }
        assert_eq!(source.to_vec()[0], if me == 1 { 10 } else { 20 });
        source.free()?;
        world.leave()
    });
}

#[test]
fn wrong_requests_are_refused_and_the_job_goes_on() {
    on_ranks("wrong_requests_are_refused_and_the_job_goes_on", |world| {
        let array = world.allocate::<f32>(4)?;
        let all = world.team();
        for refused in [
            array.put(0, 3, &[1.0, 2.0]),
            array.put(3, 0, &[1.0]),
            array.get(0, usize::MAX, &mut [0.0]),
            all.reduce(&array, &array, Reduction::Xor),
            all.all_to_all(&array, &array),
            all.broadcast(&array, 3),
            all.all_gather(&array, &[1.0; 2]).map(drop),
            all.split(1, 1, 3).map(drop),
            World::join().map(drop),
        ] {
            assert_eq!(refused.unwrap_err().kind(), ErrorKind::Invalid);
        }
        assert_eq!(world.allocate::<u64>(usize::MAX).unwrap_err().kind(), ErrorKind::System);
        all.barrier()?;
        assert_eq!(array.to_vec(), [0.0; 4]);
        world.leave()
    });
}

#[test]
fn a_second_threads_collective_on_a_team_is_refused() {
    on_ranks("a_second_threads_collective_on_a_team_is_refused", |world| {
        let go = world.allocate::<u64>(1)?;
        if world.rank() == 0 {
            // The others hold back, so the first thread stays in its barrier until the second fails.
            let is_refused = || {
                let Err(error) = world.team().barrier() else { return false };
                assert_eq!(error.kind(), ErrorKind::Invalid);
                assert_eq!(world.allocate::<u8>(1).unwrap_err().kind(), ErrorKind::Invalid);
                for rank in 1..3 {
                    go.atomic(rank, 0, AtomicOp::Add(1)).unwrap();
                }
                true
            };
            std::thread::scope(|scope| {
                let other = scope.spawn(is_refused);
                assert_ne!(is_refused(), other.join().unwrap());
            });
        } else {
            go.wait_until(0, |word| word != 0)?;
            world.team().barrier()?;
        }
        // The refused allocation took nothing, so the heaps still agree.
        let array = world.allocate::<u8>(1)?;
        array.put((world.rank() + 1) % 3, 0, &[7])?;
        world.team().barrier()?;
        assert_eq!(array.to_vec(), [7]);
        world.leave()
    });
}

#[test]
fn a_rank_that_drops_out_fails_the_others_waits() {
    on_ranks("a_rank_that_drops_out_fails_the_others_waits", |world| {
        if world.rank() == 1 {
            return Ok(());
        }
        let error = world.team().barrier().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::PeerLost);
        assert!(error.to_string().contains("rank 1 was lost"), "{error}");
        Ok(())
    });
}

#[test]
fn an_array_may_be_aligned_beyond_a_huge_page() {
    on_ranks("an_array_may_be_aligned_beyond_a_huge_page", |world| {
        world.allocate::<u8>(1)?;
        assert_eq!(world.allocate_aligned::<u32>(1, 4 << 20)?.as_ptr().addr() % (4 << 20), 0);
        assert_eq!(world.allocate_aligned::<u32>(1, 24).unwrap_err().kind(), ErrorKind::Invalid);
        world.leave()
    });
}

#[test]
fn every_wait_names_the_rank_that_left_first() {
    on_ranks("every_wait_names_the_rank_that_left_first", |world| {
        let word = world.allocate::<u64>(1)?;
        if world.rank() != 1 {
            let error = word.wait_until(0, |word| word != 0).unwrap_err().to_string();
            assert!(error.starts_with("rank 1 has finalized or exited"), "{error}");
        }
        world.leave()
    });
}
