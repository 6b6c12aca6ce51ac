//! The OpenSHMEM 1.6 C library. Internal to ferrywire: its interface is `shmem.h`.
//!
//! The exported functions are generated from the table in `ferrywire-shmem-table`, and each makes
//! one call into these modules. Their pointers are valid as the specification requires of a
//! program, which is the contract of every unsafe function here. Most routines cannot return an
//! error, so one ends the job.

mod atomics;
mod collectives;
mod contexts;
mod ending;
mod life;
mod memory;
mod numbers;
mod rma;
mod rocshmem;
mod teams;
mod waits;

/// The name of the routine that the program called, in one register.
type Call = &'static &'static str;

#[allow(non_snake_case, unused_unsafe, clippy::all, clippy::undocumented_unsafe_blocks)]
mod exports {
    use std::ffi::c_char;

    use ferrywire::AtomicOp::*;
    use ferrywire_shmem::Reduction;

    use crate::collectives::ActiveSet;
    use crate::contexts::{ContextHandle, SessionConfig};
    use crate::numbers::{Complex, LongDouble, Word};
    use crate::teams::{TeamConfig, TeamHandle};
    use crate::*;

    /// Only Rust functions are exported, so a C function gets one that jumps to it.
    macro_rules! forward_to_c {
        ($name:ident, $target:ident) => {
            const _: () = {
                unsafe extern "C" {
                    fn $target();
                }

                #[unsafe(naked)]
                #[unsafe(no_mangle)]
                unsafe extern "C" fn $name() {
                    #[cfg(target_arch = "x86_64")]
        std::arch::naked_asm!("jmp {}", sym $target);
                    #[cfg(target_arch = "aarch64")]
        std::arch::naked_asm!("b {}", sym $target);
                }
            };
        };
    }

    include!(concat!(env!("OUT_DIR"), "/exports.rs"));
}
