//! One NIC's domain, and memory registered with it.

use std::ffi::{c_int, c_void};
use std::os::fd::AsRawFd;
use std::ptr;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, OnceLock};

use rustix::mm::{self, MprotectFlags};

use super::KEY_CHECKING;
use super::api::{Api, Info, NEWEST, Object};
use super::bindings::Bindings;
use super::efa;
use super::endpoint::FabricEndpoint;
use super::handles::Handles;
use super::sys::*;
use crate::coverage::Reach;
use crate::middleware::location::{PortLocation, left_to_the_stream, registration_failed};
use crate::middleware::signals::keeping_signals;
use crate::middleware::{Keyed, Limits, Nic, Pool};
use crate::{DeviceMemory, DeviceRoute, Error, Memory, Port, Result, Span};
use ferrywire_gpu::{self as gpu, Vendor};

pub struct Domain {
    // Closed in this order.
    pub domain: Object<fid_domain>,
    pub fabric: Object<fid_fabric>,
    pub info: Info,
    pub api: &'static Api,
    pub core: String,
    location: PortLocation,
    /// Found by trial as the domain opens.
    native: OnceLock<Native>,
    pub efa: OnceLock<efa::Abilities>,
    /// How many are open on it.
    pub endpoints: AtomicUsize,
    /// Set where a registration serves only one endpoint.
    pub bindings: Option<Bindings>,
}

/// Which regions peers may reach with the library's own writes and reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Native {
    None,
    /// The provider grants every right, whichever are asked for.
    Writable,
    All,
}

pub struct Registered {
    mr: Object<fid_mr>,
    /// Its secret among the domain's bindings.
    secret: Option<u64>,
    domain: Arc<Domain>,
}

impl Drop for Registered {
    fn drop(&mut self) {
        if let Some((bindings, secret)) = self.domain.bindings.as_ref().zip(self.secret) {
            bindings.remove_region(secret);
        }
    }
}

impl Registered {
    pub fn descriptor(&self) -> *mut c_void {
        self.mr.get().mem_desc
    }
}

/// `len` bytes at `offset` of a region.
struct Part {
    memory: Memory,
    offset: u64,
    len: usize,
}

impl Part {
    fn address(&self) -> usize {
        self.memory.address + self.offset as usize
    }
}

/// A region's key.
#[derive(Clone, Copy)]
pub struct Key {
    /// The address that the provider gives to the first byte: its own, or 0.
    pub base: u64,
    pub key: u64,
}

impl Key {
    fn encode(&self) -> Vec<u8> {
        [self.base.to_le_bytes(), self.key.to_le_bytes()].concat()
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (&[base, key], []) = bytes.as_chunks() else { return None };
        Some(Self { base: u64::from_le_bytes(base), key: u64::from_le_bytes(key) })
    }
}

impl Domain {
    pub fn open(api: &'static Api, info: Info, location: PortLocation) -> Result<Arc<Self>> {
        let failed = |doing: &str, code| {
            Error::failed(format!("libfabric {}: {doing}: {}", location.name(), api.words(code)))
        };
        // SAFETY: `info` is the library's own, and each call stores its object.
        let (fabric, domain) = keeping_signals(|| unsafe {
            let fabric =
                Object::open(|out| (api.fabric)(info.get().fabric_attr, out, ptr::null_mut()))
                    .map_err(|code| failed("opening the fabric", code))?;
            let open = (*fabric.get().ops).domain;
            let domain =
                Object::open(|out| open(fabric.fid(), info.as_ptr(), out, ptr::null_mut()))
                    .map_err(|code| failed("opening the domain", code))?;
            Ok::<_, Error>((fabric, domain))
        })?;
        let core = info.core();
        let binds = info.get().caps & FI_RMA != 0 && info.domain().mr_mode & FI_MR_ENDPOINT != 0;
        let this = Arc::new(Self {
            domain,
            fabric,
            info,
            api,
            core,
            location,
            native: OnceLock::new(),
            efa: OnceLock::new(),
            endpoints: AtomicUsize::new(0),
            bindings: binds.then(Bindings::default),
        });
        if this.is_efa() {
            let abilities = Handles::disabled(&this, None)?.configure_efa();
            this.efa.get_or_init(|| abilities);
        }

        let rma = this.info.get().caps & FI_RMA != 0
            && KEY_CHECKING.contains(&this.core.as_str())
            && !this.needs(FI_MR_RAW | if binds { FI_MR_PROV_KEY } else { 0 })
            && this.revokes_keys()?
            && this.efa.get().is_none_or(|efa| efa.rdma);
        let native = if rma { this.keeps_rights()? } else { Native::None };
        tracing::debug!(
            nic = this.name(),
            provider = this.info.provider(),
            ?native,
            "opened a libfabric domain"
        );
        this.native.get_or_init(|| native);
        Ok(this)
    }

