"""The Rust engine on one host, beside UCX, libfabric and the raw limits."""

import json
from collections.abc import Callable, Iterator
from functools import partial

from .cells import Cell, MeasureError, Race, Readings
from .contenders import ferrywire, libfabric, ucx
from .lab import FERRYWIRE, RELEASE, Lab, Variables, run

MIB = 1 << 20
UCX_SHM = [{"UCX_TLS": "posix,self"}, {"UCX_TLS": "sm,self"}]
UCX_TCP = [
    {"UCX_TLS": "tcp"},
    {"UCX_TLS": "tcp", "UCX_TCP_TX_SEG_SIZE": "256k", "UCX_TCP_RX_SEG_SIZE": "256k"},
]
CROWDS = {"4 threads": "4x1", "16 threads": "16x1", "64 peers": "1x64"}
Contenders = dict[str, Callable[[], Readings]]


def ucx_settings(
    lab: Lab, tests: list[str], size: int, a_second: int, settings: list[dict[str, str]]
) -> Contenders:
    """Every test with every setting; UCX keeps its best."""
    count = max(10, int(a_second * lab.seconds))
    return {
        f"UCX {test} {' '.join(variables.values())}": partial(
            ucx, str(lab.ucx / "bin/ucx_perftest"), test, size, count, variables
        )
        for test in tests
        for variables in settings
    }


class Match:
    """One `ferrywire bench` in turn with its rivals."""

    def __init__(
        self,
        lab: Lab,
        work: str,
        unit: str,
        flags: str,
        rivals: Contenders,
        variables: Variables = None,
    ) -> None:
        self.work = work
        self.unit = unit
        self.rivals = rivals
        ours = partial(ferrywire, lab, flags, variables)
        self.race = Race(lab.repeats, {"ferrywire": ours, **rivals})

    def against(self, rival: str, target: float | None = None) -> Cell:
        """`rival` is a peer, or a limit that `--limits` measured."""
        if names := [name for name in self.rivals if name.startswith(rival)]:
            theirs = self.race.best(names, self.unit)
        else:
            theirs = self.race.median("ferrywire", f"{rival} {self.unit}")
        ours = self.race.median("ferrywire", self.unit)
        return Cell(self.work, self.unit, ours, rival, theirs, target)


def shm(lab: Lab) -> Iterator[Cell]:
    allocated = "--transport shm --memory allocated"
    rivals = ucx_settings(lab, ["ucp_put_lat"], 8, 2_000_000, UCX_SHM)
    match = Match(lab, "8 B put, ping-pong", "us", f"{allocated} --ping-pong --limits", rivals)
    yield from (match.against("UCX", 1), match.against("cache line"))

    rivals = ucx_settings(lab, ["tag_lat"], 8, 2_000_000, UCX_SHM)
    rivals["libfabric"] = partial(libfabric, "-p shm -e rdm", 8, int(500_000 * lab.seconds))
    match = Match(
        lab, "8 B message, ping-pong", "us", "--transport shm --op send --ping-pong", rivals
    )
    yield from (match.against("UCX", 0.8), match.against("libfabric"))

    rivals = ucx_settings(lab, ["ucp_put_bw"], 8, 30_000_000, UCX_SHM)
    flags = f"{allocated} --size 8 --batch 1024 --pool 0"
    yield Match(lab, "8 B writes in batches, allocated", "Mops", flags, rivals).against("UCX", 1.5)

    rivals = ucx_settings(lab, ["ucp_put_bw"], 64 * MIB, 150, UCX_SHM)
    match = Match(
        lab, "64 MiB, allocated", "GB/s", f"{allocated} --size 64M --pool 0 --limits", rivals
    )
    yield from (match.against("UCX", 1.5), match.against("memcpy"))

    for memory in ("registered", "allocated"):
        flags = f"--transport shm --memory {memory} --size 4K --batch 4096 --limits"
        yield Match(lab, f"4,096 scattered 4 KiB, {memory}", "GB/s", flags, {}).against("memcpy", 1)


