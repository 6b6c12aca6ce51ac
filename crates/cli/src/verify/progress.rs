//! One line for each transport, kind of memory and operation, as its cases end.

use ferrywire_verify::report::{CaseResult, Status};

#[derive(Default)]
pub struct Progress {
    group: String,
    passed: usize,
    failed: usize,
    seconds: f64,
}

impl Progress {
    /// Gives the line of the group before, if `result` starts another.
    pub fn add(&mut self, result: &CaseResult) -> Option<String> {
        let group = result.name.split('/').take(2).collect::<Vec<_>>().join("/");
        let group = format!("{:<10}{group}", result.transport);
        let line = if group == self.group { None } else { self.take() };
        self.group = group;
        self.passed += usize::from(result.status == Status::Passed);
        self.failed += usize::from(result.status == Status::Failed);
        self.seconds += result.seconds;
        line
    }

    /// Gives the current group's line. One that was wholly skipped has none: the summary lists it.
    pub fn take(&mut self) -> Option<String> {
        let Self { group, passed, failed, seconds } = std::mem::take(self);
        let failures = if failed > 0 { format!("  {failed} FAILED") } else { String::new() };
        (passed + failed > 0)
            .then(|| format!("{group:<42}{passed:>3} passed{seconds:>7.2} s{failures}"))
    }
}
