//! One round at a receiver.

use std::time::Instant;

use super::channel::{Channel, Message, Relay, see_off};
use super::intake::{Intake, Landed};
use super::pieces::Pieces;
use super::plans::Plans;
use super::relay::{Downstream, PATIENCE, Upstream};
use super::share::Share;
use super::watch::{Beat, Progress, TICK, Watcher};
use crate::api::{Tensors, Update};
use crate::error::{Cause, Error, Result};
use crate::runtime::wait::park;

/// What a receiver keeps from round to round.
pub(super) struct Receiver {
    pub source: Channel,
    pub local: Tensors,
    pub share: Share,
    /// For reading from the source.
    pub plans: Plans,
    pub pieces: Pieces,
    pub upstream: Option<Upstream>,
    /// `None` unless the program has agreed to relaying.
    pub downstream: Option<Downstream>,
    /// The source has said goodbye.
    pub is_closed: bool,
}

impl Receiver {
    pub fn next_message(&mut self) -> Result<Option<(u64, Message)>> {
        if !self.is_closed {
            match self.source.next()? {
                Some((_, Message::Bye)) => self.is_closed = true,
                other => return Ok(other),
            }
        }
        let peer = self.source.peer.address();
        Err(Error::closed(format!("peer {peer} has closed the broadcast")).about(peer))
    }

    /// Gives the version, or `None` if the round was over before it began here.
    pub fn take_part(&mut self, round: u64, watch: Watcher<'_>) -> Result<Option<u64>> {
        let mut reception = Reception {
            receiver: self,
            round,
            update: None,
            intake: None,
            landed: Landed::default(),
            is_relayed: false,
            relay_heard: Instant::now(),
            has_all: false,
        };
        let outcome = reception.run(watch);
        drop(reception);
        let last = outcome.as_ref().map_or_else(Message::fail, |_| Message::Done);
        see_off([self.source.send(round, last)]);
        outcome
    }
}

struct Reception<'a> {
    receiver: &'a mut Receiver,
    round: u64,
    /// From the `Start`.
    update: Option<Update>,
    intake: Option<Intake>,
    landed: Landed,
    is_relayed: bool,
    relay_heard: Instant,
    has_all: bool,
}

