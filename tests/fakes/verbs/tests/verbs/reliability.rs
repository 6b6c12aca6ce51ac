//! The UC protocol on a seeded network with a virtual clock.

use std::collections::BTreeMap;
use std::time::Duration;

use ferrywire_transport::verbs::uc::{Config, Fault, Header, Protocol, WINDOW};

use crate::harness::Random;

const MILLISECOND: Duration = Duration::from_millis(1);

/// Chances in a hundred, and the delay each way.
#[derive(Clone, Copy, Debug, Default)]
struct Impairment {
    loss: u64,
    repeat: u64,
    /// Held back for up to fifty times the delay.
    late: u64,
    delay: Duration,
}

/// A message's payload is its index in the stream, kept in a slot as a link keeps it.
struct End {
    protocol: Protocol<u64>,
    slots: [u64; WINDOW as usize],
    to_send: u64,
    pushed: u64,
    received: u64,
    reading: bool,
}

struct Network {
    ends: [End; 2],
    impairment: Impairment,
    random: Random,
    now: Duration,
    /// By arrival and then by departure: the receiver, the header and the payload.
    flying: BTreeMap<(Duration, u64), (usize, [u8; Header::LEN], u64)>,
    departures: u64,
}

fn protocols(nonces: [u32; 2], windows: [u32; 2]) -> [Protocol<u64>; 2] {
    [0, 1].map(|side| {
        let local_nonce = nonces[side];
        let remote_nonce = nonces[1 - side];
        Protocol::new(Config {
            local_nonce,
            remote_nonce,
            local_window: windows[side],
            remote_window: windows[1 - side],
        })
    })
}

fn usual() -> [Protocol<u64>; 2] {
    protocols([100, 900], [WINDOW; 2])
}

impl Network {
    fn new(
        protocols: [Protocol<u64>; 2],
        counts: [u64; 2],
        impairment: Impairment,
        seed: u64,
    ) -> Self {
        let mut ends = protocols.map(|protocol| End {
            protocol,
            slots: [0; _],
            to_send: 0,
            pushed: 0,
            received: 0,
            reading: true,
        });
        (ends[0].to_send, ends[1].to_send) = counts.into();
        Self {
            ends,
            impairment,
            random: Random(seed),
            now: Duration::ZERO,
            flying: BTreeMap::new(),
            departures: 0,
        }
    }

    fn turn(&mut self, side: usize) -> Result<(), Fault> {
        let end = &mut self.ends[side];
        let random = &mut self.random;
        let impairment = self.impairment;
        end.protocol.handle_timeout(self.now)?;
        while end.reading
            && let Some(index) = end.protocol.pop()
        {
            assert_eq!(index, end.received, "out of order, lost or repeated");
            end.received += 1;
        }
        while end.pushed < end.to_send
            && let Some(sequence) = end.protocol.push(self.now)
        {
            end.slots[(sequence % WINDOW) as usize] = end.pushed;
            end.pushed += 1;
        }
        while let Some(header) = end.protocol.poll_transmit(self.now) {
            let payload = header
                .sequence
                .map_or(u64::MAX, |sequence| end.slots[(sequence % WINDOW) as usize]);
            for _ in 0..=usize::from(random.percent(impairment.repeat)) {
                let factor =
                    if random.percent(impairment.late) { 1 + random.below(50) as u32 } else { 1 };
                self.departures += 1;
                if !random.percent(impairment.loss) {
                    let arrival = (self.now + impairment.delay * factor, self.departures);
                    self.flying.insert(arrival, (1 - side, header.encode(), payload));
                }
            }
        }
        Ok(())
    }

    /// Runs until nothing is left to happen, or for `time`.
    fn run_for(&mut self, time: Duration) -> Result<(), Fault> {
        let until = self.now + time;
        loop {
            self.turn(0).and(self.turn(1))?;
            let arrival = self.flying.keys().next().map(|&(at, _)| at);
            let next =
                self.ends.iter().filter_map(|end| end.protocol.deadline()).chain(arrival).min();
            let Some(next) = next.filter(|&next| next <= until) else { return Ok(()) };
            self.now = next;
            if arrival == Some(next) {
                let (side, header, payload) = self.flying.pop_first().unwrap().1;
                self.ends[side].protocol.handle_message(next, &Header::decode(&header), payload)?;
            }
        }
    }

    fn finish(&mut self) {
        self.run_for(Duration::from_secs(3600)).unwrap();
        for side in [0, 1] {
            assert_eq!(self.ends[side].received, self.ends[1 - side].to_send);
            assert_eq!(self.ends[side].protocol.deadline(), None);
        }
    }
}

fn calm() -> Impairment {
    Impairment { delay: Duration::from_micros(10), ..Impairment::default() }
}

#[test]
fn every_message_arrives_once_and_in_order_in_any_weather() {
    for seed in 0..400 {
        let mut random = Random(seed);
        let delay = Duration::from_micros(random.size(20_000) as u64);
        let impairment = Impairment {
            loss: random.within(0..35),
            repeat: random.within(0..30),
            late: random.within(0..30),
            delay,
        };
        let nonces = [random.number() as u32, u32::MAX - random.below(300) as u32];
        let windows = [(); 2].map(|()| 1 + random.below(WINDOW as usize) as u32);
        let counts = [(); 2].map(|()| random.below(400) as u64);
        println!("seed {seed}: {impairment:?}");
        let mut network = Network::new(protocols(nonces, windows), counts, impairment, seed);
        network.ends[0].reading = false;
        network.run_for(delay * random.below(100) as u32).unwrap();
        network.ends[0].reading = true;
        network.finish();
    }
}

