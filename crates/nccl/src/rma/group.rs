//! A group of ranks, with a connection between every two and from each to itself.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ferrywire::Peer;

use super::from_rank;
use super::window::Windows;
use crate::connect::{Connection, Dial, ListenComm, check_listener};
use crate::domain::Domain;
use crate::failure::{Code, Failure, Result};
use crate::handle::Handle;
use crate::registration::{Buffer, BufferKind, Published};
use crate::{pack_words, unpack_words};

/// Enough to hide round trips, and few enough for the listeners' backlogs.
const DIALS_AT_ONCE: usize = 64;
/// How long a rank may be missing before it is asked whether it lives. Being late is no error.
const ASK_AFTER: Duration = Duration::from_secs(1);
const NAP: Duration = Duration::from_micros(200);

/// What each rank gives to an all-gather.
type Share = [u64; 2];

pub struct Group {
    /// By rank. Both ends of a connection start transfers on it.
    connections: Vec<Connection>,
    /// The accepted end of this rank's connection to itself.
    _own: Connection,
    pub(super) rank: usize,
    pub(super) windows: Mutex<Windows>,
    pub(super) domain: Arc<Domain>,
}

impl Group {
    /// Dials the ranks up to this one, and accepts those from this one on. Collective, but it
    /// fails as soon as `is_aborted`.
    pub fn connect(
        listener: &ListenComm,
        handles: &[Handle],
        rank: usize,
        is_aborted: impl Fn() -> bool,
    ) -> Result<Self> {
        // NCCL's own waits end with this code too.
        let aborted = || Failure::new(Code::InternalError, "the communicator was aborted");
        let pause = || {
            std::thread::sleep(NAP);
            if is_aborted() { Err(aborted()) } else { Ok(()) }
        };
        let domain = &listener.domain;
        let mut connections: Vec<_> = handles.iter().map(|_| None).collect();
        let mut own = None;
        let mut undialled = (0..=rank).rev();
        let mut dials = Vec::new();
        let mut missing = handles.len() + 1;
        let mut last_news = Instant::now();
        let mut absence = None;
        while missing > 0 {
            if is_aborted() {
                return Err(aborted());
            }
            let before = missing;
            for other in undialled.by_ref().take(DIALS_AT_ONCE - dials.len()) {
                dials.push((other, Dial::start(Arc::clone(domain), &handles[other], rank as u64)?));
            }
            for (other, dial) in &mut dials {
                let polled = dial.poll().map_err(|it| it.during(format_args!("rank {other}")))?;
                if let Some(greeted) = polled {
                    connections[*other] = Some(greeted.connection);
                    missing -= 1;
                }
            }
            dials.retain(|(other, _)| connections[*other].is_none());
            while let Some(greeted) = listener.accept()? {
                let other = greeted.rank as usize;
                let place = if other == rank { Some(&mut own) } else { connections.get_mut(other) };
                let Some(place) = place.filter(|place| other >= rank && place.is_none()) else {
                    let message = format_args!("rank {rank} did not expect a rank {other}");
                    return Err(Failure::misuse(message));
                };
                *place = Some(greeted.connection);
                missing -= 1;
            }
            if missing < before {
                last_news = Instant::now();
                absence = None;
            } else if let Some(failure) = absence {
                return Err(failure);
            } else if dials.is_empty() && last_news.elapsed() > ASK_AFTER {
                // One more turn follows, as a rank also stops listening once it has greeted.
                let other = connections.iter().position(Option::is_none).unwrap_or(rank);
                let checked = check_listener(domain, &handles[other], pause);
                absence = checked.err().map(|it| it.during(format_args!("rank {other}")));
                last_news = Instant::now();
            } else {
                pause()?;
            }
        }
        Ok(Self {
            connections: connections.into_iter().flatten().collect(),
            _own: own.expect("nothing is missing"),
            rank,
            windows: Mutex::default(),
            domain: Arc::clone(domain),
        })
    }

    pub(super) fn peers(&self) -> impl ExactSizeIterator<Item = &Peer> {
        self.connections.iter().map(|connection| &**connection)
    }

    /// Every rank's share. It waits for as long as the others live.
    fn all_gather(&self, share: Share) -> Result<Vec<Share>> {
        const SIZE: usize = size_of::<Share>();
        let mut ours = [0; SIZE];
        pack_words(&share, &mut ours);
        let mut all = ours.repeat(self.connections.len());
        // SAFETY: `inbox` is closed before `all` is read or dropped.
        let buffer =
            unsafe { Buffer::new(all.as_mut_ptr() as usize, all.len() as u64, BufferKind::Host) };
        let inbox = Published::new(&self.domain, &buffer?)?;

        let others = self.peers().enumerate().filter(|&(other, _)| other != self.rank);
        let exchanges: Vec<_> = others
            .map(|(other, peer)| {
                let receive = peer.receive(0, &inbox.region, (other * SIZE) as u64, SIZE as u64);
                (other, receive, peer.send_bytes(0, &ours))
            })
            .collect();
        for (other, receive, send) in exchanges {
            receive.and_then(|receive| receive.wait()).map_err(from_rank(other))?;
            // A rank that has everything may close at once, so only its silence is a failure.
            let _ = send.and_then(|send| send.wait());
        }
        drop(inbox);
        Ok(all.chunks(SIZE).filter_map(unpack_words).collect())
    }

    /// Gathers a word about `outcome` from every rank. If it failed on any, this fails on all, so
    /// that none is left waiting.
    pub(super) fn agree<T>(
        &self,
        outcome: Result<T>,
        word: impl FnOnce(&T) -> u64,
    ) -> Result<(T, Vec<u64>)> {
        let shares = self.all_gather(outcome.as_ref().map_or([0, 0], |value| [1, word(value)]));
        let (value, shares) = (outcome?, shares?);
        if let Some(other) = shares.iter().position(|&[succeeded, _]| succeeded == 0) {
            let message = format!("it failed on rank {other}, whose log has the cause");
            return Err(Failure::new(Code::RemoteError, message));
        }
        Ok((value, shares.into_iter().map(|[_, word]| word).collect()))
    }
}
