//! The packed route: from GPU to GPU through a buffer that the owner of the remote region lends.
//!
//! For a write, this end gathers a step's blocks into the buffer, and asks the owner to unpack it.
//! For a read, the owner packs, and this end scatters. On one host the buffer is mapped. Otherwise
//! a NIC moves it, in one piece, from or into a buffer of this end's.
//!
//! If anything goes wrong, the step's transfers start again on the rails, which find the cause.

use std::sync::Arc;
use std::time::Duration;

use ferrywire_sys::sync::lock;
use ferrywire_transport::{Block, Direction};

use super::buffers::Buffers;
use super::locked::Locked;
use super::state::{Connection, Input};
use crate::completion::{Answer, Completion};
use crate::copier::device::{Packed, repack};
use crate::copier::{Claim, Copied, Interruption, StepSize, SteppedCopy};
use crate::error::{Error, ErrorKind, Result};
use crate::limits::{LARGEST_GPU_BUFFER, SMALLEST_GPU_BUFFER};
use crate::memory::{Batch, RegionCore, RemoteCore, Scope};
use crate::runtime::node::Queue;
use crate::session::{Part, Session, Ticket};
use crate::wire::control::OperationId;
use crate::wire::frame::{Kind, MAX_BULK, Table};

/// Short enough for one step's kernels to overlap another's time on the wire.
const NIC_STEP_BYTES: u64 = 16 << 20;
/// After buffers could not be had, transfers take the rails for this long.
const RETRY_AFTER: Duration = Duration::from_secs(10);

/// Buffers that have not been used for this long are given back.
const KEPT_FOR: Duration = Duration::from_secs(30);

/// Its tables fit one frame.
pub(super) fn step_size(copy: &SteppedCopy) -> StepSize {
    let has_nic = copy.remote.description.key.is_some();
    let bytes = if has_nic { NIC_STEP_BYTES } else { LARGEST_GPU_BUFFER };
    StepSize { bytes, blocks: 64 << 10, copies: 4096 }
}

impl Connection {
    /// Makes one step, on a thread of the copier.
    pub(super) fn move_packed(self: &Arc<Self>, claims: &[Claim]) -> Copied {
        let first = &claims[0].copy;
        let gpu = first.local.memory.device.as_ref().ok_or(Interruption::Unmapped)?;
        let key = (gpu.gpu_id(), first.remote.description.gpu);
        let bytes = claims.iter().map(|claim| claim.bytes).sum();

        let mut pairs = lock(&self.packing.0);
        let pair = pairs.entry(key).or_default();
        if pair.retry_at.is_some_and(|at| self.node.clock.now() < at) {
            return Err(Interruption::Unmapped);
        }
        let idle = pair.idle.pop();
        drop(pairs);

        let buffers = self.buffers_for(first, bytes, idle).map_err(|cause| {
            let retry_at = self.node.clock.now() + RETRY_AFTER;
            let before = lock(&self.packing.0).entry(key).or_default().retry_at.replace(retry_at);
            if before.is_none() && self.ended.get().is_none() {
                let peer = &self.identity.address;
                tracing::warn!(
                    "GPU transfers with peer {peer} cannot be packed, so they are slower: {cause}"
                );
            }
            Interruption::Unmapped
        })?;
        let passes = Claim::passes(claims, buffers.len());
        let moved = passes.iter().try_for_each(|pass| self.move_through(&buffers, pass));
        let buffers = Buffers { last_used: self.node.clock.now(), ..buffers };
        // Checked under the lock, as the connection's end clears the buffers.
        let mut pairs = lock(&self.packing.0);
        if self.ended.get().is_none() {
            pairs.entry(key).or_default().idle.push(buffers);
        }
        moved
    }

    /// Gives `idle` if that will do, and else trades it for larger ones.
    fn buffers_for(
        self: &Arc<Self>,
        copy: &SteppedCopy,
        bytes: u64,
        idle: Option<Buffers>,
    ) -> Result<Buffers> {
        if let Some(idle) = idle {
            let is_reachable = idle.ours.is_some() || idle.theirs.is_mapped();
            if is_reachable && idle.asked_for >= bytes {
                return Ok(idle);
            }
            self.with(|session| session.return_buffer(&idle.theirs));
        }
        let len = bytes.next_power_of_two().max(SMALLEST_GPU_BUFFER);
        let answered = self.run(|session| session.ask_for_buffer(&copy.remote, len))?;
        let Some(Answer::Region(theirs)) = answered.answer.get().map(|answer| &**answer) else {
            return Err(unsupported("the peer has no GPU buffer to lend; its log has the cause"));
        };
        let ours = self.reach(theirs, &copy.local, len).inspect_err(|_| {
            self.with(|session| session.return_buffer(theirs));
        })?;
        Ok(Buffers { theirs: theirs.clone(), ours, asked_for: len, last_used: Duration::ZERO })
    }

