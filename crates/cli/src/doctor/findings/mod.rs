//! What is wrong, each with the command or setting that fixes it.

mod nccl;
mod pairs;
mod ports;
mod settings;
mod system;

use serde::Serialize;

use super::pairs::Matrix;
use super::survey::Survey;
use crate::Failure;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    /// Something that is asked for, or plainly meant to work, does not.
    Error,
    /// It works, but may be slow or fail with some peers.
    Warning,
    Note,
}

#[derive(Clone, PartialEq, Eq, Serialize)]
pub struct Finding {
    pub severity: Severity,
    pub message: String,
    pub fix: String,
}

#[derive(Default)]
struct Findings(Vec<Finding>);

impl Findings {
    fn has_error(&self) -> bool {
        self.0.iter().any(|finding| finding.severity == Severity::Error)
    }

    fn add(&mut self, severity: Severity, message: impl ToString, fix: impl ToString) {
        let finding = Finding { severity, message: message.to_string(), fix: fix.to_string() };
        if !self.0.contains(&finding) {
            self.0.push(finding);
        }
    }
}

/// The gravest first.
pub fn all(survey: &Survey, matrix: Option<&Result<Matrix, Failure>>) -> Vec<Finding> {
    let mut found = Findings::default();
    settings::check(survey, &mut found);
    ports::check(survey, &mut found);
    system::check(survey, &mut found);
    nccl::check(survey, &mut found);
    match matrix {
        Some(Ok(matrix)) => pairs::check(matrix, &mut found),
        Some(Err(cause)) => {
            let fix = "run `--listen` with an address of its host that the other reaches, then \
                       `--connect` to that, with the same `FERRYWIRE_TOKEN` and \
                       `FERRYWIRE_ENCRYPT` on both";
            found.add(Severity::Error, format!("No pair was tried: {cause}."), fix);
        }
        None => {}
    }
    found.0.sort_by_key(|finding| finding.severity);
    found.0
}

/// Items by their key, in the order that keys first come, so that twelve ports make one finding.
fn group<K: PartialEq, T>(items: impl IntoIterator<Item = (K, T)>) -> Vec<(K, Vec<T>)> {
    let mut groups: Vec<(K, Vec<T>)> = Vec::new();
    for (key, item) in items {
        match groups.iter_mut().find(|(known, _)| *known == key) {
            Some((_, members)) => members.push(item),
            None => groups.push((key, vec![item])),
        }
    }
    groups
}

/// As in "1024 on mlx5_0:1; 4096 on mlx5_1:1, mlx5_2:1".
fn spread(groups: &[(impl std::fmt::Display, Vec<String>)]) -> String {
    let parts = groups.iter().map(|(key, ports)| format!("{key} on {}", ports.join(", ")));
    parts.collect::<Vec<_>>().join("; ")
}

/// As in "NCCL_IB_GID_INDEX=3 in /etc/nccl.conf:1".
fn assignment(source: &str, value: impl std::fmt::Display) -> String {
    let name = super::variables::name_in(source);
    format!("{name}={value}{}", &source[name.len()..])
}
