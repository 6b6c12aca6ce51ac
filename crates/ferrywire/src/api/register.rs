//! Making regions of every kind of memory.

use std::mem::ManuallyDrop;
use std::ops::{Deref, Range};
use std::ptr::NonNull;
use std::sync::Arc;

use ferrywire_gpu::{self as gpu, DeviceMemory};
use ferrywire_sys::address_space::{self, Traits};
use ferrywire_sys::sync::lock;
use ferrywire_transport::{Memory, Segment};

use super::{Access, Engine, Region};
use crate::error::{Error, Result};
use crate::memory::{Owner, RegionCore, fits, host_memory};

impl Engine {
    /// Makes a zeroed, page-aligned region. This is the fastest kind: peers on this host map it.
    pub fn allocate(&self, name: &str, len: u64, access: Access) -> Result<Region> {
        self.node.check_name(name)?;
        let segment = Segment::allocate(len, access == Access::ReadWrite).map_err(|cause| {
            Error::system(&format!("cannot allocate the region {name:?}"), cause)
        })?;
        let segment = Arc::new(segment);
        let memory =
            Memory { segment: Some(segment.clone()), ..host_memory(segment.address(), len) };
        let owner = Owner::Engine(Box::new(segment.clone()));
        let region =
            self.add_region(RegionCore::new(self.node.next_id(), name, memory, owner), access)?;
        self.node.allocations.add(&segment, name);
        Ok(region)
    }

    /// As [`allocate`](Self::allocate), on the GPU with this number. It starts the driver if the
    /// process has not. Peers on this host map it, also from another container.
    pub fn allocate_on_gpu(
        &self,
        name: &str,
        len: u64,
        access: Access,
        gpu: usize,
    ) -> Result<Region> {
        self.node.check_name(name)?;
        let region =
            RegionCore::on_gpu(self.node.next_id(), name, len, None, || gpu::allocate(gpu, len))?;
        self.add_region(region, access)
    }

    /// Makes a region of `bytes`, where they are.
    pub fn register(&self, name: &str, mut bytes: Vec<u8>, access: Access) -> Result<Region> {
        self.node.check_name(name)?;
        let memory = host_memory(bytes.as_mut_ptr(), bytes.len() as u64);
        let owner = Owner::Engine(Box::new(bytes));
        self.add_region(RegionCore::new(self.node.next_id(), name, memory, owner), access)
    }

    /// Makes a region of any storage, such as a mapped file, and can give that back.
    ///
    /// ```
    /// # use ferrywire::{Access, Engine, Settings};
    /// let engine = Engine::new(Settings::new())?;
    /// let weights = engine.register_owned("weights", vec![0; 4], Access::ReadWrite)?;
    /// weights.write_at(0, b"ok")?;
    /// assert_eq!(weights.release(), b"ok\0\0");
    /// # Ok::<(), ferrywire::Error>(())
    /// ```
    pub fn register_owned<T: AsMut<[u8]> + 'static>(
        &self,
        name: &str,
        storage: T,
        access: Access,
    ) -> Result<Registered<T>> {
        self.node.check_name(name)?;
        let storage = Storage(NonNull::from(Box::leak(Box::new(storage))));
        // SAFETY: nothing else reaches the box until the region is closed.
        let bytes = unsafe { &mut *storage.0.as_ptr() }.as_mut();
        let region = RawMemory::new(bytes.as_mut_ptr(), bytes.len() as u64)
            .locate(self.node.next_id(), name)?;
        Ok(Registered { closer: Closer(self.add_region(region, access)?), storage })
    }

    /// Makes a region of `bytes` for as long as `body` runs, and then closes it.
    ///
    /// ```
    /// # use ferrywire::{Access, Engine, Settings};
    /// let engine = Engine::new(Settings::new())?;
    /// let mut page = [0; 4];
    /// engine.with_borrowed("page", &mut page, Access::ReadWrite, |region| region.write_at(0, b"ok"))??;
    /// assert_eq!(&page, b"ok\0\0");
    /// # Ok::<(), ferrywire::Error>(())
    /// ```
    pub fn with_borrowed<R>(
        &self,
        name: &str,
        bytes: &mut [u8],
        access: Access,
        body: impl FnOnce(&Region) -> R,
    ) -> Result<R> {
        self.node.check_name(name)?;
        let region = RawMemory::new(bytes.as_mut_ptr(), bytes.len() as u64)
            .locate(self.node.next_id(), name)?;
        let closer = Closer(self.add_region(region, access)?);
        Ok(body(&closer.0))
    }

    /// Makes a region of memory that is given by address, such as a GPU's.
    ///
    /// Where that lies in memory from [`allocate`](Self::allocate), peers on this host map it if
    /// they could reach the whole allocation anyway: because the allocated region is open under a
    /// name that is not secret, or because this region and its siblings (`base#...`) cover it.
    ///
    /// # Safety
    /// The memory stays valid until the region is closed or, if it has an owner, while that lives.
    pub unsafe fn register_raw(
        &self,
        name: &str,
        memory: RawMemory,
        access: Access,
    ) -> Result<Region> {
        self.node.check_name(name)?;
        let mut region = memory.locate(self.node.next_id(), name)?;
        region.memory.segment = self.node.allocations.holding(&region.memory);
        self.add_region(region, access)
    }

    /// Host memory for the local side of transfers, at no cost. No peer finds it, no NIC is told of
    /// it, and it needs no `close`.
    ///
    /// # Safety
    /// The memory stays valid until every transfer that uses it has ended.
    pub unsafe fn borrow(&self, address: *mut u8, len: u64) -> Region {
        let core =
            RegionCore::new(self.node.next_id(), "", host_memory(address, len), Owner::Caller);
        Region { core: Arc::new(core), node: self.node.clone() }
    }

    /// Every region that is open, also those whose handles have been dropped.
    pub fn regions(&self) -> Vec<Region> {
        if self.node.is_inherited() {
            return Vec::new();
        }
        lock(&self.node.regions)
            .all()
            .map(|core| Region { core, node: self.node.clone() })
            .collect()
    }

    pub(super) fn add_region(&self, mut region: RegionCore, access: Access) -> Result<Region> {
        region.is_published = access != Access::Local;
        region.memory.writable = access == Access::ReadWrite;
        if region.memory.writable && !region.memory.locally_writable {
            return Err(Error::invalid(format!(
                "the memory of {:?} is read-only, so peers cannot write it; register it as not writable",
                region.name
            )));
        }
        if region.memory.nic_atomics && (!region.memory.writable || region.memory.segment.is_some())
        {
            return Err(Error::invalid(format!(
                "for a NIC to apply the atomics of {:?}, peers must be allowed to write it, and it \
                 cannot lie in allocated memory, which they map",
                region.name
            )));
        }
        Ok(Region { core: self.node.add_region(region)?, node: self.node.clone() })
    }
}

