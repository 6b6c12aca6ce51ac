//! Turns a symmetric address and a rank into memory here, or into a region of a peer.

use std::sync::OnceLock;
use std::sync::atomic::Ordering;

use ferrywire::{Error, Peer, Region, RemoteRegion, Result, Transfer};

use super::segments::{GPU_HEAP, HEAP, SymmetricOffset};
use super::{Pe, invalid};

/// The connection to one rank and its regions, made on first use.
#[derive(Default)]
pub(super) struct RankLink(OnceLock<(Peer, Box<[OnceLock<RemoteRegion>]>)>);

impl RankLink {
    pub fn peer(&self) -> Option<&Peer> {
        self.0.get().map(|route| &route.0)
    }
}

pub(super) enum Target<'a> {
    /// In this address space. It may be this rank's own heap on a GPU.
    Mapped(*mut u8),
    Remote(Remote<'a>),
}

pub struct Remote<'a> {
    pub peer: &'a Peer,
    pub region: &'a RemoteRegion,
    pub offset: u64,
}

impl Pe {
    /// The quick case of [`Pe::target`]: a heap that is mapped already.
    ///
    /// Stores skip the window's gate. It exists so that an owner can close a region and reuse the
    /// memory; a heap is closed only after every rank has left, and `shmem_ptr` hands out the
    /// same addresses anyway.
    #[inline(always)]
    pub fn mapped(&self, address: *const u8, len: usize, rank: usize) -> Option<*mut u8> {
        let offset = (address as usize).wrapping_sub(self.heap_base);
        let fits = len <= self.heap_len.checked_sub(offset)?;
        let heap = self.heaps.get(rank)?.load(Ordering::Acquire);
        (fits && !heap.is_null()).then(|| heap.wrapping_add(offset))
    }

    pub(super) fn target(&self, address: *const u8, len: usize, rank: usize) -> Result<Target<'_>> {
        if let Some(memory) = self.mapped(address, len, rank) {
            return Ok(Target::Mapped(memory));
        }
        self.check_rank(rank)?;
        let location = (self.segments.locate(address, len))
            .ok_or_else(|| not_symmetric(address, len, &format!(" for rank {rank}")))?;
        if rank == self.rank() {
            return Ok(Target::Mapped(address.cast_mut()));
        }
        let remote = self.remote(location, rank)?;
        Ok(self.mapped(address, len, rank).map_or(Target::Remote(remote), Target::Mapped))
    }

    pub(super) fn remote(&self, location: SymmetricOffset, rank: usize) -> Result<Remote<'_>> {
        let (peer, regions) = get_or_try_init(&self.links[rank].0, || {
            Ok((
                self.job().any_peer(rank)?,
                self.segments.0.iter().map(|_| OnceLock::new()).collect(),
            ))
        })?;
        let name = self.segments.0[location.segment].region.name();
        let region = get_or_try_init(&regions[location.segment], || {
            peer.region(name).map_err(|error| self.failed(rank, error))
        })?;
        if location.segment == HEAP
            && let Some(window) = region.window().filter(|w| w.len() >= self.heap_len as u64)
            && let Some(address) = window.keep()
        {
            // `region` keeps the window mapped for as long as `self` lives.
            self.heaps[rank].store(address, Ordering::Release);
        }
        Ok(Remote { peer, region, offset: location.offset as u64 })
    }

    /// `rank`'s copy of a symmetric object, if loads and stores reach it: the CPU's or, for an
    /// object on a GPU, those of this rank's GPU.
    pub fn pointer(&self, address: *const u8, rank: usize) -> Result<Option<*mut u8>> {
        let near = rank == self.rank() || self.job().shares_host(rank);
        let Some(location) = self.segments.locate(address, 1).filter(|_| near) else {
            return Ok(None);
        };
        Ok(match (self.target(address, 1, rank)?, &self.gpu) {
            (Target::Mapped(memory), _) => Some(memory),
            (Target::Remote(remote), Some(gpu)) if location.segment == GPU_HEAP => {
                gpu.map(rank, remote.region).map(|base| base.wrapping_add(location.offset))
            }
            _ => None,
        })
    }

    /// The [`pointer`](Self::pointer) to the base of `rank`'s heap.
    pub fn mapped_heap(&self, rank: usize) -> Result<Option<*mut u8>> {
        self.pointer(self.heap().base(), rank)
    }

    /// The base of another rank's heap, for the engine's transfers.
    pub fn remote_heap(&self, rank: usize) -> Result<Remote<'_>> {
        self.check_rank(rank)?;
        self.remote(self.heap_location(), rank)
    }

    /// The region that holds this rank's heap, and the offset of its base there.
    pub fn heap_region(&self) -> (&Region, u64) {
        let SymmetricOffset { segment, offset } = self.heap_location();
        (&self.segments.0[segment].region, offset as u64)
    }

    fn heap_location(&self) -> SymmetricOffset {
        let segment = if self.gpu.is_some() { GPU_HEAP } else { HEAP };
        SymmetricOffset {
            segment,
            offset: self.heap().base().addr() - self.segments.0[segment].base,
        }
    }

    pub fn is_symmetric(&self, address: *const u8, len: usize) -> bool {
        self.segments.locate(address, len).is_some()
    }

    pub(super) fn location(&self, address: *const u8, len: usize) -> Result<SymmetricOffset> {
        self.segments.locate(address, len).ok_or_else(|| not_symmetric(address, len, ""))
    }

    /// An empty range is always valid.
    pub(super) fn check_symmetric(&self, address: *const u8, len: usize) -> Result<()> {
        if len == 0 { Ok(()) } else { self.location(address, len).map(drop) }
    }

    pub(super) fn check_rank(&self, rank: usize) -> Result<()> {
        if rank < self.size() {
            return Ok(());
        }
        Err(invalid(format!("there is no rank {} in a job of {}", rank as isize, self.size())))
    }

    pub(super) fn check_routes(&self) -> Result<()> {
        self.job().check()?;
        let error = |(rank, route): (_, &RankLink)| Some(self.failed(rank, route.peer()?.error()?));
        self.links.iter().enumerate().find_map(error).map_or(Ok(()), Err)
    }

    /// Waits for a transfer that was just submitted.
    pub(super) fn finish(&self, rank: usize, submitted: Result<Transfer>) -> Result<u64> {
        submitted.and_then(|transfer| transfer.wait()).map_err(|error| self.failed(rank, error))
    }

    #[cold]
    pub fn failed(&self, rank: usize, error: Error) -> Error {
        self.job().explain(Error::new(error.kind(), format!("rank {rank}: {error}")))
    }
}

#[cold]
fn not_symmetric(address: *const u8, len: usize, target: &str) -> Error {
    invalid(format!(
        "address {address:p} ({len} bytes){target} is not symmetric: it is not within the \
         symmetric heap or the executable's global and static variables"
    ))
}

/// Threads that race each make a value, and one is kept.
fn get_or_try_init<T>(cell: &OnceLock<T>, make: impl FnOnce() -> Result<T>) -> Result<&T> {
    match cell.get() {
        Some(value) => Ok(value),
        None => make().map(|value| cell.get_or_init(|| value)),
    }
}
