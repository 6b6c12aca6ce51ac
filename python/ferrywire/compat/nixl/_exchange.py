"""Metadata between agents that know each other's listener.

It travels through an engine of its own, which has no memory but admits peers as any engine does:
those with `FERRYWIRE_TOKEN` or, with none, this user's processes over loopback. A request has a
connection to itself and gets one answer. One thread serves them all, and waits for no single peer.
"""

import asyncio
import contextlib
import errno
import ipaddress
import os
import threading
from collections import Counter

from ... import Closed, Engine, Error, Peer, _native
from ..._native import variable
from .. import _common
from .._common import join_address, log
from . import _messages
from ._errors import (
    nixlBackendError,
    nixlInvalidParamError,
    nixlNotAllowedError,
    nixlNotSupportedError,
    translate,
)
from ._messages import DONE, FETCH, INVALIDATE, LOAD, REFUSED
from ._remotes import Remotes

_MOST_REQUESTS = 4096
_MOST_QUEUED = 128 << 20
_FLUSH_SECONDS = 1.0  # How long unanswered requests may hold up the agent's end.
_SWEEP_SECONDS = 1.0  # How soon what a departed peer left half sent is dropped.
_LOOPBACK = "127.0.0.1"
_DOING = {LOAD: "sending metadata to", FETCH: "fetching metadata from", INVALIDATE: "leaving"}


