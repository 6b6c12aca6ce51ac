//! What one row measures, and the rows that a command line asks for.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Args;
use crate::Failure;

const DEFAULT_SIZES: [u64; 5] = [8, 4 << 10, 32 << 10, 1 << 20, 64 << 20];
const MAX_BATCH: u64 = 1 << 26;
const MAX_SECONDS: f64 = 1e7;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Op {
    Write,
    Read,
    Send,
    FetchAdd,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum MemoryKind {
    Registered,
    Allocated,
    Gpu,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Case {
    pub op: Op,
    pub memory: MemoryKind,
    pub size: u64,
    pub batch: u64,
    pub depth: u16,
    pub ping_pong: bool,
    pub pool: u64,
    pub beside: Option<u64>,
}

impl Case {
    pub fn check(&self) -> Result<(), Failure> {
        let fault = match self {
            Self { size: 0, .. } | Self { batch: 0 | MAX_BATCH.., .. } => {
                "the size or the batch is out of range"
            }
            Self { op: Op::FetchAdd, size, .. } if ![4, 8].contains(size) => {
                "--op fetch-add takes --size 4 or 8"
            }
            Self { op: Op::Read, ping_pong: true, .. } => {
                "--ping-pong cannot go with --op read, as the side that is read sees nothing"
            }
            Self { op: Op::FetchAdd, ping_pong: true, batch: 2.., .. } => {
                "--op fetch-add with --ping-pong takes --batch 1"
            }
            Self { op: Op::Read | Op::Send | Op::FetchAdd, beside: Some(_), .. } => {
                "--beside takes --op write"
            }
            Self { op: Op::Send | Op::FetchAdd, depth: 2.., .. } => {
                "--depth takes --op write or read"
            }
            Self { memory: MemoryKind::Gpu, op: Op::Send | Op::FetchAdd, .. }
            | Self { memory: MemoryKind::Gpu, ping_pong: true, .. } => {
                "--memory gpu takes --op write or read, without --ping-pong"
            }
            _ => return Ok(()),
        };
        Err(Failure::usage(fault))
    }
}

pub fn list(args: &Args) -> Result<Vec<Case>, Failure> {
    let Args { depth, ping_pong, pool, beside, .. } = *args;
    if args.limits && args.memory.contains(&MemoryKind::Gpu) {
        return Err(Failure::usage("--limits are the CPU's, and cannot go with --memory gpu"));
    }
    let mut cases = Vec::new();
    for &memory in &args.memory {
        for &op in &args.op {
            let is_small = ping_pong || beside.is_some() || op == Op::FetchAdd;
            for size in given_or(&args.size, if is_small { &[8] } else { &DEFAULT_SIZES }) {
                let usual = if ping_pong || size < 1024 { 1 } else { (16 << 20) / size };
                for batch in given_or(&args.batch, &[usual.clamp(1, 4096)]) {
                    let case = Case { op, memory, size, batch, depth, ping_pong, pool, beside };
                    case.check()?;
                    cases.push(case);
                }
            }
        }
    }
    Ok(cases)
}

fn given_or(given: &[u64], default: &[u64]) -> Vec<u64> {
    if given.is_empty() { default } else { given }.to_vec()
}

pub fn parse_size(text: &str) -> Result<u64, String> {
    ferrywire::parse_size(text.trim()).map_err(|error| error.to_string())
}

pub fn parse_block_size(text: &str) -> Result<u64, String> {
    match parse_size(text)? {
        0 => Err("a block has at least one byte".into()),
        size => Ok(size),
    }
}

pub fn parse_batch(text: &str) -> Result<u64, String> {
    let batch = parse_size(text).ok().filter(|batch| (1..MAX_BATCH).contains(batch));
    batch.ok_or(format!("it takes a count of blocks from 1 to {}", MAX_BATCH - 1))
}

pub fn parse_seconds(text: &str) -> Result<Duration, String> {
    let text = text.trim();
    let seconds = text.strip_suffix('s').unwrap_or(text).parse::<f64>().ok();
    let seconds = seconds.filter(|&seconds| seconds > 0.0 && seconds <= MAX_SECONDS);
    seconds.map(Duration::from_secs_f64).ok_or("it takes seconds above 0, such as 2 or 0.5".into())
}

/// A size as `--size` would take it.
pub fn size_text(bytes: u64) -> String {
    let units = [(30, "G"), (20, "M"), (10, "K")];
    let unit = units.into_iter().find(|(shift, _)| bytes > 0 && bytes.trailing_zeros() >= *shift);
    unit.map_or(bytes.to_string(), |(shift, unit)| format!("{}{unit}", bytes >> shift))
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Write => "write",
            Self::Read => "read",
            Self::Send => "send",
            Self::FetchAdd => "fetch-add",
        })
    }
}

impl fmt::Display for MemoryKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Registered => "registered",
            Self::Allocated => "allocated",
            Self::Gpu => "gpu",
        })
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of {} x {}, {}", self.op, self.batch, size_text(self.size), self.memory)
    }
}
