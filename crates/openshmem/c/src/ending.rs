//! Every way for a rank to end but `shmem_finalize`: an error, another rank's loss,
//! `shmem_global_exit` and plain `exit`.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::fmt;
use std::io::Write;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Once, OnceLock, mpsc};
use std::time::Duration;

use ferrywire::{Error, Result};
use ferrywire_host::variables::Environment;
use ferrywire_job::{DEFAULT_EXIT_TIMEOUT, Loss};

use crate::{Call, life};

/// How long a failing rank's other threads leave it to end.
const GRACE: Duration = Duration::from_secs(5);

/// The exit status, once some thread has begun to end the process.
static STATUS: OnceLock<i32> = OnceLock::new();

/// What another front end must do before a rank that exits with status 0 leaves its job.
pub static BEFORE_LEAVING: OnceLock<fn() -> Result<()>> = OnceLock::new();

thread_local!(static IS_ENDING: Cell<bool> = const { Cell::new(false) });

pub trait OrEnd<T> {
    fn or_end(self, call: Call) -> T;
}

impl<T> OrEnd<T> for Result<T> {
    #[inline(always)]
    fn or_end(self, call: Call) -> T {
        self.unwrap_or_else(|error| fail(call, error))
    }
}

/// One write, so that ranks' lines do not mix.
pub fn say(message: fmt::Arguments<'_>) {
    let line = match life::my_pe() {
        -1 => format!("ferrywire: {message}\n"),
        rank => format!("ferrywire: rank {rank}: {message}\n"),
    };
    let _ = std::io::stderr().write_all(line.as_bytes());
}

#[cold]
#[inline(never)]
pub fn fail(call: Call, error: Error) -> ! {
    if let Some(loss) = life::running().and_then(|pe| pe.job().lost()) {
        follow(&loss);
    }
    begin(1);
    let reason = format!("{call}: {error}");
    say(format_args!("{reason}"));
    abort_job(1, &reason);
    // SAFETY: it only ends the process.
    unsafe { libc::_exit(1) }
}

pub fn global_exit(status: i32) -> ! {
    begin(status);
    if status != 0 {
        say(format_args!("shmem_global_exit({status})"));
    }
    abort_job(status, "it called shmem_global_exit");
    // SAFETY: this is the normal termination that the program asked for.
    unsafe { libc::exit(status) }
}

/// Finalizes, or ends the job, when this rank exits without having finalized.
pub fn watch_exit() {
    static REGISTERED: Once = Once::new();
    static OWNER: AtomicU32 = AtomicU32::new(0);
    unsafe extern "C" {
        fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }
    extern "C" fn exiting(status: c_int, _: *mut c_void) {
        // A forked child is no rank.
        let is_child = OWNER.load(Ordering::Relaxed) != std::process::id();
        if is_child || has_begun() || life::running().is_none() {
            return;
        }
        if status == 0 {
            BEFORE_LEAVING.get().map_or(Ok(()), |prepare| prepare()).or_end(&"exit");
            // Other threads, and the exit handlers still to come, may be using the heap.
            life::leave(&"exit");
            return;
        }
        begin(status);
        abort_job(status, "it exited without shmem_finalize");
    }
    OWNER.store(std::process::id(), Ordering::Relaxed);
    // SAFETY: the handler lives in a library that is never unloaded.
    REGISTERED.call_once(|| _ = unsafe { on_exit(exiting, null_mut()) });
}

/// The hook is this library's own: a Rust program that loads it keeps its hook.
pub fn catch_panics() {
    std::panic::set_hook(Box::new(|panic| {
        fail(&"internal error", ferrywire_shmem::raw::invalid(panic.to_string()))
    }));
}

pub fn has_begun() -> bool {
    STATUS.get().is_some()
}

/// Ends this rank because another is lost. The program's threads are running, so its exit handlers
/// are not.
pub fn follow(loss: &Loss) -> ! {
    let status = loss.status.unwrap_or(1);
    begin(status);
    // A rank that aborts has said why.
    if loss.status.is_none() {
        say(format_args!("{loss}"));
    }
    flush_streams();
    // Only now: a rank that aborts takes the goodbye as leave to have this one killed.
    if let Some(pe) = life::running() {
        pe.job().hang_up();
    }
    // SAFETY: it only ends the process.
    unsafe { libc::_exit(status) }
}

/// Returns only to the first caller. Another thread leaves it time to finish; the same thread is
/// back from one of the program's exit handlers.
fn begin(status: i32) {
    let is_back = IS_ENDING.replace(true);
    if STATUS.set(status).is_ok() {
        return;
    }
    let mut status = STATUS.get().copied().unwrap_or(status);
    if !is_back {
        // An exit handler may be saving results, or may be waiting for this very thread.
        let limit = Environment::of_process().duration("FERRYWIRE_EXIT_TIMEOUT").ok().flatten();
        std::thread::sleep(if status == 0 { limit.unwrap_or(DEFAULT_EXIT_TIMEOUT) } else { GRACE });
        if status == 0 {
            say(format_args!("the exit handlers ran past FERRYWIRE_EXIT_TIMEOUT"));
            status = 1;
        }
    }
    // SAFETY: it only ends the process.
    unsafe { libc::_exit(status) }
}

/// Output goes first, as the launcher may answer with SIGKILL.
fn abort_job(status: i32, reason: &str) {
    flush_streams();
    if let Some(pe) = life::running() {
        pe.job().abort(status, reason);
    }
}

/// On another thread, because a stream's lock may be held by one that is blocked for good.
fn flush_streams() {
    let (done, flushed) = mpsc::channel();
    // SAFETY: a null stream means all of them.
    let flush = move || done.send(unsafe { libc::fflush(null_mut()) });
    if std::thread::Builder::new().spawn(flush).is_ok() {
        let _ = flushed.recv_timeout(Duration::from_secs(1));
    }
}
