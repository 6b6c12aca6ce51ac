//! `ncclRmaPlugin_v13` to `_v17`. An earlier version's slot calls the newest.

use std::ffi::c_int;
use std::ptr::{null, null_mut};
use std::sync::atomic::AtomicU32;

use super::properties::{devices, get_properties};
use super::rma::{self, Config, GroupProperties, Properties};
use super::{NAME, NCCL, Name, Ptr, net};
use crate::connect::ListenComm;
use crate::failure::Code;
use crate::log::Logger;
use crate::rma::{Context, Group};

#[unsafe(export_name = "ncclRmaPlugin_v13")]
static V13: Table<(), v13::Setup, v13::Operations> = table((), v13::SETUP, v13::OPERATIONS);
#[unsafe(export_name = "ncclRmaPlugin_v14")]
static V14: Table<(), v14::Setup, v14::Operations> = table((), v14::SETUP, v14::OPERATIONS);
#[unsafe(export_name = "ncclRmaPlugin_v15")]
static V15: Table<(), v14::Setup, Operations> = table((), v14::SETUP, OPERATIONS);
#[unsafe(export_name = "ncclRmaPlugin_v16")]
static V16: Table<Query, v14::Setup, Operations> = table(QUERY, v14::SETUP, OPERATIONS);
#[unsafe(export_name = "ncclRmaPlugin_v17")]
static V17: Table<Query, Setup<Connect>, Operations> =
    table(QUERY, setup(rma::connect), OPERATIONS);

/// The parameters are the runs of slots that differ between versions.
#[repr(C)]
struct Table<Query, Setup, Operations> {
    name: Name,
    init: slot!(*mut Ptr, u64, Option<Logger>),
    devices: slot!(*mut c_int),
    get_rma_properties: Query,
    get_properties: slot!(c_int, *mut Properties),
    listen: slot!(Ptr, c_int, Ptr, *mut Ptr),
    setup: Setup,
    dereg_mr_sym: slot!(Ptr, Ptr),
    destroy_context: slot!(Ptr),
    close_coll: slot!(Ptr),
    close_listen: slot!(Ptr),
    operations: Operations,
    iflush: slot!(Ptr, c_int, Ptr, u32, *mut Ptr),
    test: slot!(Ptr, Ptr, *mut c_int),
    progress: slot!(Ptr),
    query_last_error: slot!(Ptr, *mut bool),
    finalize: slot!(Ptr),
}

const fn table<Q, S, O>(get_rma_properties: Q, setup: S, operations: O) -> Table<Q, S, O> {
    Table {
        name: NAME,
        init: rma::init,
        devices: devices::<NCCL>,
        get_rma_properties,
        get_properties: get_properties::<NCCL, Properties>,
        listen: rma::listen,
        setup,
        dereg_mr_sym: rma::dereg_mr_sym,
        destroy_context: net::close::<Context>,
        close_coll: net::close::<Group>,
        close_listen: net::close::<ListenComm>,
        operations,
        iflush: rma::iflush,
        test: rma::test,
        progress: rma::progress,
        query_last_error: rma::query_last_error,
        finalize: net::finalize,
    }
}

type Query = slot!(Ptr, *mut GroupProperties);
const QUERY: Query = rma::get_group_properties;

type Connect = slot!(Ptr, *mut Ptr, c_int, c_int, Ptr, *mut Ptr, *const AtomicU32);

#[repr(C)]
struct Setup<Connect> {
    connect: Connect,
    create_context: slot!(Ptr, *mut Config, *mut Ptr),
    reg_mr_sym: slot!(Ptr, Ptr, usize, c_int, u64, *mut Ptr),
    reg_mr_sym_dma_buf: slot!(Ptr, Ptr, usize, c_int, u64, c_int, u64, *mut Ptr),
}

const fn setup<Connect>(connect: Connect) -> Setup<Connect> {
    Setup {
        connect,
        create_context: rma::create_context,
        reg_mr_sym: rma::reg_mr_sym,
        reg_mr_sym_dma_buf: rma::reg_mr_sym_dma_buf,
    }
}

/// An operation's slot, from the arguments between its move and its request.
macro_rules! operation {
    ($($more:ty),*) => { slot!(Ptr, c_int, u64, Ptr, usize, u64, Ptr, u32, $($more,)* *mut Ptr) };
}

/// Defines an earlier operation: it takes the first list of such arguments, and gives the second to
/// the newest.
macro_rules! forward {
    ($name:ident($($taken:ident: $type:ty),*) => ($($given:expr),*)) => {
        pub unsafe extern "C" fn $name(
            contexts: Ptr, context: c_int, from_offset: u64, from: Ptr, size: usize,
            to_offset: u64, to: Ptr, rank: u32, $($taken: $type,)* request: *mut Ptr,
        ) -> Code {
            // SAFETY: the contract.
            unsafe {
                rma::$name(
                    contexts, context, from_offset, from, size, to_offset, to, rank, $($given,)*
                    request,
                )
            }
        }
    };
}

