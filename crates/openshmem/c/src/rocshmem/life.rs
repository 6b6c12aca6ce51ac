//! Starting, failing and finalizing.

use std::ffi::{CString, c_char, c_void};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Arc, Mutex};

use ferrywire::{Error, ErrorKind, Result};
use ferrywire_job::{Loss, UniqueId};
use ferrywire_rocshmem::layout::LAYOUT_VERSION;
use ferrywire_rocshmem::{Alarm, Failure, Options, Plan, Runtime};
use ferrywire_shmem::raw::{invalid, lock};

use super::modules;
use crate::ending::{self, OrEnd, say};
use crate::{Call, life};

type Handler = unsafe extern "C" fn(rank: i32, message: *const c_char, argument: *mut c_void);

static RUNTIME: AtomicPtr<Runtime<'static>> = AtomicPtr::new(null_mut());
/// Locked while starting or finalizing.
static CHANGING: Mutex<()> = Mutex::new(());
static HANDLER: Mutex<Option<(Handler, usize)>> = Mutex::new(None);
/// The runtime's, for the thread that hears of a lost rank, which may do so during `finalize`.
static ALARM: Mutex<Option<Arc<Alarm>>> = Mutex::new(None);

fn running() -> Option<&'static Runtime<'static>> {
    // SAFETY: only `finalize` frees it, and a program makes no call beside that one.
    unsafe { RUNTIME.load(Ordering::Acquire).as_ref() }
}

pub fn runtime(call: Call) -> &'static Runtime<'static> {
    modules::fill_late();
    running()
        .ok_or_else(|| invalid("called before rocshmem_init, or after finalizing"))
        .or_end(call)
}

/// The status for a call that can return one.
pub fn status(call: Call, outcome: Result<()>) -> i32 {
    outcome.inspect_err(|error| say(format_args!("{call}: {error}"))).is_err().into()
}

#[unsafe(no_mangle)]
extern "C" fn ferrywire_rocshmem_init(layout_version: u32) {
    start(layout_version, None).or_end(&"rocshmem_init");
}

/// `id` is null if the program asked for a start with an MPI communicator.
#[unsafe(no_mangle)]
extern "C" fn ferrywire_rocshmem_init_attr(
    layout_version: u32,
    id: Option<&[u8; 128]>,
    rank: i32,
    size: i32,
) -> i32 {
    let was_running = life::running().is_some();
    let started = match id {
        None => Err(invalid("only ROCSHMEM_INIT_WITH_UNIQUEID is supported")),
        Some(_) if !(0..size).contains(&rank) => {
            Err(invalid(format!("there is no rank {rank} in a job of {size}")))
        }
        Some(id) => UniqueId::from_bytes(id)
            .and_then(|id| start(layout_version, Some((id, rank as usize, size as usize)))),
    };
    let status = status(&"rocshmem_init_attr", started);
    // Only once the cause is printed, as the launcher may answer this rank's loss with SIGKILL.
    if status != 0 && !was_running {
        detach();
        life::abandon();
    }
    status
}

#[unsafe(no_mangle)]
extern "C" fn ferrywire_rocshmem_get_uniqueid(id: &mut [u8; 128]) -> i32 {
    let made = Options::from_environment()
        .and_then(|options| UniqueId::new(&options.listening_settings()?));
    status(&"rocshmem_get_uniqueid", made.map(|made| *id = made.to_bytes()))
}

fn start(layout_version: u32, invitation: Option<(UniqueId, usize, usize)>) -> Result<()> {
    if layout_version != LAYOUT_VERSION {
        return Err(invalid("the program was built with another release's headers: rebuild it"));
    }
    let _alone = lock(&CHANGING);
    if running().is_some() {
        return Ok(());
    }
    let plan = Plan::new(Options::from_environment()?)?;
    let pe = life::start_with(plan.config(invitation)?, on_loss)?;
    let runtime = plan.start(pe, on_failure)?;
    modules::fill_all(runtime.symbols())?;
    *lock(&ALARM) = Some(runtime.alarm().clone());
    pe.sync(pe.world()).and_then(|()| pe.job().check())?;
    ending::BEFORE_LEAVING.get_or_init(|| || running().map_or(Ok(()), Runtime::wind_up));
    RUNTIME.store(Box::into_raw(Box::new(runtime)), Ordering::Release);
    Ok(())
}

/// Forgets a runtime that is going.
fn detach() {
    *lock(&ALARM) = None;
    modules::forget_symbols();
}

#[unsafe(no_mangle)]
extern "C" fn ferrywire_rocshmem_set_error_handler(handler: Option<Handler>, argument: usize) {
    *lock(&HANDLER) = handler.map(|handler| (handler, argument));
}

fn on_loss(loss: &Loss) {
    // With none, this rank is starting or finalizing, and that call fails by itself.
    let Some(alarm) = lock(&ALARM).clone() else { return };
    // A rank that exits with status 0 has asked every rank to.
    if lock(&HANDLER).is_none() || loss.status == Some(0) {
        ending::follow(loss);
    }
    let error = Error::new(ErrorKind::PeerLost, loss.to_string());
    alarm.raise(Failure { rank: Some(loss.rank), error });
}

fn on_failure(failure: &Failure) {
    // A peer that has gone may only have followed another rank out.
    let job = life::running().map(|pe| pe.job());
    let error = job.map_or(failure.error.clone(), |job| job.explain(failure.error.clone()));
    let Some((handler, argument)) = *lock(&HANDLER) else { ending::fail(&"rocshmem", error) };
    let lost = job.and_then(|job| job.lost()).filter(|_| error.kind() == ErrorKind::PeerLost);
    let rank = lost.map(|loss| loss.rank).or(failure.rank).map_or(-1, |rank| rank as i32);
    let message = CString::new(error.to_string().replace('\0', " ")).unwrap_or_default();
    // SAFETY: the program gave this function, and its argument.
    unsafe { handler(rank, message.as_ptr(), argument as *mut c_void) };
}

/// For the calls by which a program cleans up, which an error ends only if there is no handler.
pub fn survive(call: Call, runtime: &Runtime<'_>, outcome: Result<()>) {
    let Err(error) = outcome else { return };
    if lock(&HANDLER).is_none() {
        ending::fail(call, error);
    }
    runtime.alarm().raise(Failure { rank: None, error });
}

#[unsafe(no_mangle)]
extern "C" fn ferrywire_rocshmem_finalize() {
    let call = &"rocshmem_finalize";
    let _alone = lock(&CHANGING);
    let Some(runtime) = running().filter(|_| !ending::has_begun()) else { return };
    runtime.finish_kernels().or_end(call);
    let conclude = |outcome| {
        survive(call, runtime, outcome);
        detach();
        // SAFETY: it came from a box, and nothing is using it any more.
        drop(unsafe { Box::from_raw(RUNTIME.swap(null_mut(), Ordering::AcqRel)) });
    };
    match runtime.wind_up() {
        // Other ranks' kernels may use this rank's heap and queues until they too have come this far.
        Ok(()) => life::finalize_with(conclude),
        failure => {
            conclude(failure);
            life::abandon();
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn ferrywire_rocshmem_global_exit(status: i32) -> ! {
    ending::global_exit(status)
}

#[unsafe(no_mangle)]
extern "C" fn ferrywire_rocshmem_my_pe() -> i32 {
    modules::fill_late();
    life::my_pe()
}

#[unsafe(no_mangle)]
extern "C" fn ferrywire_rocshmem_n_pes() -> i32 {
    modules::fill_late();
    life::n_pes()
}
