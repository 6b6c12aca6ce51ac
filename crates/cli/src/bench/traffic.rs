//! The requests of one round, for each operation.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use ferrywire::{Atomic, AtomicOp, Block, ErrorKind, RemoteRegion, Then, Transfer};
use ferrywire_verify::FILL;

use super::case::Op;
use super::control::LOOK_EVERY;
use super::end::{End, SOURCE, TARGET};
use super::timing::Stopwatch;
use crate::Failure;

const TAG: u64 = 1;

/// What a wiped word holds.
const WIPED: u64 = u64::from_ne_bytes([FILL; 8]);

/// The value of the ping-pong word that ends a round.
const STOP: u64 = 0;

/// About a microsecond's worth.
const MAPPED_LOOKS: u32 = 256;

/// How long a live peer may take over its turn before its word counts as lost.
const TURN_LIMIT: Duration = Duration::from_secs(120);

#[derive(Default)]
pub struct Round {
    /// Warm-up included.
    pub requests: u64,
    /// A wrong value that the driver saw as it ran.
    pub mismatch: Option<String>,
}

pub fn drive(end: &End<'_>, watch: &mut Stopwatch) -> Result<Round, Failure> {
    let requests = match (end.case.op, end.case.ping_pong) {
        (Op::Write, false) => write(end, watch),
        (Op::Read, _) => read(end, watch),
        (Op::Send, false) => send(end, watch),
        (Op::FetchAdd, false) => return fetch_add(end, watch),
        (Op::Send, true) => ping_messages(end, watch),
        (Op::Write | Op::FetchAdd, true) => ping_words(end, watch),
    }?;
    Ok(Round { requests, mismatch: None })
}

/// The responder's part in a round of messages or of ping-pong.
pub fn respond(end: &End<'_>) -> Result<(), Failure> {
    if end.case.op == Op::Send {
        let mut receives = Vec::new();
        let mut requests = end.layout.requests().peekable();
        post_receives(end, requests.peek().copied().unwrap_or_default(), &mut receives)?;
        while wait_all(&mut receives)? > 0
            && let Some(request) = requests.next()
        {
            if end.case.ping_pong {
                post_sends(end, request, drop)?;
            }
            post_receives(end, requests.peek().copied().unwrap_or_default(), &mut receives)?;
        }
    } else {
        let remote = end.peer.region(TARGET)?;
        let mut turn = 0;
        while await_word(end, turn)? != STOP {
            pass_word(end, &remote, turn)?;
            turn += 1;
        }
    }
    end.peer.flush()?.wait()?;
    Ok(())
}

/// The writes or reads of a round.
#[derive(Default)]
struct Flight {
    running: VecDeque<Transfer>,
    count: u64,
}

impl Flight {
    /// Returns when there is room for another.
    #[inline]
    fn add(&mut self, transfer: Transfer, depth: u16) -> ferrywire::Result<u64> {
        self.count += 1;
        if depth == 1 {
            return transfer.wait();
        }
        self.running.push_back(transfer);
        let is_full = self.running.len() >= depth.into();
        self.running.pop_front_if(|_| is_full).map_or(Ok(0), |oldest| oldest.wait())
    }

    /// Waits for the rest, and returns the count.
    fn land(self) -> Result<u64, Failure> {
        wait_all(&mut self.running.into())?;
        Ok(self.count)
    }
}

fn write(end: &End<'_>, watch: &mut Stopwatch) -> Result<u64, Failure> {
    let local = end.source.region();
    let remote = end.peer.region(TARGET)?;
    let mut flight = Flight::default();
    let mut beside = None::<Transfer>;
    for request in end.layout.requests() {
        if !watch.lap() {
            break;
        }
        if let Some(block) = end.layout.beside
            && beside.as_ref().map_or(Some(Ok(0)), Transfer::outcome).transpose()?.is_some()
        {
            beside = Some(end.peer.write(local, &remote, &[block])?);
            watch.skip();
        }
        flight.add(end.peer.write(local, &remote, request)?, end.case.depth)?;
    }
    flight.running.extend(beside);
    flight.land()
}

fn read(end: &End<'_>, watch: &mut Stopwatch) -> Result<u64, Failure> {
    let local = end.target.region();
    let remote = end.peer.region(SOURCE)?;
    let turn_round = |block: &Block| Block::new(block.remote, block.local, block.len);
    let blocks: Vec<_> = end.layout.blocks().iter().map(turn_round).collect();
    let mut flight = Flight::default();
    for request in blocks.chunks(end.case.batch as usize).cycle().take_while(|_| watch.lap()) {
        flight.add(end.peer.read(local, &remote, request)?, end.case.depth)?;
    }
    flight.land()
}

fn send(end: &End<'_>, watch: &mut Stopwatch) -> Result<u64, Failure> {
    let mut count = 0;
    let mut sends = Vec::new();
    for request in end.layout.requests().take_while(|_| watch.lap()) {
        post_sends(end, request, |transfer| sends.push(transfer))?;
        wait_all(&mut sends)?;
        count += 1;
    }
    stop_messages(end)?;
    Ok(count)
}

fn ping_messages(end: &End<'_>, watch: &mut Stopwatch) -> Result<u64, Failure> {
    let mut count = 0;
    let mut receives = Vec::new();
    for request in end.layout.requests() {
        post_sends(end, request, drop)?;
        post_receives(end, request, &mut receives)?;
        // The clock is read while the message is on its way.
        let goes_on = watch.lap();
        wait_all(&mut receives)?;
        count += 1;
        if !goes_on {
            break;
        }
    }
    stop_messages(end)?;
    Ok(count)
}

