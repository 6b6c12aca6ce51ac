//! Mooncake's variables.

use super::Grammar::{Devices, Number, Switch, Text};
use super::{Ecosystem, Variable};
use crate::lists;
use crate::text::Dialect::Atoi;

pub static MOONCAKE: Ecosystem = Ecosystem {
    reader: "the Mooncake drop-in",
    variables: &[
        Variable::new(
            "MC_CUSTOM_TOPO_JSON",
            Devices(lists::device_map_file),
            "A file with a matrix of NICs. It overrides `device_name`.",
        )
        .feeds("devices"),
        Variable::new(
            "MC_TE_FILTERS",
            Devices(|text, host| lists::mooncake_filter(text, "", host)),
            "The only devices that may be used.",
        )
        .or(&["MC_FILTER_NIC"])
        .feeds("devices"),
        Variable::new(
            "MC_TE_FILTERS_EXCLUDE",
            Devices(|text, host| lists::mooncake_filter("", text, host)),
            "The devices to leave out.",
        )
        .or(&["MC_FILTER_NIC_EXCLUDE"])
        .feeds("devices"),
        Variable::new("MC_PKEY_INDEX", Number(Atoi, 0, 0xffff), "The index of the partition key."),
        Variable::new("MC_GID_INDEX", Number(Atoi, 0, 255), "")
            .or(&["NCCL_IB_GID_INDEX"])
            .feeds("gid_index"),
        Variable::new("MC_IB_SL", Number(Atoi, 0, 15), "").feeds("service_level"),
        Variable::new("MC_IB_TC", Number(Atoi, 0, 255), "").feeds("traffic_class"),
        Variable::new("MC_NUM_QP_PER_EP", Number(Atoi, 1, 128), "").feeds("queue_pairs"),
        Variable::new("MC_FORCE_TCP", Switch, "Use `tcp` alone.")
            .feeds_as("transports", |on| on.flag()?.then(|| "tcp".into())),
        Variable::new("MC_FORCE_MNNVL", Switch, "Wait for the GPU's default streams."),
        Variable::new("MC_INTRANODE_NVLINK", Switch, "Wait for the GPU's default streams."),
        Variable::new(
            "MC_TRANSFER_TIMEOUT",
            Number(Atoi, 0, i64::MAX),
            "Seconds that a transfer may take.",
        ),
        Variable::new("MC_MIN_RPC_PORT", Number(Atoi, 0, 65535), "The lowest port to listen on."),
        Variable::new("MC_MAX_RPC_PORT", Number(Atoi, 0, 65535), "The highest port to listen on."),
        Variable::new(
            "MC_LEGACY_RPC_PORT_BINDING",
            Switch,
            "Listen on the port in `local_hostname`.",
        ),
        Variable::new("MC_USE_IPV6", Switch, "Resolve `local_hostname` to an IPv6 address."),
        Variable::new("MC_LOG_LEVEL", Text, "The log level."),
    ],
};
