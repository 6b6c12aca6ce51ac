//! Starting and finalizing, and what a program may ask about the library.

use std::ptr::null_mut;
use std::sync::Mutex;
use std::sync::atomic::{AtomicI32, AtomicPtr, Ordering};

use ferrywire::Result;
use ferrywire_host::variables::Environment;
use ferrywire_shmem::raw::{Config, Pe, invalid, lock};
use tracing::level_filters::LevelFilter;

use crate::ending::{self, OrEnd, say};
use crate::{Call, contexts};

const THREAD_MULTIPLE: i32 = 3;
const NAME: &str = concat!("ferrywire ", env!("CARGO_PKG_VERSION"), "\0");

static PE: AtomicPtr<Pe> = AtomicPtr::new(null_mut());
// These two outlast `shmem_finalize`.
static RANK: AtomicI32 = AtomicI32::new(-1);
static SIZE: AtomicI32 = AtomicI32::new(-1);
/// Held while starting or finalizing.
static CHANGING: Mutex<()> = Mutex::new(());

#[inline(always)]
pub fn running() -> Option<&'static Pe> {
    // SAFETY: only `shmem_finalize` frees it, and a program makes no call beside that one.
    unsafe { PE.load(Ordering::Acquire).as_ref() }
}

#[inline(always)]
pub fn pe(call: Call) -> &'static Pe {
    running().unwrap_or_else(|| not_running(call))
}

#[cold]
fn not_running(call: Call) -> ! {
    let when = if has_finalized() { "after shmem_finalize" } else { "before shmem_init" };
    ending::fail(call, invalid(format!("called {when}")))
}

pub fn has_finalized() -> bool {
    running().is_none() && my_pe() >= 0
}

pub fn init(call: Call) {
    start().or_end(call);
}

/// Every level is served by the highest.
pub unsafe fn init_thread(call: Call, _requested: i32, provided: *mut i32) -> i32 {
    if let Err(error) = start() {
        say(format_args!("{call}: {error}"));
        return 1;
    }
    // SAFETY: as the caller vouches.
    unsafe { query_thread(provided) };
    0
}

fn start() -> Result<()> {
    let _alone = lock(&CHANGING);
    if running().is_some() {
        return Ok(());
    }
    if has_finalized() {
        return Err(invalid("the library cannot start again after shmem_finalize"));
    }
    ending::catch_panics();
    let usual = if is_on("SHMEM_DEBUG") { LevelFilter::DEBUG } else { LevelFilter::WARN };
    let log = tracing_subscriber::fmt()
        .with_ansi(false)
        .with_max_level(ferrywire::log_level()?.unwrap_or(usual));
    // It is there already after an earlier, failed start.
    let _ = log.with_writer(std::io::stderr).log_internal_errors(false).without_time().try_init();

    let config = Config { statics: true, ..Config::from_environment()? };
    let heap_bytes = config.heap_bytes;
    let pe = Box::into_raw(Box::new(Pe::join(config)?));
    PE.store(pe, Ordering::Release);
    // SAFETY: it was made just now.
    let pe = unsafe { &*pe };
    RANK.store(pe.rank() as i32, Ordering::Relaxed);
    SIZE.store(pe.size() as i32, Ordering::Relaxed);
    ending::watch(pe.job());
    if pe.job().launcher() == "ferrywire run" {
        flush_each_line();
    }
    if pe.rank() == 0 {
        introduce(heap_bytes);
    }
    Ok(())
}

/// Standard output is a pipe to the launcher, in which a rank that crashes would lose whole
/// screens of text.
fn flush_each_line() {
    unsafe extern "C" {
        static stdout: *mut libc::FILE;
    }
    // SAFETY: glibc lets a stream's mode change at any time when no buffer is given.
    unsafe { libc::setvbuf(stdout, null_mut(), libc::_IOLBF, 0) };
}

fn is_on(switch: &str) -> bool {
    Environment::of_process().flag(switch) == Ok(Some(true))
}

fn introduce(heap_bytes: usize) {
    let info = is_on("SHMEM_INFO");
    if info || is_on("SHMEM_VERSION") {
        say(format_args!("OpenSHMEM 1.5, {}", NAME.trim_end_matches('\0')));
    }
    if info {
        say(format_args!(
            "variables:
  SHMEM_SYMMETRIC_SIZE  each rank's heap, with k, m, g or t (now {heap_bytes} bytes)
  SHMEM_VERSION         print the version at start-up
  SHMEM_INFO            print this text at start-up
  SHMEM_DEBUG           log the start-up and each connection
  FERRYWIRE_ALLTOALLV   auto, get or put
  FERRYWIRE_TRANSPORTS  the transports to try, in order"
        ));
    }
}

pub fn finalize(call: Call) {
    if let Some(pe) = leave(call) {
        // SAFETY: it came from a box, and nothing is using it any more.
        drop(unsafe { Box::from_raw(pe) });
    }
}

/// Finalizes but frees nothing, so the heap stays mapped.
pub fn leave(call: Call) -> Option<*mut Pe> {
    if ending::has_begun() {
        return None;
    }
    let _alone = lock(&CHANGING);
    let pe = running()?;
    contexts::complete_all(pe).and_then(|()| pe.leave()).or_end(call);
    Some(PE.swap(null_mut(), Ordering::AcqRel))
}

pub unsafe fn query_thread(provided: *mut i32) {
    // SAFETY: as the caller vouches.
    unsafe { store(provided, THREAD_MULTIPLE) };
}

pub fn my_pe() -> i32 {
    RANK.load(Ordering::Relaxed)
}

pub fn n_pes() -> i32 {
    SIZE.load(Ordering::Relaxed)
}

pub fn pe_accessible(rank: i32) -> i32 {
    (0..n_pes()).contains(&rank).into()
}

pub unsafe fn version(major: *mut i32, minor: *mut i32) {
    // SAFETY: as the caller vouches.
    unsafe {
        store(major, 1);
        store(minor, 5);
    }
}

pub unsafe fn name(name: *mut u8) {
    if !name.is_null() {
        // SAFETY: the program's buffer has SHMEM_MAX_NAME_LEN bytes.
        unsafe { name.copy_from(NAME.as_ptr(), NAME.len()) };
    }
}

/// Sets a result that the program may not have asked for.
pub unsafe fn store<T>(place: *mut T, value: T) {
    if !place.is_null() {
        // SAFETY: as the caller vouches.
        unsafe { place.write(value) };
    }
}
