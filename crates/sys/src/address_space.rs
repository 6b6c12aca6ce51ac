//! What the kernel has mapped at a range of this process's addresses.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;

/// What holds for a whole range that can be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Traits {
    pub is_writable: bool,
    /// Some of it maps a file that can shrink or run out of room. Touching it then raises SIGBUS.
    pub is_file_backed: bool,
}

/// One mapping.
struct Area {
    start: u64,
    end: u64,
    is_readable: bool,
    is_writable: bool,
    inode: u64,
    name: Vec<u8>,
}

/// Says what a range is, or gives `None` if some of it cannot be read.
///
/// From Linux 6.11 this costs the same however many mappings there are. Earlier kernels only list
/// them all.
pub fn inspect(address: usize, len: u64) -> io::Result<Option<Traits>> {
    let maps = match File::open("/proc/self/maps") {
        // Without /proc the caller is trusted.
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => {
            return Ok(Some(Traits { is_writable: true, is_file_backed: false }));
        }
        opened => opened?,
    };
    walk(address as u64, len, |at| query(&maps, at)).or_else(|_| scan(maps, address as u64, len))
}

/// `next` gives the first mapping that ends after an address.
fn walk(
    address: u64,
    len: u64,
    mut next: impl FnMut(u64) -> io::Result<Option<Area>>,
) -> io::Result<Option<Traits>> {
    let mut traits = Traits { is_writable: true, is_file_backed: false };
    let mut at = address;
    while at < address.saturating_add(len) {
        let Some(area) = next(at)?.filter(|area| area.start <= at && area.is_readable) else {
            return Ok(None);
        };
        traits.is_writable &= area.is_writable;
        traits.is_file_backed = traits.is_file_backed || area.can_lose_pages();
        at = area.end;
    }
    Ok(Some(traits))
}

impl Area {
    fn can_lose_pages(&self) -> bool {
        let starts_with = |prefix: &str| self.name.starts_with(prefix.as_bytes());
        // The kernel names these as files, but nobody can resize them.
        let is_fixed = ["/SYSV", "/anon_hugepage", "/dmabuf", "/memfd:ferrywire-"].map(starts_with);
        let is_device =
            starts_with("/dev/") && !["/dev/shm/", "/dev/huge"].map(starts_with).contains(&true);
        starts_with("/") && !is_fixed.contains(&true) && !is_device && !self.is_the_program()
    }

    /// The kernel lets nobody write a program while it runs.
    fn is_the_program(&self) -> bool {
        let program = std::path::Path::new("/proc/self/exe");
        program.metadata().is_ok_and(|about| about.ino() == self.inode)
            && program
                .read_link()
                .is_ok_and(|path| path.as_os_str().as_encoded_bytes() == self.name)
    }
}

/// `struct procmap_query` of `<linux/fs.h>`.
#[repr(C)]
#[derive(Default)]
struct Query {
    size: u64,
    query_flags: u64,
    query_address: u64,
    start: u64,
    end: u64,
    flags: u64,
    page_size: u64,
    offset: u64,
    inode: u64,
    device: [u32; 2],
    name_size: u32,
    build_id_size: u32,
    name_address: u64,
    build_id_address: u64,
}

const PROCMAP_QUERY: u32 = rustix::ioctl::opcode::read_write::<Query>(b'f', 17) as _;
const READABLE: u64 = 1;
const WRITABLE: u64 = 2;

