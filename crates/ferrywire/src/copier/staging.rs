//! Host memory that stands in, on a stream, for a region that the CPU must not touch.
//!
//! It is a ring of buffers, pinned for GPUs, from which payloads are cut one behind the other. An
//! engine keeps up to [`STAGING_LIMIT`] of them. When they are all in use, a payload gets plain
//! memory of its own size, which the rails' windows bound.

use std::sync::{Arc, Mutex};

use ferrywire_sys::sync::lock;
use ferrywire_sys::{Error, Pages, Result, Span};

use crate::limits::{STAGED_BATCH, STAGING_LIMIT};
use crate::memory::RegionCore;

const BUFFER: usize = STAGED_BATCH as usize;
/// A GPU reads and writes whole lines fastest.
const ALIGNMENT: usize = 256;

/// Its stages share it, and once they have all gone it is cut from the start again.
struct Buffer {
    /// Behind a lock only to be shareable.
    memory: Arc<Mutex<Box<dyn ferrywire_transport::Staging>>>,
    used: usize,
    is_pinned: bool,
}

impl Buffer {
    fn suits(&self, region: &RegionCore) -> bool {
        self.is_pinned >= region.memory.device.is_some()
    }

    fn is_idle(&mut self) -> bool {
        Arc::get_mut(&mut self.memory).is_some()
    }
}

#[derive(Default)]
struct State {
    buffers: Vec<Buffer>,
    /// Those that are being made.
    growing: usize,
}

#[derive(Default)]
pub(crate) struct Staging(Mutex<State>);

/// Room for one payload.
pub(crate) struct Stage {
    span: Span,
    is_pinned: bool,
    _memory: Box<dyn Send>,
}

impl Staging {
    /// Never pins memory, so any thread may call it.
    pub fn take(&self, region: &RegionCore, len: usize) -> Result<Stage> {
        self.cut(region, len).map_or_else(|| Stage::plain(len), Ok)
    }

    /// A stage of [`STAGED_BATCH`] bytes that starts on a page. It may pin memory.
    pub fn take_whole(&self, region: &RegionCore) -> Result<Stage> {
        self.grow(region);
        self.cut(region, BUFFER).map(Ok).unwrap_or_else(|| {
            let pages = Pages::new(BUFFER).map_err(|cause| Error::os("mmap", cause))?;
            Ok(Stage { span: pages.span(), is_pinned: false, _memory: Box::new(pages) })
        })
    }

    fn cut(&self, region: &RegionCore, len: usize) -> Option<Stage> {
        let mut state = lock(&self.0);
        for buffer in state.buffers.iter_mut().filter(|buffer| buffer.suits(region)) {
            if buffer.is_idle() {
                buffer.used = 0;
            }
            if len <= BUFFER - buffer.used {
                let address = lock(&buffer.memory).address().wrapping_add(buffer.used);
                buffer.used += len.next_multiple_of(ALIGNMENT);
                let (span, _memory) = (Span { address, len }, Box::new(buffer.memory.clone()));
                return Some(Stage { span, is_pinned: buffer.is_pinned, _memory });
            }
        }
        None
    }

    /// Adds a buffer if none is idle and the limit allows. Pinning it may wait for the GPU.
    pub fn grow(&self, region: &RegionCore) {
        let mut state = lock(&self.0);
        let has_one = state.buffers.iter_mut().any(|it| it.suits(region) && it.is_idle());
        if has_one || state.buffers.len() + state.growing >= STAGING_LIMIT / BUFFER {
            return;
        }
        state.growing += 1;
        drop(state);
        let memory = match &region.memory.device {
            Some(device) => device.staging(BUFFER).ok(),
            None => Pages::new(BUFFER).ok().map(|pages| Box::new(pages) as _),
        };
        let is_pinned = region.memory.device.is_some();
        let mut state = lock(&self.0);
        state.growing -= 1;
        let buffer = |memory| Buffer { memory: Arc::new(Mutex::new(memory)), used: 0, is_pinned };
        state.buffers.extend(memory.map(buffer));
    }

    pub fn clear(&self) {
        lock(&self.0).buffers.clear();
    }
}

impl Stage {
    fn plain(len: usize) -> Result<Self> {
        let mut bytes = Vec::<u8>::new();
        if bytes.try_reserve_exact(len).is_err() {
            return Err(Error::failed(format!("there is no room to stage {len} bytes")));
        }
        let span = Span { address: bytes.as_mut_ptr(), len };
        Ok(Self { span, is_pinned: false, _memory: Box::new(bytes) })
    }

    pub fn span(&self) -> Span {
        self.span
    }

    pub fn is_pinned(&self) -> bool {
        self.is_pinned
    }

    /// Fills it from the front of `bytes`.
    pub fn filled(self, bytes: &[u8]) -> Self {
        let bytes = &bytes[..self.span.len];
        // SAFETY: the stage is this long, and is not what `bytes` lies in.
        unsafe { std::ptr::copy_nonoverlapping(bytes.as_ptr(), self.span.address, bytes.len()) };
        self
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn take(staging: &Staging, len: usize) -> Stage {
        let region = RegionCore::copy_of(1, &[]).unwrap();
        staging.grow(&region);
        staging.take(&region, len).unwrap()
    }

    fn kept(staging: &Staging) -> usize {
        lock(&staging.0).buffers.len() * BUFFER
    }

    #[test]
    fn buffers_stay_within_the_limit_and_are_used_again() {
        let staging = Staging::default();
        let stages: Vec<_> = (0..100).map(|_| take(&staging, 1 << 20)).collect();
        let first = stages[0].span().address;
        assert_eq!(kept(&staging), STAGING_LIMIT);
        drop(stages);
        assert_eq!(take(&staging, 1 << 20).span().address, first);
    }

    #[test]
    fn small_payloads_share_a_buffer() {
        let staging = Staging::default();
        let _waiting: Vec<_> = (0..500).map(|_| take(&staging, 8192)).collect();
        assert_eq!(kept(&staging), 2 * BUFFER);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn live_stages_never_overlap(steps in prop::collection::vec((1..5usize << 20, 0..12usize), 1..40)) {
            let staging = Staging::default();
            let mut live: Vec<Stage> = Vec::new();
            for (len, dropped) in steps {
                let stage = take(&staging, len);
                let range = |it: &Stage| it.span.address.addr()..it.span.address.addr() + it.span.len;
                let new = range(&stage);
                prop_assert!(live.iter().map(range).all(|it| it.end <= new.start || new.end <= it.start));
                live.push(stage);
                if dropped < live.len() {
                    live.remove(dropped);
                }
            }
        }
    }
}
