//! The results of a run. Text, JSON, JUnit XML and the exit status all come from this one list.

use std::fmt::Write;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Passed,
    Failed,
    Skipped,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CaseResult {
    pub name: String,
    /// Empty for a result that is about the whole job.
    pub transport: String,
    pub status: Status,
    /// The rank at fault: a lost or hung one, else the first to fail.
    pub rank: Option<usize>,
    /// Every rank's failure, or the reason for a skip.
    pub message: String,
    pub seconds: f64,
}

impl CaseResult {
    pub fn failed(name: &str, rank: Option<usize>, message: impl Into<String>) -> Self {
        let (name, message) = (name.into(), message.into());
        Self { name, transport: String::new(), status: Status::Failed, rank, message, seconds: 0.0 }
    }

    pub fn skipped(name: &str, reason: impl Into<String>) -> Self {
        Self { status: Status::Skipped, ..Self::failed(name, None, reason) }
    }

    pub fn over(self, transport: &str) -> Self {
        Self { transport: transport.into(), ..self }
    }

    fn title(&self) -> String {
        match self.transport.as_str() {
            "" => self.name.clone(),
            transport => format!("{} over {transport}", self.name),
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Report {
    pub ranks: usize,
    pub cases: Vec<CaseResult>,
}

impl Report {
    pub fn count(&self, status: Status) -> usize {
        self.with(status).count()
    }

    pub fn is_fine(&self) -> bool {
        self.count(Status::Failed) == 0
    }

    /// Those over which some case has passed or failed.
    pub fn transports(&self) -> Vec<&str> {
        let run = self.cases.iter().filter(|case| case.status != Status::Skipped);
        let mut names: Vec<_> = run.map(|case| case.transport.as_str()).collect();
        names.retain(|name| !name.is_empty());
        names.dedup();
        names
    }

    pub fn json(&self) -> serde_json::Value {
        serde_json::json!({
            "passed": self.count(Status::Passed),
            "failed": self.count(Status::Failed),
            "skipped": self.count(Status::Skipped),
            "ranks": self.ranks,
            "transports": self.transports(),
            "cases": self.cases,
        })
    }

    /// Skips by reason, every failure in full, and the totals.
    pub fn summary(&self) -> String {
        let mut text = String::new();
        let skipped: Vec<_> = self.with(Status::Skipped).collect();
        for alike in
            skipped.chunk_by(|a, b| (&a.transport, &a.message) == (&b.transport, &b.message))
        {
            let mut groups: Vec<_> = alike.iter().map(|case| first_part(&case.name)).collect();
            groups.dedup();
            let what = match alike {
                [only] => only.title(),
                _ => {
                    let count = alike.len();
                    let transport = &alike[0].transport;
                    format!("{count} cases of {} over {transport}", groups.join(", "))
                }
            };
            let _ = writeln!(text, "\nSKIPPED {what}\n{}", indent(&alike[0].message));
        }
        for case in self.with(Status::Failed) {
            let _ = writeln!(text, "\nFAILED {}\n{}", case.title(), indent(&case.message));
        }
        let [passed, failed, skipped] =
            [Status::Passed, Status::Failed, Status::Skipped].map(|status| self.count(status));
        let ranks = if self.ranks == 1 { "1 rank".into() } else { format!("{} ranks", self.ranks) };
        let over = match &self.transports()[..] {
            [] => String::new(),
            names => format!(", over {}", names.join(" and ")),
        };
        text + &format!("\n{passed} passed, {failed} failed, {skipped} skipped on {ranks}{over}")
    }

    pub fn junit(&self, suite: &str) -> String {
        let seconds = self.cases.iter().fold(0.0, |sum, case| sum + case.seconds);
        let totals = format!(
            r#"name="{}" tests="{}" failures="{}" errors="0" skipped="{}" time="{seconds:.3}""#,
            escape(suite),
            self.cases.len(),
            self.count(Status::Failed),
            self.count(Status::Skipped),
        );
        let mut xml = format!(
            "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n\
             <testsuites {totals}>\n  <testsuite {totals}>\n"
        );
        for CaseResult { name, transport, status, message, seconds, .. } in &self.cases {
            let headline = escape(message.lines().next().unwrap_or_default());
            let detail = match status {
                Status::Passed => String::new(),
                Status::Skipped => format!(r#"<skipped message="{headline}"/>"#),
                Status::Failed => {
                    format!(r#"<failure message="{headline}">{}</failure>"#, escape(message))
                }
            };
            // Readers tell cases apart by class and name, and each name recurs on every transport.
            let class = match transport.as_str() {
                "" => escape(first_part(name)),
                transport => escape(&format!("{transport}.{}", first_part(name))),
            };
            let name = escape(name);
            let _ = writeln!(
                xml,
                r#"    <testcase classname="{class}" name="{name}" time="{seconds:.3}">{detail}</testcase>"#
            );
        }
        xml + "  </testsuite>\n</testsuites>\n"
    }

    fn with(&self, status: Status) -> impl Iterator<Item = &CaseResult> {
        self.cases.iter().filter(move |case| case.status == status)
    }
}

fn first_part(name: &str) -> &str {
    name.split('/').next().unwrap_or(name)
}

fn indent(text: &str) -> String {
    text.lines().map(|line| format!("    {line}")).collect::<Vec<_>>().join("\n")
}

fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            '&' => escaped.push_str("&amp;"),
            '<' => escaped.push_str("&lt;"),
            '>' => escaped.push_str("&gt;"),
            '"' => escaped.push_str("&quot;"),
            '\r' => escaped.push_str("&#13;"),
            '\n' | '\t' => escaped.push(character),
            // XML 1.0 cannot carry these at all.
            '\0'..='\x1f' | '\u{fffe}' | '\u{ffff}' => escaped.extend(character.escape_unicode()),
            _ => escaped.push(character),
        }
    }
    escaped
}