    pub fn name(&self) -> &str {
        self.location.name()
    }

    pub fn is_efa(&self) -> bool {
        self.core == "efa"
    }

    pub fn check(&self, doing: &str, code: c_int) -> Result<()> {
        self.api.check(self.name(), doing, code)
    }

    pub fn failed(&self, doing: &str, code: c_int) -> Error {
        Error::failed(format!("libfabric {}: {doing}: {}", self.name(), self.api.words(code)))
    }

    /// Whether the provider demands any of these `mr_mode` bits.
    pub fn needs(&self, modes: c_int) -> bool {
        self.info.domain().mr_mode & modes != 0
    }

    /// A registration cache keeps a closed key alive, and shows itself by giving it out twice.
    fn revokes_keys(&self) -> Result<bool> {
        let scratch = Pool::new(0, 16)?;
        let page = Span { len: 4096, ..scratch.whole() };
        let first = self.register_host(page, FI_REMOTE_READ)?;
        let second = self.register_host(page, FI_REMOTE_READ)?;
        Ok(first.get().key != second.get().key)
    }

    /// A provider that adds the right to write, as `verbs` does while its cache is on, cannot
    /// register a page that nobody may write.
    fn keeps_rights(&self) -> Result<Native> {
        let scratch = Pool::new(0, 16)?;
        let Span { address, len } = scratch.whole();
        // SAFETY: the mapping is this function's.
        unsafe { mm::mprotect(address.cast(), len, MprotectFlags::READ) }
            .map_err(|cause| Error::os("protecting a page", cause))?;
        let trial = self.register_host(Span { address, len: 4096 }, FI_WRITE | FI_REMOTE_READ);
        Ok(if trial.is_ok() { Native::All } else { Native::Writable })
    }

    /// Where the provider lets the application choose, nobody is to guess the key.
    fn random_key(&self) -> Result<u64> {
        let bits = 8 * self.info.domain().mr_key_size.clamp(1, 8);
        Ok(u64::from_le_bytes(ferrywire_sys::random()?) >> (64 - bits))
    }

    pub fn register_host(&self, span: Span, access: u64) -> Result<Object<fid_mr>> {
        let (mr_iov, requested_key) = ((&raw const span).cast(), self.random_key()?);
        let attributes = fi_mr_attr { mr_iov, access, requested_key, ..Default::default() };
        self.register_as(attributes, 0, span.len)
    }

    fn register_part(
        &self,
        part: &Part,
        access: u64,
        requested_key: u64,
    ) -> Result<Object<fid_mr>> {
        let span = Span { address: part.address() as *mut u8, len: part.len };
        let mr_iov = (&raw const span).cast();
        let attributes = fi_mr_attr { mr_iov, access, requested_key, ..Default::default() };
        match &part.memory.device {
            Some(device) => self.register_device(&**device, span, part.offset, attributes),
            None => self.register_as(attributes, 0, span.len),
        }
    }

    /// Registers `part` for peers on every link, and gives its secret.
    fn bind_part(self: &Arc<Self>, bindings: &Bindings, part: Part, access: u64) -> Result<u64> {
        let this = Arc::clone(self);
        bindings.add_region(Box::new(move |key, endpoint| {
            let mr = this.register_part(&part, access, key)?;
            // SAFETY: the bindings have only open endpoints.
            this.check("binding a region to a link", unsafe { mr.bind_raw(endpoint, 0) })?;
            this.check("enabling a region on a link", mr.enable())?;
            Ok(mr)
        }))
    }

    fn register_as(
        &self,
        attributes: fi_mr_attr,
        mut flags: u64,
        len: usize,
    ) -> Result<Object<fid_mr>> {
        if self.core == "verbs" {
            flags |= OFI_MR_NOCACHE;
        }
        let attributes = fi_mr_attr { iov_count: 1, ..attributes };
        // SAFETY: the domain is open, and the attributes point to one description of memory.
        unsafe {
            let register = (*self.domain.get().mr).regattr;
            Object::open(|out| register(self.domain.fid(), &attributes, flags, out))
        }
        .map_err(|code| {
            let (nic, is_on_host) = (format!("libfabric {}", self.name()), attributes.iface == 0);
            registration_failed(&nic, len, is_on_host, &self.api.words(code))
        })
    }

