//! `ncclNetPlugin_v9` in the built library, with a connection each way.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use crate::{DEPTH, End, LARGE, Path};

type Ptr = *mut c_void;

#[repr(C)]
struct Table {
    name: Ptr,
    init: unsafe extern "C" fn(Ptr) -> c_int,
    devices: [Ptr; 2],
    listen: unsafe extern "C" fn(c_int, *mut u8, *mut Ptr) -> c_int,
    connect: unsafe extern "C" fn(c_int, *mut u8, *mut Ptr, Ptr) -> c_int,
    accept: unsafe extern "C" fn(Ptr, *mut Ptr, Ptr) -> c_int,
    reg_mr: unsafe extern "C" fn(Ptr, *mut u8, usize, c_int, *mut Ptr) -> c_int,
    other_memory: [Ptr; 2],
    isend: unsafe extern "C" fn(Ptr, *mut u8, usize, c_int, Ptr, *mut Ptr) -> c_int,
    irecv: unsafe extern "C" fn(Ptr, c_int, &*mut u8, &usize, &c_int, &Ptr, *mut Ptr) -> c_int,
    iflush: Ptr,
    test: unsafe extern "C" fn(Ptr, *mut c_int, *mut c_int) -> c_int,
}

pub struct Plugin {
    table: &'static Table,
    sender: Ptr,
    receiver: Ptr,
    buffer: *mut u8,
    registration: Ptr,
}

/// Calls a slot until it yields something.
fn obtain(mut slot: impl FnMut(*mut Ptr) -> c_int) -> Ptr {
    let mut object: Ptr = null_mut();
    while object.is_null() {
        assert_eq!(slot(&mut object), 0);
    }
    object
}

impl Plugin {
    pub fn new(end: &End) -> Self {
        // SAFETY: the library is the plugin and stays loaded, and each slot has its arguments.
        unsafe {
            let path = ferrywire_nccl_tests::library("libnccl-net.so");
            let library = Box::leak(Box::new(libloading::Library::new(path).unwrap()));
            let table = &**library.get::<*const Table>("ncclNetPlugin_v9").unwrap();
            assert_eq!((table.init)(null_mut()), 0);
            let mut handle = [0; 128];
            let listener = obtain(|comm| (table.listen)(0, handle.as_mut_ptr(), comm));
            handle = end.swap(handle);
            let sender = obtain(|comm| (table.connect)(0, handle.as_mut_ptr(), comm, null_mut()));
            let receiver = obtain(|comm| (table.accept)(listener, comm, null_mut()));
            let registration =
                obtain(|it| (table.reg_mr)(sender, end.buffer, DEPTH * LARGE, 1, it));
            Self { table, sender, receiver, buffer: end.buffer, registration }
        }
    }
}

impl Path for Plugin {
    type Request = Ptr;

    fn send(&self, offset: usize, len: usize) -> Ptr {
        let data = self.buffer.wrapping_add(offset);
        // SAFETY: the range is registered, and the buffer is never freed.
        obtain(|it| unsafe { (self.table.isend)(self.sender, data, len, 0, self.registration, it) })
    }

    fn receive(&self, offset: usize, len: usize) -> Ptr {
        let data = self.buffer.wrapping_add(offset);
        let registration = self.registration;
        // SAFETY: as for `send`.
        obtain(|it| unsafe {
            (self.table.irecv)(self.receiver, 1, &data, &len, &0, &registration, it)
        })
    }

    fn wait(&self, request: Ptr) {
        let (mut done, mut len) = (0, 0);
        while done == 0 {
            // SAFETY: the request is unfinished, and has one buffer.
            assert_eq!(unsafe { (self.table.test)(request, &mut done, &mut len) }, 0);
        }
    }
}
