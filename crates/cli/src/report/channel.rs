//! How the two hosts' reports talk: JSON in notifications, over TCP.

use std::time::{Duration, Instant};

use ferrywire::{Engine, ErrorKind, Peer, Settings};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Failure, meeting, output};

/// Each end's first words. The steps of different versions may not understand each other.
const GREETING: &str = concat!("ferrywire report ", env!("CARGO_PKG_VERSION"));
/// Any other engine would take the greeting and never answer.
const GREETING_LIMIT: Duration = Duration::from_secs(20);
/// A message may be longer than a notification. An empty part ends it.
const PART: usize = 256 << 10;
const LONGEST_MESSAGE: usize = 256 << 20;

pub struct Channel {
    peer: Peer,
    engine: Engine,
}

fn engine(address: &str) -> ferrywire::Result<Engine> {
    Engine::new(Settings::new().transports("tcp").notifications(true).listen(address))
}

impl Channel {
    pub fn accept(address: &str) -> Result<Self, Failure> {
        let engine = engine(address)?;
        output::note(format_args!("Waiting for `ferrywire report --connect {}`", engine.address()));
        loop {
            let note = engine.notification(None)?;
            let peer = note.peer().clone();
            if note.data() == GREETING.as_bytes() {
                peer.notify(GREETING.as_bytes())?.wait()?;
                return Ok(Self { peer, engine });
            }
            output::note("Ignoring a caller that is not this version's `report --connect`");
            peer.close()?;
        }
    }

    pub fn connect(address: &str) -> Result<Self, Failure> {
        let engine = engine("127.0.0.1:0")?;
        let this = Self { peer: meeting::connect(&engine, address)?, engine };
        let greeted = this.peer.notify(GREETING.as_bytes()).and_then(|sent| sent.wait());
        match greeted.ok().and_then(|_| this.next_part(Some(GREETING_LIMIT)).ok()) {
            Some(answer) if answer == GREETING.as_bytes() => Ok(this),
            _ => Err(Failure::failed(format!(
                "{address} is busy, or is not this version's `ferrywire report --listen`"
            ))),
        }
    }

    pub fn say(&self, message: &impl Serialize) -> Result<(), Failure> {
        let json = serde_json::to_vec(message).map_err(Failure::failed)?;
        for part in json.chunks(PART).chain([&[][..]]) {
            self.peer.notify(part)?.wait()?;
        }
        Ok(())
    }

    /// Waits for as long as the peer lives.
    pub fn hear<T: DeserializeOwned>(&self) -> Result<T, Failure> {
        let mut json = Vec::new();
        while json.len() <= LONGEST_MESSAGE {
            match self.next_part(None)? {
                part if part.is_empty() => break,
                part => json.extend(part),
            }
        }
        serde_json::from_slice(&json)
            .map_err(|cause| Failure::failed(format!("the other host made no sense: {cause}")))
    }

    fn next_part(&self, limit: Option<Duration>) -> Result<Vec<u8>, Failure> {
        let start = Instant::now();
        while limit.is_none_or(|limit| start.elapsed() < limit) {
            // Asked first, so that what the peer sent before it went is still read.
            let gone = self.peer.error();
            match (self.engine.notification(Some(Duration::from_millis(50))), gone) {
                (Ok(note), _) if *note.peer() == self.peer => return Ok(note.data().to_vec()),
                (Ok(second_caller), _) => second_caller.peer().close()?,
                (Err(error), _) if error.kind() != ErrorKind::Timeout => return Err(error.into()),
                (Err(_), Some(cause)) => {
                    return Err(Failure::failed(format!("the other host left early: {cause}")));
                }
                (Err(_), None) => {}
            }
        }
        Err(Failure::failed("the other host does not answer"))
    }
}
