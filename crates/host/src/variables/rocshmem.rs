//! The variables of the rocSHMEM library. It also reads `ROCSHMEM_HCA_LIST`, as OpenSHMEM does.

use super::Grammar::{Choice, Duration, Flag, HeapSize, Number, Text};
use super::{Ecosystem, Variable};
use crate::text::Dialect::Own;

pub static ROCSHMEM: Ecosystem = Ecosystem {
    reader: "rocSHMEM",
    variables: &[
        Variable::new("ROCSHMEM_HEAP_SIZE", HeapSize, "The size of the heap: 1G by default."),
        Variable::new(
            "ROCSHMEM_MAX_NUM_CONTEXTS",
            Number(Own, 1, 1024),
            "The contexts that workgroups share, besides the default one: 32 by default.",
        ),
        Variable::new(
            "ROCSHMEM_BACKEND",
            Choice(&["auto", "ipc", "ro", "gda"]),
            "The [route](rocshmem.md#routes) to other ranks: mapped heaps, the proxy, or mlx5.",
        ),
        Variable::new("ROCSHMEM_DISABLE_MIXED_IPC", Flag, "Kernels map no other rank's heap."),
        Variable::new(
            "ROCSHMEM_BOOTSTRAP_SOCKET_IFNAME",
            Text,
            "The interface to listen on, as for `NCCL_SOCKET_IFNAME`.",
        )
        .taking("a list of interfaces"),
        Variable::new("ROCSHMEM_USE_IB_HCA", Text, "The one NIC to use.").feeds("devices"),
        Variable::new("ROCSHMEM_GDA_TRAFFIC_CLASS", Number(Own, 0, 255), "").feeds("traffic_class"),
        Variable::new(
            "FERRYWIRE_HEAP",
            Choice(&["auto", "gpu", "pinned", "host"]),
            "Where the heap is. `host` uses no GPU, for kernels that run on a CPU.",
        ),
        Variable::new(
            "FERRYWIRE_KERNEL_TIMEOUT",
            Duration,
            "The longest wait inside a kernel: 600 s by default.",
        ),
    ],
};
