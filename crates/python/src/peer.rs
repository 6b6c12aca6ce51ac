//! `ferrywire.Peer`.

use std::borrow::Cow;

use ferrywire::{Block, ErrorKind, MAX_NAME, MAX_NOTIFICATION, PagePart, Then};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::{PyBaseException, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyMemoryView, PyTuple};

use crate::atomic::{self, Signal};
use crate::awaiting::{Finish, finish};
use crate::broadcast::Subscription;
use crate::engine::Engine;
use crate::errors::{OrRaise, exception, invalid, raise, room_for, type_name};
use crate::integers::{Batch, Column, integer, is_int};
use crate::page_part::page_part;
use crate::pages::{Pages, RemotePages};
use crate::region::{Region, RemoteRegion};
use crate::tensors::{RemoteTensors, Tensors};
use crate::transfer::Transfer;
use crate::{awaiting, lease, stats, streams, text, waiting};

/// One connection to another engine.
#[pyclass(frozen, module = "ferrywire")]
pub struct Peer {
    pub inner: ferrywire::Peer,
    pub engine: Py<Engine>,
}

type Any<'a, 'py> = &'a Bound<'py, PyAny>;

#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    Write,
    Read,
}

/// The bytes of a notification.
pub fn payload<'a>(data: Any<'a, '_>) -> PyResult<Cow<'a, [u8]>> {
    bytes_of(data, "a notification")
}

pub fn bytes_of<'a>(data: Any<'a, '_>, what: &str) -> PyResult<Cow<'a, [u8]>> {
    if let Ok(bytes) = data.cast::<PyBytes>() {
        return Ok(bytes.as_bytes().into());
    }
    let view = PyMemoryView::from(data)
        .map_err(|_| PyTypeError::new_err(format!("{what} is bytes, not {}", type_name(data))))?;
    let bytes = view.call_method0("tobytes")?.cast_into::<PyBytes>()?;
    let mut copy = room_for(bytes.as_bytes().len(), what)?;
    copy.extend_from_slice(bytes.as_bytes());
    Ok(copy.into())
}

/// Refuses a notification that is too long before it is copied. The engine checks the rest.
#[inline]
fn check_length(notification: Option<Any>) -> PyResult<()> {
    let copied = notification.filter(|data| !data.is_instance_of::<PyBytes>());
    let Some(Ok(view)) = copied.map(PyMemoryView::from) else { return Ok(()) };
    match view.getattr("nbytes")?.extract()? {
        0..=MAX_NOTIFICATION => Ok(()),
        len => {
            Err(invalid(format!("a notification has at most {MAX_NOTIFICATION} bytes, not {len}")))
        }
    }
}

/// The keyword arguments that every one-sided transfer takes.
struct Options<'a, 'py> {
    notify: Option<Any<'a, 'py>>,
    signal: Option<&'a Signal>,
    lease: Option<Any<'a, 'py>>,
    stream: Option<Any<'a, 'py>>,
}

impl<'a> Options<'a, '_> {
    #[inline]
    fn notification(&self) -> PyResult<Option<Cow<'a, [u8]>>> {
        check_length(self.notify)?;
        self.notify.map(payload).transpose()
    }

    #[inline]
    fn then<'b>(&'b self, notification: Option<&'b [u8]>) -> PyResult<Then<'b>> {
        let then = match (notification, self.signal) {
            (None, None) => Then::nothing(),
            (Some(data), None) => Then::notify(data),
            (None, Some(signal)) => signal.then(),
            (Some(_), Some(_)) => {
                return Err(invalid("a transfer takes notify or signal, not both"));
            }
        };
        Ok(self.lease.map(lease::id_in).transpose()?.map_or(then, |id| then.lease(id)))
    }
}

/// An offset and a length, which default to the start and the rest of the region.
fn range_in(
    region: &ferrywire::Region,
    offset: Option<Any>,
    length: Option<Any>,
) -> PyResult<(u64, u64)> {
    let offset = offset.map_or(Ok(0), |offset| integer(offset, "offset"))?;
    let rest = region.len().saturating_sub(offset);
    Ok((offset, length.map_or(Ok(rest), |length| integer(length, "length"))?))
}

fn check_name(name: &str) -> PyResult<()> {
    if name.len() <= MAX_NAME {
        return Ok(());
    }
    let message = format!("no region has a name of {} bytes; the most is {MAX_NAME}", name.len());
    Err(exception(ErrorKind::NotFound, message))
}

