//! `mlx5` on the software NIC, and its encoder beside the header's own helpers.

mod encoder;
mod gpus;

use ferrywire_conformance::{Budget, Provider, suite};

fn on_software_nic() -> Provider {
    let provider = Provider::new("mlx5").devices("mlx5_0", "mlx5_1").budget(Budget::SMALL);
    ferrywire_test_mlx5::environment()
        .into_iter()
        .fold(provider, |provider, (name, value)| provider.env(name, value))
}

// Queues this short wrap every few requests, in the middle of long ones too.
suite!(mlx5, on_software_nic().set("queue_depth", 16).set("max_message", "48K"));
