//! The requests of one worker, and the callbacks through which UCX ends them.

use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use super::api::Api;
use super::sys::*;
use crate::middleware::{Completion, Started, Token};
use ferrywire_sys::sync::lock;

#[derive(Default)]
struct Reports {
    /// Each request that ended, with its status and the length it received.
    ended: Vec<(Token, ucs_status_t, usize)>,
    failure: Option<ucs_status_t>,
}

/// UCX may report from its own thread.
#[derive(Default)]
struct Mailbox {
    has_mail: AtomicBool,
    reports: Mutex<Reports>,
}

impl Mailbox {
    fn lock(&self) -> MutexGuard<'_, Reports> {
        lock(&self.reports)
    }

    fn post(&self, write: impl FnOnce(&mut Reports)) {
        write(&mut self.lock());
        self.has_mail.store(true, Ordering::Release);
    }
}

/// A request's user data.
struct Sender {
    mailbox: Arc<Mailbox>,
    token: Token,
}

/// It outlives its worker.
pub struct Requests {
    api: &'static Api,
    mailbox: Arc<Mailbox>,
    senders: Vec<Sender>,
    /// By token; null where there is none.
    open: Vec<Handle>,
    /// How many of those are not receives.
    sending: usize,
}

unsafe extern "C" fn sent(_request: Handle, status: ucs_status_t, sender: *const Sender) {
    // SAFETY: it is the user data that `params` gave.
    let sender = unsafe { &*sender };
    sender.mailbox.post(|reports| reports.ended.push((sender.token, status, 0)));
}

unsafe extern "C" fn received(
    _request: Handle,
    status: ucs_status_t,
    info: *const ucp_tag_recv_info_t,
    sender: *const Sender,
) {
    // SAFETY: as above, and a receive that succeeded has its description.
    let (sender, len) = unsafe { (&*sender, if status == UCS_OK { (*info).length } else { 0 }) };
    sender.mailbox.post(|reports| reports.ended.push((sender.token, status, len)));
}

unsafe extern "C" fn failed(mailbox: Handle, _endpoint: Handle, status: ucs_status_t) {
    // SAFETY: it is the argument that `error_handler` gave.
    unsafe { &*mailbox.cast::<Mailbox>() }.post(|reports| reports.failure = Some(status));
}

/// Reads a `ucs_status_ptr_t`: a request, nothing left to do, or a failure.
pub fn request_of(result: Handle) -> Result<Option<Handle>, ucs_status_t> {
    match result.addr().cast_signed() {
        0 => Ok(None),
        status if (isize::from(UCS_ERR_LAST)..0).contains(&status) => Err(status as ucs_status_t),
        _ => Ok(Some(result)),
    }
}

impl Requests {
    pub fn new(api: &'static Api, tokens: usize) -> Self {
        let mailbox = Arc::<Mailbox>::default();
        let senders = (0..tokens)
            .map(|n| Sender { mailbox: Arc::clone(&mailbox), token: Token(n) })
            .collect();
        Self { api, mailbox, senders, open: vec![ptr::null_mut(); tokens], sending: 0 }
    }

    pub fn error_handler(&self) -> ucp_err_handler_t {
        ucp_err_handler_t { cb: failed, arg: Arc::as_ptr(&self.mailbox).cast_mut().cast() }
    }

    pub fn params(&self, token: Token) -> ucp_request_param_t {
        let mut params = ucp_request_param_t {
            op_attr_mask: UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA,
            cb: sent as *const _,
            user_data: ptr::from_ref(&self.senders[token.0]).cast_mut().cast(),
            ..Default::default()
        };
        if token.is_receive() {
            params.op_attr_mask |= UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
            params.cb = received as *const _;
        }
        params
    }

    pub fn track(&mut self, token: Token, result: Handle) -> Result<Started, ucs_status_t> {
        let Some(request) = request_of(result)? else { return Ok(Started::Done) };
        self.open[token.0] = request;
        self.sending += usize::from(!token.is_receive());
        Ok(Started::Pending)
    }

    pub fn has_mail(&self) -> bool {
        self.mailbox.has_mail.load(Ordering::Acquire)
    }

    /// Frees the requests that have ended, appends those that succeeded, and gives any failure.
    pub fn collect(&mut self, completions: &mut Vec<Completion>) -> Result<(), ucs_status_t> {
        if !self.has_mail() {
            return Ok(());
        }
        self.mailbox.has_mail.swap(false, Ordering::AcqRel);
        let Reports { ended, failure } = &mut *self.mailbox.lock();
        for (token, status, len) in ended.drain(..) {
            let request = std::mem::take(&mut self.open[token.0]);
            if !request.is_null() {
                // SAFETY: the request has ended, and is freed once.
                unsafe { (self.api.ucp_request_free)(request) };
                self.sending -= usize::from(!token.is_receive());
            }
            match status {
                UCS_OK => completions.push(Completion { token, len }),
                _ => *failure = failure.or(Some(status)),
            }
        }
        failure.map_or(Ok(()), Err)
    }

    /// Whether anything but a receive is under way.
    pub fn is_sending(&self) -> bool {
        self.sending > 0
    }
}
