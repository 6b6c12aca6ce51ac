//! Files: an engine's own, `O_DIRECT`, and disks that are full, short or stuck.

use std::ffi::CString;
use std::fs::{File, OpenOptions};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use ferrywire::{
    Access, Atomic, AtomicOp, Block, ErrorKind, FileOptions, FilePlan, Region, Result, Then,
    Transfer,
};
use ferrywire_conformance::{Side, all_blank, finish, kind_of, next_notification, remote, whole};
use ferrywire_test_support::process::{PATIENCE, eventually};
use ferrywire_test_support::skip;
use ferrywire_verify::{Landing, Pattern};
use tempfile::NamedTempFile;

use crate::containers::deny;
use crate::side;

const PAGE: u64 = 16 << 10;
const A_WHILE: Duration = Duration::from_millis(50);

/// On the disk that holds the build, as `/tmp` may have no `O_DIRECT`.
fn on_disk() -> NamedTempFile {
    NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

fn open(side: &Side, file: &NamedTempFile, options: FileOptions) -> Region {
    let name = ferrywire::secret_name().unwrap();
    side.engine.open_file(&name, file.path(), options, Access::ReadWrite).unwrap()
}

fn register(side: &Side, file: &File, len: u64) -> Region {
    let name = ferrywire::secret_name().unwrap();
    side.engine.register_file(&name, file, Some(len), Access::ReadWrite).unwrap()
}

#[track_caller]
fn assert_fails(started: Result<Transfer>, kind: ErrorKind, words: &str) -> ferrywire::Error {
    let error = started.and_then(|transfer| transfer.wait_timeout(PATIENCE)).unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
    error
}

/// Shuffled pages, over two files and several steps. Every third slot of a file stays a hole.
fn store_and_load(is_direct: bool, skew: u64) {
    const PAGES: u64 = 600;
    let (side, pattern, len) = (side(&[]), Pattern::new(1), (PAGES + 1) * PAGE);
    let [source, back] =
        ["source", "back"].map(|name| side.engine.allocate(name, len, Access::Local).unwrap());
    pattern.paint(&source).unwrap();
    let files = [on_disk(), on_disk()];
    let options = FileOptions::new().size(len).direct(is_direct);
    let regions = files.each_ref().map(|file| open(&side, file, options));
    let place = |page: u64| {
        let slot = page * 7 % PAGES;
        ((slot % 2) as usize, Block::new(page * PAGE + skew, slot / 2 * 3 / 2 * PAGE, PAGE))
    };
    let [mut out, mut home] = [FilePlan::new(), FilePlan::new()];
    for (file, block) in (0..PAGES).map(place) {
        out.extend(&source, &regions[file], &[block]).unwrap();
        home.extend(&back, &regions[file], &[block]).unwrap();
    }
    assert_eq!(finish(side.engine.store_plan(&out)), PAGES * PAGE);
    assert_eq!(finish(side.engine.load_plan(&home)), PAGES * PAGE);
    Landing::new(pattern, skew, skew, PAGES * PAGE).guarded(0).check(&back).unwrap();
    let mut bytes = vec![0; PAGE as usize];
    for (file, block) in (0..PAGES).map(place) {
        files[file].as_file().read_exact_at(&mut bytes, block.remote).unwrap();
        assert!(pattern.matches(block.local, &bytes), "{block:?}");
    }
}

fn store_and_load_in_every_way() {
    [(false, 3), (true, 0), (true, 3)].into_iter().for_each(|(a, b)| store_and_load(a, b));
}

#[test]
fn pages_go_to_files_and_back_cached_or_direct_from_any_address() {
    store_and_load_in_every_way();
}

#[test]
fn files_work_where_io_uring_is_forbidden() {
    for call in [libc::SYS_io_uring_setup, libc::SYS_io_uring_enter] {
        let confined = thread::spawn(move || {
            deny(&[call]);
            store_and_load_in_every_way();
        });
        confined.join().unwrap();
    }
}

#[test]
fn a_short_file_and_a_misaligned_block_are_errors_at_either_end() {
    let (near, far) = (side(&[]), side(&[]));
    let peer = near.engine.connect(far.engine.address()).unwrap();
    let (here, there) = (near.blank(4 * PAGE), far.blank(4 * PAGE));
    for is_direct in [false, true] {
        let file = on_disk();
        file.as_file().set_len(PAGE + 100).unwrap();
        let region = open(&far, &file, FileOptions::new().size(4 * PAGE).direct(is_direct));
        let seen = remote(&peer, &region);
        let apart = [Block::new(0, 0, PAGE), Block::new(PAGE, 2 * PAGE, PAGE)];
        for blocks in [&whole(2 * PAGE)[..], &apart] {
            let short = "too short: it has 16484 bytes";
            assert_fails(far.engine.load(&there, &region, blocks), ErrorKind::System, short);
            assert_fails(peer.read(&here, &seen, blocks), ErrorKind::System, short);
        }
        assert_eq!(finish(peer.read(&here, &seen, &whole(PAGE))), PAGE);
        assert_eq!((seen.alignment(), seen.alignment() > 1), (region.alignment(), is_direct));
        for odd in [[Block::new(0, 1, PAGE)], whole(100)].iter().filter(|_| is_direct) {
            assert_fails(far.engine.store(&there, &region, odd), ErrorKind::Invalid, "misaligned");
            assert_fails(peer.write(&here, &seen, odd), ErrorKind::Invalid, "misaligned");
        }
    }
}

/// A file on a file system of 64 KiB, which lasts as long as the file is open.
fn on_tiny_disk() -> Option<File> {
    let folder = tempfile::tempdir().unwrap();
    let mount = || {
        let path = CString::new(folder.path().to_str().unwrap()).unwrap();
        let (none, private) = (std::ptr::null(), libc::MS_REC | libc::MS_PRIVATE);
        let (tmpfs, size) = (c"tmpfs".as_ptr(), c"size=64k".as_ptr().cast());
        // SAFETY: the strings outlive the calls, which change only this thread's mounts.
        let is_mounted = unsafe {
            libc::unshare(libc::CLONE_NEWNS) == 0
                && libc::mount(none, c"/".as_ptr(), none, private, none.cast()) == 0
                && libc::mount(tmpfs, path.as_ptr(), tmpfs, 0, size) == 0
        };
        is_mounted.then(|| tempfile::tempfile_in(folder.path()).unwrap())
    };
    thread::scope(|scope| scope.spawn(mount).join().unwrap())
}

#[test]
fn a_full_disk_fails_the_write_and_its_notification_and_nothing_else() {
    let Some(file) = on_tiny_disk() else { return skip("root, to mount a small disk") };
    let (near, far) = (side(&[]), side(&[]));
    let peer = near.engine.connect(far.engine.address()).unwrap();
    let (here, there) = (near.blank(8 * PAGE), far.blank(8 * PAGE));
    let (ours, theirs) = (register(&near, &file, 8 * PAGE), register(&far, &file, 8 * PAGE));
    let (seen, all, then) = (remote(&peer, &theirs), whole(8 * PAGE), Then::notify(b"wrong"));
    for started in [
        near.engine.store(&here, &ours, &all),
        peer.write_then(&here, &seen, &all, then),
        peer.read_then(&ours, &remote(&peer, &there), &all, then),
    ] {
        let error = assert_fails(started, ErrorKind::System, "No space left");
        assert_eq!(error.raw_os_error(), Some(libc::ENOSPC));
    }
    finish(peer.put_then(b"fits", &seen, 0, Then::notify(b"right")));
    assert_eq!(next_notification(&far).data(), b"right");
}

#[test]
fn a_new_file_gets_its_full_size_only_with_all_its_bytes() {
    const LEN: u64 = (4 << 20) + PAGE;
    let side = side(&[]);
    let (memory, file) = (side.painted(Pattern::new(1), LEN), on_disk());
    let (other, region) = (side.blank(PAGE), register(&side, file.as_file(), PAGE + LEN));
    let Some(stuck) = Stuck::new() else { return skip("root, for userfaultfd") };
    let mut plan = FilePlan::new();
    plan.extend(&memory, &region, &whole(LEN)).unwrap();
    plan.extend(&other, &register(&side, &stuck.file, PAGE), &whole(PAGE)).unwrap();
    let store = side.engine.store_plan(&plan).unwrap();
    let size = || file.as_file().metadata().unwrap().len();
    eventually("all but the end is written", || size() >= LEN - 4096);
    assert!(size() < LEN);
    drop(stuck);
    assert_eq!((finish(Ok(store)), size()), (LEN + PAGE, LEN));
    Landing::new(Pattern::new(1), 0, 0, LEN)
        .guarded(0)
        .check(&register(&side, file.as_file(), LEN))
        .unwrap();
}

#[test]
fn what_a_file_cannot_do_is_refused() {
    let (near, far) = (side(&[]), side(&[]));
    let peer = near.engine.connect(far.engine.address()).unwrap();
    let (memory, file) = (near.blank(8), on_disk());
    file.as_file().set_len(8).unwrap();
    let [ours, theirs] = [&near, &far].map(|side| open(side, &file, FileOptions::new()));
    let (seen, add) = (remote(&peer, &theirs), Atomic::u64(AtomicOp::Add(1)));
    assert_eq!(ours.load(0).unwrap_err().kind(), ErrorKind::Unsupported);
    for started in
        [peer.atomic(&seen, 0, add), peer.send(0, &ours, 0, 8), peer.receive(0, &ours, 0, 8)]
    {
        assert_fails(started, ErrorKind::Unsupported, "is a file");
    }
    assert_fails(
        near.engine.store(&ours, &memory, &whole(8)),
        ErrorKind::Invalid,
        "must be memory",
    );
    assert_fails(
        near.engine.store(&memory, &theirs, &whole(8)),
        ErrorKind::Invalid,
        "another engine",
    );
    assert_fails(near.engine.store(&memory, &ours, &whole(9)), ErrorKind::Invalid, "out of range");

    let reader = File::open(file.path()).unwrap();
    let read_only = near.engine.register_file("r", &reader, None, Access::ReadOnly).unwrap();
    assert_fails(
        near.engine.store(&memory, &read_only, &whole(8)),
        ErrorKind::Invalid,
        "read-only",
    );
    let appender = OpenOptions::new().append(true).open(file.path()).unwrap();
    let device = File::open("/dev/null").unwrap();
    for (file, why) in [(reader, "only for reading"), (appender, "appending"), (device, "neither")]
    {
        let error = near.engine.register_file("bad", file, None, Access::ReadWrite).unwrap_err();
        assert!(error.kind() == ErrorKind::Invalid && error.to_string().contains(why), "{error}");
    }
}

#[test]
fn closing_a_file_ends_its_transfers_and_its_descriptor() {
    let (near, far) = (side(&[]), side(&[]));
    let peer = near.engine.connect(far.engine.address()).unwrap();
    let file = on_disk().into_temp_path();
    let options = FileOptions::new().size(PAGE);
    let region = far.engine.open_file("kv", &file, options, Access::ReadWrite).unwrap();
    let endless = vec![whole(PAGE)[0]; 400_000];
    let by_peer = peer.write(&near.blank(PAGE), &remote(&peer, &region), &endless);
    eventually("the peer writes", || file.metadata().unwrap().len() > 0);
    let by_owner = far.engine.store(&far.blank(PAGE), &region, &endless);
    region.close().unwrap();
    let links = std::fs::read_dir("/proc/self/fd").unwrap().flatten();
    assert!(!links.flat_map(|link| link.path().read_link()).any(|target| target == *file));
    File::create(&file).unwrap();
    assert_eq!([kind_of(by_peer), kind_of(by_owner)], [ErrorKind::Closed; 2]);
    assert_eq!(file.metadata().unwrap().len(), 0);
}

/// A file whose writes wait until this is dropped. A thread holds the file's lock, inside a write
/// from a page that nobody supplies.
struct Stuck {
    file: File,
    faults: Option<OwnedFd>,
    writer: Option<JoinHandle<()>>,
}

impl Stuck {
    fn new() -> Option<Self> {
        // `_IOWR(0xAA, ..)` from linux/userfaultfd.h.
        const API: libc::c_ulong = 0xC018_AA3F;
        const REGISTER: libc::c_ulong = 0xC020_AA00;
        // SAFETY: each call gets what its manual asks for. The page is never unmapped.
        unsafe {
            let faults = libc::syscall(libc::SYS_userfaultfd, libc::O_CLOEXEC) as i32;
            let faults = (faults >= 0).then(|| OwnedFd::from_raw_fd(faults))?;
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
            let page =
                libc::mmap(std::ptr::null_mut(), 65536, libc::PROT_READ, flags, -1, 0) as u64;
            assert_eq!(libc::ioctl(faults.as_raw_fd(), API, &mut [0xAAu64, 0, 0]), 0);
            assert_eq!(libc::ioctl(faults.as_raw_fd(), REGISTER, &mut [page, 65536, 1, 0]), 0);
            let file = File::from_raw_fd(libc::memfd_create(c"stuck".as_ptr(), libc::MFD_CLOEXEC));
            let fd = file.as_raw_fd();
            let writer = thread::spawn(move || _ = libc::pwrite(fd, page as *const _, 1, 1 << 30));
            assert_eq!(libc::read(faults.as_raw_fd(), [0u8; 32].as_mut_ptr().cast(), 32), 32);
            Some(Self { file, faults: Some(faults), writer: Some(writer) })
        }
    }
}

impl Drop for Stuck {
    fn drop(&mut self) {
        self.faults = None;
        self.writer.take().unwrap().join().unwrap();
    }
}

#[test]
fn a_stuck_disk_holds_up_no_other_transfer_and_close_waits_for_it() {
    const LEN: u64 = 40 << 20;
    let (near, far) = (side(&[]), side(&[]));
    // Declared last, so that a failure frees the disk before the engines wait for it.
    let Some(stuck) = Stuck::new() else { return skip("root, for userfaultfd") };
    let peer = near.engine.connect(far.engine.address()).unwrap();
    let (here, there) = (near.blank(LEN), far.blank(LEN));
    let (ours, theirs) = (register(&near, &stuck.file, LEN), register(&far, &stuck.file, LEN));
    let memory = remote(&peer, &there);
    let held = [
        near.engine.store(&here, &ours, &whole(LEN)).unwrap(),
        peer.write(&here, &remote(&peer, &theirs), &whole(LEN)).unwrap(),
        peer.read(&ours, &memory, &whole(LEN)).unwrap(),
    ];
    held.iter().for_each(|it| {
        assert_eq!(it.wait_timeout(A_WHILE).unwrap_err().kind(), ErrorKind::Timeout)
    });

    let files = [on_disk(), on_disk()];
    let (own, other) =
        (register(&near, files[0].as_file(), PAGE), register(&far, files[1].as_file(), PAGE));
    finish(near.engine.store(&here, &own, &whole(PAGE)));
    finish(peer.write(&own, &remote(&peer, &other), &whole(PAGE)));
    finish(peer.write_then(&here, &memory, &whole(LEN), Then::notify(b"past it")));
    assert!(next_notification(&far).data() == b"past it" && all_blank(&other));

    let closer = thread::spawn(move || theirs.close());
    thread::sleep(A_WHILE);
    assert!(!closer.is_finished() && held.iter().all(|it| !it.is_done()));
    assert_eq!(near.engine.drain(Some(Duration::ZERO)).unwrap_err().kind(), ErrorKind::Timeout);
    drop(stuck);
    closer.join().unwrap().unwrap();
    let outcomes = held.map(|it| it.wait_timeout(PATIENCE).map_err(|error| error.kind()));
    assert_eq!(outcomes, [Ok(LEN), Err(ErrorKind::Closed), Ok(LEN)]);
}
