//! Running the steps in turn. One that fails is recorded, and the rest still run.

use std::collections::BTreeMap;
use std::process::Command;
use std::time::Duration;

use ferrywire_host::text::join_address;
use serde_json::{Map, Value};

use super::document::{Report, Row, list};
use super::partner::Partner;
use super::perftest::{self, Trial};
use super::ports::{self, Port};
use super::process::{Ending, Process};
use super::steps::{self, Server};
use crate::{Failure, output};

/// Below this, `bench` times single requests, and `ib_write_bw` a full queue.
const LEAST_COMPARED: u64 = 1024;

pub struct Plan {
    pub sizes: Vec<u64>,
    pub seconds: Duration,
    pub filter: String,
}

struct Survey<'a> {
    plan: &'a Plan,
    partner: Partner,
    report: Report,
    /// What `ib_write_bw` reached, by the ports' names and the size.
    references: BTreeMap<([String; 2], u64), Option<f64>>,
}

pub fn take(partner: Partner, plan: &Plan) -> Report {
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    let report = Report {
        version: env!("CARGO_PKG_VERSION").into(),
        system: format!("Linux {} on {}", release.trim(), std::env::consts::ARCH),
        ..Report::default()
    };
    let mut survey = Survey { plan, partner, report, references: BTreeMap::new() };
    survey.step("doctor", Survey::doctor);
    survey.step("verify", Survey::verify);
    survey.sweeps("registered");
    if survey.has_gpus() {
        survey.sweeps("gpu");
    } else {
        survey.report.note("GPU memory was not measured, as a host has no GPU".into());
    }
    survey.partner.finish(&survey.report);
    survey.report
}

fn run(command: Command) -> Result<Ending, Failure> {
    Ok(Process::start(command)?.finish(None))
}

