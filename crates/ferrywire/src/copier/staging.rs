//! Host memory that stands in, on a stream, for a region that the CPU must not touch.
//!
//! An engine keeps up to [`STAGING_LIMIT`] of buffers, pinned for GPUs. When they are all in use,
//! a payload gets plain memory of its own size, which the rails' windows bound.

use std::sync::{Arc, Mutex};

use ferrywire_sys::sync::lock;
use ferrywire_sys::{Error, Pages, Result, Span};

use crate::limits::STAGING_LIMIT;
use crate::memory::RegionCore;

/// Most chunks fit, so most buffers can serve any payload.
const SMALLEST_BUFFER: usize = 1 << 20;
/// A payload that would waste more of a buffer than this does not wait in one.
const MOST_WASTE: usize = 16;

struct Buffer {
    memory: Box<dyn ferrywire_transport::Staging>,
    capacity: usize,
    is_pinned: bool,
}

impl Buffer {
    fn suits(&self, region: &RegionCore, len: usize) -> bool {
        self.capacity >= len && self.is_pinned >= region.memory.device.is_some()
    }
}

#[derive(Default)]
struct State {
    idle: Vec<Buffer>,
    /// The capacity of all buffers, idle or not.
    total: usize,
}

#[derive(Default)]
pub(crate) struct Staging(Mutex<State>);

/// Room for one payload.
pub(crate) struct Stage {
    span: Span,
    backing: Backing,
}

enum Backing {
    Buffer(Option<Buffer>, Arc<Staging>),
    Plain(#[expect(dead_code, reason = "the span points into it")] Vec<u8>),
}

impl Staging {
    /// Never pins memory, so any thread may call it.
    pub fn take(self: &Arc<Self>, region: &RegionCore, len: usize) -> Result<Stage> {
        let mut state = lock(&self.0);
        let Some(found) = state.idle.iter().rposition(|buffer| buffer.suits(region, len)) else {
            return Stage::plain(len);
        };
        let buffer = state.idle.swap_remove(found);
        let span = Span { address: buffer.memory.address(), len };
        Ok(Stage { span, backing: Backing::Buffer(Some(buffer), self.clone()) })
    }

    /// Adds a buffer if none is idle and the limit allows. Pinning it may wait for the GPU.
    pub fn grow(&self, region: &RegionCore, len: usize) {
        let capacity = len.next_power_of_two().max(SMALLEST_BUFFER);
        let mut state = lock(&self.0);
        let has_one = state.idle.iter().any(|buffer| buffer.suits(region, len));
        if has_one || state.total + capacity > STAGING_LIMIT {
            return;
        }
        state.total += capacity;
        drop(state);
        let memory = match &region.memory.device {
            Some(device) => device.staging(capacity).ok(),
            None => Pages::new(capacity).ok().map(|pages| Box::new(pages) as _),
        };
        let is_pinned = region.memory.device.is_some();
        let mut state = lock(&self.0);
        match memory {
            Some(memory) => state.idle.push(Buffer { memory, capacity, is_pinned }),
            None => state.total -= capacity,
        }
    }

    pub fn clear(&self) {
        lock(&self.0).idle.clear();
    }
}

impl Stage {
    fn plain(len: usize) -> Result<Self> {
        let mut bytes = Vec::new();
        if bytes.try_reserve_exact(len).is_err() {
            return Err(Error::failed(format!("there is no room to stage {len} bytes")));
        }
        Ok(Self { span: Span { address: bytes.as_mut_ptr(), len }, backing: Backing::Plain(bytes) })
    }

    pub fn span(&self) -> Span {
        self.span
    }

    /// Fills it from the front of `bytes`.
    pub fn filled(self, bytes: &[u8]) -> Self {
        let bytes = &bytes[..self.span.len];
        // SAFETY: the stage is this long, and is not what `bytes` lies in.
        unsafe { std::ptr::copy_nonoverlapping(bytes.as_ptr(), self.span.address, bytes.len()) };
        self
    }

    /// Moves a small payload out of its buffer, as many of them may wait for one slow stream.
    pub fn compact(self) -> Self {
        let Span { address, len } = self.span;
        let is_wasteful = matches!(&self.backing, Backing::Buffer(Some(buffer), _) if len * MOST_WASTE <= buffer.capacity);
        let Some(Ok(plain)) = is_wasteful.then(|| Self::plain(len)) else { return self };
        // SAFETY: both are this long.
        unsafe { std::ptr::copy_nonoverlapping(address, plain.span.address, len) };
        plain
    }
}

impl Drop for Stage {
    fn drop(&mut self) {
        if let Backing::Buffer(buffer, staging) = &mut self.backing {
            lock(&staging.0).idle.extend(buffer.take());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn take(staging: &Arc<Staging>, len: usize) -> Stage {
        let region = RegionCore::copy_of(1, &[]).unwrap();
        staging.grow(&region, len);
        staging.take(&region, len).unwrap()
    }

    #[test]
    fn buffers_stay_within_the_limit_and_are_used_again() {
        let staging = Arc::default();
        let stages: Vec<_> = (0..100).map(|_| take(&staging, 1 << 20)).collect();
        let is_plain = |stage: &&Stage| matches!(stage.backing, Backing::Plain(_));
        assert_eq!(stages.iter().filter(is_plain).count(), 100 - (STAGING_LIMIT >> 20));
        drop(stages);
        assert!(!is_plain(&&take(&staging, 1 << 20)));
        assert_eq!(lock(&staging.0).total, STAGING_LIMIT);
    }

    #[test]
    fn small_payloads_wait_without_a_buffer() {
        let staging = Arc::default();
        let waiting: Vec<_> = (0..1024).map(|_| take(&staging, 8192).compact()).collect();
        assert_eq!(lock(&staging.0).total, SMALLEST_BUFFER);
        assert!(waiting.iter().all(|stage| stage.span().len == 8192));
    }
}
