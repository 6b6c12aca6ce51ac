//! Jobs that meet by a unique id, with no launcher.

use std::time::Duration;

use ferrywire::{ErrorKind, Result, Settings};
use ferrywire_job::{Job, JobOptions, UniqueId};

use crate::harness::isolated;

fn on_loopback() -> UniqueId {
    UniqueId::new(&Settings::new().listen("127.0.0.1:0")).unwrap()
}

fn join(id: UniqueId, rank: usize, size: usize) -> Result<Job> {
    Job::join(JobOptions::new().unique_id(id, rank, size))
}

fn take_part(job: Job) {
    let ranks: Vec<_> = (0..job.size() as u8).map(|rank| vec![rank]).collect();
    assert_eq!(job.all_gather(&[job.rank() as u8], None).unwrap(), ranks);
    job.leave(None).unwrap();
}

#[test]
fn ranks_meet_by_an_id_in_any_order() {
    let id = UniqueId::from_bytes(&on_loopback().to_bytes()).unwrap();
    std::thread::scope(|scope| {
        for rank in (0..6).rev() {
            scope.spawn(move || take_part(join(id, rank, 6).unwrap()));
        }
    });
    take_part(join(id, 0, 1).unwrap());
}

#[test]
fn a_process_without_the_secret_is_refused_and_the_job_still_starts() {
    let id = on_loopback();
    // The address of one id, with the secret of another.
    let mut mixed = id.to_bytes();
    mixed[..48].copy_from_slice(&on_loopback().to_bytes()[..48]);
    std::thread::scope(|scope| {
        scope.spawn(|| take_part(join(id, 0, 2).unwrap()));
        let refused = join(UniqueId::from_bytes(&mixed).unwrap(), 1, 2).map(drop).unwrap_err();
        take_part(join(id, 1, 2).unwrap());
        assert_eq!(refused.kind(), ErrorKind::AccessDenied, "{refused}");
    });
}

#[test]
fn a_wrong_place_and_a_missing_rank_are_named() {
    let id = on_loopback();
    for (rank, size, words) in [
        (2, 2, "there is no rank 2 in a job of 2"),
        (0, 0, "there is no rank 0 in a job of 0"),
        (0, usize::MAX, "in a job of -1"),
        (0, 2, "for rank 1 to join"),
        (1, 2, "for rank 0"),
    ] {
        let options = JobOptions::new().join_timeout(Duration::from_millis(200));
        let error = Job::join(options.unique_id(id, rank, size)).map(drop).unwrap_err();
        assert!(error.to_string().contains(words), "{error}");
    }
}

/// The id passes through a file. The hosts have no home, so they share no key.
#[test]
fn hosts_need_nothing_but_the_id() {
    if let Ok(role) = std::env::var("ROLE") {
        if role == "maker" {
            return std::fs::write("id", UniqueId::new(&Settings::new()).unwrap().to_bytes())
                .unwrap();
        }
        let id = UniqueId::from_bytes(&std::fs::read("id").unwrap().try_into().unwrap()).unwrap();
        let job = join(id, role.parse().unwrap(), 3).unwrap();
        assert_eq!(job.peer((job.rank() + 1) % 3).unwrap().transport(), "tcp");
        return take_part(job);
    }
    let text = r#"hosts 3; export HOME=/nonexistent
        play() {
            ROLE=$1 ip netns exec host$2 "$TESTS" --exact unique_id::hosts_need_nothing_but_the_id
        }
        play maker 1
        play 0 0 && exit 9
        play 1 0 & first=$!; play 2 2 & play 0 1; wait $first; wait $!"#;
    let folder = tempfile::tempdir().unwrap();
    let Some(job) = isolated(&[], text) else { return };
    let job = job.env("TESTS", std::env::current_exe().unwrap()).within(folder.path());
    let run = job.run().ended(0);
    assert_eq!(run.out.matches("1 passed").count(), 4, "{run:?}");
    assert!(run.out.contains("the id must be made on rank 0's host"), "{run:?}");
}
