//! A rank's engine, regions and connections, kept from case to case.

use std::collections::HashMap;

use ferrywire::{Access, ConnectOptions, Engine, Peer, Region, RemoteRegion, Settings};

use super::LARGEST;
use super::memory::{self, Kind, Memory};
use crate::report::{CaseResult, Status};
use crate::runner::{Rank, Stop};
use crate::{Damage, Landing, Pattern, Readable};

/// Transfers of one case that have a place of their own in the regions.
pub(super) const SLOTS: u64 = 4;
/// A slot's payload starts this far in, and as much follows the largest.
pub(super) const MARGIN: u64 = 4096;
pub(super) const SLOT_LEN: u64 = LARGEST + 2 * MARGIN;
pub(super) const SIGNALS_LEN: u64 = 4096;

/// A kind of memory that fails this often is left, since each failure may take a whole timeout.
const MOST_FAILURES: usize = 8;

/// One run through the cases.
pub(super) struct Pass {
    pub transport: String,
    pub settings: Settings,
}

#[derive(Default)]
pub struct State {
    /// What it was made for: a transport and a kind of memory, after so many failed cases.
    made_for: Option<(String, Kind, usize)>,
    /// The error is the reason to skip.
    fixture: Option<Result<Fixture, String>>,
}

struct Fixture {
    engine: Engine,
    memory: Memory,
    signals: Region,
    addresses: Vec<String>,
    /// By rank.
    dialled: HashMap<usize, Vec<Context>>,
}

/// One connection to the next rank, and that rank's regions through it.
pub(super) struct Context {
    pub peer: Peer,
    pub source: RemoteRegion,
    pub destination: RemoteRegion,
    pub signals: RemoteRegion,
}

/// One case's view: each rank starts transfers to `next`, and is the target of `previous`.
pub(super) struct Ring<'a> {
    pub engine: &'a Engine,
    pub source: &'a Region,
    pub destination: &'a Region,
    /// Host memory, whatever the kind.
    pub signals: &'a Region,
    pub next: usize,
    pub previous: usize,
    pub contexts: &'a [Context],
    /// The contexts of `previous`, at this end.
    pub inbound: Vec<Peer>,
    memory: &'a Memory,
    rank: usize,
    number: u64,
}

impl State {
    /// Collective. After a failure all is made anew, so that nothing left over spoils a later case.
    pub(super) fn ring(
        &mut self,
        rank: &Rank,
        pass: &Pass,
        kind: Kind,
        number: u64,
        contexts: usize,
    ) -> Result<Ring<'_>, Stop> {
        let prefix = format!("{}/", kind.name());
        let is_alike =
            |case: &&CaseResult| case.transport == pass.transport && case.name.starts_with(&prefix);
        let (failures, of_this_kind) = rank.with_results(|results| {
            let failed = results.iter().filter(|result| result.status == Status::Failed);
            (failed.clone().count(), failed.filter(is_alike).count())
        });
        if of_this_kind >= MOST_FAILURES {
            return Err(Stop::Skipped(format!(
                "not run: {MOST_FAILURES} cases like it have failed"
            )));
        }
        let wanted = Some((pass.transport.clone(), kind, failures));
        if self.made_for != wanted {
            *self = Self::default();
            self.fixture = Some(Fixture::new(rank, &pass.settings, kind)?);
            self.made_for = wanted;
        }
        match self.fixture.as_mut().expect("it was just made") {
            Ok(fixture) => fixture.ring(rank, kind, number, contexts),
            Err(reason) => Err(Stop::Skipped(reason.clone())),
        }
    }
}

impl Fixture {
    /// If any rank must skip, all do, and for the same reason.
    fn new(rank: &Rank, settings: &Settings, kind: Kind) -> Result<Result<Self, String>, Stop> {
        let engine =
            Engine::new(beside_the_job(rank, settings)?).map_err(|error| Stop::fatal(error))?;
        let names = ["source", "destination"];
        let (memory, card) =
            match memory::make(&engine, kind, rank.rank(), &names, SLOTS * SLOT_LEN) {
                Ok(memory) => (Some(memory), format!("+{}", engine.address())),
                Err(Stop::Skipped(reason)) => (None, format!("-{reason}")),
                Err(stop) => return Err(stop),
            };
        let signals = match kind {
            Kind::Allocated => engine.allocate("signals", SIGNALS_LEN, Access::ReadWrite)?,
            _ => engine.register("signals", vec![0; SIGNALS_LEN as usize], Access::ReadWrite)?,
        };
        let cards = rank.all_gather(card)?;
        if let Some(unable) = cards.iter().position(|card| card.starts_with('-')) {
            let all = cards.iter().all(|card| card.starts_with('-'));
            let who = if all { String::new() } else { format!("[rank {unable}] ") };
            return Ok(Err(who + &cards[unable][1..]));
        }
        let addresses = cards.iter().map(|card| card[1..].to_owned()).collect();
        let memory = memory.expect("this rank's card was among them");
        Ok(Ok(Self { engine, memory, signals, addresses, dialled: HashMap::new() }))
    }

