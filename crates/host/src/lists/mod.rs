//! Device lists as people type them.
//!
//! [`DeviceList`] is ferrywire's own grammar. Each function here reads another project's, and
//! resolves it against a host to a [`DeviceList`], whose `to_string()` suits the `devices` setting.

mod exact;
mod maps;
mod nccl;
mod own;

pub use exact::{mooncake_filter, mori, rocshmem, ucx};
pub use maps::{device_map_file, device_name};
pub use nccl::{nccl, nccl_interfaces};
pub use own::DeviceList;

use crate::text::{items, unquote};
use crate::{Error, Host, Result};
use own::Item;

/// What a list means on one host.
#[derive(Clone, Debug, Default)]
pub struct Resolved {
    /// Empty if the list leaves the choice to ferrywire.
    pub devices: DeviceList,
    /// Network interfaces that the list names, which mean TCP.
    pub interfaces: Vec<String>,
    /// Where the list probably does not mean what its author thinks.
    pub warnings: Vec<String>,
}

/// Drops, with a warning, the items that this host lacks, as the grammars' owners do.
fn resolve(list: DeviceList, host: &Host) -> Result<Resolved> {
    let (present, absent): (Vec<Item>, Vec<Item>) =
        list.items.iter().cloned().partition(|item| item.is_on(host));
    if list.is_explicit() && present.is_empty() {
        return Err(matches_nothing(&list.to_string(), host));
    }
    let warn = |item: &Item| matches_nothing(&item.to_string(), host).0;
    let devices = DeviceList::new(list.excludes, present);
    devices.check(host)?;
    Ok(Resolved { devices, interfaces: Vec::new(), warnings: absent.iter().map(warn).collect() })
}

fn matches_nothing(typed: &str, host: &Host) -> Error {
    Error(format!("{typed:?} matches no device; {}", host.inventory()))
}
