//! One round at the source.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::channel::Message;
use super::feed::Feed;
use super::member::Member;
use super::pieces::Pieces;
use super::relay::PATIENCE;
use super::share::Share;
use super::tree::feeders;
use super::watch::{Beat, Progress, TICK, Watcher};
use crate::api::Peer;
use crate::api::tensors::{Hold, Layout};
use crate::error::{Error, ErrorKind, Result};
use crate::runtime::wait::park;

/// How long ready receivers wait for the others. Those that come later form a tree of their own.
const GATHER: Duration = Duration::from_secs(1);

/// What became of one version, from [`Broadcast::send`](crate::Broadcast::send).
#[derive(Clone, Debug)]
#[must_use = "some receivers may have failed"]
#[non_exhaustive]
pub struct Delivery {
    /// The version that was sent.
    pub version: u64,
    /// The receivers that have all of it.
    pub updated: Vec<Peer>,
    /// The others, and why. One whose connection has ended is reported once.
    pub failed: Vec<(Peer, Error)>,
}

pub(super) struct Round<'a> {
    pub number: u64,
    pub hold: Hold,
    pub layout: &'a Layout,
    pub pieces: &'a Pieces,
    pub shares: &'a mut Vec<Arc<Share>>,
    pub answer_within: Duration,
    pub longest_silence: Duration,
}

enum Stage {
    Offered,
    Ready(Instant),
    Reading,
    Landed(Instant),
    Committed,
    Ended(Result<()>),
}

/// A member's part in the round.
struct Part<'a> {
    member: &'a mut Member,
    round: u64,
    stage: Stage,
    /// The round does not end without it.
    is_awaited: bool,
    is_known: bool,
    heard: Instant,
    bytes: u64,
    /// The part that it reads from, if not the source.
    relay: Option<usize>,
    feed: Option<Feed>,
}

impl Round<'_> {
    pub fn run(mut self, members: &mut [Member], watch: Watcher<'_>) -> Result<Delivery> {
        let awaits_all = members.iter().all(|member| member.is_absent);
        let offer = |member| Part::offer(member, self.number, awaits_all);
        let mut parts: Vec<_> = members.iter_mut().map(offer).collect();
        if let Err(error) = self.drive(&mut parts, watch) {
            parts.iter_mut().for_each(|part| part.fail(error.clone()));
            return Err(error);
        }
        let version = self.hold.version();
        let mut delivery = Delivery { version, updated: Vec::new(), failed: Vec::new() };
        for part in &parts {
            let peer = part.member.channel.peer.clone();
            if let Stage::Ended(Err(error)) = &part.stage {
                tracing::warn!("peer {} did not get version {version}: {error}", peer.address());
                delivery.failed.push((peer, error.clone()));
            } else {
                delivery.updated.push(peer);
            }
        }
        Ok(delivery)
    }

    fn drive(&mut self, parts: &mut [Part<'_>], watch: Watcher<'_>) -> Result<()> {
        let mut beat = Beat::default();
        loop {
            for part in parts.iter_mut().filter(|part| !part.has_ended()) {
                if let Err(error) = self.attend(part) {
                    part.fail(error);
                }
            }
            // What has landed was read before this, and so is of one version.
            self.hold.check()?;
            self.start_the_ready(parts);
            commit_the_landed(parts);
            if parts.iter().all(|part| part.has_ended() || !part.is_awaited) {
                for part in parts.iter_mut().filter(|part| !part.has_ended()) {
                    part.fail(part.stall("has not called receive since the last version"));
                }
                return watch(progress(parts));
            }
            if beat.is_due() {
                watch(progress(parts))?;
            }
            park(Some(TICK));
        }
    }

    fn attend(&mut self, part: &mut Part<'_>) -> Result<()> {
        part.read_messages()?;
        if part.has_ended() {
            return Ok(());
        }
        part.is_known = part.member.learn_share(self.layout, self.shares)?;
        if let Some(feed) = &mut part.feed {
            feed.grant(&part.member.channel, self.number, self.pieces.len())?;
        }
        let (limit, fault) = match part.stage {
            Stage::Offered => (self.answer_within, "did not call receive within"),
            _ => (self.longest_silence, "has stalled for"),
        };
        if part.heard.elapsed() > limit {
            part.member.is_absent = true;
            return Err(part.stall(&format!("{fault} {limit:?}")));
        }
        Ok(())
    }

    fn start_the_ready(&self, parts: &mut [Part<'_>]) {
        let Some(first) = parts.iter().filter_map(Part::ready_since).min() else { return };
        let is_coming = |part: &Part<'_>| match part.stage {
            Stage::Offered => part.is_awaited,
            Stage::Ready(_) => !part.is_known,
            _ => false,
        };
        if first.elapsed() < GATHER && parts.iter().any(is_coming) {
            return;
        }
        let mut ready: Vec<_> =
            (0..parts.len()).filter(|&at| parts[at].ready_since().is_some()).collect();
        // Receivers on one host follow each other, so that few pieces enter it twice.
        ready.sort_by_cached_key(|&at| (Reverse(parts[at].member.bytes), parts[at].member.host()));
        let members: Vec<_> = ready.iter().map(|&at| &*parts[at].member).collect();
        let piece_bytes = self.pieces.piece_bytes;
        for (&at, feeder) in ready.iter().zip(choose_feeders(&members, piece_bytes)) {
            let relay = feeder.map(|feeder| ready[feeder]);
            let feeder = relay.and_then(|relay| parts[relay].member.relay.clone());
            parts[at].relay = relay;
            let start = Message::Start { version: self.hold.version(), piece_bytes, feeder };
            parts[at].enter(Stage::Reading, start);
        }
    }
}

