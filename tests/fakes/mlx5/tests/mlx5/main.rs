//! `mlx5` on the software NIC, and its encoder beside the header's own helpers.

/// Declares a test that runs a case in a process of its own, with these variables.
macro_rules! case {
    ($name:ident, [$($variable:literal = $value:literal),*], $body:expr) => {
        #[test]
        fn $name() {
            let provider = crate::on_software_nic()
                .env("FERRYWIRE_SYSFS", ferrywire_test_mlx5::sysfs_with_pci())
                $(.env($variable, $value))*;
            let test = concat!(module_path!(), "::", stringify!($name));
            ferrywire_conformance::run(test, provider, &[(test, $body)]);
        }
    };
}

mod doorbells;
mod encoder;
mod gpus;
mod header;

use ferrywire_conformance::{Budget, Provider, suite};

fn on_software_nic() -> Provider {
    let provider = Provider::new("mlx5").devices("mlx5_0", "mlx5_1").budget(Budget::SMALL);
    ferrywire_test_mlx5::environment()
        .into_iter()
        .fold(provider, |provider, (name, value)| provider.env(name, value))
}

// Queues this short wrap every few requests, in the middle of long ones too.
suite!(mlx5, on_software_nic().set("queue_depth", 16).set("max_message", "48K"));
