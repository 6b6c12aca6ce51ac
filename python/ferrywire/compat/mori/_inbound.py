"""The transfers that other engines have completed against this one."""

import threading

from ... import Engine, _native
from .. import _common

_REMEMBERED = 1 << 20


class Inbound:
    """Remembers the latest million. MORI keeps an entry after it is asked for, and so does this."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._lock = threading.Lock()
        self._recent: set[tuple[str, bytes]] = set()
        self._older: set[tuple[str, bytes]] = set()
        # Most targets never ask, and notifications that nobody takes would hold their senders up.
        _common.keep_calling(self.collect, "ferrywire-mori")

    def has(self, key: str, uid: int) -> bool:
        self.collect()
        entry = key, notification(uid)
        return entry in self._recent or entry in self._older

    def collect(self) -> None:
        with self._lock:
            if len(self._recent) >= _REMEMBERED:
                self._older = self._recent
                self._recent = set()
            self._recent.update(_native.take_notifications(self._engine))


def notification(uid: int) -> bytes:
    return b"%d" % uid
