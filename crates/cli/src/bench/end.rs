//! One process's part in a case: its pools, and the checks on them.

use ferrywire::{Engine, Peer};
use ferrywire_verify::Pattern;

use super::case::{Case, MemoryKind, Op};
use super::layout::{HEADER, Layout};
use super::pool::Pool;
use crate::Failure;

pub const SOURCE: &str = "bench source";
pub const TARGET: &str = "bench target";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// Starts the requests and times them.
    Driver,
    Responder,
}

pub struct End<'a> {
    pub engine: &'a Engine,
    pub peer: Peer,
    pub case: Case,
    pub layout: Layout,
    pub pattern: Pattern,
    /// A pool that this end's role does not need has only its header.
    pub source: Pool,
    pub target: Pool,
    receives: bool,
}

impl<'a> End<'a> {
    pub fn new(
        engine: &'a Engine,
        peer: &Peer,
        case: Case,
        seed: u64,
        role: Role,
    ) -> Result<Self, Failure> {
        case.check()?;
        let layout = Layout::new(&case, seed)?;
        let pattern = Pattern::new(seed);
        let is_origin = (role == Role::Driver) != (case.op == Op::Read);
        let sends = is_origin || case.ping_pong;
        let receives = !is_origin || case.ping_pong;
        let pool = |name, is_used| {
            Pool::new(engine, name, case.memory, if is_used { layout.len } else { HEADER })
        };
        let (source, target) = (pool(SOURCE, sends)?, pool(TARGET, receives)?);
        if sends {
            source.fill(pattern, layout.blocks());
            source.fill(pattern, layout.beside.as_slice());
        }
        Ok(Self { engine, peer: peer.clone(), case, layout, pattern, source, target, receives })
    }

    /// Checks what a round of so many requests left here, and wipes it for the next.
    /// Returns the report of any wrong bytes.
    pub fn verify(&self, requests: u64) -> Option<String> {
        self.target.wipe(0, HEADER);
        if !self.receives {
            return None;
        }
        let blocks = self.layout.touched(requests);
        if self.case.op == Op::FetchAdd || self.is_bare_word() {
            // Each of these values was checked as it arrived.
            blocks.iter().for_each(|block| self.target.wipe(block.remote, block.len));
            return None;
        }
        let beside = self.target.verify(self.pattern, self.layout.beside.as_slice());
        self.target.verify(self.pattern, blocks).and(beside).err().map(|report| report.to_string())
    }

    /// Whether each end maps the other's memory.
    #[inline]
    pub fn is_mapped(&self) -> bool {
        self.case.memory == MemoryKind::Allocated && self.peer.transport() == "shm"
    }

    /// Whether the data is the very word that the other side watches, so that no signal follows.
    #[inline]
    pub fn is_bare_word(&self) -> bool {
        matches!(self.case, Case { op: Op::Write, ping_pong: true, size: 8, batch: 1, .. })
    }
}
