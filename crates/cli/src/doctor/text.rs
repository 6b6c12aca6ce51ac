//! The report as text of at most 80 columns, alike on a terminal and in a pipe.

use ferrywire_host::text::printable;

use super::findings::Severity;
use super::pairs::Sockets;
use super::report::{Report, Variable};

const WIDTH: usize = 80;
/// The failed pairs to explain. The rest are in the JSON.
const MOST_REASONS: usize = 4;

pub fn render(report: &Report) -> Vec<String> {
    let mut page = Page::default();
    ports(report, &mut page);
    gpus(report, &mut page);
    lists(report, &mut page);
    variables(report, &mut page);
    transports(report, &mut page);
    sockets(report, &mut page);
    pairs(report, &mut page);
    findings(report, &mut page);
    verdict(report, &mut page);
    page.0
}

fn ports(report: &Report, page: &mut Page) {
    page.heading("Ports");
    if report.ports.is_empty() {
        return page.wrap("  ", "This host has no RDMA device.");
    }
    let or_dash = |number: Option<u32>| number.map_or("-".into(), |number| number.to_string());
    let header =
        ["PORT", "STATE", "NETWORK", "Gb/s", "MTU", "NUMA", "GID", "USED"].map(String::from);
    let rows = report.ports.iter().map(|port| {
        vec![
            format!("{}:{}", port.device, port.port),
            port.state.to_lowercase(),
            port.network.clone(),
            port.gbit_per_s.to_string(),
            or_dash(port.mtu),
            or_dash(port.numa_node),
            or_dash(port.gid_index),
            yes_or_no(port.selected).into(),
        ]
    });
    let mut lines = table(std::iter::once(header.to_vec()).chain(rows).collect()).into_iter();
    page.0.extend(lines.next());
    for (line, port) in lines.zip(&report.ports) {
        page.0.push(line);
        let gid = port.gid.as_ref().filter(|_| port.selected).map(|gid| format!("{gid}: "));
        page.wrap("    ", &format!("{}{}", gid.unwrap_or_default(), port.reason));
    }
}

fn gpus(report: &Report, page: &mut Page) {
    if !report.gpus.is_empty() {
        page.heading("GPUs");
    }
    for gpu in &report.gpus {
        let place = gpu.pci_address.as_deref().unwrap_or("an unknown PCI address");
        page.wrap("  ", &format!("{} at {place}", gpu.name));
        let Some(distance) = &gpu.distance else {
            page.wrap(
                "    ",
                "uses no NIC: IPC on this host, staged through host memory elsewhere",
            );
            continue;
        };
        page.wrap("    ", &format!("uses {} ({distance})", gpu.ports.join(", ")));
        let dmabuf = gpu.dmabuf.map_or("unknown", yes_or_no);
        let module = gpu.peer_memory_module.as_deref().unwrap_or("no module");
        page.wrap("    ", &format!("dma-buf: {dmabuf}; peer memory: {module}"));
    }
}

fn lists(report: &Report, page: &mut Page) {
    if !report.lists.is_empty() {
        page.heading("Device lists");
    }
    for list in &report.lists {
        page.wrap("  ", &format!("{}={}", list.setting, list.value));
        let selects =
            if list.selects.is_empty() { "nothing".into() } else { list.selects.join(", ") };
        page.wrap("    ", &format!("selects {selects} for {}", list.applies_to));
    }
}

fn variables(report: &Report, page: &mut Page) {
    for alike in report.variables.chunk_by(|a, b| a.applies_to == b.applies_to) {
        page.heading(&format!("Settings for {}", alike[0].applies_to));
        for variable in alike {
            let Variable { setting, value, source, .. } = variable;
            page.wrap("  ", &format!("{setting} is {value}, from {source}"));
        }
    }
}

fn transports(report: &Report, page: &mut Page) {
    page.heading("Transports");
    for transport in &report.transports {
        let words = match (transport.works, transport.tried) {
            (true, true) => "yes".into(),
            (true, false) => "yes, if named".into(),
            (false, _) => format!("no: {}", transport.reason),
        };
        page.wrap(&format!("  {:<11}", transport.name), &words);
    }
}

fn sockets(report: &Report, page: &mut Page) {
    let state = |encrypted| if encrypted { "encrypted" } else { "not encrypted" };
    page.heading("Sockets");
    let between = state(report.encrypt);
    page.wrap("  ", &format!("Between hosts they are {between}. RDMA traffic is always in clear."));
    if let Some(Sockets { flows, encrypted }) = report.sockets {
        let plural = if flows == 1 { "" } else { "s" };
        page.wrap(
            "  ",
            &format!("To the other doctor: {flows} flow{plural}, {}.", state(encrypted)),
        );
    }
}

