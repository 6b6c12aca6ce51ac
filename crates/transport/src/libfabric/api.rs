//! The loaded library, and owners for what it allocates.

use std::ffi::{CString, c_char, c_int};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ptr::{self, NonNull};
use std::sync::OnceLock;

use super::import::Import;
use super::sys::*;
use crate::middleware::signals::keeping_signals;
use crate::{Error, Result};
use ferrywire_sys::library::{Library, text};

const OLDEST: u32 = version(1, 15);
/// The first interface version with dma-buf registration; nothing newer is used.
pub const NEWEST: u32 = version(1, 20);
const REMEDY: &str = "install libfabric 1.15 or later (Debian: libfabric1; conda-forge: libfabric), \
    or add its folder to LD_LIBRARY_PATH";

type GetInfo = unsafe extern "C" fn(
    u32,
    *const c_char,
    *const c_char,
    u64,
    *const fi_info,
    *mut *mut fi_info,
) -> c_int;

pub struct Api {
    /// The interface version that is asked for.
    pub version: u32,
    /// The library's own version.
    pub release: u32,
    pub getenv: Import,
    getinfo: GetInfo,
    dupinfo: unsafe extern "C" fn(*const fi_info) -> *mut fi_info,
    freeinfo: unsafe extern "C" fn(*mut fi_info),
    pub fabric: unsafe extern "C" fn(*mut fi_fabric_attr, *mut *mut fid_fabric, Context) -> c_int,
    strerror: unsafe extern "C" fn(c_int) -> *const c_char,
}

/// What to ask `fi_getinfo` for, besides tagged messages from a named sender on reliable-datagram endpoints.
#[derive(Clone, Copy, Default)]
pub struct Hints<'a> {
    pub caps: u64,
    pub provider: Option<&'a str>,
    pub source: Option<IpAddr>,
    /// Regions will be bound to endpoints, under keys of our choice.
    pub binds_regions: bool,
}

impl Api {
    pub fn get() -> Result<&'static Self> {
        static API: OnceLock<Result<Api>> = OnceLock::new();
        API.get_or_init(Self::load).as_ref().map_err(Clone::clone)
    }

    fn load() -> Result<Self> {
        // SAFETY: libfabric's initialisers have no preconditions.
        let library = keeping_signals(|| unsafe { Library::load("libfabric.so.1", REMEDY) })?;
        // SAFETY: each type is that of the function in rdma/fabric.h or rdma/fi_errno.h.
        unsafe {
            let fi_version = library.function::<unsafe extern "C" fn() -> u32>("fi_version")?;
            let found = fi_version();
            if found < OLDEST {
                return Err(library.too_old(&format!(
                    "version {}.{}",
                    found >> 16,
                    found & 0xffff
                )));
            }
            Ok(Self {
                version: found.min(NEWEST),
                release: found,
                getenv: Import::find(fi_version as usize, c"getenv")
                    .ok_or_else(|| Error::failed("libfabric.so.1 does not import getenv"))?,
                getinfo: library.function("fi_getinfo")?,
                dupinfo: library.function("fi_dupinfo")?,
                freeinfo: library.function("fi_freeinfo")?,
                fabric: library.function("fi_fabric")?,
                strerror: library.function("fi_strerror")?,
            })
        }
    }

    pub fn words(&self, code: c_int) -> String {
        // SAFETY: it takes any number, and gives a static string.
        unsafe { text((self.strerror)(code.saturating_abs())) }
    }

    pub fn check(&self, nic: &str, doing: &str, code: c_int) -> Result<()> {
        if code < 0 {
            return Err(Error::failed(format!("libfabric {nic}: {doing}: {}", self.words(code))));
        }
        Ok(())
    }

    /// What the library offers, best first.
    pub fn offers(&'static self, wanted: Hints<'_>) -> Result<Vec<Info>> {
        let hints = self.copy(ptr::null())?;
        // SAFETY: the library made the hints with every part, and frees the name with them.
        unsafe {
            let raw = &mut *hints.as_ptr();
            raw.caps = FI_TAGGED | FI_DIRECTED_RECV | wanted.caps;
            raw.mode = FI_CONTEXT | FI_CONTEXT2;
            (*raw.ep_attr).r#type = FI_EP_RDM;
            if wanted.caps & FI_RMA != 0 {
                (*raw.tx_attr).op_flags = FI_DELIVERY_COMPLETE;
            }
            let domain = &mut *raw.domain_attr;
            domain.threading = FI_THREAD_SAFE;
            domain.resource_mgmt = FI_RM_ENABLED;
            domain.data_progress = FI_PROGRESS_MANUAL;
            domain.mr_mode =
                FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_HMEM;
            if wanted.binds_regions {
                domain.mr_mode = domain.mr_mode & !FI_MR_PROV_KEY | FI_MR_ENDPOINT;
            } else if wanted.caps & FI_RMA == 0 {
                // A region's key has to be one number that serves every link's endpoint.
                domain.mr_mode |= FI_MR_ENDPOINT | FI_MR_RAW;
            }
            if let Some(name) = wanted.provider.and_then(|name| CString::new(name).ok()) {
                (*raw.fabric_attr).prov_name = libc::strdup(name.as_ptr());
            }
        }
        let node = wanted.source.and_then(|address| CString::new(address.to_string()).ok());
        let (node, flags) =
            node.as_ref().map_or((ptr::null(), 0), |node| (node.as_ptr(), FI_SOURCE));
        let mut first = ptr::null_mut();
        // SAFETY: every pointer is valid or null. The first call loads the providers.
        let code = keeping_signals(|| unsafe {
            (self.getinfo)(self.version, node, ptr::null(), flags, hints.as_ptr(), &mut first)
        });
        if code != -libc::ENODATA {
            self.check("discovery", "fi_getinfo", code)?;
        }
        let Some(list) = NonNull::new(first).map(|raw| Info { raw, api: self }) else {
            return Ok(Vec::new());
        };
        let entries = std::iter::successors(Some(list.raw), |entry| {
            // SAFETY: the list lives until the end of this function.
            NonNull::new(unsafe { entry.as_ref() }.next)
        });
        entries.map(|entry| self.copy(entry.as_ptr())).collect()
    }

    fn copy(&'static self, info: *const fi_info) -> Result<Info> {
        // SAFETY: `info` is null or the library's.
        let raw = NonNull::new(unsafe { (self.dupinfo)(info) });
        Ok(Info { raw: raw.ok_or_else(|| Error::failed("libfabric is out of memory"))?, api: self })
    }
}

