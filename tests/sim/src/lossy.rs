//! A link of unreliable datagrams, made into a stream by `uc`'s own protocol.

use std::collections::VecDeque;

use ferrywire_transport::verbs::uc::{Config, Protocol, WINDOW};
use ferrywire_transport::{Capabilities, Error, Link, Result, Sleep, Span};

use super::link::{Plug, hand_over, take_prefix};

const DATAGRAM: usize = 4096;

pub struct LossyLink {
    plug: Plug,
    protocol: Protocol<Vec<u8>>,
    sent: Vec<Vec<u8>>,
    arrived: VecDeque<u8>,
}

impl LossyLink {
    pub fn boxed(plug: Plug) -> Box<dyn Link> {
        // Close to the end of the range, so that the numbers wrap.
        let nonce = |side: usize| u32::MAX - (plug.cable as u32 * 2 + side as u32);
        let config = Config {
            local_nonce: nonce(plug.side),
            remote_nonce: nonce(1 - plug.side),
            local_window: 16,
            remote_window: 16,
        };
        let sent = vec![Vec::new(); WINDOW as usize];
        Box::new(Self { plug, protocol: Protocol::new(config), sent, arrived: VecDeque::new() })
    }

    fn transmit(&mut self) {
        let (mut network, Plug { cable, side, .. }) = (self.plug.network.lock(), &self.plug);
        while let Some(header) = self.protocol.poll_transmit(network.now) {
            let payload = header
                .sequence
                .map_or(&[][..], |sequence| &self.sent[(sequence % WINDOW) as usize]);
            network.transmit_datagram(*cable, *side, header, payload);
        }
        network.end(*cable, *side).alarm = self.protocol.deadline();
    }
}

// SAFETY: it reports only what it has moved, and touches nothing once it is dropped.
unsafe impl Link for LossyLink {
    fn capabilities(&self) -> Capabilities {
        self.plug.capabilities(true, false)
    }

    fn describe(&self) -> String {
        self.plug.describe()
    }

    unsafe fn send(&mut self, head: &[u8], body: &[Span]) -> Result<usize> {
        let now = self.plug.network.lock().now;
        let Some(sequence) = self.protocol.push(now) else { return Ok(0) };
        let payload = &mut self.sent[(sequence % WINDOW) as usize];
        // SAFETY: the caller's contract.
        *payload = unsafe { take_prefix(head, body, DATAGRAM) };
        let count = payload.len();
        self.transmit();
        Ok(count)
    }

    unsafe fn receive(&mut self, body: &[Span], spill: &mut [u8]) -> Result<usize> {
        if self.arrived.is_empty()
            && let Some(payload) = self.protocol.pop()
        {
            self.arrived = payload.into();
            self.transmit();
        }
        // SAFETY: the caller's contract.
        Ok(unsafe { hand_over(&mut self.arrived, body, spill, usize::MAX) })
    }

    fn poll(&mut self) -> Result<usize> {
        let mut network = self.plug.network.lock();
        let now = network.now;
        let end = network.end(self.plug.cable, self.plug.side);
        end.error.clone().map_or(Ok(()), Err)?;
        let failed =
            |fault: ferrywire_transport::verbs::uc::Fault| Error::failed(fault.to_string());
        for (_, header, payload) in end.datagrams.extract_if(.., |datagram| datagram.0 <= now) {
            self.protocol.handle_message(now, &header, payload).map_err(failed)?;
        }
        drop(network);
        self.protocol.handle_timeout(now).map_err(failed)?;
        self.transmit();
        Ok(0)
    }

    fn prepare_sleep(&mut self, _sending: bool, _sleep: &mut Sleep) -> Result<()> {
        Ok(())
    }
}
