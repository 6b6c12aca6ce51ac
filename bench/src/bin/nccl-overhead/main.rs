//! What the plugin costs: the same messages through its table and straight through the engine.
//!
//! ```text
//! cargo build --release -p ferrywire-nccl
//! FERRYWIRE_TRANSPORTS=shm cargo run --release -p ferrywire-nccl-tests --example overhead
//! ```
//!
//! Two processes on loopback take the paths in turn, with the same buffers, and report medians.

mod engine;
mod plugin;

use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::time::Instant;

const LARGE: usize = 1 << 20;
/// As many messages in flight as NCCL keeps.
const DEPTH: usize = 8;
const LARGE_MESSAGES: usize = 200;
const ROUND_TRIPS: usize = 3000;
const TURNS_A_MARK: usize = 40;
const ROUNDS: usize = 31;

/// A way to move messages between the two processes' buffers.
trait Path {
    type Request;

    fn send(&self, offset: usize, len: usize) -> Self::Request;
    fn receive(&self, offset: usize, len: usize) -> Self::Request;
    fn wait(&self, request: Self::Request);
}

/// This process's buffer, and its line to the other process.
struct End {
    is_first: bool,
    line: UnixStream,
    /// `DEPTH` slots of `LARGE` bytes, never freed.
    buffer: *mut u8,
}

impl End {
    fn swap<const N: usize>(&self, ours: [u8; N]) -> [u8; N] {
        let mut theirs = [0; N];
        (&self.line).write_all(&ours).unwrap();
        (&self.line).read_exact(&mut theirs).unwrap();
        theirs
    }

    /// Looks at the buffer while nothing is in flight, and then waits for the other process.
    fn between_transfers(&self, look: impl FnOnce(&mut [u64])) {
        self.swap([0]);
        // SAFETY: the buffer is this long and aligned, and both processes are between transfers.
        look(unsafe { std::slice::from_raw_parts_mut(self.buffer.cast(), DEPTH * LARGE / 8) });
        self.swap([0]);
    }

    /// Gigabytes a second from the first process to the second.
    fn bandwidth<P: Path>(&self, path: &P, round: u64) -> f64 {
        let word = |index: usize| (round << 32) + index as u64;
        self.between_transfers(|words| {
            let value = |index| if self.is_first { word(index) } else { 0 };
            words.iter_mut().enumerate().for_each(|(index, it)| *it = value(index));
        });
        let start = Instant::now();
        let mut window: [Option<P::Request>; DEPTH] = Default::default();
        for index in 0..LARGE_MESSAGES + DEPTH {
            let slot = index % DEPTH;
            window[slot].take().into_iter().for_each(|request| path.wait(request));
            let post = if self.is_first { P::send } else { P::receive };
            window[slot] = (index < LARGE_MESSAGES).then(|| post(path, slot * LARGE, LARGE));
        }
        let seconds = start.elapsed().as_secs_f64();
        self.between_transfers(|words| {
            assert!(words.iter().enumerate().all(|(index, &it)| it == word(index)));
        });
        (LARGE_MESSAGES * LARGE) as f64 / seconds / 1e9
    }

    /// Median microseconds for half a round trip of 8 bytes.
    fn latency<P: Path>(&self, path: &P) -> f64 {
        const IN: usize = 4096;
        let outgoing = self.buffer.cast::<usize>();
        let incoming = self.buffer.wrapping_add(IN);
        self.swap([0]);
        let mut marks = Vec::new();
        let mut receive = Some(path.receive(IN, 8));
        for turn in 0..2 * ROUND_TRIPS {
            if turn % TURNS_A_MARK == 0 {
                marks.push(Instant::now());
            }
            if (turn % 2 == 0) == self.is_first {
                // SAFETY: the last send from this word has ended.
                unsafe { outgoing.write_volatile(turn) };
                let sent = path.send(0, 8);
                if receive.is_none() && turn + 1 < 2 * ROUND_TRIPS {
                    receive = Some(path.receive(IN, 8));
                }
                path.wait(sent);
            } else {
                path.wait(receive.take().unwrap());
                // SAFETY: the receive into this word has ended.
                assert_eq!(unsafe { incoming.cast::<usize>().read_volatile() }, turn);
            }
        }
        let laps = marks.windows(2).map(|pair| (pair[1] - pair[0]).as_secs_f64());
        median(laps.collect()) / TURNS_A_MARK as f64 * 1e6
    }
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn measure(is_first: bool, line: UnixStream) {
    let layout = std::alloc::Layout::from_size_align(DEPTH * LARGE, 4096).unwrap();
    // SAFETY: the layout is not empty.
    let end = End { is_first, line, buffer: unsafe { std::alloc::alloc_zeroed(layout) } };
    let (messages, plugin) = (engine::Messages::new(&end), plugin::Plugin::new(&end));
    let writes = engine::Writes::new(&messages);
    let one_way = messages.with_a_connection_each_way(&end);

    let rounds: Vec<_> = (0..ROUNDS as u64)
        .map(|round| {
            [
                end.bandwidth(&writes, 3 * round + 1),
                end.bandwidth(&messages, 3 * round + 2),
                end.bandwidth(&plugin, 3 * round + 3),
                end.latency(&messages),
                end.latency(&one_way),
                end.latency(&plugin),
            ]
        })
        .collect();
    end.swap([0]);
    let of_rounds = |figure: &dyn Fn(&[f64; 6]) -> f64| median(rounds.iter().map(figure).collect());
    let [written, sent, bandwidth, shared, one_way, latency] =
        std::array::from_fn(|column| of_rounds(&|row| row[column]));
    if is_first {
        // Within each round, as the host may change between them.
        let better = usize::from(sent > written);
        let ratio = of_rounds(&|row| row[2] / row[better]);
        let added = of_rounds(&|row| row[5] - row[3]);
        println!(
            "1 MiB, GB/s: engine write {written:.2}, engine send {sent:.2}, \
             plugin {bandwidth:.2} ({ratio:.3} of the better)\n\
             8 bytes, us: engine {shared:.3}, engine with a connection each way {one_way:.3}, \
             plugin {latency:.3} ({added:+.3})"
        );
    }
}

fn main() {
    if std::env::args().nth(1).is_some_and(|role| role == "second") {
        return measure(false, std::io::stdin().as_fd().try_clone_to_owned().unwrap().into());
    }
    // SAFETY: there is no other thread yet.
    unsafe { std::env::set_var("NCCL_SOCKET_IFNAME", "=lo") };
    let (ours, theirs) = UnixStream::pair().unwrap();
    let program = std::env::current_exe().unwrap();
    let mut second =
        Command::new(program).arg("second").stdin(OwnedFd::from(theirs)).spawn().unwrap();
    measure(true, ours);
    assert!(second.wait().unwrap().success());
}
