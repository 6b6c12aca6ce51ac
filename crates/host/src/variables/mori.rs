//! MORI-IO's variables.

use super::Grammar::{Devices, Flag, Number, Switch};
use super::{Ecosystem, Variable};
use crate::lists;
use crate::text::Dialect::Atoi;

pub static MORI: Ecosystem = Ecosystem {
    reader: "the MORI-IO drop-in",
    variables: &[
        Variable::new(
            "MORI_RDMA_DEVICES",
            Devices(lists::mori),
            "Exact names, with `^` to exclude.",
        )
        .feeds("devices"),
        Variable::new("MORI_IB_GID_INDEX", Number(Atoi, 0, 255), "").feeds("gid_index"),
        Variable::new("MORI_IO_SL", Number(Atoi, 0, 15), "")
            .or(&["MORI_RDMA_SL"])
            .feeds("service_level"),
        Variable::new("MORI_IO_TC", Number(Atoi, 0, 255), "")
            .or(&["MORI_RDMA_TC"])
            .feeds("traffic_class"),
        Variable::new("MORI_IO_TC_DISABLE", Flag, "Leaves the traffic class at 0."),
        Variable::new(
            "MORI_IO_QP_PER_TRANSFER",
            Number(Atoi, 0, 128),
            "Overrides `qp_per_transfer`.",
        )
        .feeds_as("queue_pairs", |pairs| Some(pairs.number().filter(|&it| it > 1)?.to_string())),
        Variable::new("MORI_IO_ENABLE_NOTIFICATION", Switch, "Overrides `enable_notification`."),
    ],
};
