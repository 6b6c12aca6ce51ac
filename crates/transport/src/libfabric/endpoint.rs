//! One link's endpoint: posts operations and reads their completions.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::api::socket_ip;
use super::domain::{Domain, Key, Registered};
use super::handles::Handles;
use super::peer_lock::PeerLock;
use super::sys::*;
use crate::middleware::{Completion, Endpoint, Pool, Started, Token, Transfer};
use crate::{Direction, Error, ErrorKind, Result, Sleep, Span};
use ferrywire_sys::library::text;

const BATCH: usize = 32;
/// The bounds of a nap, on a provider with no descriptor to wait on.
const NAPS: [Duration; 2] = [Duration::from_micros(50), Duration::from_millis(10)];
/// `IBV_WC_REM_ACCESS_ERR`, which older `verbs` providers report only as their own code.
const VERBS_ACCESS_ERROR: c_int = 10;

pub struct FabricEndpoint {
    /// Only for `shm`. It says that this end is closed before the handles go.
    peer_lock: Option<PeerLock>,
    handles: Arc<Handles>,
    /// The library's name for the endpoint, then any peer lock's id.
    address: Vec<u8>,
    /// The library's file in /dev/shm, until the peer is known to have opened it.
    file: Option<String>,
    peer: u64,
    description: String,
    inject_size: usize,
    active: bool,
    idle_since: Instant,
}

impl FabricEndpoint {
    pub fn open(domain: &Arc<Domain>) -> Result<Self> {
        let handles = Arc::new(Handles::open(domain)?);
        let mut address = handles.name()?;
        let description = format!("libfabric {}{}", domain.name(), spell(domain, &address));
        let (mut peer_lock, mut file) = (None, None);
        if domain.core == "shm" {
            file = spell(domain, &address)
                .split_once("://")
                .map(|(_, file)| format!("/dev/shm/{file}"));
            address.extend(peer_lock.insert(PeerLock::new(&handles)?).id);
        }
        Ok(Self {
            peer_lock,
            handles,
            address,
            file,
            peer: FI_ADDR_UNSPEC,
            description,
            inject_size: domain.info.inject_size(),
            active: true,
            idle_since: Instant::now(),
        })
    }

    fn error(&self, doing: &str, code: c_int, detail: &str) -> Error {
        let kind = match code.saturating_abs() {
            libc::ECONNRESET | libc::ENOTCONN | libc::EPIPE | libc::ESHUTDOWN => ErrorKind::HungUp,
            _ => ErrorKind::Failed,
        };
        let cause = self.handles.domain.api.words(code);
        Error::new(kind, format!("{}: {doing}: {cause}{detail}", self.description))
    }

    fn started(&self, doing: &str, code: isize, success: Started) -> Result<Started> {
        match code as c_int {
            0 => Ok(success),
            code if code == -libc::EAGAIN => Ok(Started::Busy),
            code => Err(self.error(doing, code, "")),
        }
    }

    fn descriptor(&self, span: Span) -> *mut c_void {
        if self.handles.pool.contains(span) {
            self.handles.pool_descriptor()
        } else {
            ptr::null_mut()
        }
    }

    fn message(
        &self,
        span: &Span,
        descriptor: &mut *mut c_void,
        addr: u64,
        tag: u64,
        token: Token,
    ) -> fi_msg_tagged {
        let context = self.handles.context(token);
        fi_msg_tagged {
            msg_iov: span,
            desc: descriptor,
            iov_count: 1,
            addr,
            tag,
            ignore: 0,
            context,
            data: 0,
        }
    }

    /// Appends a batch of completions.
    fn read_queue(&self, completions: &mut Vec<Completion>) -> Result<()> {
        let queue = &self.handles.queue;
        let mut entries = [fi_cq_msg_entry::default(); BATCH];
        // SAFETY: the queue is open, with entries of this format.
        let count = unsafe { ((*queue.get().ops).read)(queue.fid(), entries.as_mut_ptr(), BATCH) };
        match count as c_int {
            0.. => {}
            code if code == -libc::EAGAIN => return Ok(()),
            code if code == -FI_EAVAIL => return Err(self.read_error()),
            code => return Err(self.error("reading completions", code, "")),
        }
        for entry in &entries[..count as usize] {
            let token = self.handles.token(entry.op_context);
            let token =
                token.ok_or_else(|| self.error("matching a completion", libc::EPROTO, ""))?;
            completions.push(Completion { token, len: entry.len });
        }
        Ok(())
    }

