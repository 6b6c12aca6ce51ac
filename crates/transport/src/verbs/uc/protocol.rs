//! One end of a reliable, ordered stream of messages over a path that drops, repeats and reorders.

use std::fmt;
use std::time::Duration;

use super::header::{Header, ahead};
use super::receiver::Receiver;
use super::sender::Sender;

/// The most messages that are unacknowledged, or held unread.
pub const WINDOW: u32 = u64::BITS;

/// How long an acknowledgement waits for a message to ride on, and for how many arrivals at most.
const ACK_DELAY: Duration = Duration::from_micros(50);
const ACK_EVERY: u32 = 4;
/// The peer is given up after this long a silence, if that many transmissions went unanswered.
const PATIENCE: Duration = Duration::from_secs(4);
const LEAST_TRIES: u32 = 10;

/// What the ends exchange beforehand. The other end has the same with the sides swapped.
#[derive(Clone, Copy, Debug)]
pub struct Config {
    /// Random numbers. Each names its end of the link, and numbers that end's first message.
    pub local_nonce: u32,
    pub remote_nonce: u32,
    /// How many unread messages each end can hold: 1 to [`WINDOW`].
    pub local_window: u32,
    pub remote_window: u32,
}

/// Why a link has to end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Silence { tries: u32, time: Duration },
    FalseAcknowledgement,
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Silence { tries, time } => {
                write!(f, "the peer answered none of {tries} retransmissions in {time:.1?}")
            }
            Self::FalseAcknowledgement => f.write_str("the peer acknowledged a message never sent"),
        }
    }
}

impl std::error::Error for Fault {}

/// A state machine with no I/O and no clock: `now` is the time since any fixed moment.
///
/// It holds no bytes. The caller keeps each payload it sends under its sequence number modulo
/// [`WINDOW`], and names each that it receives by a `T` of its choice.
///
/// After any input, send what [`Self::poll_transmit`] gives until it gives `None`, and call
/// [`Self::handle_timeout`] no later than [`Self::deadline`].
///
/// ```
/// use ferrywire_transport::verbs::uc::{Config, Protocol};
///
/// let end = |local_nonce, remote_nonce| {
///     Protocol::new(Config { local_nonce, remote_nonce, local_window: 8, remote_window: 8 })
/// };
/// let (mut a, mut b) = (end(1, 2), end(2, 1));
/// let now = std::time::Duration::ZERO;
/// let sequence = a.push(now);
/// let _lost = a.poll_transmit(now);
///
/// let now = a.deadline().unwrap();
/// a.handle_timeout(now)?;
/// let header = a.poll_transmit(now).unwrap();
/// assert_eq!(header.sequence, sequence);
/// assert_eq!(b.handle_message(now, &header, "payload")?, None);
/// assert_eq!(b.handle_message(now, &header, "payload")?, Some("payload"));
/// assert_eq!((b.pop(), b.pop()), (Some("payload"), None));
/// # Ok::<(), ferrywire_transport::verbs::uc::Fault>(())
/// ```
#[derive(Debug)]
pub struct Protocol<T> {
    config: Config,
    sender: Sender,
    receiver: Receiver<T>,
    /// The newest serial sent, and the highest received.
    serial: u32,
    echo: u32,
    /// When the peer must be told of this end's state, and how many arrivals it has not heard of.
    acknowledge_by: Option<Duration>,
    arrivals: u32,
    told_limit: u32,
    /// When the first unanswered timeout came, and how many have.
    silence: Option<(Duration, u32)>,
}

impl<T> Protocol<T> {
    pub fn new(config: Config) -> Self {
        let receiver = Receiver::new(config.remote_nonce, config.local_window.clamp(1, WINDOW));
        Self {
            config,
            sender: Sender::new(config.local_nonce, config.remote_window.clamp(1, WINDOW)),
            told_limit: receiver.limit(),
            receiver,
            serial: config.local_nonce,
            echo: config.remote_nonce,
            acknowledge_by: None,
            arrivals: 0,
            silence: None,
        }
    }

    /// The number that [`Self::push`] would give.
    pub fn next_sequence(&self) -> Option<u32> {
        (self.sender.unacknowledged() < WINDOW).then_some(self.sender.next)
    }

