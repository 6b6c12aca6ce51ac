"""What a benchmark moves, and which bytes must then be where."""

import dataclasses
import functools

import numpy as np
from numpy.typing import NDArray

from .driver import MIB, Bytes

Ids = NDArray[np.int64]


@dataclasses.dataclass
class Layout:
    """`count` blocks of `size` bytes from each layer. Several are shuffled, and never adjacent."""

    name: str
    layers: int
    count: int
    size: int

    @property
    def slots(self) -> int:
        return 1 if self.count == 1 else 2 * self.count

    @property
    def layer_bytes(self) -> int:
        return self.slots * self.size

    @property
    def moved_bytes(self) -> int:
        return self.layers * self.count * self.size

    @functools.cached_property
    def ids(self) -> tuple[Ids, Ids]:
        """The sources' slots, and the destinations'."""
        shuffle = np.random.default_rng(0).permutation
        return 2 * shuffle(self.count), 2 * shuffle(self.count)

    def source(self, layer: int) -> Bytes:
        """No 64-bit word is zero, or equal to another of any layer."""
        words = self.layer_bytes // 8
        values = np.arange(layer * words + 1, (layer + 1) * words + 1, dtype=np.uint64)
        values *= np.uint64(0x9E3779B97F4A7C15)
        return values.view(np.uint8)

    def expected(self, layer: int) -> Bytes:
        """A destination that was zero before the move."""
        if self.count == 1:
            return self.source(layer)
        sources, destinations = self.ids
        slots = np.zeros((self.slots, self.size), np.uint8)
        slots[destinations] = self.source(layer).reshape(slots.shape)[sources]
        return slots.reshape(-1)


FULL = (
    Layout("4096 x 4 KiB", 1, 4096, 4096),
    # Llama 3.1 70B on eight GPUs, with a prompt of 8,192 tokens.
    Layout("80 layers of pages", 80, 128, 32 << 10),
    Layout("1 GiB", 1, 1, 1024 * MIB),
)
# Each layer still fills an allocation, so that it can be mapped.
SMALL = (
    Layout("256 x 4 KiB", 1, 256, 4096),
    Layout("2 layers of pages", 2, 32, 32 << 10),
    Layout("2 MiB", 1, 1, 2 * MIB),
)
