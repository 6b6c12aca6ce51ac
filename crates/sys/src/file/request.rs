//! One read or write: a run of a file, and the runs of memory that it is spread over.

use std::io;
use std::os::fd::{AsRawFd, RawFd};

use rustix::fs::fstat;

use super::File;
use crate::{Error, Result, Span};

/// The most runs that one system call takes.
const IOV_MAX: usize = 1024;
/// Disks take no more at once, and a batch must have several requests to keep them busy.
pub const LONGEST: usize = 1 << 20;

pub struct Request<'a> {
    file: &'a File,
    pub(super) tag: usize,
    pub(super) is_write: bool,
    /// This and the next two tell what is left to do.
    pub(super) offset: u64,
    len: usize,
    pub(super) spans: Vec<Span>,
    failure: Option<io::Error>,
}

/// Builds requests. Neighbours in a file share one.
pub struct Requests<'a> {
    pub all: Vec<Request<'a>>,
    is_write: bool,
}

impl<'a> Requests<'a> {
    pub fn new(is_write: bool) -> Self {
        Self { all: Vec::new(), is_write }
    }

    /// `tag` comes back with a failure.
    pub fn push(&mut self, file: &'a File, tag: usize, mut offset: u64, mut memory: Span) {
        while memory.len > 0 {
            if !self.all.last().is_some_and(|last| last.continues_at(file, offset)) {
                let (is_write, spans) = (self.is_write, Vec::new());
                self.all.push(Request {
                    file,
                    tag,
                    is_write,
                    offset,
                    len: 0,
                    spans,
                    failure: None,
                });
            }
            let request = self.all.last_mut().expect("there is one by now");
            let len = memory.len.min(LONGEST - request.len);
            match request.spans.last_mut() {
                Some(last) if last.address.wrapping_add(last.len) == memory.address => {
                    last.len += len
                }
                _ => request.spans.push(Span { len, ..memory }),
            }
            request.len += len;
            offset += len as u64;
            memory = Span { address: memory.address.wrapping_add(len), len: memory.len - len };
        }
    }
}

impl Request<'_> {
    fn continues_at(&self, file: &File, offset: u64) -> bool {
        let has_room = self.len < LONGEST && self.spans.len() < IOV_MAX;
        has_room && std::ptr::eq(self.file, file) && self.offset + self.len as u64 == offset
    }

    pub(super) fn fd(&self) -> RawFd {
        self.file.fd.as_raw_fd()
    }

    pub(super) fn is_cached_write(&self) -> bool {
        self.is_write && !self.file.is_direct
    }

    pub(super) fn is_over(&self) -> bool {
        self.len == 0 || self.failure.is_some()
    }

    /// Takes the kernel's answer, which may cover only the start of what is left.
    pub(super) fn record(&mut self, result: io::Result<usize>) {
        match result {
            Ok(0) => self.failure = Some(io::ErrorKind::UnexpectedEof.into()),
            Ok(moved) => self.advance(moved),
            Err(cause) => {
                let is_passing = [libc::EINTR, libc::EAGAIN, libc::ECANCELED].map(Some);
                self.failure = Some(cause).filter(|it| !is_passing.contains(&it.raw_os_error()));
            }
        }
    }

    fn advance(&mut self, mut moved: usize) {
        self.offset += moved as u64;
        self.len -= moved;
        self.spans.retain_mut(|span| {
            let part = moved.min(span.len);
            moved -= part;
            *span = Span { address: span.address.wrapping_add(part), len: span.len - part };
            span.len > 0
        });
    }

    /// Makes one system call.
    ///
    /// # Safety
    /// Its memory is alive, and may be written if it reads.
    pub(super) unsafe fn attempt(&mut self, flags: libc::c_int) {
        let call = if self.is_write { libc::pwritev2 } else { libc::preadv2 };
        let (spans, count) = (self.spans.as_ptr().cast(), self.spans.len() as libc::c_int);
        // SAFETY: the caller's contract, and a span is laid out as an `iovec`.
        let moved = unsafe { call(self.fd(), spans, count, self.offset as libc::off_t, flags) };
        self.record(usize::try_from(moved).map_err(|_| io::Error::last_os_error()));
    }

    /// # Safety
    /// As for [`Self::attempt`].
    pub(super) unsafe fn read_what_is_cached(&mut self) {
        if !self.is_write && !self.file.is_direct {
            // SAFETY: the caller's contract.
            unsafe { self.attempt(libc::RWF_NOWAIT) };
            // Not every file system has the flag. A real failure comes again.
            self.failure = None;
        }
    }

    /// Does what is left of it, and gives its outcome.
    ///
    /// # Safety
    /// As for [`Self::attempt`].
    pub(super) unsafe fn finish(&mut self) -> Result<()> {
        while !self.is_over() {
            // SAFETY: the caller's contract.
            unsafe { self.attempt(0) };
        }
        self.failure.take().map_or(Ok(()), |cause| Err(self.explain(cause)))
    }

    #[cold]
    fn explain(&self, cause: io::Error) -> Error {
        let (offset, end) = (self.offset, self.offset + self.len as u64);
        // With `O_DIRECT`, the rest of a read that the file's end has cut short is misaligned.
        let may_be_short = matches!(cause.raw_os_error(), None | Some(libc::EINVAL));
        let size = self.file.size.and(fstat(&self.file.fd).ok()).map(|it| it.st_size as u64);
        match (size, cause.raw_os_error()) {
            (Some(size), _) if !self.is_write && may_be_short && size < end => Error::failed(
                format!("the file is too short: it has {size} bytes, and the read ends at {end}"),
            ),
            (_, None) => Error::failed(format!("the file ends before offset {offset}")),
            (_, Some(libc::EINVAL)) if self.file.is_direct => Error::os(
                &format!("O_DIRECT refuses offset {offset}, and may need a larger alignment"),
                cause,
            ),
            (_, Some(libc::EBADF)) => Error::os("the file is not open for that", cause),
            _ => Error::os(&format!("at offset {offset}"), cause),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn span(address: usize, len: usize) -> Span {
        Span { address: std::ptr::without_provenance_mut(address), len }
    }

    fn shape(request: &Request<'_>) -> (u64, Vec<(usize, usize)>) {
        (request.offset, request.spans.iter().map(|it| (it.address.addr(), it.len)).collect())
    }

    #[test]
    fn neighbours_share_a_request_up_to_its_limits_and_a_short_answer_leaves_the_rest() {
        let file = File::new(tempfile::tempfile().unwrap().into()).unwrap();
        let mut requests = Requests::new(true);
        for (offset, memory) in [(0, span(100, 10)), (10, span(110, 5)), (15, span(500, LONGEST))] {
            requests.push(&file, 0, offset, memory);
        }
        let rest = (LONGEST as u64, vec![(500 + LONGEST - 15, 15)]);
        let shapes: Vec<_> = requests.all.iter().map(shape).collect();
        assert_eq!(shapes, [(0, vec![(100, 15), (500, LONGEST - 15)]), rest]);

        requests.all[0].record(Ok(20));
        assert_eq!(shape(&requests.all[0]), (20, vec![(505, LONGEST - 20)]));

        let mut scattered = Requests::new(true);
        (0..=IOV_MAX).for_each(|at| scattered.push(&file, 0, at as u64, span(2 * at, 1)));
        assert_eq!(Vec::from_iter(scattered.all.iter().map(|it| it.len)), [IOV_MAX, 1]);
    }
}
