//! A connected queue pair: its count of requests, its first failure, and how it sleeps.

use std::ops::Range;
use std::time::Duration;

use super::buffers::Buffers;
use super::device::PortState;
use super::pair::{QueuePair, Service};
use super::queues::{CHAIN, Completion, Operation, Queues, Target};
use super::setup::{Hello, Origin, Unconnected};
use super::{diagnosis, sys};
use crate::{Error, Result, Sleep};

/// The longest sleep with requests outstanding, so that a port's failure is seen well before the
/// NIC's retries run out.
const BUSY_SLEEP: Duration = Duration::from_millis(20);

/// What ended a queue pair. The engine puts the link's description before it.
pub(super) struct Failure {
    pub error: Error,
    /// The request that the peer's NIC refused, if that was the cause.
    pub refused: Option<u64>,
}

pub(super) struct Endpoint<Q> {
    pub queues: Q,
    pub pair: QueuePair,
    pub origin: Origin,
    description: String,
    /// The number of the last request made, and of the last known to be done.
    pub issued: u64,
    pub completed: u64,
    /// The first failure. The NIC flushes every later request, which says nothing more.
    pub failure: Option<Failure>,
    worked: bool,
    armed: bool,
}

impl<Q: Queues> Endpoint<Q> {
    /// Posts the given slots as receives, then lets the peer's packets in.
    ///
    /// # Safety
    /// The buffers are dropped after the result.
    pub unsafe fn connect(
        half: Unconnected,
        peer: &Hello,
        receives: Option<(&Buffers, Range<u32>)>,
    ) -> Result<Self> {
        let (description, path) = (half.describe(peer), half.path(peer));
        let Unconnected { pair, origin, .. } = half;
        // SAFETY: the pair is new, and is declared after the queues.
        let queues = unsafe { Q::attach(&pair) }?;
        let mut this = Self {
            queues,
            pair,
            origin,
            description,
            issued: 0,
            completed: 0,
            failure: None,
            worked: false,
            armed: false,
        };
        if let Some((buffers, slots)) = receives {
            // SAFETY: the caller keeps the buffers.
            unsafe { this.post_receives(buffers, slots) };
            this.health()?;
        }
        this.pair.ready_to_receive(path).map_err(|cause| {
            let hint = match cause.raw_os_error() {
                Some(libc::ETIMEDOUT | libc::ENETUNREACH | libc::EHOSTUNREACH) => {
                    "This host finds no route or neighbour for that GID: try `ping` from the \
                     port's interface"
                }
                _ => "Check `gid_index` and `service_level`; iWARP needs the `libfabric` transport",
            };
            this.error(&format!("the queue pair cannot go from INIT to RTR: {cause}. {hint}"))
        })?;
        this.pair.ready_to_send(path).map_err(|cause| {
            this.error(&format!("the queue pair cannot go from RTR to RTS: {cause}"))
        })?;
        Ok(this)
    }

    pub fn describe(&self) -> String {
        self.description.clone()
    }

    fn error(&self, cause: &str) -> Error {
        Error::failed(format!("{}: {cause}", self.description))
    }

    /// Ends the queue pair, unless something else already has.
    #[cold]
    pub fn fail(&mut self, cause: &str) {
        if self.failure.is_none() {
            self.failure = Some(Failure { error: Error::failed(cause), refused: None });
        }
    }

    #[inline]
    fn note(&mut self, outcome: Result<()>) {
        if let Err(error) = outcome {
            self.fail(&error.to_string());
        }
    }

    pub fn health(&self) -> Result<()> {
        self.failure.as_ref().map_or(Ok(()), |failure| Err(failure.error.clone()))
    }

    /// How many more requests fit: none once it has failed.
    #[inline]
    pub fn room(&self) -> u32 {
        let outstanding = (self.issued - self.completed) as u32;
        if self.failure.is_some() { 0 } else { self.pair.capacity().max_send_wr - outstanding }
    }

    #[inline]
    pub fn next_number(&mut self) -> u64 {
        self.issued += 1;
        self.issued
    }

    #[inline]
    pub fn submit(&mut self) {
        let outcome = self.queues.submit();
        self.note(outcome);
    }

    /// Adds a send of the first `len` bytes of a slot, and gives its number.
    ///
    /// # Safety
    /// There is room, and the slot lives, unchanged, until the request completes.
    #[inline]
    pub unsafe fn push_send(&mut self, buffers: &Buffers, slot: usize, len: usize) -> u64 {
        let number = self.next_number();
        let nowhere = Target::default();
        // SAFETY: the caller's promise.
        unsafe {
            if len <= self.pair.capacity().max_inline_data as usize {
                let bytes = buffers.slot(slot);
                self.queues.push_inline(number, Operation::Send, bytes, len as u32, nowhere);
            } else {
                self.queues.push(number, Operation::Send, buffers.segment(slot, len), nowhere);
            }
        }
        number
    }

