//! One link's endpoint: posts operations and reads their completions.

use std::ffi::{c_int, c_void};
use std::net::SocketAddr;
use std::ptr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::api::socket_ip;
use super::domain::{Domain, Key, Registered};
use super::handles::Handles;
use super::peer_lock::PeerLock;
use super::sys::*;
use super::waiting::Waiting;
use super::{OVER_SOCKETS, bindings, efa};
use crate::middleware::{Completion, Endpoint, Pool, Started, Step, Token, Transfer, listeners};
use crate::{Direction, Error, ErrorKind, Result, Sleep, Span};
use ferrywire_sys::library::text;

const BATCH: usize = 32;
/// The most writes for one doorbell, so that the NIC starts on them early.
const WRITES_A_DOORBELL: usize = 16;
/// How long a NIC may take to give up on a dead host.
const LONGEST_DRAIN: Duration = Duration::from_secs(30);
/// `IBV_WC_REM_ACCESS_ERR`, which older `verbs` providers report only as their own code.
const VERBS_ACCESS_ERROR: c_int = 10;

/// A key, and the address of the endpoint that takes it.
#[derive(Clone, Copy)]
pub struct Target {
    key: Key,
    endpoint: u64,
}

pub struct FabricEndpoint {
    waiting: Waiting,
    /// Only for `shm`. It says that this end is closed before the handles go.
    peer_lock: Option<PeerLock>,
    handles: Arc<Handles>,
    /// The library's name for the endpoint, then any peer lock's id.
    address: Vec<u8>,
    /// The library's file in /dev/shm, until the peer is known to have opened it.
    file: Option<String>,
    peer: u64,
    /// Of the peer's name.
    peers_salt: u64,
    /// This endpoint's own address, once a read into a GPU has needed it.
    own: Option<u64>,
    /// The library's TCP port, until the peer is in.
    open_port: Option<SocketAddr>,
    description: String,
    inject_size: usize,
    /// Sends and transfers that have yet to end.
    in_flight: usize,
    /// How many writes the NIC has not been told of, and where the last goes.
    unrung: Option<(usize, Target)>,
    is_ringing: bool,
}

impl FabricEndpoint {
    pub fn open(domain: &Arc<Domain>, depth: Option<usize>) -> Result<Self> {
        let handles = Arc::new(Handles::open(domain, depth)?);
        let mut address = handles.name()?;
        let description = format!("libfabric {}{}", domain.name(), spell(domain, &address));
        let (mut peer_lock, mut file) = (None, None);
        if domain.core == "shm" {
            file = spell(domain, &address)
                .split_once("://")
                .map(|(_, file)| format!("/dev/shm/{file}"));
            address.extend(peer_lock.insert(PeerLock::new(&handles)?).id);
        }
        let over_sockets = OVER_SOCKETS.contains(&domain.core.as_str());
        Ok(Self {
            waiting: Waiting::new(&handles),
            peer_lock,
            handles,
            open_port: socket_address(&address).filter(|_| over_sockets),
            address,
            file,
            peer: FI_ADDR_UNSPEC,
            peers_salt: 0,
            own: None,
            description,
            // Nothing says when an injected message has gone, and EFA's close waits for that.
            inject_size: if domain.is_efa() { 0 } else { domain.info.inject_size() },
            in_flight: 0,
            unrung: None,
            is_ringing: false,
        })
    }

    /// Adds an endpoint's name to the address vector.
    fn insert(&self, name: &[u8]) -> Result<u64> {
        let (peers, mut address) = (&self.handles.peers, FI_ADDR_UNSPEC);
        let mut padded = name.to_vec();
        padded.resize(512, 0);
        // SAFETY: the vector is open, and the name is as long as its format needs.
        let count = unsafe {
            let insert = (*peers.get().ops).insert;
            insert(peers.fid(), padded.as_ptr(), 1, &mut address, 0, ptr::null_mut())
        };
        let code = match count {
            1 => return Ok(address),
            0 => libc::EADDRNOTAVAIL,
            code => code,
        };
        Err(self.handles.domain.failed("adding an address", code))
    }

