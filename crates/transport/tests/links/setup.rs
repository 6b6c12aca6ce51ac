use ferrywire_sys::mapping::Mapping;
use ferrywire_transport::shm::SocketDir;
use rustix::fs::{MemfdFlags, ftruncate, memfd_create};

use super::*;

#[test]
fn a_peer_whose_socket_is_out_of_reach_is_not_on_this_host() {
    let (transport, route) = shm();
    let (half, offer) = transport.offer(&route).unwrap();
    drop(half);
    let error = transport.answer(&route, &offer).err().unwrap();
    assert_eq!(error.kind(), ErrorKind::Absent);
    assert!(error.to_string().contains("not on this host"), "{error}");
    assert!(transport.answer(&route, &offer[1..]).err().unwrap().to_string().contains("malformed"));
}

#[test]
fn only_the_holder_of_the_secret_gets_the_link() {
    // A wrong guess finds no socket file, so both go to the abstract socket.
    let options = Options { socket_dir: SocketDir::Off, ..Options::default() };
    let (transport, route) = (ferrywire_transport::open("shm", &options).unwrap(), shm().1);
    for peer_comes in [false, true] {
        let (half, offer) = transport.offer(&route).unwrap();
        let mut guess = offer.clone();
        *guess.last_mut().unwrap() ^= 1;
        let _stranger = transport.answer(&route, &guess).unwrap();
        let peer = peer_comes.then(|| transport.answer(&route, &offer).unwrap().0);
        let link = half.complete(&[]);
        assert_eq!(link.is_ok(), peer_comes);
        if let (Ok(mut link), Some(mut peer)) = (link, peer) {
            send(&mut *peer, b"hello").unwrap();
            drop(peer);
            assert_eq!(read_to_end(&mut *link), b"hello");
        }
    }
}

#[test]
fn a_file_that_could_fault_is_not_mapped() {
    let unsealed = Fd::open(|| Ok(memfd_create("test", MemfdFlags::ALLOW_SEALING)?)).unwrap();
    ftruncate(&unsealed, 1 << 16).unwrap();
    let error = Mapping::adopt(&unsealed, 1 << 16, true).err().unwrap();
    assert!(error.to_string().contains("not sealed"), "{error}");
    let (_mapping, sealed) = Mapping::create(c"test", 1 << 16, true).unwrap();
    assert!(ftruncate(&sealed, 0).is_err());
    let error = Mapping::adopt(&sealed, 1 << 20, true).err().unwrap();
    assert!(error.to_string().contains("65536 bytes where 1048576"), "{error}");
}

#[test]
fn the_kernel_keeps_peers_from_writing_read_only_memory() {
    let (_mapping, file) = Mapping::create(c"test", 100, false).unwrap();
    assert!(Mapping::adopt(&file, 100, true).is_err());
    assert!(rustix::io::write(&file, b"x").is_err());
    assert!(Mapping::adopt(&file, 100, false).is_ok());
}

#[test]
fn a_shortage_of_memory_names_the_bytes_needed_and_free() {
    let error = Segment::allocate(1 << 50, true).err().unwrap().to_string();
    assert!(error.contains("1125899906842624 bytes") && error.contains("are free"), "{error}");
    assert!(Segment::allocate(u64::MAX, true).is_err());
}
