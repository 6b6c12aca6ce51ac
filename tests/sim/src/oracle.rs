//! Starts operations in a world, and checks the guarantees as each one ends.
//!
//! Every operation has memory of its own. When it ends, that memory is refilled, as a caller who
//! reuses it would; a byte that lands late shows at the end.

use std::collections::BTreeSet;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use ferrywire::{
    Access, Atomic, AtomicOp, Block, ErrorKind, Lease, Notification, Region, RemoteRegion, Result,
    Then, Transfer,
};

use super::memory::Backing;
use super::schedule::Tally;
use super::world::World;
use ferrywire_test_support::Random;
use ferrywire_verify::{FILL, Pattern};

pub const OPERATIONS: usize = 24;
const SLOT: u64 = 24 << 10;
const REGION: u64 = OPERATIONS as u64 * SLOT;
/// With each of its blocks this many times, a transfer of a slot is a mapped copy of three steps.
const REPEATS: usize = 24;
const REUSED: u8 = 0x5a;
/// The counter's offset in `words`. Each operation's signal word is at 8 times its number.
const COUNTER: u64 = OPERATIONS as u64 * 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Write,
    Read,
    Put,
    Send,
    Receive,
    Notify,
    Add,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum After {
    Nothing,
    Notify,
    Signal,
}

struct Operation {
    number: usize,
    host: usize,
    kind: Kind,
    after: After,
    blocks: Vec<Block>,
    transfer: Transfer,
    /// At the other host, and whether that has closed it.
    lease: Option<(Lease, bool)>,
    was_cancelled: bool,
    has_ended: bool,
    was_announced: bool,
}

struct Host {
    source: Region,
    target: Region,
    words: Region,
    /// The other host's, in that order.
    remote: [RemoteRegion; 3],
    /// What `target` held when this host closed it, or the peer.
    sealed: Option<Vec<u8>>,
    reused: Vec<usize>,
    last_notification: Option<usize>,
    counted: BTreeSet<u64>,
}

pub struct Oracle {
    hosts: [Host; 2],
    operations: Vec<Operation>,
    /// The numbers of those that started as mapped copies of several steps.
    long_copies: Vec<usize>,
    /// Whether anything has happened that may end the connection, or a region.
    pub may_lose_peer: bool,
    region_was_closed: bool,
    pub tally: Tally,
}

fn read(region: &Region, offset: u64, len: u64) -> Vec<u8> {
    let mut bytes = vec![0; len as usize];
    region.read_at(offset, &mut bytes).expect("in range");
    bytes
}

fn take_notification(world: &World, host: usize) -> Option<Notification> {
    let engine = &world.engines[host];
    if world.peers[host].transport() != "shm" {
        return engine.try_notification().ok()?;
    }
    // Unlike that call, this takes no step of a mapped copy behind the schedule's back.
    match Pin::new(&mut engine.next_notification()).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(notification) => notification.ok(),
        Poll::Pending => None,
    }
}

fn source_bytes() -> &'static [u8] {
    static BYTES: std::sync::LazyLock<Vec<u8>> =
        std::sync::LazyLock::new(|| Pattern::new(1).bytes(0, SLOT));
    &BYTES
}

impl Oracle {
    /// `backings` are those of each host's source, target and words.
    pub fn new(world: &mut World, backings: [[Backing; 3]; 2]) -> Result<Self> {
        let regions = |host: usize| {
            let engine = &world.engines[host];
            let [source, target, words] = backings[host];
            Ok([
                source.region(engine, "source", source_bytes().to_vec(), Access::ReadOnly)?,
                target.region(engine, "target", vec![FILL; REGION as usize], Access::ReadWrite)?,
                words.region(engine, "words", vec![0; COUNTER as usize + 8], Access::ReadWrite)?,
            ])
        };
        let (first, second) = (regions(0)?, regions(1)?);
        let mut host = |host: usize, [source, target, words]: [Region; 3]| {
            let remote = [
                world.region(host, "source")?,
                world.region(host, "target")?,
                world.region(host, "words")?,
            ];
            let (sealed, reused, last_notification, counted) = Default::default();
            Ok(Host { source, target, words, remote, sealed, reused, last_notification, counted })
        };
        Ok(Self {
            hosts: [host(0, first)?, host(1, second)?],
            operations: Vec::new(),
            long_copies: Vec::new(),
            may_lose_peer: false,
            region_was_closed: false,
            tally: Tally::default(),
        })
    }

