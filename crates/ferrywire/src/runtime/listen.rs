//! The listening sockets, and the address by which peers find them.

use std::io;
use std::net::{IpAddr, SocketAddr};

use ferrywire_sys::Fd;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};

use super::addresses::Addresses;
use crate::error::{Error, Result};
use crate::settings::Config;
use crate::text::{join_address, resolve};

pub(crate) const SOCKET_FLAGS: SocketFlags = SocketFlags::NONBLOCK.union(SocketFlags::CLOEXEC);

pub(crate) struct Listening {
    pub listeners: Vec<Fd>,
    pub addresses: Addresses,
    /// What [`Engine::address`](crate::Engine::address) gives.
    pub address: String,
    /// The engine's own interface.
    pub interface: IpAddr,
}

pub(crate) fn socket_for(address: SocketAddr) -> io::Result<Fd> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    Fd::open(|| Ok(net::socket_with(family, SocketType::STREAM, SOCKET_FLAGS, None)?))
}

fn bind(address: SocketAddr) -> io::Result<(Fd, SocketAddr)> {
    let socket = socket_for(address)?;
    sockopt::set_socket_reuseaddr(&socket, true)?;
    net::bind(&socket, &address)?;
    net::listen(&socket, 4096)?;
    let bound = net::getsockname(&socket)?.try_into()?;
    Ok((socket, bound))
}

fn bind_one(host: &str, port: u16, config: &Config) -> Result<(Fd, SocketAddr)> {
    let name = join_address(host, port);
    let cannot = |cause| Error::system(&format!("cannot listen on {name}"), cause);
    let mut failure = io::ErrorKind::NotFound.into();
    for address in resolve(host, port).map_err(cannot)? {
        config.check_exposure(address)?;
        match bind(address) {
            Ok(bound) => return Ok(bound),
            Err(cause) => failure = cause,
        }
    }
    Err(cannot(failure))
}

pub(crate) fn listen(config: &Config) -> Result<Listening> {
    let bound = config.listen.iter().map(|(host, port)| bind_one(host, *port, config));
    let (listeners, bound) = bound.collect::<Result<(Vec<_>, Vec<_>)>>()?;
    let addresses = Addresses::new(bound);
    let sockets = addresses.sockets();
    let advertised_ip = config.advertise.as_ref().and_then(|(host, _)| host.parse::<IpAddr>().ok());
    let main =
        sockets.iter().find(|socket| Some(socket.ip()) == advertised_ip).unwrap_or(&sockets[0]);
    let address = match &config.advertise {
        Some((host, port)) => {
            join_address(host, port.filter(|&port| port != 0).unwrap_or(main.port()))
        }
        None => main.to_string(),
    };
    Ok(Listening { listeners, interface: main.ip(), addresses, address })
}
