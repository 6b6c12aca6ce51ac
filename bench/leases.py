"""What a lease costs: beside a plain transfer of 1 MiB, and to close under a frozen peer.

Run it with the package installed: python bench/leases.py
"""

from __future__ import annotations

import multiprocessing
import os
import signal
import statistics
import time
from multiprocessing.connection import Connection

import numpy as np
from numpy.typing import NDArray

import ferrywire

SIZE = 1 << 20
ROUNDS = 150
TRANSFERS = 30
FREEZES = 20


def use(pipe: Connection, transport: str, address: str) -> None:
    """The process that reads and writes. It times each list of leases, where `None` is none."""
    with ferrywire.Engine(transports=[transport]) as engine:
        peer = engine.connect(address)
        data = np.zeros(SIZE, np.uint8)
        local, remote = engine.register(data), peer.region("kv")
        while order := pipe.recv():
            call, value, leases = order
            data[:] = value if call != "read" else 0
            if call == "flood":
                flood = peer.write(local, [0] * 100_000, remote, 0, SIZE, lease=leases[0])
                try:
                    flood.wait()
                except ferrywire.Closed:
                    pipe.send("closed")
                continue
            times, move = [], getattr(peer, call)
            for lease in leases:
                start = time.perf_counter()
                move(local, 0, remote, 0, SIZE, lease=lease).wait()
                times.append(time.perf_counter() - start)
            assert np.all(data == value)
            pipe.send(statistics.median(times))


def transfer_times(
    engine: ferrywire.Engine, pipe: Connection, cache: NDArray[np.uint8], call: str
) -> list[list[float]]:
    """Each round's time for a plain transfer, and for a leased one. They take turns."""
    times: list[list[float]] = [[], []]
    for turn in range(2 * ROUNDS):
        leases = [engine.lease() for _ in range(TRANSFERS * (turn % 2))]
        value = turn % 255 + 1
        cache[:] = value if call == "read" else 0
        ids: list[bytes | None] = [lease.id for lease in leases]
        pipe.send((call, value, ids or [None] * TRANSFERS))
        times[turn % 2].append(pipe.recv())
        assert np.all(cache == value)
        for lease in leases:
            lease.wait()
    return times


def close_time(
    engine: ferrywire.Engine, pipe: Connection, cache: NDArray[np.uint8], pid: int
) -> float:
    lease = engine.lease()
    cache[:] = 0
    pipe.send(("flood", 1, [lease.id]))
    while not cache[0]:
        time.sleep(0.001)
    os.kill(pid, signal.SIGSTOP)
    start = time.perf_counter()
    lease.close()
    seconds = time.perf_counter() - start
    cache[:] = 0
    os.kill(pid, signal.SIGCONT)
    assert pipe.recv() == "closed"
    assert not cache.any()
    return seconds


def measure(transport: str, memory: str) -> None:
    with ferrywire.Engine(transports=[transport]) as engine:
        if memory == "allocated":
            cache = np.asarray(engine.allocate(SIZE, name="kv"), np.uint8)
        else:
            cache = np.zeros(SIZE, np.uint8)
            engine.register(cache, name="kv")
        pipe, theirs = multiprocessing.Pipe()
        user = multiprocessing.get_context("spawn").Process(
            target=use, args=(theirs, transport, engine.address), daemon=True
        )
        user.start()
        for call in ("write", "read"):
            plain, leased = transfer_times(engine, pipe, cache, call)
            ratio = statistics.median(it / base for base, it in zip(plain, leased, strict=True))
            print(
                f"{transport}, {memory}, {call}: {statistics.median(plain) * 1e6:.1f} us plain, "
                f"{ratio - 1:+.1%} leased"
            )
        if memory == "registered" and user.pid is not None:
            longest = max(close_time(engine, pipe, cache, user.pid) for _ in range(FREEZES))
            print(f"{transport}, closing under a frozen writer: at most {longest * 1e3:.2f} ms")
        pipe.send(None)
        user.join()


if __name__ == "__main__":
    measure("shm", "registered")
    measure("shm", "allocated")
    measure("tcp", "registered")
