"""A drop-in for `mooncake.engine`.

Calls give 0 for success and a negative number for failure, whose cause goes to the `ferrywire`
logger. Mooncake's receiver has no call that fences a writer, so neither has this one.
"""

import contextlib
import errno
import glob
import random
import socket
import threading
from collections.abc import Sequence
from typing import Any

from .. import Engine, Error, Timeout, _native
from .._native import Link, Request, variable
from . import _common
from ._addresses import Range, Registry
from ._common import join_address, log

__all__ = ["TransferEngine"]

_FAILED = -1
_NOT_REGISTERED = -3
_NO_ANSWER = -102
_DEFAULT_SECONDS = 30
_LEAST_SECONDS = 5
_SETTLE_SECONDS = 0.5
_RDMA_DEVICES = "/sys/class/infiniband/*"


@_common.not_offered("""
    allocate_managed_buffer batch_transfer_async batch_transfer_async_read
    batch_transfer_async_write batch_transfer_read_on_cuda batch_transfer_sync
    batch_transfer_write_on_cuda free_managed_buffer get_batch_transfer_status get_engine
    get_engine_ptr get_first_buffer_address get_local_topology get_notifies initialize_ext
    read_bytes_from_buffer transfer_check_status transfer_read_on_cuda transfer_submit_write
    transfer_sync transfer_write_on_cuda warmup_efa_segment write_bytes_to_buffer
""")
class TransferEngine:
    """Mooncake's engine in its `P2PHANDSHAKE` mode. Any number of threads may call it."""

    def __init__(self) -> None:
        self._engine: Engine | None = None
        self._registry: Registry | None = None
        self._seconds = _DEFAULT_SECONDS
        self._ordered = False
        self._sessions: dict[str, Link] = {}
        self._sessions_lock = threading.Lock()

    def initialize(
        self, local_hostname: str, metadata_server: str, protocol: str, device_name: str
    ) -> int:
        """Listen on `local_hostname`. Any protocol but `"tcp"` is the automatic choice."""
        try:
            if self._engine is not None:
                raise ValueError("it has been called already")
            if metadata_server != "P2PHANDSHAKE":
                raise ValueError(f"only P2PHANDSHAKE is offered, not {metadata_server!r}")
            _common.apply_log_level("MC_LOG_LEVEL")
            self._seconds = max(variable("MC_TRANSFER_TIMEOUT") or _DEFAULT_SECONDS, _LEAST_SECONDS)
            fallbacks = _fallbacks(protocol, device_name)
            fallbacks["timeout"] = _common.timeout_for_pause(self._seconds), "MC_TRANSFER_TIMEOUT"
            self._ordered = _follows_default_streams(protocol)
            self._engine = _listen(local_hostname, fallbacks)
            self._registry = Registry(self._engine, journal=True)
        except (Error, ValueError, OSError) as error:
            return _failure("initialize", error)
        return 0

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

    def send_probe(self, peer_server_name: str) -> int:
        """0 if the peer answers, on a new connection if the last one was lost."""
        try:
            link = self._link(peer_server_name)
            self._finish(link, link.probe())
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

    def _move(self, session: str, read: bool, local: Any, remote: Any, lengths: Any) -> int:
        try:
            link = self._link(session)
            self._finish(link, link.move_addresses(read, local, remote, lengths, self._ordered))
        except (Error, ValueError) as error:
            return _failure(f"the transfer with {session}", error)
        return 0

    def _finish(self, link: Link, request: Request) -> None:
        try:
            request.wait(self._seconds + request.nbytes * 1e-9)
        except BaseException as error:
            # The caller has no handle, and both sides reuse the memory as soon as the call fails.
            request.abandon()
            if isinstance(error, Timeout):
                # A probe is answered only after the packets that are still in the network.
                with contextlib.suppress(Error):
                    link.probe().wait(_SETTLE_SECONDS)
                raise Error(f"it took over {self._seconds} s, and was cancelled") from None
            raise


def _failure(doing: str, error: Exception) -> int:
    log.error("Mooncake drop-in: %s failed: %s", doing, error)
    return _FAILED


def _address_of(session: str) -> str:
    """The port follows the last colon, whether or not an IPv6 host has its brackets."""
    host, _, port = session.rpartition(":")
    if not (host and port.isdecimal()):
        raise ValueError(f"a session id is host:port, not {session!r}")
    return join_address(host.strip("[]"), int(port))


def _fallbacks(protocol: str, device_name: str) -> _common.Fallbacks:
    _common.warn_of_unread("MC_")
    if protocol == "tcp":
        return {"transports": ("tcp", "protocol")}
    fallbacks = _native.library_settings("mooncake")
    if "transports" not in fallbacks:
        fallbacks |= _native.mooncake_devices(device_name or "")
    return fallbacks


def _follows_default_streams(protocol: str) -> bool:
    """Mooncake's NVLink and TCP transports copy behind those streams, and its RDMA one does not."""
    return (
        protocol in ("tcp", "nvlink", "nvlink_intra")
        or any(map(variable, ("MC_FORCE_TCP", "MC_FORCE_MNNVL", "MC_INTRANODE_NVLINK")))
        or not glob.glob(_RDMA_DEVICES)
    )


def _ports(given: int | None) -> list[int]:
    if given and variable("MC_LEGACY_RPC_PORT_BINDING"):
        return [given]
    first = variable("MC_MIN_RPC_PORT") or 15000
    last = variable("MC_MAX_RPC_PORT") or max(first, 17000)
    if first > last:
        raise ValueError(f"MC_MIN_RPC_PORT and MC_MAX_RPC_PORT give no ports: {first} to {last}")
    # Ranks that seed `random` alike must not all try the same ports.
    start = random.SystemRandom().randint(first, last)
    return [*range(start, last + 1), *range(first, start)]


def _listen(local_hostname: str, fallbacks: _common.Fallbacks) -> Engine:
    host, given_port = _native.split_address(local_hostname)
    if variable("MC_USE_IPV6") and ":" not in host:
        host = str(socket.getaddrinfo(host, None, socket.AF_INET6)[0][4][0])
    ports = _ports(given_port)
    try:
        return _bind(host, ports, fallbacks)
    except Error as error:
        if error.errno != errno.EADDRNOTAVAIL:
            raise
    # The address is translated to one of this host's, and nothing tells to which.
    advertise = {"advertise": (host, "local_hostname")}
    return _bind("::" if ":" in host else "0.0.0.0", ports, fallbacks | advertise)


def _bind(host: str, ports: list[int], fallbacks: _common.Fallbacks) -> Engine:
    for port in ports:
        try:
            return _native.start_engine({"listen": join_address(host, port)}, fallbacks)
        except Error as error:
            if error.errno != errno.EADDRINUSE:
                raise
    raise Error(f"every port from {min(ports)} to {max(ports)} of {host} is in use")
