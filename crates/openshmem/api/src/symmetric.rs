//! An array that every rank has a copy of.

use std::fmt;
use std::marker::PhantomData;
use std::sync::atomic::{AtomicU64, Ordering};

use ferrywire::Atomic;
use ferrywire_sys::copy::copy;

use crate::raw::{Return, Signal, invalid};
use crate::{AtomicOp, Element, Result, World};

/// An array on the symmetric heap. Other ranks may write it at any time, so it is read and written
/// by copying, this rank's own copy included. Dropping it keeps the memory until the world ends.
pub struct Symmetric<'w, T> {
    world: &'w World,
    address: usize,
    len: usize,
    element: PhantomData<T>,
}

impl<'w, T: Element> Symmetric<'w, T> {
    pub(crate) fn allocate(world: &'w World, len: usize, alignment: usize) -> Result<Self> {
        let _call = world.in_use.claim()?;
        let bytes = world.pe.heap().array_len(len, size_of::<T>())?;
        let block = world.pe.heap().allocate(bytes.max(1), alignment)?;
        // SAFETY: the block was just allocated with this length.
        unsafe { block.write_bytes(0, bytes) };
        world.barrier(world.pe.world())?;
        Ok(Self { world, address: block as usize, len, element: PhantomData })
    }

    /// Collective. Gives the memory back.
    pub fn free(self) -> Result<()> {
        let _call = self.world.in_use.claim()?;
        self.world.barrier(self.world.pe.world())?;
        self.world.pe.heap().free(self.address as *mut u8)
    }

    /// The address of this rank's copy, for code outside Rust. Other ranks may write there.
    pub fn as_ptr(&self) -> *mut T {
        self.address as *mut T
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Writes `values` into `rank`'s copy from index `at`. Another rank has them after the next
    /// [`World::quiet`] or barrier; this rank has them at once.
    pub fn put(&self, rank: usize, at: usize, values: &[T]) -> Result<()> {
        let to = self.span(at, values.len())?;
        let World { pe, context, .. } = self.world;
        let from = values.as_ptr().cast();
        let len = size_of_val(values);
        // SAFETY: `to` lies in this array, and the slice is not needed after the call.
        unsafe { pe.put(context, to, from, len, rank, Return::WhenReusable) }
    }

    /// As [`Symmetric::put`], then applies `op` to `signal`'s word at an index on the same rank.
    /// Whoever sees that word change sees the values.
    pub fn put_signal(
        &self,
        rank: usize,
        at: usize,
        values: &[T],
        (signal, index): (&Symmetric<'w, u64>, usize),
        op: AtomicOp,
    ) -> Result<()> {
        let to = self.span(at, values.len())?;
        let World { pe, context, .. } = self.world;
        let from = values.as_ptr().cast();
        let len = size_of_val(values);
        let signal = Signal { word: signal.span(index, 1)?, op };
        // SAFETY: as in `put`; the word lies in its array.
        unsafe { pe.put_signal(context, to, from, len, signal, rank, Return::WhenReusable) }
    }

    /// Fills `into` from `rank`'s copy, from index `at`.
    pub fn get(&self, rank: usize, at: usize, into: &mut [T]) -> Result<()> {
        let from = self.span(at, into.len())?;
        let World { pe, context, .. } = self.world;
        let len = size_of_val(into);
        let to = into.as_mut_ptr().cast();
        // SAFETY: the transfer has ended when the call returns, and any bits are a `T`.
        unsafe { pe.get(context, to, from, len, rank, Return::WhenReusable) }
    }

    /// This rank's copy as it is now.
    pub fn to_vec(&self) -> Vec<T> {
        let mut values = vec![T::default(); self.len];
        let len = size_of_val(&values[..]);
        // SAFETY: both hold `len` bytes, and any bits are a `T`.
        unsafe { copy(self.address as *const u8, values.as_mut_ptr().cast(), len) };
        values
    }

    /// The address of `count` elements from index `at`, if the array holds them.
    pub(crate) fn span(&self, at: usize, count: usize) -> Result<*mut u8> {
        let len = self.len;
        if at.checked_add(count).is_none_or(|end| end > len) {
            return Err(invalid(format!("{count} elements at {at} do not fit an array of {len}")));
        }
        Ok((self.address + at * size_of::<T>()) as *mut u8)
    }
}

impl Symmetric<'_, u64> {
    /// Applies `op` to the word at index `at` on `rank`, and returns its old value. This is atomic
    /// against every rank, whatever transports they use.
    pub fn atomic(&self, rank: usize, at: usize, op: AtomicOp) -> Result<u64> {
        // SAFETY: the word lies in this array.
        unsafe { self.world.pe.fetch_atomic(self.span(at, 1)?, Atomic::u64(op), rank) }
    }

    /// Waits until this rank's word at index `at` satisfies `condition`, and returns it.
    /// Fails, naming them, if ranks have left and all the others wait in vain too.
    pub fn wait_until(&self, at: usize, mut condition: impl FnMut(u64) -> bool) -> Result<u64> {
        // SAFETY: the word lies in this array, which is aligned and outlives the call.
        let word = unsafe { AtomicU64::from_ptr(self.span(at, 1)?.cast()) };
        self.world.pe.wait_for(|| Some(word.load(Ordering::Acquire)).filter(|&now| condition(now)))
    }
}

impl<T> fmt::Debug for Symmetric<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Symmetric").field("len", &self.len).finish_non_exhaustive()
    }
}
