//! The whole job, as one rank sees it.

use std::fmt;

use crate::raw::{Config, Context, Group, Pe};
use crate::team::InUse;
use crate::{Element, Result, Symmetric, Team};

/// This process's membership of the job. Dropping it without [`World::leave`] counts as dying.
pub struct World {
    pub(crate) pe: Pe,
    pub(crate) context: Context,
    /// For the team of all ranks.
    pub(crate) in_use: InUse,
}

impl World {
    /// Collective. Meets the other ranks, with a heap of `SHMEM_SYMMETRIC_SIZE` bytes (256 MiB if
    /// unset). A process may join again once it has left.
    pub fn join() -> Result<Self> {
        let pe = Pe::join(Config::from_environment()?)?;
        Ok(Self { pe, context: Context::new(), in_use: InUse::default() })
    }

    /// This process's number, from 0.
    pub fn rank(&self) -> usize {
        self.pe.rank()
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.pe.size()
    }

    /// The team of all ranks.
    pub fn team(&self) -> Team<'_> {
        Team::new(self, self.pe.world().clone(), self.in_use.clone())
    }

    /// Collective. An array of `len` zeroes on every rank.
    pub fn allocate<T: Element>(&self, len: usize) -> Result<Symmetric<'_, T>> {
        Symmetric::allocate(self, len, 1)
    }

    /// Collective. As [`World::allocate`], at a multiple of `alignment` bytes on every rank. That
    /// is a power of two, up to the heap's size.
    pub fn allocate_aligned<T: Element>(
        &self,
        len: usize,
        alignment: usize,
    ) -> Result<Symmetric<'_, T>> {
        Symmetric::allocate(self, len, alignment)
    }

    /// Returns once this rank's earlier puts have landed.
    pub fn quiet(&self) -> Result<()> {
        self.context.quiet(&self.pe)
    }

    /// Collective. Completes this rank's puts, waits for the others, and closes the connections.
    pub fn leave(&self) -> Result<()> {
        let _call = self.in_use.claim()?;
        self.quiet()?;
        self.pe.leave()
    }

    pub(crate) fn barrier(&self, group: &Group) -> Result<()> {
        self.quiet()?;
        self.pe.sync(group)
    }
}

impl fmt::Debug for World {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("World").field("rank", &self.rank()).field("size", &self.size()).finish()
    }
}
