//! Each version's device properties, and the slots that describe devices.

use std::collections::BTreeSet;
use std::ffi::{CString, c_char, c_int};
use std::os::unix::ffi::OsStrExt;
use std::sync::Mutex;

use super::{PLUGINS, PTR_CUDA, PTR_DMABUF, PTR_HOST, answer, required};
use crate::failure::{Code, Failure, guard};
use crate::lock;
use crate::net::MAX_GROUP;
use crate::plugin::Description;

/// The largest power of two that `test` can report.
const MAX_BYTES: usize = 1 << 30;

/// `ncclNetVDeviceProps_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Members<const N: usize> {
    count: c_int,
    devices: [c_int; N],
}

impl<const N: usize> Members<N> {
    fn new(members: impl ExactSizeIterator<Item = c_int>) -> Self {
        let mut listed = Self { count: members.len().min(N) as c_int, devices: [0; N] };
        listed.devices.iter_mut().zip(members).for_each(|(place, member)| *place = member);
        listed
    }
}

impl From<Members<8>> for Members<4> {
    fn from(all: Members<8>) -> Self {
        Self::new(all.devices.into_iter().take(all.count as usize))
    }
}

#[repr(C)]
pub struct V12 {
    name: *const c_char,
    pci_path: *const c_char,
    guid: u64,
    ptr_support: c_int,
    reg_is_global: c_int,
    force_flush: c_int,
    speed: c_int,
    port: c_int,
    latency: f32,
    max_comms: c_int,
    max_recvs: c_int,
    pub device_type: c_int,
    device_version: c_int,
    members: Members<8>,
    max_p2p_bytes: usize,
    max_coll_bytes: usize,
    max_multi_request_size: c_int,
    rail: i16,
    plane: i16,
}

impl From<Description> for V12 {
    fn from(description: Description) -> Self {
        let Description { device, members, takes_gpu_memory, takes_dma_buf } = description;
        let path = device.pci_path.map(|path| lasting(path.as_os_str().as_bytes()));
        Self {
            name: lasting(device.name.as_bytes()),
            pci_path: path.unwrap_or_default(),
            guid: device.guid,
            ptr_support: PTR_HOST
                | if takes_gpu_memory { PTR_CUDA } else { 0 }
                | if takes_dma_buf { PTR_DMABUF } else { 0 },
            reg_is_global: 1,
            // Data and flags then reach the GPU by different paths.
            force_flush: device.has_data_direct.into(),
            speed: device.speed.try_into().unwrap_or(c_int::MAX),
            port: device.port as c_int,
            // Unknown, so NCCL uses its own figures.
            latency: 0.0,
            max_comms: 65_536,
            max_recvs: MAX_GROUP as c_int,
            device_type: 0,
            device_version: 0,
            members: Members::new(members.into_iter().map(|member| member as c_int)),
            max_p2p_bytes: MAX_BYTES,
            max_coll_bytes: MAX_BYTES,
            max_multi_request_size: 1,
            rail: device.rail.unwrap_or(-1),
            plane: device.plane.unwrap_or(-1),
        }
    }
}

/// Declares an earlier version: the fields that all start with, then these of [`V12`].
macro_rules! earlier {
    ($version:ident { $($field:ident: $type:ty),* }) => {
        #[repr(C)]
        pub struct $version {
            name: *const c_char,
            pci_path: *const c_char,
            guid: u64,
            ptr_support: c_int,
            $($field: $type),*
        }

        impl From<V12> for $version {
            fn from(all: V12) -> Self {
                let V12 { name, pci_path, guid, ptr_support, .. } = all;
                Self { name, pci_path, guid, ptr_support, $($field: all.$field.into()),* }
            }
        }
    };
}

