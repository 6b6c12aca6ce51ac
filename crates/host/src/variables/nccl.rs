//! The variables of NCCL and RCCL. Under FlagCX, each `NCCL_X` is also read as `FLAGCX_X`.

use super::Grammar::{Choice, Devices, Number, Text};
use super::{Ecosystem, Variable};
use crate::lists;
use crate::text::Dialect::Strtoll;

pub static NCCL: Ecosystem = Ecosystem {
    reader: "the NCCL plugin",
    variables: &[
        Variable::new(
            "NCCL_IB_HCA",
            Devices(lists::nccl),
            "Prefixes, or exact names after `=`, with `^`, ports, rails and planes.",
        )
        .feeds("devices"),
        Variable::new("NCCL_IB_GID_INDEX", Number(Strtoll, 0, 255), "").feeds("gid_index"),
        Variable::new("NCCL_IB_TC", Number(Strtoll, 0, 255), "").feeds("traffic_class"),
        Variable::new("NCCL_IB_SL", Number(Strtoll, 0, 15), "").feeds("service_level"),
        // Job scripts often ask for more retries than the field's three bits can hold.
        Variable::new("NCCL_IB_RETRY_CNT", Number(Strtoll, 0, 255), "More than 7 means 7.")
            .feeds_as("retry_count", |count| Some(count.number()?.min(7).to_string())),
        Variable::new(
            "NCCL_IB_TIMEOUT",
            Number(Strtoll, 0, 255),
            "0, and 32 or more, mean for ever. `timeout` grows to outlast the retries.",
        )
        .feeds_as("ack_timeout", |exponent| {
            Some(exponent.number().filter(|&it| it < 32).unwrap_or(0).to_string())
        }),
        Variable::new("NCCL_IB_QPS_PER_CONNECTION", Number(Strtoll, 1, 128), "")
            .feeds("queue_pairs"),
        Variable::new(
            "NCCL_IB_DISABLE",
            Number(Strtoll, 0, i64::MAX),
            "Anything but 0 means `shm,tcp`.",
        )
        .feeds_as("transports", |off| (off.number()? != 0).then(|| "shm,tcp".into())),
        Variable::new("NCCL_IB_DATA_DIRECT", Number(Strtoll, 0, 2), "2 means 1.")
            .feeds_as("data_direct", |mode| Some((mode.number()? != 0).to_string())),
        Variable::new("NCCL_IB_PCI_RELAXED_ORDERING", Number(Strtoll, 0, 2), "2 means 1.")
            .feeds_as("relaxed_ordering", |mode| Some((mode.number()? != 0).to_string())),
        Variable::new(
            "NCCL_IB_PKEY",
            Number(Strtoll, 0, 0xffff),
            "The index of the partition key.",
        ),
        Variable::new(
            "NCCL_DMABUF_ENABLE",
            Number(Strtoll, 0, i64::MAX),
            "0 keeps [GPU memory](nccl.md#gpu-memory) from dma-buf; anything else tries that first.",
        ),
        Variable::new(
            "NCCL_PROTO",
            Text,
            "`Simple` lets an EFA that writes in no order take [GPU memory](nccl.md#gpu-memory).",
        )
        .taking("a list of protocols"),
        Variable::new(
            "NCCL_NET_FORCE_MERGE",
            Text,
            "If it is set, [devices](nccl.md#devices) keep their plain names.",
        )
        .taking("groups of devices"),
        Variable::new("NCCL_SOCKET_IFNAME", Text, "The interfaces to listen on, with `^` and `=`.")
            .taking("a list of interfaces"),
        Variable::new(
            "NCCL_SOCKET_FAMILY",
            Choice(&["AF_INET", "AF_INET6"]),
            "The kind of address to listen on.",
        ),
        Variable::new(
            "NCCL_CONF_FILE",
            Text,
            "The file that NCCL, and so `doctor`, reads in place of `~/.nccl.conf`.",
        )
        .taking("a path"),
        Variable::new(
            "FERRYWIRE_NCCL_PROTOCOL",
            Choice(&["auto", "sendrecv", "rdma"]),
            "The [protocol](nccl.md#messages). Ends that set different ones fail.",
        ),
    ],
};
