//! One socket in clear. It moves blocks straight from and into their regions.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags, sockopt};

use crate::{Capabilities, Error, ErrorKind, Link, Result, Sleep, Span, Standing};
use ferrywire_sys::Fd;
use ferrywire_sys::copy::prefetch;

/// The kernel's `IOV_MAX`.
const MAX_SPANS: usize = 1024;

/// About as many as the first-level cache and the TLB keep until the kernel reaches them.
const PREFETCHED_SPANS: usize = 256;

/// Covers a round trip of 600 µs at 100 Gb/s.
const WINDOW: u64 = 8 << 20;

/// Within one host, more only lengthens the queue that a small transfer waits in.
const LOCAL_WINDOW: u64 = 4 << 20;

/// The engine decides when a peer is lost, so the kernel is told to keep trying for half an hour.
const KERNEL_PATIENCE_MS: u32 = 30 * 60 * 1000;

/// `tcpi_state` of a socket that neither end has closed.
const ESTABLISHED: u8 = 1;

const SEND_FLAGS: SendFlags = SendFlags::NOSIGNAL.union(SendFlags::DONTWAIT);

pub struct TcpLink {
    socket: Fd,
    ends: String,
    is_local: bool,
    /// The list for one system call.
    spans: Vec<Span>,
}

impl TcpLink {
    /// Takes a connected socket.
    pub fn new(socket: Fd) -> Result<Self> {
        sockopt::set_tcp_nodelay(&socket, true)
            .map_err(|cause| Error::os("cannot set TCP_NODELAY", cause))?;
        let _ = sockopt::set_tcp_user_timeout(&socket, KERNEL_PATIENCE_MS);
        let [local, remote] =
            [net::getsockname(&socket).ok(), net::getpeername(&socket).ok().flatten()]
                .map(|address| SocketAddr::try_from(address?).ok());
        let is_local = local.zip(remote).is_some_and(|(local, remote)| {
            local.ip() == remote.ip() || local.ip().to_canonical().is_loopback()
        });
        if is_local {
            // Nothing within a host is congested, and BBR's pacing costs a fifth of the bandwidth.
            // Reno is the one algorithm that every user may choose.
            let _ = sockopt::set_tcp_congestion(&socket, "reno");
        }
        let name = |end: Option<SocketAddr>| {
            end.map_or("an unknown address".into(), |end| end.to_string())
        };
        Ok(Self {
            socket,
            ends: format!("tcp {} to {}", name(local), name(remote)),
            is_local,
            spans: Vec::new(),
        })
    }

    /// Calls `sendmsg` or `recvmsg` on `self.spans`.
    fn vectored(&mut self, call: impl FnOnce(i32, &mut libc::msghdr) -> isize) -> Outcome {
        // SAFETY: all zeroes is an empty message header.
        let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
        message.msg_iov = self.spans.as_mut_ptr().cast();
        message.msg_iovlen = self.spans.len() as _;
        usize::try_from(call(self.socket.as_raw_fd(), &mut message))
            .map_err(|_| Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO))
    }
}

impl Drop for TcpLink {
    fn drop(&mut self) {
        // A closed socket is the kernel's to give up.
        if !self.socket.is_inherited() {
            let _ = sockopt::set_tcp_user_timeout(&self.socket, 0);
        }
    }
}

/// The kernel's `tcp_info`, as far as the peer's window. The C libraries stop short of that.
#[repr(C)]
struct TcpInfo {
    state: u8,
    _before: [u8; 119],
    bytes_acked: u64,
    _between: [u8; 100],
    send_window: u32,
}

impl TcpInfo {
    fn of(socket: &Fd) -> Option<Self> {
        // An older kernel fills in less, and leaves these values.
        let mut info = Self {
            state: ESTABLISHED,
            _before: [0; _],
            bytes_acked: 0,
            _between: [0; _],
            send_window: u32::MAX,
        };
        let fd = socket.as_raw_fd();
        let mut len = size_of::<Self>() as libc::socklen_t;
        // SAFETY: the kernel writes at most `len` bytes, and any bits are valid.
        let status = unsafe {
            libc::getsockopt(
                fd,
                libc::IPPROTO_TCP,
                libc::TCP_INFO,
                (&raw mut info).cast(),
                &mut len,
            )
        };
        (status == 0).then_some(info)
    }
}

