//! Builds the software NIC under the names of libibverbs and libmlx5, and lays out its sysfs trees.

use std::path::{Path, PathBuf};
use std::{env, fs};

fn main() {
    println!("cargo::rerun-if-changed=nic");
    let out = PathBuf::from(env::var_os("OUT_DIR").unwrap());
    let _ = fs::remove_dir_all(out.join("sys-pci"));
    for index in 0..2 {
        lay_out(&out.join("sys/class"), index);
        lay_out(&out.join("sys-pci/class"), index);
        lay_out_bus(&out.join("sys-pci"), index);
    }

    let mut compiler = cc::Build::new().get_compiler().to_command();
    compiler.args(["-shared", "-D_GNU_SOURCE", "-Wall", "-Wno-unused-parameter", "-Wl,-Bsymbolic"]);
    compiler.args(
        [
            "verbs.c",
            "domains.c",
            "queues.c",
            "wire.c",
            "atomics.c",
            "bus.c",
            "gpu.c",
            "reference.c",
        ]
        .map(|file| Path::new("nic").join(file)),
    );
    let built = compiler
        .args(["-pthread", "-ldl", "-o"])
        .arg(out.join("libibverbs.so.1"))
        .output()
        .unwrap();
    if !built.status.success() {
        let errors = String::from_utf8_lossy(&built.stderr);
        assert!(errors.contains("infiniband/mlx5dv.h: No such file"), "{errors}");
        // Only tests need it, and they say so. A path that is never there makes cargo try again.
        println!("cargo::rerun-if-changed=libibverbs-dev");
        return;
    }
    // One file under both names is loaded once.
    let _ = fs::remove_file(out.join("libmlx5.so.1"));
    std::os::unix::fs::symlink("libibverbs.so.1", out.join("libmlx5.so.1")).unwrap();
}

fn lay_out(classes: &Path, index: u8) {
    let device = format!("infiniband/mlx5_{index}");
    let number = index + 1;
    for (file, text) in [
        (format!("infiniband_verbs/uverbs{index}/ibdev"), format!("mlx5_{index}")),
        (format!("{device}/node_type"), "1: CA".into()),
        (format!("{device}/ports/1/state"), "4: ACTIVE".into()),
        (format!("{device}/ports/1/phys_state"), "5: LinkUp".into()),
        (format!("{device}/ports/1/link_layer"), "InfiniBand".into()),
        (format!("{device}/ports/1/rate"), "100 Gb/sec (4X EDR)".into()),
        (format!("{device}/ports/1/lid"), format!("{number:#x}")),
        (
            format!("{device}/ports/1/gids/0"),
            format!("fe80:0000:0000:0000:0000:0000:0000:{number:04x}"),
        ),
    ] {
        let path = classes.join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text + "\n").unwrap();
    }
}

/// The NIC hangs from a host bridge of its own. A stand-in GPU, and the NIC's second device that
/// `gpu.c` names, share a switch below another.
fn lay_out_bus(root: &Path, index: u8) {
    let bus = [1, 9][usize::from(index)];
    let switch = format!("devices/pci0000:{bus}a/0000:{bus}a:00.0");
    let nic = format!("devices/pci0000:0{index}/0000:0{index}:00.0");
    let gpu = format!("{switch}/0000:{bus}a:01.0/0000:{bus}b:00.0");
    for device in [&nic, &gpu, &format!("{switch}/0000:{bus}a:02.0/0000:{bus}c:00.0")] {
        fs::create_dir_all(root.join(device)).unwrap();
        fs::write(root.join(device).join("numa_node"), "0\n").unwrap();
    }
    for (link, target) in [
        (format!("class/infiniband/mlx5_{index}/device"), nic.as_str()),
        (format!("{nic}/driver"), "bus/pci/drivers/mlx5_core"),
        (format!("bus/pci/devices/0000:{bus}b:00.0"), &gpu),
    ] {
        fs::create_dir_all(root.join(target)).unwrap();
        fs::create_dir_all(root.join(&link).parent().unwrap()).unwrap();
        std::os::unix::fs::symlink(root.join(target), root.join(link)).unwrap();
    }
}