    fn ring(
        &mut self,
        rank: &Rank,
        kind: Kind,
        number: u64,
        count: usize,
    ) -> Result<Ring<'_>, Stop> {
        // The distance changes every other case, so that the run as a whole tries every pair.
        let (me, size) = (rank.rank(), rank.size());
        let distance = 1 + (number / 2) as usize % (size - 1).max(1);
        let next = (me + distance) % size;
        let previous = (me + size - distance) % size;
        let contexts = self.dialled.entry(next).or_default();
        if contexts.len() < count {
            for index in contexts.len()..count {
                contexts.push(dial(rank, &self.engine, &self.addresses[next], next, index)?);
            }
            rank.barrier()?;
        }
        let by_nic = contexts[0].peer.has_rma() && contexts[0].peer.transport() != "shm";
        if kind.forced_route().is_some() && !by_nic {
            return Err(Stop::Skipped(memory::NO_NIC.into()));
        }
        let mut inbound = Vec::new();
        for index in 0..count {
            let label = label(previous, index);
            let find =
                || self.engine.peers().into_iter().find(|p| p.is_inbound() && p.label() == label);
            let what = format_args!("context {index} of rank {previous}");
            rank.wait(what, |limit| self.engine.wait_until(Some(limit), || find().is_some()))?;
            inbound.extend(find());
        }
        Ok(Ring {
            engine: &self.engine,
            source: &self.memory.regions[0],
            destination: &self.memory.regions[1],
            signals: &self.signals,
            next,
            previous,
            contexts: &contexts[..count],
            inbound,
            memory: &self.memory,
            rank: me,
            number,
        })
    }
}

fn label(rank: usize, context: usize) -> Vec<u8> {
    format!("{rank}/{context}").into_bytes()
}

fn dial(
    rank: &Rank,
    engine: &Engine,
    address: &str,
    next: usize,
    index: usize,
) -> Result<Context, Stop> {
    let options = ConnectOptions::new().label(&label(rank.rank(), index)).timeout(rank.timeout());
    let peer = (engine.connect_with(address, options))
        .map_err(|error| Stop::fatal(format!("connecting to rank {next}: {error}")))?;
    let [source, destination, signals] = ["source", "destination", "signals"].map(|name| {
        let lookup = peer.start_lookup(name)?;
        rank.wait(format_args!("rank {next}'s region {name:?}"), |limit| lookup.wait(Some(limit)))
    });
    Ok(Context { source: source?, destination: destination?, signals: signals?, peer })
}

/// `settings` with the job's token and its addresses, on other ports.
fn beside_the_job(rank: &Rank, settings: &Settings) -> Result<Settings, Stop> {
    let job = rank.job().settings();
    let mut settings = settings.clone().token(rank.job().token().unwrap_or_default());
    for (name, port) in [("listen", ":0"), ("advertise", "")] {
        let Some(list) = job.value(name).filter(|list| !list.is_empty()) else { continue };
        let mut addresses = Vec::new();
        for address in list.split(',').map(str::trim).filter(|address| !address.is_empty()) {
            let (host, _) = ferrywire::split_address(address)?;
            addresses.push(if host.contains(':') {
                format!("[{host}]{port}")
            } else {
                host + port
            });
        }
        settings = settings.set(name, addresses.join(","));
    }
    Ok(settings)
}

impl Ring<'_> {
    /// What `rank`'s source holds in this case.
    pub fn pattern(&self, rank: usize, round: u64) -> Pattern {
        Pattern::new(self.number << 20 | rank as u64).in_round(round)
    }

    pub fn context(&self, turn: usize) -> &Context {
        &self.contexts[turn % self.contexts.len()]
    }

    /// Checks a destination of this rank; `how` says what filled it and from which rank.
    #[track_caller]
    pub fn check(&self, landing: Landing, memory: &dyn Readable, how: &str) -> Result<(), Stop> {
        let Err(mismatch) = landing.check(memory) else { return Ok(()) };
        let count = self.contexts.len();
        let transport = self.contexts[0].peer.transport();
        let mut message = format!(
            "{mismatch}\n{how} on rank {}, over {transport} with {count} context{}\nmemory: {}",
            self.rank,
            if count == 1 { "" } else { "s" },
            self.memory.description
        );
        if let (Some(remedy), Damage::NeverLanded) = (self.memory.remedy, mismatch.damage) {
            message = format!("{message}\n{remedy}");
        }
        Err(Stop::failed(message))
    }
}
