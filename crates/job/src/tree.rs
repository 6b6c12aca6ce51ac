//! A tree of connections rooted at rank 0, and the collectives that run over it.

use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use super::{Deadline, Loss, about, label, labelled_rank, lock};
use ferrywire::{ConnectOptions, Engine, Error, ErrorKind, Peer, Result, Transfer};

const FAN_OUT: usize = 4;
const LABEL: &str = "tree";
const LENGTH_TAG: u64 = 1;
const BODY_TAG: u64 = 2;
const MAX_MESSAGE: u64 = 1 << 32;

/// A neighbour's rank, and the connection to it.
pub type Branch = (usize, Peer);
/// Ranks with their bytes.
type Parts = Vec<(usize, Vec<u8>)>;

pub fn parent_of(rank: usize) -> Option<usize> {
    Some(rank.checked_sub(1)? / FAN_OUT)
}

pub struct Tree {
    pub engine: Arc<Engine>,
    pub parent: Option<Branch>,
    pub children: Vec<Branch>,
    pub loss: OnceLock<Loss>,
    /// A rank that was found leaving during another collective.
    pub leaver: OnceLock<usize>,
    rank: usize,
    size: usize,
    /// Locked by the running collective, and left true by one that stopped halfway.
    out_of_step: Mutex<bool>,
}

impl Tree {
    pub fn new(
        engine: Arc<Engine>,
        rank: usize,
        size: usize,
        parent: Option<Branch>,
        children: Vec<Branch>,
    ) -> Self {
        let (loss, leaver, out_of_step) = Default::default();
        Self { engine, parent, children, loss, leaver, rank, size, out_of_step }
    }

    pub fn connect(
        engine: &Arc<Engine>,
        rank: usize,
        size: usize,
        parent_address: Option<&str>,
        deadline: Deadline,
    ) -> Result<Self> {
        let dial = |(parent, address)| {
            let options = ConnectOptions::new().label(&label(LABEL, rank));
            let peer = engine.connect_with(address, options).map_err(|e| about(parent, &e))?;
            // Small messages keep to one rail, whose failure would end the job. Any look-up brings up
            // the others, so the answer does not matter.
            let _ = peer.region(LABEL);
            Ok::<_, Error>((parent, peer))
        };
        let parent = parent_of(rank).zip(parent_address).map(dial).transpose()?;
        let first_child = (rank * FAN_OUT + 1).min(size);
        let children = first_child..(first_child + FAN_OUT).min(size);
        // The children are all running by now, so one that does not connect has failed.
        let limit = Duration::from_secs(60);
        let deadline = Deadline::after(Some(deadline.left().unwrap_or(limit).min(limit)));
        let children = Self::accept(engine, LABEL, children, deadline, || ())?;
        Ok(Self::new(engine.clone(), rank, size, parent, children))
    }

    /// Waits for `ranks` to connect, calling `meanwhile` between looks.
    pub fn accept(
        engine: &Engine,
        purpose: &str,
        ranks: Range<usize>,
        deadline: Deadline,
        mut meanwhile: impl FnMut(),
    ) -> Result<Vec<Branch>> {
        let mut arrived = std::collections::BTreeMap::new();
        loop {
            meanwhile();
            for peer in engine.peers().into_iter().filter(Peer::is_inbound) {
                if let Some(rank) = labelled_rank(&peer, purpose).filter(|r| ranks.contains(r)) {
                    arrived.insert(rank, peer);
                }
            }
            let Some(missing) = ranks.clone().find(|rank| !arrived.contains_key(rank)) else {
                return Ok(arrived.into_iter().collect());
            };
            let awaited = || format!("rank {missing} to join the job");
            if let Some((rank, error)) = arrived.iter().find_map(|(r, p)| Some((r, p.error()?))) {
                let message = format!("rank {rank} left while waiting for {}: {error}", awaited());
                return Err(Error::new(ErrorKind::PeerLost, message));
            }
            deadline.nap(awaited)?;
        }
    }

    pub fn branches(&self) -> impl Iterator<Item = &Branch> {
        self.parent.iter().chain(&self.children)
    }

    #[inline]
    pub fn check(&self) -> Result<()> {
        self.loss.get().map_or(Ok(()), |loss| Err(loss.error()))
    }

    pub fn all_gather(&self, bytes: &[u8], deadline: Deadline) -> Result<Vec<Vec<u8>>> {
        self.in_step(|| {
            let mut parts = self.gather(false, bytes, deadline)?;
            match &self.parent {
                Some(parent) => parts = self.receive(parent, false, deadline)?,
                None => parts.sort_by_key(|part| part.0),
            }
            self.send(&self.children, false, &parts, deadline)?;
            if !parts.iter().map(|part| part.0).eq(0..self.size) {
                return Err(crate::invalid("the ranks disagree on the job's size"));
            }
            Ok(parts.into_iter().map(|part| part.1).collect())
        })
    }

