//! The structures that kernels share with the host. `rocshmem/layout.hpp` says what each field
//! means, and by which rules it is used. A pointer is a `usize` here, as the CPU may not follow it.

use std::sync::atomic::{AtomicU32, AtomicU64};

pub const LAYOUT_VERSION: u32 = 1;
pub const STAGE_BYTES: usize = 256;
pub const MAX_TICKETS: usize = 256;
pub const TEAM_WORDS: usize = 64;
pub const MEMBER_WORDS: usize = 8;
pub const TEAM_SCRATCH_BYTES: usize = 32768;
pub const WORLD_HANDLE: usize = 1;

/// An enum that kernels write, so that the host must be ready for any number.
macro_rules! numbered {
    ($name:ident: $int:ty { $($variant:ident),* }) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[repr($int)]
        pub enum $name { $($variant),* }

        impl $name {
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            #[inline]
            pub fn of(number: $int) -> Option<Self> {
                Self::ALL.get(number as usize).copied()
            }
        }
    };
}

numbered!(Op: u8 { Put, Get, PutValue, PutStaged, GetStaged, Atomic, FetchAtomic });
numbered!(AtomicOp: u8 { Load, Swap, CompareSwap, Add, And, Or, Xor });
numbered!(Cause: u32 {
    None, Timeout, NoSuchPe, NotSymmetric, Misaligned, Counts, Nic, BadHandle, BadArgument
});

impl AtomicOp {
    /// The engine's form. `None` unless `width` is 4 or 8.
    pub fn with(self, width: u64, value: u64, compare: u64) -> Option<ferrywire::Atomic> {
        use ferrywire::AtomicOp as Engine;
        let op = match self {
            Self::Load => Engine::Load,
            Self::Swap => Engine::Swap(value),
            Self::CompareSwap => Engine::CompareSwap { expected: compare, new: value },
            Self::Add => Engine::Add(value),
            Self::And => Engine::And(value),
            Self::Or => Engine::Or(value),
            Self::Xor => Engine::Xor(value),
        };
        match width {
            4 => Some(ferrywire::Atomic::u32(op)),
            8 => Some(ferrywire::Atomic::u64(op)),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Route {
    Mapped,
    Proxy,
    Nic,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u32)]
pub enum Atomics {
    #[default]
    Gpu,
    Proxy,
    Nic,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Peer {
    pub heap: usize,
    pub route: Route,
    pub unused: u32,
}

#[repr(C, align(64))]
pub struct Command {
    pub turn: AtomicU64,
    /// An [`Op`]
    pub op: u8,
    /// An [`AtomicOp`]
    pub atomic: u8,
    pub unused: [u8; 2],
    pub pe: u32,
    pub remote: u64,
    pub len: u64,
    pub local: u64,
    pub value: u64,
    pub compare: u64,
    pub taken: AtomicU64,
}

#[repr(C, align(64))]
pub struct Progress {
    pub completed: AtomicU64,
    pub freed: AtomicU64,
}

#[derive(Clone, Copy, Default)]
#[repr(C, align(128))]
pub struct Context {
    pub state: usize,
    pub commands: usize,
    pub stages: usize,
    pub progress: usize,
    pub slots: u64,
    pub nic: usize,
    pub reserved: u64,
    pub freed_seen: u64,
}

#[derive(Clone, Copy)]
#[repr(C, align(128))]
pub struct Team {
    pub start: i32,
    pub stride: i32,
    pub size: i32,
    pub my_pe: i32,
    pub flags: usize,
    pub scratch: usize,
    pub calls: [u64; 8],
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Handle {
    pub context: usize,
    pub team: usize,
}

#[repr(C)]
pub struct Report {
    /// A [`Cause`]
    pub cause: AtomicU32,
    pub pe: AtomicU32,
    pub detail: [AtomicU64; 2],
}

#[repr(C, align(64))]
pub struct Status {
    pub stop: AtomicU64,
    pub now_ms: AtomicU64,
    pub report: Report,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct State {
    pub my_pe: i32,
    pub n_pes: i32,
    pub heap: usize,
    pub heap_bytes: u64,
    pub peers: usize,
    pub atomics: Atomics,
    pub n_contexts: u32,
    pub contexts: usize,
    pub world: usize,
    pub all: usize,
    pub status: usize,
    pub timeout_ms: u64,
    pub nic: usize,
    pub reporting: u32,
    pub contexts_drawn: u32,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Symbols {
    pub default_context: Handle,
    pub context_array: usize,
}

#[cfg(test)]
mod tests {
    use ferrywire_test_support::headers::{check, equal};
    use ferrywire_test_support::{constants, fields};

    use super::*;

    #[test]
    fn the_header_has_the_same_layout() {
        let mut checks = String::from("using namespace ferrywire::device;\n");
        checks += &constants!(
            LAYOUT_VERSION STAGE_BYTES MAX_TICKETS TEAM_WORDS MEMBER_WORDS TEAM_SCRATCH_BYTES
            WORLD_HANDLE
        );
        macro_rules! variants {
            ($($name:ident: $all:expr;)*) => {$(for &variant in $all {
                checks += &equal(&format!("{}::{variant:?}", stringify!($name)), variant as i64);
            })*};
        }
        variants! {
            Op: Op::ALL;
            AtomicOp: AtomicOp::ALL;
            Cause: Cause::ALL;
            Route: &[Route::Mapped, Route::Proxy, Route::Nic];
            Atomics: &[Atomics::Gpu, Atomics::Proxy, Atomics::Nic];
        }
        checks += &fields! { "";
            Peer [==] { heap route }
            Command [==] { turn op atomic pe remote len local value compare taken }
            Progress [==] { completed freed }
            Context [==] { state commands stages progress slots nic reserved freed_seen }
            Team [==] { start stride size my_pe flags scratch calls }
            Handle [==] { context team }
            Report [==] { cause pe detail }
            Status [==] { stop now_ms report }
            State [==] {
                my_pe n_pes heap heap_bytes peers atomics n_contexts contexts world all status
                timeout_ms nic reporting contexts_drawn
            }
            Symbols [==] { default_context context_array }
        };
        let header = concat!(env!("CARGO_MANIFEST_DIR"), "/../device/include/rocshmem/layout.hpp");
        let source = format!("#include \"{header}\"\n{checks}");
        check("g++", &[], &["-xc++", "-std=c++17", "-D_Static_assert=static_assert"], &source);
    }
}
