//! Requests on `io_uring`. Each thread has a ring, which is empty between calls.

use std::cell::RefCell;
use std::io;
use std::time::Duration;

use io_uring::types::Fd;
use io_uring::{IoUring, opcode, squeue};

use super::Request;

/// The most requests that one thread has in flight.
const DEPTH: u32 = 64;

thread_local! {
    /// `None` where `io_uring` is forbidden, as it is in most containers.
    static RING: RefCell<Option<IoUring>> = RefCell::new(IoUring::new(DEPTH).ok());
}

/// Gives each request one try. False if this thread has no ring, or has lost it on the way.
///
/// # Safety
/// As for [`super::run`].
pub(super) unsafe fn attempt(requests: &mut [Request<'_>]) -> bool {
    RING.with_borrow_mut(|ring| {
        // SAFETY: the caller's contract.
        ring.take_if(|ring| unsafe { drive(ring, requests) }.is_err());
        ring.is_some()
    })
}

/// After an error, nothing is in flight either, but the ring may hold requests that it never took.
///
/// # Safety
/// As for [`super::run`].
unsafe fn drive(ring: &mut IoUring, requests: &mut [Request<'_>]) -> io::Result<()> {
    let (mut pushed, mut ended) = (0, 0);
    while ended < requests.len() {
        while pushed < requests.len().min(ended + DEPTH as usize) {
            let entry = entry(&requests[pushed]).user_data(pushed as u64);
            // SAFETY: the caller's contract, and a request's spans stay until it has ended.
            unsafe { ring.submission().push(&entry) }.expect("the ring has DEPTH entries");
            pushed += 1;
        }
        // Each wake-up costs a switch of threads, so it waits for many.
        let in_flight = pushed - ended;
        let wanted = if pushed == requests.len() { in_flight } else { in_flight / 2 };
        let entered = ring.submit_and_wait(wanted);
        ended += reap(ring, requests);
        if let Some(cause) = entered.err().filter(|it| it.kind() != io::ErrorKind::Interrupted) {
            let taken = pushed - ring.submission().len();
            while ended < taken {
                std::thread::sleep(Duration::from_millis(1));
                ended += reap(ring, requests);
            }
            return Err(cause);
        }
    }
    Ok(())
}

fn entry(request: &Request<'_>) -> squeue::Entry {
    let (fd, spans, count) =
        (Fd(request.fd()), request.spans.as_ptr().cast(), request.spans.len() as u32);
    match request.is_write {
        true => opcode::Writev::new(fd, spans, count).offset(request.offset).build(),
        false => opcode::Readv::new(fd, spans, count).offset(request.offset).build(),
    }
}

/// Gives how many requests have ended.
fn reap(ring: &mut IoUring, requests: &mut [Request<'_>]) -> usize {
    let mut count = 0;
    for completion in ring.completion() {
        let result = completion.result();
        let moved = usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result));
        requests[completion.user_data() as usize].record(moved);
        count += 1;
    }
    count
}
