"""`await` without polling: each event loop watches one descriptor that the engine signals.

asyncio is slow to import. It is imported only inside coroutines, when it is loaded already.
"""

from __future__ import annotations

from _weakref import ref

from ._errors import Error
from ._native import WakeQueue

TYPE_CHECKING = False
if TYPE_CHECKING:
    from asyncio import AbstractEventLoop, Future
    from collections.abc import Coroutine
    from typing import Any

    from ._native import Pending, Transfer

# How often an await looks again while there is no descriptor left for its loop.
_POLL_SECONDS = 0.001


class _Waiters:
    """The awaits of one loop. The loop's reader keeps this alive until the loop closes."""

    def __init__(self, loop: AbstractEventLoop) -> None:
        self.loop = loop
        self.queue = WakeQueue()
        self.last_token = 0
        self.futures: dict[int, Future[None]] = {}
        loop.add_reader(self.queue.fileno(), self.wake)

    def wake(self) -> None:
        for token in self.queue.take():
            future = self.futures.get(token)
            if future is not None and not future.done():
                future.set_result(None)


_by_loop: dict[int, ref[_Waiters]] = {}


def _waiters_of(loop: AbstractEventLoop) -> _Waiters | None:
    key = id(loop)
    waiters = _by_loop[key]() if key in _by_loop else None
    if waiters is None:
        try:
            waiters = _Waiters(loop)
        except (Error, OSError):
            return None
        forget = _by_loop.pop
        _by_loop[key] = ref(waiters, lambda _: forget(key, None))
    return waiters


async def finish(pending: Pending) -> Any:
    import asyncio

    loop = asyncio.get_running_loop()
    while (waiters := _waiters_of(loop)) is None:
        if (result := pending.poll(None, 0)) is not None:
            return result[0]
        await asyncio.sleep(_POLL_SECONDS)
    waiters.last_token += 1
    token = waiters.last_token
    while (result := pending.poll(waiters.queue, token)) is None:
        waiters.futures[token] = loop.create_future()
        try:
            await waiters.futures[token]
        finally:
            del waiters.futures[token]
    return result[0]


async def wait(transfer: Transfer[Any], cancellation: BaseException | None = None) -> Any:
    """Await a transfer. If this is cancelled so is the transfer, and this ends only when it has."""
    from asyncio import CancelledError

    while True:
        if cancellation is not None:
            transfer.cancel()
        try:
            value = await finish(transfer._pending())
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
        return value


def step(transfer: Transfer[Any], error: BaseException | None) -> Any:
    """Advance the task whose whole coroutine is `transfer`, as `wait_for` and `gather` make."""
    import asyncio

    # Many tasks may run one transfer, so each keeps its own place.
    task: Any = asyncio.current_task()
    steps: Coroutine[Any, Any, Any] | None = getattr(task, "_ferrywire_steps", None)
    if steps is None:
        steps = task._ferrywire_steps = wait(transfer, error)
    elif error is not None:
        return steps.throw(error)
    return steps.send(None)
