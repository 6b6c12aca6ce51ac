//! The cases of `ferrywire verify`: every operation, size, context count and kind of memory.

mod exchange;
mod fault;
mod fixture;
mod memory;
mod transports;
mod words;

use std::sync::Arc;

use ferrywire::Settings;

use crate::runner::{Case, Rank, Stop};
use exchange::{Exchange, Operation};
pub use fault::Fault;
pub use fixture::State;
use fixture::{Pass, Ring};
use memory::Kind;
pub use transports::to_test as transports_to_test;

/// Connections between a pair of ranks that a case uses together.
const CONTEXTS: [usize; 2] = [1, 3];
/// Odd sizes also go between odd offsets.
const SIZES: [(&str, u64); 7] = [
    ("0", 0),
    ("1", 1),
    ("257", 257),
    ("4K", 4 << 10),
    ("64K", 64 << 10),
    ("100003", 100_003),
    ("1M", LARGEST),
];
const LARGEST: u64 = 1 << 20;

type WordCase = fn(&Rank, &Ring<'_>) -> Result<(), Stop>;
const WORD_CASES: [(&str, WordCase); 3] = [
    ("atomics", words::atomics),
    ("signal-stress", words::signal_stress),
    ("signal-invalid", words::invalid_signal),
];

#[derive(Clone, Copy)]
enum Work {
    Exchange(Operation, u64),
    Words(WordCase),
}

/// The names of the cases that contain `filter`.
pub fn names(filter: &str) -> impl Iterator<Item = String> {
    chosen(filter).map(|entry| entry.name)
}

/// Those cases over each of `transports` in turn. The first that suits it gets the `fault`.
pub fn cases(
    settings: &Settings,
    transports: &[String],
    filter: &str,
    mut fault: Option<Fault>,
) -> Vec<Case<State>> {
    let mut cases = Vec::new();
    for transport in transports {
        let pass = Arc::new(Pass {
            transport: transport.clone(),
            settings: settings.clone().transports(transport),
        });
        for Entry { name, kind, work, contexts, number } in chosen(filter) {
            let pass = pass.clone();
            let fault = fault.take_if(|fault| fault.suits(work));
            cases.push(Case::new(name, transport, move |rank, state: &mut State| {
                let ring = state.ring(rank, &pass, kind, number, contexts)?;
                let fault = fault.filter(|fault| fault.rank() == rank.rank());
                if let Some(fault) = fault {
                    fault.strike(rank)?;
                }
                match work {
                    Work::Exchange(operation, size) => {
                        Exchange { rank, ring, size, fault }.run(operation)
                    }
                    Work::Words(case) => case(rank, &ring),
                }
            }));
        }
    }
    cases
}

/// Whether some case that passes `filter` can take `fault`.
pub fn can_inject(filter: &str, fault: Fault) -> bool {
    chosen(filter).any(|entry| fault.suits(entry.work))
}

struct Entry {
    name: String,
    kind: Kind,
    work: Work,
    contexts: usize,
    number: u64,
}

fn chosen(filter: &str) -> impl Iterator<Item = Entry> {
    let all = Kind::ALL.into_iter().flat_map(|kind| work_for(kind).map(move |work| (kind, work)));
    // Numbered before filtering, so that a case has the same seed and partners when run alone.
    let all = all.zip(0..).map(|((kind, (label, work, contexts)), number)| Entry {
        name: case_name(kind, &label, contexts),
        kind,
        work,
        contexts,
        number,
    });
    all.filter(move |entry| entry.name.contains(filter))
}

fn case_name(kind: Kind, label: &str, contexts: usize) -> String {
    format!("{}/{label}/{contexts}-context{}", kind.name(), if contexts == 1 { "" } else { "s" })
}

fn work_for(kind: Kind) -> impl Iterator<Item = (String, Work, usize)> {
    let exchanges = Operation::ALL.into_iter().flat_map(|(name, operation)| {
        SIZES.map(|(label, size)| (format!("{name}/{label}"), Work::Exchange(operation, size)))
    });
    let words = WORD_CASES.map(|(name, case)| (name.to_owned(), Work::Words(case)));
    let all = exchanges.chain(words);
    let all = all.flat_map(|(label, work)| CONTEXTS.map(|count| (label.clone(), work, count)));
    // Registering again either works or loses everything, so a few cases tell.
    all.filter(move |(_, work, contexts)| {
        let basic =
            matches!(work, Work::Exchange(Operation::Put | Operation::Get, 4096 | 65536 | LARGEST));
        kind.earlier_route().is_none() || (basic && *contexts == 1)
    })
}
