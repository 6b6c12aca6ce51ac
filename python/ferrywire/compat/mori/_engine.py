"""`IOEngine` and its sessions."""

import contextlib
import itertools
import os
import socket
import threading
from collections.abc import Sequence
from typing import Any

from ... import Closed, Engine, Error, NotFound, Region, Unsupported, _log, _native
from ..._native import Link, variable
from .. import _common
from . import _status
from ._faults import Callers, FenceResult, PeerFailureEvent
from ._inbound import Inbound, notification
from ._status import StatusCode, TransferStatus
from ._types import (
    BackendType,
    EngineDesc,
    IOEngineConfig,
    MemoryDesc,
    MemoryLocationType,
    RdmaBackendConfig,
)


def set_log_level(level: str) -> None:
    """Set the level of the `ferrywire` logger."""
    _log.configure_by_name(level)


class _Remote:
    """A registered engine. Its link is made on first use, as most targets start no transfer."""

    def __init__(self, desc: EngineDesc) -> None:
        self.desc = desc
        self.link: Link | None = None

    def close(self) -> None:
        if self.link is not None:
            self.link.close()


class IOEngine:
    """MORI's engine. It listens from its first backend, descriptor or registration on."""

    def __init__(self, key: str, config: IOEngineConfig) -> None:
        self._key = key
        self._host = config.host
        self._port = config.port
        self._token = _common.fresh_token()
        self._lock = threading.Lock()
        self._engine: Engine | None = None
        self._space: _native.LocalSpace | None = None
        self._inbound: Inbound | None = None
        self._callers: Callers | None = None
        self._backends: set[BackendType] = set()
        self._notifies = False
        self._regions: dict[str, Region] = {}
        self._remotes: dict[str, _Remote] = {}
        self._memory_ids = itertools.count()
        # A target remembers the ids of earlier engines with this key, which must not recur.
        self._uids = itertools.count(int.from_bytes(os.urandom(8), "little") >> 2)

    def _started(
        self, *, notifications: bool = True, tcp: bool = False, queue_pairs: int = 1
    ) -> Engine:
        with self._lock:
            if self._engine is None:
                fallbacks = _fallbacks(tcp, queue_pairs)
                settings: dict[str, Any] = {"token": self._token, "notifications": notifications}
                listen = _common.join_address(self._host.strip("[]") or "127.0.0.1", self._port)
                if self._host:
                    settings["listen"] = listen
                else:
                    fallbacks["listen"] = listen, "IOEngineConfig"
                self._engine = _native.start_engine(settings, fallbacks)
                self._callers = Callers(self._engine)
                self._space = _native.LocalSpace(self._engine)
                _common.flush_at_end(self, self._space, self._remotes)
                self._inbound = Inbound(self._engine) if notifications else None
            return self._engine

    def create_backend(self, type: BackendType, config: Any = None) -> None:
        """`RDMA` and `XGMI` both mean the automatic choice of transport."""
        backend = BackendType(int(type))
        if backend not in (BackendType.RDMA, BackendType.XGMI, BackendType.TCP):
            raise Unsupported(f"ferrywire's drop-in does not offer the {backend.name} backend")
        if backend is BackendType.XGMI:
            self._started()
        else:
            config = config or RdmaBackendConfig()
            notifies = variable("MORI_IO_ENABLE_NOTIFICATION")
            if notifies is None:
                notifies = bool(getattr(config, "enable_notification", True))
            if backend is BackendType.TCP:
                self._started(notifications=notifies, tcp=True)
            else:
                self._started(notifications=notifies, queue_pairs=config.qp_per_transfer)
            if notifies and self._inbound is None:
                raise Unsupported("enable_notification cannot be turned on after it was off")
            self._notifies = notifies
        self._backends.add(backend)

    def remove_backend(self, type: BackendType) -> None:
        self._backends.discard(BackendType(int(type)))

    def get_engine_desc(self) -> EngineDesc:
        host, port = _native.split_address(self._started().address)
        name = socket.gethostname()
        takes_notices = self._inbound is not None
        return EngineDesc(
            self._key, name, name, host, port or 0, os.getpid(), self._token, takes_notices
        )

    def register_remote_engine(self, engine_desc: EngineDesc) -> None:
        """Make the engine known by its key, in place of an earlier one with that key."""
        with self._lock:
            old = self._remotes.get(engine_desc.key)
            if old is not None and old.desc == engine_desc:
                return
            self._remotes[engine_desc.key] = _Remote(engine_desc)
        if old is not None:
            old.close()

    def deregister_remote_engine(self, engine_desc: EngineDesc) -> None:
        """Close the connection to the engine, which ends the transfers started on it."""
        if remote := self._remotes.pop(engine_desc.key, None):
            remote.close()

    def fence_remote_engine(self, key: str) -> FenceResult:
        """Cut that engine off until it is unfenced, and end this one's transfers with it.

        If the result is `ok`, no byte from it lands any more, even if it was frozen and wakes.
        """
        if self._engine is None or self._callers is None:
            return FenceResult(supported=False, message="the engine has no backend")
        fenced, faults = _native.fence(self._engine, key)
        with self._lock:
            remote = self._remotes.get(key)
            if remote is not None:
                self._remotes[key] = _Remote(remote.desc)
        ended = 0
        if remote is not None and remote.link is not None:
            with contextlib.suppress(Closed):
                fenced += remote.link.transport is not None
                ended = remote.link.unfinished
            remote.close()
        is_known = fenced > 0 or remote is not None or self._callers.has(key)
        message = "; ".join(faults) if is_known else f"no engine called {key!r} has been seen"
        return FenceResult(
            True, is_known, max(fenced - len(faults), 0), len(faults), ended, message
        )

    def unfence_remote_engine(self, key: str) -> bool:
        """Let that engine connect again, and tell whether it was fenced."""
        return self._engine is not None and _native.unfence(self._engine, key)

    def pop_peer_failure(self) -> PeerFailureEvent | None:
        """An engine that this one has dialled and lost, once for each loss."""
        for remote in list(self._remotes.values()):
            if remote.link is not None and (why := remote.link.take_failure()):
                return PeerFailureEvent(remote.desc.key, detail=why)
        return None

    def register_memory(
        self, ptr: int, size: int, device_id: int, mem_loc: MemoryLocationType
    ) -> MemoryDesc:
        """Offer host or GPU memory, which must stay valid until it is deregistered."""
        region = _native.register_address(self._started(), _native.random_token(), ptr, size)
        return self._describe(region, ptr, device_id, MemoryLocationType(int(mem_loc)))

    def register_torch_tensor(self, tensor: Any) -> MemoryDesc:
        """Offer a contiguous tensor, which is kept alive until it is deregistered."""
        if not tensor.is_contiguous():
            raise RuntimeError("only a contiguous tensor can be registered")
        region = self._started().register(tensor, name=_native.random_token())
        device = tensor.get_device()
        location = MemoryLocationType.CPU if device < 0 else MemoryLocationType.GPU
        return self._describe(region, tensor.data_ptr(), device, location)

    def _describe(
        self, region: Region, address: int, device: int, location: MemoryLocationType
    ) -> MemoryDesc:
        self._regions[region.name] = region
        number = next(self._memory_ids)
        size = region.nbytes
        return MemoryDesc(self._key, number, int(device), int(address), size, location, region.name)

    def deregister_memory(self, mem_desc: MemoryDesc) -> None:
        """Once this returns, no peer's byte lands through that registration."""
        if region := self._regions.get(mem_desc._region):
            region.close()
            self._regions.pop(mem_desc._region, None)

    def allocate_transfer_uid(self) -> int:
        return next(self._uids)

    def _resolve(self, local: MemoryDesc, remote: MemoryDesc) -> tuple[Region, Link, EngineDesc]:
        region = self._regions.get(local._region)
        if region is None or self._space is None:
            raise NotFound(f"memory {local.id} is not registered with engine {self._key!r}")
        if remote.engine_key == self._key and self._key not in self._remotes:
            self.register_remote_engine(self.get_engine_desc())
        with self._lock:
            other = self._remotes.get(remote.engine_key)
            if other is None:
                raise NotFound(f"the remote engine {remote.engine_key!r} is not registered")
            if other.link is None:
                other.link = Link(
                    self._space,
                    _common.join_address(other.desc.host, other.desc.port),
                    limit=_common.silence_seconds(),
                    dial_limit=_common.dial_seconds(),
                    token=other.desc._token,
                    label=self._key,
                    expects_shm=self._backends == {BackendType.XGMI},
                )
            return region, other.link, other.desc

    def _start(
        self,
        read: bool,
        local: MemoryDesc,
        local_offsets: Any,
        remote: MemoryDesc,
        remote_offsets: Any,
        sizes: Any,
        uid: int,
    ) -> TransferStatus:
        if not self._backends:
            return _status.ended(StatusCode.ERR_BAD_STATE, "the engine has no backend")
        try:
            here, link, desc = self._resolve(local, remote)
            notify = notification(uid) if self._notifies and desc._takes_notices else None
            blocks = local_offsets, remote_offsets, sizes
            transfer = link.move_offsets(read, here, (remote._region, remote.size), blocks, notify)
        except (Error, ValueError) as error:
            return _status.ended(_status.code_of(error), str(error))
        return TransferStatus(transfer)

    def _start_each(self, read: bool, *columns: Sequence[Any]) -> list[TransferStatus]:
        if len(set(map(len, columns))) > 1:
            message = f"the lists have different lengths: {list(map(len, columns))}"
            count = max(len(columns[-2]), 1)
            return [_status.ended(StatusCode.ERR_INVALID_ARGS, message) for _ in range(count)]
        return [self._start(read, *pair) for pair in zip(*columns, strict=True)]

    def read(
        self,
        local: MemoryDesc,
        local_offset: int,
        remote: MemoryDesc,
        remote_offset: int,
        size: int,
        uid: int,
        /,
    ) -> TransferStatus:
        return self._start(True, local, local_offset, remote, remote_offset, size, uid)

    def write(
        self,
        local: MemoryDesc,
        local_offset: int,
        remote: MemoryDesc,
        remote_offset: int,
        size: int,
        uid: int,
        /,
    ) -> TransferStatus:
        return self._start(False, local, local_offset, remote, remote_offset, size, uid)

    def batch_read(
        self,
        local: Sequence[MemoryDesc],
        local_offsets: Sequence[Any],
        remote: Sequence[MemoryDesc],
        remote_offsets: Sequence[Any],
        sizes: Sequence[Any],
        uids: Sequence[int],
        /,
    ) -> list[TransferStatus]:
        """One batch, and one status, for each pair of buffers."""
        return self._start_each(True, local, local_offsets, remote, remote_offsets, sizes, uids)

    def batch_write(
        self,
        local: Sequence[MemoryDesc],
        local_offsets: Sequence[Any],
        remote: Sequence[MemoryDesc],
        remote_offsets: Sequence[Any],
        sizes: Sequence[Any],
        uids: Sequence[int],
        /,
    ) -> list[TransferStatus]:
        """One batch, and one status, for each pair of buffers."""
        return self._start_each(False, local, local_offsets, remote, remote_offsets, sizes, uids)

    def create_session(
        self, local_mem: MemoryDesc, remote_mem: MemoryDesc
    ) -> "IOEngineSession | None":
        """Bind two buffers, and dial their other engine in the background.

        If the local buffer or that engine is not registered, it logs the cause and gives `None`.
        """
        try:
            if not self._backends:
                raise Error("the engine has no backend")
            _, link, _ = self._resolve(local_mem, remote_mem)
            link.learn(remote_mem._region)
            link.contact()
        except (Error, ValueError) as error:
            _common.log.error("MORI-IO drop-in: create_session failed: %s", error)
            return None
        return IOEngineSession(self, local_mem, remote_mem)

    def pop_inbound_transfer_status(
        self, remote_key: str, transfer_uid: int
    ) -> TransferStatus | None:
        """A successful status once that engine's transfer has landed. Needs notification on."""
        if self._inbound is not None and self._inbound.has(remote_key, transfer_uid):
            return _status.ended(StatusCode.SUCCESS)
        return None

    def wait_all(self, statuses: Sequence[TransferStatus], timeout_ms: int = -1) -> StatusCode:
        """The first failure, else `IN_PROGRESS` on a timeout, else `SUCCESS`. 0 polls."""
        return _status.wait_all(statuses, timeout_ms)


