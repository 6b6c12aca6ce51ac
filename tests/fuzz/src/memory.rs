//! Regions between guard bytes.

use std::ops::Range;
use std::sync::Arc;

use ferrywire::{Access, Engine, RawMemory, Region};
use ferrywire_transport::{DeviceMemory, DeviceRoute, Error, Move, Place, Result, Staging};

pub const LEN: usize = 4096;
const GUARD: usize = 256;
/// Fills the memory that no peer may read.
pub const SECRET: u8 = 0xa5;
const PUBLIC: u8 = 0x3c;

/// Must outlive the engine with which it is registered.
pub struct Guarded {
    name: &'static str,
    access: Access,
    may_change: Range<usize>,
    bytes: Vec<u8>,
    original: Vec<u8>,
}

impl Guarded {
    pub fn new(name: &'static str, access: Access, may_change: Range<usize>) -> Self {
        let mut bytes = vec![SECRET; GUARD + LEN + GUARD];
        if access != Access::Local {
            bytes[GUARD..GUARD + LEN].fill(PUBLIC);
        }
        Self { name, access, may_change, original: bytes.clone(), bytes }
    }

    /// # Safety
    /// The engine is closed before this is checked or dropped.
    pub unsafe fn register(&mut self, engine: &Engine, is_staged: bool) -> Region {
        let mut memory = RawMemory::new(self.bytes.as_mut_ptr().wrapping_add(GUARD), LEN as u64);
        if is_staged {
            memory = memory.device(Arc::new(HostAsDevice));
        }
        // SAFETY: the caller's contract.
        unsafe { engine.register_raw(self.name, memory, self.access) }.expect("a region")
    }

    /// Call once its region is closed.
    pub fn forbid_changes(&mut self) {
        self.check();
        self.original.clone_from(&self.bytes);
        self.may_change = 0..0;
    }

    pub fn check(&self) {
        for kept in
            [0..GUARD + self.may_change.start, GUARD + self.may_change.end..self.bytes.len()]
        {
            let is_intact = self.bytes[kept.clone()] == self.original[kept];
            assert!(is_intact, "the peer changed forbidden bytes in or around {:?}", self.name);
        }
    }
}

/// Host memory that the engine reaches through its copier, as it does a GPU's.
struct HostAsDevice;

impl DeviceMemory for HostAsDevice {
    fn describe(&self) -> String {
        "host memory".into()
    }

    fn pci_address(&self) -> Option<String> {
        None
    }

    unsafe fn copy(&self, moves: &[Move], _: Place, _: Place) -> Result<()> {
        for &Move { from, to, len } in moves {
            // SAFETY: the caller's contract.
            unsafe { std::ptr::copy(from as *const u8, to as *mut u8, len) };
        }
        Ok(())
    }

    fn staging(&self, _len: usize) -> Result<Box<dyn Staging>> {
        Err(Error::failed("nothing is pinned"))
    }

    fn register(&self, _attempt: &mut dyn FnMut(DeviceRoute<'_>) -> Result<()>) -> Result<()> {
        Err(Error::failed("no NIC reaches it"))
    }
}
