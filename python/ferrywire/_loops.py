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
    from collections.abc import Callable, Coroutine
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


async def finish_or_drop(pending: Pending) -> Any:
    try:
        return await finish(pending)
    finally:
        pending.discard()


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
            raise cancellation from None
        # A message or an old value exists only here, and raising would lose it.
        if cancellation is not None and (value is None or not _postpone(cancellation)):
            raise cancellation
        return value


def _postpone(cancellation: BaseException) -> bool:
    """Deliver a cancellation at the task's next `await`, unless it has been withdrawn by then."""
    import asyncio

    task = asyncio.current_task()
    if task is None or not isinstance(cancellation, asyncio.CancelledError):
        return False
    requests = task.cancelling()

    def cancel_again() -> None:
        # Leaving an `asyncio.timeout` block withdraws its request.
        if task.cancelling() >= requests > 0 and not task.done():
            task.uncancel()
            task.cancel(*cancellation.args[:1])

    task.get_loop().call_soon(cancel_again)
    return True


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


def _in_thread(call: Callable[..., None], *arguments: object) -> Future[None]:
    """Run a blocking call. Not in the loop's executor, which a few frozen peers would exhaust."""
    import asyncio
    import concurrent.futures
    import threading

    future: concurrent.futures.Future[None] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            call(*arguments)
        except BaseException as error:  # noqa: BLE001 - the awaiting task raises it.
            future.set_exception(error)
        else:
            future.set_result(None)

    try:
        threading.Thread(target=run, name="ferrywire-close", daemon=True).start()
    except RuntimeError:
        run()  # No thread is to be had, and blocking is better than staying open.
    return asyncio.wrap_future(future)


async def close(owner: Any) -> None:
    """Close an engine, peer, region or cache. A cancellation is raised only once that is done."""
    import asyncio

    closing = _in_thread(owner.close)
    cancellation = None
    while not closing.done():
        try:
            await asyncio.wait([closing])
        except asyncio.CancelledError as error:
            cancellation = error
    # A failure comes first, as it means that the memory is not free for reuse.
    closing.result()
    if cancellation is not None:
        raise cancellation


async def enter(owner: Any) -> Any:
    return owner


async def leave(owner: Any, exception: tuple[object, ...]) -> None:
    """End an `async with` block. Cancelling stops the wait for its transfers, and still closes."""
    from asyncio import CancelledError

    try:
        await _in_thread(owner.__exit__, *exception)
    except CancelledError:
        await close(owner)
        raise
