//! A UCP context, which stands for one port, and memory registered with it.

use std::ffi::{CString, c_int};
use std::ptr;
use std::sync::Arc;

use super::admission::Callers;
use super::api::{Api, OLDEST};
use super::endpoint::UcxEndpoint;
use super::sys::*;
use crate::coverage::Reach;
use crate::middleware::location::{PortLocation, left_to_the_stream, registration_failed};
use crate::middleware::signals::keeping_signals;
use crate::middleware::{Keyed, Limits, Nic};
use crate::{Error, ErrorKind, Memory, Port, Result, Span};

/// A transport on a device, as in `rc_verbs` on `mlx5_0:1`.
pub struct Resource {
    pub transport: String,
    pub device: String,
}

pub struct Context {
    pub api: &'static Api,
    pub raw: Handle,
}

// SAFETY: it is made with `mt_workers_shared`.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    /// `settings` go on top of the `UCX_*` variables, and are named without that prefix.
    pub fn open(api: &'static Api, features: u64, settings: &[(&str, String)]) -> Result<Self> {
        // UCX asks libibverbs to hide registered pages from a forked child. Before 2024 it does so
        // even where there is no need, and the child loses whatever else is on those pages.
        let is_needless = std::env::var_os("UCX_IB_FORK_INIT").is_none()
            && crate::verbs::Library::shared().is_ok_and(|verbs| verbs.kernel_copies_on_fork());
        let keep_pages = is_needless.then(|| ("IB_FORK_INIT", "no".to_owned()));
        let (mut config, mut raw) = (ptr::null_mut(), ptr::null_mut());
        let params = ucp_params_t {
            field_mask: UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED,
            features,
            mt_workers_shared: 1,
            ..Default::default()
        };
        // SAFETY: the configuration is used only between its reading and its release.
        keeping_signals(|| unsafe {
            let read = || (api.ucp_config_read)(ptr::null(), ptr::null(), &mut config);
            api.check("settings", "reading the UCX_* variables", read)
                .map_err(|error| Error::new(ErrorKind::Setting, error.to_string()))?;
            let mut settings = settings.iter().chain(&keep_pages);
            let applied = settings.try_for_each(|(name, value)| modify(api, config, name, value));
            let init = || (api.ucp_init_version)(OLDEST.0, OLDEST.1, &params, config, &mut raw);
            let doing = "finding a transport under UCX_TLS and UCX_NET_DEVICES";
            let outcome = applied.and_then(|()| api.check("start-up", doing, init));
            (api.ucp_config_release)(config);
            outcome
        })?;
        Ok(Self { api, raw })
    }

    pub fn resources(&self) -> Vec<Resource> {
        // SAFETY: the context is open.
        let printed = self
            .api
            .printed(|stream| unsafe { (self.api.ucp_context_print_info)(self.raw, stream) });
        let lines = printed
            .lines()
            .filter(|line| line.trim_start_matches(['#', ' ']).starts_with("resource"));
        lines
            .filter_map(|line| line.split_whitespace().find_map(|word| word.split_once('/')))
            .map(|(transport, device)| Resource {
                transport: transport.into(),
                device: device.into(),
            })
            .collect()
    }
}

/// Applies one setting. The guarantees rest on these, so one that UCX refuses is an error.
///
/// # Safety
/// `config` is a configuration that has not been released.
unsafe fn modify(api: &Api, config: Handle, name: &str, value: &str) -> Result<()> {
    let doing = format!("setting {name} to {value:?}");
    let set = |name: &str| {
        api.check("settings", &doing, || match (CString::new(name), CString::new(value)) {
            // SAFETY: the caller's promise. UCX copies both strings.
            (Ok(name), Ok(value)) => unsafe {
                (api.ucp_config_modify)(config, name.as_ptr(), value.as_ptr())
            },
            _ => UCS_ERR_INVALID_PARAM,
        })
    };
    let outcome = set(name);
    // Releases differ in whether a transport's setting is named with that transport's prefix.
    match ["IB_", "MM_", "TCP_", "UD_"].iter().find_map(|prefix| name.strip_prefix(prefix)) {
        Some(bare) => set(bare).or(outcome),
        None => outcome,
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: its workers and registrations hold it, so they are gone.
        unsafe { (self.api.ucp_cleanup)(self.raw) }
    }
}

pub struct UcxPort {
    pub context: Context,
    pub location: PortLocation,
    pub limits: Limits,
    /// Set if its workers listen on TCP ports.
    pub callers: Option<Callers>,
    /// For peers that this context cannot reach: TCP, behind shared memory.
    pub farther: Option<Arc<UcxPort>>,
}

pub struct Registered {
    pub raw: Handle,
    pub memory_type: c_int,
    port: Arc<UcxPort>,
}

// SAFETY: the context is thread-safe, and the handle is only passed to it.
unsafe impl Send for Registered {}
// SAFETY: as above.
unsafe impl Sync for Registered {}

impl Drop for Registered {
    fn drop(&mut self) {
        let context = &self.port.context;
        // SAFETY: the registration is this context's, and no operation uses it.
        unsafe { (context.api.ucp_mem_unmap)(context.raw, self.raw) };
    }
}

