//! Regions as the engine holds them: this process's, its peers', and lists of blocks in them.

mod allocations;
mod batch;
mod coverage;
mod directory;
mod failure;
mod file;
mod gpu;
mod leases;
mod loans;
mod local;
mod names;
mod remote;
mod runs;
mod turns;

pub(crate) use allocations::Allocations;
pub(crate) use batch::{Batch, measure};
pub(crate) use coverage::Coverage;
pub(crate) use directory::Directory;
pub(crate) use failure::CopyFailure;
pub(crate) use file::check_alignment;
pub(crate) use gpu::BufferBudget;
pub(crate) use leases::{Holder, LeaseCore, Leased, OpenLeases};
pub(crate) use loans::{Loan, Loans, Scope};
#[cfg(test)]
pub(crate) use local::RegionFile;
pub(crate) use local::{Owner, RegionCore, fits, host_memory, misaligned, out_of_range, try_copy};
pub use names::secret_name;
pub(crate) use remote::RemoteCore;
pub(crate) use runs::Runs;
pub(crate) use turns::{Keeper, Keepers, PeersTurn};
