//! A link between two processes on one host: a ring each way, and a doorbell.

use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Duration;

use super::ring::{Reader, Ring, Writer};
use super::sharing::Sharing;
use super::{Grant, Window, socket};
use crate::{Capabilities, Error, ErrorKind, Link, Memory, Result, Sleep, Span};
use ferrywire_sys::Fd;
use ferrywire_sys::mapping::Mapping;

/// The size of the file that holds both rings.
pub const RINGS_LEN: u64 = size_of::<[Ring; 2]>() as u64;

/// Which end of the link this is, and so which ring it writes.
#[derive(Clone, Copy)]
pub enum Side {
    Offered = 0,
    Answered = 1,
}

struct Rings {
    mapping: Mapping,
    side: usize,
}

impl Rings {
    #[inline]
    fn both(&self) -> &[Ring; 2] {
        // SAFETY: the mapping is `RINGS_LEN` page-aligned bytes, and any bits are a valid ring.
        unsafe { &*self.mapping.address().cast() }
    }

    #[inline]
    fn outgoing(&self) -> &Ring {
        &self.both()[self.side & 1]
    }

    #[inline]
    fn incoming(&self) -> &Ring {
        &self.both()[!self.side & 1]
    }
}

pub struct ShmLink {
    rings: Rings,
    writer: Writer,
    reader: Reader,
    doorbell: Arc<Fd>,
    sharing: Sharing,
    /// The peer is gone, though what it sent may still be in the ring.
    hung_up: bool,
}

impl ShmLink {
    /// `mapping` has [`RINGS_LEN`] bytes.
    pub fn new(side: Side, mut mapping: Mapping, doorbell: Fd, files: Fd) -> Self {
        mapping.hide_from_children();
        mapping.avoid_huge_pages();
        let doorbell = Arc::new(doorbell);
        Self {
            rings: Rings { mapping, side: side as usize },
            writer: Writer::default(),
            reader: Reader::default(),
            sharing: Sharing::new(files, doorbell.clone()),
            doorbell,
            hung_up: false,
        }
    }

    #[inline]
    fn ensure_alive(&self) -> Result<()> {
        if self.hung_up && !self.reader.is_ready(self.rings.incoming()) {
            return Err(Error::new(ErrorKind::HungUp, "the peer closed the link or exited"));
        }
        Ok(())
    }
}

// SAFETY: it reports only what it has moved, and touches nothing once it is dropped.
unsafe impl Link for ShmLink {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            stream: true,
            rma: false,
            atomics: false,
            inline: 0,
            chunk: 512 << 10,
            window: 4 << 20,
            copy_below: 256,
        }
    }

    fn describe(&self) -> String {
        "shared memory".into()
    }

    unsafe fn send(&mut self, head: &[u8], body: &[Span]) -> Result<usize> {
        self.ensure_alive()?;
        let wake = || socket::ring_doorbell(&self.doorbell);
        // SAFETY: as the caller vouches.
        unsafe { self.writer.write(self.rings.outgoing(), head, body, wake) }
    }

    unsafe fn receive(&mut self, body: &[Span], spill: &mut [u8]) -> Result<usize> {
        if !self.reader.is_ready(self.rings.incoming()) {
            return self.ensure_alive().map(|()| 0);
        }
        let wake = || socket::ring_doorbell(&self.doorbell);
        // SAFETY: as the caller vouches.
        unsafe { self.reader.read(self.rings.incoming(), body, spill, wake) }
    }

    fn next_store(&self) -> Option<usize> {
        Some(self.writer.next_slot(self.rings.outgoing()))
    }

    fn has_doorbell(&self) -> bool {
        true
    }

    fn check(&mut self) -> Result<()> {
        self.hung_up = self.hung_up || socket::drain_doorbell(&self.doorbell);
        self.ensure_alive()
    }

    fn prepare_sleep(&mut self, sending: bool, sleep: &mut Sleep) -> Result<()> {
        self.ensure_alive()?;
        sleep.readable.push(self.doorbell.as_raw_fd());
        if self.reader.prepare_sleep(self.rings.incoming())
            || (sending && self.writer.prepare_sleep(self.rings.outgoing())?)
        {
            sleep.at_most(Duration::ZERO);
        }
        Ok(())
    }

    fn share(&mut self, memory: &Memory) -> Result<Option<(Vec<u8>, Grant)>> {
        Ok(self.sharing.share(memory))
    }

    fn map(&mut self, ticket: &[u8]) -> Result<Window> {
        self.sharing.map(ticket)
    }
}