impl UcxPort {
    /// Also says whether UCX registered exactly `span`, as it does unless a cache is in the way.
    pub fn map(self: &Arc<Self>, span: Span, is_on_host: bool) -> Result<(Registered, bool)> {
        let api = self.context.api;
        let mut raw = ptr::null_mut();
        let params = ucp_mem_map_params_t {
            field_mask: UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH,
            address: span.address,
            length: span.len,
            ..Default::default()
        };
        // SAFETY: the context is open; registering reads and writes nothing.
        let status = unsafe { (api.ucp_mem_map)(self.context.raw, &params, &mut raw) };
        if status != UCS_OK {
            return Err(registration_failed(
                &format!("UCX {}", self.location.name()),
                span.len,
                is_on_host,
                &api.words(status),
            ));
        }
        let mut registered =
            Registered { raw, memory_type: UCS_MEMORY_TYPE_HOST, port: Arc::clone(self) };
        let field_mask =
            UCP_MEM_ATTR_FIELD_ADDRESS | UCP_MEM_ATTR_FIELD_LENGTH | UCP_MEM_ATTR_FIELD_MEM_TYPE;
        let mut found = ucp_mem_attr_t { field_mask, ..Default::default() };
        // SAFETY: the registration was just made.
        api.check(self.location.name(), "examining a registration", || unsafe {
            (api.ucp_mem_query)(raw, &mut found)
        })?;
        registered.memory_type = found.mem_type;
        Ok((registered, (found.address, found.length) == (span.address, span.len)))
    }

    fn pack(&self, registered: &Registered) -> Result<Vec<u8>> {
        let api = self.context.api;
        let mut packed = ptr::null_mut();
        let mut len = 0;
        // SAFETY: the registration is this context's; the buffer is copied, then released.
        unsafe {
            let pack =
                || (api.ucp_rkey_pack)(self.context.raw, registered.raw, &mut packed, &mut len);
            api.check(self.location.name(), "packing a key", pack)?;
            let key = std::slice::from_raw_parts(packed, len).to_vec();
            (api.ucp_rkey_buffer_release)(packed);
            Ok(key)
        }
    }

    /// A registration cache keeps a closed key alive, and shows itself by giving it out twice.
    pub fn revokes_keys(self: &Arc<Self>) -> Result<bool> {
        let scratch = crate::middleware::Pool::new(0, 16)?;
        let page = Span { len: 4096, ..scratch.whole() };
        let (first, second) = (self.map(page, true)?.0, self.map(page, true)?.0);
        Ok(self.pack(&first)? != self.pack(&second)?)
    }
}

impl Nic for UcxPort {
    type Endpoint = UcxEndpoint;

    fn port(&self) -> Port {
        let mut port = self.location.port();
        if let Some(farther) = self.farther.as_ref().map(|farther| farther.port()) {
            port.name += &format!("+{}", farther.name);
            port.addresses.extend(farther.addresses);
        }
        port
    }

    fn for_class(self: &Arc<Self>, class: &str) -> &Arc<Self> {
        self.farther.as_ref().filter(|farther| farther.location.has_class(class)).unwrap_or(self)
    }

    fn limits(&self) -> Limits {
        self.limits
    }

    fn reach(&self, memory: &Memory) -> Reach {
        self.location.reach(memory)
    }

    fn register(self: &Arc<Self>, memory: &Memory, offset: u64, len: usize) -> Result<Keyed<Self>> {
        let decline = |why| Err(left_to_the_stream(self.location.name(), why));
        if !memory.writable || !memory.locally_writable {
            return decline("every key that UCX makes lets its holder write");
        }
        let address = memory.address + offset as usize;
        let span = Span { address: address as *mut u8, len };
        let (registered, is_exact) = self.map(span, memory.device.is_none())?;
        if !is_exact {
            return decline("UCX has registered more than the region");
        }
        if memory.device.is_some() && registered.memory_type == UCS_MEMORY_TYPE_HOST {
            return decline("this build of UCX would copy the GPU's memory with the CPU");
        }
        let key = [&(address as u64).to_le_bytes()[..], &self.pack(&registered)?].concat();
        Ok((registered, key))
    }

    fn endpoint(self: &Arc<Self>, depth: Option<usize>) -> Result<UcxEndpoint> {
        // UCX's own send queue has this many entries, and it keeps a list of what does not fit.
        UcxEndpoint::open(self, depth.unwrap_or(256))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[ignore = "needs the RDMA virtual machine"]
    fn a_loopback_confirms_a_read_in_vm() {
        let path = concat!(module_path!(), "::a_loopback_confirms_a_read_in_vm");
        crate::middleware::loopback_test::run::<Registered>(path, "ucx", ("UCX_TLS", "rc_verbs"));
    }

    #[test]
    fn a_setting_that_ucx_refuses_is_an_error() {
        let Ok(api) = Api::get() else { return ferrywire_test_support::skip("libucx0") };
        let open = |name, value: &str| {
            let settings = [("TLS", "self".into()), (name, value.into())];
            Context::open(api, UCP_FEATURE_TAG, &settings).map(drop)
        };
        let error = open("RNDV_SCHEME", "sideways").unwrap_err().to_string();
        assert!(error.contains("setting RNDV_SCHEME to \"sideways\""), "{error}");
        // Settings for a NIC, which only the virtual machine's tests would reach otherwise.
        for (name, value) in [
            ("SHM_DEVICES", ""),
            ("PREFER_OFFLOAD", "y"),
            ("KEEPALIVE_INTERVAL", "inf"),
            ("UD_ETH_DGID_CHECK", "n"),
            ("IB_ASYNC_EVENTS", "n"),
        ] {
            open(name, value).unwrap();
        }
    }
}
