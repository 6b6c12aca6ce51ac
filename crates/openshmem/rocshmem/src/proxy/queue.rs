//! One ring's commands, from their posting to their completion.

use std::collections::VecDeque;

use ferrywire::{Atomic, Block};
use ferrywire_sys::{Move, copy};

use super::lane::{Held, Kind, Lane, Regions, Remote};
use super::ring::{Posted, Ring};
use crate::Failure;
use crate::layout::{AtomicOp, Op, STAGE_BYTES};

/// The most commands, and about the most bytes copied here, before other rings get a turn.
const BATCH: u64 = 8192;
const BATCH_BYTES: u64 = 4 << 20;

/// How the proxy reaches one rank's heap.
pub enum Target {
    /// At this address.
    Mapped(usize),
    Remote(Remote),
}

/// What every ring's commands refer to.
pub struct Job {
    /// By rank
    pub targets: Vec<Target>,
    /// This rank's heap, in host memory.
    pub heap: usize,
    pub heap_len: u64,
    /// Where it starts in its region.
    pub heap_offset: u64,
    pub regions: Regions,
}

pub struct Queue {
    ring: Ring,
    /// The first ticket that has not been taken.
    next: u64,
    /// The copies to and from mapped heaps that this turn has yet to make.
    moves: Vec<Move>,
    /// By rank, once the ring has been used.
    lanes: Vec<Lane>,
    /// The ranks whose lanes have commands.
    busy: Vec<usize>,
    is_busy: Vec<bool>,
    /// The tickets whose replies have not been read.
    replies: VecDeque<u64>,
}

/// A command whose ranges lie within their memories.
enum Work {
    /// `local` is an address.
    Copy {
        kind: Kind,
        local: usize,
    },
    Atomic {
        atomic: Atomic,
        fetches: bool,
    },
}

impl Queue {
    pub fn new(ring: Ring) -> Self {
        let (moves, lanes, busy, is_busy, replies) = Default::default();
        Self { ring, next: 0, moves, lanes, busy, is_busy, replies }
    }

    /// Takes a batch of commands, and shows those that have completed. True if anything happened.
    #[inline]
    pub fn turn(&mut self, job: &Job) -> Result<bool, Failure> {
        let is_idle = self.busy.is_empty() && self.replies.is_empty();
        if is_idle && !self.ring.is_posted(self.next) { Ok(false) } else { self.work(job) }
    }

    fn work(&mut self, job: &Job) -> Result<bool, Failure> {
        let (first, mut copied) = (self.next, 0);
        while self.next - first < BATCH
            && copied < BATCH_BYTES
            && let Some(command) = self.ring.take(self.next)
        {
            copied += self.start(job, command)?;
            self.next += 1;
        }
        self.copy_mapped();
        let mut has_moved = self.next != first;
        let mut completed = self.next;
        for &rank in &self.busy {
            let (lane, Target::Remote(remote)) = (&mut self.lanes[rank], &job.targets[rank]) else {
                continue;
            };
            has_moved |= (lane.advance(&self.ring, &job.regions, remote))
                .map_err(|error| Failure::of_peer(rank, error))?;
            match lane.oldest() {
                Some(oldest) => completed = completed.min(oldest),
                None => self.is_busy[rank] = false,
            }
        }
        self.busy.retain(|&rank| self.is_busy[rank]);
        while self.replies.pop_front_if(|ticket| self.ring.is_reply_taken(*ticket)).is_some() {}
        let freed = self.replies.front().map_or(completed, |&ticket| ticket.min(completed));
        Ok(self.ring.show(completed, freed) | has_moved)
    }

