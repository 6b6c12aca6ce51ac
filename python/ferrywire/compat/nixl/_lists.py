"""Descriptor lists."""

import enum
import weakref
from collections.abc import Iterator, MutableMapping
from typing import Any

from ._errors import nixlNotFoundError

# Some callers pickle lists for each other. Every release has these classes under this name.
__name__ = "ferrywire.compat.nixl._bindings"


class nixl_mem_t(enum.IntEnum):
    DRAM_SEG = 0
    VRAM_SEG = 1
    BLK_SEG = 2
    OBJ_SEG = 3
    FILE_SEG = 4


DRAM_SEG, VRAM_SEG, BLK_SEG, OBJ_SEG, FILE_SEG = nixl_mem_t


class _DescriptorList:
    def __init__(self, type: nixl_mem_t, descs: Any = ()) -> None:
        self._type = type
        if isinstance(descs, int):
            descs = [(0, 0, 0)] * descs
        # An array stays one, so that it reaches the engine without a loop.
        self._rows = descs.copy() if hasattr(descs, "ndim") else [tuple(row) for row in descs]

    def getType(self) -> nixl_mem_t:
        return self._type

    def descCount(self) -> int:
        return len(self._rows)

    def isEmpty(self) -> bool:
        return len(self._rows) == 0

    def _editable(self) -> list[tuple[Any, ...]]:
        rows = self._rows if isinstance(self._rows, list) else list(self)
        self._rows = rows
        return rows

    def addDesc(self, desc: tuple[Any, ...]) -> None:
        self._editable().append(tuple(desc))

    append = addDesc

    def remDesc(self, index: int) -> None:
        del self._editable()[index]

    def clear(self) -> None:
        self._rows = []

    def index(self, desc: tuple[Any, ...]) -> int:
        """Where the first descriptor with that address, length and device stands."""
        for index, row in enumerate(self):
            if row[:3] == tuple(desc[:3]):
                return index
        raise nixlNotFoundError(f"the list has no descriptor {desc!r}")

    def print(self) -> None:
        print(f"{type(self).__name__} of {self._type.name}:", *self, sep="\n    ")

    def __setitem__(self, index: int, desc: tuple[Any, ...]) -> None:
        self._editable()[index] = tuple(desc)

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
