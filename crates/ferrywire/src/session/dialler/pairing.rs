//! Which of this host's ports to try against which of a peer's.

use ferrywire_transport::{Address, Port, PortPair};

/// How many pairs of addresses are tried between two ports.
const ADDRESS_PAIRS: usize = 4;

/// The port that a rail is there to keep busy. Its other end is whichever port reaches it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Anchor {
    Local(usize),
    Remote(usize),
    /// A local and a remote port, each the nearest to a GPU. No other partner will do.
    Both(usize, usize),
}

/// One anchor for each local port, and one for each remote port that is no local port's first choice.
pub fn anchors(local: &[Port], remote: &[Port]) -> Vec<Anchor> {
    let mut anchors: Vec<_> = (0..local.len()).map(Anchor::Local).collect();
    let first_choice =
        |&anchor: &Anchor| Some(routes(local, remote, anchor, 0).first()?.remote_port);
    let taken: Vec<_> = anchors.iter().filter_map(first_choice).collect();
    anchors.extend((0..remote.len()).filter(|port| !taken.contains(port)).map(Anchor::Remote));
    anchors
}

/// The routes to probe for an anchor, likeliest first: ports on one subnet, then the port in the
/// same place on the other host, then the rest; and within each pair, addresses by rank.
pub fn routes(local: &[Port], remote: &[Port], anchor: Anchor, lane: u8) -> Vec<PortPair> {
    let (own, others, index) = match anchor {
        Anchor::Local(index) | Anchor::Both(index, _) => (local, remote, index),
        Anchor::Remote(index) => (remote, local, index),
    };
    let Some(port) = own.get(index) else { return Vec::new() };
    // A port that is down keeps its place, so that the others keep their partners.
    let is_alike =
        |other: &Port| other.addresses.is_empty() || !address_pairs(port, other).is_empty();
    let place = own[..index].iter().filter(|other| is_alike(other)).count();
    let mut partners: Vec<_> =
        (0..others.len()).filter(|&other| is_alike(&others[other])).collect();
    if !partners.is_empty() {
        let count = partners.len();
        partners.rotate_left(place % count);
    }
    let shares_subnet =
        |other: &Port| address_pairs(port, other).first().is_some_and(|(a, b)| on_one_subnet(a, b));
    partners.sort_by_key(|&other| !shares_subnet(&others[other]));
    if let Anchor::Both(_, only) = anchor {
        partners.retain(|&other| other == only);
    }

    let between = |other: usize| {
        let (local_port, remote_port) =
            if let Anchor::Remote(_) = anchor { (other, index) } else { (index, other) };
        address_pairs(&local[local_port], &remote[remote_port]).into_iter().map(
            move |(here, there)| PortPair {
                local_port,
                local: here.clone(),
                remote_port,
                remote: there.clone(),
                lane,
            },
        )
    };
    partners.into_iter().flat_map(between).collect()
}

fn address_pairs<'a>(here: &'a Port, there: &'a Port) -> Vec<(&'a Address, &'a Address)> {
    let mut pairs = Vec::new();
    for (rank, a) in here.addresses.iter().enumerate() {
        let alike = there.addresses.iter().enumerate().filter(|(_, b)| a.class == b.class);
        pairs
            .extend(alike.map(|(other_rank, b)| ((!on_one_subnet(a, b), rank + other_rank), a, b)));
    }
    pairs.sort_by_key(|&(order, ..)| order);
    pairs.into_iter().take(ADDRESS_PAIRS).map(|(_, a, b)| (a, b)).collect()
}

/// Link-local addresses all look alike, so they prove nothing.
pub fn on_one_subnet(a: &Address, b: &Address) -> bool {
    let is_link_local = match std::net::Ipv6Addr::from(a.bytes).to_canonical() {
        std::net::IpAddr::V4(ip) => ip.is_link_local(),
        std::net::IpAddr::V6(ip) => ip.is_unicast_link_local(),
    };
    let difference = u128::from_be_bytes(a.bytes) ^ u128::from_be_bytes(b.bytes);
    !is_link_local && difference.leading_zeros() >= u32::from(a.prefix.max(b.prefix))
}

