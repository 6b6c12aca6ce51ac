//! No call into a library blocks, wherever in its own work the peer was stopped or killed.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use ferrywire_test_support::process::{Child, Parent, eventually};
use ferrywire_test_support::role;
use ferrywire_transport::Link;

use crate::pair::{rest, route, span};
use crate::setup::{Library, named, open};

fn say_bytes(parent: &Parent, bytes: &[u8]) {
    parent.say(bytes.iter().map(|byte| format!("{byte} ")).collect::<String>());
}

fn hear_bytes(parent: &Parent) -> Vec<u8> {
    parent.hear().unwrap().split_whitespace().map(|byte| byte.parse().unwrap()).collect()
}

static TURNS: AtomicU64 = AtomicU64::new(0);
static RECEIVED: AtomicU64 = AtomicU64::new(0);
static STOP: AtomicU64 = AtomicU64::new(0);

/// Streams both ways until told to stop; a link that fails just counts turns.
fn stream(mut link: Box<dyn Link>) {
    const LEN: usize = 1 << 20;
    let mut source = vec![1; LEN];
    let mut target = vec![0; LEN];
    let mut sent = 0;
    let mut received = 0;
    // Short spans keep many messages going, so that the library's locks are busy.
    let (from, into): (Vec<_>, _) =
        (source.chunks_mut(30_000).map(span).collect(), [span(&mut target)]);
    let mut turn = || {
        link.poll()?;
        // SAFETY: the link is dropped before the vectors.
        unsafe {
            let len = link.receive(&rest(&into, received), &mut [])?;
            RECEIVED.fetch_add(len as u64, Ordering::Relaxed);
            received = (received + len) % LEN;
            sent = (sent + link.send(&[], &rest(&from, sent))?) % LEN;
        }
        ferrywire_transport::Result::Ok(())
    };
    let mut is_alive = true;
    while STOP.load(Ordering::Relaxed) == 0 {
        is_alive = is_alive && turn().is_ok();
        TURNS.fetch_add(1, Ordering::Relaxed);
    }
    drop(link);
}

role!(END, |parent| {
    let transport = open(named()).unwrap();
    let route = route(&*transport, 0);
    let link = if parent.hear().unwrap() == "offer" {
        let (half, offer) = transport.offer(&route).unwrap();
        say_bytes(parent, &offer);
        let link = half.complete(&hear_bytes(parent)).unwrap();
        say_bytes(parent, &link.confirmation().unwrap_or_default());
        link
    } else {
        let (mut link, answer) = transport.answer(&route, &hear_bytes(parent)).unwrap();
        say_bytes(parent, &answer);
        link.confirm(&hear_bytes(parent));
        link
    };
    let streamer = std::thread::spawn(|| stream(link));
    while let Some(counter) = parent.hear() {
        let counter = if counter == "turns" { &TURNS } else { &RECEIVED };
        let goal = counter.load(Ordering::Relaxed) + 1000;
        eventually("the link goes on", || counter.load(Ordering::Relaxed) > goal);
        parent.say("moving");
    }
    STOP.store(1, Ordering::Relaxed);
    streamer.join().unwrap();
});

fn check(library: Library) {
    let mut survivor = Child::spawn(library.command(END));
    let mut victim = Child::spawn(library.command(END));
    victim.say("answer");
    survivor.say("offer");
    let answer = victim.ask(survivor.hear());
    victim.say(survivor.ask(answer));
    for round in 0..10 {
        assert_eq!(victim.ask("bytes"), "moving");
        assert_eq!(survivor.ask("bytes"), "moving");
        std::thread::sleep(Duration::from_micros(137 * round));
        victim.stop();
        assert_eq!(survivor.ask("turns"), "moving");
        victim.resume();
    }
    let files = format!("{}:", victim.id());
    victim.kill();
    assert_eq!(survivor.ask("turns"), "moving");
    survivor.finish();
    let mut left = std::fs::read_dir("/dev/shm").unwrap().flatten();
    assert!(!left.any(|file| file.file_name().to_string_lossy().starts_with(&files)));
}

crate::on_real_libraries!(check);