/// A paged cache, or a set of tensors, reserves its name with an empty, read-only region.
fn may_be_label(region: &ferrywire::RemoteRegion) -> bool {
    region.is_empty() && !region.is_writable()
}

fn is_found<T>(outcome: ferrywire::Result<T>) -> ferrywire::Result<bool> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
        found => found.map(|_| true),
    }
}

/// Fails if `region` is only the empty one that reserves the name of a paged cache or of tensors.
async fn check_plain(
    peer: &ferrywire::Peer,
    region: &ferrywire::RemoteRegion,
) -> ferrywire::Result<()> {
    let name = region.name();
    let (kind, call) = if !may_be_label(region) {
        return Ok(());
    } else if is_found(peer.start_pages_lookup(name).await)? {
        ("a paged cache", "pages")
    } else if is_found(peer.find_tensors(name).await)? {
        ("a set of tensors", "tensors")
    } else {
        return Ok(());
    };
    let peer = peer.address();
    let message =
        format!("{name:?} is {kind} of peer {peer}, and no region: ask for it with peer.{call}()");
    Err(ferrywire::Error::new(ErrorKind::NotFound, message))
}

impl Peer {
    pub fn new(engine: &Bound<'_, Engine>, inner: ferrywire::Peer) -> Self {
        Self { inner, engine: engine.clone().unbind() }
    }

    #[inline]
    fn submit(
        &self,
        direction: Direction,
        (local, remote): (&Region, &RemoteRegion),
        [local_offsets, remote_offsets, lengths]: [Any; 3],
        options: Options,
    ) -> PyResult<Transfer> {
        let (py, homes, local) = (lengths.py(), local.homes(), local.inner()?);
        let ordered = streams::behind(py, &self.inner, homes, options.stream)?;
        let peer = ordered.as_ref().unwrap_or(&self.inner);
        let notification = options.notification()?;
        let then = options.then(notification.as_deref())?;
        let start = |blocks: &[Block]| match direction {
            Direction::Write => peer.write_then(&local, &remote.0, blocks, then),
            Direction::Read => peer.read_then(&local, &remote.0, blocks, then),
        };
        let transfer = if is_int(local_offsets) && is_int(remote_offsets) && is_int(lengths) {
            let block = Block::new(
                integer(local_offsets, "local_offsets")?,
                integer(remote_offsets, "remote_offsets")?,
                integer(lengths, "lengths")?,
            );
            let uses_gpu = local.is_on_device() || remote.0.is_on_device();
            waiting::sized_on(py, (block.len, uses_gpu), || start(&[block]))
        } else {
            let batch = Batch::new([
                (local_offsets, "local_offsets"),
                (remote_offsets, "remote_offsets"),
                (lengths, "lengths"),
            ])?;
            py.detach(|| start(&batch.blocks()?))
        };
        Ok(Transfer::new(py, &self.engine, transfer.or_raise()?))
    }

    fn submit_pages(
        &self,
        direction: Direction,
        (local, local_ids): (&Pages, Any),
        (remote, remote_ids): (&RemotePages, Any),
        part: &PagePart,
        options: Options,
    ) -> PyResult<Transfer> {
        let py = local_ids.py();
        let notification = options.notification()?;
        let then = options.then(notification.as_deref())?;
        let local_ids = Column::new(local_ids, "local_ids")?;
        let remote_ids = Column::new(remote_ids, "remote_ids")?;
        let start = match direction {
            Direction::Write => ferrywire::Peer::write_pages_in_part,
            Direction::Read => ferrywire::Peer::read_pages_in_part,
        };
        let (homes, local) = (local.homes(), local.inner()?);
        let ordered = streams::behind(py, &self.inner, homes, options.stream)?;
        let peer = ordered.as_ref().unwrap_or(&self.inner);
        let transfer = py.detach(|| {
            start(
                peer,
                (&local, local_ids.as_slice()),
                (&remote.0, remote_ids.as_slice()),
                part,
                then,
            )
        });
        Ok(Transfer::new(py, &self.engine, transfer.or_raise()?))
    }

