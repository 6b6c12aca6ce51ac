//! The TCP ports that a library listens on for one link.
//!
//! Both libraries accept anyone there, and do not say which sockets they have. So those are found
//! among the process's descriptors, and shut to newcomers once the peer is in.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::net::{self, sockopt};

use crate::{Error, Result};

/// One of the process's sockets, as it was a moment ago.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Socket {
    pub local: SocketAddr,
    /// `None` for a listener, and for a connection that has been reset.
    pub remote: Option<SocketAddr>,
    pub is_listener: bool,
}

impl Socket {
    fn of(fd: BorrowedFd<'_>) -> Option<Self> {
        let local = net::getsockname(fd).ok()?.try_into().ok()?;
        (sockopt::socket_type(fd).ok()? == net::SocketType::STREAM).then_some(())?;
        let remote = net::getpeername(fd).ok().flatten().and_then(|it| it.try_into().ok());
        Some(Self { local, remote, is_listener: sockopt::socket_acceptconn(fd).ok()? })
    }
}

/// A descriptor that is not ours.
pub fn borrow(fd: RawFd) -> BorrowedFd<'static> {
    // SAFETY: it is only asked about or duplicated, which is harmless if it has since been closed.
    unsafe { BorrowedFd::borrow_raw(fd) }
}

/// The process's TCP sockets, by descriptor.
pub fn sockets() -> Result<BTreeMap<RawFd, Socket>> {
    let entries = std::fs::read_dir("/proc/self/fd")
        .map_err(|cause| Error::os("listing /proc/self/fd", cause))?;
    let numbers = entries.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    Ok(numbers.filter_map(|fd| Some((fd, Socket::of(borrow(fd))?))).collect())
}

/// Whether a descriptor has bytes, a hang-up or a connection waiting.
pub fn is_readable(fd: RawFd) -> bool {
    let mut entry = [PollFd::from_borrowed_fd(borrow(fd), PollFlags::IN)];
    rustix::event::poll(&mut entry, Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
}

/// Whatever their IPv6 scopes.
fn is_same(a: &SocketAddr, b: &SocketAddr) -> bool {
    (a.ip(), a.port()) == (b.ip(), b.port())
}

/// Makes the listeners at `addresses` drop every packet. Their connections so far go on.
pub fn shut(addresses: &[SocketAddr]) -> Result<()> {
    let mut drop_all = [libc::sock_filter { code: libc::BPF_RET as u16, jt: 0, jf: 0, k: 0 }];
    let filter = libc::sock_fprog { len: 1, filter: drop_all.as_mut_ptr() };
    for (fd, socket) in sockets()? {
        if !socket.is_listener || !addresses.iter().any(|it| is_same(it, &socket.local)) {
            continue;
        }
        let failed = |cause| Error::os(&format!("shutting the port {}", socket.local), cause);
        // The library's own thread may close the descriptor, and another may then take its number.
        let held = borrow(fd).try_clone_to_owned().map_err(failed)?;
        if Socket::of(borrow(held.as_raw_fd())) != Some(socket) {
            continue;
        }
        let (level, option) = (libc::SOL_SOCKET, libc::SO_ATTACH_FILTER);
        let len = size_of_val(&filter) as libc::socklen_t;
        // SAFETY: the option takes this structure, and the kernel copies its program.
        let code = unsafe {
            libc::setsockopt(held.as_raw_fd(), level, option, (&raw const filter).cast(), len)
        };
        if code != 0 {
            return Err(failed(std::io::Error::last_os_error()));
        }
    }
    Ok(())
}
