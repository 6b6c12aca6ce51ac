"""The exceptions. A request that is wrong in itself raises `ValueError` or `TypeError` instead."""

# Tracebacks and pickles name the classes as the package exports them.
__name__ = "ferrywire"


class Error(Exception):
    """The base of ferrywire's exceptions. Raised itself when the system refuses a resource."""

    errno: int | None = None
    """The system's error number, where it gave one."""

    peer: str | None = None
    """The address of the peer that it concerns."""

    cause: str | None = None
    """Why, where the class leaves that open: `"peer_closed"`, `"hung_up"`, `"silent"` and so on."""


class PeerLost(Error, ConnectionError):
    """The peer exited, fell silent, closed the connection or could not be reached."""


class AccessDenied(Error):
    """The tokens differ, or the region is read-only."""


class Cancelled(Error):
    """The transfer was cancelled, and nothing more of it lands on either side."""


class Closed(Error):
    """The engine, peer or region has been closed, or belongs to the parent of this process."""


class NotFound(Error):
    """The peer has nothing of that name."""


class Unsupported(Error):
    """No transport suits both ends, or a drop-in does not offer the call."""


class Timeout(Error, TimeoutError):
    """This call stopped waiting. What it waited for is still under way."""


class MemoryBusy(Timeout):
    """A peer is frozen inside a copy. Do not reuse the memory until `close` has succeeded."""


class Truncated(Error):
    """The message is longer than its receive, which holds the part that fits."""


class QueueFull(Error):
    """The engine's queues are at their limit. Wait for `Peer.ready`, and submit again."""