#[cfg(test)]
mod tests {
    use std::net::IpAddr;

    use proptest::prelude::*;

    use super::*;

    fn port(addresses: &[(&str, &str)]) -> Port {
        let address = |&(class, ip): &(&str, &str)| match ip.parse().unwrap() {
            IpAddr::V4(ip) => {
                Address { bytes: ip.to_ipv6_mapped().octets(), prefix: 120, class: class.into() }
            }
            IpAddr::V6(ip) => Address { bytes: ip.octets(), prefix: 64, class: class.into() },
        };
        Port { name: String::new(), speed: 0, addresses: addresses.iter().map(address).collect() }
    }

    fn first_choices(local: &[Port], remote: &[Port]) -> Vec<(usize, usize)> {
        let first = |anchor| {
            routes(local, remote, anchor, 0).first().map(|r| (r.local_port, r.remote_port))
        };
        anchors(local, remote).into_iter().filter_map(first).collect()
    }

    #[test]
    fn ports_pair_by_subnet_whatever_their_order() {
        let local = [port(&[("v2", "192.0.2.1")]), port(&[("v2", "198.51.100.1")])];
        let remote = [port(&[("v2", "198.51.100.2")]), port(&[("v2", "192.0.2.2")])];
        assert_eq!(first_choices(&local, &remote), [(0, 1), (1, 0)]);
    }

    #[test]
    fn where_subnets_say_nothing_ports_pair_by_place() {
        let host = |count| vec![port(&[("ib", "fe80::1")]); count];
        assert_eq!(first_choices(&host(3), &host(3)), [(0, 0), (1, 1), (2, 2)]);
        assert_eq!(first_choices(&host(1), &host(2)), [(0, 0), (0, 1)]);
        assert_eq!(first_choices(&host(4), &host(2)), [(0, 0), (1, 1), (2, 0), (3, 1)]);
    }

    #[test]
    fn infiniband_never_pairs_with_roce() {
        let (ib, roce) = (port(&[("ib", "fe80::1")]), port(&[("v2", "192.0.2.1")]));
        let (local, remote) = ([ib.clone(), roce.clone()], [roce.clone(), ib.clone()]);
        assert_eq!(first_choices(&local, &remote), [(0, 1), (1, 0)]);
        assert_eq!(first_choices(&[ib], &[roce]), []);
    }

    #[test]
    fn a_link_local_match_does_not_outrank_a_routed_address() {
        let local = [port(&[("v2 4", "192.0.2.1"), ("v2 6", "fe80::1"), ("v1", "192.0.2.1")])];
        let remote =
            [port(&[("v2 4", "198.51.100.2"), ("v2 6", "fe80::2"), ("v1", "198.51.100.2")])];
        let classes: Vec<_> = routes(&local, &remote, Anchor::Local(0), 0)
            .into_iter()
            .map(|r| r.local.class)
            .collect();
        assert_eq!(classes, ["v2 4", "v2 6", "v1"]);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn every_port_with_a_partner_gets_a_rail(
            hosts in prop::array::uniform2(prop::collection::vec((0..3usize, 0..3u8), 0..6)),
        ) {
            let [local, remote] = hosts.map(|ports| {
                let make = |(kind, subnet)| match kind {
                    0 => port(&[]),
                    _ => port(&[(["", "ib", "v2"][kind], &format!("192.0.{subnet}.1"))]),
                };
                ports.into_iter().map(make).collect::<Vec<_>>()
            });
            let pairs = first_choices(&local, &remote);
            for (i, here) in local.iter().enumerate() {
                for (j, there) in remote.iter().enumerate() {
                    let can_talk = !address_pairs(here, there).is_empty();
                    prop_assert!(can_talk || !pairs.contains(&(i, j)));
                    prop_assert!(!can_talk || pairs.iter().any(|pair| pair.0 == i));
                    prop_assert!(!can_talk || pairs.iter().any(|pair| pair.1 == j));
                }
            }
        }
    }
}
