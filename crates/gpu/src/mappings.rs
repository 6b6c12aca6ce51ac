//! Noticing that the application has put other memory behind a range's addresses.
//!
//! vLLM does so when it sleeps and wakes. A NIC would go on using the old memory, silently.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use crate::driver::MappingId;
use crate::{Error, Gpu, Result};

/// PyTorch maps 20 MiB at a time, and asking about every mapping of every layer would cost a
/// transfer milliseconds. So a check takes this many, in turn, and always the first and the last.
const PER_CHECK: usize = 2;

pub struct Mapping {
    pub address: usize,
    pub len: usize,
    /// The first address that is in the range too, and what was mapped there.
    probe: usize,
    id: MappingId,
}

/// The mappings that a range of virtual memory lay in when it was located.
pub struct Mappings {
    gpu: Gpu,
    pub all: Vec<Mapping>,
    next: AtomicUsize,
    have_changed: AtomicBool,
}

impl Mappings {
    /// `None` if the range is not virtual memory.
    pub fn of(gpu: Gpu, address: usize, len: usize) -> Result<Option<Self>> {
        if !gpu.driver.dialect.is_virtual(address, gpu.device.handle) {
            return Ok(None);
        }
        let _entered = gpu.enter()?;
        let mut all = Vec::new();
        let mut at = address;
        while at - address < len {
            let hole = || {
                let name = gpu.describe();
                Error::failed(format!("{name}: the {len} bytes at {address:#x} are not all mapped"))
            };
            let (start, len) = gpu.allocation_of(at).map_err(|_| hole())?;
            let id = gpu.driver.dialect.mapping_id(at).ok_or_else(hole)?;
            all.push(Mapping { address: start, len, probe: at, id });
            at = Some(start + len).filter(|&end| end > at).ok_or_else(hole)?;
        }
        Ok(Some(Self { gpu, all, next: AtomicUsize::new(0), have_changed: AtomicBool::new(false) }))
    }

    pub fn check(&self) -> Result<()> {
        let is_same = |it: &Mapping| self.gpu.driver.dialect.mapping_id(it.probe) == Some(it.id);
        let is_intact = match &self.all[..] {
            _ if self.have_changed.load(Relaxed) => false,
            [first, middle @ .., last] if middle.len() > PER_CHECK => {
                let turn = self.next.fetch_add(1, Relaxed) % middle.len().div_ceil(PER_CHECK);
                middle[turn * PER_CHECK..].iter().take(PER_CHECK).chain([first, last]).all(is_same)
            }
            all => all.iter().all(is_same),
        };
        if is_intact {
            return Ok(());
        }
        self.have_changed.store(true, Relaxed);
        Err(Error::failed(format!(
            "{}: the memory was unmapped or replaced after it was registered; close the region and \
             register it again",
            self.gpu.describe()
        )))
    }
}
