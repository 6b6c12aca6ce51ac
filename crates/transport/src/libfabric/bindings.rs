//! Regions on Slingshot, where a registration serves one endpoint, and its key may serve no other.
//!
//! So each region is registered once for each link; the library's cache maps its pages only once.
//! A peer is given one secret for the region, and works out its own link's key from that.

use std::collections::BTreeMap;
use std::sync::Mutex;

use ferrywire_sys::sync::lock;

use super::api::Object;
use super::sys::*;
use crate::Result;

/// `C_RC_OP_VIOLATION`, `C_RC_NO_MATCH` and `C_RC_ENTRY_NOT_FOUND`. Their public code is `FI_EIO`.
pub const REFUSED_KEY: [i32; 3] = [6, 8, 18];

/// Registers a region under this key, and binds that to this endpoint.
pub type Bind = Box<dyn Fn(u64, *mut fid) -> Result<Object<fid_mr>> + Send>;

/// What a region's secret is XORed with to give its key at the endpoint of this name.
pub fn salt(name: &[u8]) -> u64 {
    name.iter().enumerate().fold(0, |salt, (at, &byte)| salt ^ u64::from(byte) << (8 * (at % 4)))
}

struct Link {
    salt: u64,
    /// By secret.
    registrations: BTreeMap<u64, Object<fid_mr>>,
}

#[derive(Default)]
struct Table {
    /// By secret.
    regions: BTreeMap<u64, Bind>,
    /// By the address of the endpoint.
    links: BTreeMap<usize, Link>,
}

/// One domain's regions and endpoints.
#[derive(Default)]
pub struct Bindings(Mutex<Table>);

impl Bindings {
    /// Opens a region to every link, now and later. Gives its secret.
    pub fn add_region(&self, bind: Bind) -> Result<u64> {
        let Table { regions, links } = &mut *lock(&self.0);
        let secret = loop {
            let secret = u32::from_le_bytes(ferrywire_sys::random()?).into();
            if !regions.contains_key(&secret) {
                break secret;
            }
        };
        let bound = links.iter().map(|(&endpoint, link)| bind(secret ^ link.salt, endpoint as _));
        let bound: Vec<_> = bound.collect::<Result<_>>()?;
        for (link, registration) in links.values_mut().zip(bound) {
            link.registrations.insert(secret, registration);
        }
        regions.insert(secret, bind);
        Ok(secret)
    }

    pub fn remove_region(&self, secret: u64) {
        let Table { regions, links } = &mut *lock(&self.0);
        links.values_mut().for_each(|link| drop(link.registrations.remove(&secret)));
        regions.remove(&secret);
    }

    /// Opens every region to an enabled endpoint, which is removed before it is closed.
    pub fn add_link(&self, endpoint: &Object<fid_ep>, name: &[u8]) -> Result<()> {
        let Table { regions, links } = &mut *lock(&self.0);
        let salt = salt(name);
        let bound = regions
            .iter()
            .map(|(&secret, bind)| Ok((secret, bind(secret ^ salt, endpoint.fid())?)));
        let registrations = bound.collect::<Result<_>>()?;
        links.insert(endpoint.fid().expose_provenance(), Link { salt, registrations });
        Ok(())
    }

    pub fn remove_link(&self, endpoint: &Object<fid_ep>) {
        // Closed under the lock, so that a region that is being removed waits for its key to die.
        let mut table = lock(&self.0);
        drop(table.links.remove(&endpoint.fid().addr()));
    }
}
