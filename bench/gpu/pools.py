"""A layout's memory, of each kind that takes a different path."""

from typing import Any

import numpy as np

import ferrywire

from .driver import MIB, DeviceArray, Driver
from .layouts import Layout

KINDS = {
    "whole": "GPU to GPU, mapped",
    "slice": "GPU to GPU, a slice",
    "expandable": "GPU to GPU, expandable",
    "host": "GPU to host",
}


class GpuPool:
    def __init__(self, driver: Driver, layout: Layout, kind: str) -> None:
        self._driver, self._nbytes = driver, layout.layer_bytes
        layers = range(layout.layers)
        if kind == "whole":
            self.addresses = [driver.allocate(self._nbytes) for _ in layers]
        else:
            # The layers have neighbours, which a peer must not map.
            allocate = driver.allocate if kind == "slice" else driver.allocate_virtual
            first = allocate(layout.layers * self._nbytes + 4 * MIB) + 2 * MIB
            self.addresses = [first + layer * self._nbytes for layer in layers]
        self.arrays: list[Any] = [
            DeviceArray(address, layout.slots, layout.size) for address in self.addresses
        ]

    def wipe(self) -> None:
        for address in self.addresses:
            self._driver.fill(address, 0, self._nbytes)

    def read(self, layer: int) -> Any:
        return self._driver.download(self.addresses[layer], self._nbytes)


class HostPool:
    """Allocated memory, which a peer on this host maps."""

    def __init__(self, engine: ferrywire.Engine, layout: Layout) -> None:
        region: Any = engine.allocate(layout.layers * layout.layer_bytes, name=f"all {layout.name}")
        self.arrays = list(np.frombuffer(region, np.uint8).reshape(-1, layout.slots, layout.size))
        self.addresses = [array.ctypes.data for array in self.arrays]

    def wipe(self) -> None:
        for array in self.arrays:
            array.fill(0)

    def read(self, layer: int) -> Any:
        return self.arrays[layer].reshape(-1)
