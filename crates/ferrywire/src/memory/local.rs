//! A region's memory, as the engine reads and writes it.

use std::sync::{Arc, Mutex, OnceLock, RwLock};

use ferrywire_sys::Gate;
use ferrywire_sys::checked_copy::{self, Suspect};
use ferrywire_sys::copy::{copy, copy_in_order, prefetch};
use ferrywire_sys::file::File;
use ferrywire_sys::sync::{lock, read};
use ferrywire_transport::{self as transport, Memory, Move, Registration, Span};

use super::coverage::Coverage;
use crate::atomic::Atomic;
use crate::error::{Error, Result};
use crate::wire::control::FileShape;
use crate::wire::frame::Piece;

/// Who keeps a region's memory alive.
pub(crate) enum Owner {
    /// The caller, until the region is closed.
    Caller,
    /// This value, or the memory's own segment.
    Engine(#[expect(dead_code, reason = "kept for its Drop")] Box<dyn Send + Sync>),
    /// The region of which it is a view.
    Region(Arc<RegionCore>),
}

pub(crate) struct RegionCore {
    /// Never used twice by one engine.
    pub id: u64,
    pub name: String,
    /// Whether peers can look it up.
    pub is_published: bool,
    /// Closed with the region. Copies made outside a connection's lock pass through it.
    gate: Gate,
    /// One for each of the engine's providers. Declared first, to be dropped before the memory.
    pub registrations: RwLock<Vec<Option<Box<dyn Registration>>>>,
    /// One for each of those registrations.
    pub coverage: OnceLock<Vec<Option<Coverage>>>,
    pub memory: Memory,
    pub owner: Owner,
    /// The engine made it for one operation, so it counts as queued work.
    pub is_copy: bool,
    /// Its pages can vanish with their file, so only the kernel may touch them.
    pub is_file_backed: bool,
    /// Host memory that [`Self::scatter`] fills in ascending order.
    pub lands_in_order: bool,
    /// Set if it is a file, and has no memory. A view leaves it to its whole.
    pub file: Option<Box<RegionFile>>,
}

pub(crate) struct RegionFile {
    pub shape: FileShape,
    /// `None` once the region is closed.
    pub open: Mutex<Option<Arc<File>>>,
}

/// A copy of such a length ends before the hardware has learnt to fetch ahead.
const PREFETCHED: std::ops::RangeInclusive<usize> = 1024..=16 << 10;

/// GPU words are updated by copying out and in, which only a lock makes atomic.
static DEVICE_ATOMICS: Mutex<()> = Mutex::new(());

pub(crate) fn host_memory(address: *mut u8, len: u64) -> Memory {
    Memory {
        address: address.expose_provenance(),
        len,
        writable: false,
        locally_writable: true,
        nic_atomics: false,
        segment: None,
        device: None,
    }
}

/// A copy whose size the caller chose, so a shortage is an error and not an abort.
#[inline]
pub(crate) fn try_copy(bytes: &[u8]) -> Result<Vec<u8>> {
    let mut copy = Vec::new();
    let len = bytes.len();
    copy.try_reserve_exact(len)
        .map_err(|_| Error::out_of_memory(format!("a copy of {len} bytes")))?;
    copy.extend_from_slice(bytes);
    Ok(copy)
}

/// Whether `len` bytes at `offset` lie within `size` bytes.
#[inline]
pub(crate) fn fits(offset: u64, len: u64, size: u64) -> bool {
    offset <= size && len <= size - offset
}

impl RegionCore {
    pub fn new(id: u64, name: &str, memory: Memory, owner: Owner) -> Self {
        let (registrations, coverage) = Default::default();
        Self {
            id,
            name: name.to_owned(),
            is_published: false,
            gate: Gate::new(),
            registrations,
            coverage,
            memory,
            owner,
            is_copy: false,
            is_file_backed: false,
            lands_in_order: false,
            file: None,
        }
    }

    /// An unnamed region for part of this one, which it keeps alive.
    pub fn view(self: &Arc<Self>, id: u64, offset: u64, len: u64) -> Arc<Self> {
        let memory =
            Memory { device: self.memory.device.clone(), ..host_memory(self.at(offset), len) };
        let view = Self::new(id, "", memory, Owner::Region(self.clone()));
        Arc::new(Self { is_file_backed: self.is_file_backed, ..view })
    }

