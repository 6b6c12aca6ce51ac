//! One link's worker, with its endpoint to the peer.

use std::ffi::c_int;
use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use super::admission::Admission;
use super::api::Api;
use super::context::{Registered, UcxPort};
use super::fork::EventThreadUser;
use super::is_reliable_rdma;
use super::requests::{Requests, request_of};
use super::sys::*;
use crate::middleware::signals::keeping_signals;
use crate::middleware::{Completion, Endpoint, Pool, Started, Step, Token, Transfer};
use crate::{Direction, Error, ErrorKind, Result, Sleep, Span};

/// UCX takes addresses and keys without a length, so a short one is padded by this much.
const PADDING: usize = 4096;

pub struct UcxEndpoint {
    api: &'static Api,
    worker: Handle,
    /// Null before `connect` and after `abort`.
    endpoint: Handle,
    /// To this worker itself. Null until a read into a GPU needs it.
    loopback: Handle,
    /// Over TCP, until the worker may make progress.
    admission: Option<Admission>,
    wait: c_int,
    address: Vec<u8>,
    /// Each lane's transport and device, and whether it carries puts.
    lanes: Vec<(String, bool)>,
    // Dropped after the worker, in this order.
    requests: Requests,
    pool_registration: Option<Registered>,
    pool: Pool,
    port: Arc<UcxPort>,
    _user: EventThreadUser,
}

// SAFETY: the worker is made for use by one thread at a time.
unsafe impl Send for UcxEndpoint {}

pub struct Key {
    api: &'static Api,
    raw: Handle,
    base: u64,
    /// The endpoint that it was unpacked for.
    endpoint: Handle,
}

// SAFETY: it moves only with its endpoint.
unsafe impl Send for Key {}

impl Drop for Key {
    fn drop(&mut self) {
        // SAFETY: its worker still lives, and no operation uses it.
        unsafe { (self.api.ucp_rkey_destroy)(self.raw) }
    }
}

fn padded(bytes: &[u8]) -> Vec<u8> {
    [bytes, &[0; PADDING]].concat()
}

/// Reads lines such as `lane[0]:  2:rc_verbs/mlx5_0:1.0 md[4] -> md[4]/ib rma_bw#0 am`.
fn lanes(printed: &str) -> Vec<(String, bool)> {
    let lanes = printed.lines().filter_map(|line| {
        let mut words = line.split_once("lane[")?.1.split_whitespace();
        let resource = words.nth(1)?.split_once(':')?.1.rsplit_once('.')?.0;
        Some((resource.to_owned(), words.any(|word| word.starts_with("rma"))))
    });
    lanes.collect()
}

impl UcxEndpoint {
    pub fn open(port: &Arc<UcxPort>, depth: usize) -> Result<Self> {
        let api = port.context.api;
        let user = EventThreadUser::new()?;
        let depth = if port.limits.rma { depth } else { 0 };
        let pool = Pool::new(port.limits.slot, depth)?;
        let pool_registration =
            if port.limits.direct { None } else { Some(port.map(pool.whole(), true)?.0) };
        let mut this = Self {
            api,
            worker: ptr::null_mut(),
            endpoint: ptr::null_mut(),
            loopback: ptr::null_mut(),
            admission: None,
            wait: -1,
            address: Vec::new(),
            lanes: Vec::new(),
            requests: Requests::new(api, Token::count(depth)),
            pool_registration,
            pool,
            port: Arc::clone(port),
            _user: user,
        };
        if let Some(callers) = port.callers {
            let (admission, address) = Admission::new(callers, || this.make_worker())?;
            (this.admission, this.address) = (Some(admission), address);
        } else {
            this.address = this.make_worker()?;
        }
        Ok(this)
    }

    /// Gives the worker's address.
    fn make_worker(&mut self) -> Result<Vec<u8>> {
        let (api, name) = (self.api, self.port.location.name());
        let params = ucp_worker_params_t {
            field_mask: UCP_WORKER_PARAM_FIELD_THREAD_MODE | UCP_WORKER_PARAM_FIELD_FLAGS,
            thread_mode: UCS_THREAD_MODE_SERIALIZED,
            flags: UCP_WORKER_FLAG_IGNORE_REQUEST_LEAK,
            ..Default::default()
        };
        let (context, mut worker) = (self.port.context.raw, ptr::null_mut());
        // SAFETY: the context is open.
        let create = || unsafe { (api.ucp_worker_create)(context, &params, &mut worker) };
        keeping_signals(|| api.check(name, "making a worker", create))?;
        self.worker = worker;
        let mut address = ptr::null_mut();
        let mut len = 0;
        // SAFETY: the worker is open; its address is copied, then released.
        unsafe {
            api.check(name, "asking for a wake-up descriptor", || {
                (api.ucp_worker_get_efd)(worker, &mut self.wait)
            })?;
            api.check(name, "naming a worker", || {
                (api.ucp_worker_get_address)(worker, &mut address, &mut len)
            })?;
            let copy = std::slice::from_raw_parts(address, len).to_vec();
            (api.ucp_worker_release_address)(worker, address);
            Ok(copy)
        }
    }

