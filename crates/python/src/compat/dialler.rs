//! A link's background thread: it dials, looks regions up and starts the waiting requests. It
//! exits when idle.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, PoisonError};
use std::time::{Duration, Instant};

use ferrywire::{Error, ErrorKind, Peer, Result};
use ferrywire_sys::sync::{lock, read, write};

use super::directory::Found;
use super::link::Link;
use super::names;
use super::request::Request;

/// How often running requests are looked at, and a dial is checked for being still wanted.
const TICK: Duration = Duration::from_millis(20);
/// How soon a peer is dialled again when no route leads to it.
const REDIAL_AFTER: Duration = Duration::from_millis(100);
/// Look-ups on their way at once.
const LOOKUPS: usize = 4096;

pub fn run(link: &Arc<Link>) {
    loop {
        poll_watched(link);
        let mut queue = lock(&link.queue);
        queue.waiting.retain(|waiting| waiting.request.is_waiting(link));
        let wants_contact = std::mem::take(&mut queue.wants_contact) && !link.is_closed();
        if wants_contact || !queue.waiting.is_empty() {
            let batch: Vec<_> = queue.waiting.iter().map(|one| one.request.clone()).collect();
            drop(queue);
            serve(link, &batch);
        } else if !queue.watched.is_empty() {
            drop(link.has_work.wait_timeout(queue, TICK).unwrap_or_else(PoisonError::into_inner));
        } else {
            queue.has_thread = false;
            break;
        }
    }
    if link.is_closed() {
        close_when_delivered(link);
    }
}

/// `outcome` requeues a failed request that can be retried.
fn poll_watched(link: &Arc<Link>) {
    let mut watched = std::mem::take(&mut lock(&link.queue).watched);
    watched.retain(|request| request.outcome(link).is_none() && request.is_running());
    lock(&link.queue).watched.append(&mut watched);
}

/// Closes the connection once the last notification has arrived.
fn close_when_delivered(link: &Link) {
    let last = link.unfinished_notifications().pop_back();
    if let Some(last) = last {
        let _ = last.wait_timeout(link.target.limit);
    }
    if let Some(peer) = link.peer() {
        let _ = peer.close();
    }
}

/// Makes one attempt to reach the peer. The requests of `batch` then start, fail or keep waiting.
fn serve(link: &Arc<Link>, batch: &[Arc<Request>]) {
    let fail = |error: Error| batch.iter().for_each(|one| one.fail_if_waiting(link, error.clone()));
    let peer = match link.peer() {
        Some(peer) => peer,
        None => {
            let began = Instant::now();
            match connect(link) {
                Ok(peer) => peer,
                // Nothing came back, so the peer may be paused.
                Err(_) if began.elapsed() >= link.target.dial_limit / 2 => {
                    *lock(&link.refusal) = None;
                    return;
                }
                Err(error) if is_unreachable(&error) => {
                    *lock(&link.refusal) = None;
                    return std::thread::sleep(REDIAL_AFTER);
                }
                Err(error) => {
                    *lock(&link.refusal) = Some(error.clone());
                    return fail(error);
                }
            }
        }
    };
    match refresh(link, &peer) {
        Ok(()) => batch.iter().for_each(|request| request.start(link, &peer)),
        Err(error) if error.kind() == ErrorKind::PeerLost || peer.is_closed() => {}
        Err(error) => fail(error),
    }
}

/// A network outage fails a dial at once, but does not mean that the peer is gone.
fn is_unreachable(error: &Error) -> bool {
    use std::io::ErrorKind::{HostUnreachable, NetworkDown, NetworkUnreachable};
    let kind = error.raw_os_error().map(|code| std::io::Error::from_raw_os_error(code).kind());
    matches!(kind, Some(HostUnreachable | NetworkDown | NetworkUnreachable))
}

