//! The variables of the libraries under the transports. Each library parses its own, so ferrywire
//! only looks at them to keep from overriding or contradicting the user.

use super::Grammar::Text;
use super::{Ecosystem, Variable};

const KEPT: &str = "Overrides ferrywire's choice.";

pub static LIBRARIES: Ecosystem = Ecosystem {
    reader: "the libfabric, ucx and mlx5 transports",
    variables: &[
        Variable::new("FI_PROVIDER", Text, "The providers that libfabric may use."),
        Variable::new("FI_OFI_RXM_USE_SRX", Text, KEPT),
        Variable::new("FI_OFI_RXM_MSG_RX_SIZE", Text, KEPT),
        Variable::new("FI_UNIVERSE_SIZE", Text, KEPT),
        Variable::new("UCX_IB_FORK_INIT", Text, KEPT),
        Variable::new("UCX_TCP_TX_SEG_SIZE", Text, KEPT),
        Variable::new("UCX_TCP_RX_SEG_SIZE", Text, KEPT),
        Variable::new("UCX_LOG_LEVEL", Text, "Leaves UCX's log to UCX.").or(&["UCX_LOG_FILE"]),
        Variable::new("MLX5_QP_SIGNATURE", Text, "`mlx5` refuses to open while it is set."),
    ],
};
