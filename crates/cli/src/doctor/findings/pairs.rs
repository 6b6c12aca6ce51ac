//! Findings about what reached what.

use super::Findings;
use super::Severity::{Error, Note, Warning};
use crate::doctor::pairs::{Matrix, Offered};

pub fn check(matrix: &Matrix, found: &mut Findings) {
    let reached = matrix.pairs.iter().filter(|pair| pair.reachable).count();
    if matrix.local.is_empty() || matrix.remote.is_empty() {
        let side = if matrix.local.is_empty() { "this" } else { "the other" };
        if reached == 0 {
            let fix = "look for a firewall, or an MTU that the path does not carry";
            found.add(Error, "The hosts connect, but a transfer over TCP fails.", fix);
        } else if matrix.local.len() + matrix.remote.len() > 0 {
            let message = format!("Only TCP was tried, as {side} host has no usable RDMA port.");
            found.add(Warning, message, format!("see the findings of {side} host"));
        }
        return;
    }
    let fix = "on RoCE, `ping -I LOCAL_INTERFACE -M do -s 4200 REMOTE_ADDRESS` must work, and UDP \
               port 4791 be open; on InfiniBand, both ports must be on one fabric and partition";
    if reached == 0 {
        return found.add(Error, "No port of this host reaches any port of the other.", fix);
    }
    let reaches = |name: &str, is_local: bool| {
        let mut good = matrix.pairs.iter().filter(|pair| pair.reachable);
        good.any(|pair| name == if is_local { &pair.local } else { &pair.remote })
    };
    let cut_off = |ports: &[Offered], is_local| {
        let names = ports.iter().filter(|port| port.selected).map(|port| port.name.as_str());
        names.filter(|name| !reaches(name, is_local)).collect::<Vec<_>>().join(", ")
    };
    let sides =
        [("this", cut_off(&matrix.local, true)), ("the other", cut_off(&matrix.remote, false))];
    for (side, ports) in sides.iter().filter(|(_, ports)| !ports.is_empty()) {
        found.add(Error, format!("On {side} host, no transfer gets through {ports}."), fix);
    }
    if reached < matrix.pairs.len() && sides.iter().all(|(_, ports)| ports.is_empty()) {
        let message = format!(
            "{reached} of {} pairs work, as on a fabric with separate rails.",
            matrix.pairs.len()
        );
        found.add(Note, message, "none is needed: ferrywire probes a pair before it uses it");
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::doctor::findings::Severity;
    use crate::doctor::pairs::Pair;

    /// The findings when, of all pairs of these ports, only `working` do.
    fn findings(
        local: &[&str],
        remote: &[&str],
        working: &[(&str, &str)],
    ) -> Vec<(Severity, String)> {
        let offered = |names: &[&str]| {
            let port = |name| json!({"name": name, "selected": true, "transport": "rc"});
            serde_json::from_value(names.iter().map(port).collect()).unwrap()
        };
        let pair = |(local, remote): (&str, &str)| Pair {
            local: local.into(),
            remote: remote.into(),
            reachable: working.contains(&(local, remote)),
            reason: String::new(),
        };
        let all = local.iter().flat_map(|&here| remote.iter().map(move |&there| (here, there)));
        let tcp = (local.is_empty() || remote.is_empty()).then_some(("tcp", "tcp"));
        let pairs = all.chain(tcp).map(pair).collect();
        let mut found = Findings::default();
        let (local, remote) = (offered(local), offered(remote));
        check(&Matrix { local, remote, pairs, sockets: Default::default() }, &mut found);
        found.0.into_iter().map(|finding| (finding.severity, finding.message)).collect()
    }

    #[test]
    fn a_port_that_reaches_nothing_is_named_with_its_host() {
        let message = "On the other host, no transfer gets through y.";
        let found = findings(&["a", "b"], &["x", "y"], &[("a", "x"), ("b", "x")]);
        assert_eq!(found, [(Error, message.into())]);
        let message = "No port of this host reaches any port of the other.";
        assert_eq!(findings(&["a"], &["x"], &[]), [(Error, message.into())]);
        assert_eq!(findings(&["a"], &["x"], &[("a", "x")]), []);
    }

    #[test]
    fn tcp_alone_is_a_warning_only_beside_a_host_with_rdma() {
        let message = "Only TCP was tried, as the other host has no usable RDMA port.";
        assert_eq!(findings(&["a"], &[], &[("tcp", "tcp")]), [(Warning, message.into())]);
        assert_eq!(findings(&[], &[], &[("tcp", "tcp")]), []);
        assert_eq!(findings(&[], &[], &[])[0].0, Error);
    }
}
