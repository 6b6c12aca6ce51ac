"""Prepared descriptor lists and transfer requests."""

import contextlib
from time import monotonic_ns

from ... import Error, PeerLost
from ..._native import Link, Prepared, Request, Runs
from ._errors import (
    nixlInvalidParamError,
    nixlNotFoundError,
    nixlNotPostedError,
    nixlRemoteDisconnectError,
    nixlRepostActiveError,
    translate,
)
from ._storage import FileRequest, PreparedFiles, Storage
from ._types import nixlXferTelemetry

_DRAIN_SECONDS = 1.0  # How long a release waits for a cancelled transfer to end.


class Remote:
    """An agent that has been added."""

    def __init__(self, name: str, identity: str, link: Link) -> None:
        self.name = name
        self.identity = identity
        self.link = link
        self.is_removed = False
        self.has_gaps = False  # Some of its metadata was partial.

    def remove(self) -> None:
        self.is_removed = True
        self.link.close()

    def explain(self, error: Exception) -> Exception:
        if self.is_removed:
            return nixlNotFoundError(f"agent {self.name!r} has been removed")
        if isinstance(error, PeerLost):
            return nixlRemoteDisconnectError(f"agent {self.name!r}: {error}")
        return translate(error)


class nixl_prepped_dlist_handle:
    """Numbered blocks on one side, for `make_prepped_xfer`."""

    __slots__ = ("_remote", "_runs")

    def __init__(self, runs: Runs, remote: Remote | Storage | None) -> None:
        self._runs: Runs | None = runs
        self._remote = remote

    def release(self) -> None:
        self._runs = self._remote = None


class nixl_xfer_handle:
    """A request, which may be posted again once it has ended. Dropping it lets it run on."""

    __slots__ = (
        "_descriptors",
        "_notification",
        "_posted",
        "_prepared",
        "_read",
        "_remote",
        "_seconds",
        "_started",
        "_transfer",
    )

    def __init__(
        self,
        prepared: Prepared | PreparedFiles,
        remote: Remote | Storage,
        read: bool,
        notification: bytes | str,
        descriptors: int | None = None,
    ) -> None:
        self._descriptors = descriptors  # How many to report, where NIXL would merge none.
        self._prepared: Prepared | PreparedFiles | None = prepared
        self._remote = remote
        self._read = read
        self._notification = notification
        self._transfer: Request | FileRequest | None = None

    def _post(self, notification: bytes | str) -> str:
        if self._prepared is None:
            raise nixlInvalidParamError("the handle has been released")
        if self._transfer is not None and not self._transfer.done():
            raise nixlRepostActiveError("the handle's last transfer is still running")
        notification = self._notification = notification or self._notification
        self._started = monotonic_ns()
        self._transfer = None
        self._seconds: float | None = None
        try:
            self._transfer = self._prepared.start(
                self._read,
                (notification.encode() if isinstance(notification, str) else notification) or None,
            )
        except (Error, ValueError) as error:
            raise self._remote.explain(error) from None
        self._posted = monotonic_ns()
        return self._state()

    def _state(self) -> str:
        transfer = self._transfer
        if transfer is None:
            raise nixlNotPostedError("the handle has not been posted, or has been released")
        if self._seconds is None:
            if not transfer.done():
                return "PROC"
            try:
                self._seconds = transfer.wait()
            except (Error, ValueError) as error:
                raise self._remote.explain(error) from None
        return "DONE"

    def _telemetry(self) -> nixlXferTelemetry:
        self._state()
        transfer = self._transfer
        seconds = self._seconds
        if transfer is None or seconds is None:
            raise nixlRepostActiveError("the transfer is still running")
        # Callers divide by these, so a transfer quicker than a microsecond counts as one.
        post = max((self._posted - self._started) // 1000, 1)
        whole = max(round(seconds * 1e6), post)
        start = self._started // 1000
        count = self._descriptors or transfer.blocks
        return nixlXferTelemetry(start, post, whole, transfer.nbytes, count)

    def release(self) -> None:
        """End the transfer, so that its memory may be reused, or raise if it has not ended."""
        transfer = self._transfer
        if transfer is not None and not transfer.done():
            transfer.cancel()
            with contextlib.suppress(Error, ValueError):
                transfer.wait(_DRAIN_SECONDS)
            if not transfer.done():
                raise nixlRepostActiveError(
                    f"the transfer with agent {self._remote.name!r} is cancelled but has not "
                    "ended; release it again before reusing its memory"
                )
        self._prepared = self._transfer = None