    /// Starts operation `number` on a host that is awake.
    pub fn start(&mut self, world: &World, random: &mut Random, number: usize, host: usize) {
        let kind = random.pick(&[
            Kind::Write,
            Kind::Write,
            Kind::Write,
            Kind::Read,
            Kind::Read,
            Kind::Put,
            Kind::Send,
            Kind::Notify,
            Kind::Add,
        ]);
        let after = random.pick(&[After::Nothing, After::Notify, After::Signal]);
        let (size, slot) = (random.pick(&[0, 8, 700, 9000, SLOT, SLOT]), number as u64 * SLOT);
        let count =
            if matches!(kind, Kind::Write | Kind::Read) { random.pick(&[1, 1, 3, 20]) } else { 1 };
        // From the source's offset (`local`) to the target's (`remote`), whichever end each is at.
        let block = |index| {
            Block::new(
                (count - 1 - index) * (SLOT / count),
                slot + index * (SLOT / count),
                size / count,
            )
        };
        let blocks: Vec<_> = (0..count).map(block).collect();

        let (peer, Host { source, target, remote: [far_source, far_target, far_words], .. }) =
            (&world.peers[host], &self.hosts[host]);
        let is_mapped = match kind {
            Kind::Write => far_target.is_mapped(),
            Kind::Read => far_source.is_mapped(),
            _ => false,
        };
        let is_long = is_mapped && size == SLOT && random.percent(70);
        let repeats = if is_long { REPEATS } else { 1 };
        let listed: Vec<_> =
            blocks.iter().flat_map(|&block| std::iter::repeat_n(block, repeats)).collect();
        let reversed: Vec<_> =
            listed.iter().map(|block| Block::new(block.remote, block.local, block.len)).collect();
        let (note, add) = ([number as u8], Atomic::u64(AtomicOp::Add(1)));
        let then = match after {
            After::Nothing => Then::nothing(),
            After::Notify => Then::notify(&note),
            After::Signal => Then::signal(far_words, number as u64 * 8, add),
        };
        let takes_lease =
            matches!(kind, Kind::Write | Kind::Read | Kind::Put) && random.percent(30);
        let lease = takes_lease.then(|| world.engines[1 - host].lease().expect("it is open"));
        let then = lease.as_ref().map_or(then, |lease| then.lease(lease.id()));
        let (transfer, after) = match kind {
            Kind::Write => (peer.write_then(source, far_target, &listed, then), after),
            Kind::Read => (peer.read_then(target, far_source, &reversed, then), after),
            Kind::Put => {
                (peer.put_then(&source_bytes()[..size as usize], far_target, slot, then), after)
            }
            Kind::Send | Kind::Receive => {
                (peer.send(number as u64, source, 0, size), After::Nothing)
            }
            Kind::Notify => (peer.notify(&note), After::Notify),
            Kind::Add => (peer.atomic(far_words, COUNTER, add), After::Nothing),
        };
        let is_done = transfer.as_ref().is_ok_and(|it| matches!(it.outcome(), Some(Ok(1..))));
        self.tally.direct_copies += u64::from(is_mapped && is_done);
        self.long_copies.extend(is_long.then_some(number));
        let blocks = if matches!(kind, Kind::Notify | Kind::Add) { Vec::new() } else { blocks };
        if kind == Kind::Send {
            let receive = world.peers[1 - host].receive(
                number as u64,
                &self.hosts[1 - host].target,
                slot,
                SLOT,
            );
            if receive.is_err() {
                transfer.iter().for_each(Transfer::cancel);
            }
            self.track(number, 1 - host, Kind::Receive, After::Nothing, blocks, receive);
            return self.track(number, host, kind, after, Vec::new(), transfer);
        }
        self.track(number, host, kind, after, blocks, transfer);
        if let Some(operation) = self.operations.last_mut().filter(|it| it.number == number) {
            operation.lease = lease.map(|lease| (lease, false));
        }
    }

    /// Closes the newest lease that is open, and reuses the memory that its write was for.
    pub fn close_lease(&mut self, world: &World) {
        let is_open =
            |it: &Operation| matches!(it.lease, Some((_, false))) && !world.frozen[1 - it.host];
        let Some(index) = self.operations.iter().rposition(is_open) else { return };
        let operation = &mut self.operations[index];
        if let Some((lease, is_closed)) = &mut operation.lease {
            self.tally.recalled_leases += u64::from(lease.outcome().is_none());
            lease.close().expect("close needs no answer");
            *is_closed = true;
        }
        if operation.kind != Kind::Read {
            self.reuse(index);
        }
    }

