//! The slot through which a loaded library calls one function of the C library.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use rustix::mm::{self, MprotectFlags};

use crate::{Error, Result};

/// The tags of ELF's dynamic section: strings, symbols, and two tables of relocations with sizes.
const DT_STRTAB: u64 = 5;
const DT_SYMTAB: u64 = 6;
const RELOCATIONS: [(u64, u64); 2] = [(23, 2), (7, 8)];

pub struct Import {
    slot: &'static AtomicUsize,
    /// The loader has made its page read-only.
    is_protected: bool,
}

impl Import {
    /// Finds the slot for `name` in the library that holds `inside`.
    ///
    /// # Safety
    /// That library is never unloaded.
    pub unsafe fn find(inside: usize, name: &CStr) -> Option<Self> {
        let (base, headers) = object_at(inside)?;
        let range = |kind| Some(range_of(base, headers.iter().find(|it| it.p_type == kind)?));
        let dynamic = range(libc::PT_DYNAMIC)?;
        // SAFETY: the loader has read all these tables, and they stay mapped.
        let slot = unsafe {
            let entries: &[[u64; 2]] = table(dynamic.start, dynamic.len());
            let value = |tag| Some(entries.iter().find(|entry| entry[0] == tag)?[1] as usize);
            // Some loaders add the base in place, and some do not.
            let address = |tag| value(tag).map(|at| if at < base { base + at } else { at });
            let symbols = address(DT_SYMTAB)? as *const libc::Elf64_Sym;
            let strings = address(DT_STRTAB)? as *const c_char;
            let relocations = RELOCATIONS
                .into_iter()
                .filter_map(|(start, size)| Some(table::<[u64; 3]>(address(start)?, value(size)?)));
            let [offset, ..] = *relocations.flatten().find(|[_, info, _]| {
                let symbol = &*symbols.add((info >> 32) as usize);
                CStr::from_ptr(strings.add(symbol.st_name as usize)) == name
            })?;
            AtomicUsize::from_ptr((base + offset as usize) as *mut usize)
        };
        let pages = range(libc::PT_GNU_RELRO).map(|it| page_of(it.start)..page_of(it.end));
        Some(Self {
            slot,
            is_protected: pages.is_some_and(|it| it.contains(&slot.as_ptr().addr())),
        })
    }

    /// Has the library call `function` from now on, and gives what it called before.
    ///
    /// # Safety
    /// `function` does what the library expects, and no other thread is in this call.
    pub unsafe fn replace(&self, function: usize) -> Result<usize> {
        let protect = |rights| {
            let page = page_of(self.slot.as_ptr().addr()) as *mut c_void;
            // SAFETY: the page stays readable, and nothing else writes it.
            let protected = self.is_protected.then(|| unsafe { mm::mprotect(page, 1, rights) });
            protected.transpose().map_err(|cause| Error::os("configuring libfabric", cause))
        };
        protect(MprotectFlags::READ | MprotectFlags::WRITE)?;
        let old = self.slot.swap(function, Ordering::AcqRel);
        protect(MprotectFlags::READ)?;
        Ok(old)
    }
}

fn page_of(address: usize) -> usize {
    address - address % rustix::param::page_size()
}

fn range_of(base: usize, header: &libc::Elf64_Phdr) -> Range<usize> {
    let start = base + header.p_vaddr as usize;
    start..start + header.p_memsz as usize
}

/// # Safety
/// `bytes` bytes at `address` hold entries of this type for ever.
unsafe fn table<T>(address: usize, bytes: usize) -> &'static [T] {
    // SAFETY: the caller's promise.
    unsafe { std::slice::from_raw_parts(address as *const T, bytes / size_of::<T>()) }
}

/// The base and the program headers of a loaded object.
type Loaded = (usize, Vec<libc::Elf64_Phdr>);

fn object_at(address: usize) -> Option<Loaded> {
    unsafe extern "C" fn step(info: *mut libc::dl_phdr_info, _: usize, to: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid entry, and the pointer given below.
        let (info, (address, found)) =
            unsafe { (&*info, &mut *to.cast::<(usize, Option<Loaded>)>()) };
        // SAFETY: the entry has that many headers.
        let headers = unsafe { std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()) };
        let base = info.dlpi_addr as usize;
        if headers
            .iter()
            .any(|it| it.p_type == libc::PT_LOAD && range_of(base, it).contains(address))
        {
            *found = Some((base, headers.to_vec()));
        }
        found.is_some().into()
    }
    let mut search: (usize, Option<Loaded>) = (address, None);
    // SAFETY: `search` outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(step), (&raw mut search).cast()) };
    search.1
}