    fn target(&self, key: &[u8], endpoint: u64, salt: u64) -> Result<Target> {
        let mut key =
            Key::decode(key).ok_or_else(|| Error::failed("the peer sent a malformed key"))?;
        if self.handles.domain.bindings.is_some() {
            key.key ^= salt;
        }
        Ok(Target { key, endpoint })
    }

    /// For a send or a transfer that reports its end.
    fn posted(&mut self, doing: &str, code: isize) -> Result<Started> {
        let started = self.started(doing, code, Started::Pending)?;
        self.in_flight += usize::from(started == Started::Pending);
        Ok(started)
    }

    /// Tells the NIC of writes whose successor never came, by a read that nobody waits for.
    fn ring(&mut self) -> Result<()> {
        if let Some((_, target)) = self.unrung.filter(|_| !self.is_ringing) {
            let read = Transfer {
                direction: Direction::Read,
                local: self.handles.pool.sink(),
                registered: None,
                key: &target,
                offset: 0,
                has_successor: false,
            };
            // SAFETY: the sink is the pool's, and nothing reads it.
            self.is_ringing = unsafe { self.transfer(read, Token::DOORBELL) }? == Started::Pending;
        }
        Ok(())
    }

    /// Before 2.5, EFA's close waits for all that was sent, under a lock that every endpoint of the
    /// NIC needs. Slingshot's gives up after a second, though a read may yet land. So this waits
    /// first, and holds up no other endpoint.
    fn drain(&mut self) {
        let start = Instant::now();
        while self.in_flight > 0 && start.elapsed() < LONGEST_DRAIN {
            let before = self.in_flight;
            // Operations that fail end too.
            let _ = (self.ring(), self.read_queue(&mut Vec::new()));
            if self.in_flight == before {
                std::thread::sleep(Duration::from_micros(200));
            }
        }
    }

    /// The `tcp` provider's close leaves behind a connection that has yet to say who it is, and the
    /// process crashes when it does.
    fn end_connection_requests(&mut self) {
        if socket_address(&self.address).is_some_and(|port| listeners::hang_up(port).is_ok()) {
            let _ = self.read_queue(&mut Vec::new());
        }
    }

