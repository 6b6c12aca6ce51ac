//! Data Direct: a second PCI device by which a ConnectX-8 reaches a GPU without crossing the CPU.
//!
//! A registration chooses that path, so it serves `rc` as well as `mlx5`.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use ferrywire_host::Location;
use ferrywire_sys::library::Library;

use super::device::Device;
use super::sys::{Context, Mr, Pd};

/// `MLX5DV_REG_DMABUF_ACCESS_DATA_DIRECT`
const ACCESS_DATA_DIRECT: c_int = 1;

/// libmlx5's functions for it, less `mlx5dv_`.
#[derive(Clone, Copy)]
pub struct DataDirectFunctions {
    is_supported: unsafe extern "C" fn(*mut c_void) -> bool,
    get_data_direct_sysfs_path: unsafe extern "C" fn(*mut Context, *mut c_char, usize) -> c_int,
    reg_dmabuf_mr: unsafe extern "C" fn(*mut Pd, u64, usize, u64, c_int, c_uint, c_int) -> *mut Mr,
}

impl DataDirectFunctions {
    /// `None` if libmlx5 is missing, or too old to have them.
    pub(super) fn shared() -> Option<Self> {
        static SHARED: OnceLock<Option<DataDirectFunctions>> = OnceLock::new();
        // SAFETY: the name fixes the interface.
        *SHARED.get_or_init(|| unsafe {
            let file = Library::load("libmlx5.so.1", "").ok()?;
            Some(Self {
                is_supported: file.function("mlx5dv_is_supported").ok()?,
                get_data_direct_sysfs_path: file
                    .function("mlx5dv_get_data_direct_sysfs_path")
                    .ok()?,
                reg_dmabuf_mr: file.function("mlx5dv_reg_dmabuf_mr").ok()?,
            })
        })
    }
}

/// One NIC's second device.
pub(super) struct DataDirect {
    /// In sysfs.
    pub directory: PathBuf,
    pub location: Location,
    functions: DataDirectFunctions,
}

impl DataDirect {
    pub fn of(device: &Device, sysfs: &Path) -> Option<Self> {
        let functions = (device.library.data_direct)()?;
        let mut path = [0u8; libc::PATH_MAX as usize];
        // SAFETY: the device is open, and `path` is as long as stated.
        let exists = unsafe {
            let (context, room) = (device.context(), path.len());
            (functions.is_supported)(device.context_fields().device.cast())
                && (functions.get_data_direct_sysfs_path)(context, path.as_mut_ptr().cast(), room)
                    == 0
        };
        let path = CStr::from_bytes_until_nul(&path).ok().filter(|_| exists)?.to_str().ok()?;
        let directory = sysfs.join(path.trim_start_matches('/'));
        Some(Self { location: Location::of_directory(&directory), directory, functions })
    }

    /// # Safety
    /// As for `ibv_reg_dmabuf_mr`, with a domain of this NIC.
    pub unsafe fn register(
        &self,
        domain: *mut Pd,
        offset: u64,
        len: usize,
        iova: u64,
        fd: c_int,
        access: c_uint,
    ) -> *mut Mr {
        let register = self.functions.reg_dmabuf_mr;
        // SAFETY: the caller's promise.
        unsafe { register(domain, offset, len, iova, fd, access, ACCESS_DATA_DIRECT) }
    }
}
