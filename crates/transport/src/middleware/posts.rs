//! Native writes and reads: cuts posts into operations, which may complete in any order, and
//! reports the posts in theirs once their bytes are known to be placed.

use std::any::Any;
use std::collections::VecDeque;
use std::sync::Arc;

use super::region::{OnNic, Region, RegionKey};
use super::{Endpoint, INLINE, Limits, Started, Token, TokenKind, Transfer};
use crate::{
    Direction, Error, ErrorKind, Local, Post, Registration, RemoteKey, Result, Slices, Span,
};

/// An index into `Posts::imported`. That entry is kept while a clone of this lives.
type Handle = Arc<usize>;

/// A local region, and its registration with the link's NIC.
type Covered<'a, R> = (&'a Region<R>, &'a OnNic<R>);

struct Imported<K> {
    handle: Handle,
    len: u64,
    part: u64,
    on_device: bool,
    parts: Vec<K>,
}

/// What a post still needs once its operations have completed.
///
/// A NIC reports bytes for a GPU while they are still on the PCI bus. Its next read of that GPU
/// cannot pass them.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Confirmation {
    Flush,
    /// A read of the peer's GPU, by the key that has this index.
    ReadBack(usize),
    /// A read of this GPU of our own.
    Loopback(usize),
    Nothing,
}

struct Posted {
    key: Handle,
    /// For a loopback: the keys of the local region.
    own_keys: Option<Arc<[Vec<u8>]>>,
    outstanding: usize,
    needs: Confirmation,
    /// The confirmation under way covers it.
    confirming: bool,
}

impl Posted {
    fn is_complete(&self) -> bool {
        self.outstanding == 0 && self.needs == Confirmation::Nothing
    }
}

pub struct Posts<E: Endpoint> {
    limits: Limits,
    local_port: usize,
    remote_port: usize,
    imported: Vec<Option<Imported<E::Key>>>,
    posted: VecDeque<Posted>,
    /// The number of the front of `posted`.
    first: usize,
    /// By operation, the number of its post.
    owners: Vec<usize>,
    free: Vec<usize>,
    /// How many posts need a confirmation.
    unconfirmed: usize,
    /// The key of the last loopback.
    own_key: Option<E::Key>,
    confirming: bool,
    stalled: bool,
}

impl<E: Endpoint> Posts<E> {
    pub fn new(limits: Limits, depth: usize, local_port: usize, remote_port: usize) -> Self {
        Self {
            limits,
            local_port,
            remote_port,
            imported: Vec::new(),
            posted: VecDeque::new(),
            first: 0,
            owners: vec![0; depth],
            free: (0..depth).collect(),
            unconfirmed: 0,
            own_key: None,
            confirming: false,
            stalled: false,
        }
    }

    /// Whether the library has refused an operation as busy since the last call. Reading clears it,
    /// as the refused post may be cancelled and never retried.
    pub fn take_stalled(&mut self) -> bool {
        std::mem::take(&mut self.stalled)
    }

    /// How many more operations may start.
    pub fn room(&self) -> usize {
        self.free.len()
    }

    pub fn has_complete(&self) -> bool {
        self.posted.front().is_some_and(Posted::is_complete)
    }

    pub fn import(&mut self, endpoint: &mut E, key: &[u8]) -> Result<RemoteKey> {
        let malformed = || Error::failed("the peer sent a malformed key");
        let key: RegionKey = postcard::from_bytes(key).map_err(|_| malformed())?;
        let keys = key.keys.get(self.remote_port).ok_or_else(malformed)?;
        if keys.is_empty() && key.len > 0 {
            return Err(Error::failed("the peer's region is not registered on this link's port"));
        }
        if key.part == 0 || keys.len() as u64 != key.len.div_ceil(key.part) {
            return Err(malformed());
        }
        let parts = keys.iter().map(|key| endpoint.import(key)).collect::<Result<_>>()?;

        for entry in &mut self.imported {
            entry.take_if(|imported| Arc::strong_count(&imported.handle) == 1);
        }
        let index = self.imported.iter().position(Option::is_none).unwrap_or_else(|| {
            self.imported.push(None);
            self.imported.len() - 1
        });
        let handle = Arc::new(index);
        let RegionKey { len, part, on_device, .. } = key;
        self.imported[index] =
            Some(Imported { handle: Arc::clone(&handle), len, part, on_device, parts });
        Ok(Box::new(handle))
    }

