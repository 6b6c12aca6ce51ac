"""The transfers that other engines have completed against this one."""

import threading
import time
import weakref

from ... import Closed, Engine, _native

_COLLECT_SECONDS = 0.1
_REMEMBERED = 1 << 20


class Inbound:
    """Remembers the latest million. MORI keeps an entry after it is asked for, and so does this."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._lock = threading.Lock()
        self._recent: set[tuple[str, bytes]] = set()
        self._older: set[tuple[str, bytes]] = set()
        # Most targets never ask, and notifications that nobody takes would hold their senders up.
        name = "ferrywire-mori"
        alive = weakref.ref(self)
        threading.Thread(target=_keep_collecting, args=(alive,), name=name, daemon=True).start()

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


def _keep_collecting(alive: weakref.ref[Inbound]) -> None:
    while inbound := alive():
        try:
            inbound.collect()
        except Closed:
            return
        del inbound
        time.sleep(_COLLECT_SECONDS)