    /// A view of all of it with the same rights, which can be withdrawn apart from it.
    pub fn leased_view(self: &Arc<Self>, id: u64) -> Arc<Self> {
        let view = Self::new(id, "", self.memory.clone(), Owner::Region(self.clone()));
        let Self { is_file_backed, lands_in_order, .. } = **self;
        Arc::new(Self { is_file_backed, lands_in_order, ..view })
    }

    /// The region of which it is a view, or itself.
    #[inline]
    pub fn whole(&self) -> &Self {
        if let Owner::Region(whole) = &self.owner { whole } else { self }
    }

    /// Whether it is the region with this id, or a view of that.
    pub fn lies_in(&self, id: u64) -> bool {
        self.id == id || self.whole().id == id
    }

    #[inline]
    pub fn gate(&self) -> &Gate {
        &self.whole().gate
    }

    /// An unnamed region holding a copy of `bytes`.
    pub fn copy_of(id: u64, bytes: &[u8]) -> Result<Arc<Self>> {
        let mut bytes = try_copy(bytes)?;
        let memory = host_memory(bytes.as_mut_ptr(), bytes.len() as u64);
        let copy = Self::new(id, "", memory, Owner::Engine(Box::new(bytes)));
        Ok(Arc::new(Self { is_copy: true, ..copy }))
    }