    fn read_error(&self) -> Error {
        let queue = &self.handles.queue;
        let mut entry = fi_cq_err_entry::default();
        let mut buffer = [0; 256];
        // SAFETY: the queue is open, and the entry's data is valid until it is next read.
        let detail = unsafe {
            let calls = &*queue.get().ops;
            let count = (calls.readerr)(queue.fid(), &mut entry, 0);
            if count < 1 {
                return self.error("reading the error queue", count as c_int, "");
            }
            let code = entry.prov_errno;
            let room = buffer.len() - 1;
            let words = || {
                text((calls.strerror)(queue.fid(), code, entry.err_data, buffer.as_mut_ptr(), room))
            };
            (code != 0).then(words).map_or(String::new(), |words| format!(" ({words})"))
        };
        let error = self.error("an operation failed", entry.err, &detail);
        let refused = entry.err == libc::EACCES
            || self.handles.domain.core == "verbs" && entry.prov_errno == VERBS_ACCESS_ERROR;
        match self.handles.token(entry.op_context) {
            Some(Token(post)) if refused => {
                Error::new(ErrorKind::Refused { post }, error.to_string())
            }
            _ => error,
        }
    }

    fn read_shared_queue(
        &self,
        peer_lock: &PeerLock,
        completions: &mut Vec<Completion>,
    ) -> Result<()> {
        let (before, was_closed) = (completions.len(), peer_lock.peer_has_closed());
        let Some(guard) = peer_lock.try_lock_own() else { return Ok(()) };
        let read = self.read_queue(completions);
        drop(guard);
        if !peer_lock.peer_has_closed() {
            return read;
        }
        // A long message is read from its sender's memory, which may have been reused by now.
        let is_sound = |c: &&Completion| !c.token.is_receive() || c.len <= self.inject_size;
        let sound = before + completions[before..].iter().take_while(is_sound).count();
        if read.is_ok() && sound == completions.len() && (sound > before || !was_closed) {
            return Ok(());
        }
        completions.truncate(sound);
        Err(Error::new(ErrorKind::HungUp, format!("{}: the peer closed its end", self.description)))
    }
}

/// An endpoint's name for people, after a space, where its format is known.
fn spell(domain: &Domain, name: &[u8]) -> String {
    match (domain.info.get().addr_format, socket_ip(name)) {
        (FI_ADDR_STR, _) => format!(" {}", String::from_utf8_lossy(name).trim_end_matches('\0')),
        (FI_SOCKADDR..=FI_SOCKADDR_IN6, Some(ip)) => {
            format!(" {}", std::net::SocketAddr::new(ip, u16::from_be_bytes([name[2], name[3]])))
        }
        _ => String::new(),
    }
}

impl Endpoint for FabricEndpoint {
    type Registered = Registered;
    type Key = Key;

    fn pool(&self) -> &Pool {
        &self.handles.pool
    }

    fn describe(&self) -> String {
        self.description.clone()
    }

    fn address(&self) -> &[u8] {
        &self.address
    }

    fn connect(&mut self, mut name: &[u8]) -> Result<()> {
        let domain = &self.handles.domain;
        let malformed = || {
            Error::failed(format!("libfabric {}: the peer's address is malformed", domain.name()))
        };
        if let Some(peer_lock) = &mut self.peer_lock {
            let id;
            (name, id) = name.split_last_chunk().ok_or_else(malformed)?;
            peer_lock.connect(*id)?;
        }
        // The library takes no length: it goes by the format.
        let fits = match domain.info.get().addr_format {
            FI_ADDR_STR => name.len() <= 256 && name.contains(&0),
            FI_SOCKADDR..=FI_SOCKADDR_IN6 => {
                name.len() == self.address.len() && name[..2] == self.address[..2]
            }
            _ => name.len() == self.address.len(),
        };
        if !fits {
            return Err(malformed());
        }
        let peers = &self.handles.peers;
        let mut padded = name.to_vec();
        // libfabric 2.6 takes a short cut to an endpoint of its own process, and crashes on the
        // first long message. Another spelling of the same file avoids the short cut.
        if self.peer_lock.as_ref().is_some_and(PeerLock::has_local_peer)
            && let Some(scheme) = padded.windows(3).position(|three| three == b"://")
        {
            padded.insert(scheme + 3, b'/');
        }
        padded.resize(512, 0);
        // SAFETY: the vector is open, and the name is as long as its format needs.
        let count = unsafe {
            ((*peers.get().ops).insert)(
                peers.fid(),
                padded.as_ptr(),
                1,
                &mut self.peer,
                0,
                ptr::null_mut(),
            )
        };
        if count != 1 {
            return Err(domain.failed(
                "adding the peer's address",
                if count < 0 { count } else { libc::EADDRNOTAVAIL },
            ));
        }
        let peer = spell(domain, name);
        if !peer.is_empty() {
            self.description += &format!(" to{peer}");
        }
        Ok(())
    }

