//! Works out which rank failed first. Ranks that follow it out may well be reaped before it.

use std::collections::HashMap;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Ending {
    /// The first failure's exit code, 128 plus its signal, or 0.
    pub status: u8,
    pub failed_rank: Option<usize>,
    pub message: Option<String>,
}

impl Ending {
    /// One that is no rank's doing.
    pub(super) fn of_the_launcher(status: u8, message: String) -> Self {
        Self { status, failed_rank: None, message: Some(message) }
    }
}

#[derive(Default)]
pub struct Verdict {
    /// In order, up to the moment the launcher stepped in.
    exits: Vec<(usize, ExitStatus)>,
    /// For each rank that reported a loss, whom it named.
    culprits: HashMap<usize, usize>,
    abort: Option<(usize, i32)>,
    cut_short: bool,
}

impl Verdict {
    pub fn exited(&mut self, rank: usize, status: ExitStatus) {
        if !self.cut_short {
            self.exits.push((rank, status));
        }
    }

    /// `reporter` says that `culprit` is lost, or aborted with a status.
    pub fn blamed(&mut self, reporter: usize, culprit: usize, status: Option<i32>) {
        if self.cut_short {
            return;
        }
        self.culprits.insert(reporter, culprit);
        if let (Some(status), None) = (status, self.first_failure()) {
            self.abort.get_or_insert((culprit, status));
        }
    }

    /// The launcher is killing what is left.
    pub fn cut_short(&mut self) {
        self.cut_short = true;
    }

    fn first_failure(&self) -> Option<(usize, ExitStatus)> {
        let own_fault = |rank| !self.culprits.contains_key(rank);
        self.exits.iter().find(|(rank, status)| !status.success() && own_fault(rank)).copied()
    }

    pub fn ending(&self) -> Ending {
        // Ending the job with status 0 does not excuse an exit handler that then fails.
        let late_failure = (self.exits.iter().copied())
            .find(|(_, exit)| matches!(self.abort, Some((_, 0))) && !exit.success());
        let (rank, status, what) = if let (Some((rank, status)), None) = (self.abort, late_failure)
        {
            (rank, status, format!("ended the job with status {status}"))
        } else if let Some((rank, exit)) = late_failure.or(self.first_failure()) {
            match (exit.signal(), exit.code().unwrap_or(1)) {
                (Some(signal), _) => {
                    (rank, 128 + signal, format!("was killed by {}", name(signal)))
                }
                (None, code) => (rank, code, format!("exited with status {code}")),
            }
        } else if let Some(&rank) = self.culprits.values().min()
            && (self.cut_short || self.exits.iter().any(|(_, status)| !status.success()))
        {
            let exited = self.exits.iter().any(|exit| exit.0 == rank);
            let what =
                if exited { "exited while the others needed it" } else { "stopped answering" };
            (rank, 1, what.into())
        } else {
            return Ending::default();
        };
        let message = Some(format!("rank {rank} {what}"));
        Ending { status: status as u8, failed_rank: (status != 0).then_some(rank), message }
    }
}

fn name(signal: i32) -> String {
    signal_hook::low_level::signal_name(signal)
        .map_or_else(|| format!("signal {signal}"), Into::into)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn code(code: i32) -> ExitStatus {
        ExitStatus::from_raw(code << 8)
    }

    #[test]
    fn a_follower_reaped_first_is_not_blamed() {
        let mut verdict = Verdict::default();
        verdict.blamed(0, 2, None);
        verdict.exited(0, code(1));
        verdict.exited(2, ExitStatus::from_raw(libc::SIGKILL));
        let ending = verdict.ending();
        assert_eq!((ending.status, ending.failed_rank), (137, Some(2)));
    }

    #[test]
    fn an_abort_sets_the_status_even_when_it_is_zero() {
        let mut verdict = Verdict::default();
        verdict.blamed(1, 1, Some(0));
        verdict.exited(1, code(0));
        verdict.cut_short();
        verdict.exited(0, ExitStatus::from_raw(libc::SIGTERM));
        assert_eq!(verdict.ending().status, 0);
    }

    #[test]
    fn a_failure_after_an_abort_with_zero_counts() {
        let mut verdict = Verdict::default();
        verdict.blamed(1, 1, Some(0));
        verdict.exited(1, code(3));
        assert_eq!(verdict.ending().status, 3);
    }

    #[test]
    fn a_frozen_rank_is_named() {
        let mut verdict = Verdict::default();
        verdict.blamed(0, 1, None);
        verdict.exited(0, code(1));
        verdict.cut_short();
        assert_eq!(verdict.ending().message.as_deref(), Some("rank 1 stopped answering"));
    }
}
