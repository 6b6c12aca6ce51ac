"""A decode rank: it leases a request's pages to the prefill ranks, and takes them back."""

import asyncio
import contextlib
from collections.abc import Coroutine
from typing import Any

from .. import Error, Lease, MemoryBusy, Peer
from ._heads import Share, shares
from ._orders import Ask, Denial, Load
from ._place import Place
from ._scheduler import log


class Loader:
    def __init__(self, place: Place) -> None:
        self._place = place
        self._peers: dict[str, asyncio.Task[Peer]] = {}
        # Each ends a load early, with the reason: by its request, and by its leases.
        self._by_request: dict[str, asyncio.Future[str]] = {}
        self._by_lease: dict[str, asyncio.Future[str]] = {}

    def abort(self, request_id: str) -> None:
        _stop(self._by_request.get(request_id), _ABORTED)

    def denied(self, denial: Denial) -> None:
        _stop(self._by_lease.get(denial.lease), denial.reason)

    def load(self, order: Load) -> Coroutine[Any, Any, None]:
        """The load can be aborted from now on, though its coroutine has yet to start."""
        stopped: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        if order.pages:
            self._by_request[order.request_id] = stopped
        return self._load(order, stopped)

    async def _load(self, order: Load, stopped: asyncio.Future[str]) -> None:
        place = self._place
        every = shares(place.heads, len(order.ticket.ranks), place.ranks)
        own = [share for share in every if share.decode_rank == place.rank]
        leases = {it: place.engine.lease() for it in own if order.pages and it.decode_heads}
        # They go on after an abort, so that the prefill server frees its pages too.
        asks = [asyncio.create_task(self._ask(order, it, leases.get(it), stopped)) for it in own]
        if order.pages:
            await self._receive(order.request_id, list(leases.values()), stopped)
        _stop(stopped, "it has ended")
        await asyncio.gather(*asks)

    async def _receive(
        self, request_id: str, leases: list[Lease], stopped: asyncio.Future[str]
    ) -> None:
        place = self._place
        self._by_lease |= {lease.id.hex(): stopped for lease in leases}
        arrival = asyncio.create_task(_arrive(leases))
        ended, _ = await asyncio.wait(
            [arrival, stopped], timeout=place.timeout, return_when=asyncio.FIRST_COMPLETED
        )
        arrival.cancel()
        failure = ended.pop().result() if ended else f"nothing came for {place.timeout:g} s"
        has_arrived = bool(leases) and all(lease.done() for lease in leases)
        del self._by_request[request_id]
        for lease in leases:
            del self._by_lease[lease.id.hex()]
            await _take_back(lease)
        if not has_arrived and failure != _ABORTED:
            place.reports.measured(failed_loads=1)
            log.warning(
                "Computing the KV of request %r, as its load failed: %r", request_id, failure
            )
        place.reports.loaded(request_id, has_failed=not has_arrived)

    async def _ask(
        self, order: Load, share: Share, lease: Lease | None, stopped: asyncio.Future[str]
    ) -> None:
        place, ticket = self._place, order.ticket
        address, instance = ticket.ranks[share.prefill_rank]
        pages = order.pages if lease else {}
        ask = Ask(
            lease.id.hex() if lease else "",
            instance,
            ticket.number,
            order.fingerprint,
            (share.prefill_rank, len(ticket.ranks)),
            (place.rank, place.ranks),
            list(pages),
            list(pages.values()),
        )
        try:
            peer = await self._connect(address)
            await peer.notify(ask.encode())
        except (Error, ValueError) as why:
            if lease:
                _stop(stopped, str(why))
            return
        if lease and not stopped.done():
            # Until it is claimed, a lease does not know whose loss would end it.
            lost: asyncio.Future[Any] = asyncio.create_task(peer.wait_closed())
            await asyncio.wait([lost, stopped], return_when=asyncio.FIRST_COMPLETED)
            lost.cancel()
            if not lease.done():
                _stop(stopped, str(peer.error))

    async def _connect(self, address: str) -> Peer:
        """Loads share a connection, and the next one after its end makes another."""
        self._peers = {it: task for it, task in self._peers.items() if _may_work(task)}
        if address not in self._peers:
            self._peers[address] = asyncio.create_task(self._place.engine.connect_async(address))
        return await self._peers[address]


_ABORTED = "the request was aborted"


def _stop(stopped: asyncio.Future[str] | None, reason: str) -> None:
    if stopped is not None and not stopped.done():
        stopped.set_result(reason)


def _may_work(connecting: asyncio.Task[Peer]) -> bool:
    return not connecting.done() or not (connecting.exception() or connecting.result().closed)


async def _arrive(leases: list[Lease]) -> str:
    """Give why a write failed, or nothing."""
    try:
        for lease in leases:
            await lease
    except Error as why:
        return str(why)
    return ""


async def _take_back(lease: Lease) -> None:
    """The pages are not free until this returns, however long a frozen peer makes that."""
    while not lease.done():
        with contextlib.suppress(MemoryBusy):
            return await lease.close_async()
