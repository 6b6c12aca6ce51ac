//! The loaded library, and what it logs and prints.

use std::cell::RefCell;
use std::ffi::{c_char, c_int, c_uint};
use std::ptr;
use std::sync::OnceLock;

use super::sys::*;
use crate::middleware::signals::keeping_signals;
use crate::{Error, Result};
use ferrywire_sys::library::{Library, text};

const FILE: &str = "libucp.so.0";
pub const OLDEST: (c_uint, c_uint) = (1, 13);
const REMEDY: &str = "install UCX 1.13 or later (Debian: libucx0; conda-forge: ucx), or add its folder to LD_LIBRARY_PATH";

type Params = *const ucp_request_param_t;
type Stream = *mut libc::FILE;

macro_rules! functions {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        pub struct Api {
            pub version: (c_uint, c_uint),
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl Api {
            fn bind(library: &Library, version: (c_uint, c_uint)) -> Result<Self> {
                // SAFETY: each type is that of the function in its header.
                unsafe { Ok(Self { version, $($name: library.function(stringify!($name))?,)* }) }
            }
        }
    };
}

functions! {
    ucp_config_read(*const c_char, *const c_char, *mut Handle) -> ucs_status_t;
    ucp_config_modify(Handle, *const c_char, *const c_char) -> ucs_status_t;
    ucp_config_release(Handle);
    ucp_init_version(c_uint, c_uint, *const ucp_params_t, Handle, *mut Handle) -> ucs_status_t;
    ucp_cleanup(Handle);
    ucp_context_print_info(Handle, Stream);
    ucp_mem_map(Handle, *const ucp_mem_map_params_t, *mut Handle) -> ucs_status_t;
    ucp_mem_unmap(Handle, Handle) -> ucs_status_t;
    ucp_mem_query(Handle, *mut ucp_mem_attr_t) -> ucs_status_t;
    ucp_rkey_pack(Handle, Handle, *mut *mut u8, *mut usize) -> ucs_status_t;
    ucp_rkey_buffer_release(*mut u8);
    ucp_rkey_destroy(Handle);
    ucp_worker_create(Handle, *const ucp_worker_params_t, *mut Handle) -> ucs_status_t;
    ucp_worker_destroy(Handle);
    ucp_worker_get_address(Handle, *mut *mut u8, *mut usize) -> ucs_status_t;
    ucp_worker_release_address(Handle, *mut u8);
    ucp_worker_progress(Handle) -> c_uint;
    ucp_worker_get_efd(Handle, *mut c_int) -> ucs_status_t;
    ucp_worker_arm(Handle) -> ucs_status_t;
    ucp_ep_create(Handle, *const ucp_ep_params_t, *mut Handle) -> ucs_status_t;
    ucp_ep_print_info(Handle, Stream);
    ucp_ep_rkey_unpack(Handle, *const u8, *mut Handle) -> ucs_status_t;
    ucp_ep_flush_nbx(Handle, Params) -> Handle;
    ucp_ep_close_nbx(Handle, Params) -> Handle;
    ucp_tag_send_nbx(Handle, *const u8, usize, u64, Params) -> Handle;
    ucp_tag_recv_nbx(Handle, *mut u8, usize, u64, u64, Params) -> Handle;
    ucp_put_nbx(Handle, *mut u8, usize, u64, Handle, Params) -> Handle;
    ucp_get_nbx(Handle, *mut u8, usize, u64, Handle, Params) -> Handle;
    ucp_request_free(Handle);
    ucs_status_string(ucs_status_t) -> *const c_char;
    ucs_log_push_handler(ucs_log_func_t);
    // From the C library that UCX itself uses.
    open_memstream(*mut *mut c_char, *mut usize) -> Stream;
    fclose(Stream) -> c_int;
    free(*mut c_char);
}

thread_local! {
    /// What UCX last complained of on this thread: often the cause behind a bare status.
    static COMPLAINT: RefCell<String> = const { RefCell::new(String::new()) };
}

