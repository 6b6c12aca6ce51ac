//! Sysfs trees to test against. The tests of `ferrywire doctor` use this file too.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use ferrywire_host::Host;
use serde_json::Value;

pub const EMPTY_GID: &str = "0000:0000:0000:0000:0000:0000:0000:0000";

fn recordings() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../host/tests/hosts")
}

fn read_record(file: &Path) -> Value {
    serde_json::from_slice(&fs::read(file).unwrap()).unwrap()
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().unwrap().iter()
}

fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

/// Every recorded host's name and record.
pub fn recorded_hosts() -> Vec<(String, Value)> {
    let files = fs::read_dir(recordings()).unwrap().map(|entry| entry.unwrap().path());
    let hosts: Vec<_> = files
        .filter(|file| file.extension().is_some_and(|extension| extension == "json"))
        .map(|file| {
            let name = file.file_stem().unwrap().to_str().unwrap().to_owned();
            (name, read_record(&file))
        })
        .collect();
    assert!(hosts.len() >= 15, "recordings are missing");
    hosts
}

/// Each port of a record: its device's name, its number, and what is expected of it.
pub fn expectations(record: &Value) -> Vec<(&str, u64, &Value)> {
    let mut ports = Vec::new();
    for device in list(&record["devices"]) {
        for port in list(&device["ports"]) {
            let name = device["name"].as_str().unwrap();
            ports.push((name, port["port"].as_u64().unwrap(), &port["expect"]));
        }
    }
    ports
}

pub struct Tree(tempfile::TempDir);

impl Tree {
    pub fn empty() -> Self {
        let tree = Self(tempfile::tempdir().unwrap());
        fs::create_dir(tree.path().join("class")).unwrap();
        tree
    }

    /// Lays out a recorded host as the kernel would.
    pub fn recorded(name: &str) -> Self {
        let tree = Self::empty();
        let record = read_record(&recordings().join(format!("{name}.json")));
        for (number, device) in list(&record["devices"]).enumerate() {
            let name = text(&device["name"]);
            tree.write(&format!("class/infiniband_verbs/uverbs{number}/ibdev"), &name);
            let folder = format!("class/infiniband/{name}");
            tree.write(&format!("{folder}/node_type"), &text(&device["node_type"]));
            tree.write(&format!("{folder}/device/numa_node"), &text(&device["numa_node"]));
            for port in list(&device["ports"]) {
                tree.lay_out_port(&format!("{folder}/ports/{}", port["port"]), port);
            }
        }
        tree
    }

    fn lay_out_port(&self, folder: &str, port: &Value) {
        let write =
            |attribute: &str, value: &str| self.write(&format!("{folder}/{attribute}"), value);
        for attribute in ["state", "phys_state", "link_layer", "rate", "lid"] {
            write(attribute, &text(&port[attribute]));
        }
        // Where the kernel answers a read with EINVAL, the file is left out.
        (0..16).for_each(|slot| write(&format!("gids/{slot}"), EMPTY_GID));
        for gid in list(&port["gids"]) {
            let slot = &gid["index"];
            write(&format!("gids/{slot}"), &text(&gid["gid"]));
            write(&format!("gid_attrs/types/{slot}"), &text(&gid["type"]));
            if let Some(netdev) = gid["netdev"].as_str() {
                write(&format!("gid_attrs/ndevs/{slot}"), netdev);
                self.write(&format!("class/net/{netdev}/mtu"), "1500");
            }
        }
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn host(&self) -> Host {
        Host::read(self.path())
    }

    pub fn write(&self, attribute: &str, value: &str) {
        fs::write(self.with_parent(attribute), format!("{value}\n")).unwrap();
    }

    /// Writes an attribute of a device's first port.
    pub fn write_port(&self, device: &str, attribute: &str, value: &str) {
        self.write(&format!("class/infiniband/{device}/ports/1/{attribute}"), value);
    }

    /// Puts a link at `place`, over whatever was there.
    pub fn link(&self, place: &str, target: &str) {
        let place = self.with_parent(place);
        let target = self.path().join(target);
        let _ = fs::remove_dir_all(&place);
        fs::create_dir_all(&target).unwrap();
        symlink(target, place).unwrap();
    }

    /// Adds a PCI device below bridges, as in `pci0000:00/0000:00:01.0/0000:1b:00.0`.
    pub fn add_pci(&self, path: &str, numa_node: &str) {
        self.write(&format!("devices/{path}/numa_node"), numa_node);
        let address = path.rsplit('/').next().unwrap();
        self.link(&format!("bus/pci/devices/{address}"), &format!("devices/{path}"));
    }

    pub fn place_nic(&self, device: &str, path: &str, numa_node: &str) {
        self.add_pci(path, numa_node);
        self.link(&format!("class/infiniband/{device}/device"), &format!("devices/{path}"));
    }

    fn with_parent(&self, relative: &str) -> PathBuf {
        let path = self.path().join(relative);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }
}
