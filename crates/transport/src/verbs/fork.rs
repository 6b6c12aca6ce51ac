//! Keeps a forked child from holding its parent's devices open.
//!
//! The kernel destroys a process's queue pairs when the last reference to the device file goes.
//! If a child kept one, the NIC would go on acknowledging writes for a parent that had died. The
//! references are the command descriptor and the driver's mappings of it; event descriptors hold
//! nothing open on the NIC.

use std::cell::Cell;
use std::ffi::c_int;
use std::io;
use std::sync::{Mutex, MutexGuard, Once};

use super::object::Owned;
use super::sys::Context;
use ferrywire_sys::sync::lock;

/// The command descriptors. A fork holds the lock, so that it never finds one half open.
static DESCRIPTORS: Mutex<Vec<c_int>> = Mutex::new(Vec::new());

thread_local! {
    static FORKING: Cell<Option<MutexGuard<'static, Vec<c_int>>>> = const { Cell::new(None) };
}

fn descriptors() -> MutexGuard<'static, Vec<c_int>> {
    lock(&DESCRIPTORS)
}

/// An open device that a forked child loses.
pub(super) struct PrivateContext(Option<Owned<Context>>);

impl PrivateContext {
    pub fn open(open: impl FnOnce() -> io::Result<Owned<Context>>) -> io::Result<Self> {
        static HANDLERS: Once = Once::new();
        HANDLERS.call_once(|| {
            ferrywire_sys::fork::watch();
            // SAFETY: the handlers are plain functions; the child's makes only system calls.
            unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
        });
        let mut known = descriptors();
        let context = open()?;
        known.push(context.fields().cmd_fd);
        Ok(Self(Some(context)))
    }

    pub fn get(&self) -> &Owned<Context> {
        self.0.as_ref().expect("taken only on drop")
    }
}

impl Drop for PrivateContext {
    fn drop(&mut self) {
        if let Some(context) = self.0.take().filter(|context| !context.is_inherited()) {
            let mut known = descriptors();
            known.retain(|&descriptor| descriptor != context.fields().cmd_fd);
            drop(context);
        }
    }
}

extern "C" fn before() {
    let _ = FORKING.try_with(|held| held.set(Some(descriptors())));
}

extern "C" fn in_parent() {
    let _ = FORKING.try_with(Cell::take);
}

extern "C" fn in_child() {
    let Ok(Some(mut known)) = FORKING.try_with(Cell::take) else { return };
    if known.is_empty() {
        return;
    }
    for descriptor in known.drain(..) {
        // SAFETY: inherited contexts are never used or closed here.
        unsafe { libc::close(descriptor) };
    }
    blank_device_mappings();
}

/// Puts zero pages in place of the doorbells and queues mapped from the devices. No allocation.
fn blank_device_mappings() {
    use rustix::fs::{Mode, OFlags, open};
    use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};

    let Ok(maps) = open(c"/proc/self/maps", OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()) else {
        return;
    };
    let mut text = [0; 4096];
    let mut line = [0; 160];
    let mut used = 0;
    while let Ok(count @ 1..) = rustix::io::read(&maps, &mut text) {
        for &byte in &text[..count] {
            if byte != b'\n' {
                if let Some(place) = line.get_mut(used) {
                    *place = byte;
                    used += 1;
                }
                continue;
            }
            if let Some((start, end)) = device_mapping(&line[..std::mem::take(&mut used)]) {
                let rights = ProtFlags::READ | ProtFlags::WRITE;
                let how = MapFlags::PRIVATE | MapFlags::FIXED;
                // SAFETY: the range belongs to a device context, which a child may not use.
                let _ = unsafe { mmap_anonymous(start as _, end - start, rights, how) };
            }
        }
    }
}

fn device_mapping(line: &[u8]) -> Option<(usize, usize)> {
    let mut columns = str::from_utf8(line).ok()?.split_ascii_whitespace();
    let (start, end) = columns.next()?.split_once('-')?;
    columns.nth(4).filter(|path| path.starts_with("/dev/infiniband/uverbs"))?;
    Some((usize::from_str_radix(start, 16).ok()?, usize::from_str_radix(end, 16).ok()?))
}
