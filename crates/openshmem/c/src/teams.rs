//! Team handles.

use std::sync::Mutex;

use ferrywire::{ErrorKind, Result};
use ferrywire_shmem::raw::{Group, invalid, lock};

use crate::ending::{OrEnd, fail};
use crate::life::{self, store};
use crate::{Call, contexts};

const NUM_CONTEXTS: i64 = 1;

#[allow(clippy::vec_box, reason = "handles point into the boxes")]
static MADE: Mutex<Vec<Box<Team>>> = Mutex::new(Vec::new());

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct TeamConfig {
    num_contexts: i32,
}

struct Team {
    group: Group,
    config: TeamConfig,
}

/// One of the constants of `shmem.h`, or the address of a boxed [`Team`].
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct TeamHandle(usize);

impl TeamHandle {
    pub const INVALID: Self = Self(0);
    pub const WORLD: Self = Self(1);
    const SHARED: Self = Self(2);

    #[inline]
    pub unsafe fn group<'a>(self, call: Call) -> Option<&'a Group> {
        match self {
            Self::WORLD => Some(life::pe(call).world()),
            Self::SHARED => Some(life::pe(call).neighbours()),
            // SAFETY: as the caller vouches.
            _ => unsafe { self.made().map(|team| &team.group) },
        }
    }

    unsafe fn made<'a>(self) -> Option<&'a Team> {
        // SAFETY: a handle that is no constant came from `split`, and is not yet destroyed.
        (self.0 > Self::SHARED.0).then(|| unsafe { &*(self.0 as *const Team) })
    }
}

/// A configuration, the mask of its fields that count, and where the new team's handle goes.
type Request = (*const TeamConfig, i64, *mut TeamHandle);

pub unsafe fn my_pe(call: Call, team: TeamHandle) -> i32 {
    // SAFETY: as the caller vouches.
    unsafe { team.group(call) }.map_or(-1, |group| group.me() as i32)
}

pub unsafe fn n_pes(call: Call, team: TeamHandle) -> i32 {
    // SAFETY: as the caller vouches.
    unsafe { team.group(call) }.map_or(-1, |group| group.size() as i32)
}

pub unsafe fn get_config(call: Call, team: TeamHandle, mask: i64, config: *mut TeamConfig) -> i32 {
    // SAFETY: as the caller vouches.
    unsafe {
        if team.group(call).is_none() {
            return 1;
        }
        if mask & NUM_CONTEXTS != 0 {
            store(config, team.made().map(|team| team.config).unwrap_or_default());
        }
    }
    0
}

pub unsafe fn translate(call: Call, from: TeamHandle, member: i32, to: TeamHandle) -> i32 {
    // SAFETY: as the caller vouches.
    let groups = unsafe { from.group(call).zip(to.group(call)) };
    let translated = groups
        .and_then(|(from, to)| to.members().member_of(from.members().rank_of(member as usize)?));
    translated.map_or(-1, |member| member as i32)
}

pub unsafe fn split_strided(
    call: Call,
    parent: TeamHandle,
    [start, stride, size]: [i32; 3],
    request: Request,
) -> i32 {
    // SAFETY: as the caller vouches.
    unsafe {
        let triplet = (start as usize, stride as isize, size as usize);
        let team = parent.group(call).and_then(|parent| split(call, parent, triplet, request));
        store(request.2, team.unwrap_or(TeamHandle::INVALID));
        team.is_none().into()
    }
}

pub unsafe fn split_2d(call: Call, parent: TeamHandle, width: i32, x: Request, y: Request) -> i32 {
    // SAFETY: as the caller vouches.
    unsafe {
        let teams = parent.group(call).filter(|_| width > 0).and_then(|parent| {
            let (me, size) = (parent.me(), parent.size());
            let width = size.min(width as usize);
            let column = me % width;
            let first = me - me % width;
            let row = split(call, parent, (first, 1, width.min(size - first)), x)?;
            let height = (size - column).div_ceil(width);
            let column = split(call, parent, (column, width as isize, height), y);
            if column.is_none() {
                destroy(call, row);
            }
            Some((row, column?))
        });
        let (row, column) = teams.unwrap_or((TeamHandle::INVALID, TeamHandle::INVALID));
        store(x.2, row);
        store(y.2, column);
        teams.is_none().into()
    }
}

/// `None` if it failed, which it does on all ranks; `INVALID` on a rank outside the new team.
unsafe fn split(
    call: Call,
    parent: &Group,
    (start, stride, size): (usize, isize, usize),
    (config, mask, _): Request,
) -> Option<TeamHandle> {
    // SAFETY: as the caller vouches.
    let config = (mask & NUM_CONTEXTS != 0).then(|| unsafe { config.as_ref().copied() }).flatten();
    let members = parent.members().subset(start, stride, size).ok()?;
    let group: Result<_> = match life::pe(call).split(parent, members) {
        Err(error) if error.kind() == ErrorKind::System => {
            tracing::warn!("{call}: {error}");
            return None;
        }
        other => other,
    };
    let team = group.or_end(call).map(|group| Team { group, config: config.unwrap_or_default() });
    let keep = |team| TeamHandle(&raw const **lock(&MADE).push_mut(Box::new(team)) as usize);
    Some(team.map_or(TeamHandle::INVALID, keep))
}

pub fn destroy(call: Call, handle: TeamHandle) {
    if handle == TeamHandle::INVALID {
        return;
    }
    let team = lock(&MADE).extract_if(.., |team| &raw const **team as usize == handle.0).next();
    let Some(team) = team else {
        fail(call, invalid("the team is a predefined one, or is destroyed already"))
    };
    contexts::destroy_those_of(call, handle);
    life::pe(call).disband(&team.group);
}

/// At finalizing.
pub fn discard_all() {
    lock(&MADE).clear();
}