class Exchange:
    """Listens on `port`, or only sends if that is `None`. No call waits for a peer."""

    def __init__(self, remotes: Remotes, port: int | None) -> None:
        self._remotes = remotes
        self._listens = port is not None
        self._has_token = remotes.info.token is None
        self._seconds = _common.silence_seconds()
        self._process = os.getpid()
        self._engine = _start_engine(self._addresses(port), self._seconds)

        self._lock = threading.Lock()
        self._queued = Counter[str]()  # The requests that have not ended, by listener.
        self._queued_bytes = 0

        # The rest belongs to the thread.
        self._requests: set[asyncio.Task[None]] = set()
        self._turns: dict[str, asyncio.Lock] = {}
        self._answers: dict[Peer, asyncio.Future[_messages.Message]] = {}
        self._closing = asyncio.Event()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run, name="ferrywire-nixl", daemon=True)
        self._thread.start()

    def _addresses(self, port: int | None) -> list[str]:
        if port is not None and not 0 <= port < 1 << 16:
            raise nixlInvalidParamError(f"listen_port is 0 to 65535, not {port}")
        if port is None or not self._has_token:
            hosts = [_LOOPBACK]
        elif chosen := variable("FERRYWIRE_LISTEN"):
            hosts = list(dict.fromkeys(_native.split_address(one)[0] for one in chosen))
        else:
            hosts = ["::" if str(self._remotes.info.address).startswith("[") else "0.0.0.0"]
        return [join_address(host, port or 0) for host in hosts]

    def request(self, host: str, port: int, kind: bytes, body: bytes = b"") -> None:
        """Queue a request behind the earlier ones to that listener. Its failure is logged."""
        if os.getpid() != self._process:
            raise nixlBackendError("this agent belongs to the parent process")
        address = self._listener(host, port)
        if len(body) > _messages.LONGEST:
            raise nixlInvalidParamError(
                f"a listener takes {_messages.LONGEST >> 20} MiB of metadata at once, not "
                f"{len(body)} bytes; send it in parts"
            )
        with self._lock:
            is_full = self._queued.total() >= _MOST_REQUESTS
            if is_full or self._queued_bytes + len(body) > _MOST_QUEUED:
                raise nixlBackendError("too much metadata waits for listeners that do not answer")
            self._queued[address] += 1
            self._queued_bytes += len(body)
        self._loop.call_soon_threadsafe(self._begin, address, kind, body)

    def _listener(self, host: str, port: int) -> str:
        if not 0 < port < 1 << 16:
            raise nixlInvalidParamError(f"a listener's port is 1 to 65535, not {port}")
        try:
            host, _ = _native.split_address(join_address(host.strip().strip("[]"), port))
        except ValueError as error:
            raise translate(error) from None
        if self._has_token:
            return join_address(host, port)
        if not _is_this_host(host):
            raise nixlNotAllowedError(
                f"metadata admits whoever holds it, so exchanging it with {host!r} needs the same "
                "FERRYWIRE_TOKEN on both hosts"
            )
        return join_address(_LOOPBACK, port)

    def close(self) -> None:
        """Give the requests a moment to end, and free the port."""
        if os.getpid() == self._process:
            self._loop.call_soon_threadsafe(self._closing.set)
            # The collector may call this on any thread, even one that holds a lock of `Remotes`.
            if threading.current_thread() is not self._thread:
                self._thread.join(3 * _FLUSH_SECONDS)

    def _run(self) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(self._serve())
        finally:
            self._engine.close()

    async def _serve(self) -> None:
        reading = asyncio.create_task(self._read())
        await self._closing.wait()
        if self._requests:
            _, late = await asyncio.wait(self._requests, timeout=_FLUSH_SECONDS)
            if late:
                log.warning("NIXL drop-in: %d metadata requests ended unanswered", len(late))
        reading.cancel()

    def _begin(self, address: str, kind: bytes, body: bytes) -> None:
        task = self._loop.create_task(self._take_turn(address, kind, body))
        self._requests.add(task)
        task.add_done_callback(self._requests.discard)

    async def _take_turn(self, address: str, kind: bytes, body: bytes) -> None:
        try:
            async with self._turns.setdefault(address, asyncio.Lock()):
                await self._ask(address, kind, body)
        except (Error, ValueError) as error:
            _report(address, kind, error)
        finally:
            with self._lock:
                self._queued_bytes -= len(body)
                self._queued[address] -= 1
                if not self._queued[address]:
                    del self._queued[address], self._turns[address]

    async def _ask(self, address: str, kind: bytes, body: bytes) -> None:
        peer = await self._engine.connect_async(address)
        answer = self._answers[peer] = self._loop.create_future()
        ended = asyncio.create_task(peer.wait_closed())
        try:
            _messages.send(peer, kind, body)
            either = answer, ended
            await asyncio.wait(either, timeout=self._seconds, return_when=asyncio.FIRST_COMPLETED)
            if not answer.done():
                raise peer.error or Error(f"no answer came within {self._seconds} s")
        finally:
            del self._answers[peer]
            ended.cancel()
            peer.close()
        kind, body = answer.result()
        if kind == LOAD:
            self._remotes.load(body)
        elif kind != DONE:
            raise Error(f"it was refused: {body[:500].decode(errors='replace')!r}")

    async def _read(self) -> None:
        unfinished = _messages.Assembly()
        with contextlib.suppress(Closed):
            while True:
                unfinished.drop_departed()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_SWEEP_SECONDS if unfinished else None):
                        note = await self._engine.next_notification()
                    self._take(unfinished, note.peer, note.data)

    def _take(self, unfinished: _messages.Assembly, peer: Peer, piece: bytes) -> None:
        try:
            if (message := unfinished.add(peer, piece)) is None:
                return
            if (answer := self._answers.get(peer)) is not None:
                if not answer.done():
                    answer.set_result(message)
            elif self._listens:
                _messages.send(peer, *self._answer(*message))
            else:
                peer.close()
        except (Error, ValueError) as error:
            log.error("NIXL drop-in: dropped the metadata peer %s: %s", peer.address, error)
            peer.close()

    def _answer(self, kind: bytes, body: bytes) -> _messages.Message:
        try:
            if kind == FETCH:
                return LOAD, self._remotes.own_metadata()
            if kind == LOAD:
                self._remotes.load(body)
            elif kind == INVALIDATE:
                identity, _, name = body.decode().partition(" ")
                self._remotes.remove(name, identity)
            else:
                raise ValueError(f"there is no request {kind!r}")
        except (Error, ValueError) as error:
            log.error("NIXL drop-in: the listener refused a request: %s", error)
            return REFUSED, str(error).encode()
        return DONE, b""


def check_addressed(host: str) -> None:
    if not host:
        raise nixlNotSupportedError(
            "ferrywire's drop-in does not offer etcd; give the ip_addr of an agent that listens"
        )


def _start_engine(addresses: list[str], seconds: float) -> Engine:
    settings = {"listen": addresses, "transports": "tcp", "insecure": False, "notifications": True}
    try:
        return _native.start_engine(settings, {"timeout": (seconds, None)})
    except (Error, ValueError) as error:
        raise translate(error) from None


def _is_this_host(host: str) -> bool:
    with contextlib.suppress(ValueError):
        address = ipaddress.ip_address(host)
        if address.is_loopback or address.is_unspecified:
            return True
    return host == "localhost" or any(host == own for _, own in _native.host_addresses())


def _report(address: str, kind: bytes, error: Exception) -> None:
    hint = ""
    if getattr(error, "errno", None) == errno.ECONNREFUSED:
        if kind == INVALIDATE:
            return  # The agent that was to forget this one has gone.
        hint = "; an agent needs enable_listen_thread, and FERRYWIRE_TOKEN to serve other hosts"
    log.error("NIXL drop-in: %s %s failed: %s%s", _DOING[kind], address, error, hint)