    fn make_endpoint(&self, address: &[u8]) -> Result<Handle> {
        let address = padded(address);
        let params = ucp_ep_params_t {
            field_mask: UCP_EP_PARAM_FIELD_REMOTE_ADDRESS
                | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE
                | UCP_EP_PARAM_FIELD_ERR_HANDLER,
            address: address.as_ptr(),
            err_mode: UCP_ERR_HANDLING_MODE_PEER,
            err_handler: self.requests.error_handler(),
            _rest: [0; 8],
        };
        let mut endpoint = ptr::null_mut();
        // SAFETY: the worker is open, and the handler's argument outlives it.
        let create = || unsafe { (self.api.ucp_ep_create)(self.worker, &params, &mut endpoint) };
        self.api.check(self.port.location.name(), "connecting", create)?;
        Ok(endpoint)
    }

    /// Gives the number of lanes.
    fn connect_to_peer(&mut self, address: &[u8]) -> Result<usize> {
        self.endpoint = self.make_endpoint(address)?;
        // SAFETY: the endpoint has just been made.
        let print = |stream| unsafe { (self.api.ucp_ep_print_info)(self.endpoint, stream) };
        self.lanes = lanes(&self.api.printed(print));
        Ok(self.lanes.len())
    }

    fn unpack(&self, endpoint: Handle, key: &[u8]) -> Result<Key> {
        let (base, packed) = key
            .split_first_chunk()
            .ok_or_else(|| Error::failed("the peer sent a malformed key"))?;
        let api = self.api;
        let packed = padded(packed);
        let mut raw = ptr::null_mut();
        // SAFETY: the endpoint is connected.
        let unpack = || unsafe { (api.ucp_ep_rkey_unpack)(endpoint, packed.as_ptr(), &mut raw) };
        api.check(self.port.location.name(), "unpacking a key", unpack)?;
        Ok(Key { api, raw, base: u64::from_le_bytes(*base), endpoint })
    }

    fn may_progress(&mut self) -> Result<bool> {
        if let Some(admission) = &mut self.admission
            && admission.is_settled()?
        {
            self.admission = None;
        }
        Ok(self.admission.is_none())
    }

    fn error(&self, doing: &str, status: ucs_status_t) -> Error {
        // On a NIC, a refused key reads as a reset too.
        let hung_up = self.port.limits.direct
            && matches!(status, UCS_ERR_CONNECTION_RESET | UCS_ERR_NOT_CONNECTED);
        let kind = if hung_up { ErrorKind::HungUp } else { ErrorKind::Failed };
        Error::new(kind, format!("{}: {doing}: {}", self.describe(), self.api.words(status)))
    }

    /// `registered` is `None` for the pool and for unregistered host memory.
    fn params(
        &self,
        token: Token,
        span: Span,
        registered: Option<&Registered>,
    ) -> ucp_request_param_t {
        let mut params = self.requests.params(token);
        params.op_attr_mask |= UCP_OP_ATTR_FIELD_MEMORY_TYPE;
        params.memory_type = UCS_MEMORY_TYPE_HOST;
        if let Some(registered) =
            registered.or(self.pool_registration.as_ref().filter(|_| self.pool.contains(span)))
        {
            params.op_attr_mask |= UCP_OP_ATTR_FIELD_MEMH;
            params.memh = registered.raw;
            params.memory_type = registered.memory_type;
        }
        params
    }

    fn track(&mut self, doing: &str, token: Token, result: Handle) -> Result<Started> {
        self.requests.track(token, result).map_err(|status| self.error(doing, status))
    }

    fn progress(&self) -> bool {
        // SAFETY: the worker is open.
        unsafe { (self.api.ucp_worker_progress)(self.worker) != 0 }
    }
}

impl Endpoint for UcxEndpoint {
    type Registered = Registered;
    type Key = Key;

    fn pool(&self) -> &Pool {
        &self.pool
    }

    fn describe(&self) -> String {
        let mut lanes: Vec<_> = self.lanes.iter().map(|(resource, _)| resource.as_str()).collect();
        lanes.dedup();
        format!(
            "UCX {}",
            if lanes.is_empty() { self.port.location.name().into() } else { lanes.join(", ") }
        )
    }

    fn address(&self) -> &[u8] {
        &self.address
    }

    fn connect(&mut self, address: &[u8], step: Step) -> Result<()> {
        // The low bits give the address's version, and UCX aborts on one that it does not know.
        if address.len() < 8 || address[0] & 0xf > 1 {
            let name = self.port.location.name();
            return Err(Error::failed(format!("UCX {name}: the peer's address is malformed")));
        }
        let Some(mut admission) = self.admission.take() else {
            return self.connect_to_peer(address).map(drop);
        };
        let outcome = admission.connect(address, step, || self.connect_to_peer(address));
        self.admission = Some(admission);
        outcome.map(|calls| self.address.extend(calls))
    }