    fn submit_tensors(
        &self,
        direction: Direction,
        local: &Bound<'_, Tensors>,
        remote: &RemoteTensors,
        options: Options,
    ) -> PyResult<Transfer> {
        let (py, local) = (local.py(), local.get());
        local.check_unmoved(py)?;
        let notification = options.notification()?;
        let then = options.then(notification.as_deref())?;
        let ordered = streams::behind(py, &self.inner, local.homes(), options.stream)?;
        let (peer, local) = (ordered.as_ref().unwrap_or(&self.inner), local.inner()?);
        let transfer = py.detach(|| match direction {
            Direction::Write => peer.write_tensors(&local, &remote.0, then),
            Direction::Read => peer.read_tensors(&local, &remote.0, then),
        });
        Ok(Transfer::new(py, &self.engine, transfer.or_raise()?))
    }

    fn drain(&self, py: Python<'_>) -> PyResult<()> {
        waiting::wait(py, |slice| self.inner.drain(Some(slice)))
    }

    pub fn region_names(&self, py: Python<'_>, prefix: &str) -> PyResult<Vec<String>> {
        let peer = self.inner.clone();
        let prefix = prefix.to_owned();
        waiting::offloaded(py, move || peer.list_regions(&prefix))
    }
}

#[pymethods]
#[allow(clippy::too_many_arguments)]
impl Peer {
    /// The other engine's address.
    #[getter]
    fn address(&self) -> &str {
        self.inner.address()
    }

