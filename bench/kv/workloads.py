"""What is moved, and what both sides do while they wait for it."""

import time
from collections.abc import Callable
from typing import NamedTuple

KIB, MIB = 1 << 10, 1 << 20
STEP_SECONDS = 0.0002  # How long a server is away between two polls.


def sleep() -> None:
    time.sleep(STEP_SECONDS)


def compute() -> None:
    end = time.perf_counter() + STEP_SECONDS
    while time.perf_counter() < end:
        pass


class Workload(NamedTuple):
    blocks: int
    size: int
    requests: int  # In one round.
    # What a server does between its polls. Without it, both sides poll flat out.
    step: Callable[[], None] | None = None

    @property
    def is_latency(self) -> bool:
        return self.blocks == 1 and self.size < MIB


FLAT_OUT = {
    "4096x4K": Workload(4096, 4 * KIB, 4),
    "2048x32K": Workload(2048, 32 * KIB, 4),
    "256x1M": Workload(256, MIB, 1),
    "1x256M": Workload(1, 256 * MIB, 1),
    "8B": Workload(1, 8, 2000),
}
SERVING = {
    "4K-asleep": Workload(1, 4 * KIB, 100, sleep),
    "4K-busy": Workload(1, 4 * KIB, 100, compute),
    "2048x32K-asleep": Workload(2048, 32 * KIB, 4, sleep),
    "2048x32K-busy": Workload(2048, 32 * KIB, 4, compute),
}
WORKLOADS = FLAT_OUT | SERVING
