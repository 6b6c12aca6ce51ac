//! Cases in which every rank moves a payload to or from the next, by one operation or a mix.

use ferrywire::{Atomic, AtomicOp, Block, Then, Transfer};

use super::Fault;
use super::fixture::{MARGIN, Ring, SIGNALS_LEN, SLOT_LEN};
use crate::runner::{Rank, Stop};
use crate::{FILL, GUARD, Landing};

/// The second round lands on the first, so that stale bytes show.
const ROUNDS: u64 = 2;
/// Transfers in flight together in the `many` operations.
const PIECES: u64 = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Operation {
    Put,
    PutUnregistered,
    Get,
    FlushPut,
    FlushGet,
    /// A put whose signal adds this much.
    Signal(u64),
    Notify,
    ManyPuts,
    ManyGets,
    Message,
    Mixed,
}

use Operation::*;

impl Operation {
    pub const ALL: [(&str, Self); 12] = [
        ("put", Put),
        ("put-unregistered", PutUnregistered),
        ("get", Get),
        ("flush-put", FlushPut),
        ("flush-get", FlushGet),
        ("signal-inc", Signal(1)),
        ("signal-add", Signal(42)),
        ("notify", Notify),
        ("many-puts", ManyPuts),
        ("many-gets", ManyGets),
        ("message", Message),
        ("mixed", Mixed),
    ];

    fn pulls(self) -> bool {
        matches!(self, Get | FlushGet | ManyGets)
    }

    /// Whether the target learns of the data only from the barrier.
    fn is_silent(self) -> bool {
        matches!(self, Put | PutUnregistered | FlushPut | ManyPuts)
    }
}

/// One operation, with its own slot in the regions and its own signal word.
#[derive(Clone, Copy)]
struct Lane {
    operation: Operation,
    slot: usize,
    /// Where the payload starts in the source, and in the destination.
    from: u64,
    to: u64,
}

impl Lane {
    fn signal(self) -> u64 {
        64 * (1 + self.slot as u64)
    }
}

pub(super) struct Exchange<'a> {
    pub rank: &'a Rank,
    pub ring: Ring<'a>,
    pub size: u64,
    pub fault: Option<Fault>,
}