    /// The transport in use: `"shm"`, `"tcp"`, `"rc"` and so on.
    #[getter]
    fn transport(&self) -> &'static str {
        self.inner.transport()
    }

    /// Whether the connection has ended, at either side.
    #[getter]
    fn closed(&self) -> bool {
        self.inner.is_closed()
    }

    /// Why the connection ended, as an exception, or `None` while it is open.
    #[getter]
    fn error(&self, py: Python<'_>) -> Option<Py<PyBaseException>> {
        self.inner.error().map(|error| raise(error).into_value(py))
    }

    /// For asyncio: waits until the connection has ended, at either side, and gives `error`.
    fn wait_closed(this: Py<Self>, py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
        awaiting::coroutine(py, async move {
            let why = this.get().inner.closed().await;
            Ok(Box::new(|py: Python<'_>| raise(why).into_value(py).into_py_any(py)) as Finish)
        })
    }

    /// Asks the peer for its region of this name. Raises `NotFound` if it has none.
    fn region(&self, py: Python<'_>, name: &str) -> PyResult<RemoteRegion> {
        check_name(name)?;
        let lookup = py.detach(|| self.inner.start_lookup(name)).or_raise()?;
        let region = waiting::wait(py, |slice| lookup.wait(Some(slice)))?;
        if may_be_label(&region) {
            let (peer, label) = (self.inner.clone(), region.clone());
            let queue = ferrywire::CompletionQueue::new().or_raise()?;
            py.detach(|| queue.push(0, async move { check_plain(&peer, &label).await }));
            waiting::wait(py, |slice| queue.pop(Some(slice))?.1)?;
        }
        Ok(RemoteRegion(region))
    }

    /// Asks the peer for its paged cache of this name. Raises `NotFound` if it has none.
    fn pages(&self, py: Python<'_>, name: &str) -> PyResult<RemotePages> {
        check_name(name)?;
        let mut lookup = py.detach(|| self.inner.start_pages_lookup(name));
        waiting::wait(py, |slice| lookup.wait(Some(slice))).map(RemotePages)
    }

    /// Asks the peer for its tensors of this name. Raises `NotFound` if it has none.
    fn tensors(&self, py: Python<'_>, name: String) -> PyResult<RemoteTensors> {
        check_name(&name)?;
        let peer = self.inner.clone();
        waiting::offloaded(py, move || peer.tensors(&name)).map(RemoteTensors)
    }

    /// `tensors` for asyncio.
    fn tensors_async(this: Py<Self>, py: Python<'_>, name: String) -> PyResult<Bound<'_, PyAny>> {
        check_name(&name)?;
        awaiting::coroutine(py, async move {
            Ok(finish(RemoteTensors(this.get().inner.find_tensors(&name).await?)))
        })
    }

    /// Asks for every later version that the peer broadcasts of its tensors called `name`.
    ///
    /// With `relay`, this engine may connect to another receiver that the peer names, and passes
    /// pieces on to those that connect to it. Without, it reads only from the peer.
    #[pyo3(signature = (name, local, *, relay=false))]
    fn subscribe(
        this: &Bound<'_, Self>,
        name: String,
        local: Py<Tensors>,
        relay: bool,
    ) -> PyResult<Subscription> {
        check_name(&name)?;
        Subscription::new(this.as_any(), this.get().inner.clone(), name, local, relay)
    }

    /// `region` for asyncio. Look-ups that are awaited together share a round trip.
    fn region_async(this: Py<Self>, py: Python<'_>, name: String) -> PyResult<Bound<'_, PyAny>> {
        check_name(&name)?;
        awaiting::coroutine(py, async move {
            let peer = &this.get().inner;
            let region = peer.start_lookup(&name)?.await?;
            check_plain(peer, &region).await?;
            Ok(finish(RemoteRegion(region)))
        })
    }

    /// `pages` for asyncio.
    fn pages_async(this: Py<Self>, py: Python<'_>, name: String) -> PyResult<Bound<'_, PyAny>> {
        check_name(&name)?;
        awaiting::coroutine(py, async move {
            Ok(finish(RemotePages(this.get().inner.start_pages_lookup(&name).await?)))
        })
    }

    /// Starts copying blocks from `local` into `remote`.
    ///
    /// Offsets and lengths are in bytes. Each is a sequence, an integer array, or an int that
    /// holds for every block. The peer gets `notify` once all the blocks have landed, or
    /// `signal` is applied then. `lease` is the id of one of the peer's leases; the transfer raises
    /// `Closed` if that is not open.
    ///
    /// If `local` is on a GPU, the copy starts after the work now queued on `stream`, which by
    /// default is its framework's current stream. `stream=False` starts it at once.
    #[pyo3(signature = (local, local_offsets, remote, remote_offsets, lengths, *, notify=None, signal=None, lease=None, stream=None))]
    fn write(
        &self,
        local: &Region,
        local_offsets: Any,
        remote: &RemoteRegion,
        remote_offsets: Any,
        lengths: Any,
        notify: Option<Any>,
        signal: Option<&Signal>,
        lease: Option<Any>,
        stream: Option<Any>,
    ) -> PyResult<Transfer> {
        let columns = [local_offsets, remote_offsets, lengths];
        self.submit(
            Direction::Write,
            (local, remote),
            columns,
            Options { notify, signal, lease, stream },
        )
    }

    /// Starts copying blocks from `remote` into `local`. The arguments are those of `write`.
    #[pyo3(signature = (local, local_offsets, remote, remote_offsets, lengths, *, notify=None, signal=None, lease=None, stream=None))]
    fn read(
        &self,
        local: &Region,
        local_offsets: Any,
        remote: &RemoteRegion,
        remote_offsets: Any,
        lengths: Any,
        notify: Option<Any>,
        signal: Option<&Signal>,
        lease: Option<Any>,
        stream: Option<Any>,
    ) -> PyResult<Transfer> {
        let columns = [local_offsets, remote_offsets, lengths];
        self.submit(
            Direction::Read,
            (local, remote),
            columns,
            Options { notify, signal, lease, stream },
        )
    }

    /// Starts copying page `local_ids[i]` of every layer to page `remote_ids[i]` of the peer's.
    ///
    /// The peer gets `notify` once all the layers have landed. Caches that differ in dtype or
    /// layout raise `ValueError`, and so does a destination that is given twice.
    ///
    /// `layers` and `heads` are ranges or slices that choose part of each page. The peer's layers
    /// are the same unless `remote_layers` is given, and its heads are all unless `remote_heads`
    /// is. `head_axis` is the dimension of the local layers that heads index.
    #[pyo3(signature = (
        local, local_ids, remote, remote_ids, *,
        layers=None, remote_layers=None, heads=None, remote_heads=None, head_axis=None,
        notify=None, signal=None, lease=None, stream=None
    ))]
    fn write_pages(
        &self,
        local: &Pages,
        local_ids: Any,
        remote: &RemotePages,
        remote_ids: Any,
        layers: Option<Any>,
        remote_layers: Option<Any>,
        heads: Option<Any>,
        remote_heads: Option<Any>,
        head_axis: Option<isize>,
        notify: Option<Any>,
        signal: Option<&Signal>,
        lease: Option<Any>,
        stream: Option<Any>,
    ) -> PyResult<Transfer> {
        let part = page_part([layers, remote_layers, heads, remote_heads], head_axis)?;
        let options = Options { notify, signal, lease, stream };
        self.submit_pages(
            Direction::Write,
            (local, local_ids),
            (remote, remote_ids),
            &part,
            options,
        )
    }

    /// Starts copying the peer's pages into local ones. The arguments are those of `write_pages`.
    #[pyo3(signature = (
        local, local_ids, remote, remote_ids, *,
        layers=None, remote_layers=None, heads=None, remote_heads=None, head_axis=None,
        notify=None, signal=None, lease=None, stream=None
    ))]
    fn read_pages(
        &self,
        local: &Pages,
        local_ids: Any,
        remote: &RemotePages,
        remote_ids: Any,
        layers: Option<Any>,
        remote_layers: Option<Any>,
        heads: Option<Any>,
        remote_heads: Option<Any>,
        head_axis: Option<isize>,
        notify: Option<Any>,
        signal: Option<&Signal>,
        lease: Option<Any>,
        stream: Option<Any>,
    ) -> PyResult<Transfer> {
        let part = page_part([layers, remote_layers, heads, remote_heads], head_axis)?;
        let options = Options { notify, signal, lease, stream };
        self.submit_pages(Direction::Read, (local, local_ids), (remote, remote_ids), &part, options)
    }

    /// Starts copying, for each local name, the part of that tensor which both sides hold.
    ///
    /// The transfer gives the one version that it moved, or fails. A tensor that the peer lacks, or
    /// whose dtype or whole shape differs, raises `ValueError`. The keywords are those of `write`.
    #[pyo3(signature = (local, remote, *, notify=None, signal=None, lease=None, stream=None))]
    fn read_tensors(
        &self,
        local: &Bound<'_, Tensors>,
        remote: &RemoteTensors,
        notify: Option<Any>,
        signal: Option<&Signal>,
        lease: Option<Any>,
        stream: Option<Any>,
    ) -> PyResult<Transfer> {
        self.submit_tensors(
            Direction::Read,
            local,
            remote,
            Options { notify, signal, lease, stream },
        )
    }

    /// As `read_tensors`, from the local tensors into the peer's.
    #[pyo3(signature = (local, remote, *, notify=None, signal=None, lease=None, stream=None))]
    fn write_tensors(
        &self,
        local: &Bound<'_, Tensors>,
        remote: &RemoteTensors,
        notify: Option<Any>,
        signal: Option<&Signal>,
        lease: Option<Any>,
        stream: Option<Any>,
    ) -> PyResult<Transfer> {
        self.submit_tensors(
            Direction::Write,
            local,
            remote,
            Options { notify, signal, lease, stream },
        )
    }

    /// Sends a notification. Such notifications keep their order and do not wait for transfers.
    fn notify(&self, py: Python<'_>, data: Any) -> PyResult<Transfer> {
        check_length(Some(data))?;
        let data = payload(data)?;
        let transfer = waiting::sized(py, data.len() as u64, || self.inner.notify(&data));
        Ok(Transfer::new(py, &self.engine, transfer.or_raise()?))
    }

    /// Sends bytes, or part of a region, to the peer's oldest `receive` with this tag.
    ///
    /// Up to 16 KiB go at once. A longer message waits for the receive, and from a region it then
    /// moves with no copy. From a GPU, this call first waits for `stream`: see `write`.
    #[pyo3(signature = (tag, source, offset=None, length=None, *, stream=None))]
    fn send(
        &self,
        tag: Any,
        source: Any,
        offset: Option<Any>,
        length: Option<Any>,
        stream: Option<Any>,
    ) -> PyResult<Transfer> {
        let (py, tag) = (tag.py(), integer(tag, "tag")?);
        let transfer = if let Ok(region) = source.cast::<Region>() {
            let (homes, region) = (region.get().homes(), region.get().inner()?);
            let ordered = streams::behind(py, &self.inner, homes, stream)?;
            let peer = ordered.as_ref().unwrap_or(&self.inner);
            let (offset, len) = range_in(&region, offset, length)?;
            waiting::sized_on(py, (len, region.is_on_device()), || {
                peer.send(tag, &region, offset, len)
            })
        } else if offset.is_some() || length.is_some() {
            return Err(invalid("offset and length are for a region; slice the bytes instead"));
        } else {
            let bytes = bytes_of(source, "a message")?;
            waiting::sized(py, bytes.len() as u64, || self.inner.send_bytes(tag, &bytes))
        };
        Ok(Transfer::new(py, &self.engine, transfer.or_raise()?))
    }

    /// Receives the peer's next message with this tag into `local`. The transfer gives its length.
    ///
    /// A message of more than `length` bytes raises `Truncated`, and leaves the part that fits.
    /// Into a GPU, this call first waits for `stream`: see `write`.
    #[pyo3(signature = (tag, local, offset=None, length=None, *, stream=None))]
    fn receive(
        &self,
        tag: Any,
        local: &Region,
        offset: Option<Any>,
        length: Option<Any>,
        stream: Option<Any>,
    ) -> PyResult<Transfer> {
        let (py, tag, region) = (tag.py(), integer(tag, "tag")?, local.inner()?);
        let (offset, len) = range_in(&region, offset, length)?;
        let ordered = streams::behind(py, &self.inner, local.homes(), stream)?;
        let peer = ordered.as_ref().unwrap_or(&self.inner);
        let receive = || peer.receive(tag, &region, offset, len);
        let transfer = waiting::sized_on(py, (len, region.is_on_device()), receive);
        Ok(Transfer::new(py, &self.engine, transfer.or_raise()?).with_value())
    }

    /// Applies an atomic to an aligned word of `width` bytes. The transfer gives the old value.
    ///
    /// `op` is `"load"`, `"swap"`, `"add"`, `"and"`, `"or"`, `"xor"` or `"compare_swap"`, which
    /// stores `value` if the word holds `expected`. Old values are unsigned.
    #[pyo3(signature = (remote, offset, op, value=None, *, expected=None, width=8))]
    fn atomic(
        &self,
        remote: &RemoteRegion,
        offset: Any,
        op: &str,
        value: Option<i128>,
        expected: Option<i128>,
        width: i64,
    ) -> PyResult<Transfer> {
        let atomic = atomic::parse(op, value, expected, width)?;
        let transfer = self.inner.atomic(&remote.0, integer(offset, "offset")?, atomic);
        Ok(Transfer::new(offset.py(), &self.engine, transfer.or_raise()?).with_value())
    }

    /// A transfer that ends when every earlier one with this peer has, receives apart.
    ///
    /// It fails if one of those that are still running does.
    fn flush(&self, py: Python<'_>) -> PyResult<Transfer> {
        Ok(Transfer::new(py, &self.engine, py.detach(|| self.inner.flush()).or_raise()?))
    }

    /// A transfer that ends when this peer's queue is short.
    ///
    /// Wait for it after `QueueFull`, or before submitting, to keep pace with the link.
    fn ready(&self, py: Python<'_>) -> PyResult<Transfer> {
        Ok(Transfer::new(py, &self.engine, py.detach(|| self.inner.ready()).or_raise()?))
    }

    /// This connection's counters and rails, as in `Engine.stats()["peers"]`. They outlast it.
    fn stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        stats::peer(py, &py.detach(|| self.inner.stats()))
    }

    /// Ends the connection. Once this returns, no byte from it lands in this process.
    ///
    /// Raises `MemoryBusy` if the peer maps memory of this host and is frozen in a copy;
    /// call it again.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        let peer = self.inner.clone();
        waiting::offloaded(py, move || peer.close())
    }

    /// `close` for asyncio. If it is cancelled, it ends only once the closing has.
    fn close_async<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        awaiting::close(this)
    }

    fn __aenter__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        awaiting::enter(this)
    }

    #[pyo3(signature = (*exception))]
    fn __aexit__<'py>(
        this: &Bound<'py, Self>,
        exception: &Bound<'py, PyTuple>,
    ) -> PyResult<Bound<'py, PyAny>> {
        awaiting::leave(this, exception)
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*exception))]
    fn __exit__(&self, exception: &Bound<'_, PyTuple>) -> PyResult<()> {
        waiting::exit_with(exception, |py| self.drain(py), |py| self.close(py))
    }

    fn __eq__(&self, other: &Self) -> bool {
        self.inner == other.inner
    }

    fn __hash__(&self) -> u64 {
        self.inner.id() as u64
    }

    fn __repr__(&self) -> String {
        let state = if self.closed() { ", closed" } else { "" };
        format!(
            "<ferrywire.Peer {} over {}{state}>",
            text::message(self.address()),
            self.transport()
        )
    }
}