    /// As [`crate::Link::post`].
    pub unsafe fn post(
        &mut self,
        endpoint: &mut E,
        post: Post<'_>,
        slices: &mut Slices<'_>,
    ) -> Result<()> {
        let handle = post.remote.downcast_ref::<Handle>().ok_or_else(foreign)?;
        let remote = self.imported.get(**handle).and_then(Option::as_ref);
        let remote =
            remote.filter(|known| Arc::ptr_eq(&known.handle, handle)).ok_or_else(foreign)?;
        let budget = slices.budget();
        let mut outstanding = 0;
        self.stalled = false;
        while let (Some(slice), Some(&operation)) = (slices.peek(), self.free.last()) {
            if slice.remote.checked_add(slice.len).is_none_or(|end| end > remote.len) {
                return Err(Error::failed("a block lies outside the peer's region"));
            }
            let offset = slice.remote % remote.part;
            let longest = crate::whole_lines(self.limits.message as u64);
            let most = slice.len.min(remote.part - offset).min(longest);
            let cell = endpoint.pool().cell(operation);
            let (local, registered) = self.locate(post.local, slice.local, most, cell)?;
            let key = &remote.parts[(slice.remote / remote.part) as usize];
            let mut rest = slices.clone();
            rest.advance(local.len as u64);
            let has_successor = rest.peek().is_some() && self.free.len() > 1;
            let direction = post.direction;
            let transfer = Transfer { direction, local, registered, key, offset, has_successor };
            // SAFETY: the caller keeps the memory registered; a cell is its operation's alone.
            match unsafe { endpoint.transfer(transfer, Token::of(TokenKind::Transfer(operation))) }?
            {
                Started::Busy => {
                    self.stalled = true;
                    break;
                }
                Started::Pending => {
                    self.free.pop();
                    self.owners[operation] = self.first + self.posted.len();
                    outstanding += 1;
                }
                Started::Done => {}
            }
            *slices = rest;
        }
        if slices.budget() < budget {
            let (needs, own_keys) = match (post.direction, post.local) {
                (Direction::Write, _) if self.limits.needs_flush => (Confirmation::Flush, None),
                (Direction::Write, _) if remote.on_device => {
                    (Confirmation::ReadBack(**handle), None)
                }
                (Direction::Read, Local::Registered(registration)) => {
                    let (region, nic) = self.on_nic(registration)?;
                    let loopback = |gpu| (Confirmation::Loopback(gpu), Some(Arc::clone(&nic.keys)));
                    region.gpu.map_or((Confirmation::Nothing, None), loopback)
                }
                _ => (Confirmation::Nothing, None),
            };
            self.unconfirmed += usize::from(needs != Confirmation::Nothing);
            let key = Arc::clone(handle);
            self.posted.push_back(Posted { key, own_keys, outstanding, needs, confirming: false });
        }
        Ok(())
    }

