//! Providers on libibverbs. `docs/transports.md` and `docs/internals.md` describe them.
//!
//! From the bottom up: [`sys`] and `library` bind the library; `device`, `ports`, `pinning` and
//! `pair` own its objects; `region` decides how memory is registered; `setup` and `endpoint` connect
//! and run a queue pair, whose data path is a `Queues`; `rc` and [`uc`] make links of that.
//! `keeper` is the thread for what is too slow for a link's turn.

mod buffers;
mod chores;
mod data_direct;
mod device;
mod diagnosis;
mod doorbell;
mod driver;
mod ece;
mod endpoint;
mod fork;
mod inspect;
mod keeper;
mod keys;
mod library;
pub mod mlx5;
mod object;
mod pair;
mod payload;
mod pinning;
mod ports;
mod provider;
mod queues;
mod rc;
mod region;
mod scratch;
mod setup;
pub mod sys;
pub mod uc;

use std::sync::Arc;

use crate::{Error, ErrorKind, Options, Result, Transport};
pub use data_direct::DataDirectFunctions;
use driver::DriverQueues;
pub use inspect::{Extras, Inspection, Obstacle, extras, inspect};
pub use library::Library;
use provider::Provider;
use rc::ReliableLink;
use uc::UnreliableLink;

pub fn open(name: &str, options: &Options) -> Result<Arc<dyn Transport>> {
    open_on(None, name, options)
}

/// Opens a provider on a library other than the process's.
///
/// # Safety
/// The functions behave as libibverbs' do.
pub unsafe fn open_with(
    library: Library,
    name: &str,
    options: &Options,
) -> Result<Arc<dyn Transport>> {
    open_on(Some(library), name, options)
}

fn open_on(library: Option<Library>, name: &str, options: &Options) -> Result<Arc<dyn Transport>> {
    match name {
        "rc" => Provider::<ReliableLink<DriverQueues>>::open(library, options),
        "uc" => Provider::<UnreliableLink>::open(library, options),
        "mlx5" => Provider::<ReliableLink<mlx5::DirectQueues>>::open(library, options),
        _ => Err(Error::new(ErrorKind::Absent, format!("{name} is not a verbs provider"))),
    }
}
