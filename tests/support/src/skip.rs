//! How a test says that it cannot run here: `return skip("iproute2")`.
//!
//! The test harness knows no skips, and hides what a passing test prints. These functions write past
//! it.

use std::io::Write;
use std::os::unix::fs::PermissionsExt;

/// Says that the running test is skipped because it `needs` something. CI must have everything but
/// hardware, so there it fails the test.
#[track_caller]
pub fn skip(needs: &str) {
    assert!(!is_ci(), "this test needs {needs}, and must not be skipped when CI is set");
    announce(needs);
}

/// As [`skip`], for want of a GPU or a NIC. CI may lack those.
pub fn skip_without_hardware(needs: &str) {
    announce(needs);
}

/// Whether all these programs are on `PATH`. If one is not, [`skip`]s.
#[must_use]
#[track_caller]
pub fn has_programs(names: &[&str]) -> bool {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let is_found = |name: &str| {
        let mut files = std::env::split_paths(&path).filter_map(|it| it.join(name).metadata().ok());
        files.any(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
    };
    let Some(missing) = names.iter().find(|name| !is_found(name)) else { return true };
    skip(missing);
    false
}

fn is_ci() -> bool {
    std::env::var_os("CI").is_some_and(|value| !value.is_empty())
}

fn announce(needs: &str) {
    let thread = std::thread::current();
    let line = format!("SKIPPED {}: needs {needs}\n", thread.name().unwrap_or("a test"));
    let _ = std::io::stderr().write_all(line.as_bytes());
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    const PART: &str = "SKIP_TEST_PART";

    /// Runs itself in a child, as the harness and `CI` are what it is about.
    #[test]
    fn a_skip_is_seen_and_fails_in_ci_unless_it_is_for_hardware() {
        match std::env::var(PART).as_deref() {
            Ok("program") => return assert!(!super::has_programs(&["sh", "no-such-program"])),
            Ok(_) => return super::skip_without_hardware("a GPU"),
            Err(_) => {}
        }
        let name = "skip::tests::a_skip_is_seen_and_fails_in_ci_unless_it_is_for_hardware";
        let run = |part, ci| {
            let mut child = Command::new(std::env::current_exe().unwrap());
            let output =
                child.args(["--exact", name]).env(PART, part).env("CI", ci).output().unwrap();
            (output.status.success(), String::from_utf8(output.stderr).unwrap())
        };
        assert_eq!(run("program", ""), (true, format!("SKIPPED {name}: needs no-such-program\n")));
        assert!(!run("program", "true").0);
        assert_eq!(run("hardware", "true"), (true, format!("SKIPPED {name}: needs a GPU\n")));
    }
}
