//! The kinds of memory, which decide the routes that a region's transfers take.

use ferrywire::{Access, Engine, RawMemory, Region, Result};
use ferrywire_sys::mapping::Mapping;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backing {
    Heap,
    /// A peer on `shm` maps it.
    Allocated,
    /// Streams reach it only through the copier.
    File,
}

impl Backing {
    /// A region that holds `bytes`.
    pub fn region(
        self,
        engine: &Engine,
        name: &str,
        bytes: Vec<u8>,
        access: Access,
    ) -> Result<Region> {
        let len = bytes.len() as u64;
        let region = match self {
            Self::Heap => return engine.register(name, bytes, access),
            Self::Allocated => engine.allocate(name, len, access)?,
            Self::File => {
                // The engine takes a memfd that does not bear its own name for any other file.
                let (mapping, _) = Mapping::create(c"simulated-file", len, true).expect("room");
                let memory = RawMemory::new(mapping.address(), len).owner(Box::new(mapping));
                // SAFETY: the region owns the mapping.
                unsafe { engine.register_raw(name, memory, access) }?
            }
        };
        region.write_at(0, &bytes)?;
        Ok(region)
    }
}
