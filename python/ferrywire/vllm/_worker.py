"""The connector in one of vLLM's workers. A thread of its own does all the waiting."""

import asyncio
import secrets
import threading
from collections.abc import Coroutine, Iterable, Sequence
from typing import Any, NamedTuple

from .. import Closed, Engine
from ._loader import Loader
from ._orders import Ask, Hold, Load, decode
from ._place import CACHE_NAME, Place
from ._reports import Measurements, Results
from ._scheduler import log
from ._sender import Sender
from ._ticket import Rank


class Cache(NamedTuple):
    """A rank's layers, in each of which the first dimension counts pages."""

    layers: Sequence[Any]
    heads: int  # The whole model's KV heads.
    head_axis: int | None  # None if pages move only whole.


class Worker:
    def __init__(
        self,
        engine: Engine,
        cache: Cache,
        rank: tuple[int, int],
        *,
        loads: bool,
        timeout: float,
        stream: Any = None,
    ) -> None:
        """`rank` is this worker's, and their count. Unless it `loads`, peers get no memory."""
        pages = engine.register_pages(cache.layers, name=CACHE_NAME, shared=loads)
        self._place = Place(
            engine=engine,
            pages=pages,
            instance=secrets.token_hex(8),
            rank=rank[0],
            ranks=rank[1],
            heads=cache.heads,
            head_axis=cache.head_axis,
            timeout=timeout,
            stream=stream,
        )
        self.rank = Rank(engine.address, self._place.instance)
        self._sender, self._loader = Sender(self._place), Loader(self._place)
        self._tasks: set[asyncio.Task[None]] = set()
        self._failure: BaseException | None = None
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run, name="ferrywire-vllm", daemon=True)
        self._thread.start()

    def hold(self, holds: Iterable[Hold]) -> None:
        for order in holds:
            self._loop.call_soon_threadsafe(self._sender.hold, order)

    def load(self, loads: Iterable[Load]) -> None:
        for order in loads:
            self._loop.call_soon_threadsafe(lambda it: self._start(self._loader.load(it)), order)

    def take_results(self, finished: Iterable[str]) -> Results:
        """Also abort the loads of requests that have finished."""
        if self._failure is not None:
            raise RuntimeError("the ferrywire connector has failed") from self._failure
        for request_id in finished:
            self._loop.call_soon_threadsafe(self._loader.abort, request_id)
        return self._place.reports.take_results()

    def take_measurements(self) -> Measurements:
        return self._place.reports.take_measurements()

    def close(self) -> None:
        self._place.engine.close()
        self._thread.join()

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._listen())

    async def _listen(self) -> None:
        while True:
            try:
                note = await self._place.engine.next_notification()
            except Closed:
                return
            try:
                message = decode(note.data)
            except (ValueError, TypeError, KeyError):
                log.warning("Peer %r sent a message that is not a connector's", note.peer.address)
                continue
            if isinstance(message, Ask):
                self._start(self._sender.answer(note.peer, message))
            else:
                self._loader.denied(message)

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._ended)

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        # A request would otherwise wait for ever.
        if not task.cancelled():
            self._failure = self._failure or task.exception()
