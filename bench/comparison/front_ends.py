"""The Python package beside NIXL and Mooncake, and the OpenSHMEM library beside Open MPI's."""

import json
import os
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from .cells import Cell, Figure, MeasureError, Race, Readings, best_of
from .lab import FERRYWIRE, ROOT, Command, Lab, run

WORKLOADS = ("4096x4K", "2048x32K", "256x1M", "1x256M", "8B")
PYTHON_TARGETS = {
    "same-host": (2.7, 1.4, 1.25, 1.25, 3.0),
    "same-host-allocated": (3.3, 2.0, 1.7, 1.7, 5.0),
    "tcp": (7.0, 1.8, 1.05, 1.05, 1.8),
}
PEERS = {"nixl": "NIXL", "mooncake": "Mooncake"}


def python(lab: Lab) -> Iterator[Cell]:
    for op in ("write", "read"):
        yield from python_cells(lab, op)


class KvPeers:
    """One run of kv_peers.py."""

    def __init__(self, lab: Lab, op: str, paths: str, workloads: Sequence[str]) -> None:
        self.errors: dict[str, MeasureError] = {}
        flags = ["--op", op, "--paths", *paths.split(), "--workloads", *workloads]
        report = lab.out / f"kv_peers_{op}_{paths.split()[0]}.json"
        self.race = Race(1, {"kv_peers": partial(self.measure, lab, flags, report)})

    def measure(self, lab: Lab, flags: list[str], report: Path) -> Readings:
        flags += ["--json", str(report), "--rounds", str(3 * lab.repeats)]
        flags += ["--allow-exposed"] * lab.allow_exposed
        run([lab.python, ROOT / "bench/kv_peers.py", *flags], limit=3600)
        readings = {}
        for row in json.loads(report.read_text())["results"]:
            key = f"{row['engine']} {row['path']} {row['workload']}"
            if "error" in row:
                self.errors[key] = MeasureError(row["error"])
            else:
                readings[key] = row["median_us" if row["workload"] == "8B" else "gb_per_s"]
        return readings

    def figure(self, engine: str, path: str, workload: str) -> Figure:
        key = f"{engine} {path} {workload}"
        found = self.race.median("kv_peers", key)
        # A peer keeps its good runs; one bad run of ferrywire's spoils its cell.
        is_spoilt = engine not in PEERS or isinstance(found, MeasureError)
        return self.errors.get(key, found) if is_spoilt else found


def python_cells(lab: Lab, op: str) -> Iterator[Cell]:
    figure = KvPeers(lab, op, " ".join(PYTHON_TARGETS), WORKLOADS).figure
    for path, targets in PYTHON_TARGETS.items():
        for workload, target in zip(WORKLOADS, targets, strict=True):
            unit, ours = "us" if workload == "8B" else "GB/s", figure("ferrywire", path, workload)
            peers = {n: figure(n, path.removesuffix("-allocated"), workload) for n in PEERS}
            best = best_of(list(peers.values()), unit)
            rival = next(PEERS[name] for name, found in peers.items() if found is best)
            yield Cell(f"{op}, {path}, {workload}", unit, ours, rival, best, target)
            for name in () if path.endswith("-allocated") else PEERS:
                work = f"{op}, {path}, {workload}, {PEERS[name]} drop-in"
                drop_in = figure(f"ferrywire-{name}", path, workload)
                yield Cell(work, unit, drop_in, PEERS[name], peers[name], 1)
                if unit == "GB/s":
                    yield Cell(work, unit, drop_in, "native API", ours, 0.85)


def shmem(lab: Lab) -> Iterator[Cell]:
    units: dict[str, str] = {}

    def measure(name: str, compiler: Command, launcher: Command) -> Readings:
        program = lab.cache / f"shmem-{name}"
        run([*compiler, "-O2", ROOT / "bench/shmem_peers.c", "-o", program])
        rows = [line.split("\t") for line in run([*launcher, program]).splitlines()]
        units.update({row[0]: row[2] for row in rows if len(row) == 3})
        return {row[0]: float(row[1]) for row in rows if len(row) == 3}

    # Its one-sided RDMA component, which OpenSHMEM does not use, crashes at exit.
    oshrun = ["oshrun", "-np", "2", "--mca", "osc", "^rdma"]
    oshrun += ["--allow-run-as-root"] * (os.geteuid() == 0)
    contenders = {
        "ferrywire": partial(
            measure, "ferrywire", [FERRYWIRE, "cc"], [FERRYWIRE, "run", "-n", "2"]
        ),
        "Open MPI": partial(measure, "openmpi", ["oshcc"], oshrun),
    }
    race = Race(lab.repeats, dict(contenders))
    for work, unit in units.items() or [("OpenSHMEM", "")]:
        yield Cell(
            work, unit, race.median("ferrywire", work), "Open MPI", race.median("Open MPI", work)
        )
