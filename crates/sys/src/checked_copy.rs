//! Copies that the kernel makes, so that a page that is gone is an error and not a signal.

use std::io;

use rustix::pipe::{PipeFlags, pipe_with};

use crate::{Error, Move, Result};

/// The most runs that one system call takes.
const IOV_MAX: usize = 1024;
/// One call moves less than 2 GiB, and says nothing of the rest.
const LONGEST_RUN: usize = 1 << 20;

/// Which side of the moves may have lost its pages.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Suspect {
    Source,
    Destination,
}

/// # Safety
/// Nothing else relies on the contents of the destinations.
pub unsafe fn copy(moves: impl Iterator<Item = Move>, suspect: Suspect) -> Result<()> {
    let mut runs = moves.flat_map(|Move { from, to, len }| {
        let run = move |at| Move { from: from + at, to: to + at, len: LONGEST_RUN.min(len - at) };
        (0..len).step_by(LONGEST_RUN).map(run)
    });
    loop {
        let batch: Vec<_> = runs.by_ref().take(IOV_MAX).collect();
        if batch.is_empty() {
            return Ok(());
        }
        // SAFETY: the caller's contract.
        let copied = match unsafe { across_memory(&batch, suspect) } {
            // Some containers forbid that call.
            Err(cause) if matches!(cause.raw_os_error(), Some(libc::EPERM | libc::ENOSYS)) => {
                // SAFETY: the caller's contract.
                unsafe { through_pipe(&batch) }
            }
            copied => copied,
        };
        copied.map_err(gone)?;
    }
}

/// Checks that a word can be reached now, for an atomic, which only the CPU can apply.
pub fn probe_word(address: usize, writes: bool) -> Result<()> {
    let mut byte = 0u8;
    let read = Move { from: address, to: (&raw mut byte).expose_provenance(), len: 1 };
    // SAFETY: the destination is this function's own.
    unsafe { copy([read].into_iter(), Suspect::Source)? };
    if !writes {
        return Ok(());
    }
    let page = std::ptr::with_exposed_provenance_mut(address & !(rustix::param::page_size() - 1));
    // SAFETY: the advice changes no contents. It finds a full disk, from Linux 5.14.
    match unsafe { rustix::mm::madvise(page, 1, rustix::mm::Advice::LinuxPopulateWrite) } {
        Err(cause @ rustix::io::Errno::FAULT) => Err(gone(cause.into())),
        _ => Ok(()),
    }
}

fn gone(cause: io::Error) -> Error {
    Error::os(
        "its memory maps a file that has been cut short, or whose disk has failed or is full",
        cause,
    )
}

/// Adds a run to a list, as part of the last one if it can.
fn append(list: &mut Vec<libc::iovec>, address: usize, len: usize) {
    match list.last_mut() {
        Some(last) if last.iov_base.addr() + last.iov_len == address => last.iov_len += len,
        _ => list.push(libc::iovec {
            iov_base: std::ptr::with_exposed_provenance_mut(address),
            iov_len: len,
        }),
    }
}

unsafe fn across_memory(moves: &[Move], suspect: Suspect) -> io::Result<()> {
    let (mut sources, mut destinations) = (Vec::new(), Vec::new());
    for piece in moves {
        append(&mut sources, piece.from, piece.len);
        append(&mut destinations, piece.to, piece.len);
    }
    // The kernel pins each run of the side that it calls remote, so that is the one that is
    // usually a single buffer.
    let (call, local, remote): (unsafe extern "C" fn(_, _, _, _, _, _) -> _, _, _) = match suspect {
        Suspect::Source => (libc::process_vm_writev, sources, destinations),
        Suspect::Destination => (libc::process_vm_readv, destinations, sources),
    };
    let this = rustix::thread::gettid().as_raw_nonzero().get();
    // SAFETY: the kernel checks every address, and the caller vouches for the destinations.
    let copied = unsafe {
        call(this, local.as_ptr(), local.len() as _, remote.as_ptr(), remote.len() as _, 0)
    };
    if moved(copied)? < moves.iter().map(|piece| piece.len).sum() {
        return Err(io::Error::from_raw_os_error(libc::EFAULT));
    }
    Ok(())
}

unsafe fn through_pipe(moves: &[Move]) -> io::Result<()> {
    use std::os::fd::AsRawFd;
    let (reader, writer) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
    for &Move { from, to, len } in moves {
        let (mut written, mut read) = (0, 0);
        while read < len {
            // SAFETY: the kernel checks every address, and the caller vouches for the destinations.
            unsafe {
                if read == written {
                    written += moved(libc::write(
                        writer.as_raw_fd(),
                        (from + written) as _,
                        len - written,
                    ))?;
                }
                read += moved(libc::read(reader.as_raw_fd(), (to + read) as _, written - read))?;
            }
        }
    }
    Ok(())
}

fn moved(count: isize) -> io::Result<usize> {
    usize::try_from(count).map_err(|_| io::Error::last_os_error())
}

#[cfg(test)]
mod tests {
    use rustix::mm::{self, MapFlags, ProtFlags};

    use super::*;
    use crate::Pages;

    const LEN: usize = 3 << 20;

    #[test]
    fn both_ways_copy_every_byte_and_fail_on_a_page_that_is_gone() {
        let pages = Pages::new(LEN).unwrap();
        let file = tempfile::tempfile().unwrap();
        let rights = ProtFlags::READ | ProtFlags::WRITE;
        let flags = MapFlags::SHARED | MapFlags::FIXED;
        // SAFETY: it replaces the test's own mapping.
        let mapped = unsafe { mm::mmap(pages.span().address.cast(), LEN, rights, flags, &file, 0) };
        let mapped = mapped.unwrap().expose_provenance();
        let bytes: Vec<u8> = (0..LEN).map(|at| (at % 251) as u8).collect();
        for by_pipe in [false, true] {
            // SAFETY: the destinations are the test's own.
            let way = |moves: &[Move], suspect| unsafe {
                if by_pipe {
                    through_pipe(moves).is_ok()
                } else {
                    copy(moves.iter().copied(), suspect).is_ok()
                }
            };
            file.set_len(LEN as u64).unwrap();
            let mut back = vec![0u8; LEN];
            let from = bytes.as_ptr().expose_provenance();
            let to = back.as_mut_ptr().expose_provenance();
            let write = [Move { from, to: mapped, len: LEN }];
            let small = |at| Move { from: mapped + at, to: to + at, len: 1024 };
            let read: Vec<_> = (0..LEN).step_by(1024).rev().map(small).collect();
            assert!(way(&write, Suspect::Destination) && way(&read, Suspect::Source));
            assert!(back == bytes);
            assert!(probe_word(mapped + LEN - 8, true).is_ok());

            file.set_len(LEN as u64 / 2).unwrap();
            assert!(!way(&write, Suspect::Destination) && !way(&read, Suspect::Source));
            assert!(probe_word(mapped + LEN - 8, false).is_err());
            file.set_len(0).unwrap();
        }
    }
}