    /// Maps the peer's buffer, or else makes the one from which a NIC reaches it.
    fn reach(
        &self,
        theirs: &RemoteCore,
        local: &RegionCore,
        len: u64,
    ) -> Result<Option<Arc<RegionCore>>> {
        if theirs.description.len < SMALLEST_GPU_BUFFER || !theirs.description.writable {
            return Err(unsupported("the peer has lent a buffer that is of no use"));
        }
        if let Some(window) = &theirs.window {
            let _inside = window.gate().enter().ok_or_else(|| unsupported("it has been closed"))?;
            let opened = window.open_device(local.memory.device.as_deref());
            return opened
                .map(|_| None)
                .map_err(|cause| Error::system("mapping its buffer", cause));
        }
        if theirs.description.key.is_none() {
            return Err(unsupported("its buffer can be neither mapped nor reached by a NIC"));
        }
        self.node.make_gpu_buffer(local, len).map(Some)
    }

    fn move_through(self: &Arc<Self>, buffers: &Buffers, claims: &[Claim]) -> Copied {
        let Buffers { theirs, ours, .. } = buffers;
        let bytes = claims.iter().map(|claim| claim.bytes).sum();
        let direction = claims[0].copy.direction;
        let buffer = match (ours, &theirs.window) {
            (Some(ours), _) => Packed::Own(ours),
            (None, window) => Packed::Peers(window.as_deref().ok_or(Interruption::Unmapped)?),
        };
        // SAFETY: the claims of a step are on one GPU, and the buffers were chosen to hold them.
        let copy_here = || unsafe { repack(claims, buffer) };
        let cross = || {
            let Some(ours) = ours else { return Ok(()) };
            let part = Part {
                direction,
                local: Some(ours.clone()),
                bytes: Vec::new(),
                remote: theirs.clone(),
                blocks: Batch::one(Block::new(0, 0, bytes)),
                total: bytes,
            };
            self.run(|session| session.move_buffer(part)).map(drop).map_err(Interruption::Failed)
        };
        let copy_there = |kind| {
            let request = encode_request(theirs, claims);
            self.run(|session| session.repack(kind, request))
                .map(drop)
                .map_err(Interruption::Failed)
        };
        if direction == Direction::Write {
            copy_here()?;
            cross()?;
            copy_there(Kind::Unpack)
        } else {
            copy_there(Kind::Pack)?;
            cross()?;
            copy_here()
        }
    }

    /// Starts an operation, and waits for it.
    pub(super) fn run(
        self: &Arc<Self>,
        start: impl FnOnce(&mut Session) -> Result<Ticket>,
    ) -> Result<Arc<Completion>> {
        let ((id, completion), _) = self.submit(start)?;
        // After a panic, operations end only with the last copy, and this is one.
        let panic = || self.ended.get().filter(|_| lock(&self.core).abandoned.is_some());
        let outcome = || completion.outcome().or_else(|| panic().cloned().map(Err));
        loop {
            if let Some(outcome) = self.wait_for(id, Some(Duration::from_millis(100)), outcome) {
                return outcome.map(|_| completion.clone());
            }
        }
    }
}

/// The buffer's id, and tables of the claims' remote blocks.
fn encode_request(buffer: &RemoteCore, claims: &[Claim]) -> Vec<u8> {
    let mut request = buffer.description.id.to_le_bytes().to_vec();
    for claim in claims {
        let (mut at, mut left) = (claim.blocks().position(), claim.bytes);
        while left > 0 {
            let mut slices = claim.copy.blocks.slices(at, left.min(MAX_BULK));
            left -= Table::of_slices(claim.copy.addressed, &mut slices, &mut request).1;
            at = slices.position();
        }
    }
    request
}

fn unsupported(why: &str) -> Error {
    Error::new(ErrorKind::Unsupported, why)
}

impl Locked<'_> {
    pub fn return_idle_buffers(&mut self, now: Duration) {
        let mut pairs = lock(&self.connection.packing.0);
        let is_old = |buffers: &mut Buffers| now > buffers.last_used + KEPT_FOR;
        let old: Vec<_> =
            pairs.values_mut().flat_map(|pair| pair.idle.extract_if(.., is_old)).collect();
        drop(pairs);
        if !old.is_empty() {
            old.iter().for_each(|buffers| self.core.session.return_buffer(&buffers.theirs));
            self.connection.node.blocking.start(Queue::GpuBuffers, || drop(old));
        }
    }
}

/// The owner's side.
impl Locked<'_> {
    pub fn make_buffer(&mut self, query: OperationId, beside: Arc<RegionCore>, len: u64) {
        let connection = self.connection.clone();
        self.defer(move || {
            let queue = if beside.file.is_some() { Queue::FileBuffers } else { Queue::GpuBuffers };
            connection.node.clone().blocking.start(queue, move || {
                let made = beside.gate().enter().ok_or_else(|| beside.closed_error());
                let made = made.and_then(|_inside| match beside.file {
                    Some(_) => connection.node.make_file_buffer(),
                    None => connection.node.make_gpu_buffer(&beside, len),
                });
                let peer = &connection.identity.address;
                let made =
                    made.inspect_err(|cause| tracing::warn!("peer {peer} gets no buffer: {cause}"));
                connection.post(Input::Buffer(query, made.ok()));
            })
        });
    }

    pub fn lend_buffer(&mut self, query: OperationId, buffer: Option<Arc<RegionCore>>) {
        let buffer = buffer.filter(|_| self.core.session.error().is_none());
        buffer.iter().for_each(|buffer| self.describe(buffer));
        self.core.session.handle_buffer_made(query, buffer.map(|buffer| buffer.id));
    }

    pub fn take_buffer_back(&mut self, buffer: u64) {
        self.connection.node.loans.revoke(Scope::Region(buffer));
    }
}
