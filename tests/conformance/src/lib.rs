//! The one suite that every transport passes. Internal to ferrywire: no stable API.
//!
//! A provider joins with one line in a test binary of this crate:
//!
//! ```ignore
//! suite!(tcp, Provider::new("tcp"));
//! suite!(fabric_shm, Provider::new("libfabric").env("FI_PROVIDER", "shm"));
//! vm_suite!(rc, Provider::new("rc").devices("rxe0", "rxe1"));
//! ```

mod actor;
mod bed;
pub mod cases;
mod census;
mod provider;
mod run;

pub use actor::{Actor, Stage};
pub use bed::{
    Bed, Pair, Side, all_blank, finish, kind_of, next_notification, remote, scattered, whole,
};
pub use census::Census;
pub use provider::{Budget, Memory, Provider};
pub use run::{Case, run};

/// Declares `mod $name` with one test for each case.
#[macro_export]
macro_rules! suite {
    ($name:ident, $provider:expr) => {
        mod $name {
            #[allow(unused_imports)]
            use super::*;

            fn provider() -> $crate::Provider {
                $provider
            }

            $crate::with_cases!(test_each);
        }
    };
}

/// Declares the test `$name::in_vm`, which runs every case on a small budget.
///
/// It is one test, since starting a process and loading a library are slow under emulation.
/// `CONFORMANCE_CASES=text` keeps the cases whose names contain `text`.
#[macro_export]
macro_rules! vm_suite {
    ($name:ident, $provider:expr) => {
        mod $name {
            #[allow(unused_imports)]
            use super::*;

            #[test]
            #[ignore = "needs the RDMA virtual machine"]
            fn in_vm() {
                let provider: $crate::Provider = $provider;
                let test = concat!(module_path!(), "::in_vm");
                $crate::run(test, provider.emulated(), $crate::cases::ALL);
            }
        }
    };
}

#[doc(hidden)]
#[macro_export]
macro_rules! test_each {
    ($($module:ident: [$($case:ident,)*])*) => {$($(
        #[test]
        fn $case() {
            let case = (stringify!($case), $crate::cases::$module::$case as fn(&$crate::Bed));
            $crate::run(concat!(module_path!(), "::", stringify!($case)), provider(), &[case]);
        }
    )*)*};
}

#[doc(hidden)]
#[macro_export]
macro_rules! list_all {
    ($($module:ident: [$($case:ident,)*])*) => {
        /// Every case, in the order of the list.
        pub const ALL: &[$crate::Case] =
            &[$($((concat!(stringify!($module), "::", stringify!($case)), $module::$case),)*)*];
    };
}
