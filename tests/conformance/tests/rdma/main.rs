//! Engines on Soft-RoCE: the suite on `uc`, and `rc` while its network changes.

mod failover;
mod network;
mod settings;
mod traffic;

use ferrywire_conformance::{Provider, vm_suite};

use network::Netem;

/// Declares `$case::in_vm`, which has the virtual machine's network to itself.
macro_rules! vm_test {
    ($case:ident, $provider:expr) => {
        mod $case {
            use super::*;

            #[test]
            #[ignore = "needs the RDMA virtual machine"]
            fn in_vm() {
                let test = concat!(module_path!(), "::in_vm");
                ferrywire_conformance::run(test, $provider.emulated(), &[(test, $case)]);
            }
        }
    };
}
use vm_test;

fn one_rail(transport: &'static str) -> Provider {
    Provider::new(transport).devices("rxe0", "rxe1")
}

/// Emulation is slow, so these run the whole suite only with `CONFORMANCE_WHOLE` set.
fn impaired(rule: &'static str) -> Provider {
    let provider = one_rail("uc").set_up(move || Netem::new(rule));
    match std::env::var_os("CONFORMANCE_WHOLE") {
        Some(_) => provider,
        None => provider.only(&["transfers", "notifications"]),
    }
}

vm_suite!(uc, one_rail("uc"));
vm_suite!(uc_with_1_percent_loss, impaired("loss 1%"));
vm_suite!(uc_with_5_percent_loss, impaired("loss 5%"));
vm_suite!(uc_with_reordering, impaired("delay 500us 300us duplicate 5% reorder 10%"));