impl Api {
    pub fn get() -> Result<&'static Self> {
        static API: OnceLock<Result<Api>> = OnceLock::new();
        API.get_or_init(Self::load).as_ref().map_err(Clone::clone)
    }

    fn load() -> Result<Self> {
        // The log is the whole process's, so it is left alone if anyone else cares about it.
        let owns_log = Library::find_loaded("libucs.so", REMEDY).is_none()
            && ["UCX_LOG_LEVEL", "UCX_LOG_FILE"]
                .iter()
                .all(|name| std::env::var_os(name).is_none());
        // SAFETY: UCX's initialisers have no preconditions.
        let library = keeping_signals(|| unsafe { Library::load(FILE, REMEDY) })?;
        let mut major = 0;
        let mut minor = 0;
        let mut release = 0;
        type GetVersion = unsafe extern "C" fn(*mut c_uint, *mut c_uint, *mut c_uint);
        // SAFETY: that is its type.
        unsafe {
            library.function::<GetVersion>("ucp_get_version")?(&mut major, &mut minor, &mut release)
        };
        if (major, minor) < OLDEST {
            return Err(library.too_old(&format!("version {major}.{minor}")));
        }
        let api = Self::bind(&library, (major, minor))?;
        if owns_log {
            // SAFETY: the handler has the type, and is never unloaded before UCX stops logging.
            unsafe { (api.ucs_log_push_handler)(log) };
        }
        Ok(api)
    }

    pub fn words(&self, status: ucs_status_t) -> String {
        // SAFETY: it takes any status, and gives a static string.
        let status = unsafe { text((self.ucs_status_string)(status)) };
        match COMPLAINT.try_with(RefCell::take).unwrap_or_default() {
            complaint if complaint.is_empty() => status,
            complaint => format!("{status} ({complaint})"),
        }
    }

    pub fn check(&self, nic: &str, doing: &str, call: impl FnOnce() -> ucs_status_t) -> Result<()> {
        let _ = COMPLAINT.try_with(RefCell::take);
        match call() {
            UCS_OK => Ok(()),
            status => Err(Error::failed(format!("UCX {nic}: {doing}: {}", self.words(status)))),
        }
    }

    /// What `print` writes: UCX 1.13 has no other way to tell which transports it chose.
    pub fn printed(&self, print: impl FnOnce(Stream)) -> String {
        let mut buffer = ptr::null_mut();
        let mut len = 0;
        // SAFETY: closing the stream leaves a string in `buffer`, which is then ours to free.
        unsafe {
            let stream = (self.open_memstream)(&mut buffer, &mut len);
            if stream.is_null() {
                return String::new();
            }
            print(stream);
            (self.fclose)(stream);
            let printed = text(buffer);
            (self.free)(buffer);
            printed
        }
    }
}

unsafe extern "C" {
    fn vsnprintf(
        buffer: *mut c_char,
        len: usize,
        format: *const c_char,
        arguments: Handle,
    ) -> c_int;
}

/// Keeps UCX off standard output, which belongs to the program.
unsafe extern "C" fn log(
    _file: *const c_char,
    _line: c_uint,
    _function: *const c_char,
    level: c_int,
    _component: Handle,
    format: *const c_char,
    arguments: Handle,
) -> c_int {
    if level == UCS_LOG_LEVEL_FATAL {
        return UCS_LOG_FUNC_RC_CONTINUE;
    }
    let mut buffer = [0; 1024];
    // SAFETY: UCX passes a format with its arguments, and the result is always terminated.
    let message = unsafe {
        vsnprintf(buffer.as_mut_ptr(), buffer.len(), format, arguments);
        text(buffer.as_ptr())
    };
    let _ = std::panic::catch_unwind(|| tracing::debug!("UCX: {message}"));
    if level <= UCS_LOG_LEVEL_WARN {
        let _ = COMPLAINT.try_with(|complaint| complaint.replace(message));
    }
    UCS_LOG_FUNC_RC_STOP
}
