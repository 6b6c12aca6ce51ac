//! `ib_write_bw`, from perftest: what the NICs do with no engine in the way.

use std::process::Command;
use std::time::{Duration, Instant};

use ferrywire::Settings;
use serde::{Deserialize, Serialize};

use super::ports::Port;
use super::process::{Ending, Process};
use crate::Failure;

const PROGRAM: &str = "ib_write_bw";
/// Its server does not say when it listens, so the client tries for this long.
const PATIENCE: Duration = Duration::from_secs(10);
/// It leaves out the first and the last second.
const MARGIN_SECONDS: u64 = 1;
/// One does not fill a fast port.
const QUEUE_PAIRS: &str = "4";

/// One run. Both ends need the same flags.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Trial {
    size: u64,
    seconds: u64,
}

/// Its help, if it is installed.
pub fn help() -> Option<String> {
    let output = Command::new(PROGRAM).arg("--help").output().ok()?;
    Some(String::from_utf8_lossy(&output.stdout).into_owned())
}

impl Trial {
    pub fn new(size: u64, measured: Duration) -> Self {
        Self { size, seconds: measured.as_secs_f64().ceil() as u64 + 2 * MARGIN_SECONDS }
    }

    fn command(self, nic: &Port, port: u16) -> Result<Command, Failure> {
        // Switches often keep only one class of traffic lossless.
        let options = Settings::new().options()?;
        let mut command = Command::new(PROGRAM);
        command.args(["--report_gbits", "-F", "-q", QUEUE_PAIRS, "-d", &nic.device]);
        command.arg(format!("--tclass={}", options.traffic_class));
        for (flag, value) in [
            ("-i", nic.port.into()),
            ("-x", nic.gid_index.into()),
            ("-S", options.service_level.into()),
            ("-s", self.size),
            ("-D", self.seconds),
            ("-f", MARGIN_SECONDS),
            ("-p", port.into()),
        ] {
            command.arg(flag).arg(value.to_string());
        }
        Ok(command)
    }

    /// It checks no token, so it listens on `host` alone if its version can.
    pub fn server(self, nic: &Port, host: Option<&str>, port: u16) -> Result<Command, Failure> {
        let help = help().ok_or_else(|| Failure::failed("it is not installed"))?;
        let mut command = self.command(nic, port)?;
        let host = host.filter(|_| help.contains("--bind_source_ip"));
        command.args(host.map(|host| format!("--bind_source_ip={host}")));
        Ok(command)
    }

    /// Runs the client.
    pub fn run(self, nic: &Port, host: &str, port: u16) -> Result<Ending, Failure> {
        let start = Instant::now();
        loop {
            let mut command = self.command(nic, port)?;
            command.arg(host);
            let limit = Duration::from_secs(self.seconds) + 6 * PATIENCE;
            let ending = Process::start(command)?.finish(Some(limit));
            let was_early = ending.log.iter().any(|line| line.contains("Couldn't connect"));
            if !was_early || start.elapsed() > PATIENCE {
                return Ok(ending);
            }
            std::thread::sleep(Duration::from_millis(200));
        }
    }

    /// The mean rate in the client's table, in GB/s. Its columns are the size, the iterations, the
    /// peak and the mean.
    pub fn rate_in(self, output: &str) -> Option<f64> {
        let rate = |line: &str| {
            let mut columns = line.split_whitespace();
            columns.next().filter(|size| size.parse() == Ok(self.size))?;
            columns.nth(2)?.parse::<f64>().ok()
        };
        let gigabits = output.lines().find_map(rate)?;
        (gigabits.is_finite() && gigabits > 0.0).then_some(gigabits / 8.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_mean_rate_is_read_from_the_row_of_the_size() {
        let output = " Mtu             : 4096[B]\n\
             #bytes     #iterations    BW peak[Gb/sec]    BW average[Gb/sec]   MsgRate[Mpps]\n \
             65536      748000           0.00               392.16 \t\t   0.747986\n";
        let rate = |size, output| Trial::new(size, Duration::ZERO).rate_in(output);
        assert_eq!(rate(65536, output), Some(49.02));
        assert_eq!(rate(4096, output), None);
        assert_eq!(rate(8, " 8 0 0.00 0.00 0.0"), None);
        assert_eq!(rate(8, " 8 0 0.00 inf"), None);
    }
}