    /// # Safety
    /// The slots are not posted already, and outlive the queue pair.
    pub unsafe fn post_receives(&mut self, buffers: &Buffers, slots: impl Iterator<Item = u32>) {
        let mut slots = slots.peekable();
        while slots.peek().is_some() && self.failure.is_none() {
            for slot in slots.by_ref().take(CHAIN) {
                let segment = buffers.segment(slot as usize, buffers.slot_len());
                // SAFETY: the caller's promise.
                unsafe { self.queues.push_receive(slot, segment) };
            }
            let outcome = self.queues.submit_receives();
            self.note(outcome);
        }
    }

    /// Takes the waiting completions, and passes on each filled slot with its length.
    #[inline]
    pub fn harvest(&mut self, mut received: impl FnMut(u32, u32)) {
        if self.failure.is_some() {
            return;
        }
        // An unreliable send completes whether or not it arrives.
        let acknowledged = self.pair.service() == Service::Reliable;
        let mut first_failure: Option<(Option<u64>, u32, u32)> = None;
        let outcome = self.queues.poll(|completion| match completion {
            Completion::Sent { number } => {
                self.completed = number;
                self.worked |= acknowledged;
            }
            Completion::Received { slot, len } => {
                self.worked = true;
                received(slot, len);
            }
            // Flushed receives may come ahead of the request that failed.
            Completion::Failed { number, status, vendor_error } => {
                if first_failure.is_none_or(|(_, status, _)| status == sys::WC_WR_FLUSH_ERR) {
                    first_failure = Some((number, status, vendor_error));
                }
            }
        });
        if let Some((number, status, vendor_error)) = first_failure {
            self.record(number, status, vendor_error);
        }
        self.note(outcome);
    }

    #[cold]
    fn record(&mut self, number: Option<u64>, status: u32, vendor_error: u32) {
        self.pair.device().read_events();
        let explained = match status {
            sys::WC_WR_FLUSH_ERR => self.pair.stop_reason().or_else(|| self.port_change()),
            sys::WC_RETRY_EXC_ERR => self.port_change(),
            _ => None,
        };
        let cause = explained.unwrap_or(diagnosis::completion(status, self.worked));
        let history = self.history();
        let error = Error::failed(format!(
            "{cause} ({history}; status {status}, vendor code {vendor_error:#x})"
        ));
        let refused = number.filter(|_| status == sys::WC_REM_ACCESS_ERR);
        self.failure = Some(Failure { error, refused });
    }

    pub fn history(&self) -> &'static str {
        if self.worked { "this path worked before" } else { "this path has never worked" }
    }

    /// Clears the wake-up, and looks at the port if anything has happened to the device.
    pub fn check(&mut self) {
        // Another thread may be asleep on the channel, so it is never left unarmed.
        if self.armed {
            self.arm();
        }
        let changes = self.pair.device().changes();
        if self.pair.device().is_broken() {
            self.fail("the device has failed. See the kernel log");
        } else if std::mem::replace(&mut self.origin.changes, changes) != changes
            && let Some(change) = self.port_change()
        {
            self.fail(change);
        }
    }

    fn port_change(&self) -> Option<&'static str> {
        let device = self.pair.device();
        let Origin { port, gid_index, lid, route, .. } = &self.origin;
        match device.last_state(*port)? {
            PortState::Down => Some("the local port went down"),
            PortState::Unreadable => Some("the local port cannot be queried"),
            PortState::Active { lid: now } if now != *lid => Some("the local port's LID changed"),
            // The kernel answers this from its cache.
            PortState::Active { .. } => (device.gid(*port, *gid_index) != Some(route.local.bytes))
                .then_some("the local GID was removed or has moved"),
        }
    }

    /// Makes sure that the next completion wakes the channel. One that came earlier does not, so
    /// the caller harvests afterwards.
    pub fn arm(&mut self) {
        if self.armed {
            match self.pair.take_event() {
                Ok(true) => self.queues.woken(),
                Ok(false) => return,
                Err(error) => return self.note(Err(error)),
            }
        }
        self.armed = true;
        let outcome = self.queues.arm();
        self.note(outcome);
    }

    pub fn describe_sleep(&self, sleep: &mut Sleep) {
        sleep.readable.push(self.pair.descriptor());
        if self.failure.is_some() {
            sleep.at_most(Duration::ZERO);
        } else if self.issued > self.completed {
            sleep.at_most(BUSY_SLEEP);
        }
    }
}