/// Closes a region that no peer maps, which cannot fail.
#[derive(Debug)]
struct Closer(Region);

impl Drop for Closer {
    fn drop(&mut self) {
        // A forked child's `close` does nothing, and its handles must stop reaching the memory too.
        self.0.core.gate().close();
        let _ = self.0.close();
    }
}

/// A box whose contents may be written through another pointer.
#[derive(Debug)]
struct Storage<T>(NonNull<T>);

// SAFETY: it owns a `T`, and shows it to nobody.
unsafe impl<T: Send> Send for Storage<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Storage<T> {}

impl<T> Drop for Storage<T> {
    fn drop(&mut self) {
        // SAFETY: it came from a box, and its region is closed or was never made.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

/// A [`Region`] and its storage, from [`Engine::register_owned`]. Dropping it closes the region.
#[derive(Debug)]
#[must_use]
pub struct Registered<T: 'static> {
    /// Declared first, to be dropped before the storage.
    closer: Closer,
    storage: Storage<T>,
}

impl<T> Registered<T> {
    /// Closes the region, and gives the storage back.
    pub fn release(self) -> T {
        let Self { closer, storage } = self;
        drop(closer);
        // SAFETY: it came from a box, its region is closed, and it is not dropped again.
        *unsafe { Box::from_raw(ManuallyDrop::new(storage).0.as_ptr()) }
    }
}

impl<T> Deref for Registered<T> {
    type Target = Region;

    fn deref(&self) -> &Region {
        &self.closer.0
    }
}

/// Memory given by address, for [`Engine::register_raw`].
#[must_use]
pub struct RawMemory {
    memory: Memory,
    owner: Owner,
    lands_in_order: bool,
}

impl RawMemory {
    /// `len` bytes of host or GPU memory.
    pub fn new(address: *mut u8, len: u64) -> Self {
        Self { memory: host_memory(address, len), owner: Owner::Caller, lands_in_order: false }
    }

    /// This process may not write it either.
    pub fn read_only(mut self) -> Self {
        self.memory.locally_writable = false;
        self
    }

    /// Leaves the atomics and signals on its words to one NIC, so that they need neither this
    /// process's CPU nor its GPU's driver. A NIC's atomics are atomic only against its own, so:
    ///
    /// - peers may only add to and load 64-bit words, over `rc` or `mlx5`, and never map it;
    /// - this process may only load them;
    /// - an atomic whose rail fails is not sent again. It ends with
    ///   [`System`](crate::ErrorKind::System), and may or may not have been applied.
    ///
    /// Registering gives [`Unsupported`](crate::ErrorKind::Unsupported) if no NIC has atomics.
    pub fn nic_atomics(mut self) -> Self {
        self.memory.nic_atomics = true;
        self
    }