/// An owned `fi_info`.
pub struct Info {
    raw: NonNull<fi_info>,
    api: &'static Api,
}

// SAFETY: plain data, which is only read once it is shared.
unsafe impl Send for Info {}
// SAFETY: as above.
unsafe impl Sync for Info {}

impl Info {
    pub fn as_ptr(&self) -> *mut fi_info {
        self.raw.as_ptr()
    }

    pub fn get(&self) -> &fi_info {
        // SAFETY: it is owned.
        unsafe { self.raw.as_ref() }
    }

    pub fn domain(&self) -> &fi_domain_attr {
        // SAFETY: the library fills in every part.
        unsafe { &*self.get().domain_attr }
    }

    pub fn endpoint(&self) -> &fi_ep_attr {
        // SAFETY: as above.
        unsafe { &*self.get().ep_attr }
    }

    pub fn inject_size(&self) -> usize {
        // SAFETY: as above.
        unsafe { (*self.get().tx_attr).inject_size }
    }

    /// The most entries of a send queue.
    pub fn send_queue(&self) -> usize {
        // SAFETY: as above.
        unsafe { (*self.get().tx_attr).size }
    }

    /// A copy with queues no longer than these. Providers size an endpoint's buffers by its queues.
    pub fn with_queues(&self, sends: usize, receives: usize) -> Result<Self> {
        let copy = self.api.copy(self.as_ptr())?;
        // SAFETY: as above, and nothing else has the copy.
        let (send, receive) = unsafe { (&mut *copy.get().tx_attr, &mut *copy.get().rx_attr) };
        send.size = send.size.min(sends);
        receive.size = receive.size.min(receives);
        Ok(copy)
    }

    /// With any layers, as in `verbs;ofi_rxm`.
    pub fn provider(&self) -> String {
        // SAFETY: as above.
        unsafe { text((*self.get().fabric_attr).prov_name) }
    }

    /// The provider beneath any layers.
    pub fn core(&self) -> String {
        self.provider().split(';').next().unwrap_or_default().to_owned()
    }

    pub fn domain_name(&self) -> String {
        // SAFETY: it is null or a string.
        unsafe { text(self.domain().name) }
    }

