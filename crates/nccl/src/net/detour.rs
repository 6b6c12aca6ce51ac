//! Receiving into a spare buffer, for a kernel that polls the real one.
//!
//! Under LL and LL128 a kernel takes a flag in the data as proof of the bytes before it. A stream
//! lands a long payload in no set order, so the plugin copies it into place itself, upwards.

use std::sync::Arc;

use ferrywire::Region;

use super::Located;
use crate::domain::Domain;
use crate::failure::Result;
use crate::registration::Published;

/// A spare buffer for each request that has needed one.
#[derive(Default)]
pub(super) struct Spares(Vec<Option<Arc<Published>>>);

impl Spares {
    pub fn for_request(
        &mut self,
        index: usize,
        domain: &Domain,
        len: u64,
    ) -> Result<Arc<Published>> {
        self.0.resize(self.0.len().max(index + 1), None);
        let spare = match self.0[index].take().filter(|spare| spare.region.len() >= len) {
            Some(spare) => spare,
            None => Arc::new(Published::scratch(domain, len)?),
        };
        Ok(Arc::clone(self.0[index].insert(spare)))
    }
}

/// A receive that goes by way of a spare buffer.
pub(super) struct Detour {
    spare: Arc<Published>,
    target: Region,
    offset: u64,
}

impl Detour {
    /// Points `buffer` at `spare`.
    pub fn new<'a>(buffer: &mut Located<'a>, spare: &'a Arc<Published>) -> Self {
        let (target, offset) = (buffer.region.clone(), buffer.offset);
        *buffer = Located { region: &spare.region, number: spare.number, offset: 0, ..*buffer };
        Self { spare: Arc::clone(spare), target, offset }
    }

    /// Call once `len` bytes have arrived, which is no more than the buffer takes.
    pub fn finish(self, len: u64) -> Result<()> {
        // SAFETY: the spare is as long as the buffer, and is not written until its next receive.
        let bytes = unsafe { std::slice::from_raw_parts(self.spare.region.as_ptr(), len as usize) };
        Ok(self.target.write_at(self.offset, bytes)?)
    }
}