#[inline]
fn post_sends(
    end: &End<'_>,
    request: &[Block],
    mut keep: impl FnMut(Transfer),
) -> Result<(), Failure> {
    for block in request {
        keep(end.peer.send(TAG, end.source.region(), block.local, block.len)?);
    }
    Ok(())
}

#[inline]
fn post_receives(
    end: &End<'_>,
    request: &[Block],
    list: &mut Vec<Transfer>,
) -> Result<(), Failure> {
    for block in request {
        list.push(end.peer.receive(TAG, end.target.region(), block.remote, block.len)?);
    }
    Ok(())
}

/// A request of empty messages ends a round.
fn stop_messages(end: &End<'_>) -> Result<(), Failure> {
    for _ in 0..end.case.batch {
        end.peer.send_bytes(TAG, &[])?;
    }
    end.peer.flush()?.wait()?;
    Ok(())
}

/// Returns the bytes moved.
#[inline]
fn wait_all(transfers: &mut Vec<Transfer>) -> ferrywire::Result<u64> {
    transfers.drain(..).map(|transfer| transfer.wait()).sum()
}

/// Every old value must be the wiped word plus the additions so far, and so must the last.
fn fetch_add(end: &End<'_>, watch: &mut Stopwatch) -> Result<Round, Failure> {
    let remote = end.peer.region(TARGET)?;
    let (mut round, mut atomics) = (Round::default(), Vec::new());
    let mut apply = |request: &[Block], op, additions: &mut u64| {
        for block in request {
            atomics.push(end.peer.atomic(&remote, block.remote, sized(end, op))?);
        }
        let expected = WIPED.wrapping_add(*additions) & (u64::MAX >> (64 - 8 * end.case.size));
        for transfer in atomics.drain(..) {
            let found = transfer.wait()?;
            if found != expected && round.mismatch.is_none() {
                round.mismatch = Some(format!("an atomic found {found:#x}, not {expected:#x}"));
            }
        }
        *additions += 1;
        ferrywire::Result::Ok(())
    };
    let requests = end.layout.blocks().chunks(end.case.batch as usize);
    let mut additions = vec![0; requests.len()];
    for (index, request) in requests.clone().enumerate().cycle().take_while(|_| watch.lap()) {
        apply(request, AtomicOp::Add(1), &mut additions[index])?;
    }
    let total = additions.iter().sum();
    for (request, additions) in requests.zip(&mut additions).filter(|(_, count)| **count > 0) {
        apply(request, AtomicOp::Load, additions)?;
    }
    Ok(Round { requests: total, ..round })
}

#[inline]
fn sized(end: &End<'_>, op: AtomicOp) -> Atomic {
    if end.case.size == 4 { Atomic::u32(op) } else { Atomic::u64(op) }
}

fn ping_words(end: &End<'_>, watch: &mut Stopwatch) -> Result<u64, Failure> {
    let remote = end.peer.region(TARGET)?;
    let (mut turn, mut goes_on) = (0, true);
    while goes_on {
        pass_word(end, &remote, turn)?;
        // The clock is read while the word is on its way.
        goes_on = watch.lap();
        await_word(end, turn)?;
        turn += 1;
    }
    end.peer.flush()?.wait()?;
    end.peer.atomic(&remote, 0, Atomic::u64(AtomicOp::Swap(STOP)))?.wait()?;
    Ok(turn)
}

/// What the other side's word holds once it has been passed `turn`.
#[inline]
fn word(end: &End<'_>, turn: u64) -> u64 {
    match (end.case.op, end.case.size) {
        (Op::FetchAdd, 4) => WIPED << 32 | u64::from((WIPED + turn + 1) as u32),
        (Op::FetchAdd, _) => WIPED + turn + 1,
        _ => end.pattern.word(turn),
    }
}

#[inline]
fn pass_word(end: &End<'_>, remote: &RemoteRegion, turn: u64) -> ferrywire::Result<()> {
    if end.is_bare_word() {
        end.peer.put(&word(end, turn).to_ne_bytes(), remote, 0)?;
    } else if end.case.op == Op::FetchAdd {
        end.peer.atomic(remote, 0, sized(end, AtomicOp::Add(1)))?;
    } else {
        let signal = Then::signal(remote, 0, Atomic::u64(AtomicOp::Swap(word(end, turn))));
        end.peer.write_then(end.source.region(), remote, end.layout.blocks(), signal)?;
    }
    Ok(())
}

/// Waits for the word of `turn` or for [`STOP`], and returns it.
#[inline]
fn await_word(end: &End<'_>, turn: u64) -> Result<u64, Failure> {
    let expected = word(end, turn);
    let region = end.target.region();
    // A peer that maps the word stores it itself, so the engine's turns would only delay the look.
    let looks = if end.is_mapped() { MAPPED_LOOKS } else { 0 };
    if (0..looks).any(|_| region.load(0).is_ok_and(|found| found == expected)) {
        return Ok(expected);
    }
    let (mut found, mut slow_since) = (WIPED, None);
    loop {
        let waited = end.engine.wait_until(Some(LOOK_EVERY), || {
            found = region.load(0).unwrap_or(found);
            found == expected || found == STOP
        });
        match waited {
            Ok(()) => return Ok(found),
            Err(error) if error.kind() != ErrorKind::Timeout => return Err(error.into()),
            Err(_) => end.peer.error().map_or(Ok(()), Err)?,
        }
        if slow_since.get_or_insert_with(Instant::now).elapsed() > TURN_LIMIT {
            return Err(Failure::failed(format!("turn {turn} left {found:#x}, not {expected:#x}")));
        }
    }
}
