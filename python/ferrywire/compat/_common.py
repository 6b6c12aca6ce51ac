"""What the three drop-ins share: settings, tokens, and the calls that they do not offer."""

import atexit
import contextlib
import functools
import logging
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from .. import Closed, Unsupported, _log, _native
from .._native import variable

log = logging.getLogger("ferrywire")

# Engine settings that yield to `FERRYWIRE_*` variables: a value, and what an error blames for it.
Fallbacks = dict[str, tuple[Any, str | None]]

# NIXL's and MORI-IO's calls have no limit, and vLLM keeps a request's blocks for this long. A
# transfer that outlived them could carry another request's bytes.
_PAUSE_SECONDS = 30
# An idle peer's silence counts from its last heartbeat, which may be this much before its pause.
_HEARTBEAT_SECONDS = 6
_DIAL_SECONDS = 10
_REPEAT_SECONDS = 0.1

_Class = TypeVar("_Class", bound=type)


def not_offered(names: str) -> Callable[[_Class], _Class]:
    """Give a class these methods of the original, each raising `Unsupported`.

    Other names stay absent, because callers probe for newer methods with `hasattr`.
    """

    def refusal(qualified: str) -> Callable[..., NoReturn]:
        def refuse(*_args: Any, **_options: Any) -> NoReturn:
            """Not offered: raises `ferrywire.Unsupported`."""
            raise Unsupported(f"ferrywire's drop-in does not offer {qualified}")

        return refuse

    def add(cls: _Class) -> _Class:
        for name in names.split():
            setattr(cls, name, refusal(f"{cls.__name__}.{name}"))
        return cls

    return add


def timeout_for_pause(pause: float) -> float:
    """The engine `timeout` under which a peer may pause for this many seconds."""
    return pause + _HEARTBEAT_SECONDS


def silence_seconds() -> float:
    """How long a peer of NIXL or MORI-IO may be silent before its transfers fail."""
    return variable("FERRYWIRE_TIMEOUT") or timeout_for_pause(_PAUSE_SECONDS)


def dial_seconds() -> float:
    """How long one dial may take. Another follows for as long as a transfer waits."""
    return variable("FERRYWIRE_TIMEOUT") or _DIAL_SECONDS


def apply_log_level(name: str) -> None:
    if not variable("FERRYWIRE_LOG"):
        _log.configure_by_name(variable(name) or "")


@functools.cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)


def warn_of_unread(prefix: str) -> None:
    """Name the original's variables that are set and that the drop-in does not read."""
    known = _native.variable_names()
    unread = [name for name in sorted(os.environ) if name.startswith(prefix) and name not in known]
    if unread:
        _warn_once(f"the drop-in ignores {', '.join(map(repr, unread))}")


def keep_calling(method: Callable[[], None], name: str) -> None:
    """Call a method now and then, until its object is dropped or its engine closed."""
    alive = weakref.WeakMethod(method)

    def repeat() -> None:
        with contextlib.suppress(Closed):
            while call := alive():
                call()
                del call
                time.sleep(_REPEAT_SECONDS)

    threading.Thread(target=repeat, name=name, daemon=True).start()


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def fresh_token() -> str | None:
    """A token to carry in a descriptor, or `None` if `FERRYWIRE_TOKEN`, never sent, serves."""
    return None if variable("FERRYWIRE_TOKEN") else _native.random_token()


def flush_at_end(owner: object, space: _native.LocalSpace, links: object) -> None:
    """Let the requests that wait for a connection start, when `owner` or the program ends.

    `links` is held until then, as dropping a link ends what waits for it.
    """
    # The finaliser's own exit hook may come after the one that closes the engines.
    atexit.register(weakref.finalize(owner, lambda _held: space.flush(), links))