impl Survey<'_> {
    fn step(&mut self, name: &str, work: impl FnOnce(&mut Self) -> Result<(), Failure>) {
        output::note(format_args!("Running {name}"));
        if let Err(failure) = work(self) {
            self.report.failures.push(format!("{name}: {failure}"));
        }
    }

    /// Records how a process ended, and gives its document.
    fn record(&mut self, name: &str, ending: Ending) -> Value {
        let document = serde_json::from_str(&ending.output).unwrap_or(Value::Null);
        match ending.fault {
            Some(_) if !document.is_null() => {
                self.report.failures.push(format!("{name} has found a failure"));
            }
            Some(fault) => {
                self.report.failures.push(format!("{name}: {fault}: {}", ending.log.join(" ")));
            }
            None => {}
        }
        for (_, warning) in ending.log.iter().filter_map(|line| line.split_once(" WARN ")) {
            self.report.note(format!("{name}: {warning}"));
        }
        document
    }

    /// Has the partner start a server, and gives its address.
    fn start(&mut self, server: Server) -> Result<String, Failure> {
        let port = self.partner.start(server)?;
        Ok(join_address(&self.partner.host, port))
    }

    fn doctor(&mut self) -> Result<(), Failure> {
        let mut command = steps::doctor()?;
        let address = (!self.partner.is_here()).then(|| self.start(Server::Doctor));
        if let Some(Ok(address)) = &address {
            command.arg("--connect").arg(address);
        }
        self.report.doctor = self.record("doctor", run(command)?);
        if address.transpose()?.is_some() {
            let ending = self.partner.collect()?;
            self.report.listener_doctor = self.record("the listening host's doctor", ending);
        }
        Ok(())
    }

    fn verify(&mut self) -> Result<(), Failure> {
        let filter = &self.plan.filter;
        let ending = if self.partner.is_here() {
            run(steps::verify(filter)?)?
        } else {
            let host = self.partner.host.clone();
            let root = self.start(Server::Verify { filter: filter.clone(), host })?;
            // Only rank 0 prints a document, which also tells of the other's failures.
            let ours = run(steps::verify_as_rank(filter, 1, &root)?)?;
            let mut theirs = self.partner.collect()?;
            theirs.log.extend(ours.log);
            Ending { fault: theirs.fault.or(ours.fault), ..theirs }
        };
        self.report.verify = self.record("verify", ending);
        Ok(())
    }

    fn has_gpus(&self) -> bool {
        let has_one = |doctor: &Value| !list(&doctor["gpus"]).is_empty();
        let Report { doctor, listener_doctor, .. } = &self.report;
        has_one(doctor) && (self.partner.is_here() || has_one(listener_doctor))
    }

    /// Two hosts take the automatic choice. One also takes what it would use to reach another.
    fn sweeps(&mut self, memory: &str) {
        let Report { doctor, listener_doctor, .. } = &self.report;
        let for_gpu = memory == "gpu";
        let mut sweeps = Vec::new();
        if self.partner.is_here() {
            for choice in ["within_host", "between_hosts"] {
                let transport = doctor[choice].as_str().map(str::to_owned);
                sweeps.extend(transport.map(|it| (Some(it), ports::within(doctor, for_gpu))));
            }
            sweeps.dedup();
        } else {
            sweeps.push((None, ports::between(doctor, listener_doctor, for_gpu)));
        }
        for (transport, ports) in sweeps {
            let over = transport.as_ref().map(|it| format!(" over {it}")).unwrap_or_default();
            let name = format!("bench on {memory} memory{over}");
            self.step(&name, |this| this.sweep(&name, memory, transport, ports));
        }
    }

    fn sweep(
        &mut self,
        name: &str,
        memory: &str,
        transport: Option<String>,
        ports: Option<[Port; 2]>,
    ) -> Result<(), Failure> {
        let sizes: Vec<_> = self.plan.sizes.iter().map(u64::to_string).collect();
        let mut command = steps::bench(ports.as_ref().map(|[here, _]| here))?;
        command.args(["--op=write,read", "--pool=64M", "--memory", memory]);
        command.arg(format!("--size={}", sizes.join(",")));
        command.arg(format!("--seconds={}", self.plan.seconds.as_secs_f64()));
        command.args(transport.map(|transport| format!("--transport={transport}")));
        if !self.partner.is_here() {
            let port = ports.as_ref().map(|[_, there]| there.clone());
            command.arg("--connect").arg(self.start(Server::Bench { port })?);
        }
        let document = self.record(name, run(command)?);
        for measured in list(&document["results"]).iter().filter_map(Value::as_object) {
            let row = self.compare(measured.clone(), ports.as_ref());
            self.report.bench.results.push(row);
        }
        Ok(())
    }

    fn compare(&mut self, measured: Map<String, Value>, ports: Option<&[Port; 2]>) -> Row {
        let transport = measured.get("transport").and_then(Value::as_str);
        let ports = ports.filter(|_| !matches!(transport, Some("shm" | "tcp")));
        let size = measured.get("size").and_then(Value::as_u64);
        let size = size.filter(|&size| size >= LEAST_COMPARED && transport != Some("libfabric"));
        let link = ports.and_then(ports::link_rate);
        let reference = ports.zip(size).and_then(|(ports, size)| self.reference(ports, size));
        let rate = measured.get("gb_per_s").and_then(Value::as_f64);
        let share_of = |whole: Option<f64>| Some(rate? / whole?);
        Row {
            measured,
            ports: ports.map(|ports| ports.each_ref().map(Port::name)),
            link_gb_per_s: link,
            share_of_link: share_of(link),
            ib_write_bw_gb_per_s: reference,
            share_of_ib_write_bw: share_of(reference),
        }
    }

    /// Its trouble is no failure of ferrywire's, so it is only noted.
    fn reference(&mut self, ports: &[Port; 2], size: u64) -> Option<f64> {
        let key = (ports.each_ref().map(Port::name), size);
        if let Some(&known) = self.references.get(&key) {
            return known;
        }
        let rate = self.run_perftest(ports, size);
        let rate = rate.map_err(|why| self.report.note(format!("ib_write_bw: {why}"))).ok();
        self.references.insert(key, rate);
        rate
    }

    fn run_perftest(&mut self, [here, there]: &[Port; 2], size: u64) -> Result<f64, Failure> {
        perftest::help()
            .ok_or_else(|| Failure::failed("it is not installed (package perftest)"))?;
        output::note(format_args!("Running ib_write_bw with {size} bytes"));
        let trial = Trial::new(size, self.plan.seconds);
        let port = self.partner.start(Server::Perftest { port: there.clone(), trial })?;
        let ending = trial.run(here, &self.partner.host, port)?;
        (trial.rate_in(&ending.output))
            .ok_or_else(|| Failure::failed(format!("it gave no rate: {}", ending.log.join(" "))))
    }
}
