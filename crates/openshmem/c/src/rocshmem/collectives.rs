//! Teams, and the host's collectives.

use ferrywire::{ErrorKind, Result};
use ferrywire_rocshmem::Runtime;
use ferrywire_shmem::raw::{Combine, Group, invalid};

use super::life::{runtime, status};
use super::rma::{on_host, quiet};
use crate::Call;
use crate::ending::{OrEnd, fail};

pub fn barrier(runtime: &Runtime<'_>) -> Result<()> {
    quiet(runtime)?;
    runtime.pe().sync(runtime.pe().world())
}

#[unsafe(no_mangle)]
extern "C" fn ferrywire_rocshmem_barrier_all() {
    let call = &"rocshmem_barrier_all";
    barrier(runtime(call)).or_end(call);
}

#[unsafe(no_mangle)]
extern "C" fn ferrywire_rocshmem_sync_all() {
    let call = &"rocshmem_sync_all";
    let runtime = runtime(call);
    runtime.check().and_then(|()| runtime.pe().sync(runtime.pe().world())).or_end(call);
}

#[unsafe(no_mangle)]
extern "C" fn ferrywire_rocshmem_team_my_pe(team: usize) -> i32 {
    runtime(&"rocshmem_team_my_pe").team(team).map_or(-1, |group| group.me() as i32)
}

#[unsafe(no_mangle)]
extern "C" fn ferrywire_rocshmem_team_n_pes(team: usize) -> i32 {
    runtime(&"rocshmem_team_n_pes").team(team).map_or(-1, |group| group.size() as i32)
}

#[unsafe(no_mangle)]
extern "C" fn ferrywire_rocshmem_team_translate_pe(from: usize, member: i32, to: usize) -> i32 {
    let runtime = runtime(&"rocshmem_team_translate_pe");
    let rank = runtime.team(from).and_then(|from| from.members().rank_of(member as usize));
    let translated = || runtime.team(to)?.members().member_of(rank?);
    translated().map_or(-1, |member| member as i32)
}

#[unsafe(no_mangle)]
extern "C" fn ferrywire_rocshmem_team_split_strided(
    parent: usize,
    start: i32,
    stride: i32,
    size: i32,
    team: &mut usize,
) -> i32 {
    let call = &"rocshmem_team_split_strided";
    let runtime = runtime(call);
    *team = 0;
    let made = group(runtime, parent).and_then(|parent| {
        let members = parent.members().subset(start as usize, stride as isize, size as usize)?;
        runtime.split(&parent, members)
    });
    match made {
        Err(error) if error.kind() == ErrorKind::PeerLost => fail(call, error),
        made => status(call, made.map(|made| *team = made.unwrap_or(0))),
    }
}

#[unsafe(no_mangle)]
extern "C" fn ferrywire_rocshmem_team_destroy(team: usize) {
    let call = &"rocshmem_team_destroy";
    runtime(call).destroy_team(team).or_end(call);
}

fn group(runtime: &Runtime<'_>, team: usize) -> Result<Group> {
    runtime.team(team).ok_or_else(|| invalid("the team is invalid, or is destroyed already"))
}

/// The runtime and the team of a collective.
fn enter(call: Call, team: usize) -> (&'static Runtime<'static>, Group) {
    let runtime = runtime(call);
    (runtime, runtime.check().and_then(|()| group(runtime, team)).or_end(call))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ferrywire_rocshmem_broadcast(
    team: usize,
    dest: usize,
    source: usize,
    len: usize,
    root: i32,
) {
    let call = &"rocshmem_broadcast";
    let (runtime, group) = enter(call, team);
    let [dest, source] = on_host(runtime, [dest, source]);
    // SAFETY: as the program vouches.
    unsafe { runtime.pe().broadcast(&group, dest, source, len, root as usize) }.or_end(call);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ferrywire_rocshmem_reduce(
    team: usize,
    dest: usize,
    source: usize,
    count: usize,
    size: usize,
    combine: Combine,
) {
    let call = &"rocshmem_reduce";
    let (runtime, group) = enter(call, team);
    let [dest, source] = on_host(runtime, [dest, source]);
    // SAFETY: as the program vouches.
    unsafe { runtime.pe().reduce(&group, dest, source, count, size, combine) }.or_end(call);
}
