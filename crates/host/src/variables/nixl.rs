//! The variables of NIXL, of the UCX under it, and of the servers that call it.

use super::Grammar::{Devices, List, Number, Text};
use super::{Ecosystem, Variable};
use crate::lists;
use crate::text::Dialect::Atoi;

pub static NIXL: Ecosystem = Ecosystem {
    reader: "the NIXL drop-in",
    variables: &[
        Variable::new(
            "UCX_NET_DEVICES",
            Devices(lists::ucx),
            "RDMA ports, or network interfaces for TCP.",
        )
        .feeds("devices"),
        Variable::new("UCX_TLS", List, "Narrows the transports where it leaves RDMA out."),
        Variable::new("UCX_IB_GID_INDEX", Number(Atoi, 0, 255), "").feeds("gid_index"),
        Variable::new("UCX_IB_SL", Number(Atoi, 0, 15), "").feeds("service_level"),
        Variable::new("UCX_IB_TRAFFIC_CLASS", Number(Atoi, 0, 255), "").feeds("traffic_class"),
        Variable::new("UCX_IB_PKEY", Number(Atoi, 1, 0xffff), "").feeds("partition_key"),
        Variable::new("NIXL_LOG_LEVEL", Text, "The log level."),
        Variable::new(
            "NIXL_TELEMETRY_ENABLE",
            Text,
            "`n` or another word for no turns telemetry off.",
        ),
        Variable::new(
            "VLLM_NIXL_SIDE_CHANNEL_HOST",
            Text,
            "Where to listen, if it is an address of this host.",
        ),
        Variable::new("VLLM_HOST_IP", Text, "The same, tried second."),
        Variable::new("SGLANG_HOST_IP", Text, "The same, tried third."),
    ],
};
