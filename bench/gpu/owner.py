"""The second process of a benchmark, which owns the destination and checks every byte of it."""

import contextlib
import multiprocessing
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from .contenders import Ferrywire, Nixl
from .driver import Driver
from .layouts import Layout
from .pools import GpuPool, HostPool


class Owner:
    """The writer's handle on that process."""

    def __init__(self, kind: str, nixl: str | None) -> None:
        self._link, far_end = multiprocessing.Pipe()
        context = multiprocessing.get_context("spawn")
        context.Process(target=serve, args=(far_end, kind, nixl), daemon=True).start()
        far_end.close()

    def offer(self, layout: Layout) -> list[Any]:
        """Makes a new, zeroed destination, and gives each contender's offer of it."""
        self._link.send(layout)
        return list(self._link.recv())

    def take_wrong_bytes(self) -> int:
        """Counts those in the blocks and between them, then zeroes the destination."""
        self._link.send(None)
        return int(self._link.recv())


def serve(link: Connection, kind: str, nixl: str | None) -> None:
    # The writer hangs up when it is done.
    with contextlib.suppress(EOFError):
        answer(link, kind, nixl)


def answer(link: Connection, kind: str, nixl: str | None) -> None:
    driver, ours = Driver(), Ferrywire()
    contenders: list[Ferrywire | Nixl] = [ours, Nixl(nixl, "owner")] if nixl else [ours]
    layout = link.recv()
    while True:
        pool = HostPool(ours.engine, layout) if kind == "host" else GpuPool(driver, layout, kind)
        expected = [layout.expected(layer) for layer in range(layout.layers)]
        pool.wipe()
        link.send([contender.offer(layout, pool) for contender in contenders])
        while (layout := link.recv()) is None:
            wrong = sum(np.count_nonzero(pool.read(at) != it) for at, it in enumerate(expected))
            pool.wipe()
            link.send(wrong)
