//! The one pair of ports that a sweep uses, so that its figures have one link to be compared with.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::document::list;

/// As `doctor` lists it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Port {
    pub device: String,
    pub port: u8,
    pub gid_index: u32,
    pub gbit_per_s: f64,
}

impl Port {
    pub fn name(&self) -> String {
        format!("{}:{}", self.device, self.port)
    }
}

/// The selected ports of a host or, for GPU memory, those of them that are nearest its first GPU.
fn candidates(doctor: &Value, for_gpu: bool) -> Vec<Port> {
    let selected = list(&doctor["ports"]).iter().filter(|port| port["selected"] == true);
    let nearest = list(&doctor["gpus"][0]["ports"]);
    (selected.filter_map(|port| Port::deserialize(port).ok()))
        .filter(|port| !for_gpu || nearest.contains(&port.name().into()))
        .collect()
}

/// On one host, a port that talks to itself.
pub fn within(doctor: &Value, for_gpu: bool) -> Option<[Port; 2]> {
    candidates(doctor, for_gpu).first().map(|port| [port.clone(), port.clone()])
}

/// The first pair of candidates that `ours` has found to reach each other.
pub fn between(ours: &Value, theirs: &Value, for_gpu: bool) -> Option<[Port; 2]> {
    let (local, remote) = (candidates(ours, for_gpu), candidates(theirs, for_gpu));
    let named = |ports: &[Port], name: &Value| ports.iter().find(|it| *name == it.name()).cloned();
    (list(&ours["pairs"]).iter().filter(|pair| pair["reachable"] == true))
        .find_map(|pair| Some([named(&local, &pair["local"])?, named(&remote, &pair["remote"])?]))
}

/// In GB/s, unless a port does not tell.
pub fn link_rate([here, there]: &[Port; 2]) -> Option<f64> {
    Some(here.gbit_per_s.min(there.gbit_per_s) / 8.0).filter(|&rate| rate > 0.0)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn host(beside_gpu: &str, gbit_per_s: f64) -> Value {
        let port = |(device, selected)| json!({"device": device, "port": 1, "gid_index": 3, "selected": selected, "gbit_per_s": gbit_per_s});
        let ports = [("slow", false), ("a", true), ("b", true)].map(port);
        let pair = |(local, remote, reachable)| json!({"local": local, "remote": remote, "reachable": reachable});
        let pairs = [
            ("slow:1", "slow:1", true),
            ("a:1", "a:1", false),
            ("a:1", "b:1", true),
            ("b:1", "a:1", true),
        ];
        json!({"ports": ports, "gpus": [{"ports": [beside_gpu]}], "pairs": pairs.map(pair)})
    }

    #[test]
    fn a_sweep_takes_selected_ports_that_reach_each_other_and_are_near_its_memory() {
        let names = |pair: Option<[Port; 2]>| pair.map(|pair| pair.map(|it| it.device).concat());
        let (ours, theirs) = (host("b:1", 400.0), host("a:1", 200.0));
        assert_eq!(names(between(&ours, &theirs, false)).unwrap(), "ab");
        assert_eq!(names(between(&ours, &theirs, true)).unwrap(), "ba");
        assert_eq!(names(between(&theirs, &theirs, true)), None);
        assert_eq!(names(within(&ours, true)).unwrap(), "bb");
        assert_eq!(names(within(&Value::Null, false)), None);
        assert_eq!(link_rate(&between(&ours, &theirs, false).unwrap()), Some(25.0));
    }
}
