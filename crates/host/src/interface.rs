//! This process's network interfaces.

use std::ffi::CStr;
use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::Path;

use crate::sysfs;

/// An address with the length of its subnet's prefix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Subnet {
    pub address: IpAddr,
    /// Of 32 bits for IPv4, of 128 for IPv6.
    pub prefix: u8,
}

impl Subnet {
    /// The address as IPv6, with IPv4 mapped, and the prefix out of 128 bits.
    pub fn mapped(&self) -> (Ipv6Addr, u8) {
        match self.address {
            IpAddr::V4(address) => (address.to_ipv6_mapped(), self.prefix.min(32) + 96),
            IpAddr::V6(address) => (address, self.prefix.min(128)),
        }
    }

    /// The subnet's first address.
    pub fn network(&self) -> IpAddr {
        let (address, prefix) = self.mapped();
        let mask = u128::MAX.checked_shl(128 - u32::from(prefix)).unwrap_or(0);
        Ipv6Addr::from_bits(address.to_bits() & mask).to_canonical()
    }

    pub fn contains(&self, address: IpAddr) -> bool {
        Self { address, prefix: self.prefix }.network() == self.network()
    }
}

impl fmt::Display for Subnet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.network(), self.prefix)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Interface {
    pub name: String,
    /// It is up and has a carrier.
    pub running: bool,
    pub loopback: bool,
    /// Megabits a second, or 0 if unknown.
    pub speed: u64,
    pub addresses: Vec<Subnet>,
}

/// The interfaces of this thread's network namespace, in the kernel's order.
pub fn interfaces() -> Vec<Interface> {
    let mut found = addressed();
    for interface in &mut found {
        let speed = Path::new("/sys/class/net").join(&interface.name).join("speed");
        interface.speed = sysfs::number(speed).unwrap_or(0);
    }
    found
}

/// The interfaces without their speeds, which some drivers take milliseconds to report.
pub fn addressed() -> Vec<Interface> {
    let mut head = std::ptr::null_mut();
    // SAFETY: `head` is a place for the list's address.
    if unsafe { libc::getifaddrs(&mut head) } != 0 {
        return Vec::new();
    }
    let mut found: Vec<Interface> = Vec::new();
    let mut next = head;
    // SAFETY: each link is null or an entry of the list, which lives until it is freed below.
    while let Some(entry) = unsafe { next.as_ref() } {
        next = entry.ifa_next;
        // SAFETY: an entry's name is a C string, and its addresses are null or socket addresses.
        let (label, address, mask) =
            unsafe { (CStr::from_ptr(entry.ifa_name), ip(entry.ifa_addr), ip(entry.ifa_netmask)) };
        let label = label.to_string_lossy();
        // `eth0:1` labels one more address of `eth0`.
        let name = label.split(':').next().unwrap_or_default();
        let index = found.iter().position(|known| known.name == name).unwrap_or_else(|| {
            let has = |flag: libc::c_int| entry.ifa_flags & flag as u32 != 0;
            found.push(Interface {
                name: name.to_owned(),
                running: has(libc::IFF_UP) && has(libc::IFF_RUNNING),
                loopback: has(libc::IFF_LOOPBACK),
                ..Interface::default()
            });
            found.len() - 1
        });
        if let (Some(address), Some(mask)) = (address, mask) {
            let prefix = match mask {
                IpAddr::V4(mask) => mask.to_bits().leading_ones(),
                IpAddr::V6(mask) => mask.to_bits().leading_ones(),
            };
            found[index].addresses.push(Subnet { address, prefix: prefix as u8 });
        }
    }
    // SAFETY: the list came from `getifaddrs`, and nothing refers to it any more.
    unsafe { libc::freeifaddrs(head) };
    found
}

/// # Safety
/// `address` is null, or points to a whole socket address of the family that it states.
unsafe fn ip(address: *const libc::sockaddr) -> Option<IpAddr> {
    // SAFETY: the caller's promise.
    unsafe {
        match i32::from(address.as_ref()?.sa_family) {
            libc::AF_INET => {
                let address = address.cast::<libc::sockaddr_in>().read_unaligned();
                Some(Ipv4Addr::from_bits(u32::from_be(address.sin_addr.s_addr)).into())
            }
            libc::AF_INET6 => {
                Some(address.cast::<libc::sockaddr_in6>().read_unaligned().sin6_addr.s6_addr.into())
            }
            _ => None,
        }
    }
}
