//! The connection handle, which the host carries from a listener to those who dial it.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use crate::failure::{Failure, Result};
use crate::net::Protocol;
use crate::{pack_words, unpack_words};

/// What FlagCX leaves untouched of its handle. NCCL has 128 bytes.
pub const SIZE: usize = 56;

const MAGIC: u32 = u32::from_le_bytes(*b"FWnc");
/// Of the handle, the greeting and the advertisements.
const VERSION: u8 = 2;
/// It lacks only [`Protocol::GpuRdma`], so a handle without that keeps this number.
const FIRST_VERSION: u8 = 1;

#[derive(Clone, Copy, PartialEq, Eq)]
#[cfg_attr(test, derive(Debug))]
pub struct Handle {
    pub address: SocketAddr,
    /// The listening engine's token.
    pub secret: u128,
    pub listener: u64,
    /// The protocol that the listener insists on.
    pub protocol: Option<Protocol>,
    /// The dialler's own note of its unfinished attempt, or 0.
    pub attempt: u64,
}

impl Handle {
    pub fn encode(&self) -> [u8; SIZE] {
        let ip = match self.address.ip() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped().to_bits(),
            IpAddr::V6(ip) => ip.to_bits(),
        };
        let version =
            if self.protocol == Some(Protocol::GpuRdma) { VERSION } else { FIRST_VERSION };
        let head = u64::from(MAGIC)
            | u64::from(version) << 32
            | self.protocol.map_or(0, |protocol| protocol as u64) << 40
            | u64::from(self.address.port()) << 48;
        let halves = |wide: u128| [wide as u64, (wide >> 64) as u64];
        let [ip_low, ip_high] = halves(ip);
        let [secret_low, secret_high] = halves(self.secret);
        let words = [head, ip_low, ip_high, secret_low, secret_high, self.listener, self.attempt];
        let mut bytes = [0; SIZE];
        pack_words(&words, &mut bytes);
        bytes
    }

    pub fn decode(bytes: &[u8; SIZE]) -> Result<Self> {
        let [head, ip_low, ip_high, secret_low, secret_high, listener, attempt] =
            unpack_words(bytes).unwrap_or_default();
        if head as u32 != MAGIC {
            return Err(Failure::usage(
                "the peer's handle is not ferrywire's: every rank must load this plugin",
            ));
        }
        let version = (head >> 32) as u8;
        if !(FIRST_VERSION..=VERSION).contains(&version) {
            return Err(Failure::usage(format_args!(
                "the peer's plugin speaks version {version} and this one {VERSION}: \
                 install the same ferrywire on every host"
            )));
        }
        let whole = |low, high| u128::from(low) | u128::from(high) << 64;
        let ip = Ipv6Addr::from_bits(whole(ip_low, ip_high)).to_canonical();
        Ok(Self {
            address: SocketAddr::new(ip, (head >> 48) as u16),
            secret: whole(secret_low, secret_high),
            listener,
            protocol: Protocol::from_number(head >> 40 & 0xff),
            attempt,
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_handle_survives_the_trip(
            (ip, port, secret, listener, attempt) in any::<(IpAddr, u16, u128, u64, u64)>(),
            protocol in 0..4u64,
        ) {
            let address = SocketAddr::new(ip.to_canonical(), port);
            let protocol = Protocol::from_number(protocol);
            let handle = Handle { address, secret, listener, protocol, attempt };
            prop_assert_eq!(Handle::decode(&handle.encode()).unwrap(), handle);

            let mut later = handle.encode();
            prop_assert_eq!(later[4] == VERSION, protocol == Some(Protocol::GpuRdma));
            later[4] = VERSION + 1;
            prop_assert!(Handle::decode(&later).unwrap_err().message.contains("version 3"));
        }

        #[test]
        fn another_plugins_handle_is_refused(bytes in any::<[u8; SIZE]>()) {
            prop_assert!(Handle::decode(&bytes).unwrap_err().message.contains("every rank"));
        }
    }
}
