//! The input of the frame and control targets: a byte of [`setup`], and then steps.
//!
//! A step is its kind, an argument, a length of 16 bits and that many bytes. The argument of a step
//! that sends something picks the cable.

use std::collections::VecDeque;

use ferrywire_test_support::Random;

use crate::memory::SECRET;
use crate::network::{Cable, Network, OURS, THEIRS};
use crate::scene::Scene;
pub use crate::scene::setup;
use crate::watch::watched;

/// The kinds of frame.
pub mod kind {
    pub const ACK: u8 = 1;
    pub const REFUSE: u8 = 2;
    pub const VALUE: u8 = 3;
    pub const DATA: u8 = 4;
    pub const GOODBYE: u8 = 5;
    pub const PING: u8 = 6;
    pub const WRITE: u8 = 7;
    pub const READ: u8 = 8;
    pub const NOTIFY: u8 = 9;
    pub const ATOMIC: u8 = 10;
    pub const MESSAGE: u8 = 11;
    pub const CONTROL: u8 = 12;
}

#[derive(Clone, Copy)]
pub enum Step {
    /// Sends a control message.
    Control,
    /// Sends a control message that names what the engine has named: its variant, which of the
    /// engine's ids to put next, and the rest.
    Reply,
    /// Claims one of the engine's leases: its first alias, which lease, and the rest.
    Claim,
    /// Answers so many requests, or all if there are no bytes. A second byte refuses them.
    Answer,
    Start,
    Cancel,
    CloseRegion,
    CloseLease,
    Collect,
    Tick,
    Stall,
    HangUp,
    ReadSize,
    /// Holds the copier's jobs back, or lets them run again.
    HoldCopies,
    /// Sends a frame with the right lengths and number: its kind, code, acks and inline bytes.
    Frame,
    /// Sends the bytes as they are.
    Bytes,
}

use Step::*;

pub const ALL_STEPS: &[Step] = &[
    Control,
    Reply,
    Claim,
    Answer,
    Start,
    Cancel,
    CloseRegion,
    CloseLease,
    Collect,
    Tick,
    Stall,
    HangUp,
    ReadSize,
    HoldCopies,
    Frame,
    Bytes,
];
/// Those that keep the framing whole.
pub const CONTROL_STEPS: &[Step] = ALL_STEPS.split_at(Frame as usize).0;

const HEADER: usize = 16;
/// Bounds the work and the memory that the script itself asks for.
const MOST_STEPS: usize = 200;

pub fn header(kind: u8, code: u8, acks: u8, inline: usize, bulk: usize, sequence: u32) -> Vec<u8> {
    let words = [inline as u32, bulk as u32, sequence].map(u32::to_le_bytes);
    [&[kind, code, acks, 0], words.as_flattened()].concat()
}

fn word(bytes: &[u8], at: usize) -> usize {
    u32::from_le_bytes(bytes[at..at + 4].try_into().unwrap()) as usize
}

/// Splits off a whole frame, if there is one.
fn take_frame<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let header = bytes.get(..HEADER)?;
    bytes.split_off(..HEADER + word(header, 4) + word(header, 8))
}

/// What a peer must remember to get past the first checks.
#[derive(Default)]
struct Player {
    /// Of the next ordered frame.
    sequence: u32,
    /// For each cable, the kind of each unanswered request and the bytes that it reads.
    requests: Vec<VecDeque<(u8, usize)>>,
    /// The encoded ids in the engine's control messages, each with its message's variant.
    ids: Vec<(u8, Vec<u8>)>,
    /// The names of the engine's leases.
    leases: Vec<[u8; 16]>,
    /// Otherwise the secret can only have come from the engine's memory.
    knows_secret: bool,
}

impl Player {
    /// Follows the numbers of the engine that sets the connection up.
    fn overhear(&mut self, network: &Network) {
        for cable in network.cables().iter_mut() {
            let mut bytes = &*cable.unread[OURS].make_contiguous();
            while let Some(frame) = take_frame(&mut bytes) {
                if frame[0] >= kind::NOTIFY {
                    self.sequence = self.sequence.max(word(frame, 12) as u32 + 1);
                }
            }
        }
    }

    fn listen(&mut self, network: &Network) {
        let mut cables = network.cables();
        self.requests.resize_with(cables.len(), VecDeque::new);
        for (cable, requests) in cables.iter_mut().zip(&mut self.requests) {
            let mut bytes = &*cable.unread[THEIRS].make_contiguous();
            while let Some(frame) = take_frame(&mut bytes) {
                let body = &frame[HEADER..];
                let is_secret = |run: &[u8]| run == [SECRET; 8];
                assert!(self.knows_secret || !body.chunks(8).any(is_secret), "a secret was sent");
                match frame[0] {
                    kind::READ => {
                        let total = body[12..].chunks(12).map(|entry| word(entry, 8)).sum();
                        requests.push_back((kind::READ, total));
                    }
                    kind @ kind::PING.. => requests.push_back((kind, 0)),
                    _ => {}
                }
                if frame[0] == kind::CONTROL {
                    self.ids.extend(crate::control::id_in(body).map(|id| (body[0], id.to_vec())));
                }
            }
            let left = bytes.len();
            let queue = &mut cable.unread[THEIRS];
            queue.drain(..queue.len() - left);
        }
    }

    fn send(&mut self, cable: &mut Cable, [kind, code, acks]: [u8; 3], inline: &[u8]) {
        cable.unread[OURS].extend(header(kind, code, acks, inline.len(), 0, self.sequence));
        cable.unread[OURS].extend(inline);
        self.sequence += u32::from(kind >= kind::NOTIFY);
    }