    fn confirmation(&self) -> Option<Vec<u8>> {
        self.admission.as_ref()?.confirmation()
    }

    fn confirm(&mut self, confirmation: &[u8]) {
        self.admission.iter_mut().for_each(|admission| admission.confirm(confirmation));
    }

    fn reaches_natively(&self) -> bool {
        let mut carriers = self.lanes.iter().filter(|(_, puts)| *puts).peekable();
        carriers.peek().is_some() && carriers.all(|(resource, _)| is_reliable_rdma(resource))
    }

    unsafe fn send(&mut self, tag: u64, from: Span, token: Token) -> Result<Started> {
        let params = self.params(token, from, None);
        // SAFETY: the endpoint is connected, and the caller vouches for the memory.
        let result = unsafe {
            (self.api.ucp_tag_send_nbx)(self.endpoint, from.address, from.len, tag, &params)
        };
        self.track("sending", token, result)
    }

    unsafe fn receive(&mut self, tag: u64, into: Span, token: Token) -> Result<Started> {
        let params = self.params(token, into, None);
        // SAFETY: the worker is open, and the caller vouches for the memory.
        let result = unsafe {
            (self.api.ucp_tag_recv_nbx)(self.worker, into.address, into.len, tag, u64::MAX, &params)
        };
        self.track("posting a receive", token, result)
    }

    fn import(&mut self, key: &[u8]) -> Result<Key> {
        self.unpack(self.endpoint, key)
    }

    fn import_own(&mut self, key: &[u8]) -> Result<Key> {
        if self.loopback.is_null() {
            self.loopback = self.make_endpoint(&self.address)?;
        }
        self.unpack(self.loopback, key)
    }

    unsafe fn transfer(&mut self, transfer: Transfer<'_, Self>, token: Token) -> Result<Started> {
        let Transfer { direction, local, registered, key, offset, .. } = transfer;
        let params = self.params(token, local, registered);
        let start =
            if direction == Direction::Write { self.api.ucp_put_nbx } else { self.api.ucp_get_nbx };
        // SAFETY: the key is this endpoint's, and the caller vouches for the memory.
        let result = unsafe {
            start(
                key.endpoint,
                local.address,
                local.len,
                key.base.wrapping_add(offset),
                key.raw,
                &params,
            )
        };
        self.track("posting a transfer", token, result)
    }

    fn flush(&mut self, token: Token) -> Result<Started> {
        // SAFETY: the endpoint is connected.
        let result =
            unsafe { (self.api.ucp_ep_flush_nbx)(self.endpoint, &self.requests.params(token)) };
        self.track("flushing", token, result)
    }

    fn poll(&mut self, completions: &mut Vec<Completion>) -> Result<()> {
        if self.may_progress()? {
            self.progress();
        }
        self.requests.collect(completions).map_err(|status| self.error("the link failed", status))
    }

    fn prepare_sleep(&mut self, sleep: &mut Sleep) -> Result<()> {
        if !self.may_progress()? {
            sleep.at_most(Duration::from_micros(500));
            return Ok(());
        }
        let busy = self.progress() || self.requests.has_mail();
        // SAFETY: the worker is open.
        match if busy { UCS_ERR_BUSY } else { unsafe { (self.api.ucp_worker_arm)(self.worker) } } {
            UCS_OK => sleep.readable.push(self.wait),
            UCS_ERR_BUSY => sleep.at_most(Duration::ZERO),
            status => return Err(self.error("preparing to wait", status)),
        }
        // Over shared memory, nothing wakes a sender when the peer's queue has room again.
        if self.requests.is_sending() {
            sleep.at_most(Duration::from_millis(1));
        }
        Ok(())
    }

    fn abort(&mut self) {
        let api = self.api;
        let force = ucp_request_param_t {
            op_attr_mask: UCP_OP_ATTR_FIELD_FLAGS,
            flags: UCP_EP_CLOSE_FLAG_FORCE,
            ..Default::default()
        };
        // No progress may follow: it would answer the peer's requests with a new endpoint, and UCX
        // 1.13 aborts when a worker is destroyed with such an answer unsent.
        let endpoints = [&mut self.endpoint, &mut self.loopback].map(std::mem::take);
        for endpoint in endpoints.into_iter().filter(|endpoint| !endpoint.is_null()) {
            // SAFETY: the endpoint is open, and is not used again.
            unsafe {
                if let Ok(Some(request)) = request_of((api.ucp_ep_close_nbx)(endpoint, &force)) {
                    (api.ucp_request_free)(request);
                }
            }
        }
    }
}

impl Drop for UcxEndpoint {
    fn drop(&mut self) {
        self.abort();
        if !self.worker.is_null() {
            // SAFETY: its endpoints and keys are gone. This closes its sockets and queue pairs, so
            // whatever it could not cancel moves no further.
            unsafe { (self.api.ucp_worker_destroy)(self.worker) }
        }
    }
}
