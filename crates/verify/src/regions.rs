//! Patterns in an engine's regions, on the host or on a GPU.

use ferrywire::{Region, Result};

use crate::{FILL, Pattern, Readable};

const STEP: u64 = 256 << 10;

impl Readable for Region {
    fn copy_out(&self, offset: u64, into: &mut [u8]) {
        if let Err(error) = self.read_at(offset, into) {
            panic!("reading region {:?} at {offset}: {error}", self.name());
        }
    }
}

impl Pattern {
    /// Overwrites the whole region, so that each offset is also a position in the payload.
    pub fn paint(self, region: &Region) -> Result<()> {
        overwrite(region, |offset, bytes| self.fill(offset, bytes))
    }
}

/// Overwrites the whole region with [`FILL`].
pub fn blank(region: &Region) -> Result<()> {
    overwrite(region, |_, bytes| bytes.fill(FILL))
}

fn overwrite(region: &Region, make: impl Fn(u64, &mut [u8])) -> Result<()> {
    let mut buffer = vec![0; region.len().min(STEP) as usize];
    (0..region.len()).step_by(STEP as usize).try_for_each(|offset| {
        let bytes = &mut buffer[..(region.len() - offset).min(STEP) as usize];
        make(offset, bytes);
        region.write_at(offset, bytes)
    })
}