    fn track(
        &mut self,
        number: usize,
        host: usize,
        kind: Kind,
        after: After,
        blocks: Vec<Block>,
        transfer: Result<Transfer>,
    ) {
        match transfer {
            Ok(transfer) => {
                let (was_cancelled, has_ended, was_announced) = Default::default();
                self.operations.push(Operation {
                    number,
                    host,
                    kind,
                    after,
                    blocks,
                    transfer,
                    lease: None,
                    was_cancelled,
                    has_ended,
                    was_announced,
                });
            }
            Err(error) => assert!(
                self.may_lose_peer || self.region_was_closed,
                "{kind:?} {number} was refused: {error}"
            ),
        }
    }

    pub fn cancel(&mut self, random: &mut Random) {
        if self.operations.is_empty() {
            return;
        }
        let newest = self.operations.len() as u64;
        let number =
            self.operations[random.within(newest.saturating_sub(3)..newest) as usize].number;
        for operation in self.operations.iter_mut().filter(|operation| operation.number == number) {
            operation.was_cancelled = true;
            operation.transfer.cancel();
        }
    }

    /// Closes a host's peer, or else its target region.
    pub fn close(&mut self, world: &World, host: usize, peer: bool) {
        let own = &mut self.hosts[host];
        if peer { world.peers[host].close() } else { own.target.close() }
            .expect("close needs no answer");
        own.sealed.get_or_insert_with(|| read(&own.target, 0, REGION));
        (self.may_lose_peer, self.region_was_closed) =
            (self.may_lose_peer || peer, self.region_was_closed || !peer);
        // A send whose receive has gone waits for another.
        let is_stranded =
            |operation: &&Operation| operation.kind == Kind::Send && operation.host != host;
        self.operations
            .iter()
            .filter(is_stranded)
            .for_each(|operation| operation.transfer.cancel());
    }

    /// Runs the world for a time, checking as it goes.
    pub fn watch(&mut self, world: &mut World, time: std::time::Duration) {
        world.run_until(time, |world| {
            self.observe(world);
            false
        });
    }

    /// Checks what has happened since the last look. True once every operation has ended.
    pub fn observe(&mut self, world: &World) -> bool {
        for host in (0..2).filter(|&host| !world.frozen[host]) {
            while let Some(note) = take_notification(world, host) {
                self.notified(host, note.data()[0].into());
            }
        }
        for index in 0..self.operations.len() {
            let operation = &self.operations[index];
            if operation.after == After::Signal
                && !operation.was_announced
                && self.signal(operation) > 0
            {
                self.announced(index);
            }
            let operation = &self.operations[index];
            let is_leased_done = operation
                .lease
                .as_ref()
                .is_some_and(|(lease, _)| matches!(lease.outcome(), Some(Ok(_))));
            if is_leased_done
                && !operation.has_ended
                && !self.hosts[destination(operation)].reused.contains(&operation.number)
            {
                self.check_bytes(operation, "ended its lease");
            }
            // An outcome is judged only after its notification could have been seen.
            let operation = &self.operations[index];
            let is_awake = operation.after != After::Notify || !world.frozen[1 - operation.host];
            if let Some(outcome) =
                operation.transfer.outcome().filter(|_| !operation.has_ended && is_awake)
            {
                self.ended(world, index, outcome);
            }
        }
        self.operations.iter().all(|operation| operation.has_ended)
    }

    fn signal(&self, operation: &Operation) -> u64 {
        self.hosts[1 - operation.host].words.load(operation.number as u64 * 8).expect("aligned")
    }

    fn notified(&mut self, host: usize, number: usize) {
        let index = self
            .operations
            .iter()
            .position(|operation| operation.number == number)
            .expect("a known notification");
        if self.operations[index].kind == Kind::Notify {
            let earlier = self.hosts[host].last_notification.replace(number);
            assert!(earlier < Some(number), "notification {number} came after {earlier:?}");
        }
        self.announced(index);
    }

    fn announced(&mut self, index: usize) {
        let operation = &mut self.operations[index];
        assert!(
            !std::mem::replace(&mut operation.was_announced, true),
            "notification {} came twice",
            operation.number
        );
        if !self.hosts[destination(operation)].reused.contains(&operation.number) {
            self.check_bytes(&self.operations[index], "was announced");
            // Whoever is told of a write may use its memory at once, so it is never replayed.
            if matches!(self.operations[index].kind, Kind::Write | Kind::Put) {
                self.reuse(index);
            }
        }
    }

    fn check_bytes(&self, operation: &Operation, when: &str) {
        for block in &operation.blocks {
            let found = read(&self.hosts[destination(operation)].target, block.remote, block.len);
            let expected = &source_bytes()[block.local as usize..][..block.len as usize];
            assert!(
                found == expected,
                "{:?} {} {when} before its bytes had landed",
                operation.kind,
                operation.number
            );
        }
    }