#[repr(C)]
struct Operations {
    iput: operation!(u32),
    iput_signal: operation!(u64, Ptr, u64, u32, bool, u32),
    iget: operation!(u32),
}

const OPERATIONS: Operations =
    Operations { iput: rma::iput, iput_signal: rma::iput_signal, iget: rma::iget };

/// Operations have no flags before v15, and `connect` has no abort flag before v17.
mod v14 {
    use super::*;

    pub type Connect = slot!(Ptr, *mut Ptr, c_int, c_int, Ptr, *mut Ptr);
    pub(super) type Setup = super::Setup<Connect>;
    pub(super) const SETUP: Setup = setup(connect);

    #[repr(C)]
    pub struct Operations {
        iput: operation!(),
        iput_signal: operation!(u64, Ptr, u64, u32, bool),
        iget: operation!(),
    }

    pub const OPERATIONS: Operations = Operations { iput, iput_signal, iget };

    forward!(iput() => (0));
    forward!(iget() => (0));
    forward!(iput_signal(offset: u64, window: Ptr, value: u64, operation: u32, is_strong: bool)
        => (offset, window, value, operation, is_strong, 0));

    pub unsafe extern "C" fn connect(
        context: Ptr,
        handles: *mut Ptr,
        ranks: c_int,
        rank: c_int,
        listener: Ptr,
        group: *mut Ptr,
    ) -> Code {
        // SAFETY: the contract.
        unsafe { rma::connect(context, handles, ranks, rank, listener, group, null()) }
    }
}

/// This version shares its type with GPU-initiated networking, so it also has handles for kernels.
/// Every signal is strong.
mod v13 {
    use super::v14::{Connect, connect, iget, iput};
    use super::*;

    /// How `ncclGinConfig_v13_t` starts.
    #[repr(C)]
    struct GinConfig {
        signals: c_int,
        counters: c_int,
        rest: Config,
    }

    #[repr(C)]
    pub struct Setup {
        connect: Connect,
        create_context: slot!(Ptr, *mut GinConfig, *mut Ptr, *mut Ptr),
        reg_mr_sym: slot!(Ptr, Ptr, usize, c_int, u64, *mut Ptr, *mut Ptr),
        reg_mr_sym_dma_buf: slot!(Ptr, Ptr, usize, c_int, u64, c_int, u64, *mut Ptr, *mut Ptr),
    }

    pub const SETUP: Setup = Setup { connect, create_context, reg_mr_sym, reg_mr_sym_dma_buf };

    #[repr(C)]
    pub struct Operations {
        iput: operation!(),
        iput_signal: operation!(u64, Ptr, u64, u32),
        iget: operation!(),
    }

    pub const OPERATIONS: Operations = Operations { iput, iput_signal, iget };

    forward!(iput_signal(offset: u64, window: Ptr, value: u64, operation: u32)
        => (offset, window, value, operation, true, 0));

    unsafe extern "C" fn create_context(
        group: Ptr,
        config: *mut GinConfig,
        contexts: *mut Ptr,
        _for_kernels: *mut Ptr,
    ) -> Code {
        // SAFETY: the contract.
        unsafe {
            let config = config.as_mut().map_or(null_mut(), |config| &raw mut config.rest);
            rma::create_context(group, config, contexts)
        }
    }

    unsafe extern "C" fn reg_mr_sym(
        group: Ptr,
        data: Ptr,
        size: usize,
        kind: c_int,
        flags: u64,
        window: *mut Ptr,
        for_kernels: *mut Ptr,
    ) -> Code {
        // SAFETY: the contract.
        unsafe {
            share(rma::reg_mr_sym(group, data, size, kind, flags, window), window, for_kernels)
        }
    }

    unsafe extern "C" fn reg_mr_sym_dma_buf(
        group: Ptr,
        data: Ptr,
        size: usize,
        kind: c_int,
        offset: u64,
        fd: c_int,
        flags: u64,
        window: *mut Ptr,
        for_kernels: *mut Ptr,
    ) -> Code {
        // SAFETY: the contract.
        unsafe {
            let code = rma::reg_mr_sym_dma_buf(group, data, size, kind, offset, fd, flags, window);
            share(code, window, for_kernels)
        }
    }

    /// A kernel only passes a window's handle back to the CPU, so it gets the same one.
    ///
    /// # Safety
    /// Both pointers are null or valid, and `window` is set if `code` is a success.
    unsafe fn share(code: Code, window: *mut Ptr, for_kernels: *mut Ptr) -> Code {
        if code == Code::Success && !for_kernels.is_null() {
            // SAFETY: the caller's promise.
            unsafe { for_kernels.write(window.read()) };
        }
        code
    }
}
