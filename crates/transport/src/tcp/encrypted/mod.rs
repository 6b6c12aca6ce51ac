//! A stream that is encrypted and signed, over one that is not.

mod receiver;
mod sender;

use std::time::Duration;

use self::receiver::Receiver;
use self::sender::Sender;
use super::record::Keys;
use crate::{Capabilities, Link, Result, Sleep, Span, Standing};

pub struct EncryptedLink {
    socket: Box<dyn Link>,
    sender: Sender,
    receiver: Receiver,
}

impl EncryptedLink {
    /// `socket` has a stream, and borrows nothing.
    pub fn new(socket: Box<dyn Link>, keys: Keys) -> Self {
        Self { socket, sender: Sender::new(keys.sending), receiver: Receiver::new(keys.receiving) }
    }
}

// SAFETY: it reports no more than it was given, and copies to and from spans only during a call.
unsafe impl Link for EncryptedLink {
    fn capabilities(&self) -> Capabilities {
        // Blocks are gathered into records anyway, so only the smallest gain by an earlier copy.
        Capabilities { copy_below: 128, ..self.socket.capabilities() }
    }

    fn describe(&self) -> String {
        self.socket.describe()
    }

    fn is_encrypted(&self) -> bool {
        true
    }

    fn crosses_network(&self) -> bool {
        self.socket.crosses_network()
    }

    unsafe fn send(&mut self, head: &[u8], body: &[Span]) -> Result<usize> {
        // SAFETY: the caller's contract.
        unsafe { self.sender.send(&mut *self.socket, head, body) }
    }

    unsafe fn receive(&mut self, body: &[Span], spill: &mut [u8]) -> Result<usize> {
        // SAFETY: the caller's contract.
        unsafe { self.receiver.receive(&mut *self.socket, body, spill) }
    }

    fn take_held_back(&mut self) -> usize {
        self.receiver.take_held_back()
    }

    fn prepare_sleep(&mut self, sending: bool, sleep: &mut Sleep) -> Result<()> {
        if self.receiver.has_news() {
            sleep.at_most(Duration::ZERO);
        }
        self.socket.prepare_sleep(sending, sleep)
    }

    fn standing(&self) -> Option<Standing> {
        self.socket.standing()
    }

    fn discard_on_drop(&mut self) {
        self.socket.discard_on_drop();
    }
}
