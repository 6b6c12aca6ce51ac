//! Which user owns the other end of a socket within this host.

use std::fs::{File, read_to_string};
use std::io::{self, BufRead, BufReader};
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd};

use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};

use super::Fd;

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const ESTABLISHED: u8 = 1;
const LISTEN: u8 = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    ThisUser,
    Other(u32),
    /// The socket has been closed, and so belongs to nobody.
    Closed,
    /// The socket is not in this network namespace, or its user has no id in this user namespace.
    Unknown,
}

/// What the kernel lists of one TCP socket.
#[derive(Debug, PartialEq, Eq)]
struct Entry {
    state: u8,
    uid: u32,
    inode: u64,
}

/// The owner of the other end of a connected TCP socket.
pub fn of_tcp_peer(socket: impl AsFd) -> io::Result<Owner> {
    let here = canonical(net::getsockname(&socket)?.try_into()?);
    let there = net::getpeername(&socket)?.ok_or(io::ErrorKind::NotConnected)?;
    let there = canonical(there.try_into()?);
    // Some kernels and most sandboxes lack `sock_diag`, and say so as if the socket were missing.
    let entry = match ask_kernel(there, here) {
        Ok(entry) => Some(entry),
        Err(_) => search_tables(there, here)?,
    };
    Ok(entry.map_or(Owner::Unknown, |entry| entry.owner()))
}

/// The user who made the other end of a Unix socket.
pub fn of_unix_peer(socket: &Fd) -> io::Result<Owner> {
    unix_peer(socket).map(|peer| classify(peer.uid))
}

/// Whether this process made the other end of a Unix socket.
pub fn is_own_process(socket: &Fd) -> bool {
    unix_peer(socket).is_ok_and(|peer| peer.pid as u32 == std::process::id())
}

fn unix_peer(socket: &Fd) -> io::Result<libc::ucred> {
    let mut peer = libc::ucred { pid: 0, uid: u32::MAX, gid: u32::MAX };
    let fd = socket.as_raw_fd();
    let mut len = size_of_val(&peer) as libc::socklen_t;
    // SAFETY: the kernel writes at most `len` bytes, and any bits are valid.
    let status = unsafe {
        libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut peer).cast(), &mut len)
    };
    if status == 0 { Ok(peer) } else { Err(io::Error::last_os_error()) }
}

impl Entry {
    fn owner(&self) -> Owner {
        match self.state {
            // A search for a connection that is not there finds the port's listener.
            LISTEN => Owner::Unknown,
            // A socket that no process holds has no inode, and its user reads as root.
            ESTABLISHED if self.inode != 0 => classify(self.uid),
            _ => Owner::Closed,
        }
    }
}

fn classify(uid: u32) -> Owner {
    if uid != rustix::process::geteuid().as_raw() {
        Owner::Other(uid)
    } else if stands_for_unmapped_users(uid) {
        Owner::Unknown
    } else {
        Owner::ThisUser
    }
}

/// Within a user namespace, all users that it does not map appear under one id.
fn stands_for_unmapped_users(uid: u32) -> bool {
    let overflow = read_to_string("/proc/sys/kernel/overflowuid").ok();
    if uid != overflow.and_then(|text| text.trim().parse().ok()).unwrap_or(65534) {
        return false;
    }
    match read_to_string("/proc/self/uid_map") {
        Ok(map) => !map.split_whitespace().eq(["0", "0", "4294967295"]),
        Err(_) => true,
    }
}

fn canonical(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}

/// Looks one socket up through `sock_diag`. An IPv4 query also finds mapped addresses.
fn ask_kernel(local: SocketAddr, remote: SocketAddr) -> io::Result<Entry> {
    let padded = |ip: IpAddr| match ip {
        IpAddr::V4(ip) => [&ip.octets()[..], &[0; 12]].concat(),
        IpAddr::V6(ip) => ip.octets().to_vec(),
    };
    let family = if local.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
    let request = [
        // `nlmsghdr`: length, type, flags, then a sequence number and a sender of zero.
        &72u32.to_ne_bytes()[..],
        &SOCK_DIAG_BY_FAMILY.to_ne_bytes(),
        &(libc::NLM_F_REQUEST as u16).to_ne_bytes(),
        &[0; 8],
        // `inet_diag_req_v2`: family, protocol, no extensions, every state.
        &[family as u8, libc::IPPROTO_TCP as u8, 0, 0],
        &[0xff; 4],
        // `inet_diag_sockid`: ports, addresses, any interface, no cookie.
        &local.port().to_be_bytes(),
        &remote.port().to_be_bytes(),
        &padded(local.ip()),
        &padded(remote.ip()),
        &[0; 4],
        &[0xff; 8],
    ]
    .concat();
    let kind = SocketType::DGRAM;
    let protocol = Some(netlink::SOCK_DIAG);
    let socket = Fd::open(|| {
        Ok(net::socket_with(AddressFamily::NETLINK, kind, SocketFlags::CLOEXEC, protocol)?)
    })?;
    net::send(&socket, &request, SendFlags::empty())?;
    // The header and `inet_diag_msg`. The kernel has answered by the time `send` returns.
    let mut reply = [0; 88];
    let (len, _) = net::recv(&socket, &mut reply, RecvFlags::DONTWAIT)?;
    if len < reply.len() || reply[4..6] != SOCK_DIAG_BY_FAMILY.to_ne_bytes() {
        return Err(io::ErrorKind::NotFound.into());
    }
    let word = |at: usize| u32::from_ne_bytes(std::array::from_fn(|byte| reply[at + byte]));
    Ok(Entry { state: reply[17], uid: word(80), inode: word(84).into() })
}

