//! The same-host provider.
//!
//! Two processes are on one host when one can reach the other's Unix socket and show it a secret.
//! Names play no part. The socket is a short-lived file in a directory that they share, or failing
//! that an abstract one within a network namespace. Memory travels as sealed descriptors, so it takes
//! no room in `/dev/shm` and a crash leaves none behind.

mod link;
mod ring;
mod segment;
mod sharing;
mod socket;
mod socket_dir;
mod socket_file;
mod window;

// The ring takes its atomics from here, so that its loom model can supply others.
use std::sync::atomic;

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

pub use segment::Segment;
pub use socket_dir::SocketDir;
pub use window::{Grant, Window};

use self::link::{RINGS_LEN, ShmLink, Side};
use self::socket::{Label, Name};
use self::socket_dir::Directory;
use self::socket_file::SocketFile;
use crate::{Address, Error, ErrorKind, Link, Offer, Options, Port, PortPair, Result, Transport};
use ferrywire_sys::Fd;
use ferrywire_sys::mapping::Mapping;
use ferrywire_sys::owner::{self, Owner};

/// The answer of a peer that went to the socket file, and to the abstract socket, which is all that
/// released engines know. Anyone can bind an abstract name in another network namespace and learn the
/// secret, so only the socket that the answer names is looked at.
const AT_FILE: &[u8] = b"file";
const AT_ABSTRACT: &[u8] = b"";

pub fn open(options: &Options) -> Result<Arc<dyn Transport>> {
    Ok(Arc::new(Shm { own_user_only: options.own_user_only, directory: Directory::open(options)? }))
}

struct Shm {
    own_user_only: bool,
    directory: Option<Directory>,
}

impl Shm {
    /// The socket, and the answer that says which it is. The file is first, as it can be checked.
    fn connect(&self, name: Name, secret: Label) -> Result<(Fd, &'static [u8])> {
        use io::ErrorKind::{ConnectionRefused, NotFound, PermissionDenied};
        let is_absent =
            |it: &io::Error| matches!(it.kind(), ConnectionRefused | NotFound | PermissionDenied);
        let at_file = self.directory.as_ref().map(|directory| directory.connect(name, secret));
        let reached = match at_file.filter(|it| !it.as_ref().is_err_and(is_absent)) {
            Some(reached) => reached.map(|socket| (socket, AT_FILE)),
            None => socket::abstract_address(name)
                .and_then(|it| socket::connect(&it))
                .map(|socket| (socket, AT_ABSTRACT)),
        };
        reached.map_err(|cause| match is_absent(&cause) {
            true => Error::new(
                ErrorKind::Absent,
                "the peer is not on this host, or shares neither a network namespace nor a socket \
                 directory (FERRYWIRE_SOCKET_DIR)",
            ),
            false => socket_failed(cause),
        })
    }
}

impl Transport for Shm {
    fn ports(&self) -> Vec<Port> {
        let address = Address { bytes: [0; 16], prefix: 0, class: "shm".into() };
        vec![Port { name: "shm".into(), speed: 0, addresses: vec![address] }]
    }

    fn has_devices(&self) -> bool {
        false
    }

    fn shares_memory(&self) -> bool {
        true
    }

    fn may_block(&self) -> bool {
        false
    }

    fn offer(&self, _route: &PortPair) -> Result<(Box<dyn Offer>, Vec<u8>)> {
        // Any local user can list the name, hence the secret.
        let secret = ferrywire_sys::random()?;
        let file = self.directory.as_ref().and_then(|directory| directory.listen(secret));
        let name = file.as_ref().map_or_else(ferrywire_sys::random, |file| Ok(file.name))?;
        let listener = socket::abstract_address(name)
            .and_then(|it| socket::listen(&it))
            .map_err(socket_failed)?;
        // Released engines refuse an offer that is anything but these two.
        Ok((Box::new(Listening { listener, file, secret }), [name, secret].concat()))
    }

    fn answer(&self, _route: &PortPair, offer: &[u8]) -> Result<(Box<dyn Link>, Vec<u8>)> {
        let (&[name, secret], []) = offer.as_chunks() else {
            return Err(Error::failed("the peer's offer of shared memory is malformed"));
        };
        let (doorbell, answer) = self.connect(name, secret)?;
        // The secret authenticates this end. The other end is trusted only for its user id.
        if self.own_user_only
            && owner::of_unix_peer(&doorbell).map_err(socket_failed)? != Owner::ThisUser
        {
            return Err(Error::failed(
                "the peer's Unix socket is another user's; give both ends a token \
                 (FERRYWIRE_TOKEN), or set insecure (FERRYWIRE_INSECURE=1)",
            ));
        }
        let (rings, rings_file) = Mapping::create_sparse(c"ferrywire-rings", RINGS_LEN)?;
        let [files, their_files] = socket::pair().map_err(socket_failed)?;
        socket::send_files(&doorbell, secret, &[rings_file.as_fd(), their_files.as_fd()])
            .map_err(socket_failed)?;
        Ok((Box::new(ShmLink::new(Side::Answered, rings, doorbell, files)), answer.to_vec()))
    }
}

struct Listening {
    listener: Fd,
    file: Option<SocketFile>,
    secret: Label,
}

impl Offer for Listening {
    /// The peer connected and sent its files before it answered, so nothing here has to wait.
    fn complete(self: Box<Self>, answer: &[u8]) -> Result<Box<dyn Link>> {
        let mut failure =
            Error::new(ErrorKind::Absent, "the peer did not reach this host's socket");
        let listener = match &self.file {
            Some(file) if answer == AT_FILE => &file.listener,
            _ => &self.listener,
        };
        for _ in 0..=socket::BACKLOG {
            let doorbell = match socket::accept(listener) {
                Ok(doorbell) => doorbell,
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => break,
                Err(cause) => return Err(socket_failed(cause)),
            };
            match socket::receive_files(&doorbell) {
                Ok((secret, files)) if secret == self.secret => {
                    let [rings, files] = <[Fd; 2]>::try_from(files)
                        .map_err(|_| Error::failed("the peer passed the wrong descriptors"))?;
                    let rings = Mapping::adopt(&rings, RINGS_LEN, true)?;
                    return Ok(Box::new(ShmLink::new(Side::Offered, rings, doorbell, files)));
                }
                Err(cause) if cause.kind() == io::ErrorKind::Other => {
                    failure = socket_failed(cause)
                }
                _ => {}
            }
        }
        Err(failure)
    }
}

fn socket_failed(cause: io::Error) -> Error {
    Error::os("the Unix socket for shared memory failed", cause)
}