    fn ended(&mut self, world: &World, index: usize, outcome: Result<u64>) {
        if self.operations[index].after == After::Notify {
            let host = 1 - self.operations[index].host;
            while let Some(note) = take_notification(world, host) {
                self.notified(host, note.data()[0].into());
            }
        }
        self.operations[index].has_ended = true;
        let operation @ &Operation { number, host, kind, after, .. } = &self.operations[index];
        let is_remote_quiet = match &outcome {
            Ok(value) => {
                if !self.hosts[destination(operation)].reused.contains(&number) {
                    self.check_bytes(operation, "succeeded");
                }
                assert!(
                    after == After::Nothing || operation.was_announced,
                    "{kind:?} {number} succeeded unannounced"
                );
                assert!(
                    kind != Kind::Add || self.hosts[1 - host].counted.insert(*value),
                    "two atomics saw {value}"
                );
                true
            }
            Err(error) => {
                let is_explained = match error.kind() {
                    ErrorKind::Cancelled => {
                        operation.was_cancelled
                            || (kind == Kind::Send
                                && (self.region_was_closed || self.may_lose_peer))
                    }
                    ErrorKind::Closed => {
                        self.region_was_closed
                            || self.may_lose_peer
                            || matches!(operation.lease, Some((_, true)))
                    }
                    _ => error.kind() == ErrorKind::PeerLost && self.may_lose_peer,
                };
                assert!(
                    is_explained,
                    "{kind:?} {number} failed for no reason: {error}\n{:?}",
                    world.peers[host].stats().rails
                );
                self.tally.interrupted_copies += u64::from(self.long_copies.contains(&number));
                let is_cancelled = error.kind() == ErrorKind::Cancelled;
                assert!(
                    !(is_cancelled && operation.was_announced),
                    "{kind:?} {number} was cancelled yet announced"
                );
                is_cancelled
            }
        };
        if destination(&self.operations[index]) == host || is_remote_quiet {
            self.reuse(index);
        }
    }

    fn reuse(&mut self, index: usize) {
        let operation @ &Operation { number, .. } = &self.operations[index];
        let owner = &mut self.hosts[destination(operation)];
        if !operation.blocks.is_empty() && owner.sealed.is_none() && !owner.reused.contains(&number)
        {
            owner
                .target
                .write_at(number as u64 * SLOT, &[REUSED; SLOT as usize])
                .expect("in range");
            owner.reused.push(number);
        }
    }

    /// Call once the network has delivered all that it held.
    pub fn finish(&self) {
        for (index, host) in self.hosts.iter().enumerate() {
            for &number in &host.reused {
                let slot = read(&host.target, number as u64 * SLOT, SLOT);
                assert!(
                    slot == [REUSED; SLOT as usize],
                    "bytes of operation {number} landed after it had ended"
                );
            }
            let is_intact =
                host.sealed.as_ref().is_none_or(|sealed| *sealed == read(&host.target, 0, REGION));
            assert!(is_intact, "bytes landed on host {index} after its close");
            let adds = || {
                self.operations
                    .iter()
                    .filter(|operation| operation.kind == Kind::Add && operation.host != index)
            };
            let is_unknown = |outcome: Result<u64>| {
                outcome.is_err_and(|error| error.kind() != ErrorKind::Cancelled)
            };
            let unknown =
                adds().filter(|add| add.transfer.outcome().is_some_and(is_unknown)).count() as u64;
            let (counter, certain) =
                (host.words.load(COUNTER).expect("aligned"), host.counted.len() as u64);
            assert!(
                (certain..=certain + unknown).contains(&counter),
                "{certain} atomics succeeded, and {counter} were applied"
            );
        }
        for operation in
            self.operations.iter().filter(|_| !self.may_lose_peer && !self.region_was_closed)
        {
            let Some((lease, false)) = &operation.lease else { continue };
            let has_succeeded = matches!(operation.transfer.outcome(), Some(Ok(_)));
            let outcome = lease.outcome().expect("a lease outlived its transfer");
            assert!(
                outcome.is_ok() || !has_succeeded,
                "lease {} failed: {outcome:?}",
                operation.number
            );
        }
        for operation in self.operations.iter().filter(|operation| operation.after == After::Signal)
        {
            assert!(self.signal(operation) <= 1, "signal {} was applied twice", operation.number);
        }
    }
}

/// The host whose target an operation lands in.
fn destination(operation: &Operation) -> usize {
    if matches!(operation.kind, Kind::Read | Kind::Receive) {
        operation.host
    } else {
        1 - operation.host
    }
}
