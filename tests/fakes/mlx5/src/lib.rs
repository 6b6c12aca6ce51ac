//! A software ConnectX. Internal to ferrywire: for tests only.
//!
//! It is written in C against rdma-core's `mlx5dv.h`. A thread watches the doorbells, consumes the
//! real queue memory and writes real completion entries; a breach of the rules aborts the process.
//! `mlx5_0` has completion entries of 64 bytes and `mlx5_1` of 128. They reach every such NIC in
//! the network namespace, and the memory of a stand-in GPU by dma-buf.
//!
//! | Variable | Effect |
//! | --- | --- |
//! | `TEST_NIC_ATOMICS=0` | The NICs have no atomics. |
//! | `TEST_NIC_MASKED_ATOMICS=0` | They have only the plain ones. |
//! | `TEST_NIC_OWN_DOORBELLS=0` | They have no doorbell left for a thread domain. |
//! | `TEST_NIC_DATA_DIRECT=1` | `mlx5_N` has a second device beside GPU N, in [`sysfs_with_pci`]. |

use std::path::{Path, PathBuf};

const FOLDER: &str = env!("OUT_DIR");

/// The library, which stands in for both libibverbs and libmlx5.
pub fn library() -> PathBuf {
    let path = Path::new(FOLDER).join("libibverbs.so.1");
    assert!(path.exists(), "the software NIC needs rdma-core's headers (Debian: libibverbs-dev)");
    path
}

/// The variables with which a process finds these NICs, and no others.
pub fn environment() -> [(&'static str, String); 2] {
    library();
    let inherited = std::env::var("LD_LIBRARY_PATH").map(|path| format!(":{path}"));
    [
        ("LD_LIBRARY_PATH", FOLDER.to_owned() + &inherited.unwrap_or_default()),
        ("FERRYWIRE_SYSFS", format!("{FOLDER}/sys")),
    ]
}

/// Another `FERRYWIRE_SYSFS`, in which they are PCI devices, and so get relaxed ordering.
pub fn sysfs_with_pci() -> String {
    format!("{FOLDER}/sys-pci")
}