    /// What keeps the memory alive. It is dropped once the region is closed, its transfers have
    /// ended and its handles are gone: on any thread, perhaps under one of the engine's locks, so
    /// its `Drop` must neither block nor call the engine.
    pub fn owner(mut self, owner: Box<dyn Send + Sync>) -> Self {
        self.owner = Owner::Engine(owner);
        self
    }

    /// The GPU that it is on. If this is not given, the drivers are asked.
    #[doc(hidden)]
    pub fn device(mut self, device: Arc<dyn DeviceMemory>) -> Self {
        self.memory.device = Some(device);
        self
    }

    /// For host memory whose reader polls flags inside the data: eager messages, fused writes and
    /// [`Region::write_at`] fill it in ascending order. Longer payloads land as their link likes.
    /// The CPU writes it directly, so a file behind it must not shrink. No GPU driver is asked
    /// about it.
    #[doc(hidden)]
    pub fn lands_in_order(mut self) -> Self {
        self.lands_in_order = true;
        self
    }

    /// Bytes of a region, which it keeps alive. `instead` is the call for other regions.
    pub(super) fn of_region(region: &Region, bytes: Range<u64>, instead: &str) -> Result<Self> {
        let (name, size) = (region.name(), region.len());
        if bytes.start > bytes.end || bytes.end > size {
            return Err(Error::invalid(format!(
                "bytes {bytes:?} are out of range for the region {name:?} of {size} bytes"
            )));
        }
        if !matches!(region.core.owner, Owner::Engine(_)) {
            return Err(Error::invalid(format!(
                "the region {name:?} does not own its memory, so that cannot be kept alive; use \
                 {instead}"
            )));
        }
        let address = region.as_ptr().wrapping_add(bytes.start as usize);
        let mut raw = Self::new(address, bytes.end - bytes.start);
        raw.memory.locally_writable = region.core.memory.locally_writable;
        Ok(raw.owner(Box::new(region.core.clone())))
    }

    /// A range that `parts` cover between them. It keeps their owners.
    pub(super) fn joined(addresses: Range<u64>, parts: Vec<Self>) -> Result<Self> {
        let address = std::ptr::with_exposed_provenance_mut(addresses.start as usize);
        let mut joined = Self::new(address, addresses.end - addresses.start);
        joined.memory.locally_writable = parts.iter().all(|part| part.memory.locally_writable);
        let owners: Vec<_> = parts.into_iter().map(|part| part.owner).collect();
        match owners.iter().filter(|owner| matches!(owner, Owner::Engine(_))).count() {
            0 => Ok(joined),
            count if count == owners.len() => Ok(joined.owner(Box::new(owners))),
            _ => Err(Error::invalid("only some of the views of its memory have an owner")),
        }
    }

    pub(super) fn addresses(&self) -> Result<Range<u64>> {
        let (address, len) = (self.memory.address as u64, self.memory.len);
        if (address == 0 && len > 0) || !fits(address, len, u64::MAX - 1) {
            return Err(Error::invalid(format!("{len} bytes at {address:#x} are not memory")));
        }
        Ok(address..address + len)
    }

    /// Finds out what the memory really is. Its owner may not know: a tensor over a read-only
    /// mapping looks like any other.
    pub(crate) fn locate(self, id: u64, name: &str) -> Result<RegionCore> {
        self.addresses()?;
        let Self { mut memory, owner, lands_in_order } = self;
        let (address, len) = (memory.address, memory.len);
        if memory.device.is_none() && len > 0 && !lands_in_order {
            memory.device = gpu::locate(address, len)
                .map_err(|cause| Error::system("cannot tell whose memory this is", cause))?;
        }
        let mut is_file_backed = false;
        if memory.device.is_none() {
            let traits = inspect_host_memory(address, len)?;
            memory.locally_writable &= traits.is_writable;
            is_file_backed = traits.is_file_backed;
        }
        let mut region = RegionCore::new(id, name, memory, owner);
        region.is_file_backed = is_file_backed && !lands_in_order;
        region.lands_in_order = lands_in_order && region.memory.device.is_none();
        Ok(region)
    }
}

/// Says what a range of host memory is. It is an error if some of it cannot even be read.
pub fn inspect_host_memory(address: usize, len: u64) -> Result<Traits> {
    let traits = address_space::inspect(address, len)
        .map_err(|cause| Error::system("cannot read this process's mappings", cause))?;
    traits.ok_or_else(|| {
        Error::invalid(format!(
            "the {len} bytes at {address:#x} are not all readable memory of this process, and no \
             GPU driver knows them"
        ))
    })
}
