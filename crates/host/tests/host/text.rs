//! The parser of each grammar.

use proptest::prelude::*;

use ferrywire_host::text::*;

#[test]
fn sizes_are_read_as_typed() {
    for (text, bytes) in [
        ("8", 8),
        (" 4k ", 4096),
        ("1 MiB", 1 << 20),
        ("1.5G", 3 << 29),
        ("\"2KB\"\r", 2048),
        ("18446744073709551615", u64::MAX),
    ] {
        assert_eq!(size(text).unwrap(), bytes, "{text}");
    }
    for text in ["", "K", "-1", "-1K", "1.5", "1,5G", "4X", "nan", "99999999999T"] {
        assert!(size(text).is_none(), "{text}");
    }
}

#[test]
fn ipv6_addresses_are_not_cut_at_a_colon() {
    for (text, host, port) in [
        ("[::1]:9000", "::1", Some(9000)),
        ("2001:db8::1", "2001:db8::1", None),
        ("[2001:db8::1]", "2001:db8::1", None),
        ("::1:15000", "::1", Some(15000)),
        ("fe80::1%eth0:15000", "fe80::1%eth0", Some(15000)),
        ("fe80::1%eth0", "fe80::1%eth0", None),
        (" node-1.example:80\n", "node-1.example", Some(80)),
        ("192.0.2.1", "192.0.2.1", None),
    ] {
        assert_eq!(address(text).unwrap(), (host.to_owned(), port), "{text}");
    }
    for text in ["", ":80", "host:", "host:99999", "[::1", "[::1]80", "tcp://host:80", "a b:1"] {
        assert!(address(text).is_none(), "{text}");
    }
}

#[test]
fn a_zone_is_an_interfaces_name_or_number() {
    for zone in ["eth0", "7", "bond0.100", "br-0a1b", "ib0_1"] {
        let host = format!("fe80::1%{zone}");
        assert_eq!(address(&format!("[{host}]:80")), Some((host, Some(80))));
    }
    let long = "e".repeat(16);
    for zone in ["", "\x1b[2J", "a\nb", "a b", "a%b", "a/b", "a]", "a\u{202e}b", "a\0", &long] {
        for text in [format!("fe80::1%{zone}"), format!("[fe80::1%{zone}]:80")] {
            assert_eq!(address(&text), None, "{text:?}");
        }
    }
    assert_eq!(address(&"a".repeat(255)), None);
}

#[test]
fn numbers_are_read_as_their_owners_read_them() {
    // The text, then what ferrywire, `strtoll` and `atoi` make of it.
    for (text, own, by_strtoll, by_atoi) in [
        (" '106'\r", Some(106), Some(106), Some(106)),
        ("0x6A", Some(106), Some(106), Some(106)),
        ("+7", Some(7), Some(7), Some(7)),
        ("-1", Some(-1), Some(-1), Some(-1)),
        ("010", Some(10), Some(8), Some(10)),
        ("08", Some(8), None, Some(8)),
        ("106 # lossless", None, Some(106), Some(106)),
        ("106#lossless", None, Some(106), Some(106)),
        ("3.0", None, Some(3), Some(3)),
        // Those two would take a part of these, or 0, which nobody meant.
        ("1O6", None, None, None),
        ("0x", None, None, None),
        ("five", None, None, None),
        ("--1", None, None, None),
        ("0x-1", None, None, None),
        ("５", None, None, None),
        ("99999999999999999999", None, None, None),
    ] {
        let read = [Dialect::Own, Dialect::Strtoll, Dialect::Atoi].map(|it| number(text, it));
        assert_eq!(read, [own, by_strtoll, by_atoi], "{text:?}");
    }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn addresses_round_trip(ip: std::net::IpAddr, port: u16) {
        let host = ip.to_string();
        let split = address(&join_address(&host, port)).unwrap();
        prop_assert_eq!(split, (host, Some(port)));
    }

    #[test]
    fn what_is_accepted_reads_back_the_same(text in "[\\[\\]:%a-f0-9. \"é]{0,12}") {
        if let Some((host, Some(port))) = address(&text) {
            let again = address(&join_address(&host, port)).unwrap();
            prop_assert_eq!(again, (host, Some(port)));
        }
        if let Some(bytes) = size(&text) {
            prop_assert_eq!(size(&bytes.to_string()).unwrap(), bytes);
        }
    }
}
