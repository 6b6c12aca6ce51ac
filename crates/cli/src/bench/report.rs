//! The results, as JSON and as a table.

use serde::{Deserialize, Serialize};

use super::case::{Case, size_text};
use crate::{Failure, output};

#[derive(Serialize)]
pub struct Report {
    pub results: Vec<Row>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Figures {
    pub gb_per_s: f64,
    pub mops: f64,
    pub p50_us: f64,
    pub p99_us: f64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Row {
    pub transport: String,
    /// The most sockets that were up at the end of a round.
    #[serde(default)]
    pub flows: usize,
    /// Whether the data was encrypted.
    #[serde(default)]
    pub encrypted: bool,
    /// If it was, what one core here encrypts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cipher_gb_per_s: Option<f64>,
    #[serde(flatten)]
    pub case: Case,
    #[serde(flatten)]
    pub figures: Figures,
    pub verified: bool,
    /// The first wrong bytes that were found.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mismatch: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub limits: Vec<LimitRow>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LimitRow {
    pub name: String,
    #[serde(flatten)]
    pub figures: Figures,
    pub verified: bool,
}

impl Row {
    pub fn is_sound(&self) -> bool {
        self.verified && self.limits.iter().all(|limit| limit.verified)
    }

    /// A line on the sockets, if they carried the data.
    fn sockets(&self) -> Option<String> {
        let flows = format!("{} flow{}", self.flows, if self.flows == 1 { "" } else { "s" });
        let how = match self.cipher_gb_per_s {
            Some(rate) => format!("encrypted; the cipher does {} GB/s on one core", number(rate)),
            None => "not encrypted".into(),
        };
        (self.transport == "tcp").then(|| format!("{flows}, {how}"))
    }
}

/// Prints rows as they come.
pub struct Table {
    is_shown: bool,
    has_heading: bool,
}

impl Table {
    pub fn new(is_shown: bool) -> Self {
        Self { is_shown, has_heading: false }
    }

    pub fn print(&mut self, row: &Row) -> Result<(), Failure> {
        if self.is_shown {
            self.print_lines(row)?;
        }
        if let Some(report) = &row.mismatch {
            output::long_note(format_args!("ferrywire: {}: {report}", row.case));
        }
        Ok(())
    }

    fn print_lines(&mut self, row: &Row) -> Result<(), Failure> {
        let Case { op, memory, size, batch, ping_pong, .. } = row.case;
        if !std::mem::replace(&mut self.has_heading, true) {
            if ping_pong {
                output::line("Ping-pong: latency is half a round trip.")?;
            }
            output::line(format_args!(
                "transport  memory      op           size    batch     GB/s     Mops   p50 us   p99 us  verified"
            ))?;
        }
        let transport = &row.transport;
        let size = size_text(size);
        let work = format!("{transport:<10} {memory:<11} {op:<9} {size:>7} {batch:>8}");
        output::line(format_args!("{work} {}", cells(row.figures, row.verified)))?;
        if let Some(sockets) = row.sockets() {
            output::line(format_args!("  {sockets}"))?;
        }
        for limit in &row.limits {
            let ratio = row.figures.gb_per_s / limit.figures.gb_per_s;
            let label = format!("  {ratio:.2}x the rate of: {}", limit.name);
            output::line(format_args!("{label:<49} {}", cells(limit.figures, limit.verified)))?;
        }
        Ok(())
    }
}

fn cells(figures: Figures, verified: bool) -> String {
    let Figures { gb_per_s, mops, p50_us, p99_us } = figures;
    let numbers = [gb_per_s, mops, p50_us, p99_us].map(|value| format!("{:>8}", number(value)));
    format!("{}  {}", numbers.join(" "), if verified { "yes" } else { "NO" })
}

/// Three significant digits, and every digit before the point.
pub fn number(value: f64) -> String {
    let decimals = (2.0 - value.log10().floor()).clamp(0.0, 6.0) as usize;
    format!("{value:.decimals$}")
}
