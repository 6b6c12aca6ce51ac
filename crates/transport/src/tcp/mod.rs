//! The TCP provider. A link is one socket, which between hosts is wrapped in encryption.

mod buffer;
mod cipher;
mod cursor;
mod encrypted;
mod noise;
mod primitives;
mod record;
mod socket;

use ferrywire_sys::Fd;

pub use self::encrypted::EncryptedLink;
pub use self::noise::{KEY_SHARE, KeyExchange};
pub use self::record::{Key, Keys, MAX_PAYLOAD, MAX_RECORD, record_len};
pub use self::socket::TcpLink;
use crate::{Error, Link, Offer, Port, PortPair, Result, Setup, Transport};

pub struct Tcp;

impl Transport for Tcp {
    fn ports(&self) -> Vec<Port> {
        Vec::new()
    }

    fn setup(&self) -> Setup {
        Setup::Dialled
    }

    fn may_block(&self) -> bool {
        false
    }

    fn offer(&self, _route: &PortPair) -> Result<(Box<dyn Offer>, Vec<u8>)> {
        Err(no_ports())
    }

    fn answer(&self, _route: &PortPair, _offer: &[u8]) -> Result<(Box<dyn Link>, Vec<u8>)> {
        Err(no_ports())
    }

    fn adopt(&self, socket: Fd) -> Result<Box<dyn Link>> {
        Ok(Box::new(TcpLink::new(socket)?))
    }
}

fn no_ports() -> Error {
    Error::failed("tcp has no ports; its links are dialled")
}
