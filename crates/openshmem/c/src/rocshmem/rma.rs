//! The host's puts, gets, atomics and waits. All its contexts are OpenSHMEM's default one.

use std::ffi::c_void;

use ferrywire::Result;
use ferrywire_rocshmem::layout::AtomicOp;
use ferrywire_rocshmem::{Direction, Runtime, Transfer};
use ferrywire_shmem::raw::{Return, invalid};

use super::life::runtime;
use crate::Call;
use crate::contexts::DEFAULT;
use crate::ending::{OrEnd, fail};

pub fn on_host<const N: usize>(runtime: &Runtime<'_>, addresses: [usize; N]) -> [*mut u8; N] {
    addresses.map(|address| runtime.heaps().for_host(address) as *mut u8)
}

/// Completes what the host has started, and what kernels have left to the proxy.
pub fn quiet(runtime: &Runtime<'_>) -> Result<()> {
    runtime.drain()?;
    DEFAULT.quiet(runtime.pe())
}

fn enter(call: Call, context: usize) -> &'static Runtime<'static> {
    let runtime = runtime(call);
    let is_valid = if context == 0 { Err(invalid("the context is invalid")) } else { Ok(()) };
    is_valid.and_then(|()| runtime.check()).or_end(call);
    runtime
}

#[unsafe(no_mangle)]
extern "C" fn ferrywire_rocshmem_quiet() {
    let call = &"rocshmem_quiet";
    quiet(runtime(call)).or_end(call);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ferrywire_rocshmem_transfer(
    context: usize,
    is_put: bool,
    local: usize,
    remote: usize,
    len: usize,
    rank: i32,
    blocks: bool,
) {
    let (call, direction) =
        if is_put { (&"rocshmem_put", Direction::Put) } else { (&"rocshmem_get", Direction::Get) };
    let transfer = Transfer { direction, local, remote, len, rank: rank as usize };
    let when = if blocks { Return::WhenReusable } else { Return::AtOnce };
    // SAFETY: as the program vouches.
    unsafe { enter(call, context).transfer(&DEFAULT, transfer, when) }.or_end(call);
}

/// As in kernels, it follows the puts and gets before it.
#[unsafe(no_mangle)]
extern "C" fn ferrywire_rocshmem_atomic(
    context: usize,
    word: usize,
    width: u32,
    op: u8,
    value: u64,
    compare: u64,
    rank: i32,
) -> u64 {
    let call = &"rocshmem_atomic";
    let runtime = enter(call, context);
    let known = AtomicOp::of(op).and_then(|op| Some((op, op.with(width.into(), value, compare)?)));
    let (op, atomic) = known.ok_or_else(|| invalid("there is no such operation")).or_end(call);
    DEFAULT.fence(runtime.pe()).or_end(call);
    if runtime.has_nic_atomics() {
        return runtime.nic_atomic(rank as usize, word, width, op, [value, compare]).or_end(call);
    }
    let [word] = on_host(runtime, [word]);
    // SAFETY: the word is checked to be symmetric.
    unsafe { runtime.pe().fetch_atomic(word, atomic, rank as usize) }.or_end(call)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ferrywire_rocshmem_load(into: *mut u8, word: usize, len: usize) {
    let call = &"rocshmem_test";
    let runtime = runtime(call);
    runtime.check().or_end(call);
    // SAFETY: the header passes a variable of this length.
    let into = unsafe { std::slice::from_raw_parts_mut(into, len) };
    runtime.heaps().load(word, into).or_end(call);
    runtime.pe().idle();
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ferrywire_rocshmem_wait(
    word: usize,
    width: u32,
    is_done: unsafe extern "C" fn(*const c_void, *mut c_void) -> bool,
    argument: *mut c_void,
) {
    #[repr(align(16))]
    struct Copy([u8; 16]);
    let call = &"rocshmem_wait_until";
    let runtime = runtime(call);
    let mut copy = Copy([0; 16]);
    let copy = copy.0.get_mut(..width as usize).ok_or_else(|| invalid("the type is too wide"));
    let copy = copy.or_end(call);
    let look = || match runtime.check().and_then(|()| runtime.heaps().load(word, copy)) {
        // SAFETY: the function is the header's, and reads `width` bytes.
        Ok(()) => unsafe { is_done(copy.as_ptr().cast(), argument) }.then_some(Ok(())),
        Err(error) => Some(Err(error)),
    };
    runtime.pe().wait_for(look).flatten().or_end(call);
}

#[unsafe(no_mangle)]
extern "C" fn ferrywire_rocshmem_bad_comparison(comparison: i32) -> ! {
    fail(&"rocshmem_wait_until", invalid(format!("{comparison} is no ROCSHMEM_CMP_ constant")))
}
