//! A Unix socket on which rank 0 hands a secret to the ranks of its host. Each end asks the kernel
//! who the other is, so it needs no key and no file.

use std::io::{self, Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::Arc;
use std::time::Duration;

use rustix::net::{self, AddressFamily, Shutdown, SocketAddrUnix, SocketType};

use super::Deadline;
use ferrywire::{Error, Result};

/// Listens until it is dropped.
pub struct SecretSocket(Arc<UnixListener>);

impl SecretSocket {
    /// Sends `secret` to every process of this user that connects.
    pub fn start(name: &str, secret: String) -> Result<Self> {
        let name = socket_name(name);
        let failed = |cause| Error::system(&format!("the job's meeting socket @{name}"), cause);
        let address = SocketAddr::from_abstract_name(&name).map_err(failed)?;
        let listener = Arc::new(UnixListener::bind_addr(&address).map_err(failed)?);
        let server = Self(listener.clone());
        let thread = std::thread::Builder::new().name("ferrywire-job".into());
        thread.spawn(move || serve(&listener, &secret)).map_err(failed)?;
        Ok(server)
    }

    /// The secret, if a process of this user serves one under `name`.
    pub fn fetch(name: &str, deadline: Deadline) -> Option<String> {
        // Without blocking, as another user's socket of that name need never accept.
        let socket = net::socket_with(
            AddressFamily::UNIX,
            SocketType::STREAM,
            net::SocketFlags::NONBLOCK | net::SocketFlags::CLOEXEC,
            None,
        )
        .ok()?;
        let address = SocketAddrUnix::new_abstract_name(socket_name(name).as_bytes()).ok()?;
        net::connect(&socket, &address).ok()?;
        let host = Some(UnixStream::from(socket)).filter(is_this_user)?;
        host.set_nonblocking(false).ok()?;
        host.set_read_timeout(deadline.left()).ok()?;
        let mut secret = String::new();
        host.take(1024).read_to_string(&mut secret).ok()?;
        Some(secret).filter(|secret| !secret.is_empty())
    }
}

impl Drop for SecretSocket {
    /// Wakes the thread, which closes the socket.
    fn drop(&mut self) {
        let _ = net::shutdown(&*self.0, Shutdown::Both);
    }
}

fn serve(listener: &UnixListener, secret: &str) {
    ferrywire_sys::block_signals();
    loop {
        match listener.accept() {
            // A client that has gone is reported later, as a missing rank.
            Ok((mut client, _)) if is_this_user(&client) => _ = client.write(secret.as_bytes()),
            Ok(_) => {}
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => return,
            // Descriptors or memory are short for now.
            Err(_) => std::thread::sleep(Duration::from_millis(10)),
        }
    }
}

fn socket_name(name: &str) -> String {
    format!("ferrywire-job-{}-{name}", rustix::process::geteuid().as_raw())
}

fn is_this_user(socket: &UnixStream) -> bool {
    let credentials = net::sockopt::socket_peercred(socket);
    credentials.is_ok_and(|credentials| credentials.uid == rustix::process::geteuid())
}
