//! Builds the simulated library, and lays out the sysfs tree of its NICs.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{env, fs};

/// The first digit of each PCI bus with a switch. The stand-in GPUs are below the first three.
const BUSES: [char; 4] = ['1', '9', 'd', 'e'];

fn main() {
    println!("cargo::rerun-if-changed=library");
    let out = PathBuf::from(env::var_os("OUT_DIR").unwrap());
    let _ = fs::remove_dir_all(out.join("sys"));
    for (switch, bus) in BUSES.into_iter().enumerate() {
        lay_out(&out.join("sys"), switch, bus);
    }

    let mut compiler = cc::Build::new().get_compiler().to_command();
    compiler.args(["-shared", "-Wall", "-Wno-unused-parameter", "-Wno-missing-field-initializers"]);
    let sources = ["info.c", "objects.c", "memory.c", "queue.c", "wire.c"];
    compiler.args(sources.map(|file| Path::new("library").join(file)));
    compiler.args(["-Wl,-Bsymbolic", "-pthread", "-ldl", "-o"]).arg(out.join("libfabric.so.1"));
    let built = compiler.output().unwrap();
    if !built.status.success() {
        let errors = String::from_utf8_lossy(&built.stderr);
        assert!(errors.contains("rdma/fi_cm.h: No such file"), "{errors}");
        // Only tests need it, and they say so. A path that is never there makes cargo try again.
        println!("cargo::rerun-if-changed=libfabric-dev");
    }
}

/// A switch with a GPU and two NICs. The first two switches are on one NUMA node.
fn lay_out(root: &Path, switch: usize, bus: char) {
    let link = |name: String, target: &Path| {
        fs::create_dir_all(target).unwrap();
        fs::create_dir_all(root.join(&name).parent().unwrap()).unwrap();
        symlink(target, root.join(name)).unwrap();
    };
    let device = |slot: usize, address: &str| {
        let upstream = format!("devices/pci0000:{bus}a/0000:{bus}a:00.0");
        let directory = root.join(format!("{upstream}/0000:{bus}a:0{slot}.0/{address}"));
        link(format!("bus/pci/devices/{address}"), &directory);
        fs::write(directory.join("numa_node"), format!("{}\n", switch / 2)).unwrap();
        directory
    };
    device(1, &format!("0000:{bus}b:00.0"));
    for (index, digit) in ['c', 'd'].into_iter().enumerate() {
        let number = 2 * switch + index;
        let directory = device(2 + index, &format!("0000:{bus}{digit}:00.0"));
        symlink("../drivers/efa", directory.join("driver")).unwrap();
        link(format!("class/cxi/cxi{number}/device"), &directory);
        let nic = format!("class/infiniband/simulated{number}");
        link(format!("{nic}/device"), &directory);
        fs::create_dir_all(root.join(&nic).join("ports/1/gids")).unwrap();
        for (file, text) in [
            ("node_type", "7: unspecified"),
            ("ports/1/state", "4: ACTIVE"),
            ("ports/1/phys_state", "5: LinkUp"),
            ("ports/1/link_layer", "Unknown"),
            ("ports/1/rate", "100 Gb/sec (4X EDR)"),
            ("ports/1/gids/0", &format!("fe80:0000:0000:0000:0000:0000:0001:{number:04x}")),
        ] {
            fs::write(root.join(&nic).join(file), format!("{text}\n")).unwrap();
        }
    }
}
