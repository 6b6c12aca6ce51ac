//! Starting and finalizing, and what a program may ask about the library.

use std::ptr::null_mut;
use std::sync::Mutex;
use std::sync::atomic::{AtomicI32, AtomicPtr, Ordering};

use ferrywire::Result;
use ferrywire_host::variables::Environment;
use ferrywire_job::Loss;
use ferrywire_shmem::raw::{Config, HeapMemory, Pe, invalid, lock};
use tracing::level_filters::LevelFilter;

use crate::ending::{self, OrEnd, say};
use crate::{Call, contexts, teams};

const THREAD_MULTIPLE: i32 = 3;
const NAME: &str = concat!("ferrywire ", env!("CARGO_PKG_VERSION"), "\0");

static PE: AtomicPtr<Pe> = AtomicPtr::new(null_mut());
// These two outlast `shmem_finalize`.
static RANK: AtomicI32 = AtomicI32::new(-1);
static SIZE: AtomicI32 = AtomicI32::new(-1);
/// The starts that no `shmem_finalize` has matched yet. Locked while starting or finalizing.
static STARTS: Mutex<usize> = Mutex::new(0);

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

/// The deprecated start, which needs no `shmem_finalize` and so is not counted twice.
pub fn start_pes(call: Call) {
    if running().is_none() {
        init(call);
    }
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
    let mut starts = lock(&STARTS);
    if running().is_none() {
        let memory = HeapMemory::from_environment()?;
        let config = Config { statics: true, memory, ..Config::from_environment()? };
        let heap_bytes = config.heap_bytes;
        if join(config, |loss| ending::follow(loss))?.rank() == 0 {
            introduce(heap_bytes);
        }
    }
    *starts += 1;
    Ok(())
}

/// The start of another front end, which decides what a lost rank does to this one.
pub fn start_with(config: Config, on_loss: fn(&Loss)) -> Result<&'static Pe> {
    let mut starts = lock(&STARTS);
    if running().is_some() {
        return Err(invalid("the library has been started already"));
    }
    join(config, on_loss).inspect(|_| *starts = 1)
}

fn join(config: Config, on_loss: fn(&Loss)) -> Result<&'static Pe> {
    ending::catch_panics();
    let usual = if is_on("SHMEM_DEBUG") { LevelFilter::DEBUG } else { LevelFilter::WARN };
    let log = tracing_subscriber::fmt()
        .with_ansi(false)
        .with_max_level(ferrywire::log_level()?.unwrap_or(usual));
    // It is there already after an earlier start.
    let _ = log.with_writer(std::io::stderr).log_internal_errors(false).without_time().try_init();

    let pe = Box::into_raw(Box::new(Pe::join(config)?));
    PE.store(pe, Ordering::Release);
    // SAFETY: it was made just now.
    let pe = unsafe { &*pe };
    RANK.store(pe.rank() as i32, Ordering::Relaxed);
    SIZE.store(pe.size() as i32, Ordering::Relaxed);
    ending::watch_exit();
    pe.job().on_loss(on_loss);
    if pe.job().launcher() == "ferrywire run" {
        flush_each_line();
    }
    Ok(pe)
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
        say(format_args!("OpenSHMEM 1.6, {}", NAME.trim_end_matches('\0')));
    }
    if info {
        say(format_args!(
            "variables:
  SHMEM_SYMMETRIC_SIZE  each rank's heap, with k, m, g or t (now {heap_bytes} bytes)
  SHMEM_VERSION         print the version at start-up
  SHMEM_INFO            print this text at start-up
  SHMEM_DEBUG           log the start-up and each connection
  FERRYWIRE_SHMEM_HEAP  host or gpu
  FERRYWIRE_ALLTOALLV   auto, get or put
  FERRYWIRE_TRANSPORTS  the transports to try, in order"
        ));
    }
}

/// Only the call that matches the first start finalizes. The others are barriers.
pub fn finalize(call: Call) {
    finalize_with(|met| met.or_end(call));
}

/// `conclude` is told whether the ranks have met, and runs before the heap is freed.
pub fn finalize_with(conclude: impl FnOnce(Result<()>)) {
    if ending::has_begun() {
        return;
    }
    let mut starts = lock(&STARTS);
    let Some(pe) = running() else { return };
    *starts -= 1;
    let meet = || if *starts == 0 { pe.leave() } else { pe.sync(pe.world()) };
    let met = contexts::complete_all(pe).and_then(|()| meet());
    if met.is_err() {
        *starts = 0;
    }
    conclude(met);
    if *starts == 0 {
        release();
    }
}

/// Finalizes without the other ranks, after a failure that the program handles.
pub fn abandon() {
    let mut starts = lock(&STARTS);
    *starts = 0;
    release();
}

fn release() {
    contexts::discard_all();
    teams::discard_all();
    let pe = PE.swap(null_mut(), Ordering::AcqRel);
    if !pe.is_null() {
        // SAFETY: it came from a box, and nothing is using it any more.
        drop(unsafe { Box::from_raw(pe) });
    }
}

/// Finalizes however many starts there were, but frees nothing, so the heap stays mapped.
pub fn leave(call: Call) {
    let mut starts = lock(&STARTS);
    let Some(pe) = running() else { return };
    contexts::complete_all(pe).and_then(|()| pe.leave()).or_end(call);
    PE.store(null_mut(), Ordering::Release);
    *starts = 0;
}

pub unsafe fn query_initialized(initialized: *mut i32) {
    // SAFETY: as the caller vouches.
    unsafe { store(initialized, running().is_some().into()) };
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
        store(minor, 6);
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
