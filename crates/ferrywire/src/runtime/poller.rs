//! Waiting on descriptors. Each is armed for one event, so a hot connection's wake nobody.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use ferrywire_sys::Fd;
use ferrywire_sys::sync::read;
use ferrywire_transport::Sleep;
use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

use super::mailbox::Mailbox;

#[derive(Clone, Copy)]
pub enum Token {
    Mailbox,
    /// The process was stopped, and runs again.
    Resumed,
    Listener(usize),
    Handshake(u64),
    Peer(u64),
}

impl Token {
    fn pack(self) -> EventData {
        EventData::new_u64(match self {
            Self::Mailbox | Self::Resumed => 0,
            Self::Listener(index) => (index as u64) << 2 | 1,
            Self::Handshake(key) => key << 2 | 2,
            Self::Peer(serial) => serial << 2 | 3,
        })
    }

    fn unpack(data: EventData) -> Self {
        match (data.u64() & 3, data.u64() >> 2) {
            (0, _) => Self::Mailbox,
            (1, index) => Self::Listener(index as usize),
            (2, key) => Self::Handshake(key),
            (_, serial) => Self::Peer(serial),
        }
    }
}

pub struct Poller {
    epoll: Fd,
}

impl Poller {
    pub fn new<C>(mailbox: &Mailbox<C>) -> io::Result<Self> {
        let epoll = Fd::open(|| Ok(epoll::create(CreateFlags::CLOEXEC)?))?;
        if let Some(event) = read(&mailbox.event).as_ref() {
            epoll::add(&epoll, event, Token::Mailbox.pack(), EventFlags::IN)?;
        }
        Ok(Self { epoll })
    }

    pub fn arm(&self, fd: impl AsFd, interest: EventFlags, token: Token) {
        let (data, flags) = (token.pack(), interest | EventFlags::ONESHOT);
        let armed = match epoll::modify(&self.epoll, &fd, data, flags) {
            Err(Errno::NOENT) => epoll::add(&self.epoll, &fd, data, flags),
            other => other,
        };
        if let Err(cause) = armed {
            tracing::error!("cannot watch a descriptor, so its peer will seem silent: {cause}");
        }
    }

    /// The caller keeps the links alive meanwhile.
    pub fn arm_all(&self, sleep: &Sleep, token: Token) {
        let only_writable = sleep.writable.iter().filter(|fd| !sleep.readable.contains(fd));
        for fd in sleep.readable.iter().chain(only_writable) {
            let mut interest = EventFlags::empty();
            interest.set(EventFlags::IN, sleep.readable.contains(fd));
            interest.set(EventFlags::OUT, sleep.writable.contains(fd));
            // SAFETY: a link's descriptors are open while it lives.
            self.arm(unsafe { BorrowedFd::borrow_raw(*fd) }, interest, token);
        }
    }

    pub fn wait(&self, limit: Duration) -> Vec<Token> {
        let mut limit = Timespec::try_from(limit).unwrap_or_default();
        // `epoll_wait` counts in milliseconds, and a backoff is shorter.
        if limit.tv_sec == 0 && (1..2_000_000).contains(&limit.tv_nsec) {
            if poll(&mut [PollFd::new(&self.epoll, PollFlags::IN)], Some(&limit)) == Ok(0) {
                return Vec::new();
            }
            limit = Timespec::default();
        }
        let mut events = [MaybeUninit::<Event>::uninit(); 256];
        match epoll::wait(&self.epoll, &mut events, Some(&limit)) {
            Ok((ready, _)) => ready.iter().map(|event| Token::unpack(event.data)).collect(),
            // This thread blocks signals, so only a stop interrupts it.
            Err(Errno::INTR) => vec![Token::Resumed],
            Err(_) => Vec::new(),
        }
    }
}
