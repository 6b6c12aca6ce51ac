//! The report as a page.

use serde::Deserialize;
use serde_json::Value;

use super::document::{Report, Row, list};
use crate::bench::{number, size_text};

pub fn render(report: &Report) -> Vec<String> {
    let mut lines = vec![format!("ferrywire {}, {}", report.version, report.system)];
    let mut section = |title: &str, body: Vec<String>| {
        if !body.is_empty() {
            lines.extend([String::new(), title.to_owned()]);
            lines.extend(body.iter().map(|line| format!("  {line}").trim_end().to_owned()));
        }
    };
    let is_alone = report.listener_doctor.is_null();
    section(if is_alone { "This host" } else { "The connecting host" }, host(&report.doctor));
    section("The listening host", host(&report.listener_doctor));
    section("Pairs of ports", pairs(&report.doctor));
    section("Verify", verify(&report.verify));
    section("Bench", bench(&report.bench.results));
    section("Notes", report.notes.clone());
    section("Failures", report.failures.clone());
    let verdict = if report.failures.is_empty() { "Everything passed." } else { "FAILED" };
    lines.extend([String::new(), verdict.into()]);
    lines
}

/// A field of another command's document.
fn word(value: &Value) -> String {
    match value {
        Value::Null => "-".into(),
        Value::String(text) => text.clone(),
        Value::Array(all) => all.iter().map(word).collect::<Vec<_>>().join(", "),
        other => other.to_string(),
    }
}

fn host(doctor: &Value) -> Vec<String> {
    if doctor.is_null() {
        return Vec::new();
    }
    let [within, between] = ["within_host", "between_hosts"].map(|field| word(&doctor[field]));
    let mut lines = vec![format!("Transports: {within} within the host, {between} between hosts")];
    for port in list(&doctor["ports"]) {
        let [device, number, network, rate, mtu, gid, reason] =
            ["device", "port", "network", "gbit_per_s", "mtu", "gid_index", "reason"]
                .map(|field| word(&port[field]));
        let verdict = if port["selected"] == true { "used" } else { "not used" };
        lines.push(format!(
            "{device}:{number}: {network}, {rate} Gb/s, MTU {mtu}, GID {gid}; {verdict} ({reason})"
        ));
    }
    for gpu in list(&doctor["gpus"]) {
        let [name, ports, distance, dmabuf, module] =
            ["name", "ports", "distance", "dmabuf", "peer_memory_module"]
                .map(|field| word(&gpu[field]));
        lines.push(format!(
            "{name}: nearest ports [{ports}] ({distance}), dma-buf {dmabuf}, peer memory {module}"
        ));
    }
    for finding in list(&doctor["findings"]) {
        let [severity, message, fix] = ["severity", "message", "fix"].map(|it| word(&finding[it]));
        lines.push(format!("{severity}: {message} Fix: {fix}"));
    }
    lines
}

fn pairs(doctor: &Value) -> Vec<String> {
    let all = list(&doctor["pairs"]);
    let (good, bad): (Vec<_>, Vec<_>) = all.iter().partition(|pair| pair["reachable"] == true);
    let count = format!("{} of {} reach each other", good.len(), all.len());
    let failed = |pair: &Value| {
        let [local, remote, reason] = ["local", "remote", "reason"].map(|it| word(&pair[it]));
        format!("{local} to {remote}: {reason}")
    };
    (!all.is_empty()).then_some(count).into_iter().chain(bad.into_iter().map(failed)).collect()
}

fn verify(document: &Value) -> Vec<String> {
    let summary = ferrywire_verify::report::Report::deserialize(document).map(|it| it.summary());
    summary.unwrap_or_default().trim().lines().map(str::to_owned).collect()
}

fn bench(rows: &[Row]) -> Vec<String> {
    let line = |[transport, memory, op, size, rate, p50, link, peer, verified, ports]: [&str;
                    10]| {
        format!(
            "{transport:<10}{memory:<11}{op:<6}{size:>5}{rate:>9}{p50:>9}{link:>9}{peer:>16}  \
             {verified:<10}{ports}"
        )
    };
    let heading = [
        "transport",
        "memory",
        "op",
        "size",
        "GB/s",
        "p50 us",
        "of link",
        "of ib_write_bw",
        "verified",
        "ports",
    ];
    let of_row = |row: &Row| {
        let field = |name| row.measured.get(name).unwrap_or(&Value::Null);
        let figure = |name| field(name).as_f64().map_or("-".into(), number);
        let share =
            |share: Option<f64>| share.map_or("-".into(), |it| format!("{:.0}%", it * 100.0));
        line([
            &word(field("transport")),
            &word(field("memory")),
            &word(field("op")),
            &size_text(field("size").as_u64().unwrap_or(0)),
            &figure("gb_per_s"),
            &figure("p50_us"),
            &share(row.share_of_link),
            &share(row.share_of_ib_write_bw),
            if *field("verified") == true { "yes" } else { "NO" },
            &row.ports.as_ref().map(|ports| ports.join(" to ")).unwrap_or_default(),
        ])
    };
    let mismatches = rows.iter().filter_map(|row| row.measured.get("mismatch")?.as_str());
    let mismatches = mismatches.flat_map(str::lines).map(str::to_owned);
    let heading = (!rows.is_empty()).then(|| line(heading));
    heading.into_iter().chain(rows.iter().map(of_row)).chain(mismatches).collect()
}
