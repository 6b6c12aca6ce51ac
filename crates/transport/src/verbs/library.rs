//! libibverbs, loaded at run time.

use std::ffi::{OsStr, c_int, c_uint, c_void};
use std::io;
use std::ptr::NonNull;
use std::sync::OnceLock;

use super::data_direct::DataDirectFunctions;
use super::sys::{
    self, AsyncEvent, CompChannel, Context, Cq, Device, DeviceAttr, Ece, Gid, Mr, Pd, PortAttr, Qp,
    QpAttr, QpInitAttr,
};
use crate::Result;
use ferrywire_sys::library;

macro_rules! functions {
    (
        required { $($name:ident($($argument:ty),*) $(-> $result:ty)?;)* }
        optional { $($newer:ident($($newer_argument:ty),*) -> $newer_result:ty;)* }
    ) => {
        /// The library's functions, less `ibv_`. A test may fill one in itself.
        #[derive(Clone, Copy)]
        pub struct Library {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            $(pub $newer: Option<unsafe extern "C" fn($($newer_argument),*) -> $newer_result>,)*
            /// Finds the functions that the driver of ConnectX NICs adds.
            pub data_direct: fn() -> Option<DataDirectFunctions>,
        }

        impl Library {
            /// # Safety
            /// The symbols of `file` have libibverbs' signatures.
            unsafe fn resolve(file: &library::Library) -> Result<Self> {
                // SAFETY: the caller's promise.
                unsafe {
                    Ok(Self {
                        $($name: file.function(concat!("ibv_", stringify!($name)))?,)*
                        $($newer: file.function(concat!("ibv_", stringify!($newer))).ok(),)*
                        data_direct: DataDirectFunctions::shared,
                    })
                }
            }
        }
    };
}

functions! {
    required {
        get_device_list(*mut c_int) -> *mut *mut Device;
        free_device_list(*mut *mut Device);
        open_device(*mut Device) -> *mut Context;
        close_device(*mut Context) -> c_int;
        query_device(*mut Context, *mut DeviceAttr) -> c_int;
        query_port(*mut Context, u8, *mut PortAttr) -> c_int;
        query_gid(*mut Context, u8, c_int, *mut Gid) -> c_int;
        query_pkey(*mut Context, u8, c_int, *mut u16) -> c_int;
        get_async_event(*mut Context, *mut AsyncEvent) -> c_int;
        ack_async_event(*mut AsyncEvent);
        alloc_pd(*mut Context) -> *mut Pd;
        dealloc_pd(*mut Pd) -> c_int;
        reg_mr_iova2(*mut Pd, *mut c_void, usize, u64, c_uint) -> *mut Mr;
        dereg_mr(*mut Mr) -> c_int;
        create_comp_channel(*mut Context) -> *mut CompChannel;
        destroy_comp_channel(*mut CompChannel) -> c_int;
        create_cq(*mut Context, c_int, *mut c_void, *mut CompChannel, c_int) -> *mut Cq;
        destroy_cq(*mut Cq) -> c_int;
        get_cq_event(*mut CompChannel, *mut *mut Cq, *mut *mut c_void) -> c_int;
        ack_cq_events(*mut Cq, c_uint);
        create_qp(*mut Pd, *mut QpInitAttr) -> *mut Qp;
        modify_qp(*mut Qp, *mut QpAttr, c_int) -> c_int;
        destroy_qp(*mut Qp) -> c_int;
        fork_init() -> c_int;
    }
    optional {
        reg_dmabuf_mr(*mut Pd, u64, usize, u64, c_int, c_uint) -> *mut Mr;
        is_fork_initialized() -> c_uint;
        query_ece(*mut Qp, *mut Ece) -> c_int;
        set_ece(*mut Qp, *mut Ece) -> c_int;
    }
}

static SHARED: OnceLock<Library> = OnceLock::new();

impl Library {
    /// The library that [`crate::open`] uses: the system's, unless another was installed.
    pub fn shared() -> Result<Self> {
        if let Some(library) = SHARED.get() {
            return Ok(*library);
        }
        // SAFETY: the name fixes the interface.
        let library = unsafe { Self::load("libibverbs.so.1".as_ref()) }?;
        Ok(*SHARED.get_or_init(|| library))
    }

    /// Makes this the process's library. False if it has one already.
    ///
    /// # Safety
    /// The functions behave as libibverbs' do.
    pub unsafe fn install(self) -> bool {
        SHARED.set(self).is_ok()
    }

    /// Loads a library for good: its drivers cannot be unloaded.
    ///
    /// # Safety
    /// The file is libibverbs, or behaves as it does.
    pub unsafe fn load(path: &OsStr) -> Result<Self> {
        const REMEDY: &str = "install rdma-core 28 or later \
            (Debian: libibverbs1 and ibverbs-providers; Fedora: libibverbs)";
        // SAFETY: the caller's promise.
        unsafe { Self::resolve(&library::Library::load(path, REMEDY)?) }
    }

    /// Whether the kernel copies pinned pages on a fork, so that none need hiding from the child.
    pub(crate) fn kernel_copies_on_fork(&self) -> bool {
        // SAFETY: the function takes no arguments.
        self.is_fork_initialized.is_some_and(|ask| unsafe { ask() } == sys::FORK_UNNEEDED)
    }

    /// Before Linux 5.12 or so, a fork can move pinned pages from under the NIC unless the library
    /// hides them from the child. That hides their neighbours too, so it is done only there.
    pub(super) fn protect_from_fork(&self) {
        // SAFETY: neither function takes arguments.
        let outcome = unsafe {
            match self.is_fork_initialized.map(|ask| ask()) {
                None | Some(sys::FORK_DISABLED) => status((self.fork_init)()),
                Some(_) => Ok(()),
            }
        };
        if let Err(cause) = outcome {
            tracing::warn!(
                "on this kernel a fork may corrupt RDMA transfers: ibv_fork_init: {cause}"
            );
        }
    }
}

/// A verb's return code: an error number, its negative (some drivers), or -1 with `errno`.
pub(super) fn status(code: c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        _ => Err(io::Error::from_raw_os_error(code.saturating_abs())),
    }
}

/// A verb's new object, or `errno`.
pub(super) fn created<T>(object: *mut T) -> io::Result<NonNull<T>> {
    NonNull::new(object).ok_or_else(io::Error::last_os_error)
}

/// Whether a registration may have failed for one of its access flags.
pub(super) fn is_rejection(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EINVAL | libc::EOPNOTSUPP))
}
