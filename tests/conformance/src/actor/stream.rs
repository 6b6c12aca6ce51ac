//! An endless stream of writes with notifications, each checked by its receiver on arrival.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread::{self, JoinHandle};

use ferrywire::{Block, Peer, Region, Result, Then};
use ferrywire_test_support::process::PATIENCE;
use ferrywire_verify::{Landing, Pattern};

use crate::Side;

/// Writes in flight together. A slot is written again once its receiver has answered.
const SLOTS: u64 = 4;

fn pattern(round: u64) -> Pattern {
    Pattern::new(round % SLOTS).in_round(round / SLOTS)
}

fn round_in(data: &[u8]) -> u64 {
    u64::from_le_bytes(data.try_into().expect("a round's number"))
}

pub(super) struct Stream {
    checked: Arc<AtomicU64>,
    ending: Arc<AtomicBool>,
    sender: JoinHandle<Result<()>>,
}

impl Stream {
    pub fn start(side: Arc<Side>, peer: Peer, region: &str) -> Result<Self> {
        let target = peer.region(region)?;
        let source = side.blank(target.len());
        let len = target.len() / SLOTS;
        let (checked, ending) = (Arc::<AtomicU64>::default(), Arc::<AtomicBool>::default());
        let (count, is_ending) = (checked.clone(), ending.clone());
        let write = move |round: u64| {
            let at = round % SLOTS * len;
            source.write_at(at, &pattern(round).bytes(0, len))?;
            let number = round.to_le_bytes();
            peer.write_then(&source, &target, &[Block::new(at, at, len)], Then::notify(&number))
        };
        let sender = thread::spawn(move || {
            let mut slots =
                (0..SLOTS).map(|round| write(round).map(Some)).collect::<Result<Vec<_>>>()?;
            while slots.iter().any(Option::is_some) {
                let round = round_in(side.engine.notification(Some(PATIENCE))?.data());
                let slot = &mut slots[(round % SLOTS) as usize];
                slot.take().expect("one answer for each write").wait_timeout(PATIENCE)?;
                count.fetch_add(1, Ordering::Relaxed);
                if !is_ending.load(Ordering::Relaxed) {
                    *slot = Some(write(round + SLOTS)?);
                }
            }
            Ok(())
        });
        Ok(Self { checked, ending, sender })
    }

    /// The writes checked so far, or `None` if the stream has failed.
    pub fn checked(&self) -> Option<u64> {
        (!self.sender.is_finished()).then(|| self.checked.load(Ordering::Relaxed))
    }

    pub fn end(self) -> Result<()> {
        self.ending.store(true, Ordering::Relaxed);
        self.sender.join().expect("the sender does not panic")
    }
}

/// Checks and answers a stream into `region`. A wrong byte or a repeat ends the process.
pub(super) fn receive(side: Arc<Side>, region: Region) {
    let check = move || {
        let len = region.len() / SLOTS;
        let mut due: Vec<u64> = (0..SLOTS).collect();
        while let Ok(note) = side.engine.notification(None) {
            let round = round_in(note.data());
            let slot = round % SLOTS;
            assert_eq!(round, due[slot as usize], "a notification was repeated or lost");
            due[slot as usize] += SLOTS;
            Landing::new(pattern(round), 0, slot * len, len).check(&region).unwrap();
            note.peer().notify(note.data()).unwrap();
        }
    };
    let checker = thread::spawn(check);
    thread::spawn(|| checker.join().map_err(|_| std::process::exit(1)));
}
