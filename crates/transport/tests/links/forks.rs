use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};

use ferrywire_sys::fork;

use super::*;

/// A forked process, killed when this is dropped.
struct Child(libc::pid_t);

impl Child {
    /// Runs `work` in a child, which reports whether it passed and then stays alive.
    fn after(work: impl FnOnce(&mut UnixStream)) -> (Self, UnixStream) {
        let (ours, mut theirs) = UnixStream::pair().unwrap();
        // SAFETY: the child never returns into the test harness.
        let pid = unsafe { libc::fork() };
        if pid == 0 {
            let passed = catch_unwind(AssertUnwindSafe(|| work(&mut theirs))).is_ok();
            let _ = theirs.write_all(&[passed.into()]);
            std::thread::sleep(std::time::Duration::from_secs(120));
            // SAFETY: it ends the process.
            unsafe { libc::_exit(0) };
        }
        (Self(pid), ours)
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        // SAFETY: the process is this one's child, not yet reaped.
        unsafe {
            libc::kill(self.0, libc::SIGKILL);
            libc::waitpid(self.0, std::ptr::null_mut(), 0);
        }
    }
}

fn assert_passed(channel: &mut UnixStream) {
    assert_eq!(hear(channel, 1), [1], "the child failed");
}

fn hear(channel: &mut UnixStream, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    channel.read_exact(&mut bytes).unwrap();
    bytes
}

#[test]
fn a_child_does_not_keep_its_parents_socket_open() {
    let (leaving, mut staying) = tcp_pair();
    let epoch = fork::epoch();
    let (_child, mut channel) = Child::after(|_| assert_ne!(fork::epoch(), epoch));
    assert_passed(&mut channel);
    drop(leaving);
    assert_eq!(read_to_end(&mut *staying), b"");
    assert_eq!(fork::epoch(), epoch);
}

#[test]
fn a_childs_teardown_leaves_its_parents_link_and_windows_alone() {
    let (mut owner, mut peer) = shm_pair();
    let memory = allocated(8, true);
    let (grant, window) = share(&mut *owner, &mut *peer, &memory);
    let mut links = Some((owner, peer));
    let (_child, mut channel) = Child::after(|_| {
        let (mut own, _other) = shm_pair();
        grant.revoke();
        links = None;
        assert_eq!(send(&mut *own, b"mine").unwrap(), 4);
        // SAFETY: a segment stays mapped in a child.
        assert_eq!(unsafe { *(memory.address as *const u8) }, 0);
    });
    assert_passed(&mut channel);
    let (mut owner, mut peer) = links.unwrap();
    owner.check().and(peer.check()).unwrap();
    assert!(!window.gate().is_closed());
}

#[test]
fn a_grant_goes_quiet_when_its_peer_dies_inside_a_copy() {
    let (transport, route) = shm();
    let (half, offer) = transport.offer(&route).unwrap();
    let (child, mut channel) = Child::after(|channel| {
        let (link, answer) = transport.answer(&route, &offer).unwrap();
        let link = Box::leak(link);
        channel.write_all(&[&[answer.len() as u8], &answer[..]].concat()).unwrap();
        let len = hear(channel, 1)[0];
        let window = Box::leak(Box::new(link.map(&hear(channel, len.into())).unwrap()));
        std::mem::forget(window.gate().enter());
    });
    let len = hear(&mut channel, 1)[0];
    let mut link = half.complete(&hear(&mut channel, len.into())).unwrap();
    let (ticket, grant) = link.share(&allocated(8, true)).unwrap().unwrap();
    channel.write_all(&[&[ticket.len() as u8], &ticket[..]].concat()).unwrap();
    assert_passed(&mut channel);
    drop(link);
    grant.revoke();
    assert!(!grant.is_quiet());
    drop(child);
    assert!(grant.is_quiet());
}
