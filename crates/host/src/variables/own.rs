//! ferrywire's own variables: one for each engine setting, and those of the whole process.

use super::Grammar::{Address, Choice, Duration, Flag, List, Number, Size, Text};
use super::{Ecosystem, Variable};
use crate::text::Dialect::Own;

pub static ENGINE: Ecosystem = Ecosystem {
    reader: "every engine",
    variables: &[
        Variable::new("FERRYWIRE_LISTEN", List, "Where to listen: `127.0.0.1:0` by default. A host alone takes any free port. A wildcard or a comma-separated list gives TCP several [rails](transports.md#rails-and-failover).")
            .taking("an address such as 192.0.2.1:9000 or [::1]:0")
            .feeds("listen"),
        Variable::new("FERRYWIRE_ADVERTISE", Address, "The address given to peers. With a wildcard, the default is the first interface other than loopback or a container bridge.")
            .taking("a host or host:port, not a wildcard")
            .feeds("advertise"),
        Variable::new("FERRYWIRE_TRANSPORTS", List, "The allowed [transports](transports.md), tried in the connecting end's order.")
            .taking("auto, or a list of shm, tcp, rc, uc, mlx5, libfabric, ucx")
            .feeds("transports"),
        Variable::new("FERRYWIRE_SOCKET_DIR", Text, "Where [containers on one host](start.md#containers) meet to use `shm`: `/dev/shm` by default.")
            .taking("a directory, or off")
            .feeds("socket_dir"),
        Variable::new("FERRYWIRE_TOKEN", Text, "The secret that both ends share.")
            .feeds("token"),
        Variable::new("FERRYWIRE_INSECURE", Flag, "Admit anyone, with no token. Off by default.")
            .feeds("insecure"),
        Variable::new("FERRYWIRE_ENCRYPT", Flag, "On by default: sockets between hosts are [encrypted and signed](../SECURITY.md). Both ends must agree.")
            .feeds("encrypt"),
        Variable::new("FERRYWIRE_ENCRYPT_LOCAL", Flag, "Treat sockets within this host as if they left it, and so encrypt them too. Off by default.")
            .feeds("encrypt_local"),
        Variable::new("FERRYWIRE_TIMEOUT", Duration, "How long a peer may be silent, and how long `connect` tries: 10 seconds by default.")
            .feeds("timeout"),
        Variable::new("FERRYWIRE_NOTIFICATIONS", Flag, "On by default. When off, the engine takes none and posts no RDMA receives. Its atomics and messages then use the handshake socket.")
            .feeds("notifications"),
        Variable::new("FERRYWIRE_WORKERS", Number(Own, 1, 256), "The most threads that serve peers. All but the first start only when needed. The default is half the cores, up to 8.")
            .feeds("workers"),
        Variable::new("FERRYWIRE_DEVICES", Text, "The RDMA ports to use or, after `^`, to exclude.")
            .taking("exact names, such as mlx5_0,mlx5_1:1")
            .feeds("devices"),
        Variable::new("FERRYWIRE_GID_INDEX", Number(Own, 0, 255), "Use this GID on every port where its slot is filled. By default they are [ranked](transports.md#ports-and-gids).")
            .feeds("gid_index"),
        Variable::new("FERRYWIRE_SERVICE_LEVEL", Number(Own, 0, 15), "The default is 0.")
            .feeds("service_level"),
        Variable::new("FERRYWIRE_TRAFFIC_CLASS", Number(Own, 0, 255), "The default is 0.")
            .feeds("traffic_class"),
        Variable::new("FERRYWIRE_PARTITION_KEY", Number(Own, 1, 0xffff), "The key itself, such as `0x8001`, not its index. The default is the port's first.")
            .feeds("partition_key"),
        Variable::new("FERRYWIRE_ACK_TIMEOUT", Number(Own, 0, 31), "A queue pair waits 4.096 µs × 2^this for an acknowledgement. The default is 16.")
            .feeds("ack_timeout"),
        Variable::new("FERRYWIRE_RETRY_COUNT", Number(Own, 0, 7), "The default is 7.")
            .feeds("retry_count"),
        Variable::new("FERRYWIRE_QUEUE_PAIRS", Number(Own, 1, 128), "For each pair of ports. By default enough for small reads to fill the port: 6 at 400 Gb/s. Of three or more, the first is kept for messages.")
            .feeds("queue_pairs"),
        Variable::new("FERRYWIRE_QUEUE_DEPTH", Number(Own, 4, 1 << 20), "Send requests in a queue, within the device's limit. The default is 512.")
            .feeds("queue_depth"),
        Variable::new("FERRYWIRE_MAX_MESSAGE", Size(1024), "Split RDMA messages at this size, below the device's own limit.")
            .feeds("max_message"),
        Variable::new("FERRYWIRE_MAX_REGISTRATION", Size(1024), "Split registrations at this size, below the device's own limit.")
            .feeds("max_registration"),
        Variable::new("FERRYWIRE_DATA_DIRECT", Flag, "On by default. When off, a ConnectX-8 does not use its own PCIe link to a GPU.")
            .feeds("data_direct"),
        Variable::new("FERRYWIRE_RELAXED_ORDERING", Flag, "On by default. When off, `rc`, `uc` and `mlx5` register memory without PCIe relaxed ordering.")
            .feeds("relaxed_ordering"),
        Variable::new("FERRYWIRE_SYSFS", Text, "Where devices are read from: `/sys` by default.")
            .taking("a path")
            .feeds("sysfs"),
    ],
};

pub static PROCESS: Ecosystem = Ecosystem {
    reader: "the whole process",
    variables: &[
        Variable::new(
            "FERRYWIRE_LOG",
            Choice(&["off", "error", "warn", "warning", "info", "debug", "trace"]),
            "The log level. Rust programs use their own `tracing` subscriber instead.",
        ),
        Variable::new(
            "FERRYWIRE_COMPAT",
            Text,
            "Turns on the [drop-ins](drop-ins.md): `1`, or a list of `mooncake`, `mori` and `nixl`.",
        ),
    ],
};