impl Exchange<'_> {
    pub fn run(&self, operation: Operation) -> Result<(), Stop> {
        let operations = match operation {
            Mixed => vec![Put, Get, Signal(1), Message],
            ManyPuts | ManyGets => vec![operation],
            _ => vec![operation; self.ring.contexts.len()],
        };
        let odd = self.size % 2;
        let lane = |(slot, operation)| {
            let start = slot as u64 * SLOT_LEN + MARGIN;
            Lane { operation, slot, from: start + 3 * odd, to: start + 13 * odd }
        };
        let lanes: Vec<Lane> = operations.into_iter().enumerate().map(lane).collect();
        self.ring.signals.write_at(0, &[0; SIGNALS_LEN as usize])?;
        for lane in &lanes {
            let fill = vec![FILL; (self.size + 2 * GUARD) as usize];
            self.ring.destination.write_at(lane.to - GUARD, &fill)?;
        }
        (0..ROUNDS).try_for_each(|round| self.round(&lanes, round))
    }

    fn round(&self, lanes: &[Lane], round: u64) -> Result<(), Stop> {
        let Self { rank, ring, .. } = self;
        for lane in lanes {
            // Beyond the payload too, so that an overrun brings something other than the fill.
            let start = lane.from - GUARD;
            let len = self.size + 2 * GUARD;
            ring.source.write_at(start, &ring.pattern(rank.rank(), round).bytes(start, len))?;
        }
        rank.barrier()?;
        let started: Vec<_> =
            lanes.iter().map(|lane| self.start(*lane, round)).collect::<Result<_, _>>()?;
        // Each is checked as soon as this rank is told of it, with no barrier to hide lateness.
        for lane in lanes {
            if let Some(told) = self.await_arrival(*lane, lanes, round)? {
                self.check(told, round)?;
            }
        }
        for (lane, transfers) in lanes.iter().zip(&started) {
            for transfer in transfers {
                rank.finish(
                    format_args!("{} with rank {}", self.name(*lane), ring.next),
                    transfer,
                )?;
            }
            if lane.operation.pulls() {
                self.check(*lane, round)?;
            }
        }
        rank.barrier()?;
        for lane in lanes.iter().filter(|lane| lane.operation.is_silent()) {
            self.check(*lane, round)?;
        }
        self.check_nothing_came_twice(lanes, round)
    }

    /// Gives the transfers that must end before the lane's data may be relied on.
    fn start(&self, lane: Lane, round: u64) -> Result<Vec<Transfer>, Stop> {
        let Self { ring, size, .. } = self;
        let context = ring.context(lane.slot);
        let peer = &context.peer;
        let push = |then| {
            peer.write_then(
                ring.source,
                &context.destination,
                &[Block::new(lane.from, lane.to, *size)],
                then,
            )
        };
        let pull = || {
            peer.read(ring.destination, &context.source, &[Block::new(lane.to, lane.from, *size)])
        };
        let slot = [lane.slot as u8];
        let transfer = match lane.operation {
            Put => push(Then::nothing()),
            Get => pull(),
            FlushPut => push(Then::nothing()).and_then(|_| peer.flush()),
            FlushGet => pull().and_then(|_| peer.flush()),
            Notify => push(Then::notify(&slot)),
            Signal(step) => push(Then::signal(
                &context.signals,
                lane.signal(),
                Atomic::u64(AtomicOp::Add(step)),
            )),
            PutUnregistered => {
                let bytes = ring.pattern(self.rank.rank(), round).bytes(lane.from, *size);
                peer.put(&bytes, &context.destination, lane.to)
            }
            Message => peer.send(lane.slot as u64, ring.source, lane.from, *size),
            ManyPuts | ManyGets => return self.start_pieces(lane),
            Mixed => unreachable!("a mix is made of other lanes"),
        };
        Ok(vec![transfer?])
    }

    fn start_pieces(&self, lane: Lane) -> Result<Vec<Transfer>, Stop> {
        let pieces = (0..PIECES).map(|piece| {
            let start = self.size * piece / PIECES;
            let end = self.size * (piece + 1) / PIECES;
            let from = lane.from + start;
            let to = lane.to + start;
            let len = end - start;
            let ring = &self.ring;
            let context = self.ring.context(piece as usize);
            if lane.operation.pulls() {
                context.peer.read(ring.destination, &context.source, &[Block::new(to, from, len)])
            } else {
                context.peer.write(ring.source, &context.destination, &[Block::new(from, to, len)])
            }
        });
        Ok(pieces.collect::<ferrywire::Result<_>>()?)
    }

    /// Waits for what announces a lane of the previous rank, and gives the lane announced.
    fn await_arrival(&self, lane: Lane, lanes: &[Lane], round: u64) -> Result<Option<Lane>, Stop> {
        let Self { rank, ring, .. } = self;
        let what = format!("{} from rank {}", self.name(lane), ring.previous);
        match lane.operation {
            Signal(step) => {
                let raised =
                    || ring.signals.load(lane.signal()).is_ok_and(|word| word > step * round);
                rank.wait(what, |limit| ring.engine.wait_until(Some(limit), raised))?;
            }
            Notify => {
                let note = rank.wait(what, |limit| ring.engine.notification(Some(limit)))?;
                let named = lanes.iter().find(|lane| note.data() == [lane.slot as u8]);
                let unknown = || Stop::failed(format!("a notification holds {:?}", note.data()));
                return Ok(Some(*named.ok_or_else(unknown)?));
            }
            Message => {
                let peer = &ring.inbound[lane.slot % ring.inbound.len()];
                let receive =
                    peer.receive(lane.slot as u64, ring.destination, lane.to, self.size + 1)?;
                let len = rank.finish(&what, &receive)?;
                if len != self.size {
                    return Err(Stop::failed(format!("{what} has {len} bytes, not {}", self.size)));
                }
            }
            _ => return Ok(None),
        }
        Ok(Some(lane))
    }

    #[track_caller]
    fn check(&self, lane: Lane, round: u64) -> Result<(), Stop> {
        let ring = &self.ring;
        let origin = if lane.operation.pulls() { ring.next } else { ring.previous };
        let pattern = ring.pattern(origin, round);
        let landing = Landing::new(pattern, lane.from, lane.to, self.size).guarded(GUARD);
        let how = format!("{} from rank {origin}", self.name(lane));
        match self.fault.filter(|_| round == ROUNDS - 1) {
            Some(fault) => {
                let damaged =
                    fault.damage(ring.destination, pattern, lane.from, lane.to, self.size)?;
                ring.check(landing, &damaged, &how)
            }
            None => ring.check(landing, ring.destination, &how),
        }
    }

    fn check_nothing_came_twice(&self, lanes: &[Lane], round: u64) -> Result<(), Stop> {
        let mut words = [0; SIGNALS_LEN as usize];
        self.ring.signals.read_at(0, &mut words)?;
        for (word, offset) in words.as_chunks::<8>().0.iter().zip((0..).step_by(8)) {
            let expected = match lanes.iter().find(|lane| lane.signal() == offset) {
                Some(Lane { operation: Signal(step), .. }) => step * (round + 1),
                _ => 0,
            };
            let found = u64::from_ne_bytes(*word);
            if found != expected {
                return Err(Stop::failed(format!(
                    "the signal at {offset} is {found}, not {expected}"
                )));
            }
        }
        match self.ring.engine.try_notification()? {
            Some(note) => {
                Err(Stop::failed(format!("one notification too many: {:?}", note.data())))
            }
            None => Ok(()),
        }
    }

    fn name(&self, lane: Lane) -> String {
        let named = Operation::ALL.iter().find(|(_, operation)| *operation == lane.operation);
        let name = named.map_or("transfer", |(name, _)| name);
        match lane.operation {
            ManyPuts | ManyGets => format!("{name} (contexts in turn)"),
            _ => format!("{name} (context {})", lane.slot % self.ring.contexts.len()),
        }
    }
}