    /// Gives the bytes that the proxy must copy itself.
    #[inline]
    fn start(&mut self, job: &Job, command: Posted) -> Result<u64, Failure> {
        let (ticket, rank) = (self.next, command.pe as usize);
        let (Some(target), Some(work)) = (job.targets.get(rank), self.check(job, command)) else {
            return Err(malformed(command));
        };
        if let Work::Copy { kind: Kind::ToRing, .. } | Work::Atomic { fetches: true, .. } = work {
            self.replies.push_back(ticket);
        }
        let remote = match target {
            Target::Remote(remote) => remote,
            Target::Mapped(heap) => {
                self.start_mapped(work, heap + command.remote as usize, command.len as usize);
                return Ok(command.len);
            }
        };
        let offset = remote.offset + command.remote;
        let lane = self.lane(job, rank);
        match work {
            Work::Atomic { atomic, fetches } => {
                lane.add_atomic(Held { ticket, offset, atomic, fetches });
            }
            Work::Copy { kind, local } => {
                let local = match kind {
                    Kind::FromHeap | Kind::ToHeap => job.heap_offset + command.local,
                    _ => (local - job.regions.rings.as_ptr() as usize) as u64,
                };
                lane.add_copy(ticket, kind, Block::new(local, offset, command.len));
            }
        }
        Ok(0)
    }

    #[inline]
    fn check(&self, job: &Job, command: Posted) -> Option<Work> {
        let Posted { len, remote, .. } = command;
        let fits = |offset: u64| offset.checked_add(len).is_some_and(|end| end <= job.heap_len);
        let in_heap = |kind| {
            fits(command.local)
                .then(|| Work::Copy { kind, local: job.heap + command.local as usize })
        };
        let in_ring =
            |kind, local, room| (len <= room as u64).then_some(Work::Copy { kind, local });
        let work = match Op::of(command.op)? {
            Op::Put => in_heap(Kind::FromHeap),
            Op::Get => in_heap(Kind::ToHeap),
            Op::PutValue => in_ring(Kind::FromRing, self.ring.value(self.next), size_of::<u64>()),
            Op::PutStaged => in_ring(Kind::FromRing, self.ring.stage(self.next), STAGE_BYTES),
            Op::GetStaged => in_ring(Kind::ToRing, self.ring.stage(self.next), STAGE_BYTES),
            op @ (Op::Atomic | Op::FetchAtomic) => {
                let atomic =
                    AtomicOp::of(command.atomic)?.with(len, command.value, command.compare)?;
                let fetches = op == Op::FetchAtomic;
                remote.is_multiple_of(len).then_some(Work::Atomic { atomic, fetches })
            }
        };
        work.filter(|_| fits(remote))
    }

    /// Takes on the current command, whose range in a mapped heap starts at `there`.
    #[inline]
    fn start_mapped(&mut self, work: Work, there: usize, len: usize) {
        match work {
            Work::Copy { kind: Kind::FromHeap | Kind::FromRing, local } => {
                self.moves.push(Move { from: local, to: there, len });
            }
            Work::Copy { local, .. } => self.moves.push(Move { from: there, to: local, len }),
            Work::Atomic { atomic, fetches } => {
                self.copy_mapped();
                // SAFETY: `check` found the word aligned and in range.
                let old = unsafe { atomic.apply(there as *mut u8) };
                if fetches {
                    self.ring.reply(self.next, old);
                }
            }
        }
    }

    /// Copies that are made together can prefetch for each other.
    fn copy_mapped(&mut self) {
        let bytes: usize = self.moves.iter().map(|it| it.len).sum();
        let moves = self.moves.drain(..);
        // SAFETY: `check` found every range within its memory, and all heaps have one length.
        unsafe {
            // A whole batch would only flush the cache.
            if bytes as u64 >= BATCH_BYTES { copy::stream(moves) } else { copy::gather(moves) }
        }
    }

    #[inline]
    fn lane(&mut self, job: &Job, rank: usize) -> &mut Lane {
        if self.lanes.is_empty() {
            self.lanes.resize_with(job.targets.len(), Lane::default);
            self.is_busy.resize(job.targets.len(), false);
        }
        if !std::mem::replace(&mut self.is_busy[rank], true) {
            self.busy.push(rank);
        }
        &mut self.lanes[rank]
    }
}

/// The device headers check their arguments, so only a stray store leads here.
#[cold]
fn malformed(Posted { op, pe, remote, len, local, .. }: Posted) -> Failure {
    let what = format!(
        "posted a command that cannot be: operation {op} on {len} bytes, at offset {local:#x} here \
         and {remote:#x} on rank {pe}"
    );
    Failure::of_kernel(None, &what)
}
