//! ferrywire's own variables: one for each engine setting, and those of the whole process.

use super::Grammar::{Address, Choice, Duration, Flag, List, Number, Size, Text};
use super::{Ecosystem, Variable};
use crate::text::Dialect::Own;

pub static ENGINE: Ecosystem = Ecosystem {
    reader: "every engine",
    variables: &[
        Variable::new("FERRYWIRE_LISTEN", List, "Where to listen: `127.0.0.1:0` by default. A host alone takes any free port. A wildcard, or several addresses with commas between, give TCP several [rails](rails.md).")
            .taking("an address such as 192.0.2.1:9000 or [::1]:0")
            .feeds("listen"),
        Variable::new("FERRYWIRE_ADVERTISE", Address, "What the engine gives as its address. The default is the bound address or, with a wildcard, the first interface that is not loopback or a container bridge.")
            .taking("a host or host:port, not a wildcard")
            .feeds("advertise"),
        Variable::new("FERRYWIRE_TRANSPORTS", List, "The end that connects tries them in its order, and no other is ever used. The default, `auto`, is `shm,rc,libfabric,tcp`.")
            .taking("auto, or a list of shm, tcp, rc, uc, mlx5, libfabric, ucx")
            .feeds("transports"),
        Variable::new("FERRYWIRE_TOKEN", Text, "The secret that both ends must have. Without it, only the same user on the same host gets in.")
            .feeds("token"),
        Variable::new("FERRYWIRE_INSECURE", Flag, "Admit anyone, with no token. Whoever reaches the port can then read and write the regions. Off by default.")
            .feeds("insecure"),
        Variable::new("FERRYWIRE_TIMEOUT", Duration, "How long a peer may be silent, and how long `connect` tries: 10 seconds by default.")
            .feeds("timeout"),
        Variable::new("FERRYWIRE_NOTIFICATIONS", Flag, "On by default. When off, the engine takes none and posts no RDMA receives. Its atomics and messages then use the handshake socket.")
            .feeds("notifications"),
        Variable::new("FERRYWIRE_WORKERS", Number(Own, 1, 256), "The most threads that serve peers. All but the first start only when needed. The default is half the cores, up to 8.")
            .feeds("workers"),
        Variable::new("FERRYWIRE_DEVICES", Text, "A leading `^` excludes the whole list. A name that matches nothing is an error that lists the devices. The default is the fastest active ports.")
            .taking("exact names, such as mlx5_0,mlx5_1:1")
            .feeds("devices"),
        Variable::new("FERRYWIRE_GID_INDEX", Number(Own, 0, 255), "Use this GID on every port where its slot is filled. By default they are [ranked](doctor.md#how-ports-and-gids-are-chosen).")
            .feeds("gid_index"),
        Variable::new("FERRYWIRE_SERVICE_LEVEL", Number(Own, 0, 15), "The default is 0.")
            .feeds("service_level"),
        Variable::new("FERRYWIRE_TRAFFIC_CLASS", Number(Own, 0, 255), "The default is 0.")
            .feeds("traffic_class"),
        Variable::new("FERRYWIRE_PARTITION_KEY", Number(Own, 1, 0xffff), "The key itself, such as `0x8001`, not its index. The default is the port's first.")
            .feeds("partition_key"),
        Variable::new("FERRYWIRE_ACK_TIMEOUT", Number(Own, 0, 31), "A queue pair waits 4.096 µs × 2^this for an acknowledgement. The default is 14.")
            .feeds("ack_timeout"),
        Variable::new("FERRYWIRE_RETRY_COUNT", Number(Own, 0, 7), "The default is 7.")
            .feeds("retry_count"),
        Variable::new("FERRYWIRE_QUEUE_PAIRS", Number(Own, 1, 128), "For each pair of ports. The default is 2, or a bond's width up to 8.")
            .feeds("queue_pairs"),
        Variable::new("FERRYWIRE_QUEUE_DEPTH", Number(Own, 4, 1 << 20), "Send requests in a queue, within the device's limit. The default is 512.")
            .feeds("queue_depth"),
        Variable::new("FERRYWIRE_MAX_MESSAGE", Size(1024), "Split RDMA messages at this size, below the device's own limit.")
            .feeds("max_message"),
        Variable::new("FERRYWIRE_MAX_REGISTRATION", Size(1024), "Split registrations at this size, below the device's own limit.")
            .feeds("max_registration"),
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
            "How much the command, the Python package and the C libraries log. The Rust crate logs through `tracing`, to the program's own subscriber.",
        ),
        Variable::new(
            "FERRYWIRE_COMPAT",
            Text,
            "Makes Python import the [drop-ins](drop-ins.md) in place of their originals: `1` for all, or a list of `mooncake`, `mori` and `nixl`. `ferrywire run --compat` sets it.",
        ),
    ],
};
