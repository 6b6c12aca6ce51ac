//! The TCP ports that a library listens on for one link.
//!
//! Both libraries accept anyone there, and do not say which sockets they have. So those are found
//! among the process's descriptors, and shut to newcomers once the peer is in.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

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

/// The listeners at `addresses`, or else the connections that they have accepted.
fn hold(addresses: &[SocketAddr], is_listener: bool) -> Result<Vec<OwnedFd>> {
    let is_wanted = |socket: Socket| {
        // Whatever their IPv6 scopes.
        let is_at =
            |it: &SocketAddr| (it.ip(), it.port()) == (socket.local.ip(), socket.local.port());
        socket.is_listener == is_listener && addresses.iter().any(is_at)
    };
    let mut held = Vec::new();
    for (fd, _) in sockets()?.into_iter().filter(|&(_, socket)| is_wanted(socket)) {
        // Another thread may close the descriptor meanwhile, and its number may be used again.
        match borrow(fd).try_clone_to_owned() {
            Ok(copy) if Socket::of(copy.as_fd()).is_some_and(is_wanted) => held.push(copy),
            Err(cause) if cause.raw_os_error() != Some(libc::EBADF) => {
                return Err(Error::os("reaching a library's socket", cause));
            }
            _ => {}
        }
    }
    Ok(held)
}

/// Makes the listeners at `addresses` drop every packet. Their connections so far go on.
pub fn shut(addresses: &[SocketAddr]) -> Result<()> {
    let mut drop_all = [libc::sock_filter { code: libc::BPF_RET as u16, jt: 0, jf: 0, k: 0 }];
    let filter = libc::sock_fprog { len: 1, filter: drop_all.as_mut_ptr() };
    let (level, option) = (libc::SOL_SOCKET, libc::SO_ATTACH_FILTER);
    let len = size_of_val(&filter) as libc::socklen_t;
    for listener in hold(addresses, true)? {
        // SAFETY: the option takes this structure, and the kernel copies its program.
        let code = unsafe {
            libc::setsockopt(listener.as_raw_fd(), level, option, (&raw const filter).cast(), len)
        };
        if code != 0 {
            return Err(Error::os("shutting a library's port", std::io::Error::last_os_error()));
        }
    }
    Ok(())
}

/// Stops the listener at `address`, and makes each connection that it has accepted read as ended.
pub fn hang_up(address: SocketAddr) -> Result<()> {
    for is_listener in [true, false] {
        for socket in hold(&[address], is_listener)? {
            // It fails only for a connection that has ended already.
            let _ = net::shutdown(socket, net::Shutdown::Read);
        }
    }
    Ok(())
}