/// Makes a connection, and moves the directory to it.
fn connect(link: &Link) -> Result<Peer> {
    drop(link.note_lost_connection());
    let peer = dial(link)?;
    let answers = check_identity(link, &peer).and_then(|()| {
        let names = write(&link.directory).take_all();
        look_up(&peer, &names)
    });
    let answers = answers.inspect_err(|_| drop(peer.close()))?;
    if link.target.expects_shm && peer.transport() != "shm" {
        tracing::warn!(
            "XGMI was asked for, but peer {} is reached over {}: GPUs copy directly only between \
             processes that share a network namespace or a socket directory (FERRYWIRE_SOCKET_DIR)",
            link.target.address,
            peer.transport(),
        );
    }
    write(&link.directory).connect(peer.clone(), answers);
    *lock(&link.refusal) = None;
    lock(&link.outage).is_on = false;
    link.is_lost.store(false, Relaxed);
    Ok(peer)
}

fn dial(link: &Link) -> Result<Peer> {
    let options = link.target.options.clone().timeout(link.target.dial_limit);
    let connecting = link.local.engine.start_connect(&link.target.address, options)?;
    loop {
        match connecting.wait(Some(TICK)) {
            Err(error) if error.kind() == ErrorKind::Timeout => {}
            // The same token was good before.
            Err(error)
                if error.kind() == ErrorKind::AccessDenied
                    && read(&link.directory).has_connected() =>
            {
                return Err(replaced(link));
            }
            outcome => return outcome,
        }
        let mut queue = lock(&link.queue);
        while queue.waiting.front().is_some_and(|first| !first.request.is_waiting(link)) {
            queue.waiting.pop_front();
        }
        if queue.waiting.is_empty() {
            link.check_open()?;
        }
    }
}

fn check_identity(link: &Link, peer: &Peer) -> Result<()> {
    match link.target.identity_region.as_deref().map(|identity_region| peer.region(identity_region))
    {
        Some(Err(error)) if error.kind() == ErrorKind::NotFound => Err(replaced(link)),
        Some(Err(error)) => Err(error),
        _ => Ok(()),
    }
}

fn replaced(link: &Link) -> Error {
    let message = format!("peer {} has gone, and another has its address", link.target.address);
    Error::new(ErrorKind::PeerLost, message)
}

/// Learns of the peer's new regions, and looks them up.
fn refresh(link: &Link, peer: &Peer) -> Result<()> {
    if link.target.lists {
        list(link, peer)?;
    }
    let names = write(&link.directory).take_unresolved();
    match look_up(peer, &names) {
        Ok(answers) => write(&link.directory).record(answers),
        Err(error) => {
            write(&link.directory).ask_again(names);
            return Err(error);
        }
    }
    Ok(())
}

/// Reads the names from where the peer's journal was last left.
fn list(link: &Link, peer: &Peer) -> Result<()> {
    let mut after = read(&link.directory).journal_read_to.clone();
    loop {
        let page = peer.start_listing(&after)?.wait(None)?;
        let Some(last) = page.last().filter(|last| **last > after) else { return Ok(()) };
        after.clone_from(last);
        let listed = page.iter().map(|name| names::listed(name));
        link.learn(listed.filter(|name| names::parse(name).is_some()));
        if after.starts_with(names::JOURNAL) {
            write(&link.directory).journal_read_to.clone_from(&after);
        }
    }
}

fn look_up(peer: &Peer, names: &[String]) -> Result<Vec<(String, Found)>> {
    let mut answers = Vec::with_capacity(names.len());
    for names in names.chunks(LOOKUPS) {
        let lookups: Result<Vec<_>> = names.iter().map(|name| peer.start_lookup(name)).collect();
        for (name, lookup) in names.iter().zip(lookups?) {
            let found = match lookup.wait(None) {
                Err(error) if error.kind() == ErrorKind::NotFound => None,
                found => Some(found?),
            };
            answers.push((name.clone(), found));
        }
    }
    Ok(answers)
}
