"""Fences, and reports of lost engines."""

import contextlib
import dataclasses
import enum
import threading

from ... import Engine, QueueFull, _native
from .. import _common

_REMEMBERED = 1 << 16


@dataclasses.dataclass(frozen=True)
class FenceResult:
    supported: bool
    peer_known: bool = False
    endpoints_fenced: int = 0
    endpoints_failed: int = 0
    transfers_failed: int = 0
    message: str = ""

    @property
    def ok(self) -> bool:
        """Whether memory may be reused. An unknown key may be a mistake for a live writer's."""
        return self.supported and self.peer_known and self.endpoints_failed == 0


class PeerFailureReason(enum.IntEnum):
    """The engine fails over from local faults, so only `PEER_UNREACHABLE` is reported."""

    UNKNOWN = 0
    PEER_UNREACHABLE = 1
    LOCAL_QP_ERROR = 2
    LOCAL_PORT_DOWN = 3
    LOCAL_DEVICE_FATAL = 4
    LOCAL_CQ_ERROR = 5


@dataclasses.dataclass(frozen=True)
class PeerFailureEvent:
    """`detail` names the rail and the cause. A loss is never one queue pair's or one port's."""

    remote_engine_key: str
    reason: PeerFailureReason = PeerFailureReason.PEER_UNREACHABLE
    qp_num: int = 0
    port_num: int = 0
    device_name: str = ""
    detail: str = ""


class Callers:
    """The keys of the latest engines that have dialled this one, whether or not they still live."""

    def __init__(self, engine: Engine) -> None:
        self._events = engine.events()
        self._lock = threading.Lock()
        self._keys: dict[str, None] = {}
        _common.keep_calling(self._collect, "ferrywire-mori")

    def has(self, key: str) -> bool:
        self._collect()
        return key in self._keys

    def _collect(self) -> None:
        with self._lock, contextlib.suppress(QueueFull):
            while event := self._events.poll():
                if (key := _native.inbound_label(event.peer)) is not None:
                    self._keys.pop(key, None)
                    self._keys[key] = None
                if len(self._keys) > _REMEMBERED:
                    del self._keys[next(iter(self._keys))]
