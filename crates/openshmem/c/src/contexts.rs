//! Context handles, and ordering.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use ferrywire::Result;
use ferrywire_shmem::raw::{Context, Members, Pe, invalid, lock};

use crate::Call;
use crate::ending::{OrEnd, fail};
use crate::life::{self, store};
use crate::teams::TeamHandle;

/// Each option is only a promise by the program, and none is needed.
const KNOWN_OPTIONS: i64 = 0b111;

pub static DEFAULT: Context = Context::new();
#[allow(clippy::vec_box, reason = "handles point into the boxes")]
static CREATED: Mutex<Vec<Box<Created>>> = Mutex::new(Vec::new());
/// Spares a barrier the lock in a program that makes no contexts.
static ANY_CREATED: AtomicBool = AtomicBool::new(false);

struct Created {
    context: Context,
    team: TeamHandle,
    members: Members,
}

/// A session's configuration. Like its options it is a hint, and is never read.
pub struct SessionConfig;

/// One of the constants of `shmem.h`, or the address of a [`Created`].
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct ContextHandle(usize);

impl ContextHandle {
    const INVALID: Self = Self(0);
    pub const DEFAULT: Self = Self(1);

    /// This rank, the context, and the world's number for a member of the context's team.
    #[inline(always)]
    pub unsafe fn aim<'a>(self, call: Call, member: i32) -> (&'a Pe, &'a Context, usize) {
        // SAFETY: as the caller vouches.
        unsafe { self.try_aim(member) }.unwrap_or_else(|| self.miss(call, member))
    }

    #[inline(always)]
    pub unsafe fn try_aim<'a>(self, member: i32) -> Option<(&'a Pe, &'a Context, usize)> {
        let pe = life::running()?;
        if self == Self::DEFAULT {
            return Some((pe, &DEFAULT, member as usize));
        }
        // SAFETY: as the caller vouches.
        let created = unsafe { self.created()? };
        Some((pe, &created.context, created.members.rank_of(member as usize)?))
    }

    #[cold]
    fn miss(self, call: Call, member: i32) -> ! {
        life::pe(call);
        if self == Self::INVALID {
            fail(call, invalid("the context is SHMEM_CTX_INVALID"));
        }
        fail(call, invalid(format!("there is no rank {member} in the context's team")))
    }

    #[inline(always)]
    unsafe fn created<'a>(self) -> Option<&'a Created> {
        // SAFETY: a handle that is no constant came from `create`, and is not yet destroyed.
        (self.0 > Self::DEFAULT.0).then(|| unsafe { &*(self.0 as *const Created) })
    }

    #[inline(always)]
    unsafe fn context<'a>(self) -> Option<&'a Context> {
        // SAFETY: as the caller vouches.
        let created = || unsafe { self.created() }.map(|created| &created.context);
        if self == Self::DEFAULT { Some(&DEFAULT) } else { created() }
    }
}

pub unsafe fn create(call: Call, team: TeamHandle, options: i64, out: *mut ContextHandle) -> i32 {
    // SAFETY: as the caller vouches.
    let group = unsafe { team.group(call) }.filter(|_| options & !KNOWN_OPTIONS == 0);
    let handle = group.map_or(ContextHandle::INVALID, |group| {
        let mut all = lock(&CREATED);
        ANY_CREATED.store(true, Ordering::Relaxed);
        let members = group.members().clone();
        let created = all.push_mut(Box::new(Created { context: Context::new(), team, members }));
        ContextHandle(&raw const **created as usize)
    });
    // SAFETY: as the caller vouches.
    unsafe { store(out, handle) };
    group.is_none().into()
}

pub fn destroy(call: Call, handle: ContextHandle) {
    let found = destroy_where(call, |created| &raw const *created as usize == handle.0);
    if !found && handle != ContextHandle::INVALID {
        fail(call, invalid("the context is the default one, or is destroyed already"));
    }
}

pub fn destroy_those_of(call: Call, team: TeamHandle) {
    destroy_where(call, |created| created.team == team);
}

/// At finalizing. Only a failed job has operations left.
pub fn discard_all() {
    lock(&CREATED).clear();
    DEFAULT.cancel();
}

fn destroy_where(call: Call, chosen: impl Fn(&Created) -> bool) -> bool {
    let doomed: Vec<_> = lock(&CREATED).extract_if(.., |created| chosen(created)).collect();
    doomed.iter().for_each(|created| created.context.quiet(life::pe(call)).or_end(call));
    !doomed.is_empty()
}

pub unsafe fn team_of(handle: ContextHandle, out: *mut TeamHandle) -> i32 {
    let is_invalid = handle == ContextHandle::INVALID;
    let predefined = if is_invalid { TeamHandle::INVALID } else { TeamHandle::WORLD };
    // SAFETY: as the caller vouches.
    unsafe { store(out, handle.created().map_or(predefined, |created| created.team)) };
    is_invalid.into()
}

#[inline]
pub unsafe fn fence(call: Call, handle: ContextHandle) {
    // SAFETY: as the caller vouches.
    if let Some(context) = unsafe { handle.context() } {
        context.fence(life::pe(call)).or_end(call);
    }
}

#[inline]
pub unsafe fn quiet(call: Call, handle: ContextHandle) {
    // SAFETY: as the caller vouches.
    if let Some(context) = unsafe { handle.context() } {
        context.quiet(life::pe(call)).or_end(call);
    }
}

pub unsafe fn quiet_members(call: Call, handle: ContextHandle, members: *const i32, count: usize) {
    // SAFETY: as the caller vouches; the array has `count` entries.
    unsafe {
        let Some(context) = handle.context().filter(|_| count > 0) else { return };
        let ranks: Vec<_> = (0..count).map(|at| handle.aim(call, *members.add(at)).2).collect();
        context.quiet_ranks(life::pe(call), &ranks).or_end(call);
    }
}

/// Waits for the transfers of every context. The caller's next atomic orders its stores.
#[inline]
pub fn complete_all(pe: &Pe) -> Result<()> {
    if ANY_CREATED.load(Ordering::Relaxed) {
        lock(&CREATED).iter().try_for_each(|created| created.context.fence(pe))?;
    }
    DEFAULT.fence(pe)
}
