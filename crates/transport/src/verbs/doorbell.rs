//! A doorbell for one queue pair alone. libmlx5 otherwise shares 16 among a device's queue pairs.
//!
//! Verbs calls it a thread domain. A queue pair gets it by being made in a parent domain, which
//! joins a thread domain to the protection domain.

use std::ffi::{c_int, c_void};
use std::mem::offset_of;

use super::device::Device;
use super::object::Owned;
use super::sys;

/// The end of `struct verbs_context`. These verbs are not exported: the header finds them in
/// this table, which lies before every context.
#[repr(C)]
struct ExtendedContext {
    alloc_parent_domain: unsafe extern "C" fn(*mut sys::Context, *mut ParentAttr) -> *mut sys::Pd,
    dealloc_td: unsafe extern "C" fn(*mut ThreadDomain) -> c_int,
    alloc_td: unsafe extern "C" fn(*mut sys::Context, *mut u32) -> *mut ThreadDomain,
    _older_verbs: [usize; 22],
    _size: usize,
    context: sys::Context,
}

/// `struct ibv_parent_domain_init_attr`
#[repr(C)]
struct ParentAttr {
    pd: *mut sys::Pd,
    td: *mut ThreadDomain,
    comp_mask: u32,
    _allocator: [usize; 3],
}

type ThreadDomain = c_void;

/// Drop it after its queue pair, and before the device.
pub(super) struct OwnDoorbell {
    parent: Owned<sys::Pd>,
    _thread: Owned<ThreadDomain>,
}

impl OwnDoorbell {
    /// `None` if the device has none left, as a virtual function with many links may not.
    pub fn take(device: &Device) -> Option<Self> {
        let context = device.context();
        // SAFETY: since rdma-core 17, every context has the table, with a function in each place.
        // The caller keeps the device, and the parent domain is dropped before the thread domain.
        let taken = unsafe {
            let offset = offset_of!(ExtendedContext, context);
            let verbs = context.byte_sub(offset).cast::<ExtendedContext>();
            Owned::new(((*verbs).alloc_td)(context, &mut 0), (*verbs).dealloc_td).and_then(
                |thread| {
                    let (pd, td) = (device.domain.as_ptr(), thread.as_ptr());
                    let mut attributes = ParentAttr { pd, td, comp_mask: 0, _allocator: [0; 3] };
                    let parent = ((*verbs).alloc_parent_domain)(context, &mut attributes);
                    Ok(Self {
                        parent: Owned::new(parent, device.library.dealloc_pd)?,
                        _thread: thread,
                    })
                },
            )
        };
        let name = &device.name;
        taken
            .inspect_err(|cause| tracing::debug!("a queue on {name} shares a doorbell: {cause}"))
            .ok()
    }

    /// The domain in which to make the queue pair. The device's keys hold in it.
    pub fn domain(&self) -> *mut sys::Pd {
        self.parent.as_ptr()
    }
}
