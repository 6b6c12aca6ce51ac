//! The PMI-1 wire protocol, as MPICH's Hydra, Slurm and `ferrywire run` serve it.

use std::net::TcpStream;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, FdFlags};
use rustix::net::{RecvFlags, SendFlags};

use super::{ARRIVALS, Channel, Server, Store, unpublished};
use crate::pmi::{Line, decode, encode};
use crate::{Deadline, Loss};
use ferrywire::{Error, ErrorKind, Result};

const MAX_LINE: usize = 1 << 16;

pub struct Pmi {
    socket: OwnedFd,
    unread: Vec<u8>,
    space: String,
    rank: usize,
    size: usize,
    server: Server,
}

impl Pmi {
    pub fn inherit(
        fd: i32,
        rank: usize,
        size: usize,
        server: Server,
        by: Deadline,
    ) -> Result<Self> {
        // SAFETY: F_GETFD only reads a flag, and fails for a descriptor that is not open.
        let open = unsafe { libc::fcntl(fd, libc::F_GETFD) } >= 0;
        // SAFETY: it is open, and was handed down by the launcher for this use. It stays open
        // for an MPI library in the same process.
        let inherited = open.then(|| unsafe { BorrowedFd::borrow_raw(fd) });
        let inherited = inherited.filter(|fd| rustix::net::sockopt::socket_type(fd).is_ok());
        let inherited = inherited.ok_or_else(|| {
            crate::invalid(format!(
                "the launcher's socket (descriptor {fd}) did not reach this process; \
                 a wrapper must leave inherited descriptors open"
            ))
        })?;
        rustix::io::fcntl_setfd(inherited, FdFlags::CLOEXEC).map_err(broken)?;
        let socket = inherited.try_clone_to_owned().map_err(broken)?;
        Self { socket, unread: Vec::new(), space: String::new(), rank, size, server }.greet(by)
    }

    /// Hydra's port mode, in which the server states the rank and size.
    pub fn dial(address: &str, id: usize, by: Deadline) -> Result<Self> {
        let socket = TcpStream::connect(address)
            .map_err(|error| broken(format!("PMI_PORT {address}: {error}")))?
            .into();
        let server = Server::Other;
        let mut pmi =
            Self { socket, unread: Vec::new(), space: String::new(), rank: 0, size: 0, server };
        pmi.ask(&format!("cmd=initack pmiid={id}"), by)?;
        for _size_rank_and_debug in 0..3 {
            let line = pmi.read_line(by)?;
            pmi.size = line.number("size").unwrap_or(pmi.size);
            pmi.rank = line.number("rank").unwrap_or(pmi.rank);
        }
        if pmi.rank >= pmi.size {
            return Err(broken("it stated no rank and size"));
        }
        pmi.greet(by)
    }

    fn greet(mut self, by: Deadline) -> Result<Self> {
        self.ask("cmd=init pmi_version=1 pmi_subversion=1", by)?;
        let answer = self.ask("cmd=get_my_kvsname", by)?;
        self.space = answer.field("kvsname").ok_or_else(|| unexpected(&answer))?.into();
        Ok(self)
    }

    fn ask(&mut self, request: &str, by: Deadline) -> Result<Line> {
        self.tell(request)?;
        let answer = self.read_line(by)?;
        if answer.field("rc").is_none_or(|code| code == "0") {
            return Ok(answer);
        }
        Err(match answer.number::<usize>("gone") {
            Some(rank) => Error::new(
                ErrorKind::PeerLost,
                format!("rank {rank} exited without joining the job"),
            ),
            None => unexpected(&answer),
        })
    }

    fn tell(&self, request: &str) -> Result<()> {
        let line = format!("{request}\n");
        let mut rest = line.as_bytes();
        while !rest.is_empty() {
            match rustix::net::send(&self.socket, rest, SendFlags::NOSIGNAL) {
                Ok(sent) => rest = &rest[sent..],
                Err(Errno::INTR) => {}
                Err(error) => return Err(broken(error)),
            }
        }
        Ok(())
    }

    fn read_line(&mut self, by: Deadline) -> Result<Line> {
        loop {
            if let Some(end) = self.unread.iter().position(|&byte| byte == b'\n') {
                let line: Vec<u8> = self.unread.drain(..=end).collect();
                return Ok(Line(String::from_utf8_lossy(&line).into_owned()));
            }
            if self.unread.len() > MAX_LINE {
                return Err(broken("its answer has no end"));
            }
            by.check(|| ARRIVALS.into())?;
            let left = by.left().and_then(|left| Timespec::try_from(left).ok());
            let mut chunk = [0; 1024];
            let received = poll(&mut [PollFd::new(&self.socket, PollFlags::IN)], left.as_ref())
                .and_then(|_| rustix::net::recv(&self.socket, &mut chunk, RecvFlags::DONTWAIT));
            match received {
                Ok((0, _)) => return Err(broken("it hung up")),
                Ok((len, _)) => self.unread.extend(&chunk[..len]),
                Err(Errno::INTR | Errno::AGAIN) => {}
                Err(error) => return Err(broken(error)),
            }
        }
    }
}

impl Store for Pmi {
    fn name(&self) -> &'static str {
        if self.server == Server::Own { "ferrywire run" } else { "PMI" }
    }

    fn place(&self) -> (usize, usize) {
        (self.rank, self.size)
    }

    fn channel(&self) -> Channel {
        if self.server == Server::Own { Channel::Private } else { Channel::Open }
    }

    fn publish(&mut self, key: &str, value: &str, by: Deadline) -> Result<()> {
        let space = &self.space;
        let rank = self.rank;
        let value = encode(value);
        self.ask(&format!("cmd=put kvsname={space} key=ferrywire-{key}-{rank} value={value}"), by)?;
        self.ask("cmd=barrier_in", by).map(drop)
    }

    fn get(&mut self, rank: usize, key: &str, by: Deadline) -> Result<String> {
        let request = format!("cmd=get kvsname={} key=ferrywire-{key}-{rank}", self.space);
        self.ask(&request, by)?
            .field("value")
            .and_then(decode)
            .ok_or_else(|| unpublished(rank, key))
    }

    // From here on the job is ending, and a launcher that has gone needs no telling.

    fn blame(&mut self, loss: &Loss) {
        if self.server == Server::Own {
            let status = loss.status.map(|status| format!(" exitcode={status}"));
            let request = format!("cmd=blame rank={}{}", loss.rank, status.unwrap_or_default());
            let _ = self.ask(&request, soon());
        }
    }

    fn takes_abort(&self) -> bool {
        self.server == Server::Other
    }

    fn abort(&mut self, status: i32, _reason: &str) {
        let _ = self.tell(&format!("cmd=abort exitcode={status}"));
    }

    fn finish(&mut self) {
        let _ = self.ask("cmd=finalize", soon());
    }
}

fn soon() -> Deadline {
    Deadline::after(Some(Duration::from_secs(5)))
}

fn unexpected(answer: &Line) -> Error {
    broken(format!("it answered {:?}", answer.0.trim_end()))
}

fn broken(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::PeerLost, format!("the launcher's PMI server failed: {cause}"))
}