    fn note_end(&mut self, token: Token) {
        self.in_flight -= usize::from(!token.is_receive() && self.in_flight > 0);
        self.is_ringing &= token != Token::DOORBELL;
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

    /// Appends the completions that wait.
    fn read_queue(&mut self, completions: &mut Vec<Completion>) -> Result<()> {
        let mut entries = [fi_cq_msg_entry::default(); BATCH];
        loop {
            let queue = &self.handles.queue;
            // SAFETY: the queue is open, with entries of this format.
            let count =
                unsafe { ((*queue.get().ops).read)(queue.fid(), entries.as_mut_ptr(), BATCH) };
            match count as c_int {
                0.. => {}
                code if code == -libc::EAGAIN => return Ok(()),
                code if code == -FI_EAVAIL => return self.read_error(),
                code => return Err(self.error("reading completions", code, "")),
            }
            for entry in &entries[..count as usize] {
                let token = self.handles.token(entry.op_context);
                let token =
                    token.ok_or_else(|| self.error("matching a completion", libc::EPROTO, ""))?;
                self.note_end(token);
                completions.push(Completion { token, len: entry.len });
            }
            if (count as usize) < BATCH {
                return Ok(());
            }
        }
    }

    fn read_error(&mut self) -> Result<()> {
        let queue = &self.handles.queue;
        let mut entry = fi_cq_err_entry::default();
        let mut buffer = [0; 256];
        // SAFETY: the queue is open, and the entry's data is valid until it is next read.
        let detail = unsafe {
            let calls = &*queue.get().ops;
            let count = (calls.readerr)(queue.fid(), &mut entry, 0);
            if count < 1 {
                return Err(self.error("reading the error queue", count as c_int, ""));
            }
            let code = entry.prov_errno;
            let room = buffer.len() - 1;
            let words = || {
                text((calls.strerror)(queue.fid(), code, entry.err_data, buffer.as_mut_ptr(), room))
            };
            (code != 0).then(words).map_or(String::new(), |words| format!(" ({words})"))
        };
        let error = self.error("an operation failed", entry.err, &detail);
        let refused = match self.handles.domain.core.as_str() {
            _ if entry.err == libc::EACCES => true,
            "verbs" => entry.prov_errno == VERBS_ACCESS_ERROR,
            "efa" => entry.prov_errno == efa::REFUSED_KEY,
            "cxi" => bindings::REFUSED_KEY.contains(&entry.prov_errno),
            _ => false,
        };
        let Some(token) = self.handles.token(entry.op_context) else { return Err(error) };
        self.note_end(token);
        match token {
            // It has done its work, and its region may have been closed since.
            Token::DOORBELL => Ok(()),
            Token(post) if refused => {
                Err(Error::new(ErrorKind::Refused { post }, error.to_string()))
            }
            _ => Err(error),
        }
    }

    fn read_shared_queue(
        &mut self,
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

fn socket_address(name: &[u8]) -> Option<SocketAddr> {
    Some(SocketAddr::new(socket_ip(name)?, u16::from_be_bytes([name[2], name[3]])))
}

/// An endpoint's name for people, after a space, where its format is known.
fn spell(domain: &Domain, name: &[u8]) -> String {
    match (domain.info.get().addr_format, socket_address(name)) {
        (FI_ADDR_STR, _) => format!(" {}", String::from_utf8_lossy(name).trim_end_matches('\0')),
        (FI_SOCKADDR..=FI_SOCKADDR_IN6, Some(address)) => format!(" {address}"),
        _ => String::new(),
    }
}

impl Endpoint for FabricEndpoint {
    type Registered = Registered;
    type Key = Target;

    fn pool(&self) -> &Pool {
        &self.handles.pool
    }

    fn describe(&self) -> String {
        self.description.clone()
    }

    fn address(&self) -> &[u8] {
        &self.address
    }

    fn connect(&mut self, mut name: &[u8], _: Step) -> Result<()> {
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
        let mut spelled = name.to_vec();
        // libfabric 2.6 takes a short cut to an endpoint of its own process, and crashes on the
        // first long message. Another spelling of the same file avoids the short cut.
        if self.peer_lock.as_ref().is_some_and(PeerLock::has_local_peer)
            && let Some(scheme) = spelled.windows(3).position(|three| three == b"://")
        {
            spelled.insert(scheme + 3, b'/');
        }
        self.peer = self.insert(&spelled)?;
        self.peers_salt = bindings::salt(name);
        let peer = spell(domain, name);
        if !peer.is_empty() {
            self.description += &format!(" to{peer}");
        }
        Ok(())
    }

    unsafe fn send(&mut self, tag: u64, from: Span, token: Token) -> Result<Started> {
        self.waiting.note_activity();
        let guard = self.peer_lock.as_ref().map(PeerLock::try_lock_peers);
        if matches!(guard, Some(None)) {
            return Ok(Started::Busy);
        }
        let endpoint = &self.handles.endpoint;
        // SAFETY: the endpoint is open, and the caller vouches for the memory.
        let code = unsafe {
            let calls = &*endpoint.get().tagged;
            if from.len <= self.inject_size {
                let code = (calls.inject)(endpoint.fid(), from.address, from.len, self.peer, tag);
                return self.started("sending", code, Started::Done);
            }
            let mut descriptor = self.descriptor(from);
            let message = self.message(&from, &mut descriptor, self.peer, tag, token);
            (calls.sendmsg)(endpoint.fid(), &message, FI_COMPLETION)
        };
        drop(guard);
        self.posted("sending", code)
    }

    unsafe fn receive(&mut self, tag: u64, into: Span, token: Token) -> Result<Started> {
        let guard = self.peer_lock.as_ref().map(PeerLock::try_lock_own);
        if matches!(guard, Some(None)) {
            return Ok(Started::Busy);
        }
        let endpoint = &self.handles.endpoint;
        let mut descriptor = self.descriptor(into);
        // Only this user can open `shm`'s files, and there the peer's name may be spelled otherwise.
        let sender = if self.peer_lock.is_some() { FI_ADDR_UNSPEC } else { self.peer };
        let message = self.message(&into, &mut descriptor, sender, tag, token);
        // SAFETY: the endpoint is open, and the caller vouches for the memory.
        let code =
            unsafe { ((*endpoint.get().tagged).recvmsg)(endpoint.fid(), &message, FI_COMPLETION) };
        self.started("posting a receive", code, Started::Pending)
    }

    fn import(&mut self, key: &[u8]) -> Result<Target> {
        self.target(key, self.peer, self.peers_salt)
    }

    fn import_own(&mut self, key: &[u8]) -> Result<Target> {
        let endpoint = self.own.map_or_else(|| self.insert(&self.address), Ok)?;
        self.own = Some(endpoint);
        self.target(key, endpoint, bindings::salt(&self.address))
    }

    unsafe fn transfer(&mut self, transfer: Transfer<'_, Self>, token: Token) -> Result<Started> {
        self.waiting.note_activity();
        let Transfer { direction, local, registered, key: &target, offset, has_successor } =
            transfer;
        let mut descriptor =
            registered.map_or(self.handles.pool_descriptor(), Registered::descriptor);
        let Key { base, key } = target.key;
        let remote = fi_rma_iov { addr: base.wrapping_add(offset), len: local.len, key };
        // `verbs` ignores the flag, and so does EFA on reads.
        let unrung = self.unrung.map_or(1, |(count, _)| count + 1);
        let defers = has_successor
            && direction == Direction::Write
            && unrung < WRITES_A_DOORBELL
            && self.handles.domain.core != "verbs";
        let message = fi_msg_rma {
            msg_iov: &local,
            desc: &mut descriptor,
            iov_count: 1,
            addr: target.endpoint,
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
                    let more = if defers { FI_MORE } else { 0 };
                    let flags = FI_COMPLETION | FI_DELIVERY_COMPLETE | more;
                    (calls.writemsg)(endpoint.fid(), &message, flags)
                }
                Direction::Read => (calls.readmsg)(endpoint.fid(), &message, FI_COMPLETION),
            }
        };
        let started = self.posted("posting a transfer", code)?;
        if started == Started::Pending {
            self.unrung = defers.then_some((unrung, target));
        }
        Ok(started)
    }

    fn poll(&mut self, completions: &mut Vec<Completion>) -> Result<()> {
        self.ring()?;
        let peer_lock = self.peer_lock.take();
        let read = match &peer_lock {
            Some(peer_lock) => self.read_shared_queue(peer_lock, completions),
            None => self.read_queue(completions),
        };
        self.peer_lock = peer_lock;
        read?;
        if !completions.is_empty() {
            self.waiting.note_activity();
        }
        if (self.file.is_some() || self.open_port.is_some())
            && completions.iter().any(|completion| completion.token.is_receive())
        {
            // The library leaves its file behind when the process is killed.
            if let Some(file) = self.file.take() {
                let _ = std::fs::remove_file(file);
            }
            if let Some(port) = self.open_port.take() {
                listeners::shut(&[port])?;
            }
        }
        Ok(())
    }

    fn prepare_sleep(&mut self, sleep: &mut Sleep) -> Result<()> {
        // EFA resends to a peer that was not ready only when it is polled.
        if self.in_flight > 0 && self.handles.domain.is_efa() {
            sleep.at_most(Duration::from_millis(1));
        }
        self.waiting.prepare(sleep).map_err(|code| self.error("preparing to wait", code, ""))
    }
}

impl Drop for FabricEndpoint {
    fn drop(&mut self) {
        let domain = &self.handles.domain;
        if domain.is_efa() && domain.api.release < version(2, 5) || domain.bindings.is_some() {
            self.drain();
        } else if ["tcp", "net"].contains(&domain.info.provider().as_str()) {
            self.end_connection_requests();
        }
    }
}
