"""`TransferEngine` on a ferrywire engine."""

import ctypes
import json
import mmap
import threading
from collections.abc import Sequence
from typing import Any, ClassVar

from ... import Engine, Error, _native
from ..._native import Link, variable
from .. import _common
from .._addresses import Range, Registry, oldest_address
from .._common import join_address, log
from . import _start, _types
from ._batches import Batch, Batches, TooSlow, finish
from ._types import TransferNotify, is_read

_FAILED = -1
_NOT_REGISTERED = -3
_NO_ANSWER = -102
_DEFAULT_SECONDS = 30
_LEAST_SECONDS = 5
_RUNNING, _DONE, _TIMED_OUT = 0, 1, -2
_DEFAULT_STREAMS = (0, 1, 2)


@_common.not_offered("get_engine get_engine_ptr")
class TransferEngine:
    """Mooncake's engine in its `P2PHANDSHAKE` mode. Any number of threads may call it."""

    TransferOpcode: ClassVar = _types.TransferOpcode

    def __init__(self) -> None:
        self._engine: Engine | None = None
        self._registry: Registry | None = None
        self._seconds = _DEFAULT_SECONDS
        self._ordered = False
        self._sessions: dict[str, Link] = {}
        self._sessions_lock = threading.Lock()
        self._own_sessions: set[str] = set()
        self._batches = Batches()

    def initialize(
        self, local_hostname: str, metadata_server: str, protocol: str, device_name: str
    ) -> int:
        """Listen on `local_hostname`. Any protocol but `"tcp"` is the automatic choice."""
        try:
            if self._engine is not None:
                raise ValueError("it has been called already")
            if metadata_server != "P2PHANDSHAKE":
                raise ValueError(
                    "etcd and other metadata servers are not offered; give P2PHANDSHAKE in place "
                    f"of {metadata_server!r}"
                )
            _common.apply_log_level("MC_LOG_LEVEL")
            self._seconds = max(variable("MC_TRANSFER_TIMEOUT") or _DEFAULT_SECONDS, _LEAST_SECONDS)
            fallbacks = _start.settings(protocol, device_name)
            fallbacks["timeout"] = _common.timeout_for_pause(self._seconds), "MC_TRANSFER_TIMEOUT"
            self._ordered = _start.follows_default_streams(protocol)
            self._engine = _start.listen(local_hostname, fallbacks)
            self._registry = Registry(self._engine, journal=True)
            host, _ = _native.split_address(local_hostname)
            self._own_sessions = {self._engine.address, f"{host}:{self.get_rpc_port()}"}
        except (Error, ValueError, OSError) as error:
            return _failure("initialize", error)
        return 0

    def initialize_ext(
        self,
        local_hostname: str,
        metadata_server: str,
        protocol: str,
        device_name: str,
        metadata_type: str,
    ) -> int:
        return self.initialize(local_hostname, metadata_server, protocol, device_name)

    def get_rpc_port(self) -> int:
        """The port of this engine's session id, or a negative number before `initialize`."""
        return int(self._engine.address.rpartition(":")[2]) if self._engine else _FAILED

    def register_memory(self, buffer_addr: int, capacity: int, location: str = "*") -> int:
        """Offer host or GPU memory, which must stay valid until it is unregistered."""
        return self.batch_register_memory([buffer_addr], [capacity], location)

    def batch_register_memory(
        self, buffer_addresses: Sequence[int], capacities: Sequence[int], location: str = "*"
    ) -> int:
        """Register all the buffers or none. They may overlap others."""
        try:
            if len(buffer_addresses) != len(capacities) or 0 in capacities:
                raise ValueError("each address needs a length above 0")
            pairs = zip(buffer_addresses, capacities, strict=True)
            self._memory().add(Range(address, address, length) for address, length in pairs)
        except (Error, ValueError) as error:
            return _failure("registering memory", error)
        return 0

    def unregister_memory(self, buffer_addr: int) -> int:
        """Once this gives 0, no peer's byte lands through that registration."""
        try:
            return 0 if self._memory().remove(buffer_addr) else _NOT_REGISTERED
        except Error as error:
            return _failure("unregistering memory", error)

    def batch_unregister_memory(self, buffer_addresses: Sequence[int]) -> int:
        """Unregister each buffer, even after a failure."""
        return min(map(self.unregister_memory, buffer_addresses), default=0)

    def allocate_managed_buffer(self, length: int) -> int:
        """The address of new, zeroed and registered host memory, or 0."""
        try:
            # Even an empty buffer needs an address of its own.
            memory = mmap.mmap(-1, length or 1, mmap.MAP_PRIVATE)
            address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
            self._memory().add([Range(("managed", address), address, len(memory), memory)])
        except (Error, ValueError, OSError, OverflowError) as error:
            _failure(f"allocating {length} bytes", error)
            return 0
        return address

    def free_managed_buffer(self, buffer_addr: int, length: int) -> int:
        """Unregister a managed buffer, and give its memory back."""
        try:
            if not self._memory().remove(("managed", buffer_addr)):
                raise ValueError(f"no managed buffer starts at {buffer_addr:#x}")
        except (Error, ValueError) as error:
            return _failure("freeing a buffer", error)
        return 0

    def write_bytes_to_buffer(self, dest_address: int, data: bytes | str, length: int) -> int:
        """Copy into this process's host memory."""
        try:
            _native.write_address(
                dest_address, data.encode() if isinstance(data, str) else data, length
            )
        except ValueError as error:
            return _failure("writing to a buffer", error)
        return 0

    def read_bytes_from_buffer(self, source_address: int, length: int) -> bytes:
        """Copy from this process's host memory, or raise `ValueError`."""
        return _native.read_address(source_address, length)

    def transfer_sync_write(
        self,
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        transport_hint: str = "",
    ) -> int:
        """Write one block. However it returns, the transfer has ended."""
        return self._move(target_hostname, False, buffer, peer_buffer_address, length)

    def transfer_sync_read(
        self,
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        transport_hint: str = "",
    ) -> int:
        """Read one block. However it returns, the transfer has ended."""
        return self._move(target_hostname, True, buffer, peer_buffer_address, length)

    def batch_transfer_sync_write(
        self,
        target_hostname: str,
        buffers: Any,
        peer_buffer_addresses: Any,
        lengths: Any,
        transport_hint: str = "",
    ) -> int:
        """Write blocks given as lists or arrays. However it returns, the transfer has ended."""
        return self._move(target_hostname, False, buffers, peer_buffer_addresses, lengths)

    batch_transfer_sync_write_arrays = batch_transfer_sync_write

    def batch_transfer_sync_read(
        self,
        target_hostname: str,
        buffers: Any,
        peer_buffer_addresses: Any,
        lengths: Any,
        transport_hint: str = "",
    ) -> int:
        """Read blocks given as lists or arrays. However it returns, the transfer has ended."""
        return self._move(target_hostname, True, buffers, peer_buffer_addresses, lengths)

    def transfer_sync(
        self,
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        opcode: _types.TransferOpcode,
        notify: TransferNotify | None = None,
        transport_hint: str = "",
    ) -> int:
        """Read or write one block. `notify` reaches the peer once the data has moved."""
        return self._move(
            target_hostname, is_read(opcode), buffer, peer_buffer_address, length, notify
        )

    def batch_transfer_sync(
        self,
        target_hostname: str,
        buffers: Any,
        peer_buffer_addresses: Any,
        lengths: Any,
        opcode: _types.TransferOpcode,
        notify: TransferNotify | None = None,
        transport_hint: str = "",
    ) -> int:
        """Read or write. `notify` reaches the peer once the data has moved."""
        return self._move(
            target_hostname, is_read(opcode), buffers, peer_buffer_addresses, lengths, notify
        )

    def get_notifies(self) -> list[TransferNotify]:
        """Take the notifications that have arrived."""
        arrived = _native.take_notifications(self._engine) if self._engine else []
        return [TransferNotify._unpack(data) for _, data in arrived]

    def transfer_submit_write(
        self,
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        transport_hint: str = "",
    ) -> int:
        """Start writing one block, and give a batch's id or 0."""
        return self._submit(target_hostname, False, buffer, peer_buffer_address, length)

    def batch_transfer_async_write(
        self,
        target_hostname: str,
        buffers: Any,
        peer_buffer_addresses: Any,
        lengths: Any,
        transport_hint: str = "",
    ) -> int:
        """Start writing, and give a batch's id or 0. A peer that is out of reach fails it later."""
        return self._submit(target_hostname, False, buffers, peer_buffer_addresses, lengths)

    def batch_transfer_async_read(
        self,
        target_hostname: str,
        buffers: Any,
        peer_buffer_addresses: Any,
        lengths: Any,
        transport_hint: str = "",
    ) -> int:
        """Start reading, and give a batch's id or 0. A peer that is out of reach fails it later."""
        return self._submit(target_hostname, True, buffers, peer_buffer_addresses, lengths)

    def batch_transfer_async(
        self,
        target_hostname: str,
        buffers: Any,
        peer_buffer_addresses: Any,
        lengths: Any,
        opcode: _types.TransferOpcode,
        transport_hint: str = "",
    ) -> int:
        return self._submit(
            target_hostname, is_read(opcode), buffers, peer_buffer_addresses, lengths
        )

    def transfer_check_status(self, batch_id: int) -> int:
        """0 while any of the batch runs. Then once 1, -1 for a failure or -2 for a timeout."""
        batch = self._batches.get(batch_id)
        return _RUNNING if batch and not batch.has_ended() else self._collect(batch_id)

    def get_batch_transfer_status(self, batch_ids: Sequence[int]) -> int:
        """Wait until every batch has ended, even after a failure, and free the ids."""
        statuses = {self._collect(batch_id) for batch_id in dict.fromkeys(batch_ids)}
        return 0 if statuses <= {_DONE} else _FAILED

    def transfer_write_on_cuda(
        self,
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        stream_ptr: int = 0,
        transport_hint: str = "",
    ) -> None:
        """Write behind the work on a stream. It returns once both have ended, or raises."""
        self._move_behind(stream_ptr, target_hostname, False, buffer, peer_buffer_address, length)

    def transfer_read_on_cuda(
        self,
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        stream_ptr: int = 0,
        transport_hint: str = "",
    ) -> None:
        """Read behind the work on a stream. It returns once both have ended, or raises."""
        self._move_behind(stream_ptr, target_hostname, True, buffer, peer_buffer_address, length)

    def batch_transfer_write_on_cuda(
        self,
        target_hostname: str,
        buffers: Any,
        peer_buffer_addresses: Any,
        lengths: Any,
        stream_ptr: int = 0,
        transport_hint: str = "",
    ) -> None:
        self._move_behind(
            stream_ptr, target_hostname, False, buffers, peer_buffer_addresses, lengths
        )

    def batch_transfer_read_on_cuda(
        self,
        target_hostname: str,
        buffers: Any,
        peer_buffer_addresses: Any,
        lengths: Any,
        stream_ptr: int = 0,
        transport_hint: str = "",
    ) -> None:
        self._move_behind(
            stream_ptr, target_hostname, True, buffers, peer_buffer_addresses, lengths
        )

    def get_first_buffer_address(self, segment_name: str) -> int:
        """Where that engine's oldest registration lies, or 0 if it has none or does not answer."""
        try:
            if segment_name in self._own_sessions:
                return oldest_address(self._memory().names()) or 0
            link = self._link(segment_name)
            finish(link, link.probe(), self._seconds)
            return oldest_address(link.open_regions()) or 0
        except (Error, ValueError) as error:
            _failure(f"asking {segment_name} for its buffers", error)
            return 0

    def warmup_efa_segment(self, segment_name: str) -> int:
        """Dial that engine in the background, on any transport."""
        try:
            self._link(segment_name).contact()
        except (Error, ValueError) as error:
            return _failure(f"dialling {segment_name}", error)
        return 0

    def get_local_topology(self, device_name: str | None = None) -> str:
        """JSON that gives for `cpu:0`, `cuda:0` and so on the nearest NICs, and then the others."""
        return json.dumps(_native.mooncake_topology(device_name or ""), indent=2) + "\n"

    def send_probe(self, peer_server_name: str) -> int:
        """0 if the peer answers, on a new connection if the last one was lost."""
        try:
            link = self._link(peer_server_name)
            finish(link, link.probe(), self._seconds)
        except (Error, ValueError) as error:
            log.info("Mooncake drop-in: probing %s failed: %s", peer_server_name, error)
            return _NO_ANSWER
        return 0

    def _memory(self) -> Registry:
        if self._registry is None:
            raise Error("initialize has not succeeded")
        return self._registry

    def _link(self, session: str) -> Link:
        link = self._sessions.get(session)
        if link is not None:
            return link
        with self._sessions_lock:
            # A link that a call still uses lives on until that returns.
            links = self._sessions.items()
            self._sessions = {name: link for name, link in links if not link.idle}
            link = Link(
                self._memory().space,
                _address_of(session),
                limit=self._seconds,
                dial_limit=_common.dial_seconds(),
                lists=True,
            )
            return self._sessions.setdefault(session, link)

    def _move(
        self,
        session: str,
        read: bool,
        local: Any,
        remote: Any,
        lengths: Any,
        notify: TransferNotify | None = None,
    ) -> int:
        try:
            link = self._link(session)
            notice = None if notify is None else notify._pack()
            request = link.move_addresses(read, local, remote, lengths, self._ordered, True, notice)
            finish(link, request, self._seconds)
        except (Error, ValueError) as error:
            return _failure(f"the transfer with {session}", error)
        return 0

    def _move_behind(
        self, stream: int, session: str, read: bool, local: Any, remote: Any, lengths: Any
    ) -> None:
        # Mooncake holds the stream instead, and exits the process to keep the stream's later work
        # from using a failed transfer. A held stream could also block the engine's own GPU copies.
        try:
            link = self._link(session)
            _native.wait_for_stream(stream)
            # A default stream's handle names no GPU, so those of the buffers' GPUs count too.
            ordered = self._ordered or stream in _DEFAULT_STREAMS
            finish(link, link.move_addresses(read, local, remote, lengths, ordered), self._seconds)
        except (Error, ValueError) as error:
            raise RuntimeError(f"the transfer with {session} failed: {error}") from error

    def _submit(self, session: str, read: bool, local: Any, remote: Any, lengths: Any) -> int:
        try:
            self._batches.check_room()
            link = self._link(session)
            request = link.move_addresses(read, local, remote, lengths, self._ordered, False)
        except (Error, ValueError) as error:
            _failure(f"starting a transfer with {session}", error)
            return 0
        return self._batches.add(Batch(session, link, request, self._seconds))

    def _collect(self, batch_id: int) -> int:
        batch = self._batches.get(batch_id)
        if batch is None:
            return _failure(f"asking for batch {batch_id}", Error("it is unknown, or was freed"))
        try:
            batch.wait()
        except (Error, ValueError) as error:
            _failure(f"the transfer with {batch.session}", error)
            return _TIMED_OUT if isinstance(error, TooSlow) else _FAILED
        finally:
            self._batches.forget(batch_id)
        return _DONE


def _failure(doing: str, error: Exception) -> int:
    log.error("Mooncake drop-in: %s failed: %s", doing, error)
    return _FAILED


def _address_of(session: str) -> str:
    """The port follows the last colon, whether or not an IPv6 host has its brackets."""
    host, _, port = session.rpartition(":")
    if not (host and port.isdecimal()):
        raise ValueError(f"a session id is host:port, not {session!r}")
    return join_address(host.strip("[]"), int(port))
