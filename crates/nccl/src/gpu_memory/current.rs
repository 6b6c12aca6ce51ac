//! Finding a GPU that the process already uses. Touching another would cost it a context.

use std::ffi::{c_int, c_uint};

use ferrywire_gpu::{self as gpu, Gpu, Vendor};
use ferrywire_sys::library::Library;

pub fn gpu_in_use() -> Option<Gpu> {
    let gpus = gpu::loaded().then(gpu::list)?.ok()?;
    [Vendor::Nvidia, Vendor::Amd].into_iter().find_map(|vendor| {
        let mut own = gpus.iter().filter(|gpu| gpu.vendor() == vendor).zip(0..);
        own.find(|&(_, ordinal)| is_in_use(vendor, ordinal) == Some(true)).map(|(&gpu, _)| gpu)
    })
}

fn is_in_use(vendor: Vendor, ordinal: c_int) -> Option<bool> {
    type Get = unsafe extern "C" fn(*mut c_int, c_int) -> c_int;
    type State = unsafe extern "C" fn(c_int, *mut c_uint, *mut c_int) -> c_int;
    type Current = unsafe extern "C" fn(*mut c_int) -> c_int;
    let mut device = 0;
    match vendor {
        // SAFETY: the signatures are those of `cuda.h`, and each call writes only its integers.
        Vendor::Nvidia => unsafe {
            let driver = Library::find_loaded("libcuda.so", "")?;
            let get = driver.function::<Get>("cuDeviceGet").ok()?;
            let state = driver.function::<State>("cuDevicePrimaryCtxGetState").ok()?;
            let mut is_active = 0;
            let has_answered =
                get(&mut device, ordinal) == 0 && state(device, &mut 0, &mut is_active) == 0;
            has_answered.then_some(is_active != 0)
        },
        // SAFETY: the signature is that of `hip_runtime_api.h`, and the call writes one integer.
        Vendor::Amd => unsafe {
            let driver = Library::find_loaded("libamdhip64", "")?;
            let current = driver.function::<Current>("hipGetDevice").ok()?;
            (current(&mut device) == 0).then_some(device == ordinal)
        },
    }
}
