//! What an actor's forked children do.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use ferrywire::{ErrorKind, Peer};

use crate::Side;

/// Runs `body` in a forked child, which exits with 1 if that panics. Gives the child's id.
pub(super) fn fork(body: impl FnOnce()) -> i32 {
    // SAFETY: the child calls only the engine, which is to be safe after a fork, and then exits.
    match unsafe { libc::fork() } {
        -1 => panic!("fork failed"),
        0 => {
            let failed = catch_unwind(AssertUnwindSafe(body)).is_err();
            // SAFETY: ends the process.
            unsafe { libc::_exit(failed.into()) }
        }
        child => child,
    }
}

pub(super) fn assert_succeeds(child: i32) {
    let mut status = 0;
    // SAFETY: `status` is a valid place.
    assert_eq!(unsafe { libc::waitpid(child, &mut status, 0) }, child);
    assert_eq!(status, 0, "the forked child failed");
}

/// Forks a child that finds its inherited handles dead, lingers, and closes them.
pub(super) fn fork_heir(side: &Side, peer: &Peer, linger: Duration) -> i32 {
    let engine = &side.engine;
    let region = side.blank(64);
    let inherited = peer.receive(9, &region, 0, 64).unwrap();
    let child = fork(|| {
        let errors = [
            inherited.wait().err(),
            peer.notify(b"from the child").err(),
            peer.receive(9, &region, 0, 64).err(),
            peer.region("any").err(),
            engine.allocate("new", 64, ferrywire::Access::ReadWrite).err(),
            engine.connect(engine.address()).err(),
            engine.try_notification().err(),
        ];
        assert_eq!(errors.map(|error| error.map(|e| e.kind())), [Some(ErrorKind::Closed); 7]);
        std::thread::sleep(linger);
        inherited.cancel();
        let _ = (region.close(), peer.close(), engine.close());
    });
    assert!(!inherited.is_done());
    child
}