    /// `span` starts `offset` bytes into `device`.
    fn register_device(
        &self,
        device: &dyn DeviceMemory,
        span: Span,
        offset: u64,
        attributes: fi_mr_attr,
    ) -> Result<Object<fid_mr>> {
        let decline = |why| left_to_the_stream(self.name(), why);
        if self.info.get().caps & FI_HMEM == 0 {
            return Err(decline("this build of libfabric takes no GPU memory"));
        }
        let (iface, ordinal) = interface_of(device).ok_or_else(|| decline("the GPU is unknown"))?;
        if iface == FI_HMEM_CUDA && self.efa.get().is_some_and(|efa| !efa.gpu_direct) {
            return Err(decline("libfabric would copy the GPU's memory itself"));
        }
        let mut registered = None;
        device.register(&mut |route| {
            let attributes = fi_mr_attr { iface, device: ordinal, ..attributes };
            registered = Some(match route {
                DeviceRoute::DmaBuf { .. } if self.api.version < NEWEST => {
                    return Err(Error::failed("dma-buf registration needs libfabric 1.20"));
                }
                DeviceRoute::DmaBuf { fd, offset: start } => {
                    let offset = start + offset;
                    let base_addr = span.address.addr().wrapping_sub(offset as usize);
                    let buffer =
                        fi_mr_dmabuf { fd: fd.as_raw_fd(), offset, len: span.len, base_addr };
                    let attributes =
                        fi_mr_attr { mr_iov: (&raw const buffer).cast(), ..attributes };
                    self.register_as(attributes, FI_MR_DMABUF, span.len)?
                }
                DeviceRoute::PeerMemory => self.register_as(attributes, 0, span.len)?,
            });
            Ok(())
        })?;
        registered.ok_or_else(|| decline("the GPU offers no route"))
    }
}

/// The `fi_hmem_iface` of a GPU, and its number among its vendor's.
fn interface_of(device: &dyn DeviceMemory) -> Option<(c_int, u64)> {
    let gpus = gpu::list().ok()?;
    let name = device.describe();
    let vendor = gpus.iter().find(|gpu| gpu.describe() == name)?.vendor();
    let ordinal =
        gpus.iter().filter(|gpu| gpu.vendor() == vendor).position(|gpu| gpu.describe() == name)?;
    Some((if vendor == Vendor::Nvidia { FI_HMEM_CUDA } else { FI_HMEM_ROCR }, ordinal as u64))
}

impl Nic for Domain {
    type Endpoint = FabricEndpoint;

    fn port(&self) -> Port {
        self.location.port()
    }

    fn limits(&self) -> Limits {
        let message = self.info.endpoint().max_msg_size.min(1 << 30);
        // On a NIC, the library would register the memory behind a cache that outlives it.
        let direct = !self.needs(FI_MR_LOCAL) && !KEY_CHECKING.contains(&self.core.as_str());
        // Locked slots are kept small, and within what `ofi_rxm` sends without a rendezvous.
        let slot = if direct { 64 << 10 } else { 16_000 };
        Limits {
            slot: message.min(slot),
            message,
            direct,
            eager: self.core == "tcp" || self.core == "net",
            runs_ahead: false,
            // `shm` does too, but there the peer lock reports the close and the read is discarded.
            reads_after_close: direct
                && self.core != "shm"
                && !super::OVER_SOCKETS.contains(&self.core.as_str()),
            rma: self.native.get().is_some_and(|native| *native != Native::None),
            needs_flush: false,
        }
    }

    fn reach(&self, memory: &Memory) -> Reach {
        self.location.reach(memory)
    }

    fn register(self: &Arc<Self>, memory: &Memory, offset: u64, len: usize) -> Result<Keyed<Self>> {
        if !(memory.writable && memory.locally_writable) && self.native.get() != Some(&Native::All)
        {
            return Err(left_to_the_stream(self.name(), "every key lets its holder write"));
        }
        let local = FI_WRITE | if memory.locally_writable { FI_READ } else { 0 };
        let remote = FI_REMOTE_READ | if memory.writable { FI_REMOTE_WRITE } else { 0 };
        let part = Part { memory: memory.clone(), offset, len };
        let base = if self.needs(FI_MR_VIRT_ADDR) { part.address() as u64 } else { 0 };
        let access = if self.bindings.is_some() { local } else { local | remote };
        let mr = self.register_part(&part, access, self.random_key()?)?;
        let bind = |bindings| self.bind_part(bindings, part, local | remote);
        let secret = self.bindings.as_ref().map(bind).transpose()?;
        let key = Key { base, key: secret.unwrap_or(mr.get().key) }.encode();
        Ok((Registered { mr, secret, domain: Arc::clone(self) }, key))
    }

    fn endpoint(self: &Arc<Self>, depth: Option<usize>) -> Result<FabricEndpoint> {
        FabricEndpoint::open(self, depth)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    #[ignore = "needs the RDMA virtual machine"]
    fn a_loopback_confirms_a_read_in_vm() {
        let path = concat!(module_path!(), "::a_loopback_confirms_a_read_in_vm");
        let choice = ("FI_PROVIDER", "verbs");
        crate::middleware::loopback_test::run::<super::Registered>(path, "libfabric", choice);
    }
}