    fn on_nic<'a>(&self, registration: &'a dyn Registration) -> Result<Covered<'a, E::Registered>> {
        let region = (registration as &dyn Any).downcast_ref::<Region<E::Registered>>();
        let region = region.ok_or_else(foreign)?;
        let nic = (region.coverage.get(self.local_port)).ok_or_else(|| {
            Error::failed("the local region is not registered on this link's port")
        })?;
        Ok((region, nic))
    }

    /// The longest run, up to `most`, that one operation can take at `offset`.
    fn locate<'a>(
        &self,
        local: Local<'a>,
        offset: u64,
        most: u64,
        cell: Span,
    ) -> Result<(Span, Option<&'a E::Registered>)> {
        match local {
            Local::Registered(registration) => {
                let (region, nic) = self.on_nic(registration)?;
                let part = region.part;
                let len = most.min(part - offset % part) as usize;
                let address = (region.address + offset as usize) as *mut u8;
                let registered = &nic.parts[(offset / part) as usize];
                Ok((Span { address, len }, Some(registered)))
            }
            Local::Inline(bytes) => {
                let bytes = &bytes[offset as usize..][..INLINE.min(most as usize)];
                // SAFETY: the cell is free, and `INLINE` bytes long.
                unsafe { cell.address.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
                Ok((Span { len: bytes.len(), ..cell }, None))
            }
        }
    }

    pub fn transferred(&mut self, operation: usize) {
        self.posted[self.owners[operation] - self.first].outstanding -= 1;
        self.free.push(operation);
    }

    pub fn proved(&mut self) {
        self.confirming = false;
        for post in self.posted.iter_mut().filter(|post| post.confirming) {
            let on_device = self.imported[*post.key].as_ref().is_some_and(|key| key.on_device);
            let read_back = post.needs == Confirmation::Flush && on_device;
            post.needs =
                if read_back { Confirmation::ReadBack(*post.key) } else { Confirmation::Nothing };
            post.confirming = false;
            self.unconfirmed -= usize::from(!read_back);
        }
    }

    /// Starts the confirmation of the oldest post. It also covers others that need the same.
    pub fn prove(&mut self, endpoint: &mut E) -> Result<()> {
        while !self.confirming
            && self.unconfirmed > 0
            && let Some(oldest) =
                self.posted.iter().find(|post| post.needs != Confirmation::Nothing)
            && oldest.outstanding == 0
        {
            let needs = oldest.needs;
            let started = match (needs, &oldest.own_keys) {
                (Confirmation::ReadBack(index), _) => {
                    let remote = self.imported[index].as_ref().ok_or_else(foreign)?;
                    read_first_byte(endpoint, &remote.parts[0])?
                }
                (_, Some(keys)) => {
                    let key = self.own_key.insert(endpoint.import_own(&keys[0])?);
                    read_first_byte(endpoint, key)?
                }
                _ => endpoint.flush(Token::of(TokenKind::Confirmation))?,
            };
            self.stalled = started == Started::Busy;
            if self.stalled {
                break;
            }
            for post in &mut self.posted {
                post.confirming = post.needs == needs && post.outstanding == 0;
            }
            self.confirming = true;
            if started == Started::Done {
                self.proved();
            }
        }
        Ok(())
    }

    /// How many more posts are complete.
    pub fn take_complete(&mut self) -> usize {
        let count = self.posted.iter().take_while(|post| post.is_complete()).count();
        self.posted.drain(..count);
        self.first += count;
        count
    }

    /// Turns an endpoint's refusal of an operation into the refusal of its post.
    pub fn blame(&self, error: &Error) -> Error {
        let ErrorKind::Refused { post: token } = error.kind() else { return error.clone() };
        let post = match Token(token).purpose() {
            TokenKind::Transfer(operation) => self.owners[operation].checked_sub(self.first),
            TokenKind::Confirmation => self.posted.iter().position(|post| post.confirming),
            _ => None,
        };
        let kind = post.map_or(ErrorKind::Failed, |post| ErrorKind::Refused { post });
        Error::new(kind, error.to_string())
    }
}

fn read_first_byte<E: Endpoint>(endpoint: &mut E, key: &E::Key) -> Result<Started> {
    let (direction, local) = (Direction::Read, endpoint.pool().sink());
    let read =
        Transfer { direction, local, registered: None, key, offset: 0, has_successor: false };
    // SAFETY: the sink is the pool's, and nothing reads it.
    unsafe { endpoint.transfer(read, Token::of(TokenKind::Confirmation)) }
}

fn foreign() -> Error {
    Error::failed("a key or registration belongs to another link or transport")
}
