//! The child's side of an [`super::Actor`].

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use ferrywire::{Access, Error, LeaseId, Peer, Region, Result, Then};
use ferrywire_test_support::process::{PATIENCE, Parent};
use ferrywire_verify::{Landing, Pattern};

use super::forks::{assert_succeeds, fork, fork_heir};
use super::stream::{self, Stream};
use crate::cases::endless;
use crate::cases::tensors::flat_set;
use crate::{Memory, Side, all_blank, whole};

/// Writes that a flood keeps in flight, so that some are under way whenever it is interrupted.
const FLOOD_DEPTH: usize = 4;

pub(super) fn obey(parent: &Parent) {
    let opening = parent.hear().expect("the settings come first");
    let words: Vec<&str> = opening.split('\t').collect();
    let memory = if words[0] == "Allocated" { Memory::Allocated } else { Memory::Registered };
    let settings: Vec<_> = words[1..].chunks(2).map(|pair| (pair[0], pair[1])).collect();
    let side = Side::open(&settings, memory).unwrap();
    parent.say(side.engine.address());
    let mut state = State {
        settings: &settings,
        side: Arc::new(side),
        stream: None,
        regions: HashMap::new(),
        peer: None,
        flood: None,
    };
    while let Some(line) = parent.hear() {
        match state.obey(&line.split('\t').collect::<Vec<_>>()) {
            Ok(answer) => parent.say(format!("ok {answer}")),
            Err(error) => parent.say(describe(&error)),
        }
    }
}

fn describe(error: &Error) -> String {
    format!("{:?}: {error}", error.kind())
}

struct State<'a> {
    settings: &'a [(&'a str, &'a str)],
    side: Arc<Side>,
    stream: Option<Stream>,
    regions: HashMap<String, Region>,
    peer: Option<Peer>,
    flood: Option<JoinHandle<Error>>,
}

impl State<'_> {
    fn obey(&mut self, words: &[&str]) -> Result<String> {
        let number = |text: &str| text.parse::<u64>().unwrap();
        let engine = &self.side.engine;
        match *words {
            ["blank", name, len] => {
                let region = self.side.named(name, number(len), Access::ReadWrite);
                self.regions.insert(name.into(), region);
            }
            ["is-blank", name] => return Ok(all_blank(&self.regions[name]).to_string()),
            ["check", name, seed] => {
                let region = &self.regions[name];
                Landing::new(Pattern::new(number(seed)), 0, 0, region.len()).check(region).unwrap();
            }
            ["connect", address] => {
                return Ok(self.peer.insert(engine.connect(address)?).transport().into());
            }
            ["round-trip", region] => round_trip(&self.side, self.peer(), region)?,
            ["cycle", address, region, count] => {
                for _ in 0..number(count) {
                    let peer = engine.connect(address)?;
                    round_trip(&self.side, &peer, region)?;
                    peer.close()?;
                }
            }
            ["flood", region] => self.flood = Some(self.start_flood(region)?),
            ["flood-error"] => return Ok(describe(&self.flood.take().unwrap().join().unwrap())),
            ["flood-leased", region, lease] => {
                let lease = LeaseId::from_bytes(&lease.parse::<u128>().unwrap().to_le_bytes())?;
                let target = self.peer().region(region)?;
                let source = self.side.painted(Pattern::new(1), target.len());
                let (blocks, then) = (endless(target.len()), Then::nothing().lease(lease));
                let write = self.peer().write_then(&source, &target, &blocks, then)?;
                self.flood = Some(thread::spawn(move || write.wait().unwrap_err()));
            }
            ["start-tensors", call, len] => {
                let local = flat_set(&self.side, &self.side.painted(Pattern::new(1), number(len)));
                let start = if call == "read" { Peer::read_tensors } else { Peer::write_tensors };
                let remote = self.peer().tensors("weights")?;
                let transfer = start(self.peer(), &local, &remote, Then::nothing())?;
                self.flood = Some(thread::spawn(move || {
                    let error = transfer.wait().unwrap_err();
                    local.close().unwrap();
                    error
                }));
            }
            ["peers"] => return Ok(engine.peers().len().to_string()),
            ["await-notification"] => {
                return Ok(String::from_utf8_lossy(engine.notification(None)?.data()).into());
            }
            ["await-message"] => {
                self.peer().receive(1, &self.side.blank(8), 0, 8)?.wait()?;
            }
            ["fork"] => assert_succeeds(fork_heir(&self.side, self.peer(), Duration::ZERO)),
            ["fork-and-linger"] => {
                return Ok(fork_heir(&self.side, self.peer(), PATIENCE).to_string());
            }
            ["fork-writers", address, region, count] => {
                for _ in 0..number(count) {
                    assert_succeeds(fork(|| self.write_and_die(address, region)));
                }
            }
            ["receive-stream", name] => {
                stream::receive(self.side.clone(), self.regions[name].clone())
            }
            ["send-stream", region] => {
                self.stream = Some(Stream::start(self.side.clone(), self.peer().clone(), region)?);
            }
            ["streamed"] => match self.stream.as_ref().unwrap().checked() {
                Some(count) => return Ok(count.to_string()),
                None => self.stream.take().unwrap().end()?,
            },
            ["end-stream"] => self.stream.take().unwrap().end()?,
            ["rails"] => {
                let rails = self.peer().stats().rails.into_iter();
                let rails = rails.map(|rail| format!("{} {} {}", rail.up, rail.bytes, rail.name));
                return Ok(rails.collect::<Vec<_>>().join("\t"));
            }
            ["failovers"] => return Ok(self.peer().stats().counters.failovers.to_string()),
            ["exit"] => std::process::exit(0),
            _ => panic!("no such order: {words:?}"),
        }
        Ok(String::new())
    }

    fn peer(&self) -> &Peer {
        self.peer.as_ref().expect("connect first")
    }

    /// For a forked child: starts its own engine, and leaves a write in flight and nothing closed.
    fn write_and_die(&self, address: &str, region: &str) {
        let side = Side::open(self.settings, self.side.memory).unwrap();
        let peer = side.engine.connect(address).unwrap();
        round_trip(&side, &peer, region).unwrap();
        let target = peer.region(region).unwrap();
        let source = side.painted(Pattern::new(1), target.len());
        peer.write(&source, &target, &[whole(target.len())[0]; 100]).unwrap();
        std::mem::forget(side);
    }

    fn start_flood(&self, region: &str) -> Result<JoinHandle<Error>> {
        let peer = self.peer().clone();
        let target = peer.region(region)?;
        let source = self.side.painted(Pattern::new(1), target.len());
        let write = move || peer.write(&source, &target, &whole(target.len()));
        write()?.wait()?;
        let mut window = (0..FLOOD_DEPTH).map(|_| write()).collect::<Result<VecDeque<_>>>()?;
        Ok(thread::spawn(move || {
            loop {
                match window.pop_front().unwrap().wait().and_then(|_| write()) {
                    Ok(transfer) => window.push_back(transfer),
                    Err(error) => return error,
                }
            }
        }))
    }
}

fn round_trip(side: &Side, peer: &Peer, region: &str) -> Result<()> {
    let target = peer.region(region)?;
    let pattern = Pattern::new(1);
    let len = target.len();
    let source = side.painted(pattern, len);
    let back = side.blank(len);
    peer.write(&source, &target, &whole(len))?.wait_timeout(PATIENCE)?;
    peer.read(&back, &target, &whole(len))?.wait_timeout(PATIENCE)?;
    Landing::new(pattern, 0, 0, len).check(&back).unwrap();
    source.close()?;
    back.close()
}