impl Reception<'_> {
    fn run(&mut self, watch: Watcher<'_>) -> Result<Option<u64>> {
        let mut beat = Beat::default();
        self.receiver.source.send(self.round, Message::Ready)?;
        loop {
            while let Some((round, message)) = self.receiver.next_message()? {
                let source = &self.receiver.source;
                match (message, &mut self.intake) {
                    _ if round != self.round => {}
                    (Message::Start { version, piece_bytes, feeder }, _)
                        if self.update.is_none() =>
                    {
                        self.start(version, piece_bytes, feeder)?;
                    }
                    (Message::Have { leases }, Some(intake)) if !self.is_relayed => {
                        intake.granted(source, leases)?;
                    }
                    (Message::Commit, _) if self.has_all => return self.publish(),
                    (Message::Fail { .. }, _) if self.update.is_none() => return Ok(None),
                    (Message::Fail { reason }, _) => return Err(source.failure(&reason)),
                    _ => return Err(source.violation()),
                }
            }
            let beats = beat.is_due();
            let has_ended = self.update.is_some() && self.move_pieces(beats)?;
            if beats || has_ended {
                let (bytes, total) = (self.landed.bytes, self.receiver.share.bytes);
                watch(Progress { bytes, total })?;
                let news = if has_ended { Message::Landed } else { Message::Alive { bytes } };
                self.receiver.source.send(self.round, news)?;
            }
            park(Some(TICK));
        }
    }

    fn start(&mut self, version: u64, piece_bytes: u64, feeder: Option<Relay>) -> Result<()> {
        let receiver = &mut *self.receiver;
        // Nobody is dialled unless this program has agreed.
        let is_unasked = feeder.is_some() && receiver.downstream.is_none();
        if is_unasked || piece_bytes != receiver.pieces.piece_bytes {
            return Err(receiver.source.violation());
        }
        self.update = Some(receiver.local.update(Some(version), None)?);
        let kept = receiver.upstream.take();
        let Some(relay) = feeder else { return Ok(()) };
        receiver.upstream = match kept.filter(|it| it.relay == relay && it.is_open()) {
            Some(kept) => Some(kept),
            None => Upstream::dial(&receiver.source.peer, relay).inspect_err(warn_of_relay).ok(),
        };
        self.is_relayed = receiver.upstream.is_some();
        Ok(())
    }

    /// True when the last piece has just landed.
    fn move_pieces(&mut self, beats: bool) -> Result<bool> {
        let had_all = self.has_all;
        if !had_all {
            if self.is_relayed
                && let Err(error) = self.read_from_relay()
            {
                warn_of_relay(&error);
                self.leave_relay();
            }
            if !self.is_relayed {
                self.read_from_source()?;
            }
            self.has_all = self.landed.pieces == self.receiver.pieces.len();
        }
        let Receiver { source, downstream, .. } = &mut *self.receiver;
        if let Some(downstream) = downstream {
            downstream.serve(
                &source.peer.connection.node,
                self.round,
                self.landed.pieces,
                beats,
            )?;
        }
        Ok(self.has_all && !had_all)
    }

    fn read_from_source(&mut self) -> Result<()> {
        let Receiver { source, local, share, plans, pieces, .. } = self.receiver;
        let intake = match &mut self.intake {
            Some(intake) => intake,
            none => none.insert(Intake::start(source, self.round, self.landed.pieces)?),
        };
        intake.advance(source, &mut self.landed, |piece, lease| {
            let windows = pieces.get(piece).ok_or_else(|| source.violation())?;
            plans.read(&source.peer, local, share, (piece, windows), lease)
        })
    }

    fn read_from_relay(&mut self) -> Result<()> {
        let Receiver { local, share, upstream: Some(upstream), pieces, .. } = self.receiver else {
            return Ok(());
        };
        let Some((relay, plans)) = upstream.poll()? else { return Ok(()) };
        let intake = match &mut self.intake {
            Some(intake) => intake,
            none => {
                self.relay_heard = Instant::now();
                none.insert(Intake::start(relay, self.round, 0)?)
            }
        };
        while let Some((round, message)) = relay.next()? {
            match message {
                _ if round != self.round => continue,
                Message::Have { leases } => intake.granted(relay, leases)?,
                _ => return Err(relay.violation()),
            }
            self.relay_heard = Instant::now();
        }
        if self.relay_heard.elapsed() > PATIENCE {
            let peer = relay.peer.address();
            let error = Error::lost(format!("peer {peer} has been silent for {PATIENCE:?}"));
            return Err(error.because(Cause::Silent).about(peer));
        }
        intake.advance(relay, &mut self.landed, |piece, lease| {
            let windows = pieces.get(piece).ok_or_else(|| relay.violation())?;
            plans.read(&relay.peer, local, share, (piece, windows), lease)
        })
    }

    /// The connection ends first, so that reads from a frozen relay end at once.
    fn leave_relay(&mut self) {
        self.receiver.upstream = None;
        self.intake = None;
        self.is_relayed = false;
    }

    fn publish(&mut self) -> Result<Option<u64>> {
        // First, as the end of the update lets others write the tensors.
        self.receiver.downstream.iter_mut().for_each(Downstream::stop);
        self.update.take().map(Update::publish).transpose()
    }
}

impl Drop for Reception<'_> {
    /// Nothing lands and nothing is passed on once the program has its memory back.
    fn drop(&mut self) {
        self.receiver.downstream.iter_mut().for_each(Downstream::stop);
        if self.is_relayed && !self.has_all {
            self.leave_relay();
        }
        self.intake = None;
        self.receiver.upstream.iter().for_each(Upstream::rest);
        self.receiver.source.rest();
    }
}

fn warn_of_relay(error: &Error) {
    tracing::warn!("a broadcast's relay has failed, so the rest comes from the source: {error}");
}
