//! The buffers that a connection keeps between packed steps, and between those of files.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ferrywire_sys::sync::lock;

use crate::memory::{RegionCore, RemoteCore};

/// The buffers of one step.
pub struct Buffers {
    pub theirs: Arc<RemoteCore>,
    /// `None` if theirs is mapped.
    pub ours: Option<Arc<RegionCore>>,
    /// They may be smaller than this.
    pub asked_for: u64,
    pub last_used: Duration,
}

impl Buffers {
    pub fn len(&self) -> u64 {
        self.theirs.description.len.min(self.ours.as_ref().map_or(u64::MAX, |ours| ours.memory.len))
    }
}

/// What is kept for one GPU here and one at the peer.
#[derive(Default)]
pub struct GpuPair {
    pub idle: Vec<Buffers>,
    pub retry_at: Option<Duration>,
}

/// By the GPU here, and the peer's number for its own.
#[derive(Default)]
pub struct Packing(pub Mutex<HashMap<(usize, Option<u16>), GpuPair>>);

/// Each with the time of its last use.
#[derive(Default)]
pub struct IdleBuffers {
    pub ours: Vec<(Arc<RegionCore>, Duration)>,
    pub theirs: Vec<(Arc<RemoteCore>, Duration)>,
}

#[derive(Default)]
pub struct FileBuffers(pub Mutex<IdleBuffers>);

impl FileBuffers {
    pub fn clear(&self) {
        let all = std::mem::take(&mut *lock(&self.0));
        drop(all);
    }
}

impl Packing {
    pub fn clear(&self) {
        let all = std::mem::take(&mut *lock(&self.0));
        drop(all);
    }
}