class IOEngineSession:
    """Transfers between one local and one remote buffer."""

    def __init__(self, engine: IOEngine, local: MemoryDesc, remote: MemoryDesc) -> None:
        self._engine = engine
        self._local = local
        self._remote = remote

    def allocate_transfer_uid(self) -> int:
        return self._engine.allocate_transfer_uid()

    def batch_read(self, local: Any, remote: Any, sizes: Any, uid: int, /) -> TransferStatus:
        """Read at the offsets `remote` into the offsets `local`, with one status for all."""
        return self._engine._start(True, self._local, local, self._remote, remote, sizes, uid)

    def batch_write(self, local: Any, remote: Any, sizes: Any, uid: int, /) -> TransferStatus:
        """Write from the offsets `local` to the offsets `remote`, with one status for all."""
        return self._engine._start(False, self._local, local, self._remote, remote, sizes, uid)

    read = batch_read
    write = batch_write

    def alive(self) -> bool:
        """False once a buffer is known to be deregistered, and while the other engine is lost."""
        try:
            _, link, _ = self._engine._resolve(self._local, self._remote)
            link.contact()
            return link.has(self._remote._region) and not link.lost
        except Error:
            return False


def _fallbacks(tcp: bool, queue_pairs: int) -> _common.Fallbacks:
    fallbacks = _native.library_settings("mori")
    fallbacks["timeout"] = _common.silence_seconds(), None
    if variable("MORI_IO_TC_DISABLE"):
        fallbacks.pop("traffic_class", None)
    if queue_pairs > 1 and not variable("MORI_IO_QP_PER_TRANSFER"):
        fallbacks["queue_pairs"] = queue_pairs, "qp_per_transfer"
    if tcp:
        return fallbacks | {"transports": ("tcp", "BackendType.TCP")}
    return fallbacks | _native.library_devices("mori")[0]