    #[inline]
    pub fn at(&self, offset: u64) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.memory.address + offset as usize)
    }

    #[inline]
    pub fn span(&self, (offset, len): Piece) -> Span {
        Span { address: self.at(offset), len: len as usize }
    }

    /// `None` unless that provider has registered it.
    #[inline]
    pub fn coverage(&self, provider: usize) -> Option<&Coverage> {
        self.coverage.get()?.get(provider)?.as_ref()
    }

    /// Registers it on one more port. That may take long, and closing it waits meanwhile.
    pub fn extend(&self, provider: usize, port: usize) {
        let Some(coverage) = self.coverage(provider).filter(|it| it.may_extend(port)) else {
            return;
        };
        let registrations = read(&self.registrations);
        let extended = registrations.get(provider).and_then(|it| Some(it.as_ref()?.extend(port)));
        if let Some(Err(cause)) = &extended {
            tracing::warn!("a further NIC cannot register the region {:?}: {cause}", self.name);
        }
        coverage.extended(port, matches!(extended, Some(Ok(()))));
    }

    pub fn closed_error(&self) -> Error {
        Error::closed(format!("the region {:?} is closed", self.whole().name))
    }

    /// Copies pieces of the region, end to end, to `to`.
    ///
    /// # Safety
    /// The pieces are in range, the memory is alive, and `to` has room for them all.
    #[inline]
    pub unsafe fn gather(
        &self,
        pieces: impl Iterator<Item = Piece>,
        to: *mut u8,
    ) -> transport::Result<()> {
        let moves = self.moves(pieces, to);
        // SAFETY: the caller's contract.
        unsafe { self.copy_all(moves, Suspect::Source) }
    }

    /// Copies from `from` into pieces of the region.
    ///
    /// # Safety
    /// The pieces are in range, the memory is alive and writable, and `from` holds them all.
    #[inline]
    pub unsafe fn scatter(
        &self,
        pieces: impl Iterator<Item = Piece>,
        from: *const u8,
    ) -> transport::Result<()> {
        let moves = self.moves(pieces, from.cast_mut());
        if self.lands_in_order {
            // SAFETY: the caller's contract.
            moves.for_each(|(here, there, len)| unsafe { copy_in_order(there, here, len) });
            return Ok(());
        }
        // SAFETY: the caller's contract.
        unsafe {
            self.copy_all(moves.map(|(here, there, len)| (there, here, len)), Suspect::Destination)
        }
    }

    /// Appends pieces of the region, `total` bytes in all, to `buffer`.
    ///
    /// # Safety
    /// The pieces are in range and add up to `total`, and the memory is alive.
    #[inline]
    pub unsafe fn append(
        &self,
        pieces: impl Iterator<Item = Piece>,
        total: u64,
        buffer: &mut Vec<u8>,
    ) -> transport::Result<()> {
        buffer.reserve(total as usize);
        // SAFETY: the room is reserved, and `gather` fills all of it or fails.
        unsafe {
            self.gather(pieces, buffer.as_mut_ptr().add(buffer.len()))?;
            buffer.set_len(buffer.len() + total as usize);
        }
        Ok(())
    }

    /// Pairs each piece's address with its place in a packed buffer.
    #[inline]
    fn moves(
        &self,
        pieces: impl Iterator<Item = Piece>,
        packed: *mut u8,
    ) -> impl Iterator<Item = (*mut u8, *mut u8, usize)> {
        let (base, mut next) = (self.at(0), packed);
        pieces.map(move |(offset, len)| {
            let there = next;
            next = next.wrapping_add(len as usize);
            (base.wrapping_add(offset as usize), there, len as usize)
        })
    }

    /// `side` is the side of the moves that lies in this region.
    #[inline]
    unsafe fn copy_all(
        &self,
        moves: impl Iterator<Item = (*mut u8, *mut u8, usize)>,
        side: Suspect,
    ) -> transport::Result<()> {
        if !self.needs_staging() {
            // SAFETY: the contract of `gather` or `scatter`.
            moves.for_each(|(from, to, len)| unsafe {
                if PREFETCHED.contains(&len) {
                    (0..len).step_by(64).for_each(|offset| prefetch(from.add(offset)));
                }
                copy(from, to, len)
            });
            return Ok(());
        }
        let moves = moves.filter(|&(_, _, len)| len > 0).map(|(from, to, len)| Move {
            from: from.expose_provenance(),
            to: to.expose_provenance(),
            len,
        });
        let (from, to) = match side {
            Suspect::Source => (transport::Place::Device, transport::Place::Pageable),
            _ => (transport::Place::Pageable, transport::Place::Device),
        };
        // SAFETY: the contract of `gather` or `scatter`.
        unsafe {
            match &self.memory.device {
                Some(device) => device.copy(&moves.collect::<Vec<_>>(), from, to),
                None => checked_copy::copy(moves, side),
            }
        }
    }

    /// Whether links must not be given its addresses, as the CPU cannot safely touch them.
    #[inline]
    pub fn needs_staging(&self) -> bool {
        self.memory.device.is_some() || self.is_file_backed
    }

    /// Whether an atomic's word is in range and aligned.
    pub fn holds_word(&self, offset: u64, atomic: Atomic) -> bool {
        let width = u64::from(atomic.width);
        fits(offset, width, self.memory.len)
            && self.at(offset).addr().is_multiple_of(width as usize)
    }

    /// # Safety
    /// [`Self::holds_word`] holds, and the memory is alive, and writable if the atomic writes.
    pub unsafe fn apply(&self, offset: u64, atomic: Atomic) -> transport::Result<u64> {
        if self.is_file_backed {
            checked_copy::probe_word(self.at(offset).expose_provenance(), atomic.writes())?;
        }
        if self.memory.device.is_none() {
            // SAFETY: the caller's contract.
            return Ok(unsafe { atomic.apply(self.at(offset)) });
        }
        let _alone = lock(&DEVICE_ATOMICS);
        let mut word = 0u64;
        let (word, piece) = ((&raw mut word).cast::<u8>(), [(offset, u64::from(atomic.width))]);
        // SAFETY: the caller's contract, and `word` is aligned and wide enough.
        unsafe {
            self.gather(piece.into_iter(), word)?;
            let old = atomic.apply(word);
            if atomic.writes() {
                self.scatter(piece.into_iter(), word)?;
            }
            Ok(old)
        }
    }
}

#[cold]
pub(crate) fn out_of_range(offset: u64, len: u64, name: &str, size: u64) -> Error {
    Error::invalid(format!(
        "{len} bytes at offset {offset} are out of range for the region {name:?} of {size} bytes"
    ))
}

#[cold]
pub(crate) fn misaligned(offset: u64, atomic: Atomic, name: &str) -> Error {
    let width = atomic.width;
    Error::invalid(format!(
        "offset {offset} of the region {name:?} is not aligned to {width} bytes"
    ))
}
