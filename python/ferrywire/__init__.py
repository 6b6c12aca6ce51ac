"""Moves bytes between the memories of processes, over RDMA, shared memory or TCP.

Start with `Engine`. The drop-ins for Mooncake, NIXL and MORI-IO are in `ferrywire.compat`.
"""

import atexit as _atexit
import sys as _sys

from ._errors import (
    AccessDenied,
    Cancelled,
    Closed,
    Error,
    MemoryBusy,
    NotFound,
    PeerLost,
    QueueFull,
    Timeout,
    Truncated,
    Unsupported,
)
from ._native import (
    Broadcast,
    CompletionQueue,
    Delivery,
    Engine,
    Event,
    Events,
    Job,
    Lease,
    Notification,
    Pages,
    Peer,
    Region,
    RemotePages,
    RemoteRegion,
    RemoteTensors,
    Shard,
    Signal,
    Subscription,
    Tensors,
    Transfer,
)
from ._native import __version__ as __version__
from ._native import shut_down as _shut_down

__all__ = [
    "AccessDenied",
    "Broadcast",
    "Cancelled",
    "Closed",
    "CompletionQueue",
    "Delivery",
    "Engine",
    "Error",
    "Event",
    "Events",
    "Job",
    "Lease",
    "MemoryBusy",
    "NotFound",
    "Notification",
    "Pages",
    "Peer",
    "PeerLost",
    "QueueFull",
    "Region",
    "RemotePages",
    "RemoteRegion",
    "RemoteTensors",
    "Shard",
    "Signal",
    "Subscription",
    "Tensors",
    "Timeout",
    "Transfer",
    "Truncated",
    "Unsupported",
]

# Registered on import, so that it runs after the exit hooks of code that uses the package.
# The interpreter sets `last_value` when it reports an exception that nothing caught.
_atexit.register(lambda: _shut_down(not hasattr(_sys, "last_value")))