earlier!(V6 { speed: c_int, port: c_int, latency: f32, max_comms: c_int, max_recvs: c_int });
earlier!(V7 {
    speed: c_int,
    port: c_int,
    latency: f32,
    max_comms: c_int,
    max_recvs: c_int,
    device_type: c_int,
    device_version: c_int
});
earlier!(V8 {
    reg_is_global: c_int,
    speed: c_int,
    port: c_int,
    latency: f32,
    max_comms: c_int,
    max_recvs: c_int,
    device_type: c_int,
    device_version: c_int
});
earlier!(V9 {
    reg_is_global: c_int, force_flush: c_int,
    speed: c_int, port: c_int, latency: f32, max_comms: c_int, max_recvs: c_int,
    device_type: c_int, device_version: c_int,
    members: Members<4>, max_p2p_bytes: usize, max_coll_bytes: usize
});
earlier!(V11 {
    reg_is_global: c_int, force_flush: c_int,
    speed: c_int, port: c_int, latency: f32, max_comms: c_int, max_recvs: c_int,
    device_type: c_int, device_version: c_int,
    members: Members<4>, max_p2p_bytes: usize, max_coll_bytes: usize,
    max_multi_request_size: c_int
});

/// A C string that is never freed, as hosts keep these pointers. Equal strings share one.
fn lasting(bytes: &[u8]) -> *const c_char {
    static STRINGS: Mutex<BTreeSet<CString>> = Mutex::new(BTreeSet::new());
    let mut strings = lock(&STRINGS);
    let text = CString::new(bytes).unwrap_or_default();
    strings.insert(text.clone());
    strings.get(&text).map(|kept| kept.as_ptr()).unwrap_or_default()
}

pub unsafe extern "C" fn devices<const PLUGIN: usize>(count: *mut c_int) -> Code {
    // SAFETY: the contract.
    guard("devices", || unsafe { answer(count, PLUGINS[PLUGIN].device_count()? as c_int) })
}

pub unsafe extern "C" fn get_properties<const PLUGIN: usize, Properties: From<V12>>(
    device: c_int,
    properties: *mut Properties,
) -> Code {
    // SAFETY: the contract.
    guard("getProperties", || unsafe {
        answer(properties, V12::from(PLUGINS[PLUGIN].describe(device)?).into())
    })
}

pub unsafe extern "C" fn make_virtual_device<const PLUGIN: usize, const N: usize>(
    index: *mut c_int,
    members: *mut Members<N>,
) -> Code {
    // SAFETY: the contract.
    guard("makeVDevice", || unsafe {
        let (index, members) = (required(index)?, required(members)?);
        let count = (*members).count;
        if !(1..=N as c_int).contains(&count) {
            return Err(Failure::usage(format_args!("it takes 1 to {N} devices, not {count}")));
        }
        // The host leaves the rest of the list unset.
        let first = (&raw const (*members).devices).cast();
        let members = std::slice::from_raw_parts(first, count as usize);
        answer(index, PLUGINS[PLUGIN].fuse(members)? as c_int)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    macro_rules! pin {
        ($version:ident, $size:literal: $($field:ident $offset:literal)*) => {
            assert_eq!(size_of::<$version>(), $size);
            $(assert_eq!(std::mem::offset_of!($version, $field), $offset, stringify!($field));)*
        };
    }

    /// The C host sees most of this from outside, but cannot tell apart two fields that are 0.
    #[test]
    fn properties_are_laid_out_as_in_nccls_headers() {
        pin!(V6, 48: name 0 pci_path 8 guid 16 ptr_support 24 speed 28 port 32 latency 36
            max_comms 40 max_recvs 44);
        pin!(V7, 56: speed 28 port 32 latency 36 max_comms 40 max_recvs 44 device_type 48
            device_version 52);
        pin!(V8, 64: reg_is_global 28 speed 32 port 36 latency 40 max_comms 44 max_recvs 48
            device_type 52 device_version 56);
        pin!(V9, 104: reg_is_global 28 force_flush 32 speed 36 port 40 latency 44 max_comms 48
            max_recvs 52 device_type 56 device_version 60 members 64 max_p2p_bytes 88
            max_coll_bytes 96);
        pin!(V11, 112: reg_is_global 28 force_flush 32 speed 36 port 40 latency 44 max_comms 48
            max_recvs 52 device_type 56 device_version 60 members 64 max_p2p_bytes 88
            max_coll_bytes 96 max_multi_request_size 104);
        pin!(V12, 128: name 0 pci_path 8 guid 16 ptr_support 24 reg_is_global 28 force_flush 32
            speed 36 port 40 latency 44 max_comms 48 max_recvs 52 device_type 56 device_version 60
            members 64 max_p2p_bytes 104 max_coll_bytes 112 max_multi_request_size 120 rail 124
            plane 126);
    }
}
