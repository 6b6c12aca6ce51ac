//! Meeting on a socket file, as peers in different network namespaces do.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use ferrywire_test_support::skip;
use ferrywire_transport::Result;
use ferrywire_transport::shm::SocketDir;
use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, utimensat};
use tempfile::tempdir;

use super::*;

fn open(directory: &Path, own_user_only: bool) -> Result<Arc<dyn Transport>> {
    let socket_dir = SocketDir::Named(directory.into());
    ferrywire_transport::open("shm", &Options { socket_dir, own_user_only, ..Options::default() })
}

fn route() -> PortPair {
    shm().1
}

fn files(directory: &Path) -> Vec<PathBuf> {
    let mut all: Vec<_> = directory.read_dir().unwrap().map(|it| it.unwrap().path()).collect();
    all.sort();
    all
}

/// Runs `body` where no abstract socket of this process is in reach. `None`: skipped.
fn elsewhere<T: Send>(body: impl FnOnce() -> T + Send) -> Option<T> {
    // SAFETY: only the new thread's network namespace changes.
    let in_namespace = || (unsafe { libc::unshare(libc::CLONE_NEWNET) } == 0).then(body);
    let outcome = std::thread::scope(|scope| scope.spawn(in_namespace).join().unwrap());
    if outcome.is_none() {
        skip("root, for a network namespace");
    }
    outcome
}

#[test]
fn peers_meet_in_a_directory_of_any_length_and_leave_it_empty() {
    let top = tempdir().unwrap();
    let directory = top.path().join("long ".repeat(50));
    fs::create_dir(&directory).unwrap();
    for (own_user_only, mode) in [(true, 0o600), (false, 0o666)] {
        let transport = open(&directory, own_user_only).unwrap();
        let (half, offer) = transport.offer(&route()).unwrap();
        assert_eq!(offer.len(), 32, "released engines take no other offer");
        assert_eq!(files(&directory)[0].metadata().unwrap().permissions().mode() & 0o777, mode);
        let Some(answered) = elsewhere(|| transport.answer(&route(), &offer)) else { return };
        let (mut peer, answer) = answered.unwrap();
        let mut link = half.complete(&answer).unwrap();
        send(&mut *peer, b"hello").unwrap();
        drop(peer);
        assert_eq!(read_to_end(&mut *link), b"hello");
        drop(transport.offer(&route()).unwrap());
        assert!(files(&directory).is_empty());
    }
}

#[test]
fn the_file_comes_first_and_counts_only_if_the_answer_names_it() {
    let directory = tempdir().unwrap();
    let transport = open(directory.path(), false).unwrap();
    let (half, offer) = transport.offer(&route()).unwrap();
    let (_peer, answer) = transport.answer(&route(), &offer).unwrap();
    assert_eq!(answer, b"file");
    // The secret waits at the file, but this answer says that it went to an abstract socket.
    assert_eq!(half.complete(&[]).err().map(|it| it.kind()), Some(ErrorKind::Absent));
}

/// As released engines are.
#[test]
fn an_end_with_no_directory_meets_on_the_abstract_socket() {
    let directory = tempdir().unwrap();
    let with = open(directory.path(), false).unwrap();
    let options = Options { socket_dir: SocketDir::Off, ..Options::default() };
    let without = ferrywire_transport::open("shm", &options).unwrap();
    for (offerer, answerer) in [(&with, &without), (&without, &with)] {
        let (half, offer) = offerer.offer(&route()).unwrap();
        let (_peer, answer) = answerer.answer(&route(), &offer).unwrap();
        assert!(answer.is_empty());
        half.complete(&answer).unwrap();
    }
}

#[test]
fn nothing_that_takes_the_files_place_is_connected_to() {
    let directory = tempdir().unwrap();
    let transport = open(directory.path(), false).unwrap();
    let (_half, offer) = transport.offer(&route()).unwrap();
    let file = files(directory.path()).remove(0);
    let moved = directory.path().join("moved");
    fs::rename(&file, &moved).unwrap();
    let _other = transport.offer(&route()).unwrap();
    let other = files(directory.path()).remove(0);
    let failure = || elsewhere(|| transport.answer(&route(), &offer).err().map(|it| it.kind()));

    symlink(&moved, &file).unwrap();
    let Some(by_link) = failure() else { return };
    assert_eq!(by_link, Some(ErrorKind::Absent));
    fs::rename(&other, &file).unwrap();
    assert_eq!(failure().unwrap(), Some(ErrorKind::Absent));
    fs::rename(&moved, &file).unwrap();
    assert_eq!(failure().unwrap(), None);
}

#[test]
fn opening_removes_only_old_sockets_of_ours_that_nobody_listens_on() {
    let directory = tempdir().unwrap();
    let named = |number: u8| directory.path().join(format!("ferrywire-{number:032x}.sock"));
    let _live = open(directory.path(), false).unwrap().offer(&route()).unwrap();
    let (stale, young, foreign) = (named(0), named(1), directory.path().join("other.sock"));
    for path in [&stale, &young, &foreign] {
        // Unlike a closed listener, this cannot live on in a child that another test forks.
        let kind = rustix::fs::FileType::Socket;
        rustix::fs::mknodat(CWD, path, kind, rustix::fs::Mode::RWXU, 0).unwrap();
    }
    fs::write(named(2), "").unwrap();
    symlink(&foreign, named(3)).unwrap();
    let long_ago = Timespec { tv_sec: 1, tv_nsec: 0 };
    let times = Timestamps { last_access: long_ago, last_modification: long_ago };
    let mut expected = files(directory.path());
    for path in expected.iter().filter(|path| **path != young) {
        utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW).unwrap();
    }
    open(directory.path(), false).unwrap();
    expected.retain(|path| *path != stale);
    assert_eq!(files(directory.path()), expected);
}

#[test]
fn a_named_directory_must_work_at_first_and_may_go_later() {
    let directory = tempdir().unwrap();
    let file = directory.path().join("file");
    fs::write(&file, "").unwrap();
    for (path, cause) in [(file, "Not a directory"), (directory.path().join("no"), "No such file")]
    {
        let error = open(&path, false).err().unwrap();
        assert_eq!(error.kind(), ErrorKind::Setting);
        let text = error.to_string();
        assert!(text.contains("socket_dir") && text.contains(cause), "{text}");
    }
    let transport = open(directory.path(), false).unwrap();
    drop(directory);
    let (half, offer) = transport.offer(&route()).unwrap();
    let _peer = transport.answer(&route(), &offer).unwrap();
    half.complete(&[]).unwrap();
}
