"""Times writes from a GPU into a second process, in turns with one plain copy of as many bytes."""

import argparse
import os
import statistics
import time

from . import layouts
from .contenders import Ferrywire, Move, Nixl
from .driver import Driver
from .layouts import Layout
from .owner import Owner
from .pools import KINDS, GpuPool
from .report import Row

TURNS = 3
COPY = "a plain copy"
# So that NIXL's data goes by CUDA IPC, and the rest stays within this host.
NIXL_VARIABLES = {"UCX_TLS": "cuda_ipc,cuda_copy,sm,self,tcp", "UCX_NET_DEVICES": "lo"}


def time_turn(move: Move, seconds: float) -> list[float]:
    """The first move is not timed, as it opens handles and loads the kernel."""
    move()
    times: list[float] = []
    end = time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or not times:
        move()
        times.append(time.perf_counter() - start)
    return times


def measure(moves: dict[str, Move], owner: Owner, seconds: float) -> dict[str, float]:
    """Each one's median time."""
    times: dict[str, list[float]] = {name: [] for name in moves}
    for _ in range(TURNS):
        for name, move in moves.items():
            times[name] += time_turn(move, seconds)
            if name != COPY and (wrong := owner.take_wrong_bytes()):
                raise SystemExit(f"{name} left {wrong} wrong bytes")
    return {name: statistics.median(taken) for name, taken in times.items()}


def plain_copy(driver: Driver, kind: str, nbytes: int) -> Move:
    source = driver.allocate(nbytes)
    to = driver.allocate_pinned(nbytes) if kind == "host" else driver.allocate(nbytes)
    return lambda: driver.copy(to, source, nbytes)


def judge(kind: str, layout: Layout, speed: float, ratio: float) -> Row:
    """The targets are for an H100."""
    row = Row(f"{KINDS[kind]}: {layout.name}", "measured", "", speed, ratio)
    has_small_blocks = layout.size <= 4096
    if kind != "host" and has_small_blocks:
        row.target, row.status = "200 GB/s", "met" if speed >= 200 else "missed"
    elif kind != "host" or has_small_blocks:
        least = {"whole": 0.9, "host": 0.85}.get(kind, 0.45)
        row.target, row.status = f"{least} of a copy", "met" if ratio >= least else "missed"
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=KINDS, help="the destination's memory")
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--nixl", metavar="MODULE", help="report NIXL's speed, beside ferrywire's")
    parser.add_argument("--nixl-setting", metavar="NAME=VALUE")
    arguments = parser.parse_args()
    kind, nixl, setting = arguments.kind, arguments.nixl, arguments.nixl_setting
    if nixl:
        os.environ.update(NIXL_VARIABLES | dict([setting.split("=")] if setting else []))
    owner, driver = Owner(kind, nixl), Driver()
    Row("GPU", "passed", driver.name()).emit()
    contenders: list[Ferrywire | Nixl] = [Ferrywire(), *([Nixl(nixl, "writer")] if nixl else [])]
    for layout in layouts.SMALL if arguments.small else layouts.FULL:
        pool = GpuPool(driver, layout, "whole" if kind == "host" else kind)
        for layer, address in enumerate(pool.addresses):
            driver.upload(address, layout.source(layer))
        moves = {COPY: plain_copy(driver, kind, layout.moved_bytes)}
        for contender, offer in zip(contenders, owner.offer(layout), strict=True):
            moves[contender.name] = contender.prepare(layout, pool, offer)
        seconds = measure(moves, owner, 0 if arguments.small else 0.2)
        taken = seconds[contenders[-1].name]
        speed, ratio = layout.moved_bytes / taken / 1e9, seconds[COPY] / taken
        if nixl:
            detail = f"{setting}; ferrywire is {taken / seconds[Ferrywire.name]:.2f} times as fast"
            Row(f"NIXL, cuda_ipc: {layout.name}", "measured", detail, speed, ratio).emit()
        else:
            judge(kind, layout, speed, ratio).emit()


if __name__ == "__main__":
    main()
