"""`await` without polling: each event loop watches one descriptor that the engine signals.

asyncio is slow to import. It is imported only inside coroutines, when it is loaded already.
"""

from __future__ import annotations

from _weakref import ref

from ._errors import Error
from ._native import Bell

TYPE_CHECKING = False
if TYPE_CHECKING:
    from asyncio import AbstractEventLoop, Future
    from collections.abc import Coroutine
    from typing import Any

    from ._native import Pending, Transfer

# How often an await looks again while there is no descriptor left for its loop.
_POLL_SECONDS = 0.001


class _Sleepers:
    """The awaits of one loop. The loop's reader keeps this alive until the loop closes."""

    def __init__(self, loop: AbstractEventLoop) -> None:
        self.loop = loop
        self.bell = Bell()
        self.last_ticket = 0
        self.futures: dict[int, Future[None]] = {}
        loop.add_reader(self.bell.fileno(), self.wake)

    def wake(self) -> None:
        for ticket in self.bell.answer():
            future = self.futures.get(ticket)
            if future is not None and not future.done():
                future.set_result(None)


_by_loop: dict[int, ref[_Sleepers]] = {}


def _sleepers_of(loop: AbstractEventLoop) -> _Sleepers | None:
    key = id(loop)
    sleepers = _by_loop[key]() if key in _by_loop else None
    if sleepers is None:
        try:
            sleepers = _Sleepers(loop)
        except (Error, OSError):
            return None
        forget = _by_loop.pop
        _by_loop[key] = ref(sleepers, lambda _: forget(key, None))
    return sleepers


async def finish(pending: Pending) -> Any:
    import asyncio

    loop = asyncio.get_running_loop()
    while (sleepers := _sleepers_of(loop)) is None:
        if (result := pending.poll(None, 0)) is not None:
            return result[0]
        await asyncio.sleep(_POLL_SECONDS)
    sleepers.last_ticket += 1
    ticket = sleepers.last_ticket
    while (result := pending.poll(sleepers.bell, ticket)) is None:
        sleepers.futures[ticket] = loop.create_future()
        try:
            await sleepers.futures[ticket]
        finally:
            del sleepers.futures[ticket]
    return result[0]


async def wait(transfer: Transfer, cancellation: BaseException | None = None) -> None:
    """Await a transfer. If this is cancelled so is the transfer, and this ends only when it has."""
    from asyncio import CancelledError

    while True:
        if cancellation is not None:
            transfer.cancel()
        try:
            await finish(transfer._pending())
        except CancelledError as error:
            cancellation = cancellation or error
            continue
        except GeneratorExit:
            transfer.close()  # No loop will run this coroutine again.
            raise
        except Error:
            if cancellation is None:
                raise
        if cancellation is not None:
            raise cancellation
        return


def step(transfer: Transfer, error: BaseException | None) -> Any:
    """Advance the task whose whole coroutine is `transfer`, as `wait_for` and `gather` make."""
    import asyncio

    # Many tasks may run one transfer, so each keeps its own place.
    task: Any = asyncio.current_task()
    steps: Coroutine[Any, Any, None] | None = getattr(task, "_ferrywire_steps", None)
    if steps is None:
        steps = task._ferrywire_steps = wait(transfer, error)
    elif error is not None:
        return steps.throw(error)
    return steps.send(None)
