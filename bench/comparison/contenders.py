"""One run of each native benchmark, as readings by unit."""

import csv
import json
import socket
import time
from pathlib import Path
from typing import Any

from .cells import MeasureError, Readings
from .lab import FERRYWIRE, Command, Lab, Variables, run, started

LISTENING = "0A"


def ferrywire(lab: Lab, flags: str, variables: Variables = None) -> Readings:
    command = [str(FERRYWIRE), "bench", "--json", "--seconds", str(lab.seconds), *flags.split()]
    return bench_readings(run(command, variables))


def bench_readings(document: str) -> Readings:
    """The one row of `ferrywire bench --json`; a limit's readings start with its name."""
    (row,) = json.loads(document)["results"]
    readings = figures(row, "")
    for limit in row.get("limits", []):
        readings |= figures(limit, f"{limit['name']} ")
    return readings


def figures(row: dict[str, Any], prefix: str) -> Readings:
    if not row["verified"]:
        raise MeasureError("wrong bytes")
    fields = {"GB/s": "gb_per_s", "Mops": "mops", "us": "p50_us", "us at p99": "p99_us"}
    return {prefix + unit: row[field] for unit, field in fields.items()}


def ucx(perftest: str, test: str, size: int, count: int, variables: dict[str, str]) -> Readings:
    """Latency is the median half round trip. A put's rate counts local completions."""
    port = free_port()
    program = [perftest, "-p", str(port)]
    work = ["-t", test, "-s", str(size), "-n", str(count), "-w", str(count // 10 + 1), "-f", "-v"]
    variables = {"UCX_NET_DEVICES": "lo", **variables}
    output = client_output(program, [*program, "127.0.0.1", *work], port, variables)
    rows = list(csv.DictReader(line for line in output.splitlines() if line.count(",") >= 7))
    if not rows:
        raise MeasureError(f"ucx_perftest printed no result: {output[-200:]}")
    if test.endswith("_lat"):
        mean = float(rows[-1]["overall_lat"])
        return {"us": float(rows[-1]["50.0_percentile_lat"]), "GB/s": size / mean / 1e3}
    # Its MB is 2^20 bytes.
    bytes_a_second = float(rows[-1]["overall_bw"]) * 2**20
    return {"GB/s": bytes_a_second / 1e9, "Mops": bytes_a_second / size / 1e6}


def libfabric(flags: str, size: int, count: int, variables: Variables = None) -> Readings:
    """The mean half round trip. Its check of the bytes costs time, so that is a run of its own."""
    output = ""
    for work in (["-c", "-I", "100"], ["-I", str(count)]):
        port = free_port()
        program = ["fi_pingpong", *flags.split(), "-S", str(size), *work]
        client = [*program, "-P", str(port), "127.0.0.1"]
        output = client_output([*program, "-B", str(port)], client, port, variables)
    names, values = (line.split() for line in output.splitlines()[-2:])
    mean = float(values[names.index("usec/xfer")])
    return {"us": mean, "GB/s": size / mean / 1e3}


def client_output(server: Command, client: Command, port: int, variables: Variables = None) -> str:
    with started(server, variables) as process:
        deadline = time.monotonic() + 30
        while not is_listening(process.pid, port):
            if process.poll() is not None or time.monotonic() > deadline:
                raise MeasureError(f"{server[0]} does not listen")
            time.sleep(0.01)
        return run(client, variables, limit=120)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def is_listening(process: int, port: int) -> bool:
    """Asks the kernel, as these servers take the first connection for their client."""
    try:
        tables = [path.read_text() for path in Path(f"/proc/{process}/net").glob("tcp*")]
    except OSError:
        return False  # It has ended.
    rows = (line.split() for table in tables for line in table.splitlines())
    return any(row[1].endswith(f":{port:04X}") and row[3] == LISTENING for row in rows)