    pub fn ip_address(&self) -> Option<IpAddr> {
        let info = self.get();
        if !(FI_SOCKADDR..=FI_SOCKADDR_IN6).contains(&info.addr_format) || info.src_addr.is_null() {
            return None;
        }
        // SAFETY: the address has this length.
        socket_ip(unsafe { std::slice::from_raw_parts(info.src_addr.cast(), info.src_addrlen) })
    }
}

impl Drop for Info {
    fn drop(&mut self) {
        // SAFETY: it is owned.
        unsafe { (self.api.freeinfo)(self.as_ptr()) }
    }
}

/// The address in the bytes of a `sockaddr`.
pub fn socket_ip(bytes: &[u8]) -> Option<IpAddr> {
    match c_int::from(u16::from_ne_bytes(*bytes.first_chunk()?)) {
        libc::AF_INET => Some(Ipv4Addr::from(*bytes.get(4..)?.first_chunk::<4>()?).into()),
        libc::AF_INET6 => Some(Ipv6Addr::from(*bytes.get(8..)?.first_chunk::<16>()?).into()),
        _ => None,
    }
}

/// An open object: any structure that starts with a `fid`.
pub struct Object<T>(NonNull<T>);

// SAFETY: every domain is opened with `FI_THREAD_SAFE`.
unsafe impl<T> Send for Object<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Object<T> {}

impl<T> Object<T> {
    /// Gives the library's code on failure.
    ///
    /// # Safety
    /// If `call` returns 0, it has stored an open object.
    pub unsafe fn open(
        call: impl FnOnce(&mut *mut T) -> c_int,
    ) -> std::result::Result<Self, c_int> {
        let mut raw = ptr::null_mut();
        match call(&mut raw) {
            0 => NonNull::new(raw).map(Self).ok_or(-libc::EINVAL),
            code => Err(code),
        }
    }

    pub fn fid(&self) -> *mut fid {
        self.0.as_ptr().cast()
    }

    pub fn get(&self) -> &T {
        // SAFETY: the object is open, and these public fields do not change.
        unsafe { self.0.as_ref() }
    }

    pub fn bind<U>(&self, other: &Object<U>, flags: u64) -> c_int {
        // SAFETY: it is open.
        unsafe { self.bind_raw(other.fid(), flags) }
    }

    /// # Safety
    /// `other` is open.
    pub unsafe fn bind_raw(&self, other: *mut fid, flags: u64) -> c_int {
        // SAFETY: both are open.
        unsafe { ((*(*self.fid()).ops).bind)(self.fid(), other, flags) }
    }

    pub fn enable(&self) -> c_int {
        // SAFETY: it is open, and this command takes no argument.
        unsafe { ((*(*self.fid()).ops).control)(self.fid(), FI_ENABLE, ptr::null_mut()) }
    }

    pub fn wait_descriptor(&self) -> Option<c_int> {
        let mut fd: c_int = -1;
        // SAFETY: it is open, and its wait object is a descriptor.
        let code =
            unsafe { ((*(*self.fid()).ops).control)(self.fid(), FI_GETWAIT, (&raw mut fd).cast()) };
        (code == 0 && fd >= 0).then_some(fd)
    }
}

impl Object<fid_ep> {
    /// Sets an option that is a bool. False if the provider refuses.
    pub fn set_flag(&self, option: c_int, value: bool) -> bool {
        let value = (&raw const value).cast();
        // SAFETY: the endpoint is open, and the length is the value's.
        unsafe { ((*self.get().ops).setopt)(self.fid(), FI_OPT_ENDPOINT, option, value, 1) == 0 }
    }

    pub fn flag(&self, option: c_int) -> Option<bool> {
        let (mut value, mut len) = (0u8, 1);
        // SAFETY: the endpoint is open, and the length is the value's.
        let code = unsafe {
            let get = (*self.get().ops).getopt;
            get(self.fid(), FI_OPT_ENDPOINT, option, (&raw mut value).cast(), &mut len)
        };
        (code == 0).then_some(value != 0)
    }
}

impl<T> Drop for Object<T> {
    fn drop(&mut self) {
        // SAFETY: it is open, and owned.
        let code = unsafe { ((*(*self.fid()).ops).close)(self.fid()) };
        if code != 0 {
            tracing::warn!(code, "libfabric could not close a {}", std::any::type_name::<T>());
        }
    }
}
