//! Whole engines, where a library makes a difference that the conformance suite does not look for.

use ferrywire_conformance::{Memory, Side, finish, remote, whole};
use ferrywire_test_support::process::{Child, PATIENCE};
use ferrywire_test_support::role;
use ferrywire_verify::Pattern;

use crate::setup::Library;

const LEN: u64 = 300_000;

fn side() -> Side {
    Side::open(&[], Memory::Registered).unwrap()
}

fn write_between_new_engines() -> (Side, Side) {
    let (a, b) = (side(), side());
    let peer = a.engine.connect(b.engine.address()).unwrap();
    let target = b.blank(LEN);
    finish(peer.write(&a.painted(Pattern::new(1), LEN), &remote(&peer, &target), &whole(LEN)));
    (a, b)
}

const REFUSED: i32 = 7;

role!(FORKER, |parent| {
    let (a, _b) = write_between_new_engines();
    // SAFETY: the child uses only engines of its own, and leaves by `_exit`.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(PATIENCE.as_secs() as u32);
            let panic = std::panic::catch_unwind(|| drop(write_between_new_engines())).err();
            let words = panic.map(|panic| *panic.downcast::<String>().unwrap_or_default());
            libc::_exit(
                words.map_or(
                    0,
                    |words| if words.contains("in a forked child") { REFUSED } else { 1 },
                ),
            );
        }
        let mut status = 0;
        libc::waitpid(child, &mut status, 0);
        parent.say(if libc::WIFEXITED(status) { libc::WEXITSTATUS(status) } else { -1 });
    }
    finish(a.engine.peers()[0].notify(b"still here"));
});

mod a_forked_child_may_use_libfabric_and_is_told_that_it_cannot_use_ucx {
    use super::*;

    fn check(library: Library) {
        let mut child = Child::spawn(library.command(FORKER));
        assert_eq!(
            child.hear(),
            if matches!(library, Library::Ucx(_)) { REFUSED } else { 0 }.to_string()
        );
        child.finish();
    }

    crate::on_real_libraries!(check);
}

role!(RAIL_NAMER, |parent| parent
    .say(format!("{:?}", write_between_new_engines().0.engine.stats()[0].rails)));

#[test]
fn ucx_prefers_shared_memory_to_tcp() {
    let rails = Child::spawn(Library::Ucx("sm,tcp").command(RAIL_NAMER)).hear();
    assert!(rails.contains("/memory") && !rails.contains("tcp/lo"), "{rails}");
}

role!(SEGMENT_CHANGER, |parent| {
    let usual = side();
    // SAFETY: the engine's thread, the only other one, is idle and reads no variable.
    unsafe { std::env::set_var("UCX_TCP_RX_SEG_SIZE", "16k") };
    let (small, _) = write_between_new_engines();
    parent.say(usual.engine.connect(small.engine.address()).unwrap_err());
});

#[test]
fn ucx_ends_with_unlike_tcp_segments_do_not_pair() {
    let error = Child::spawn(Library::Ucx("tcp").command(SEGMENT_CHANGER)).hear();
    assert!(error.contains("191K/191K") && error.contains("16K/16K"), "{error}");
}