    /// Queues a message, and gives its sequence number. `None` is back-pressure.
    pub fn push(&mut self, now: Duration) -> Option<u32> {
        self.next_sequence().inspect(|_| self.sender.push(now))
    }

    /// The next header to send, with the payload of its `sequence` if it has one.
    pub fn poll_transmit(&mut self, now: Duration) -> Option<Header> {
        let sequence = self.sender.due();
        if sequence.is_none() && self.acknowledge_by.is_none_or(|time| now < time) {
            return None;
        }
        self.serial = self.serial.wrapping_add(1);
        if let Some(sequence) = sequence {
            self.sender.transmitted(now, sequence, self.serial);
        }
        self.acknowledge_by = None;
        self.arrivals = 0;
        self.told_limit = self.receiver.limit();
        Some(Header {
            link: self.config.remote_nonce,
            serial: self.serial,
            echo: self.echo,
            acknowledged: self.receiver.expected,
            selected: self.receiver.selected,
            limit: self.told_limit,
            sequence,
        })
    }

    /// Takes a message. The payload comes back unless it is new, in which case it is acknowledged
    /// and kept for [`Self::pop`].
    pub fn handle_message(
        &mut self,
        now: Duration,
        header: &Header,
        payload: T,
    ) -> Result<Option<T>, Fault> {
        if header.link != self.config.local_nonce {
            return Ok(Some(payload));
        }
        self.silence = None;
        if ahead(header.serial, self.echo) > 0 {
            self.echo = header.serial;
        }
        if !self.sender.acknowledge(now, header, self.serial) {
            return Err(Fault::FalseAcknowledgement);
        }
        let Some(sequence) = header.sequence else { return Ok(Some(payload)) };
        let in_turn = sequence == self.receiver.expected && self.receiver.selected == 0;
        let refused = self.receiver.offer(sequence, payload);
        self.arrivals += 1;
        if in_turn && refused.is_none() && self.arrivals < ACK_EVERY {
            self.acknowledge_by.get_or_insert(now + ACK_DELAY);
        } else {
            self.acknowledge_by = Some(Duration::ZERO);
        }
        Ok(refused)
    }

    /// Does nothing before the deadline.
    pub fn handle_timeout(&mut self, now: Duration) -> Result<(), Fault> {
        if self.sender.deadline.is_none_or(|deadline| now < deadline) {
            return Ok(());
        }
        let (since, tries) = self.silence.unwrap_or((now, 0));
        let time = now.saturating_sub(since);
        if tries >= LEAST_TRIES && time >= PATIENCE {
            return Err(Fault::Silence { tries, time });
        }
        self.silence = Some((since, tries + 1));
        self.sender.time_out(now, self.serial);
        Ok(())
    }

    /// When there is next something to do, if no message comes.
    pub fn deadline(&self) -> Option<Duration> {
        self.sender.deadline.into_iter().chain(self.acknowledge_by).min()
    }

    /// Stops holding an acknowledgement back: for a caller that is about to sleep.
    pub fn hurry(&mut self) {
        self.acknowledge_by = self.acknowledge_by.and(Some(Duration::ZERO));
    }

    /// The next payload of the stream, if it has come.
    pub fn front(&self) -> Option<&T> {
        self.receiver.front()
    }

    /// Takes [`Self::front`], which makes room for another.
    pub fn pop(&mut self) -> Option<T> {
        let payload = self.receiver.pop()?;
        let untold = self.receiver.limit().wrapping_sub(self.told_limit);
        if untold >= self.config.local_window.div_ceil(2) {
            self.acknowledge_by = Some(Duration::ZERO);
        }
        Some(payload)
    }

    pub fn unacknowledged(&self) -> u32 {
        self.sender.unacknowledged()
    }

    /// How many messages may be on their way at present.
    pub fn congestion_window(&self) -> u32 {
        self.sender.window
    }

    pub fn round_trip(&self) -> Duration {
        self.sender.round_trip.smoothed()
    }

    pub fn retransmissions(&self) -> u64 {
        self.sender.retransmissions
    }
}