#[test]
fn numbers_wrap_and_pass_sixteen_bits_under_loss() {
    let impairment = Impairment { loss: 5, repeat: 2, late: 2, ..calm() };
    Network::new(
        protocols([u32::MAX - 40_000, i32::MAX as u32 - 500], [WINDOW; 2]),
        [70_000, 1000],
        impairment,
        1,
    )
    .finish();
}

#[test]
fn a_clean_path_sees_no_retransmission_and_fills_its_window() {
    let mut network =
        Network::new(usual(), [10_000, 0], Impairment { delay: 2 * MILLISECOND, ..calm() }, 2);
    network.finish();
    let sender = &network.ends[0].protocol;
    assert_eq!((sender.retransmissions(), sender.congestion_window()), (0, WINDOW));
    assert!(sender.round_trip().abs_diff(4 * MILLISECOND) < MILLISECOND / 10);
    assert!(network.now < 4 * MILLISECOND * 10_000 / WINDOW * 11 / 10, "{:?}", network.now);
}

#[test]
fn the_timer_follows_the_measured_round_trip() {
    for delay in [Duration::from_micros(10), 40 * MILLISECOND] {
        let mut network = Network::new(usual(), [500, 0], Impairment { delay, ..calm() }, 3);
        network.finish();
        let now = network.now;
        let sender = &mut network.ends[0].protocol;
        sender.push(now);
        let timeout = sender.deadline().unwrap() - now;
        assert!(delay * 2 <= timeout && timeout <= (delay * 3).max(MILLISECOND), "{timeout:?}");
    }
}

#[test]
fn only_the_lost_message_is_sent_again_with_its_payload_and_the_window_shrinks() {
    let [mut sender, mut receiver] = usual();
    let now = Duration::ZERO;
    (0..10).for_each(|_| _ = sender.push(now));
    let sent: Vec<_> = std::iter::from_fn(|| sender.poll_transmit(now)).collect();
    for (index, header) in (0..).zip(&sent).filter(|&(index, _)| index != 2) {
        assert_eq!(receiver.handle_message(now, header, index), Ok(None));
    }
    let before = sender.congestion_window();
    sender.handle_message(now, &receiver.poll_transmit(now).unwrap(), 0).unwrap();
    assert!(sender.congestion_window() < before);

    let again = sender.poll_transmit(now).unwrap();
    assert_eq!((again.sequence, sender.poll_transmit(now)), (sent[2].sequence, None));
    assert_eq!(receiver.handle_message(now, &again, 2), Ok(None));
    assert!(std::iter::from_fn(|| receiver.pop()).eq(0..10), "a resent payload is delivered");
    assert_eq!(
        receiver.handle_message(now, &sent[2], 2),
        Ok(Some(2)),
        "and its late original is not"
    );
}

#[test]
fn a_full_table_pushes_back_and_forgets_nothing() {
    let mut network = Network::new(usual(), [1000, 0], Impairment { loss: 100, ..calm() }, 4);
    network.run_for(Duration::from_secs(2)).unwrap();
    assert_eq!(network.ends[0].pushed, u64::from(WINDOW));
    network.impairment = calm();
    network.finish();
}

#[test]
fn a_receiver_that_does_not_read_is_waited_for_and_a_lost_window_update_is_made_good() {
    let mut network = Network::new(usual(), [1000, 0], calm(), 5);
    network.ends[1].reading = false;
    network.run_for(Duration::from_secs(60)).unwrap();
    assert_eq!(network.ends[0].pushed, 2 * u64::from(WINDOW));
    network.ends[1].reading = true;
    network.impairment.loss = 100;
    network.run_for(MILLISECOND).unwrap();
    network.impairment = calm();
    network.finish();
}

#[test]
fn a_silent_peer_fails_the_link_loudly() {
    let mut network = Network::new(usual(), [1, 0], Impairment { loss: 100, ..calm() }, 6);
    assert!(matches!(
        network.run_for(Duration::from_secs(60)),
        Err(Fault::Silence { tries: 10.., .. })
    ));
    assert!(network.now < Duration::from_secs(5));
}

#[test]
fn a_message_of_an_earlier_link_is_ignored() {
    let [mut old, _] = usual();
    let [_, mut new] = protocols([100, 901], [WINDOW; 2]);
    old.push(Duration::ZERO);
    let stray = old.poll_transmit(Duration::ZERO).unwrap();
    assert_eq!(new.handle_message(Duration::ZERO, &stray, 0), Ok(Some(0)));
}

#[test]
fn hostile_headers_never_panic_nor_overfill() {
    let mut random = Random(7);
    let mut faults = 0;
    for _ in 0..500 {
        let [mut end, _] = protocols([u32::MAX - 20, 0], [8, WINDOW]);
        let mut held = 0;
        for step in 0..60 {
            let now = MILLISECOND * step;
            end.push(now);
            end.poll_transmit(now);
            let mut near =
                |base: u32| base.wrapping_add(random.size(1 << 20) as u32 % 90).wrapping_sub(60);
            let serial = near(0);
            let echo = near(0);
            let acknowledged = near(0);
            let limit = near(0);
            let sequence = Some(near(50));
            let selected = random.number().unbounded_shr(random.below(200) as u32);
            let header = Header {
                link: u32::MAX - 20,
                serial,
                echo,
                acknowledged,
                selected,
                limit,
                sequence,
            };
            match end.handle_timeout(now).and(end.handle_message(now, &header, 0)) {
                Ok(refused) => held += usize::from(refused.is_none()),
                Err(_) => faults += 1,
            }
        }
        assert!(held <= 8);
    }
    assert!(faults > 0);
}
