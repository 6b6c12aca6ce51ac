"""A drop-in for `nixl._bindings`: exceptions, enumerations and descriptor lists."""

import enum
import weakref
from collections.abc import Iterator, MutableMapping
from typing import Any, NamedTuple

from ... import _errors

DEFAULT_COMM_PORT = 8888
NIXL_INIT_AGENT = ""


class nixlBackendError(_errors.Error):
    """The transport failed for a reason that has no class of its own."""


class nixlCancelledError(_errors.Cancelled):
    """The transfer was cancelled."""


class nixlInvalidParamError(_errors.Error, ValueError):
    """The request is wrong in itself."""


class nixlMismatchError(_errors.Error):
    """The metadata is not that of a ferrywire agent."""


class nixlNotFoundError(_errors.NotFound):
    """The agent, backend or memory is not known."""


class nixlNotPostedError(_errors.Error):
    """The handle has not been given to `transfer`."""


class nixlNotSupportedError(_errors.Unsupported):
    """The drop-in does not offer this."""


class nixlRemoteDisconnectError(_errors.PeerLost):
    """The other agent is gone or out of reach."""


class nixlRepostActiveError(_errors.Error):
    """The handle's transfer is still running."""


class nixlNotAllowedError(_errors.AccessDenied):
    """The tokens differ, the memory is read-only, or the name is another agent's."""


def _translate(error: Exception) -> Exception:
    """NIXL's exception for one of ferrywire's."""
    if type(error).__module__ == __name__:
        return error
    kinds: list[tuple[type[Exception], type[Exception]]] = [
        (ValueError, nixlInvalidParamError),
        (_errors.PeerLost, nixlRemoteDisconnectError),
        (_errors.Cancelled, nixlCancelledError),
        (_errors.NotFound, nixlNotFoundError),
        (_errors.Closed, nixlNotFoundError),
        (_errors.AccessDenied, nixlNotAllowedError),
        (_errors.Unsupported, nixlNotSupportedError),
    ]
    matches = (theirs for ours, theirs in kinds if isinstance(error, ours))
    return next(matches, nixlBackendError)(str(error))


class nixl_thread_sync_t(enum.Enum):
    """Accepted and not needed: an agent is always safe to share between threads."""

    NIXL_THREAD_SYNC_NONE = 0
    NIXL_THREAD_SYNC_STRICT = 1
    NIXL_THREAD_SYNC_RW = 2
    NIXL_THREAD_SYNC_DEFAULT = 0  # noqa: PIE796


class nixl_mem_t(enum.IntEnum):
    DRAM_SEG = 0
    VRAM_SEG = 1
    BLK_SEG = 2
    OBJ_SEG = 3
    FILE_SEG = 4


DRAM_SEG, VRAM_SEG, BLK_SEG, OBJ_SEG, FILE_SEG = nixl_mem_t


class nixlXferTelemetry(NamedTuple):
    """Times are in microseconds. `xferDuration` runs from the post to the transfer's end."""

    startTime: int
    postDuration: int
    xferDuration: int
    totalBytes: int
    descCount: int


class _DescriptorList:
    def __init__(self, type: nixl_mem_t, descs: Any = ()) -> None:
        self._type = type
        # An array stays one, so that it reaches the engine without a loop.
        self._rows = descs.copy() if hasattr(descs, "ndim") else [tuple(row) for row in descs]

    def getType(self) -> nixl_mem_t:
        return self._type

    def descCount(self) -> int:
        return len(self._rows)

    def isEmpty(self) -> bool:
        return len(self._rows) == 0

    def addDesc(self, desc: tuple[Any, ...]) -> None:
        if not isinstance(self._rows, list):
            self._rows = list(self)
        self._rows.append(tuple(desc))

    append = addDesc

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        return tuple(map(int, self._rows[index][:3]))

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        return (self[index] for index in range(len(self._rows)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and [self._type, *self] == [other._type, *other]


class nixlXferDList(_DescriptorList):
    """Blocks to move: `(address, length, device)`."""


class nixlRegDList(_DescriptorList):
    """Memory to register: `(address, length, device, note)`."""

    def __init__(self, type: nixl_mem_t, descs: Any = ()) -> None:
        super().__init__(type, descs)
        # The tensors that it was made from, by address and length.
        self._tensors: MutableMapping[tuple[int, int], Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_tensors": {}}

    def _tensor(self, address: int, length: int) -> Any:
        """The tensor of a row, if it has one that still lies there."""
        tensor = self._tensors.get((address, length))
        is_there = tensor is not None and (tensor.data_ptr(), tensor.nbytes) == (address, length)
        return tensor if is_there else None

    def _let_tensors_go(self) -> None:
        """Their registrations hold them now, so that deregistering can free them."""
        self._tensors = weakref.WeakValueDictionary(self._tensors)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        note = self._rows[index][3] if len(self._rows[index]) > 3 else b""
        return (*super().__getitem__(index), note.encode() if isinstance(note, str) else note)

    def trim(self) -> nixlXferDList:
        """The same ranges as blocks to move."""
        return nixlXferDList(self._type, [row[:3] for row in self])