    unsafe fn send(&mut self, tag: u64, from: Span, token: Token) -> Result<Started> {
        self.active = true;
        let guard = self.peer_lock.as_ref().map(PeerLock::try_lock_peers);
        if matches!(guard, Some(None)) {
            return Ok(Started::Busy);
        }
        let endpoint = &self.handles.endpoint;
        // SAFETY: the endpoint is open, and the caller vouches for the memory.
        unsafe {
            let calls = &*endpoint.get().tagged;
            if from.len <= self.inject_size {
                let code = (calls.inject)(endpoint.fid(), from.address, from.len, self.peer, tag);
                return self.started("sending", code, Started::Done);
            }
            let mut descriptor = self.descriptor(from);
            let message = self.message(&from, &mut descriptor, self.peer, tag, token);
            self.started(
                "sending",
                (calls.sendmsg)(endpoint.fid(), &message, FI_COMPLETION),
                Started::Pending,
            )
        }
    }

    unsafe fn receive(&mut self, tag: u64, into: Span, token: Token) -> Result<Started> {
        let guard = self.peer_lock.as_ref().map(PeerLock::try_lock_own);
        if matches!(guard, Some(None)) {
            return Ok(Started::Busy);
        }
        let endpoint = &self.handles.endpoint;
        let mut descriptor = self.descriptor(into);
        let message = self.message(&into, &mut descriptor, FI_ADDR_UNSPEC, tag, token);
        // SAFETY: the endpoint is open, and the caller vouches for the memory.
        let code =
            unsafe { ((*endpoint.get().tagged).recvmsg)(endpoint.fid(), &message, FI_COMPLETION) };
        self.started("posting a receive", code, Started::Pending)
    }

    fn import(&mut self, key: &[u8]) -> Result<Key> {
        Key::decode(key).ok_or_else(|| Error::failed("the peer sent a malformed key"))
    }

    unsafe fn transfer(&mut self, transfer: Transfer<'_, Self>, token: Token) -> Result<Started> {
        self.active = true;
        let Transfer { direction, local, registered, key, offset } = transfer;
        let mut descriptor =
            registered.map_or(self.handles.pool_descriptor(), Registered::descriptor);
        let remote =
            fi_rma_iov { addr: key.base.wrapping_add(offset), len: local.len, key: key.key };
        let message = fi_msg_rma {
            msg_iov: &local,
            desc: &mut descriptor,
            iov_count: 1,
            addr: self.peer,
            rma_iov: &remote,
            rma_iov_count: 1,
            context: self.handles.context(token),
            data: 0,
        };
        let endpoint = &self.handles.endpoint;
        // SAFETY: the endpoint is open with `FI_RMA`, and the caller vouches for the memory.
        let code = unsafe {
            let calls = &*endpoint.get().rma;
            match direction {
                Direction::Write => {
                    (calls.writemsg)(endpoint.fid(), &message, FI_COMPLETION | FI_DELIVERY_COMPLETE)
                }
                Direction::Read => (calls.readmsg)(endpoint.fid(), &message, FI_COMPLETION),
            }
        };
        self.started("posting a transfer", code, Started::Pending)
    }

    fn poll(&mut self, completions: &mut Vec<Completion>) -> Result<()> {
        match &self.peer_lock {
            Some(peer_lock) => self.read_shared_queue(peer_lock, completions)?,
            None => self.read_queue(completions)?,
        }
        self.active |= !completions.is_empty();
        // The library leaves its file behind when the process is killed.
        if let Some(file) = self.file.take_if(|_| completions.iter().any(|c| c.token.is_receive()))
        {
            let _ = std::fs::remove_file(file);
        }
        Ok(())
    }

    fn prepare_sleep(&mut self, sleep: &mut Sleep) -> Result<()> {
        let Some(wait) = self.handles.wait else {
            if std::mem::take(&mut self.active) {
                self.idle_since = Instant::now();
            }
            sleep.at_most((self.idle_since.elapsed() / 8).clamp(NAPS[0], NAPS[1]));
            return Ok(());
        };
        let fabric = &self.handles.domain.fabric;
        let mut queue = self.handles.queue.fid();
        // SAFETY: both are open.
        match unsafe { ((*fabric.get().ops).trywait)(fabric.fid(), &mut queue, 1) } {
            0 => sleep.readable.push(wait),
            code if code == -libc::EAGAIN => sleep.at_most(Duration::ZERO),
            code => return Err(self.error("preparing to wait", code, "")),
        }
        Ok(())
    }
}
