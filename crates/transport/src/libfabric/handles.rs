//! The library objects behind one link.

use std::cell::UnsafeCell;
use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::api::{Info, Object};
use super::domain::Domain;
use super::efa;
use super::environment::tuned_for;
use super::sys::*;
use crate::middleware::signals::keeping_signals;
use crate::middleware::{Nic, Pool, Token};
use crate::{Error, Result};

/// The entries of each queue, but on EFA.
const QUEUE: usize = 512;
/// How many of those native transfers may take. The queue pair beneath `ofi_rxm` has only 128.
const DEPTH: usize = 448;
const VERBS_DEPTH: usize = 128;

pub struct Handles {
    // Closed in this order: the endpoint before anything that it refers to.
    pub endpoint: Object<fid_ep>,
    pool_registration: Option<Object<fid_mr>>,
    pub queue: Object<fid_cq>,
    pub peers: Object<fid_av>,
    pub pool: Pool,
    /// By token: the scratch space that `FI_CONTEXT` and `FI_CONTEXT2` providers demand.
    contexts: Box<[UnsafeCell<fi_context2>]>,
    pub wait: Option<c_int>,
    /// Some providers keep a pointer to it.
    _info: Info,
    pub domain: Arc<Domain>,
}

// SAFETY: only the library reads or writes the contexts.
unsafe impl Sync for Handles {}

impl Handles {
    /// `depth` is how many native transfers the user wants under way.
    pub fn open(domain: &Arc<Domain>, depth: Option<usize>) -> Result<Self> {
        let mut this = Self::disabled(domain, depth)?;
        let endpoint = &this.endpoint;
        if domain.is_efa() {
            this.configure_efa();
        }
        match endpoint.enable() {
            code if code == -libc::ENOMEM => return Err(out_of_endpoints(domain)),
            code => domain.check("enabling an endpoint", code)?,
        }

        let limits = domain.limits();
        if domain.needs(FI_MR_LOCAL) || limits.rma {
            let access = FI_SEND | FI_RECV | FI_READ | FI_WRITE;
            let registration =
                this.pool_registration.insert(domain.register_host(this.pool.whole(), access)?);
            if domain.needs(FI_MR_ENDPOINT) {
                domain.check("binding a registration", registration.bind(endpoint, 0))?;
                domain.check("enabling a registration", registration.enable())?;
            }
        }
        if let Some(bindings) = &domain.bindings {
            bindings.add_link(endpoint, &this.name()?)?;
        }
        Ok(this)
    }

    /// An endpoint that has no queue pair yet, and whose options can be tried.
    pub fn disabled(domain: &Arc<Domain>, depth: Option<usize>) -> Result<Self> {
        // The `shm` provider installs its signal handlers with its first endpoint.
        let this = keeping_signals(|| Self::create(domain, depth))?;
        let endpoint = &this.endpoint;
        domain.check("binding the address vector", endpoint.bind(&this.peers, 0))?;
        domain
            .check("binding the completion queue", endpoint.bind(&this.queue, FI_SEND | FI_RECV))?;
        Ok(this)
    }

    pub fn configure_efa(&self) -> efa::Abilities {
        let takes_gpu_memory = self.domain.info.get().caps & FI_HMEM != 0;
        efa::configure(&self.endpoint, self.domain.api.version, takes_gpu_memory)
    }

    fn create(domain: &Arc<Domain>, depth: Option<usize>) -> Result<Self> {
        let depth = if domain.limits().rma { depth } else { Some(1) };
        let (info, depth) = if domain.is_efa() {
            let others = domain.endpoints.load(Ordering::Relaxed);
            let (sends, depth) = efa::send_queue(domain.info.send_queue(), others, depth);
            (domain.info.with_queues(sends, efa::RECEIVE_QUEUE)?, depth)
        } else {
            let most = if domain.core == "verbs" { VERBS_DEPTH } else { DEPTH };
            (domain.info.with_queues(QUEUE, QUEUE)?, depth.map_or(most, |depth| depth.min(most)))
        };
        let tokens = Token::count(depth);
        let parent = domain.domain.fid();
        let none = ptr::null_mut();
        // SAFETY: the domain is open, and each call stores its object.
        unsafe {
            let calls = &*domain.domain.get().ops;
            let mut wanted =
                fi_av_attr { r#type: domain.info.domain().av_type, count: 2, ..Default::default() };
            let peers = Object::open(|out| (calls.av_open)(parent, &mut wanted, out, none))
                .map_err(|code| domain.failed("opening an address vector", code))?;

            let open_queue = |wait_obj| {
                let size = 2 * tokens;
                let mut wanted =
                    fi_cq_attr { size, format: FI_CQ_FORMAT_MSG, wait_obj, ..Default::default() };
                Object::open(|out| (calls.cq_open)(parent, &mut wanted, out, none))
            };
            let waitable = open_queue(FI_WAIT_FD)
                .ok()
                .and_then(|queue| Some((queue.wait_descriptor()?, queue)));
            let (wait, queue) = match waitable {
                Some((wait, queue)) => (Some(wait), queue),
                None => (
                    None,
                    open_queue(FI_WAIT_NONE)
                        .map_err(|code| domain.failed("opening a completion queue", code))?,
                ),
            };

            let pool = Pool::new(domain.limits().slot, depth)?;
            let endpoint = tuned_for(domain.api, &info.provider(), || {
                Object::open(|out| (calls.endpoint)(parent, info.as_ptr(), out, none))
                    .map_err(|code| domain.failed("opening an endpoint", code))
            })?;
            let contexts = (0..tokens).map(|_| UnsafeCell::default()).collect();
            domain.endpoints.fetch_add(1, Ordering::Relaxed);
            let domain = Arc::clone(domain);
            Ok(Self {
                endpoint,
                pool_registration: None,
                queue,
                peers,
                pool,
                contexts,
                wait,
                _info: info,
                domain,
            })
        }
    }

    pub fn name(&self) -> Result<Vec<u8>> {
        let mut name = vec![0; 512];
        let mut len = name.len();
        // SAFETY: the endpoint is open, and `len` is the buffer's.
        let code = unsafe {
            ((*self.endpoint.get().cm).getname)(self.endpoint.fid(), name.as_mut_ptr(), &mut len)
        };
        self.domain.check("naming an endpoint", code)?;
        name.truncate(len);
        Ok(name)
    }

    pub fn pool_descriptor(&self) -> *mut c_void {
        self.pool_registration.as_ref().map_or(ptr::null_mut(), |mr| mr.get().mem_desc)
    }

    pub fn context(&self, token: Token) -> Context {
        self.contexts[token.0].get().cast()
    }

    pub fn token(&self, context: usize) -> Option<Token> {
        let index = context.checked_sub(self.contexts.as_ptr().addr())? / size_of::<fi_context2>();
        (index < self.contexts.len()).then_some(Token(index))
    }
}

fn out_of_endpoints(domain: &Domain) -> Error {
    let error = domain.failed("enabling an endpoint", libc::ENOMEM);
    Error::failed(format!(
        "{error}. The NIC has {} endpoints for all processes, and each takes one for each peer: \
         give each process its own NICs with FERRYWIRE_DEVICES",
        domain.info.domain().ep_cnt
    ))
}

impl Drop for Handles {
    fn drop(&mut self) {
        self.domain.endpoints.fetch_sub(1, Ordering::Relaxed);
        // An endpoint refuses to close while a registration is bound to it.
        if self.domain.needs(FI_MR_ENDPOINT) {
            self.pool_registration = None;
        }
        if let Some(bindings) = &self.domain.bindings {
            bindings.remove_link(&self.endpoint);
        }
    }
}
