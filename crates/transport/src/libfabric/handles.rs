//! The library objects behind one link.

use std::cell::UnsafeCell;
use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::Arc;

use super::api::Object;
use super::domain::Domain;
use super::environment::tuned_for;
use super::sys::*;
use crate::Result;
use crate::middleware::signals::keeping_signals;
use crate::middleware::{Nic, Pool, Token};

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
    pub domain: Arc<Domain>,
}

// SAFETY: only the library reads or writes the contexts.
unsafe impl Sync for Handles {}

impl Handles {
    pub fn open(domain: &Arc<Domain>) -> Result<Self> {
        // The `shm` provider installs its signal handlers with its first endpoint.
        let mut this = keeping_signals(|| Self::create(domain))?;
        let endpoint = &this.endpoint;
        domain.check("binding the address vector", endpoint.bind(&this.peers, 0))?;
        domain
            .check("binding the completion queue", endpoint.bind(&this.queue, FI_SEND | FI_RECV))?;
        if domain.core == "efa" {
            // It would reach same-host peers through `shm`, which revokes no key. A release that
            // lacks this option also fails `has_device_rdma`.
            this.forbid_shared_memory();
        }
        domain.check("enabling an endpoint", endpoint.enable())?;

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
        Ok(this)
    }

    fn create(domain: &Arc<Domain>) -> Result<Self> {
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
                let size = 2 * Token::COUNT;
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

            let pool = Pool::new(domain.limits().slot)?;
            let open =
                || Object::open(|out| (calls.endpoint)(parent, domain.info.as_ptr(), out, none));
            let endpoint = tuned_for(&domain.info.provider(), open)
                .map_err(|code| domain.failed("opening an endpoint", code))?;
            let contexts = (0..Token::COUNT).map(|_| UnsafeCell::default()).collect();
            let domain = Arc::clone(domain);
            Ok(Self {
                endpoint,
                pool_registration: None,
                queue,
                peers,
                pool,
                contexts,
                wait,
                domain,
            })
        }
    }

    fn forbid_shared_memory(&self) {
        let (option, no) = (FI_OPT_SHARED_MEMORY_PERMITTED, false);
        // SAFETY: the endpoint is open, and the option is a bool.
        unsafe {
            ((*self.endpoint.get().ops).setopt)(
                self.endpoint.fid(),
                FI_OPT_ENDPOINT,
                option,
                (&raw const no).cast(),
                1,
            );
        }
    }

    /// Whether EFA's NIC itself writes and reads. Older ones leave that to the library, which goes
    /// on with a write whose key has been closed.
    pub fn has_device_rdma(&self) -> bool {
        let is_off = |option| {
            let (mut value, mut len) = (1u8, 1);
            // SAFETY: the endpoint is open, and each option is a bool.
            let code = unsafe {
                ((*self.endpoint.get().ops).getopt)(
                    self.endpoint.fid(),
                    FI_OPT_ENDPOINT,
                    option,
                    (&raw mut value).cast(),
                    &mut len,
                )
            };
            code == 0 && value == 0
        };
        self.domain.api.version >= version(1, 19)
            && is_off(FI_OPT_EFA_EMULATED_READ)
            && is_off(FI_OPT_EFA_EMULATED_WRITE)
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
        (index < Token::COUNT).then_some(Token(index))
    }
}

impl Drop for Handles {
    fn drop(&mut self) {
        // An endpoint refuses to close while a registration is bound to it.
        if self.domain.needs(FI_MR_ENDPOINT) {
            self.pool_registration = None;
        }
    }
}
