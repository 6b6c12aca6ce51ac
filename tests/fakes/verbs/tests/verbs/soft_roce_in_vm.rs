//! What only the kernel's own stack can show.

use std::os::fd::{AsRawFd, OwnedFd};

use ferrywire_transport::Direction::Write;
use ferrywire_transport::{ErrorKind, Options};

use crate::harness::*;
use crate::links::round_trip;

#[test]
#[ignore = "needs the RDMA virtual machine"]
fn an_old_address_is_refused_under_a_live_key() {
    let mut ends = SoftRoce.ends("rc", &Options::default());
    let source = Buffer::new(&ends.near_side, pattern(4096, 1));
    let Buffer { registration, bytes } = Buffer::new(&ends.far_side, vec![0; 4096]);
    let old = registration.key();
    drop(registration);
    let target = Buffer::new(&ends.far_side, bytes);

    // Soft-RoCE recycles a key too seldom to wait for, so this makes the key that it would give.
    let [old, mut recycled] =
        [old, target.registration.key()].map(|key| postcard::from_bytes::<FirstKey>(&key).unwrap());
    recycled[0].0.0 = old[0].0.0;
    let key = ends.near.import_key(&postcard::to_stdvec(&recycled).unwrap()).unwrap();
    let error = ends.run(source.post(Write, &key), &whole(4096)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Refused { post: 0 });
    assert!(target.bytes == [0; 4096]);
}

/// Forks. The child runs `work`, and exits with whether it returned.
fn in_child(work: impl FnOnce()) -> libc::pid_t {
    // SAFETY: glibc keeps its allocator usable in a child, which never returns to the test runner.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::_exit(
                std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)).is_err().into(),
            );
        }
        child
    }
}

fn succeeded(child: libc::pid_t) -> bool {
    let mut status = -1;
    // SAFETY: the child is ours.
    unsafe { libc::waitpid(child, &mut status, 0) };
    status == 0
}

#[test]
#[ignore = "needs the RDMA virtual machine"]
fn a_forked_child_holds_no_device_harms_nothing_and_may_start_afresh() {
    let mut ends = Some(SoftRoce.ends("rc", &Options::default()));
    let beside = Buffer::new(&ends.as_ref().unwrap().far_side, pattern(100, 2));
    let child = in_child(|| {
        assert!(!std::fs::read_to_string("/proc/self/maps").unwrap().contains("uverbs"));
        let files = std::fs::read_dir("/proc/self/fd").unwrap().flatten();
        assert!(
            !files
                .flat_map(|file| file.path().read_link())
                .any(|to| to.starts_with("/dev/infiniband"))
        );
        assert!(beside.bytes == pattern(100, 2));
        drop(ends.take());
        round_trip(&mut SoftRoce.ends("rc", &Options::default()), 5000, 5000, 3);
    });
    assert!(succeeded(child));
    let mut ends = ends.unwrap();
    let source = Buffer::new(&ends.near_side, pattern(100, 4));
    ends.transfer(Write, &source, &beside, &whole(100)).unwrap();
    assert!(beside.bytes == source.bytes);
    ends.exchange([10_000, 10_000], 5);
}

#[test]
#[ignore = "needs the RDMA virtual machine"]
fn a_low_memlock_limit_is_named_with_its_remedy() {
    assert!(succeeded(in_child(|| {
        let side = SoftRoce.provider("rc", 0, &Options::default());
        let limit = libc::rlimit { rlim_cur: 1 << 20, rlim_max: 1 << 20 };
        // SAFETY: plain system calls. Root is exempt from the limit.
        let outcomes =
            unsafe { (libc::setrlimit(libc::RLIMIT_MEMLOCK, &limit), libc::setuid(65534)) };
        assert_eq!(outcomes, (0, 0));
        let bytes = vec![0; 2 << 20];
        let error = side.register(&memory(bytes.as_ptr(), bytes.len())).err().unwrap();
        assert_mentions(
            &error,
            &["2097152 bytes", "is 1048576 bytes", "ulimit -l unlimited", "rxe0"],
        );
        side.register(&memory(bytes.as_ptr(), 4096)).unwrap();
    })));
}

#[test]
#[ignore = "needs the RDMA virtual machine"]
fn a_missing_device_file_is_told_from_a_forbidden_one() {
    assert!(succeeded(in_child(|| {
        let options = Options { devices: Some("rxe0".into()), ..Options::default() };
        let why = || ferrywire_transport::open("rc", &options).err().unwrap();
        let none = std::ptr::null();
        // SAFETY: plain system calls, which change only this process's view of the files.
        unsafe {
            assert_eq!(libc::unshare(libc::CLONE_NEWNS), 0);
            assert_eq!(
                libc::mount(
                    c"none".as_ptr(),
                    c"/dev/infiniband".as_ptr(),
                    c"tmpfs".as_ptr(),
                    0,
                    none
                ),
                0
            );
            assert_mentions(&why(), &["/dev/infiniband/uverbs0", "give the container the device"]);
            let file = OwnedFd::from(std::fs::File::create("/dev/infiniband/uverbs0").unwrap());
            assert_eq!((libc::fchmod(file.as_raw_fd(), 0o600), libc::setuid(65534)), (0, 0));
        }
        assert_mentions(&why(), &["Permission denied", "let this user"]);
    })));
}