    /// Returns once this rank's whole subtree is leaving, having told the parent so.
    pub fn gather_leavers(&self, deadline: Deadline) -> Result<()> {
        self.in_step(|| self.gather(true, &[], deadline).map(drop))
    }

    pub fn close(&self) {
        for (_, peer) in self.branches() {
            // These connections map no memory, so closing cannot time out.
            let _ = peer.close();
        }
    }

    pub fn hang_up(&self) {
        self.engine.peers().iter().for_each(Peer::disconnect);
    }

    fn in_step<T>(&self, collective: impl FnOnce() -> Result<T>) -> Result<T> {
        let mut out_of_step = lock(&self.out_of_step);
        if std::mem::replace(&mut *out_of_step, true) {
            return Err(crate::invalid(
                "an earlier collective of this job, or leaving it, came first",
            ));
        }
        collective().inspect(|_| *out_of_step = false)
    }

    fn gather(&self, leaving: bool, bytes: &[u8], deadline: Deadline) -> Result<Parts> {
        let mut parts = vec![(self.rank, bytes.to_vec())];
        for child in &self.children {
            parts.extend(self.receive(child, leaving, deadline)?);
        }
        match self.send(self.parent.as_slice(), leaving, &parts, deadline) {
            // The parent may be gone before its acknowledgement; the watch tells how it went.
            Err(error) if leaving && error.kind() != ErrorKind::Timeout => Ok(parts),
            sent => sent.map(|()| parts),
        }
    }

    fn send(&self, to: &[Branch], leaving: bool, parts: &Parts, deadline: Deadline) -> Result<()> {
        let body =
            postcard::to_stdvec(&(leaving, parts)).map_err(|e| crate::invalid(e.to_string()))?;
        let mut sends = Vec::new();
        for (rank, peer) in to {
            let send = |tag, bytes| peer.send_bytes(tag, bytes).map_err(|e| about(*rank, &e));
            let length = (body.len() as u64).to_le_bytes();
            send(LENGTH_TAG, &length)?;
            sends.push((*rank, send(BODY_TAG, &body)?));
        }
        sends.iter().try_for_each(|(rank, send)| self.finish(*rank, send, deadline))
    }

    fn receive(&self, (rank, peer): &Branch, leaving: bool, deadline: Deadline) -> Result<Parts> {
        let receive = |tag, len| {
            let inbox = Inbox::post(&self.engine, peer, tag, len).map_err(|e| about(*rank, &e))?;
            self.finish(*rank, &inbox.transfer, deadline)?;
            inbox.take().ok_or_else(|| crate::invalid("a finished receive has no outcome"))?
        };
        let malformed = || crate::invalid(format!("rank {rank} sent a malformed message"));
        let length = receive(LENGTH_TAG, 8)?.try_into().ok().map(u64::from_le_bytes);
        let length = length.filter(|&length| length <= MAX_MESSAGE).ok_or_else(malformed)?;
        let body = receive(BODY_TAG, length as usize)?;
        let (is_leaving, parts): (bool, _) =
            postcard::from_bytes(&body).map_err(|_| malformed())?;
        if is_leaving != leaving {
            let leaver = self.leaver.get_or_init(|| if leaving { self.rank } else { *rank });
            let message = format!("rank {leaver} is leaving the job during a collective");
            return Err(Error::new(ErrorKind::PeerLost, message));
        }
        Ok(parts)
    }

    fn finish(&self, rank: usize, transfer: &Transfer, deadline: Deadline) -> Result<()> {
        let slice = Duration::from_millis(50);
        loop {
            match transfer.wait_timeout(deadline.left().unwrap_or(slice).min(slice)) {
                Err(error) if error.kind() == ErrorKind::Timeout => self.check()?,
                outcome => return outcome.map(drop).map_err(|error| about(rank, &error)),
            }
            deadline.check(|| format!("rank {rank}, or one that it waits for, in a collective"))?;
        }
    }
}

/// A posted receive with its buffer.
pub struct Inbox {
    buffer: Vec<u8>,
    pub transfer: Transfer,
}

impl Inbox {
    pub fn post(engine: &Engine, peer: &Peer, tag: u64, len: usize) -> Result<Self> {
        let mut buffer = vec![0; len];
        // SAFETY: the buffer is neither read nor freed before the transfer has ended.
        let region = unsafe { engine.borrow(buffer.as_mut_ptr(), len as u64) };
        Ok(Self { transfer: peer.receive(tag, &region, 0, len as u64)?, buffer })
    }

    pub fn take(&self) -> Option<Result<Vec<u8>>> {
        Some(self.transfer.outcome()?.map(|len| self.buffer[..len as usize].to_vec()))
    }
}

impl Drop for Inbox {
    fn drop(&mut self) {
        self.transfer.cancel();
        if !self.transfer.is_done() {
            std::mem::forget(std::mem::take(&mut self.buffer));
        }
    }
}