fn choose_feeders(members: &[&Member], piece_bytes: u64) -> Vec<Option<usize>> {
    let bytes: Vec<_> = members.iter().map(|member| member.bytes).collect();
    let mut covers = HashMap::new();
    feeders(&bytes, piece_bytes, |feeder, receiver| {
        let (feeder, receiver) = (members[feeder], members[receiver]);
        let (Some(held), Some(needed)) = (&feeder.share, &receiver.share) else { return false };
        let pair = (Arc::as_ptr(held), Arc::as_ptr(needed));
        *covers.entry(pair).or_insert_with(|| held.covers(needed)) && feeder.is_reached_by(receiver)
    })
}

/// A relay is kept a little for those that still read from it.
fn commit_the_landed(parts: &mut [Part<'_>]) {
    let mut is_needed = vec![false; parts.len()];
    for part in parts.iter().filter(|part| matches!(part.stage, Stage::Reading)) {
        part.relay.inspect(|&relay| is_needed[relay] = true);
    }
    for (part, is_needed) in parts.iter_mut().zip(is_needed) {
        if matches!(part.stage, Stage::Landed(at) if !is_needed || at.elapsed() > PATIENCE) {
            part.enter(Stage::Committed, Message::Commit);
        }
    }
}

fn progress(parts: &[Part<'_>]) -> Progress {
    let sum = |of: fn(&Part<'_>) -> u64| parts.iter().map(of).fold(0, u64::saturating_add);
    Progress { bytes: sum(|part| part.bytes), total: sum(|part| part.member.bytes) }
}

impl<'a> Part<'a> {
    fn offer(member: &'a mut Member, round: u64, awaits_all: bool) -> Self {
        let mut part = Self {
            is_awaited: awaits_all || !member.is_absent,
            member,
            round,
            stage: Stage::Offered,
            is_known: false,
            heard: Instant::now(),
            bytes: 0,
            relay: None,
            feed: None,
        };
        part.enter(Stage::Offered, Message::Offer);
        part
    }

    fn has_ended(&self) -> bool {
        matches!(self.stage, Stage::Ended(_))
    }

    fn ready_since(&self) -> Option<Instant> {
        if let (Stage::Ready(since), true) = (&self.stage, self.is_known) {
            Some(*since)
        } else {
            None
        }
    }

    fn enter(&mut self, stage: Stage, message: Message) {
        self.stage = stage;
        if let Err(error) = self.member.channel.send(self.round, message) {
            self.fail(error);
        }
    }

    fn read_messages(&mut self) -> Result<()> {
        while !self.has_ended()
            && let Some((round, message)) = self.member.channel.next()?
        {
            (self.member.is_absent, self.is_awaited) = (false, true);
            self.heard = Instant::now();
            match (message, &self.stage) {
                (Message::Bye, _) => {
                    self.member.is_gone = true;
                    let peer = self.member.address();
                    return Err(
                        Error::closed(format!("peer {peer} left the broadcast")).about(peer)
                    );
                }
                _ if round != self.round => {}
                (Message::Ready, Stage::Offered) => self.stage = Stage::Ready(self.heard),
                (Message::Alive { bytes }, _) => self.bytes = bytes.min(self.member.bytes),
                (Message::Want { from }, Stage::Reading) => {
                    self.relay = None;
                    Feed::want(&mut self.feed, from);
                }
                (Message::Landed, Stage::Reading) => {
                    (self.feed, self.bytes) = (None, self.member.bytes);
                    self.stage = Stage::Landed(self.heard);
                }
                (Message::Done, Stage::Committed) => self.stage = Stage::Ended(Ok(())),
                (Message::Fail { reason }, _) => return Err(self.member.channel.failure(&reason)),
                _ => return Err(self.member.channel.violation()),
            }
        }
        Ok(())
    }

    fn stall(&self, fault: &str) -> Error {
        let peer = self.member.address();
        Error::new(ErrorKind::Timeout, format!("peer {peer} {fault}")).about(peer)
    }

    fn fail(&mut self, error: Error) {
        if self.has_ended() {
            return;
        }
        // Before the leases close, so that the receiver has the reason when its reads fail.
        let _ = self.member.channel.send(self.round, Message::fail(&error));
        self.member.is_gone |= self.member.channel.peer.is_closed();
        (self.feed, self.bytes) = (None, self.member.bytes);
        self.stage = Stage::Ended(Err(error));
    }
}

impl Drop for Part<'_> {
    fn drop(&mut self) {
        // Only a panic in the program's `watch` leaves a part running.
        self.fail(Error::new(ErrorKind::Cancelled, "the source's program has panicked"));
        self.member.channel.rest();
    }
}