fn pairs(report: &Report, page: &mut Page) {
    let Some(first) = report.pairs.first() else { return };
    page.heading("Pairs (rows are this host's ports, columns the other's)");
    let rows: Vec<_> = report.pairs.chunk_by(|a, b| a.local == b.local).collect();
    let widest = |name: fn(&super::pairs::Pair) -> &str| {
        report.pairs.iter().map(|pair| name(pair).len() + 2).max().unwrap_or_default()
    };
    let room = WIDTH.saturating_sub(widest(|pair| &pair.local));
    let fit = (room / widest(|pair| &pair.remote).max(5)).max(1);
    let count = report.pairs.iter().filter(|pair| pair.local == first.local).count();
    for start in (0..count).step_by(fit) {
        let line = |label: &str, row: &[super::pairs::Pair], is_header: bool| {
            let cells = row.iter().skip(start).take(fit).map(|pair| match is_header {
                true => pair.remote.clone(),
                false => yes_or_no(pair.reachable).into(),
            });
            std::iter::once(label.to_owned()).chain(cells).collect()
        };
        let body = rows.iter().map(|row| line(&row[0].local, row, false));
        page.0.extend(table(std::iter::once(line("", rows[0], true)).chain(body).collect()));
    }
    // A port that reaches nothing matters more than a pair that crosses rails.
    let mut failed: Vec<_> = report.pairs.iter().filter(|pair| !pair.reachable).collect();
    failed
        .sort_by_key(|it| report.pairs.iter().any(|pair| pair.reachable && pair.local == it.local));
    for pair in failed.iter().take(MOST_REASONS) {
        page.wrap("  ", &format!("{} to {}:", pair.local, pair.remote));
        page.wrap("    ", &pair.reason);
    }
    if failed.len() > MOST_REASONS {
        page.wrap("  ", &format!("--json gives the reasons for all {}.", failed.len()));
    }
}

fn findings(report: &Report, page: &mut Page) {
    if !report.findings.is_empty() {
        page.heading("Findings");
    }
    for finding in &report.findings {
        page.wrap(&format!("  {:<9}", label(finding.severity)), &finding.message);
        page.wrap(&format!("{:11}Fix: ", ""), &finding.fix);
    }
}

fn verdict(report: &Report, page: &mut Page) {
    let counted = [Severity::Error, Severity::Warning].into_iter().filter_map(|severity| {
        let count = report.count(severity);
        (count > 0)
            .then(|| format!("{count} {}{}", label(severity), if count > 1 { "s" } else { "" }))
    });
    let counts = Some(counted.collect::<Vec<_>>().join(", ")).filter(|counts| !counts.is_empty());
    let uses = match (report.within_host, report.between_hosts) {
        (Some(near), Some(far)) => {
            format!("ferrywire uses {near} on this host and {far} to others")
        }
        (Some(near), None) => format!("ferrywire uses {near} on this host and reaches no other"),
        (None, _) => "ferrywire cannot start with these settings".into(),
    };
    page.0.push(String::new());
    page.wrap("", &format!("{}: {uses}.", counts.as_deref().unwrap_or("Healthy")));
}

fn label(severity: Severity) -> &'static str {
    match severity {
        Severity::Error => "error",
        Severity::Warning => "warning",
        Severity::Note => "note",
    }
}

fn yes_or_no(yes: bool) -> &'static str {
    if yes { "yes" } else { "no" }
}

fn table(mut rows: Vec<Vec<String>>) -> Vec<String> {
    rows.iter_mut().flatten().for_each(|cell| *cell = printable(cell));
    let width = |column| rows.iter().filter_map(|row| row.get(column)).map(String::len).max();
    let line = |row: &Vec<String>| {
        let cells = row.iter().enumerate();
        let padded = cells.map(|(at, cell)| format!("  {cell:<0$}", width(at).unwrap_or(0)));
        padded.collect::<String>().trim_end().to_owned()
    };
    rows.iter().map(line).collect()
}

#[derive(Default)]
struct Page(Vec<String>);

impl Page {
    fn heading(&mut self, title: &str) {
        if !self.0.is_empty() {
            self.0.push(String::new());
        }
        self.0.push(title.into());
    }

    /// Fills lines after `lead`, and indents the later ones as far.
    fn wrap(&mut self, lead: &str, text: &str) {
        let mut line = String::new();
        let room = WIDTH - lead.len();
        let mut lines = Vec::new();
        let text = printable(text);
        for piece in pieces(&text, room) {
            if !line.is_empty()
                && line.trim_end().chars().count() + piece.trim_end().chars().count() >= room
            {
                lines.push(std::mem::take(&mut line));
            }
            line += piece;
        }
        lines.push(line);
        let indent = " ".repeat(lead.len());
        let leads = std::iter::once(lead).chain(std::iter::repeat(indent.as_str()));
        self.0.extend(leads.zip(lines).map(|(lead, line)| format!("{lead}{}", line.trim_end())));
    }
}

/// The places where a line may end. A command in backticks stays whole, to be copied, if it fits.
fn pieces(text: &str, room: usize) -> Vec<&str> {
    let mut in_command = false;
    let words = text.split_inclusive(|c| {
        in_command ^= c == '`';
        c == ' ' && !in_command
    });
    let split = |marks: &'static [char]| {
        move |word| {
            let is_long = str::trim_end(word).chars().count() > room;
            str::split_inclusive(word, move |c| is_long && marks.contains(&c))
        }
    };
    words.flat_map(split(&[' '])).flat_map(split(&[',', '/'])).collect()
}
