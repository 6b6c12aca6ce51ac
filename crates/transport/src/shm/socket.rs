//! The Unix sockets beside the rings, which carry descriptors, wake-ups and hang-ups.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, Shutdown, SocketAddrUnix, SocketFlags,
    SocketType,
};

use ferrywire_sys::Fd;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
const SEND_FLAGS: SendFlags = SendFlags::DONTWAIT.union(SendFlags::NOSIGNAL);
const CONTROL_SPACE: usize = rustix::cmsg_space!(ScmRights(2));

/// Room for strangers who connect before the peer does.
pub const BACKLOG: i32 = 64;

/// Names a listener. Abstract names leave no file, and reach only this network namespace.
pub type Name = [u8; 16];

/// What tells a message's descriptors from any others.
pub type Label = [u8; 16];

pub fn abstract_address(name: Name) -> io::Result<SocketAddrUnix> {
    let name = format!("ferrywire-{:032x}", u128::from_le_bytes(name));
    Ok(SocketAddrUnix::new_abstract_name(name.as_bytes())?)
}

fn open() -> io::Result<Fd> {
    Fd::open(|| Ok(net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)?))
}

pub fn listen(address: &SocketAddrUnix) -> io::Result<Fd> {
    let listener = open()?;
    net::bind(&listener, address)?;
    net::listen(&listener, BACKLOG)?;
    Ok(listener)
}

pub fn connect(address: &SocketAddrUnix) -> io::Result<Fd> {
    let socket = open()?;
    net::connect(&socket, address)?;
    Ok(socket)
}

/// Whether a socket file has outlived its socket. A live listener refuses a datagram socket with
/// another error, and so is not disturbed.
pub fn is_abandoned(address: &SocketAddrUnix) -> bool {
    Fd::open(|| Ok(net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, FLAGS, None)?))
        .is_ok_and(|probe| net::connect(&probe, address) == Err(rustix::io::Errno::CONNREFUSED))
}

pub fn accept(listener: &Fd) -> io::Result<Fd> {
    Fd::open(|| Ok(net::accept_with(listener, FLAGS)?))
}

pub fn pair() -> io::Result<[Fd; 2]> {
    let ends = Fd::open_many(|| {
        let (one, other) =
            net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)?;
        Ok(vec![one, other])
    })?;
    ends.try_into().map_err(|_| io::ErrorKind::InvalidData.into())
}

/// Sends up to two descriptors.
pub fn send_files(socket: &Fd, label: Label, files: &[BorrowedFd<'_>]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); CONTROL_SPACE];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !control.push(SendAncillaryMessage::ScmRights(files)) {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    net::sendmsg(socket, &[IoSlice::new(&label)], &mut control, SEND_FLAGS)?;
    Ok(())
}

/// Takes the next message of [`send_files`].
pub fn receive_files(socket: &Fd) -> io::Result<(Label, Vec<Fd>)> {
    let mut label = Label::default();
    let files = Fd::open_many(|| {
        let mut space = [MaybeUninit::uninit(); CONTROL_SPACE];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
        let message =
            net::recvmsg(socket, &mut [IoSliceMut::new(&mut label)], &mut control, flags)?;
        let mut files = Vec::<OwnedFd>::new();
        for part in control.drain() {
            if let RecvAncillaryMessage::ScmRights(rights) = part {
                files.extend(rights);
            }
        }
        if message.flags.contains(ReturnFlags::CTRUNC) {
            return Err(io::Error::other("descriptors were dropped; is `ulimit -n` too low?"));
        }
        if message.bytes != size_of::<Label>() {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        Ok(files)
    })?;
    Ok((label, files))
}

/// Wakes the other end. A socket too full to take this is readable already.
#[cold]
pub fn ring_doorbell(socket: &Fd) {
    let _ = net::send(socket, &[0], SEND_FLAGS);
}

/// Takes the waiting wake-ups, and says whether the other end has hung up.
pub fn drain_doorbell(socket: &Fd) -> bool {
    // Bounded, so that a peer that keeps ringing cannot hold this thread.
    for _ in 0..64 {
        match net::recv(socket, &mut [0u8; 1], RecvFlags::DONTWAIT) {
            Ok((1.., _)) => {}
            Err(rustix::io::Errno::AGAIN | rustix::io::Errno::INTR) => break,
            _ => return true,
        }
    }
    false
}

/// Whether the other end has dropped its [`HangUpGuard`] or exited. This end's own does not count.
pub fn has_hung_up(socket: &Fd) -> bool {
    let mut watched = [PollFd::new(socket, PollFlags::RDHUP)];
    retry_on_intr(|| poll(&mut watched, Some(&Timespec::default()))).is_ok()
        && watched[0].revents().contains(PollFlags::RDHUP)
}

/// When dropped, tells the peer that this process has let go of the link and of its windows.
/// Closing would not do, as grants keep the socket open.
pub struct HangUpGuard(pub Arc<Fd>);

impl Drop for HangUpGuard {
    fn drop(&mut self) {
        if !self.0.is_inherited() {
            let _ = net::shutdown(&*self.0, Shutdown::Write);
        }
    }
}