fn search_tables(local: SocketAddr, remote: SocketAddr) -> io::Result<Option<Entry>> {
    // A table is read in parts, and may skip a row when sockets close meanwhile.
    for table in ["tcp", "tcp6"].repeat(3) {
        let file = File::open(format!("/proc/thread-self/net/{table}"))
            .or_else(|_| File::open(format!("/proc/net/{table}")));
        let file = match file {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => continue,
            file => file?,
        };
        for row in BufReader::new(file).lines() {
            if let Some((ends, entry)) = parse_row(&row?)
                && ends == [local, remote]
            {
                return Ok(Some(entry));
            }
        }
    }
    Ok(None)
}

fn parse_row(row: &str) -> Option<([SocketAddr; 2], Entry)> {
    let fields: Vec<_> = row.split_whitespace().collect();
    let [_, local, remote, state, _, _, _, uid, _, inode, ..] = fields[..] else { return None };
    let state = u8::from_str_radix(state, 16).ok()?;
    let entry = Entry { state, uid: uid.parse().ok()?, inode: inode.parse().ok()? };
    Some(([parse_address(local)?, parse_address(remote)?], entry))
}

/// The address is printed as 32-bit words in the host's byte order.
fn parse_address(text: &str) -> Option<SocketAddr> {
    let (words, port) = text.split_once(':')?;
    let mut bytes = Vec::new();
    for at in (0..words.len()).step_by(8) {
        bytes.extend(u32::from_str_radix(words.get(at..at + 8)?, 16).ok()?.to_ne_bytes());
    }
    let ip = match <[u8; 4]>::try_from(&bytes[..]) {
        Ok(octets) => IpAddr::from(octets),
        Err(_) => Ipv6Addr::from(<[u8; 16]>::try_from(bytes).ok()?).to_canonical(),
    };
    Some(SocketAddr::new(ip, u16::from_str_radix(port, 16).ok()?))
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn both_sources_find_the_owner_of_an_open_socket_and_none_of_a_closed_one() {
        let mapped = "::ffff:127.0.0.1";
        let forms =
            [("127.0.0.1", "127.0.0.1"), ("::1", "::1"), ("127.0.0.1", mapped), (mapped, mapped)];
        for (listen, dial) in forms {
            let listener = TcpListener::bind((listen, 0)).unwrap();
            let dialled =
                TcpStream::connect((dial, listener.local_addr().unwrap().port())).unwrap();
            let (accepted, _) = listener.accept().unwrap();
            for socket in [&dialled, &accepted] {
                assert_eq!(of_tcp_peer(socket).unwrap(), Owner::ThisUser, "{listen} {dial}");
                let here = canonical(socket.local_addr().unwrap());
                let there = canonical(socket.peer_addr().unwrap());
                let listed = search_tables(there, here).unwrap().unwrap();
                assert_eq!(listed.owner(), Owner::ThisUser);
                assert!(ask_kernel(there, here).ok().is_none_or(|entry| entry == listed));
            }
            drop(dialled);
            assert_eq!(of_tcp_peer(&accepted).unwrap(), Owner::Closed);
        }
    }

    #[test]
    fn a_listener_does_not_vouch_for_a_connection_that_is_not_there() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let local = listener.local_addr().unwrap();
        let remote = "127.0.0.1:1".parse().unwrap();
        assert!(ask_kernel(local, remote).ok().is_none_or(|entry| entry.owner() == Owner::Unknown));
        assert_eq!(search_tables(local, remote).unwrap(), None);
    }
}
