"""A prefill rank: it holds finished requests' pages, and writes them to decode ranks that ask."""

import asyncio
import contextlib
import time
from dataclasses import dataclass, field

from .. import Error, Peer, RemotePages
from ._heads import Share, heads_of, shares
from ._orders import Ask, Denial, Hold
from ._place import CACHE_NAME, Place
from ._scheduler import NULL_PAGE, log
from ._ticket import Refused


@dataclass
class _Held:
    order: Hold
    expiry: asyncio.TimerHandle
    asked_by: set[int] = field(default_factory=set)
    is_wanted: bool = True
    writes: int = 0


class Sender:
    def __init__(self, place: Place) -> None:
        self._place = place
        self._held: dict[int, _Held] = {}
        self._last_number = 0
        self._has_new = asyncio.Event()
        self._caches: dict[Peer, RemotePages] = {}

    def hold(self, order: Hold) -> None:
        loop = asyncio.get_running_loop()
        expiry = loop.call_later(self._place.timeout, self._expire, order.number)
        self._held[order.number] = _Held(order, expiry)
        self._last_number = order.number
        self._has_new.set()
        self._has_new = asyncio.Event()

    def _expire(self, number: int) -> None:
        held = self._held[number]
        if held.is_wanted:
            log.warning("No decode server asked for request %r in time", held.order.request_id)
            self._place.reports.measured(expired_holds=1)
            held.is_wanted = False
            self._free_if_over(held)

    def _free_if_over(self, held: _Held) -> None:
        if not held.is_wanted and held.writes == 0:
            held.expiry.cancel()
            del self._held[held.order.number]
            self._place.reports.freed(held.order.request_id)

    async def answer(self, peer: Peer, ask: Ask) -> None:
        try:
            await self._send(peer, ask)
        except (Refused, Error, ValueError) as why:
            # A peer that is gone needs no telling.
            with contextlib.suppress(Error):
                await peer.notify(Denial(ask.lease, str(why)).encode())

    async def _send(self, peer: Peer, ask: Ask) -> None:
        place = self._place
        if (ask.instance, *ask.prefill) != (place.instance, place.rank, place.ranks):
            raise Refused("the prefill server has restarted")
        held = await self._find(ask.number)
        rank, ranks = ask.decode
        every = shares(place.heads, place.ranks, ranks)
        own = {it.decode_rank: it for it in every if it.prefill_rank == place.rank}
        held.asked_by.add(rank)
        held.is_wanted &= not held.asked_by.issuperset(own)
        held.writes += 1
        try:
            if ask.pages:
                await self._write(peer, ask, held.order, own[rank])
        finally:
            held.writes -= 1
            self._free_if_over(held)

    async def _find(self, number: int) -> _Held:
        # The router can be quicker than this server's next step.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._place.timeout):
                while number > self._last_number:
                    await self._has_new.wait()
        if number not in self._held:
            raise Refused("the prefill server has freed the pages, as they were sent or timed out")
        return self._held[number]

    async def _write(self, peer: Peer, ask: Ask, order: Hold, share: Share) -> None:
        place = self._place
        if ask.fingerprint != order.fingerprint:
            raise Refused("the prefill server computed another prompt under that ticket")
        sources = [order.pages[it] for it in ask.places if it < len(order.pages)]
        if NULL_PAGE in sources or len(sources) != len(ask.pages):
            raise Refused("the prefill server no longer has all of the prompt's pages")
        remote = await self._cache_of(peer)
        is_whole = place.head_axis is None
        start = time.perf_counter()
        await peer.write_pages(
            place.pages,
            sources,
            remote,
            ask.pages,
            heads=None if is_whole else share.prefill_heads,
            remote_heads=None if is_whole else share.decode_heads,
            head_axis=place.head_axis,
            lease=bytes.fromhex(ask.lease),
            stream=place.stream,
        )
        seconds = time.perf_counter() - start
        head_bytes = place.pages.block_nbytes // len(heads_of(place.rank, place.ranks, place.heads))
        size = len(sources) * len(share.prefill_heads) * head_bytes
        place.reports.measured(seconds=seconds, bytes=size)

    async def _cache_of(self, peer: Peer) -> RemotePages:
        if peer not in self._caches:
            self._caches = {it: cache for it, cache in self._caches.items() if not it.closed}
            cache = await peer.pages_async(CACHE_NAME)
            self._caches[peer] = cache
        return self._caches[peer]
