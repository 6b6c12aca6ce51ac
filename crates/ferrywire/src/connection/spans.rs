//! The payload of a frame while it is on its way, straight from or into a region.

use std::sync::Arc;

use ferrywire_sys::Pages;
use ferrywire_transport::{self as transport, Span, Staging};

use crate::memory::RegionCore;

/// Spans that are used up from the front.
#[derive(Default)]
pub struct Spans {
    list: Vec<Span>,
    next: usize,
    left: usize,
}

impl Spans {
    pub fn set(&mut self, spans: impl Iterator<Item = Span>) {
        self.list.clear();
        self.list.extend(spans.filter(|span| span.len > 0));
        self.next = 0;
        self.left = self.list.iter().map(|span| span.len).sum();
    }

    #[inline]
    pub fn rest(&self) -> &[Span] {
        &self.list[self.next..]
    }

    #[inline]
    pub fn left(&self) -> usize {
        self.left
    }

    /// Uses up `count` bytes, showing `visit` each run of them.
    #[inline]
    pub fn consume(&mut self, mut count: usize, mut visit: impl FnMut(Span)) {
        self.left -= count;
        while count > 0 {
            let span = &mut self.list[self.next];
            let len = span.len.min(count);
            visit(Span { address: span.address, len });
            *span = Span { address: span.address.wrapping_add(len), len: span.len - len };
            self.next += usize::from(span.len == 0);
            count -= len;
        }
    }
}

/// Memory that stands in, on a stream, for a region that the CPU must not touch.
pub struct Stage {
    buffer: Box<dyn Staging>,
    capacity: usize,
    is_pinned: bool,
}

impl Stage {
    pub fn span(&self, len: u64) -> Span {
        Span { address: self.buffer.address(), len: len as usize }
    }
}

/// Stages to use again, as pinning memory is slow.
#[derive(Default)]
pub struct Stages(Vec<Stage>);

impl Stages {
    const KEPT: usize = 8;

    /// A stage of at least `len` bytes, if the region needs one.
    pub fn take(&mut self, region: &Arc<RegionCore>, len: u64) -> transport::Result<Option<Stage>> {
        if !region.needs_staging() {
            return Ok(None);
        }
        let is_pinned = region.memory.device.is_some();
        let fits = |stage: &Stage| stage.capacity as u64 >= len && stage.is_pinned >= is_pinned;
        if let Some(index) = self.0.iter().rposition(fits) {
            return Ok(Some(self.0.swap_remove(index)));
        }
        // Only the pages that are used take memory, unless they are pinned.
        let capacity = (len as usize).next_power_of_two().max(256 << 10);
        let buffer = match &region.memory.device {
            Some(device) => device.staging(capacity)?,
            None => Box::new(
                Pages::new(capacity).map_err(|cause| transport::Error::os("staging", cause))?,
            ),
        };
        Ok(Some(Stage { buffer, capacity, is_pinned }))
    }

    pub fn give_back(&mut self, stage: Stage) {
        if self.0.len() == Self::KEPT {
            self.0.remove(0);
        }
        self.0.push(stage);
    }
}
