"""NIXL's enumerations and records."""

import dataclasses
import enum
from typing import NamedTuple

DEFAULT_COMM_PORT = 8888
NIXL_INIT_AGENT = ""


class nixl_thread_sync_t(enum.IntEnum):
    """Accepted and not needed: an agent is always safe to share between threads."""

    NIXL_THREAD_SYNC_NONE = 0
    NIXL_THREAD_SYNC_STRICT = 1
    NIXL_THREAD_SYNC_RW = 2
    NIXL_THREAD_SYNC_DEFAULT = 0


NIXL_THREAD_SYNC_NONE, NIXL_THREAD_SYNC_STRICT, NIXL_THREAD_SYNC_RW = nixl_thread_sync_t
NIXL_THREAD_SYNC_DEFAULT = nixl_thread_sync_t.NIXL_THREAD_SYNC_DEFAULT


class nixl_xfer_op_t(enum.IntEnum):
    NIXL_READ = 0
    NIXL_WRITE = 1


NIXL_READ, NIXL_WRITE = nixl_xfer_op_t


class nixl_status_t(enum.IntEnum):
    """The statuses that calls give. Other failures raise."""

    NIXL_IN_PROG = 1
    NIXL_SUCCESS = 0
    NIXL_ERR_NOT_FOUND = -4


NIXL_IN_PROG, NIXL_SUCCESS, NIXL_ERR_NOT_FOUND = nixl_status_t


@dataclasses.dataclass
class nixlAgentConfig:
    """Only the listener's two fields matter here: the engine always serves peers by itself."""

    useProgThread: bool = False
    useListenThread: bool = False
    listenPort: int = DEFAULT_COMM_PORT
    syncMode: int = NIXL_THREAD_SYNC_DEFAULT
    numWorkers: int = 1
    pthrDelay: int = 0
    lthrDelay: int = 100_000
    captureTelemetry: bool = False


class nixlXferTelemetry(NamedTuple):
    """Times are in microseconds. `xferDuration` runs from the post to the transfer's end."""

    startTime: int
    postDuration: int
    xferDuration: int
    totalBytes: int
    descCount: int
