//! The table of routes: how the bytes of a transfer travel, and how an atomic does.

use ferrywire_transport::Direction;

use crate::atomic::Atomic;
use crate::memory::RemoteCore;

/// The most that a submitting call copies itself.
const DIRECT_BYTES: u64 = 256 << 10;
/// The most payload in one ordered frame, and the most blocks.
pub const EAGER_BYTES: u64 = 16 << 10;
const EAGER_BLOCKS: usize = 256;
/// A NIC takes about as long for a request as for this many bytes.
const FRAGMENT: u64 = 2 << 10;
/// With fewer fragments, two kernels and a round trip cost more than their requests.
const MANY_FRAGMENTS: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// Disks fill and empty buffers, in steps, and those take one of the other routes.
    File,
    /// The caller copies through the peer's mapping, and the session never hears of it.
    Direct,
    /// The copier does so, in steps.
    Mapped,
    /// The copier packs them into a GPU buffer of the peer's, or the peer does, in steps.
    Packed,
    /// One ordered frame holds the bytes and what follows them.
    Fused,
    /// A NIC moves them.
    Native,
    /// Frames on a stream, straight from or into the region.
    Stream,
    /// Frames on a stream, once the copier has gathered the bytes.
    Staged,
}

/// What the choice rests on.
#[derive(Clone, Copy)]
pub struct Facts {
    pub direction: Direction,
    pub bytes: u64,
    pub blocks: usize,
    /// A notification, or a signal that travels in a frame, follows the bytes.
    pub has_follow_up: bool,
    /// One of the regions is a file.
    pub has_file: bool,
    /// This process maps the remote region.
    pub is_mapped: bool,
    /// The local region is on a GPU or in a mapped file.
    pub needs_staging: bool,
    pub is_local_on_device: bool,
    /// The remote region is on a GPU, whose owner would have to call its driver.
    pub is_remote_on_device: bool,
    /// A working rail's NIC has both regions registered.
    pub is_registered: bool,
    /// The peer can lend GPU buffers, and that has not failed for this transfer.
    pub may_pack: bool,
    /// The peer is on this host, so its buffers can be mapped.
    pub is_same_host: bool,
}

/// A transfer asks as it is submitted, and as it starts. If it is left to the rails, each of its
/// chunks asks again, since rails come and go.
#[inline]
pub fn route(facts: Facts) -> Route {
    use Direction::Write;
    match facts {
        Facts { has_file: true, .. } => Route::File,
        Facts {
            is_mapped: true,
            bytes: ..=DIRECT_BYTES,
            is_local_on_device: false,
            is_remote_on_device: false,
            ..
        } => Route::Direct,
        Facts { is_mapped: true, .. } => Route::Mapped,
        Facts { may_pack: true, is_local_on_device: true, is_remote_on_device: true, .. }
            if facts.is_same_host || (facts.is_registered && is_fragmented(facts)) =>
        {
            Route::Packed
        }
        Facts {
            direction: Write,
            has_follow_up: true,
            needs_staging: false,
            is_remote_on_device: false,
            bytes: 1..=EAGER_BYTES,
            blocks: ..=EAGER_BLOCKS,
            ..
        } => Route::Fused,
        Facts { is_registered: true, .. } => Route::Native,
        Facts { direction: Write, needs_staging: true, .. } => Route::Staged,
        _ => Route::Stream,
    }
}

fn is_fragmented(facts: Facts) -> bool {
    facts.blocks >= MANY_FRAGMENTS && facts.bytes < facts.blocks as u64 * FRAGMENT
}

/// For a word that this process does not map.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AtomicRoute {
    /// An ordered frame, for the owner's CPU to apply.
    Framed,
    /// A post by which the owner's NIC adds this much.
    Native(u64),
}

/// The region's owner has chosen, and [`RemoteCore::check_word`] has refused what a NIC cannot do.
#[inline]
pub fn atomic_route(remote: &RemoteCore, atomic: Atomic) -> AtomicRoute {
    let addend = remote.description.atomic_ports.as_ref().and_then(|_| atomic.addend());
    addend.map_or(AtomicRoute::Framed, AtomicRoute::Native)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_row_starts_and_ends_where_the_manual_says() {
        let plain = Facts {
            direction: Direction::Write,
            bytes: 16 << 10,
            blocks: 256,
            has_follow_up: false,
            has_file: false,
            is_mapped: false,
            needs_staging: false,
            is_remote_on_device: false,
            is_local_on_device: false,
            is_registered: false,
            may_pack: true,
            is_same_host: false,
        };
        let mapped = Facts { is_mapped: true, is_registered: true, has_follow_up: true, ..plain };
        let followed = Facts { has_follow_up: true, is_registered: true, ..plain };
        let on_gpu = Facts { needs_staging: true, ..plain };
        let gpus = Facts { is_local_on_device: true, is_remote_on_device: true, ..on_gpu };
        let rows = Facts { is_registered: true, blocks: 512, bytes: 512 * 2047, ..gpus };
        for (facts, expected) in [
            (Facts { is_mapped: true, bytes: 8, ..gpus }, Route::Mapped),
            (Facts { is_same_host: true, ..gpus }, Route::Packed),
            (Facts { is_same_host: true, may_pack: false, ..gpus }, Route::Staged),
            (rows, Route::Packed),
            (Facts { blocks: 511, bytes: 511, ..rows }, Route::Native),
            (Facts { bytes: 512 * 2048, ..rows }, Route::Native),
            (Facts { is_registered: false, ..rows }, Route::Staged),
            (Facts { bytes: 256 << 10, ..mapped }, Route::Direct),
            (Facts { bytes: (256 << 10) + 1, ..mapped }, Route::Mapped),
            (followed, Route::Fused),
            (Facts { bytes: (16 << 10) + 1, ..followed }, Route::Native),
            (Facts { blocks: 257, ..followed }, Route::Native),
            (Facts { direction: Direction::Read, ..followed }, Route::Native),
            (Facts { needs_staging: true, ..followed }, Route::Native),
            (Facts { is_remote_on_device: true, ..followed }, Route::Native),
            (Facts { has_follow_up: true, ..on_gpu }, Route::Staged),
            (Facts { direction: Direction::Read, ..on_gpu }, Route::Stream),
            (Facts { has_file: true, ..mapped }, Route::File),
            (plain, Route::Stream),
        ] {
            assert_eq!(route(facts), expected);
        }
    }
}
