//! The host's atomics. They go through the target's NIC as kernels' do, since a CPU's would not be
//! atomic against those.

use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

use ferrywire::{Error, ErrorKind, Result};
use ferrywire_mlx5::{CompletionRing, Masked, Outcome, Remote, Segment, SendRing};
use ferrywire_shmem::raw::lock;
use ferrywire_transport::verbs::mlx5::explain;
use ferrywire_transport::verbs::mlx5::lent::{LentPair, Registered};

use super::port::{Port, Rights};
use crate::layout::AtomicOp;
use crate::{Block, Memory};

/// A working NIC answers itself in microseconds, but the machine may be busy.
const TRIAL_TIMEOUT: Duration = Duration::from_secs(60);

pub struct HostAtomics {
    /// By rank.
    queues: Vec<Mutex<Queue>>,
    registered: Registered,
    /// A word for each queue's old value, and one to try the NIC on.
    words: Block,
}

/// It has one request outstanding at most.
struct Queue {
    sends: SendRing,
    completions: CompletionRing,
    failure: Option<Error>,
    _pair: LentPair,
}

// SAFETY: the rings point into the queue pair, which any one thread may use.
unsafe impl Send for Queue {}

fn masked(op: AtomicOp, value: u64, compare: u64) -> Masked {
    const ALL: u64 = u64::MAX;
    let store = |stored| Masked::Swap { value, stored, expected: 0, compared: 0 };
    match op {
        AtomicOp::Load => Masked::Add { value: 0, boundaries: 0 },
        AtomicOp::Add => Masked::Add { value, boundaries: 0 },
        AtomicOp::Xor => Masked::Add { value, boundaries: ALL },
        AtomicOp::Swap => store(ALL),
        AtomicOp::And => store(!value),
        AtomicOp::Or => store(value),
        AtomicOp::CompareSwap => {
            Masked::Swap { value, stored: ALL, expected: compare, compared: ALL }
        }
    }
}

impl HostAtomics {
    /// `pairs` has one for each rank.
    pub fn new(memory: Memory, port: &Port, pairs: Vec<LentPair>) -> Result<Self> {
        let len = 8 * (pairs.len() + 1);
        let words = memory.pinned(len)?;
        let registered = port.register(words.address(), len, Rights::WritesAndAtomics)?;
        let queue = |pair: LentPair| {
            // SAFETY: the pair is unused, and the queue keeps it.
            let (sends, completions) = unsafe {
                (SendRing::new(pair.layouts.sends), CompletionRing::new(pair.layouts.completions))
            };
            Mutex::new(Queue { sends, completions, failure: None, _pair: pair })
        };
        Ok(Self { queues: pairs.into_iter().map(queue).collect(), registered, words })
    }

    fn word(&self, index: usize) -> *mut u64 {
        (self.words.address() + 8 * index) as *mut u64
    }

    /// Gives the old value. `operands` are the value and what is compared.
    pub fn apply(
        &self,
        rank: usize,
        (word, width): (Remote, u32),
        op: AtomicOp,
        [value, compare]: [u64; 2],
        timeout: Duration,
    ) -> Result<u64> {
        let mut queue = lock(&self.queues[rank]);
        if let Some(error) = &queue.failure {
            return Err(error.clone());
        }
        let Registered { address, local_key, .. } = self.registered;
        let old = Segment { address: address + 8 * rank as u64, len: width, key: local_key };
        queue.sends.push_masked(old, word, masked(op, value, compare));
        queue.sends.ring();
        if let Err(error) = queue.finish(timeout) {
            return Err(queue.failure.insert(error.context(format_args!("rank {rank}"))).clone());
        }
        // SAFETY: the word is this queue's, and the NIC has finished with it.
        let old = unsafe { self.word(rank).read_volatile() };
        Ok(if width == 4 { u32::from_be(old as u32).into() } else { old })
    }

    /// Fails unless this rank's NIC has masked atomics, in the byte orders that kernels expect. No
    /// verb says whether it does.
    pub fn try_nic(&self, own_rank: usize) -> Result<()> {
        const START: u64 = 0x0102_0304_ffff_fffe;
        let index = self.queues.len();
        let Registered { address, remote_key, .. } = self.registered;
        let word = Remote { address: address + 8 * index as u64, key: remote_key };
        let apply = |width, op, value| {
            let old = self.apply(own_rank, (word, width), op, [value, 0], TRIAL_TIMEOUT);
            old.map_err(|error| error.context("trying the NIC's masked atomics"))
        };
        // SAFETY: the word is in the block, and the NIC is not using it yet.
        unsafe { self.word(index).write_volatile(START) };
        let olds = [
            apply(4, AtomicOp::Add, 3)?,
            apply(8, AtomicOp::Or, 0x10)?,
            apply(8, AtomicOp::Load, 0)?,
        ];
        if olds != [0xffff_fffe, 0x0102_0304_0000_0001, 0x0102_0304_0000_0011] {
            let message = format!("the NIC's masked atomics give wrong values: {olds:x?}");
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        Ok(())
    }
}

impl Queue {
    fn finish(&mut self, timeout: Duration) -> Result<()> {
        let start = Instant::now();
        let entry = loop {
            match self.completions.pop() {
                Some(entry) => break entry,
                None if start.elapsed() <= timeout => thread::yield_now(),
                None => {
                    let message = format!("the NIC has not completed an atomic in {timeout:?}");
                    return Err(Error::new(ErrorKind::Timeout, message));
                }
            }
        };
        self.completions.release();
        let cause = match entry.outcome {
            Outcome::Sent => return Ok(()),
            Outcome::Failed { syndrome, vendor_syndrome, .. } => explain(syndrome, vendor_syndrome),
            other => format!("its completion is {other:?}"),
        };
        Err(Error::new(ErrorKind::PeerLost, format!("the NIC failed an atomic: {cause}")))
    }
}