type Outcome = rustix::io::Result<usize>;

#[inline]
fn count(outcome: Outcome) -> Result<usize> {
    match outcome {
        Ok(count) => Ok(count),
        Err(Errno::AGAIN | Errno::INTR) => Ok(0),
        Err(Errno::CONNRESET | Errno::PIPE) => {
            Err(Error::new(ErrorKind::HungUp, "the peer reset the connection"))
        }
        Err(cause) => Err(Error::os("the connection failed", cause)),
    }
}

// SAFETY: it reports only what it has moved, and touches nothing once it is dropped.
unsafe impl Link for TcpLink {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            stream: true,
            rma: false,
            atomics: false,
            inline: 0,
            chunk: 1 << 20,
            window: if self.is_local { LOCAL_WINDOW } else { WINDOW },
            copy_below: 1024,
        }
    }

    fn describe(&self) -> String {
        self.ends.clone()
    }

    fn crosses_network(&self) -> bool {
        !self.is_local
    }

    unsafe fn send(&mut self, head: &[u8], body: &[Span]) -> Result<usize> {
        if body.is_empty() {
            return count(net::send(&self.socket, head, SEND_FLAGS));
        }
        self.spans.clear();
        self.spans.push(Span { address: head.as_ptr().cast_mut(), len: head.len() });
        self.spans.extend(body.iter().filter(|span| span.len > 0).take(MAX_SPANS - 1));
        // The kernel would wait for each block's page walk and first line in turn.
        self.spans.iter().take(PREFETCHED_SPANS).for_each(|span| prefetch(span.address));
        // SAFETY: spans are laid out as `iovec`s, and the caller vouches for their memory.
        count(self.vectored(|fd, list| unsafe { libc::sendmsg(fd, list, SEND_FLAGS.bits() as _) }))
    }

    unsafe fn receive(&mut self, body: &[Span], spill: &mut [u8]) -> Result<usize> {
        self.spans.clear();
        self.spans.extend(body.iter().filter(|span| span.len > 0).take(MAX_SPANS));
        let outcome = if !self.spans.is_empty() {
            if self.spans.len() < MAX_SPANS {
                self.spans.push(Span { address: spill.as_mut_ptr(), len: spill.len() });
            }
            // SAFETY: spans are laid out as `iovec`s, and the caller vouches for their memory.
            self.vectored(|fd, list| unsafe { libc::recvmsg(fd, list, libc::MSG_DONTWAIT) })
        } else if spill.is_empty() {
            return Ok(0);
        } else {
            net::recv(&self.socket, spill, RecvFlags::DONTWAIT).map(|(count, _)| count)
        };
        if outcome == Ok(0) {
            return Err(Error::new(ErrorKind::HungUp, "the peer closed the connection"));
        }
        count(outcome)
    }

    fn prepare_sleep(&mut self, sending: bool, sleep: &mut Sleep) -> Result<()> {
        sleep.readable.push(self.socket.as_raw_fd());
        if sending {
            sleep.writable.push(self.socket.as_raw_fd());
        }
        Ok(())
    }

    fn standing(&self) -> Option<Standing> {
        let info = TcpInfo::of(&self.socket)?;
        Some(if info.state != ESTABLISHED {
            Standing::HungUp
        } else if info.bytes_acked == 0 || info.send_window == 0 {
            // This kernel keeps no count; or the peer has unread bytes, so closing would have reset.
            Standing::Open
        } else {
            Standing::Acknowledged(info.bytes_acked)
        })
    }

    fn discard_on_drop(&mut self) {
        let _ = sockopt::set_socket_linger(&self.socket, Some(Duration::ZERO));
    }
}