def tcp(lab: Lab) -> Iterator[Cell]:
    for op, test, name in (("write", "ucp_put_lat", "put"), ("send", "tag_lat", "message")):
        rivals = ucx_settings(lab, [test], 8, 80_000, UCX_TCP[:1])
        if op == "send":
            rivals["libfabric"] = partial(libfabric, "-p tcp -e msg", 8, int(80_000 * lab.seconds))
        flags = f"--transport tcp --op {op} --ping-pong --limits"
        match = Match(lab, f"8 B {name}, ping-pong", "us", flags, rivals)
        yield from (match.against("raw socket", 1 / 1.1), match.against("UCX", 1))
        if op == "send":
            yield match.against("libfabric")

    rivals = ucx_settings(lab, ["ucp_put_bw"], 8, 150_000, UCX_TCP)
    flags = "--transport tcp --size 8 --batch 1024 --pool 0"
    yield Match(lab, "8 B writes in batches", "Mops", flags, rivals).against("UCX", 10)

    # ucx_perftest keeps several sends of one buffer in flight.
    rivals = ucx_settings(lab, ["tag_bw", "ucp_put_bw"], MIB, 5000, UCX_TCP)
    flags = "--transport tcp --size 1M --batch 1 --depth 8 --pool 0"
    yield Match(lab, "1 MiB, one buffer", "GB/s", flags, rivals).against("UCX", 1)

    flags = "--transport tcp --size 1M --limits"
    yield Match(lab, "1 MiB, scattered", "GB/s", flags, {}).against("raw socket", 0.85)


def fairness(lab: Lab) -> Iterator[Cell]:
    for transport, memory in (("shm", "registered"), ("shm", "allocated"), ("tcp", "registered")):
        flags = f"--transport {transport} --memory {memory} --size 8 --beside 256M"
        race = Race(lab.repeats, {transport: partial(ferrywire, lab, flags)})
        work = f"8 B beside 256 MiB, {transport}, {memory}"
        yield Cell(work, "us at p99", race.median(transport, "us at p99"), "bound", 1000.0, 1)


def scaling(lab: Lab) -> Iterator[Cell]:
    def measure(transport: str) -> Readings:
        results = json.loads(run([RELEASE / "scaling", transport]))
        readings = {
            name: results[name]["tenfold_seconds"] / results[name]["seconds"]
            for name in ("blocks", "regions", "peers")
        }
        for crowd in results["crowds"]:
            name = f"{crowd['threads']}x{crowd['peers']}"
            readings[f"time {name}"] = 1e6 * crowd["seconds_per_write"]
            readings[f"waits {name}"] = 1000 * crowd["lock_waits_per_write"]
        kept = results["blocks"]["bytes_kept_per_block"]
        return readings | {"kept": kept, "idle": 100 * results["idle_core_share"]}

    for transport in ("shm", "tcp"):
        race = Race(lab.long_repeats, {transport: partial(measure, transport)})
        rows = [
            (f"Ten times the {n}", "times the time", n, 11.0)
            for n in ("blocks", "regions", "peers")
        ]
        rows.append(("Memory kept after a batch", "B a block", "kept", 1.0))
        rows.append(("Idle with 64 peers", "% of a core", "idle", 1.0))
        for work, unit, key, bound in rows:
            yield Cell(f"{work}, {transport}", unit, race.median(transport, key), "bound", bound, 1)
        alone = race.median(transport, "time 1x1")
        for work, name in CROWDS.items():
            time, waits = (race.median(transport, f"{key} {name}") for key in ("time", "waits"))
            yield Cell(f"A write, {work}, {transport}", "us", time, "one of each", alone)
            yield Cell(f"Lock waits, {work}, {transport}", "in 1,000", waits, "bound", 1000.0)


def sweep(lab: Lab) -> Iterator[Cell]:
    """Also draws each transport's plot of bandwidth and latency against block size."""
    for transport, memory, limit in (
        ("shm", "registered,allocated", "memcpy"),
        ("tcp", "registered", "raw socket"),
    ):
        flags = f"--transport {transport} --memory {memory} --size 1K,4K,32K,1M,64M --limits"
        more = ["--seconds", str(lab.seconds / 2), "--plot", str(lab.out / f"{transport}.svg")]
        try:
            output = run([FERRYWIRE, "bench", "--json", *flags.split(), *more])
        except MeasureError as error:
            yield Cell(transport, "GB/s", error, limit, error)
            continue
        for row in json.loads(output)["results"]:
            (theirs,) = (other["gb_per_s"] for other in row["limits"] if other["name"] == limit)
            work = f"{transport}, {row['memory']}, {row['batch']:,} x {row['size']:,} B"
            yield Cell(work, "GB/s", row["gb_per_s"], limit, theirs)
