"""Transfers under Mooncake's time limit.

Both sides reuse the memory as soon as they hear of a failure, so a transfer has ended by then.
"""

import contextlib
import itertools
import threading
import time

from ... import Error, QueueFull, Timeout
from ..._native import Link, Request

_SETTLE_SECONDS = 0.5
_MOST_BATCHES = 1 << 20


class TooSlow(Error):
    """The transfer ran past its limit, and has been ended."""

    def __init__(self, seconds: float) -> None:
        super().__init__(f"it took over {seconds} s, and was cancelled")


def _allowance(request: Request, seconds: float) -> float:
    return seconds + request.nbytes * 1e-9


def _give_up(link: Link, request: Request) -> None:
    request.abandon()
    # A probe is answered only after the packets that are still in the network.
    with contextlib.suppress(Error):
        link.probe().wait(_SETTLE_SECONDS)


def finish(link: Link, request: Request, seconds: float, spent: float = 0) -> None:
    """Wait for the transfer, of whose limit `spent` seconds have passed."""
    try:
        request.wait(max(_allowance(request, seconds) - spent, 0))
    except Timeout:
        _give_up(link, request)
        raise TooSlow(seconds) from None
    except BaseException:
        request.abandon()
        raise


class Batch:
    """A transfer that the caller asks about later."""

    def __init__(self, session: str, link: Link, request: Request, seconds: float) -> None:
        self.session = session
        self._link = link
        self._request = request
        self._seconds = seconds
        self._began = time.monotonic()
        self._giving_up: threading.Thread | None = None

    def has_ended(self) -> bool:
        """It does not wait, and once it is true neither does `wait`."""
        if self._giving_up is not None:
            return not self._giving_up.is_alive()
        if self._request.done():
            return True
        if time.monotonic() - self._began > _allowance(self._request, self._seconds):
            thread = threading.Thread(
                target=_give_up, args=(self._link, self._request), name="ferrywire-end", daemon=True
            )
            thread.start()
            self._giving_up = thread
        return False

    def wait(self) -> None:
        """Wait until it has ended, and raise its failure."""
        if self._giving_up is not None:
            self._giving_up.join()
            raise TooSlow(self._seconds)
        finish(self._link, self._request, self._seconds, time.monotonic() - self._began)


class Batches:
    """The batches whose end the caller has not been told. No id is 0 or recurs."""

    def __init__(self) -> None:
        self._by_id: dict[int, Batch] = {}
        self._ids = itertools.count(1)

    def check_room(self) -> None:
        if len(self._by_id) >= _MOST_BATCHES:
            raise QueueFull(f"{_MOST_BATCHES} batches wait to be asked for their status")

    def add(self, batch: Batch) -> int:
        batch_id = next(self._ids)
        self._by_id[batch_id] = batch
        return batch_id

    def get(self, batch_id: int) -> Batch | None:
        return self._by_id.get(batch_id)

    def forget(self, batch_id: int) -> None:
        self._by_id.pop(batch_id, None)