fn query(maps: &File, address: u64) -> io::Result<Option<Area>> {
    let mut name = vec![0u8; libc::PATH_MAX as usize];
    let mut query = Query {
        size: size_of::<Query>() as u64,
        query_address: address,
        name_size: name.len() as u32,
        name_address: name.as_mut_ptr().expose_provenance() as u64,
        ..Query::default()
    };
    // SAFETY: the kernel writes only `query`, and as much of `name` as that allows.
    if unsafe { libc::ioctl(maps.as_raw_fd(), PROCMAP_QUERY as _, &raw mut query) } != 0 {
        let cause = io::Error::last_os_error();
        return if cause.kind() == io::ErrorKind::NotFound { Ok(None) } else { Err(cause) };
    }
    // The size counts the final zero.
    name.truncate(query.name_size.saturating_sub(1) as usize);
    Ok(Some(Area {
        start: query.start,
        end: query.end,
        is_readable: query.flags & READABLE != 0,
        is_writable: query.flags & WRITABLE != 0,
        inode: query.inode,
        name,
    }))
}

fn scan(maps: File, address: u64, len: u64) -> io::Result<Option<Traits>> {
    let mut lines = BufReader::new(maps).split(b'\n');
    walk(address, len, |at| {
        for line in lines.by_ref() {
            if let Some(area) = parse(&line?).filter(|area| area.end > at) {
                return Ok(Some(area));
            }
        }
        Ok(None)
    })
}

/// Reads a line such as `7f00-7f10 rw-p 00000000 08:01 1234    /a file`.
fn parse(line: &[u8]) -> Option<Area> {
    let mut fields = line.splitn(6, |&byte| byte == b' ');
    let mut word = || str::from_utf8(fields.next()?).ok();
    let (start, end) = word()?.split_once('-')?;
    let rights = word()?;
    let _offset = word()?;
    let _device = word()?;
    let inode = word()?;
    Some(Area {
        start: u64::from_str_radix(start, 16).ok()?,
        end: u64::from_str_radix(end, 16).ok()?,
        is_readable: rights.starts_with('r'),
        is_writable: rights.contains('w'),
        inode: inode.parse().ok()?,
        name: fields.next().unwrap_or_default().trim_ascii_start().to_vec(),
    })
}

#[cfg(test)]
mod tests {
    use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};

    use super::*;
    use crate::Pages;
    use crate::mapping::Mapping;

    /// What both ways of asking say: whether it is writable, and whether a file backs it.
    fn both(address: *const u8, len: usize) -> Option<(bool, bool)> {
        let asked = inspect(address.addr(), len as u64).unwrap();
        let maps = File::open("/proc/self/maps").unwrap();
        assert_eq!(scan(maps, address.addr() as u64, len as u64).unwrap(), asked);
        asked.map(|traits| (traits.is_writable, traits.is_file_backed))
    }

    #[test]
    fn a_range_is_as_weak_as_its_weakest_page() {
        let page = rustix::param::page_size();
        let pages = Pages::new(5 * page).unwrap();
        let at = |index: usize| pages.span().address.wrapping_add(index * page);
        let file = tempfile::Builder::new().prefix("a name with spaces").tempfile().unwrap();
        let rights = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: each call changes one page of the test's own mapping.
        unsafe {
            mm::mprotect(at(1).cast(), page, MprotectFlags::READ).unwrap();
            mm::mmap(at(3).cast(), page, rights, MapFlags::PRIVATE | MapFlags::FIXED, &file, 0)
                .unwrap();
            mm::mprotect(at(4).cast(), page, MprotectFlags::empty()).unwrap();
        }
        assert_eq!(both(at(0), page), Some((true, false)));
        assert_eq!(both(at(0), page + 1), Some((false, false)));
        assert_eq!(both(at(2), page + 1), Some((true, true)));
        assert_eq!(both(at(0), 4 * page), Some((false, true)));
        assert_eq!(both(at(0), 4 * page + 1), None);
        assert_eq!(both(std::ptr::without_provenance(8), 1), None);
    }

    #[test]
    fn files_that_cannot_shrink_count_as_plain_memory() {
        static CONSTANT: [u8; 64] = [1; 64];
        assert_eq!(both(CONSTANT.as_ptr(), 64), Some((false, false)));
        let (segment, _file) = Mapping::create(c"ferrywire-test", 64, true).unwrap();
        assert_eq!(both(segment.address(), 64), Some((true, false)));
    }
}
