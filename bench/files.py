"""4,096 pages of 64 KiB to a file and back, beside NIXL's POSIX back end and fio.

Run it with the package and NIXL installed: python bench/files.py FOLDER
"""

from __future__ import annotations

import argparse
import contextlib
import importlib
import json
import mmap
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

import ferrywire
import ferrywire.compat.nixl

PAGE = 64 << 10
PAGES = 4096
BYTES = PAGE * PAGES
NIXL_QUEUES = ("use_uring", "use_aio", "use_posix_aio")
FIO_WAYS = (("io_uring", 1), ("io_uring", 2), ("psync", 2))

Offsets = NDArray[np.int64]
Mover = Callable[[bool], None]  # Told whether to read.


class Bed:
    """Shuffled pages with gaps between them, and their shuffled slots in a file."""

    def __init__(self, path: str, direct: bool, spread: int) -> None:
        random = np.random.default_rng(1)
        self.path, self.direct = path, direct
        self.pool = np.frombuffer(mmap.mmap(-1, 2 * BYTES), np.uint64)
        self.pages = self.pool.reshape(-1, PAGE // 8)
        self.memory: Offsets = random.permutation(PAGES) * 2 * PAGE
        self.slots: Offsets = random.permutation(PAGES) * spread * PAGE
        self.fd = os.open(path, os.O_RDWR | (os.O_DIRECT if direct else 0))
        self.content = random.integers(1 << 63, size=(PAGES, PAGE // 8), dtype=np.uint64)

    def measure(self, move: Mover) -> list[float]:
        """Seconds to write and to read. Each round has new bytes, and all are checked."""
        self.content += 1
        self.pages[::2] = self.content
        written = self._time(move, False)
        self.pages[::2] = 0
        read = self._time(move, True)
        assert np.array_equal(self.pages[::2], self.content)
        return [written, read]

    def _time(self, move: Mover, read: bool) -> float:
        start = time.perf_counter()
        move(read)
        return time.perf_counter() - start

    def fio(self, engine: str, jobs: int) -> list[float]:
        """The same blocks, from fio's own few buffers. It checks no bytes."""
        gaps = "--blockalign=128k" if self.slots.max() >= BYTES else "--blockalign=64k"
        size = (int(self.slots.max()) + PAGE) // jobs // PAGE * PAGE
        command = ["fio", "--name=pages", f"--filename={self.path}", "--bs=64k", gaps]
        command += [f"--size={size}", f"--offset_increment={size}", f"--io_size={BYTES // jobs}"]
        command += [f"--ioengine={engine}", f"--numjobs={jobs}", f"--direct={int(self.direct)}"]
        command += [f"--iodepth={1 if engine == 'psync' else 128}", "--invalidate=0", "--thread"]
        command += ["--norandommap", "--group_reporting", "--output-format=json"]
        seconds = []
        for way in ("write", "read"):
            output = subprocess.run([*command, f"--rw=rand{way}"], capture_output=True, check=True)
            seconds.append(BYTES / json.loads(output.stdout)["jobs"][0][way]["bw_bytes"])
        return seconds


def native(bed: Bed, engine: ferrywire.Engine) -> Mover:
    memory = engine.register(bed.pool, shared=False)
    file = engine.register_file(bed.fd, shared=False)

    def move(read: bool) -> None:
        (engine.load if read else engine.store)(memory, bed.memory, file, bed.slots, PAGE).wait()

    return move


def through_nixl(bed: Bed, api: Any, parameters: dict[str, str]) -> Mover:
    """Lists are prepared untimed and the request is timed, as LMCache would have it."""
    agent = api.nixl_agent("bench", api.nixl_agent_config(backends=[]))
    agent.create_backend("POSIX", parameters)
    base = bed.pool.ctypes.data
    agent.register_memory([(base, bed.pool.nbytes, 0, "")], "DRAM")
    agent.register_memory([(0, 2 * BYTES, bed.fd, "")], "FILE")
    memory = agent.prep_xfer_dlist("", [(base + int(at), PAGE, 0) for at in bed.memory], "DRAM")
    file = agent.prep_xfer_dlist("bench", [(int(at), PAGE, bed.fd) for at in bed.slots], "FILE")
    every = np.arange(PAGES, dtype=np.int32)

    def move(read: bool) -> None:
        handle = agent.make_prepped_xfer("READ" if read else "WRITE", memory, every, file, every)
        state = agent.transfer(handle)
        while state == "PROC":
            state = agent.check_xfer_state(handle)
        assert state == "DONE"
        agent.release_xfer_handle(handle)

    return move


def compare(bed: Bed, engine: ferrywire.Engine, rounds: int) -> None:
    movers = {
        "ferrywire": native(bed, engine),
        "the NIXL drop-in": through_nixl(bed, ferrywire.compat.nixl, {}),
    }
    nixl = importlib.import_module("nixl_cu12._api")
    for queue in NIXL_QUEUES:
        # A wheel may lack some.
        with contextlib.suppress(nixl.nixlBind.nixlBackendError):
            movers[f"NIXL {queue}"] = through_nixl(bed, nixl, {queue: "true"})
    times: dict[str, list[list[float]]] = {}
    for _ in range(rounds):
        for name, move in movers.items():
            times.setdefault(name, []).append(bed.measure(move))
        for way, jobs in FIO_WAYS:
            times.setdefault(f"fio {way} x {jobs}", []).append(bed.fio(way, jobs))
    for name, taken in times.items():
        write, read = (BYTES / statistics.median(way) / 1e9 for way in zip(*taken, strict=True))
        print(f"{name:24} write {write:6.2f} GB/s   read {read:6.2f} GB/s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="on the disk to measure, with 512 MiB free")
    parser.add_argument("--direct", action="store_true", help="pass the page cache by")
    parser.add_argument("--packed", action="store_true", help="leave no gaps in the file")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    os.environ.setdefault("FERRYWIRE_LISTEN", "127.0.0.1:0")
    with tempfile.NamedTemporaryFile(dir=options.folder) as file, ferrywire.Engine() as engine:
        file.write(bytes(2 * BYTES))
        file.flush()
        os.fsync(file.fileno())
        if options.direct:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        compare(Bed(file.name, options.direct, 1 if options.packed else 2), engine, options.rounds)


if __name__ == "__main__":
    main()
