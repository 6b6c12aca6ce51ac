//! Builds the software NIC under the names of libibverbs and libmlx5, and lays out its sysfs tree.

use std::path::{Path, PathBuf};
use std::{env, fs};

fn main() {
    println!("cargo::rerun-if-changed=nic");
    let out = PathBuf::from(env::var_os("OUT_DIR").unwrap());
    (0..2).for_each(|index| lay_out(&out.join("sys/class"), index));

    let mut compiler = cc::Build::new().get_compiler().to_command();
    compiler.args(["-shared", "-D_GNU_SOURCE", "-Wall", "-Wno-unused-parameter", "-Wl,-Bsymbolic"]);
    compiler.args(
        ["verbs.c", "queues.c", "wire.c", "reference.c"].map(|file| Path::new("nic").join(file)),
    );
    let built =
        compiler.args(["-pthread", "-o"]).arg(out.join("libibverbs.so.1")).output().unwrap();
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
