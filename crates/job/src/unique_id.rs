//! An invitation to a job that has no launcher.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Mutex;
use std::{fmt, io};

use ferrywire::{Engine, Error, Result, Settings, random_token};
use ferrywire_host::text;
use ferrywire_sys::sync::lock;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};

use crate::invalid;

/// Begins every id. The digit is the version of what follows.
const MARK: &str = "ferrywire-job-1";
const SECRET_DIGITS: usize = 32;
/// Some programs make an id on every rank and use only one, so the oldest ports are given up.
const MAX_RESERVED: usize = 64;

/// Sockets that are bound but never listen. The kernel gives their ports to nobody who asks for any
/// free one, and still lets rank 0 listen there.
static RESERVED: Mutex<VecDeque<OwnedFd>> = Mutex::new(VecDeque::new());

/// Where rank 0 will await the others, and the secret that admits them.
///
/// One process on rank 0's host makes it, and the program hands its bytes to every rank. Whoever
/// has those bytes can join the job.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct UniqueId {
    pub(crate) root: SocketAddr,
    secret: u128,
}

impl UniqueId {
    /// The length of an id in bytes, as in NCCL and rocSHMEM.
    pub const LEN: usize = 128;

    /// A new id. Its address is the first that `settings` listen on, or that of the first real NIC.
    pub fn new(settings: &Settings) -> Result<Self> {
        let secret = random_token()?;
        let settings = settings.clone().fallback("listen", "0.0.0.0:0");
        // An engine that is closed again at once, as it knows which address others can reach.
        let address = Engine::new(settings.transports("tcp").token(&secret))?.address().to_owned();
        Self::of(reserve_port_beside(&address)?, &secret)
    }

    pub(crate) fn of(root: SocketAddr, secret: &str) -> Result<Self> {
        let secret = u128::from_str_radix(secret, 16).map_err(|_| not_an_id())?;
        Ok(Self { root, secret })
    }

    pub(crate) fn secret(&self) -> String {
        format!("{:0SECRET_DIGITS$x}", self.secret)
    }

    /// The form in which it travels: text, padded with zeroes.
    pub fn to_bytes(&self) -> [u8; Self::LEN] {
        let text = format!("{MARK} {} {}", self.secret(), self.root);
        std::array::from_fn(|at| text.as_bytes().get(at).copied().unwrap_or(0))
    }

    /// # Errors
    /// [`Invalid`](ferrywire::ErrorKind::Invalid) unless the bytes are from [`Self::to_bytes`].
    pub fn from_bytes(bytes: &[u8; Self::LEN]) -> Result<Self> {
        let parse = || {
            let text = std::str::from_utf8(bytes).ok()?.trim_end_matches('\0');
            let (secret, root) = text.strip_prefix(MARK)?.trim_start().split_once(' ')?;
            Self::of(root.parse().ok()?, secret).ok()
        };
        parse().filter(|id| id.to_bytes() == *bytes).ok_or_else(not_an_id)
    }
}

/// Leaves the secret out.
impl fmt::Debug for UniqueId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("UniqueId").field("root", &self.root).finish_non_exhaustive()
    }
}

fn not_an_id() -> Error {
    invalid("these bytes are not a unique id from ferrywire: every rank needs all 128 of one id")
}

/// A free port on the host of an engine's `address`, which is one of this process's.
pub(crate) fn reserve_port_beside(address: &str) -> Result<SocketAddr> {
    let reserve = || {
        let (host, _) = text::address(address).ok_or(io::ErrorKind::InvalidInput)?;
        let found = std::net::ToSocketAddrs::to_socket_addrs(&(host, 0))?;
        let wanted = found.min_by_key(SocketAddr::is_ipv6).ok_or(io::ErrorKind::NotFound)?;
        let family = if wanted.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let socket = net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
        net::bind(&socket, &wanted)?;
        // Only now: with this option the kernel may pick a port that another such socket has.
        sockopt::set_socket_reuseaddr(&socket, true)?;
        let bound = net::getsockname(&socket)?.try_into()?;
        let mut reserved = lock(&RESERVED);
        reserved.truncate(MAX_RESERVED - 1);
        reserved.push_front(socket);
        io::Result::Ok(bound)
    };
    reserve().map_err(|cause| Error::system(&format!("no free port beside {address}"), cause))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_that_were_never_filled_in_are_refused() {
        let error = UniqueId::from_bytes(&[0; UniqueId::LEN]).unwrap_err();
        assert!(error.to_string().contains("not a unique id"), "{error}");
    }

    proptest::proptest! {
        #[test]
        fn an_id_survives_its_bytes_and_no_other_bytes_give_it(
            root: SocketAddr, secret: u128, at in 0..UniqueId::LEN, change in 1_u8..,
        ) {
            // Text has no room for IPv6's flow label.
            let id = UniqueId { root: root.to_string().parse().unwrap(), secret };
            let mut bytes = id.to_bytes();
            assert_eq!(UniqueId::from_bytes(&bytes).unwrap(), id);
            assert!(!format!("{id:?}").contains(&id.secret()));
            bytes[at] ^= change;
            assert_ne!(UniqueId::from_bytes(&bytes).ok(), Some(id));
        }
    }
}