    fn answer(&mut self, cable: &mut Cable, index: usize, how: &[u8]) {
        for _ in 0..how.first().copied().unwrap_or(u8::MAX) {
            let Some(request) = self.requests[index].pop_front() else { return };
            match (request, how.get(1)) {
                (_, Some(&code)) => self.send(cable, [kind::REFUSE, code, 0], &[]),
                ((kind::READ, len @ ..64), _) => {
                    self.send(cable, [kind::DATA, 0, 0], &vec![7; len])
                }
                ((kind::READ, len), _) => {
                    cable.unread[OURS].extend(header(kind::DATA, 0, 0, 0, len, 0));
                    cable.unread[OURS].extend(&vec![7; len]);
                }
                ((kind::ATOMIC, _), _) => self.send(cable, [kind::VALUE, 0, 0], &[7; 8]),
                _ => self.send(cable, [kind::ACK, 0, 1], &[]),
            }
        }
    }

    fn use_cable(&mut self, cables: &mut [Cable], step: Step, argument: u8, bytes: &[u8]) {
        let index = usize::from(argument) % cables.len();
        let cable = &mut cables[index];
        match (step, bytes) {
            (Control, _) => self.send(cable, [kind::CONTROL, 0, 0], bytes),
            (Reply, [variant, which, rest @ ..]) => {
                let fits = |(asked, _): &&(u8, _)| crate::control::answers(*variant, *asked);
                if let Some((_, id)) = self.ids.iter().rev().filter(fits).nth((*which).into()) {
                    let message = [&[*variant], &id[..], rest].concat();
                    self.send(cable, [kind::CONTROL, 0, 0], &message);
                }
            }
            (Claim, [alias, which, rest @ ..]) => {
                let lease = self.leases.get(usize::from(*which)).unwrap_or(&[0; 16]);
                let message = crate::control::claim(*alias, lease, rest);
                self.send(cable, [kind::CONTROL, 0, 0], &message);
            }
            (Answer, _) => self.answer(cable, index, bytes),
            (Stall, _) => cable.is_stalled ^= true,
            (HangUp, _) => cable.has_hung_up = true,
            (ReadSize, [size, ..]) => cable.read_size = (*size).into(),
            (Frame, [kind, code, acks, inline @ ..]) => {
                self.send(cable, [*kind, *code, *acks], inline)
            }
            (Bytes, _) => cable.unread[OURS].extend(bytes),
            _ => {}
        }
    }
}

/// True if the connection is still open at the end.
pub fn play(input: &[u8], steps: &[Step]) -> bool {
    let Some((&setup, mut script)) = input.split_first() else { return false };
    watched(input, || {
        let mut player = Player { knows_secret: input.contains(&SECRET), ..Player::default() };
        let mut scene = Scene::new(setup, |network| player.overhear(network));
        player.leases = scene.leases.iter().map(|lease| *lease.id().as_bytes()).collect();
        (0..Scene::OPERATIONS).for_each(|operation| scene.start(operation));
        let mut runs_copies = true;
        for _ in 0..MOST_STEPS {
            scene.host.settle(&scene.peer, runs_copies);
            scene.host.answer_dials(&scene.peer, None);
            player.listen(&scene.host.network);
            let Some(&[step, argument, low, high]) = script.split_off(..4) else { break };
            let len = usize::from(u16::from_le_bytes([low, high])).min(script.len());
            let bytes = script.split_off(..len).unwrap();
            match steps[usize::from(step) % steps.len()] {
                Start => scene.start(argument),
                Cancel => scene.cancel(argument),
                CloseRegion => scene.close_region(argument),
                CloseLease => scene.close_lease(argument),
                Collect => scene.collect(),
                Tick => (0..=argument % 16).for_each(|_| scene.host.tick(&scene.peer)),
                HoldCopies => runs_copies ^= true,
                step => player.use_cable(&mut scene.host.network.cables(), step, argument, bytes),
            }
        }
        let is_open = !scene.peer.is_closed();
        scene.finish();
        is_open
    })
}

pub struct Script(pub Vec<u8>);

impl Script {
    /// Mixes what `send` adds with honest answers and with events at the engine's own end.
    pub fn generate(random: &mut Random, send: fn(&mut Self, &mut Random, u8)) -> Vec<u8> {
        let early = if random.percent(10) { setup::EARLY } else { 0 };
        let mut script = Self(vec![random.below(8) as u8 | early]);
        if random.percent(50) {
            script.claim_the_writable_region(random.percent(30));
        }
        for _ in 0..random.within(1..30) {
            let cable = random.below(4) as u8;
            let small = random.below(16) as u8;
            match random.below(100) {
                0..55 => send(&mut script, random, cable),
                55..70 => script.push(Answer, cable, &[]),
                70..74 => script.push(Answer, cable, &[small]),
                74..76 => script.push(Answer, cable, &[1, 1 + small % 4]),
                76..84 => script.push(Start, small, &[]),
                84..86 => script.push(ReadSize, cable, &[small]),
                _ => {
                    let events =
                        [Cancel, CloseRegion, CloseLease, Collect, Tick, Stall, HangUp, HoldCopies];
                    script.push(random.pick(&events), small, &[]);
                }
            }
        }
        script.0
    }

    /// Under the first lease, and as the first alias.
    pub fn claim_the_writable_region(&mut self, by_nic: bool) {
        self.push(Claim, 0, &crate::encode((0u8, 0u8, vec![1u64], by_nic, false)));
    }

    pub fn push(&mut self, step: Step, argument: u8, bytes: &[u8]) {
        self.0.extend([step as u8, argument]);
        self.0.extend((bytes.len() as u16).to_le_bytes());
        self.0.extend(bytes);
    }
}
