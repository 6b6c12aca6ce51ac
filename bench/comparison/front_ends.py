"""The Python package beside NIXL and Mooncake, and the OpenSHMEM library beside Open MPI's."""

import json
import os
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from kv.workloads import FLAT_OUT, SERVING, WORKLOADS

from .cells import Cell, Figure, MeasureError, Race, Readings, best_of
from .lab import FERRYWIRE, ROOT, Command, Lab, run

PYTHON_TARGETS = {
    "same-host": (3.0, 1.6, 1.4, 1.4, 3.5),
    "same-host-allocated": (4.0, 2.5, 2.3, 2.0, 7.0),
    "tcp": (8.0, 1.8, 1.2, 1.2, 2.5),
}
READ_TARGET = 1.2
SERVING_TARGETS = {"same-host": (1.0, 1.0, 1.6, 1.6), "tcp": (1.0, 1.0, 2.5, 2.5)}
PEERS = {"nixl": "NIXL", "mooncake": "Mooncake"}


def python(lab: Lab) -> Iterator[Cell]:
    for op in ("write", "read"):
        yield from python_cells(lab, op)


def serving(lab: Lab) -> Iterator[Cell]:
    for op in ("write", "read"):
        figure = KvPeers(lab, op, " ".join(SERVING_TARGETS), list(SERVING)).figure
        for path, targets in SERVING_TARGETS.items():
            for workload, target in zip(SERVING, targets, strict=True):
                ours, theirs = (figure(it, path, workload) for it in ("ferrywire-nixl", "nixl"))
                work = f"{op}, {path}, {workload}"
                yield Cell(work, unit_of(workload), ours, "NIXL", theirs, target)


def unit_of(workload: str) -> str:
    return "us" if WORKLOADS[workload].is_latency else "GB/s"


class KvPeers:
    """One run of kv_peers.py."""

    def __init__(self, lab: Lab, op: str, paths: str, workloads: Sequence[str]) -> None:
        self.errors: dict[str, MeasureError] = {}
        flags = ["--op", op, "--paths", *paths.split(), "--workloads", *workloads]
        report = lab.out / f"kv_peers_{op}_{paths.split()[0]}_{workloads[0]}.json"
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
                readings[key] = row["median_us" if unit_of(row["workload"]) == "us" else "gb_per_s"]
        return readings

    def figure(self, engine: str, path: str, workload: str) -> Figure:
        key = f"{engine} {path} {workload}"
        found = self.race.median("kv_peers", key)
        # A peer keeps its good runs; one bad run of ferrywire's spoils its cell.
        is_spoilt = engine not in PEERS or isinstance(found, MeasureError)
        return self.errors.get(key, found) if is_spoilt else found


def python_cells(lab: Lab, op: str) -> Iterator[Cell]:
    figure = KvPeers(lab, op, " ".join(PYTHON_TARGETS), list(FLAT_OUT)).figure
    for path, targets in PYTHON_TARGETS.items():
        for workload, write_target in zip(FLAT_OUT, targets, strict=True):
            target = write_target if op == "write" else READ_TARGET
            unit, ours = unit_of(workload), figure("ferrywire", path, workload)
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
